"""Traces the body of a run-time loop."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.errors import Error
from tmajit.ir.types import scalar
from tmajit.language.core.context import tracer, unobserved
from tmajit.tracing.control_flow.aliased_lists import ListContents, lists_in
from tmajit.tracing.control_flow.merging import (
    NOT_RETURNED,
    Mismatch,
    extracted,
    filled,
    generalised,
    holes,
    is_usable,
    overlaid,
    resolved,
    same,
    unify,
)
from tmajit.tracing.control_flow.outer_state import Outcome, OuterState, Regions, Slot
from tmajit.tracing.control_flow.regions import carried_values, cells_of, check_usable, lose
from tmajit.tracing.control_flow.retracing import History, OpenPasses, Pass
from tmajit.tracing.python_objects import ABSENT, cell_value, is_value
from tmajit.tracing.user_errors import LostNames


def watch_variables(frame: FrameType) -> Callable[[], list[str]]:
    """For `tiles` in a function that was not rewritten. See `TracingHooks`."""
    before = dict(frame.f_locals)
    state = OuterState(before.items(), is_tiles=True)
    state.open()

    def changed() -> list[str]:
        state.close()
        after = frame.f_locals
        rebound = [name for name, value in before.items() if not same(value, after.get(name))]
        return rebound + [slot.name for slot in state.rewind().changes if slot.name not in after]

    return changed


class Loop:
    """A loop's body, traced again until the types of what it carries have settled.

    The block's arguments are `leading` int64 values, which `run` receives, and then the carried values.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., object]],
        assigned: Collection[str],
        history: History | None = None,
        *,
        is_tiles: bool = False,
    ) -> None:
        self._state = OuterState([("", function) for function in functions], is_tiles=is_tiles)
        self._patterns: dict[Slot, Any] = {}  # the slots that are carried
        self._lost: dict[Slot, None] = {}  # those that change but cannot be carried
        self._history = history or tracer().part(OpenPasses)[-1].history_of(functions[0].__code__)
        self._guessed: set[Slot] = set()  # those that start as they last settled
        # The rest describes the latest trace of the body.
        self.block = Block()
        self._inside: dict[Slot, Any] = {}  # what the carried slots held when it began
        self._lists: dict[Slot, list[ListContents]] = {}  # and the lists within that
        self._outcome = Outcome({})
        self._arguments: list[Value] = []  # one per hole
        self._invariants: dict[Value, Value] = {}  # the arguments that never change, with their initial values
        self._initial: list[Value] = []
        self._next: list[Value] = []
        self._passed_out: dict[Slot, Any] = {}  # the patterns of what only the last trip hands on
        if is_tiles:
            return
        # Starting from run-time values spares most loops a second trace, and keeps `i = -1` from being a constant.
        for function in functions:
            for name, cell in cells_of(function).items():
                value = cell_value(cell)
                if name in assigned and is_usable(value) and holes(pattern := generalised(value, views=False)):
                    self._patterns[Slot(cell, 0, name, value)] = pattern

    def trace(self, leading: int, run: Callable[[list[Value]], Any]) -> Any:
        """Returns what `run` returned the last time. The block still lacks its yield."""
        b = tracer()
        outer, spent = b.part(OpenPasses)[-1], (b.op_count, b.unrolled)
        if outer.allows_guesses and self._history.patterns:
            outer.holds_guess = True
            self._guess()
        settled = False
        while True:
            b.op_count, b.unrolled = spent  # the limits are on the pass that is kept
            current = Pass(self._history, allows_guesses=not settled)
            result = self._trace_once(leading, run, current)
            settled = self._settle()
            if not settled:
                self._remember()
            elif outer.allows_guesses or not current.holds_guess:
                break
        outer.holds_guess |= current.holds_guess
        self._initial = carried_values(self._patterns, Outcome({}))
        with b.inside(self.block):
            self._next = carried_values(self._patterns, self._outcome)
        self._drop_invariants(leading)
        return result

    def _trace_once(self, leading: int, run: Callable[[list[Value]], Any], current: Pass) -> Any:
        b = tracer()
        carried = [Value(hole.type) for pattern in self._patterns.values() for hole in holes(pattern)]
        self.block = Block([*(Value(scalar(int64)) for _ in range(leading)), *carried])
        arguments = iter(carried)
        self._inside = {slot: filled(pattern, arguments) for slot, pattern in self._patterns.items()}
        self._lists = {slot: lists_in([value]) for slot, value in self._inside.items()}
        for slot, value in (self._inside | dict.fromkeys(self._lost, ABSENT)).items():
            slot.set(value)
        b.part(OpenPasses).append(current)
        try:
            with b.inside(self.block), self._state.running():
                result = run(self.block.args[:leading])
                self._outcome = self._state.rewind()
        finally:
            b.part(OpenPasses).pop()
        return result

    def _remember(self) -> None:
        patterns = self._patterns | dict.fromkeys(self._lost, ABSENT)
        self._history.patterns = {key: patterns[slot] for key, slot in self._state.slots().items() if slot in patterns}

    def _guess(self) -> None:
        for key, slot in self._state.slots().items():
            if key not in self._history.patterns or slot.entry is ABSENT:
                continue
            if self._history.patterns[key] is ABSENT:
                self._patterns.pop(slot, None)
                self._lost[slot] = None
            elif is_usable(slot.entry):
                with suppress(Mismatch):
                    old = self._patterns.get(slot, slot.entry)
                    self._patterns[slot] = unify(old, overlaid(old, self._history.patterns[key]))
                    self._guessed.add(slot)

    @unobserved
    def _settle(self) -> bool:
        """Widens the patterns to fit what the body left, and says whether they fitted already."""
        settled = True
        for slot in {**self._patterns, **self._outcome.changes}:
            if slot.entry is ABSENT or slot in self._lost:
                continue
            if slot not in self._patterns and same(slot.entry, self._outcome[slot]):
                continue
            old = self._patterns.get(slot, slot.entry)
            try:
                if self._state.is_tiles:
                    raise Mismatch(
                        "would be carried from one iteration of tj.tiles to the next, but they are independent",
                        "give it its first value inside the loop, or accumulate with tj.store(..., reduce='add')",
                    )
                check_usable(slot.entry)
                with tracer().inside(self.block):
                    check_usable(self._outcome[slot])
                new = unify(old, resolved(self._outcome[slot], self._outcome.items_of))
                settled &= slot in self._patterns and holes(new) == holes(old)
                self._patterns[slot] = new
            except Mismatch as mismatch:
                self._patterns.pop(slot, None)
                settled = False
                if slot in self._guessed:  # it may be the guess that does not fit
                    self._guessed.remove(slot)
                    continue
                if self._outcome[slot] is not ABSENT or slot.name not in tracer().part(LostNames):
                    lose(slot, mismatch, "loop")
                self._lost[slot] = None
        return settled

    def _drop_invariants(self, leading: int) -> None:
        """Values that the body turned out to pass on untouched need not be carried."""
        carried = list(zip(self.block.args[leading:], self._initial, self._next, strict=True))
        self._arguments = [argument for argument, _, _ in carried]
        self._invariants = {argument: first for argument, first, last in carried if last is argument}
        kept = [each for each in carried if each[0] not in self._invariants]
        self.block.args[leading:] = [argument for argument, _, _ in kept]
        self._initial = [first for _, first, _ in kept]
        self._next = [last for _, _, last in kept]

    def trace_entered(self, run: Callable[[list[Value]], Value], needed: Collection[str]) -> Value | None:
        """For a `while` that is sure to make a trip, so that what it cannot carry still has a value afterwards.

        Returns None, and leaves all as it was, if that fails or leaves one of the `needed` names without a value.
        """
        regions = tracer().part(Regions)
        failure = regions.failure
        try:
            again = self.trace(0, run)
        except Error:
            regions.failure = failure
            self._state.rewind()
            return None
        for slot in {**self._lost, **self._outcome.changes}:
            self._pass_out(slot)
        unbound = [slot for slot in self._state.slots().values() if slot.entry is ABSENT or slot in self._lost]
        return None if any(slot.name in needed and slot not in self._passed_out for slot in unbound) else again

    def _pass_out(self, slot: Slot) -> None:
        last = resolved(self._outcome[slot], self._outcome.items_of)
        with tracer().inside(self.block):
            if last is ABSENT or not is_usable(last) or (slot in self._patterns and not is_value(last)):
                return
            pattern = self._passed_out[slot] = last if is_value(last) else generalised(last, views=True)
            self._next += extracted(pattern, last)
        self._initial += extracted(pattern, NOT_RETURNED)
        unread = [Value(hole.type) for hole in holes(pattern)]
        self.block.args += unread
        self._arguments += unread

    def changes(self, name: str) -> bool:
        """Whether the body may leave that variable with another value."""
        return any(slot.name == name and self._varies(slot) for slot in {**self._patterns, **self._lost})

    def _varies(self, slot: Slot) -> bool:
        if slot in self._lost:
            return True
        last = self._outcome[slot]
        untouched = same(last, self._inside[slot]) and all(
            all(map(same, items, before)) for items, before in self._lists[slot]
        )
        return not (untouched or same(last, slot.entry))

    @unobserved
    def emit(
        self, name: str, operands: Sequence[Value], yielded: Sequence[Value], own: int = 0, **attrs: object
    ) -> None:
        """Ends the block and emits the loop. The first `own` results are the loop's, not the variables'."""
        b = tracer()
        with b.inside(self.block):
            b.op("yield", [*yielded, *self._next])
        if self._invariants:
            for op in self.block.walk():
                op.operands = [self._invariants.get(operand, operand) for operand in op.operands]
        result_types = [*[scalar(int64)] * own, *(value.type for value in self._initial)]
        results = iter(b.op(name, [*operands, *self._initial], result_types, [self.block], **attrs).results[own:])
        values = iter([self._invariants.get(argument) or next(results) for argument in self._arguments])
        final = {slot: filled(pattern, values) for slot, pattern in self._patterns.items()}
        final = {slot: value for slot, value in final.items() if self._varies(slot)}
        sources = [lists_in(slot.entry for slot in final), lists_in(self._outcome[slot] for slot in final)]
        merged = [*lists_in(final.values()), *(each for slot in final for each in self._lists[slot])]
        passed_out = {slot: filled(pattern, values) for slot, pattern in self._passed_out.items()}
        for slot in self._outcome.changes:
            if slot.entry is ABSENT and slot not in passed_out:
                fix = "give it a value before the loop, or loop over tj.unroll(...)"
                lose(slot, Mismatch("is bound on only some paths", fix), "loop")
        for slot, value in (final | dict.fromkeys(self._lost, ABSENT) | passed_out).items():
            slot.set(value)
        frozen = b.part(Regions).frozen
        frozen.add_if_aliased(sources, merged)
        frozen.add_if_aliased([lists_in(self._outcome[slot] for slot in passed_out)], lists_in(passed_out.values()))
