"""Appends ops to blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tmajit.ir.core import Block, Op, Value
from tmajit.ir.dtypes import DType, bool_, int64
from tmajit.ir.errors import Location
from tmajit.ir.ops import COMPARISONS
from tmajit.ir.types import Tile, Type

Operand = Value | int | float


def with_dtype(value: Value, dtype: DType) -> Tile:
    assert isinstance(value.type, Tile)
    return replace(value.type, dtype=dtype)


class Builder:
    """New ops go to the end of `block` and carry `loc`. Attributes that are None are left out."""

    def __init__(self, block: Block, loc: Location | None = None) -> None:
        self.block = block
        self.loc = loc

    def op(
        self,
        name: str,
        operands: Sequence[Operand] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        /,
        **attrs: Any,
    ) -> Op:
        """Python numbers among the operands become int64 constants."""
        values = [item if isinstance(item, Value) else self.const(item) for item in operands]
        op = Op(name, values, {key: item for key, item in attrs.items() if item is not None}, loc=self.loc)
        op.results = [Value(type_, op) for type_ in types]
        op.blocks = list(blocks)
        self.block.ops.append(op)
        return op

    def value(self, name: str, operands: Sequence[Operand], type_: Type, /, **attrs: Any) -> Value:
        return self.op(name, operands, [type_], **attrs).result

    def const(self, number: int | float, type_: DType | Type = int64) -> Value:
        tile = Tile((), type_) if isinstance(type_, DType) else type_
        assert isinstance(tile, Tile)
        convert = float if tile.dtype.is_float else bool if tile.dtype is bool_ else int
        return self.value("const", [], tile, value=convert(number))

    def apply(self, name: str, *operands: Operand) -> Value:
        """An elementwise op. Python numbers take the other operands' type."""
        typed = [item for item in operands if isinstance(item, Value)]
        type_ = typed[0].type if typed else Tile((), int64)
        values = [item if isinstance(item, Value) else self.const(item, type_) for item in operands]
        return self.value(name, values, with_dtype(values[0], bool_) if name in COMPARISONS else type_)

    def add(self, x: Operand, y: Operand) -> Value:
        return self.apply("add", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.apply("sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.apply("mul", x, y)

    def divmod(self, x: Operand, y: Operand) -> tuple[Value, Value]:
        return self.apply("floordiv", x, y), self.apply("mod", x, y)

    def cdiv(self, x: Operand, y: Operand) -> Value:
        return self.apply("floordiv", self.add(x, self.sub(y, 1) if isinstance(y, Value) else y - 1), y)

    def all(self, conditions: Sequence[Value]) -> Value:
        result = self.const(True, bool_)
        for condition in conditions:
            result = self.apply("and", result, condition)
        return result

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        type_ = next((item.type for item in (x, y) if isinstance(item, Value)), with_dtype(condition, int64))
        arms = [item if isinstance(item, Value) else self.const(item, type_) for item in (x, y)]
        return self.value("select", [condition, *arms], type_)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.value("cast", [x], with_dtype(x, dtype))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.value("bitcast", [x], with_dtype(x, dtype))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def region(self, name: str, operands: Sequence[Operand] = (), /, **attrs: Any) -> Iterator[None]:
        """An op with one block and no results, such as `role` or `elected`."""
        with self.inside(Block()) as block:
            yield
            self.op("yield")
        self.op(name, operands, [], [block], **attrs)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.inside(Block()) as then:
            yield
            self.op("yield")
        with self.inside(Block()) as otherwise:
            self.op("yield")
        self.op("if", [condition], [], [then, otherwise])
