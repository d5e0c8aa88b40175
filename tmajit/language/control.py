"""What rewritten control flow calls. On constants it does what Python would; on run-time values it emits IR."""

import builtins
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from tmajit.ir.core import Value
from tmajit.ir.dtypes import bool_, int64
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.language import launch, printing
from tmajit.language.context import is_tracing, tracer
from tmajit.language.elementwise import maximum, minimum
from tmajit.language.iteration import Range, Tiles, left_tiles_early
from tmajit.language.operands import Index, as_tile, convert, index_value
from tmajit.language.patterns import NOT_RETURNED
from tmajit.language.printing import formatted, joined
from tmajit.language.reach import Reach, cell_value
from tmajit.language.regions import Loop, branch, cells_of
from tmajit.language.state import check_aliased_lists, refuse_iterators
from tmajit.language.tile import Tile, describe

__all__ = ["NOT_RETURNED", "formatted", "joined"]

Thunk = Callable[[], Any]
Names = tuple[str, ...]

_EXHAUSTED = object()


def truth(x: object) -> Tile | bool:
    if not isinstance(x, Tile):
        return bool(x)
    x.check_is_condition()
    return x if x.dtype is bool_ else x.astype(bool_)


def if_(test: object, then: Thunk, otherwise: Thunk, assigned: Names = ()) -> Any:
    condition = truth(test)
    if isinstance(condition, Tile):
        return branch(condition.value, [then, otherwise], assigned)
    return then() if condition else otherwise()


def and_(first: object, rest: Thunk) -> Any:
    return if_(first, rest, lambda: first)


def or_(first: object, rest: Thunk) -> Any:
    return if_(first, lambda: first, rest)


def not_(x: object) -> Tile | bool:
    condition = truth(x)
    return ~condition if isinstance(condition, Tile) else not condition


def constant(x: Any, construct: str) -> Any:
    """For constructs that would quietly take a run-time value for some other object."""
    if isinstance(x, Tile):
        raise CompileError(f"{construct} cannot test a run-time value", fix="write `if x:`, or compare with `==`")
    return x


def equal(x: Any, y: Any) -> Any:
    """Lets shapes be compared: Python's own comparison of tuples needs a Python bool for each pair."""
    if not _are_tuples_with_tiles(x, y):
        return x == y
    return len(x) == len(y) and reduce(operator.and_, map(truth, map(equal, x, y)))


def unequal(x: Any, y: Any) -> Any:
    return not_(equal(x, y)) if _are_tuples_with_tiles(x, y) else x != y


def _are_tuples_with_tiles(x: object, y: object) -> bool:
    return isinstance(x, tuple) and isinstance(y, tuple) and any(isinstance(item, Tile) for item in (*x, *y))


def while_(test: Thunk, body: Thunk, assigned: Names) -> None:
    """Unrolls for as long as the condition is a constant."""
    while not isinstance(condition := truth(test()), Tile):
        if not condition:
            return
        tracer().count_unrolled()
        body()

    def run(_: list[Value]) -> Value:
        body()
        return convert(truth(test()), bool_)

    loop = Loop([body, test], assigned)
    again = loop.trace(0, run)
    loop.emit("while", [condition.value], [again])


def for_(iterable: Any, body: Callable[[Any], None], assigned: Names, looping: str | None, header: Thunk) -> None:
    """`looping` names the variable that `break` and `return` clear, if the body has either.

    `header` is never called: it shows what the iterable was made from.
    """
    if isinstance(iterable, range):
        iterable = Range.of(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Tiles):
        _for_tiles(iterable, body, assigned, looping)
    elif isinstance(iterable, Range):
        _for_range(iterable, body, assigned, looping)
    else:
        _for_unrolled(iterable, body, assigned, looping, header)


def _for_tiles(tiles: Tiles, body: Callable[[Any], None], assigned: Names, looping: str | None) -> None:
    def run(origins: list[Value]) -> None:
        body(tiles.item(origins))
        if looping and cell_value(cells_of(body)[looping]) is not True:
            raise left_tiles_early()

    extents = tiles.begin()
    loop = Loop([body], assigned, is_tiles=True)
    loop.trace(len(extents), run)
    loop.emit("tiles", extents, [], steps=tiles.steps)


def _is_positive(step: Index) -> bool:
    """Any other step costs a division, to count the iterations."""
    if not isinstance(step, Tile):
        return step > 0
    return step.value.made_by("num_sms", "block_count") is not None


