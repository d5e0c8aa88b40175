"""The builder that the language's functions emit into: a `Tracer`, or the reference's `Evaluator`."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from tmajit.backends.reference import Evaluator
from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import float64
from tmajit.ir.errors import CompileError, Location
from tmajit.ir.hardware.targets import Target
from tmajit.ir.types import Type
from tmajit.language.core.argument_classes import ArgumentClass, Field, TensorClass
from tmajit.language.core.code_origin import Origin, origin_of

MAX_OPS = 100_000
MAX_NESTING = 64
MAX_UNROLLED = 65_536
MAX_TILE_ELEMENTS = 2**20
MAX_TILE_RANK = 5

_P = ParamSpec("_P")
_T = TypeVar("_T")

_active: ContextVar[Builder | None] = ContextVar("builder", default=None)


def is_user_frame(frame: FrameType) -> bool:
    """A dataclass's generated methods are not."""
    if origin_of(frame.f_globals) is not Origin.USER:
        return False
    return not (frame.f_code.co_filename == "<string>" and frame.f_code.co_name.startswith("__"))


def user_frame() -> FrameType:
    """The innermost frame that runs the user's code."""
    frame = sys._getframe(1)
    while frame.f_back and not is_user_frame(frame):
        frame = frame.f_back
    return frame


def user_location() -> Location:
    frame = user_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


class TracingHooks(NamedTuple):
    """What the language needs of `tmajit.tracing`, which stands above it."""

    # Stops following the Python that runs, until the result is called.
    pause: Callable[[], Callable[[], object]]
    # For a loop that was not rewritten: once its body has run, the result names the variables that it changed.
    watch_variables: Callable[[FrameType], Callable[[], list[str]]]


def unobserved(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For work of our own that runs none of the user's code: it is not followed, and its ops share one location."""

    @functools.wraps(function)
    def paused(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        b = _active.get()
        if not isinstance(b, Tracer) or b.is_paused:
            return function(*args, **kwargs)
        resume = b.hooks.pause()
        try:
            b.is_paused, b.loc = True, user_location()
            return function(*args, **kwargs)
        finally:
            b.is_paused = False
            resume()

    return paused


class Tracer(Builder):
    """A builder that stamps each op with the user's line, and refuses a value outside the region that made it."""

    def __init__(
        self,
        name: str,
        classes: Sequence[ArgumentClass],
        read_field: Callable[[Field], Any],
        target: Target,
        hooks: TracingHooks,
    ) -> None:
        self.kernel = Kernel(name)
        super().__init__(self.kernel.body)
        self.classes = classes
        self.read_field = read_field
        self.target = target
        self.hooks = hooks
        self.is_paused = False  # see `unobserved`
        self.statics: dict[Field, int] = {}
        self.missing_source: str | None = None  # why a function is running without its control flow rewritten
        self.tiles_block: Block | None = None
        self.conditional_depth = 0  # the open run-time branches and loops, other than `tiles`
        self.op_count = 0
        self.unrolled = 0
        self.spare: set[Value] = set()  # made in case they are needed: see `lazy`
        self.makes_spares = False
        self._open = [self.block]
        self._homes: dict[Value, Block] = {}
        self._parts: dict[type, Any] = {}

    def part(self, kind: type[_T]) -> _T:
        """The state that a module above this one keeps for one trace. It is made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind()
        return self._parts[kind]

    def op(
        self,
        name: str,
        operands: Sequence[Operand] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        /,
        **attrs: object,
    ) -> Op:
        if not self.is_paused:
            return _paused_op(self, name, operands, types, blocks, **attrs)
        self.op_count += not self.makes_spares
        if self.op_count > MAX_OPS:
            raise CompileError(
                f"the kernel traces to more than {MAX_OPS} operations",
                fix="loop with `range` where it now unrolls, or split the kernel",
            )
        for operand in operands:
            if isinstance(operand, Value) and self._homes.get(operand) not in self._open:
                self._refuse_hidden(operand)
        op = super().op(name, operands, types, blocks, **attrs)
        for result in op.results:
            self._homes[result] = self.block
        if self.makes_spares:
            self.spare.update(op.results)
        return op

    def is_visible(self, value: Value) -> bool:
        return self._homes.get(value) in self._open

    def _refuse_hidden(self, value: Value) -> NoReturn:
        origin = f" (at {value.op.loc})" if value.op else ""
        if value not in self._homes:
            raise CompileError(f"this value was made by another trace{origin}", fix="compute it in this kernel")
        raise CompileError(
            f"this value was made{origin} inside a loop, branch or `with` block that has ended",
            fix="compute it before that block, or pass it out of a loop or branch by assigning it to a name",
        )

    def open(self, block: Block) -> Block:
        if len(self._open) > MAX_NESTING:
            raise CompileError(
                f"run-time control flow nests more than {MAX_NESTING} deep",
                fix="flatten it; recursion must end on a constant",
            )
        self._homes.update(dict.fromkeys(block.args, block))
        self._open.append(block)
        self.block = block
        return block

    def close(self) -> None:
        self._open.pop()
        self.block = self._open[-1]

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.open(block)
        try:
            yield block
        finally:
            self.close()

    @property
    def at_top_level(self) -> bool:
        return self.block is self.kernel.body

    @property
    def in_tiles(self) -> bool:
        return self.tiles_block in self._open

    def adopt(self, ops: Sequence[Op]) -> None:
        """Moves ops from a block that will not be used to the end of the current one."""
        self.block.ops.extend(ops)
        self._homes.update({result: self.block for op in ops for result in op.results})

    def add_result(self, op: Op, type_: Type) -> Value:
        """Gives a branch of the current block one more result, which is dropped if nothing uses it."""
        result = Value(type_, op)
        op.results.append(result)
        self._homes[result] = self.block
        self.spare.add(result)
        return result

    def finish(self) -> None:
        """Lets go of the call's arrays now. Otherwise a cycle with its parts would hold them until a collection."""
        self._parts.clear()
        del self.read_field

    def count_unrolled(self) -> None:
        self.unrolled += 1
        if self.unrolled > MAX_UNROLLED:
            raise too_much_unrolling()


_paused_op = unobserved(Tracer.op)


def too_much_unrolling() -> CompileError:
    return CompileError(
        f"the kernel unrolls more than {MAX_UNROLLED} loop iterations",
        fix="use `for ... in range(...)`, which stays a loop; a `while` on constants unrolls",
    )


@contextmanager
def activated(new: Builder | None) -> Iterator[None]:
    token = _active.set(new)
    try:
        yield
    finally:
        _active.reset(token)


def active() -> Builder | None:
    return _active.get()


def builder() -> Builder:
    current = _active.get()
    if current is None:
        raise CompileError(
            "the tile language works only inside a kernel", fix="call this from a function decorated with @tj.kernel"
        )
    return current


def is_tracing() -> bool:
    return isinstance(builder(), Tracer)


def has_float64_array() -> bool:
    """Whether one of the kernel's arguments is."""
    b = builder()
    if isinstance(b, Tracer):
        return any(isinstance(each, TensorClass) and each.dtype is float64 for each in b.classes)
    return isinstance(b, Evaluator) and b.has_float64_array


def tracer() -> Tracer:
    current = builder()
    if not isinstance(current, Tracer):
        raise CompileError(
            "`reference` runs tile programs, not the explicit level",
            fix="call the kernel on host arrays, which runs it in the simulator",
        )
    return current
