"""Traces the bodies of run-time branches and loops into blocks, and carries the variables that they change."""

from collections.abc import Callable, Collection, Sequence
from types import CellType
from typing import Any

from tmajit.ir.core import Block, Value
from tmajit.ir.dtypes import bool_, int64
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import ARITHMETIC, OPS
from tmajit.ir.types import scalar
from tmajit.language.blame import display_name
from tmajit.language.context import tracer, user_location
from tmajit.language.patterns import Mismatch, extracted, filled, generalised, holes, is_usable, resolved, same, unify
from tmajit.language.reach import ABSENT, cell_value
from tmajit.language.state import Outcome, Slot, Snapshot, State, freeze_if_aliased, lists_in

MAX_SPECULATED_OPS = 24


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _lose(slot: Slot, mismatch: Mismatch, construct: str) -> None:
    """A variable that cannot be carried is an error only if it is read, since many are mere temporaries."""
    reason, fix = mismatch.args
    reason = f"{reason} (see the {construct} at line {user_location().line})"
    if not slot.is_variable:
        raise CompileError(f"{display_name(slot.name)} {reason}", fix=fix)
    tracer().unbound[slot.name] = (reason, fix)


def _check_usable(value: Any) -> None:
    if not is_usable(value):
        raise Mismatch("was made in a `with` block that has ended", "compute it again here")


def branch(condition: Value, arms: Sequence[Callable[[], Any]], assigned: Collection[str] = ()) -> Any:
    """Emits an `if` over two functions, and returns their merged result."""
    b = tracer()
    state = State([("", arm) for arm in arms], assigned)
    known_reasons = dict(b.unbound)
    result = Slot(CellType(), 0, "", ABSENT)
    blocks, outcomes = [Block(), Block()], []
    for arm, block in zip(arms, blocks, strict=True):
        with b.inside(block), state.running():
            value = arm()
            outcomes.append(state.rewind())
        outcomes[-1].changes[result] = value

    patterns: dict[Slot, Any] = {}
    rebound: list[Slot] = []
    lost: list[Slot] = []
    for slot in {**outcomes[0].changes, **outcomes[1].changes}:
        if same(outcomes[0][slot], outcomes[1][slot]):
            slot.set(outcomes[0][slot])
            continue
        try:
            for outcome, block in zip(outcomes, blocks, strict=True):
                with b.inside(block):
                    _check_usable(outcome[slot])
            patterns[slot] = unify(*(resolved(outcome[slot], outcome.items_of) for outcome in outcomes))
            rebound.append(slot)
        except Mismatch as mismatch:
            if slot is result:
                raise CompileError(f"this expression {mismatch.args[0]}", fix=mismatch.args[1]) from None
            lost_within = any(outcome[slot] is ABSENT for outcome in outcomes) and slot.entry is not ABSENT
            if not (lost_within and b.unbound.get(slot.name) is not known_reasons.get(slot.name)):
                _lose(slot, mismatch, "`if`")
            lost.append(slot)

    for outcome, block in zip(outcomes, blocks, strict=True):
        with b.inside(block):
            b.op("yield", _carried(patterns, outcome))
    sources = [lists_in(outcome[slot] for slot in rebound) for outcome in outcomes]
    results = iter(_emit_if(condition, blocks))
    merged = {slot: filled(pattern, results) for slot, pattern in patterns.items()}
    for slot, value in (merged | dict.fromkeys(lost, ABSENT)).items():
        slot.set(value)
    freeze_if_aliased(sources, lists_in(merged.values()))
    assert isinstance(result.holder, CellType)
    return result.holder.cell_contents


def _carried(patterns: dict[Slot, Any], outcome: Outcome) -> list[Value]:
    return [
        value
        for slot, pattern in patterns.items()
        for value in extracted(pattern, resolved(outcome[slot], outcome.items_of))
    ]


