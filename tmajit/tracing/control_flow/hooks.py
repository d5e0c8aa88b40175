"""What rewritten control flow calls. On constants it does what Python would; on run-time values it emits IR."""

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

from tmajit.ir.core import Value
from tmajit.ir.dtypes import bool_, int64
from tmajit.ir.errors import CompileError
from tmajit.language import launch_values, printing
from tmajit.language.core.context import tracer
from tmajit.language.core.host_values import decided
from tmajit.language.core.operands import convert, index_value
from tmajit.language.core.tile import Index, Tile
from tmajit.language.elementwise import maximum, minimum, truth
from tmajit.language.iteration import Range, Tiles, left_tiles_early
from tmajit.language.printing import formatted, joined
from tmajit.tracing.control_flow.branches import branch
from tmajit.tracing.control_flow.loops import Loop
from tmajit.tracing.control_flow.merging import NOT_RETURNED
from tmajit.tracing.control_flow.outer_state import OuterState
from tmajit.tracing.control_flow.regions import cells_of
from tmajit.tracing.control_flow.retracing import OpenPasses
from tmajit.tracing.python_objects import ABSENT, cell_value

__all__ = ["NOT_RETURNED", "formatted", "joined", "truth"]

Thunk = Callable[[], Any]
Body = Callable[[Any], None]
Names = tuple[str, ...]

_EXHAUSTED = object()


def if_(test: object, then: Thunk, otherwise: Thunk) -> Any:
    condition = truth(test)
    holds = decided(condition.value) if isinstance(condition, Tile) else condition
    if isinstance(condition, Tile) and holds is None:
        return branch(condition.value, [then, otherwise])
    return then() if holds else otherwise()


def and_(first: object, rest: Thunk) -> Any:
    return if_(first, rest, lambda: first)


def or_(first: object, rest: Thunk) -> Any:
    return if_(first, lambda: first, rest)


def not_(x: object) -> Tile | bool:
    """Like Python's bool, the result is never padding."""
    condition = truth(x)
    return Tile((~condition).value) if isinstance(condition, Tile) else not condition


def constant(x: object, construct: str) -> Any:
    """For constructs that would quietly take a run-time value for some other object."""
    if isinstance(x, Tile):
        raise CompileError(f"{construct} cannot test a run-time value", fix="write `if x:`, or compare with `==`")
    return x


def equal(x: Any, y: Any) -> Any:
    """Lets shapes be compared: Python's own comparison of tuples needs a Python bool for each pair."""
    if not _are_tuples_with_tiles(x, y):
        return x == y
    return len(x) == len(y) and reduce(operator.and_, map(truth, map(equal, x, y)))


def unequal(x: object, y: object) -> Any:
    return not_(equal(x, y)) if _are_tuples_with_tiles(x, y) else x != y


def _are_tuples_with_tiles(x: object, y: object) -> bool:
    return isinstance(x, tuple) and isinstance(y, tuple) and any(isinstance(item, Tile) for item in (*x, *y))


def while_(test: Thunk, body: Thunk, assigned: Names) -> None:
    """Unrolls for as long as the condition is a constant.

    The trip that ends this is then in the IR twice, unrolled and as the loop's body. So that nested loops do not double
    at each level, one that is met again starts its run-time loop with that trip.
    """

    def run(_: list[Value]) -> Value:
        body()
        return convert(truth(test()), bool_)

    b, trip = tracer(), None
    passes = b.part(OpenPasses)
    while not isinstance(condition := truth(test()), Tile):
        if not condition:
            return
        b.count_unrolled()
        trip = passes[-1].history_of(body.__code__)
        if trip.bound_after is not None and not trip.must_unroll:
            loop = Loop([body, test], assigned, trip)
            if again := loop.trace_entered(run, trip.bound_after):
                loop.emit("while", [convert(True, bool_)], [again])
                return
            trip.must_unroll = True
        with passes.unrolling(trip):
            body()
    loop = Loop([body, test], assigned, trip)
    loop.emit("while", [condition.value], [loop.trace(0, run)])
    if trip:
        cells = cells_of(body) | cells_of(test)
        trip.bound_after = {name for name in assigned if name in cells and cell_value(cells[name]) is not ABSENT}


def for_(iterable: Any, body: Body, assigned: Names, looping: str | None = None, header: Thunk | None = None) -> None:
    """If the body has a `break` or a `return`, `looping` names the variable that they clear.

    `header` comes with it, and is never called: it shows what the iterable was made from.
    """
    if isinstance(iterable, range):
        iterable = Range.of(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Tiles):
        _for_tiles(iterable, body, assigned, looping)
    elif isinstance(iterable, Range):
        _for_range(iterable, body, assigned, looping)
    else:
        _for_unrolled(iterable, body, looping, header)


def _for_tiles(tiles: Tiles, body: Body, assigned: Names, looping: str | None) -> None:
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


def _for_range(bounds: Range, body: Body, assigned: Names, looping: str | None) -> None:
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


def _for_unrolled(iterable: Iterable[object], body: Body, looping: str | None, header: Thunk | None) -> None:
    items = iter(iterable)
    while (unbroken := cell_value(cells_of(body)[looping]) if looping else True) is not False:
        item = next(items, _EXHAUSTED) if unbroken is True else _next_without_effect(items, header)
        if item is _EXHAUSTED:
            return
        tracer().count_unrolled()
        if_(unbroken, partial(body, item), _nothing)


def _next_without_effect(items: Iterator[object], header: Thunk | None) -> object:
    """The loop may have ended at run time, so it must not use up an iterator that others can see."""
    state = OuterState([("", header)])
    with state.running():
        state.refuse_iterators()
        item = next(items, _EXHAUSTED)
        if changes := state.rewind().changes:
            raise CompileError(
                f"the iterator of this loop changes `{next(iter(changes)).name}`, but the loop may have ended",
                fix="make the items a tuple before the loop",
            )
    return item


def _nothing() -> None:
    pass


def assert_(test: object, message: Thunk | None) -> None:
    condition = truth(test)
    if condition is True:
        return
    if condition is False and not tracer().conditional_depth:
        raise CompileError(f"assertion failed: {message()}" if message else "assertion failed")
    if isinstance(condition, Tile) and tracer().at_top_level and launch_values.known_at_launch(condition):
        launch_values.check_at_launch(condition, printing.failure_without_values(message))
        return
    branch(convert(not_(condition), bool_), [partial(printing.record_failure, message), _nothing])


def range_(*arguments: Any) -> Range | range:
    return Range.of(*arguments) if any(isinstance(each, Tile) for each in arguments) else range(*arguments)


def backwards(function: Callable[[Any], Any], iterable: object) -> Any:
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


def builtin(function: object, name: str) -> Any:
    """The kernel's version of a builtin, unless the user's code has given the name another meaning."""
    return BUILTINS[name] if function is getattr(builtins, name) else function
