"""Reductions and scans with a combiner, within a warp.

Blocks of a line are joined from the smallest up, through registers and through lanes in turn, as the layout's strides
come. A combiner has no identity, so a block that lies past the tile's edge is left out by a select.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tmajit.backends.ptx.code import TRUE, Reg
from tmajit.backends.ptx.control import emit_ops
from tmajit.backends.ptx.emitter import Emitter, Registers, State, emits, lines_of, tiles_from
from tmajit.backends.ptx.shuffles import Mode, shuffle
from tmajit.ir.core import Op
from tmajit.ir.layouts import Digit
from tmajit.ir.ops.lines import captured_by, tiles_of

Line = dict[int, State]  # by register offset


class _Part(NamedTuple):
    """Some elements combined, of which a thread may have none."""

    state: State
    is_present: Reg


def _runs(offsets: Iterable[int], length: int) -> list[list[int]]:
    runs = defaultdict(list)
    for offset in offsets:
        runs[offset // length].append(offset)
    return list(runs.values())


class _Combiner:
    """Works towards greater offsets, or in `reverse` towards lesser ones."""

    def __init__(self, e: Emitter, op: Op, reverse: bool) -> None:
        self.e, self.code, self.reverse = e, e.code, reverse
        self.function, self.axis = op["combine"], op["axis"]
        self.captured = [e[value] for value in captured_by(op)]
        self.layout, self.extent = op.operands[0].layout, op.operands[0].shape[self.axis]
        self.piece = self.layout.piece(self.axis, self.extent)
        self.lines = lines_of(e, op.operands[: len(op.results)], self.axis)
        on_axis = [(bit, digit) for bit, digit in enumerate(self.layout.lanes) if digit.axis == self.axis]
        self.lane_digits = sorted(on_axis, key=lambda pair: pair[1].stride)

    def select(self, condition: Reg, first: State, second: State) -> State:
        return tuple(self.code.select(condition, x, y) for x, y in zip(first, second, strict=True))

    def shuffle(self, mode: Mode, state: State, lane: Reg | int) -> State:
        return tuple(shuffle(self.e, mode, x, lane) for x in state)

    def joined(self, passed: _Part | None, own: State) -> State:
        """`own`, combined with what the work has passed before it."""
        if passed is None:
            return own
        left, right = (own, passed.state) if self.reverse else (passed.state, own)
        self.e.values.update(zip(self.function.args, (*left, *right, *self.captured), strict=True))
        emit_ops(self.e, self.function.ops)
        return self.select(passed.is_present, tuple(self.e[value] for value in self.function.yielded), own)

    def is_inside(self, offset: int, joined: Sequence[Digit]) -> Reg:
        """Whether the block at this offset has an element. It spans these digits."""
        rest = self.layout.map(lambda digit: Digit(digit.size) if digit in joined else digit)
        if offset + rest.reach(self.axis) < self.extent:
            return TRUE
        return self.code.op("icmp slt", self.e.thread_offset(rest, self.axis), self.extent - offset)


class _Reducer(_Combiner):
    """Only the first lane of each block has its total, and hands it out at the end, so that all copies agree."""

    def __init__(self, e: Emitter, op: Op) -> None:
        super().__init__(e, op, reverse=True)
        self.is_commutative = bool(op.get("commutative"))

    def in_registers(self, line: Line, length: int, joined: list[Digit]) -> Line:
        """A tree is more accurate than a chain, and has more to run at once."""

        def total(offsets: list[int]) -> State:
            if len(offsets) == 1:
                return line[offsets[0]]
            left, right = offsets[: len(offsets) // 2], offsets[len(offsets) // 2 :]
            own = total(left)
            return self.joined(_Part(total(right), self.is_inside(right[0], joined)), own)

        return {run[0]: total(run) for run in _runs(line, length)}

    def totals(self, line: Line) -> Line:
        joined: list[Digit] = []
        mask = 0
        if self.is_commutative:
            line = self.in_registers(line, self.extent, joined)
        for bit, digit in self.lane_digits:
            if self.is_commutative or digit.stride < self.piece:
                line = self.in_registers(line, digit.stride, joined)
                joined.append(digit)
                mask |= 1 << bit
                for offset, own in line.items():
                    is_present = self.is_inside(offset + digit.stride, joined)
                    line[offset] = self.joined(_Part(self.shuffle("bfly", own, 1 << bit), is_present), own)
        first_lane = self.code.op("and", self.e.lane, ~mask)
        return {
            offset // self.piece: self.shuffle("idx", total, first_lane) if mask else total
            for offset, total in self.in_registers(line, self.piece, joined).items()
        }


_Level = dict[int, tuple[int, _Part | None]]  # for each block, the larger one that it joins and what precedes it there


class _Scanner(_Combiner):
    """Sweeps up to the total of each piece, then down to what precedes each run of registers.

    Forwards, what lies past the edge comes last and harms nothing.
    """

    def __init__(self, e: Emitter, op: Op) -> None:
        super().__init__(e, op, bool(op.get("reverse")))

    def in_registers(self, line: Line, length: int, joined: list[Digit]) -> tuple[_Level, Line]:
        level: _Level = {}
        totals: Line = {}
        for run in _runs(line, length):
            passed = None
            for offset in reversed(run) if self.reverse else run:
                level[offset], totals[run[0]] = (run[0], passed), self.joined(passed, line[offset])
                passed = _Part(totals[run[0]], self.is_inside(offset, joined) if self.reverse else TRUE)
        return level, totals

    def in_lanes(self, line: Line, bit: int, joined: list[Digit]) -> tuple[_Level, Line]:
        """Across the last of the `joined` digits, which is this bit of the lane's number."""
        code, level, totals = self.code, _Level(), Line()
        is_later = code.op("icmp eq" if self.reverse else "icmp ne", code.op("and", self.e.lane, 1 << bit), 0)
        for offset, own in line.items():
            other = self.shuffle("bfly", own, 1 << bit)
            has_earlier = self.is_inside(offset + joined[-1].stride, joined) if self.reverse else TRUE
            level[offset] = offset, _Part(other, code.all(is_later, has_earlier))
            earlier, later = self.select(is_later, other, own), self.select(is_later, own, other)
            totals[offset] = self.joined(_Part(earlier, has_earlier), later)
        return level, totals

    def sweep_up(self, line: Line) -> tuple[list[_Level], Line]:
        levels: list[_Level] = []
        joined: list[Digit] = []
        for bit, digit in self.lane_digits:
            if digit.stride < self.piece:
                registers, line = self.in_registers(line, digit.stride, joined)
                joined.append(digit)
                lanes, line = self.in_lanes(line, bit, joined)
                levels += [registers, lanes]
        registers, totals = self.in_registers(line, self.piece, joined)
        return [*levels, registers], totals

    def merged(self, far: _Part | None, near: _Part | None) -> _Part | None:
        if far is None or near is None:
            return far or near
        state = self.select(near.is_present, self.joined(far, near.state), far.state)
        is_certain = TRUE in (far.is_present, near.is_present)
        return _Part(state, TRUE if is_certain else self.code.op("or", far.is_present, near.is_present))

    def before_pieces(self, offsets: Iterable[int], totals: Line) -> dict[int, _Part | None]:
        """Each thread scans the totals of all pieces, and picks out what precedes its own."""
        code, pieces = self.code, self.layout.map(lambda d: d if d.stride >= self.piece else Digit(d.size))
        own, starts = self.e.thread_offset(pieces, self.axis), pieces.thread_offsets(self.axis)
        before: Line = {}
        passed = None
        for number in sorted(totals, reverse=self.reverse):
            if passed:
                before[number * self.piece] = passed.state
            passed = _Part(self.joined(passed, totals[number]), TRUE)
        found: dict[int, _Part | None] = {}
        for offset in offsets:
            known = [start for start in starts if offset + start in before]
            if not known:
                found[offset] = None
                continue
            state = before[offset + known[0]]
            for start in known[1:]:
                state = self.select(code.op("icmp eq", own, start), before[offset + start], state)
            opening = (max(totals) * self.piece if self.reverse else 0) - offset
            found[offset] = _Part(state, code.op("icmp ne", own, opening) if opening in starts else TRUE)
        return found

    def scanned(self, line: Line, totals: Line) -> Line:
        (runs, *levels), pieces = self.sweep_up(line)
        before = self.before_pieces(pieces, totals)
        for level in reversed(levels):
            before = {at: self.merged(before[larger], near) for at, (larger, near) in level.items()}
        return {at: self.joined(before[run], self.joined(near, line[at])) for at, (run, near) in runs.items()}


@emits("partial_reduce_with")
def partial_reduce_with(e: Emitter, op: Op) -> list[Registers]:
    reducer = _Reducer(e, op)
    return tiles_from({at: reducer.totals(line) for at, line in reducer.lines.items()}, op.results, op["axis"])


@emits("scan_totals")
def scan_totals(e: Emitter, op: Op) -> list[Registers]:
    """The scan that follows spells out the same instructions, which are then emitted once."""
    scanner, totals = _Scanner(e, op), {}
    for at, line in scanner.lines.items():
        _, pieces = scanner.sweep_up(line)
        totals[at] = {offset // scanner.piece: total for offset, total in pieces.items()}
    return tiles_from(totals, op.results, op["axis"])


@emits("partial_scan_with")
def partial_scan_with(e: Emitter, op: Op) -> list[Registers]:
    scanner, given = _Scanner(e, op), tiles_of(op)[len(op.results) :]
    totals = lines_of(e, given, op["axis"]) if given else {}
    scanned = {at: scanner.scanned(line, totals.get(at, {})) for at, line in scanner.lines.items()}
    return tiles_from(scanned, op.results, op["axis"])