def _emit_if(condition: Value, blocks: list[Block]) -> list[Value]:
    """A few scalar operations are done on both paths, so that the passes see conditions and bounds as arithmetic."""
    b = tracer()
    ops = [op for block in blocks for op in block.ops[:-1]]
    own = [op for op in ops if not (OPS[op.name].pure and not op.blocks and b.spare.issuperset(op.results))]
    is_arithmetic = all(op.name == "const" or (op.name in ARITHMETIC and op.name != "assume") for op in own)
    values = [*(value for op in own for value in op.results), *blocks[0].yielded]
    if len(own) > MAX_SPECULATED_OPS or not is_arithmetic or any(value.shape for value in values):
        return b.op("if", [condition], [value.type for value in blocks[0].yielded], blocks).results
    b.adopt(ops)
    return [_select(condition, x, y) for x, y in zip(blocks[0].yielded, blocks[1].yielded, strict=True)]


def _select(condition: Value, x: Value, y: Value) -> Value:
    b = tracer()
    if x.dtype is bool_ and (y is condition or y.constant is False):
        return b.apply("and", condition, x)
    if x.dtype is bool_ and (x is condition or x.constant is True):
        return b.apply("or", condition, y)
    return b.select(condition, x, y)


class Loop:
    """A loop's body, traced again until the types of what it carries have settled.

    The block's arguments are `leading` int64 values, which `run` receives, and then the carried values.
    """

    def __init__(self, functions: Sequence[Callable[..., Any]], assigned: Collection[str], *, is_tiles: bool = False):
        self._state = State([("", function) for function in functions], assigned, is_tiles=is_tiles)
        self._patterns: dict[Slot, Any] = {}  # the slots that are carried
        self._lost: dict[Slot, None] = {}  # those that change but cannot be carried
        # The rest describes the latest trace of the body.
        self.block = Block()
        self._inside: dict[Slot, Any] = {}  # what the carried slots held when it began
        self._lists: dict[Slot, list[Snapshot]] = {}  # and the lists within that
        self._outcome = Outcome({})
        self._arguments: list[Value] = []  # one per hole
        self._invariants: dict[Value, Value] = {}  # the arguments that never change, with their initial values
        self._initial: list[Value] = []
        self._next: list[Value] = []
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
        while True:
            carried = [Value(hole.type) for pattern in self._patterns.values() for hole in holes(pattern)]
            self.block = Block([*(Value(scalar(int64)) for _ in range(leading)), *carried])
            arguments = iter(carried)
            self._inside = {slot: filled(pattern, arguments) for slot, pattern in self._patterns.items()}
            self._lists = {slot: lists_in([value]) for slot, value in self._inside.items()}
            for slot, value in (self._inside | dict.fromkeys(self._lost, ABSENT)).items():
                slot.set(value)
            with b.inside(self.block), self._state.running():
                result = run(self.block.args[:leading])
                self._outcome = self._state.rewind()
            if self._settle():
                break
        self._initial = _carried(self._patterns, Outcome({}))
        with b.inside(self.block):
            self._next = _carried(self._patterns, self._outcome)
        self._drop_invariants(leading)
        return result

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
                _check_usable(slot.entry)
                with tracer().inside(self.block):
                    _check_usable(self._outcome[slot])
                new = unify(old, resolved(self._outcome[slot], self._outcome.items_of))
                settled &= slot in self._patterns and holes(new) == holes(old)
                self._patterns[slot] = new
            except Mismatch as mismatch:
                if self._outcome[slot] is not ABSENT or slot.name not in tracer().unbound:
                    _lose(slot, mismatch, "loop")
                self._patterns.pop(slot, None)
                self._lost[slot] = None
                settled = False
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

    def emit(self, name: str, operands: Sequence[Value], yielded: Sequence[Value], own: int = 0, **attrs: Any) -> None:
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
        for slot in self._outcome.changes:
            if slot.entry is ABSENT:
                fix = "give it a value before the loop, or loop over tj.unroll(...)"
                _lose(slot, Mismatch("is bound on only some paths", fix), "loop")
        for slot, value in (final | dict.fromkeys(self._lost, ABSENT)).items():
            slot.set(value)
        freeze_if_aliased(sources, [*lists_in(final.values()), *(each for slot in final for each in self._lists[slot])])
