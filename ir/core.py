"""The IR's nodes. What each op means is in `ops`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tmajit.ir.dtypes import DType
from tmajit.ir.errors import Location
from tmajit.ir.layouts import Layout, Shape
from tmajit.ir.types import Handle, Shared, Tile, Type


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """An op's result, or a block's argument (then `op` is None)."""

    type: Type
    op: "Op | None" = None

    @property
    def shape(self) -> Shape:
        return self.type.shape if isinstance(self.type, Tile | Shared) else ()

    @property
    def dtype(self) -> DType:
        assert not isinstance(self.type, Handle)
        return self.type.dtype

    @property
    def layout(self) -> Layout:
        assert isinstance(self.type, Tile) and self.type.layout is not None
        return self.type.layout

    @property
    def has_layout(self) -> bool:
        return isinstance(self.type, Tile) and self.type.layout is not None

    @property
    def shared(self) -> Shared:
        assert isinstance(self.type, Shared)
        return self.type

    @property
    def is_tile(self) -> bool:
        """Whether it is spread over the threads' registers; a scalar is not."""
        return isinstance(self.type, Tile) and bool(self.type.shape)

    @property
    def source(self) -> "Op":
        assert self.op is not None
        return self.op

    @property
    def constant(self) -> Any:
        """The number that every element has, or None if it is not known."""
        return self.op["value"] if self.op and self.op.name == "const" else None

    def made_by(self, *names: str) -> "Op | None":
        return self.op if self.op and self.op.name in names else None

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'argument'}: {self.type}>"


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """Attributes are JSON values, with tuples for lists, or functions.

    A function is a block that uses nothing from outside. It is no control flow, so it is not among the `blocks`.
    """

    name: str
    operands: list[Value]
    attrs: dict[str, Any]
    results: list[Value] = field(default_factory=list)
    blocks: list["Block"] = field(default_factory=list)
    loc: Location | None = None

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def __getitem__(self, key: str) -> Any:
        return self.attrs[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.attrs.get(key, default)

    @property
    def functions(self) -> dict[str, "Block"]:
        return {key: value for key, value in self.attrs.items() if isinstance(value, Block)}

    @property
    def plain_attrs(self) -> dict[str, Any]:
        return {key: value for key, value in self.attrs.items() if not isinstance(value, Block)}

    def walk(self) -> Iterator["Op"]:
        """This op and all that it contains, in program order."""
        yield self
        for block in self.blocks:
            yield from block.walk()

    def __repr__(self) -> str:
        return f"<{self.name} {self.attrs}>"


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """A nested block ends with a `yield`; the kernel's body does not."""

    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands

    def walk(self) -> Iterator[Op]:
        return iter(self._collect([]))

    def _collect(self, found: list[Op]) -> list[Op]:
        """Nested generators would pass each op up through every level."""
        for op in self.ops:
            found.append(op)
            for block in op.blocks:
                block._collect(found)
        return found


@dataclass(eq=False)
class Kernel:
    """`attrs` holds what passes have settled for the whole kernel (JSON values, like an op's)."""

    name: str
    body: Block = field(default_factory=Block)
    attrs: dict[str, Any] = field(default_factory=dict)

    def walk(self) -> Iterator[Op]:
        return self.body.walk()

    def find(self, *names: str) -> list[Op]:
        return [op for op in self.walk() if op.name in names]