def _for_range(bounds: Range, body: Callable[[Any], None], assigned: Names, looping: str | None) -> None:
    b = tracer()
    ascending = _is_positive(bounds.step) and not bounds.is_reversed
    count, first, stride = (0, 0, 0) if ascending else bounds.counted()
    start, stop, step = map(index_value, (bounds.start, bounds.stop, bounds.step) if ascending else (0, count, 1))

    def run(leading: list[Value]) -> Any:
        index = Tile(leading[0], weak=True)
        body(index if ascending else first + index * stride)
        return looping and cell_value(cells_of(body)[looping])

    loop = Loop([body], assigned)
    unbroken = loop.trace(1, run)
    if not (looping and loop.changes(looping)):
        loop.emit("for", [start, stop, step], [])
        return
    last = b.sub(b.apply("max", stop, b.add(int64.limits[0], step)), step)  # the following index may wrap
    with b.inside(loop.block):
        following = b.add(loop.block.args[0], step)
        again = b.apply("and", convert(unbroken, bool_), b.apply("lt", loop.block.args[0], last))
    loop.emit("while", [b.apply("lt", start, stop), start], [again, following], own=1)


def _for_unrolled(
    iterable: Iterable[Any], body: Callable[[Any], None], assigned: Names, looping: str | None, header: Thunk
) -> None:
    items = iter(iterable)
    while (unbroken := cell_value(cells_of(body)[looping]) if looping else True) is not False:
        if unbroken is not True:  # the loop may have ended, so it must not use up an iterator that others can see
            refuse_iterators(Reach([("", header)]))
        item = next(items, _EXHAUSTED)
        if item is _EXHAUSTED:
            return
        tracer().count_unrolled()
        if_(unbroken, partial(body, item), _nothing, assigned)


def _nothing() -> None:
    pass


def assert_(test: object, message: Thunk | None) -> None:
    condition = truth(test)
    if condition is True:
        return
    if condition is False and all(state.is_tiles for state in tracer().states):
        raise CompileError(f"assertion failed: {message()}" if message else "assertion failed")
    if isinstance(condition, Tile) and tracer().at_top_level and launch.known_at_launch(condition):
        launch.require(condition, printing.failure_without_values(message))
        return
    branch(convert(not_(condition), bool_), [partial(printing.record_failure, message), _nothing])


def require(condition: Any, message: str) -> None:
    """Refuses a call for which the condition is false, with an ArgumentError and before the kernel starts.

    The condition may depend on sizes, int and bool arguments and constants. Unlike `assert`, it costs the GPU nothing.
    """
    if not isinstance(message, str):
        raise CompileError(f"require's message must be a string, got {describe(message)}", fix="pass a constant text")
    if not is_tracing():
        if not condition:
            raise ArgumentError(message)
        return
    holds = truth(condition)
    if not launch.known_at_launch(holds) or not all(state.is_tiles for state in tracer().states):
        raise CompileError(
            "the launcher checks tj.require, so it can depend only on sizes and on int and bool arguments, "
            "and cannot stand under a run-time branch or loop",
            fix="use `assert`, which the kernel checks",
        )
    launch.require(holds if isinstance(holds, Tile) else as_tile(holds), message)


def check_state() -> None:
    """Follows each statement that may change an object, so that a refusal names that statement's line."""
    b = tracer()
    if b.states:
        b.states[-1].check()
    check_aliased_lists()


def range_(*arguments: Any) -> Range | range:
    return Range.of(*arguments) if any(isinstance(each, Tile) for each in arguments) else range(*arguments)


def backwards(function: Callable[[Any], Any], iterable: Any) -> Any:
    """`for ... in reversed(range(...))` stays a loop."""
    if function is reversed and isinstance(iterable, range):
        iterable = Range.of(iterable.start, iterable.stop, iterable.step)
    return function(iterable)


def _extreme(native: Callable[..., Any], elementwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def function(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1:
            arguments = (list(arguments[0]),)
        candidates = arguments[0] if len(arguments) == 1 else arguments
        if "key" in options or not any(isinstance(candidate, Tile) for candidate in candidates):
            return native(*arguments, **options)
        return reduce(elementwise, candidates)

    return function


BUILTINS: dict[str, Callable[..., Any]] = {
    "range": range_,
    "min": _extreme(min, minimum),
    "max": _extreme(max, maximum),
    "print": printing.record_print,
}


def builtin(function: Any, name: str) -> Any:
    """The kernel's version of a builtin, unless the user's code has given the name another meaning."""
    return BUILTINS[name] if function is getattr(builtins, name) else function
