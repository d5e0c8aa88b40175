"""The steps of a bitonic sort that stay within a warp.

A merge first compares each key with its mirror image in the other half, so every step puts the greater key first. Steps
between lanes differ only in a mask, so they form loops, which keeps the code of a long sort short.
"""

from collections.abc import Callable

from tmajit.backends.ptx.code import Reg, integer
from tmajit.backends.ptx.emitter import Emitter, Registers, State, emits, lines_of, tiles_from
from tmajit.backends.ptx.shuffles import shuffle
from tmajit.ir.core import Op
from tmajit.ir.layouts import LANE_BITS, WARP, with_axis

Runs = list[list[State]]  # a thread's keys, of each line

_LOOP_FROM_KEYS = 8  # in one thread; with fewer, a loop's own instructions would count


class _Network:
    def __init__(self, e: Emitter, op: Op) -> None:
        self.e, self.code, self.op = e, e.code, op
        self.axis, result = op["axis"], op.results[0]
        self.layout = result.layout
        self.run = self.layout.run(self.axis, 1 << (result.shape[self.axis] - 1).bit_length())
        self.masks = [1 << bit for bit, digit in enumerate(self.layout.lanes) if digit.axis == self.axis]
        self.lines = lines_of(e, op.operands[: len(op.results)], self.axis)

    def results(self, runs: Runs) -> list[Registers]:
        lines = {at: dict(enumerate(run)) for at, run in zip(self.lines, runs, strict=True)}
        return tiles_from(lines, self.op.results, self.axis)

    def is_greater(self, x: State, y: State) -> Reg:
        """In PTX, since LLVM turns comparisons into minima and maxima, and is very slow on a network of them."""
        *higher, lowest = (f"u{word.type[1:]} $0, ${1 + at}, ${1 + len(x) + at}" for at, word in enumerate(x))
        steps = [f"setp.gt.{lowest};", *(f"setp.ge.and.{each}, $0; setp.gt.or.{each}, $0;" for each in higher[::-1])]
        return self.code.asm(" ".join(steps), [*x, *y], ["i1"], pure=True)[0]

    def ordered(self, x: State, y: State) -> tuple[State, State]:
        """The greater and the lesser. The zeros that fill a run take no instruction."""
        if all(word.number == 0 for word in y):
            return x, y
        if all(word.number == 0 for word in x):
            return y, x
        if [word.type for word in x] == ["i32"]:
            high, low = (self.code.asm(f"{op}.u32 $0, $1, $2;", [*x, *y], ["i32"], pure=True) for op in ("max", "min"))
            return tuple(high), tuple(low)
        swap = self.is_greater(y, x)
        return self.select(swap, y, x), self.select(swap, x, y)

    def select(self, condition: Reg, x: State, y: State) -> State:
        return tuple(self.code.select(condition, first, second) for first, second in zip(x, y, strict=True))

    def in_registers(self, runs: Runs, flipped: int) -> Runs:
        """Orders each two keys whose places differ in these bits."""
        runs = [list(run) for run in runs]
        for run in runs:
            for first, second in ((place, place ^ flipped) for place in range(self.run) if place < place ^ flipped):
                run[first], run[second] = self.ordered(run[first], run[second])
        return runs

    def merged_in_registers(self, runs: Runs, length: int) -> Runs:
        for power in reversed(range(length.bit_length() - 1)):
            runs = self.in_registers(runs, 1 << power)
        return runs

    def against(self, runs: Runs, partners: Runs, is_second: Reg, mirrored: bool) -> Runs:
        """Of each pair, the first thread keeps the greater key and the second the lesser."""

        def kept(own: State, other: State) -> State:
            return self.select(self.code.op("xor", self.is_greater(other, own), is_second), other, own)

        pairs = zip(runs, partners, strict=True)
        return [list(map(kept, run, others[::-1] if mirrored else others)) for run, others in pairs]

    def in_lanes(self, runs: Runs, level: Reg, mirrored: bool) -> Runs:
        code = self.code
        table = integer("i32", sum(mask << LANE_BITS * place for place, mask in enumerate(self.masks)))
        mask = code.op("and", code.op("lshr", table, code.op("mul", level, LANE_BITS)), WARP - 1)
        flipped = code.op("and", code.op("sub", code.op("shl", mask, 1), 1), sum(self.masks)) if mirrored else mask
        partners = [[tuple(shuffle(self.e, "bfly", word, flipped) for word in key) for key in run] for run in runs]
        return self.against(runs, partners, code.op("icmp ne", code.op("and", self.e.lane, mask), 0), mirrored)

    def repeated(self, runs: Runs, count: Reg, step: Callable[[Runs, Reg], Runs]) -> Runs:
        if count.number is not None and (count.number < 2 or len(runs) * self.run < _LOOP_FROM_KEYS):
            for index in range(count.number):
                runs = step(runs, integer("i32", index))
            return runs

        def flat(runs: Runs) -> list[Reg]:
            return [word for run in runs for key in run for word in key]

        def nested(registers: list[Reg]) -> Runs:
            words = iter(registers)
            return [[tuple(next(words) for _ in key) for key in run] for run in runs]

        _, *last = self.code.loop(
            [integer("i32", 0), *flat(runs)],
            lambda state: self.code.op("icmp ult", state[0], count),
            lambda state: [self.code.op("add", state[0], 1), *flat(step(nested(state[1:]), state[0]))],
        )
        return nested(last)

    def merged(self, runs: Runs, levels: Reg) -> Runs:
        """Sorts blocks of `2 ** levels` lanes, each of which is bitonic."""

        def step(runs: Runs, index: Reg) -> Runs:
            return self.in_lanes(runs, self.code.op("sub", self.code.op("add", levels, -1), index), mirrored=False)

        return self.merged_in_registers(self.repeated(runs, levels, step), self.run)


@emits("warp_sort")
def warp_sort(e: Emitter, op: Op) -> list[Registers]:
    network, axis, source = _Network(e, op), op["axis"], op.operands[0]
    zero = tuple(integer(f"i{word.dtype.bits}", 0) for word in op.results)
    runs = []
    for at, line in network.lines.items():
        holds = [e.holds(source.layout, source.shape, with_axis(at, axis, offset), [axis]) for offset in line]
        keys = [network.select(is_held, key, zero) for is_held, key in zip(holds, line.values(), strict=True)]
        runs.append(keys + [zero] * (network.run - len(keys)))
    for half in (1 << power for power in range(network.run.bit_length() - 1)):
        runs = network.merged_in_registers(network.in_registers(runs, 2 * half - 1), half)

    def merge(runs: Runs, level: Reg) -> Runs:
        return network.merged(network.in_lanes(runs, level, mirrored=True), level)

    return network.results(network.repeated(runs, integer("i32", len(network.masks)), merge))


@emits("warp_merge")
def warp_merge(e: Emitter, op: Op) -> list[Registers]:
    network, axis, stride = _Network(e, op), op["axis"], op["stride"]
    given = lines_of(e, op.operands[len(op.results) :], axis)
    runs, partners = ([list(lines[at].values()) for at in network.lines] for lines in (network.lines, given))
    is_second = e.code.op("icmp ne", e.code.op("and", e.thread_offset(network.layout, axis), stride), 0)
    runs = network.against(runs, partners, is_second, bool(op.get("mirrored")))
    if stride == network.run << len(network.masks):
        runs = network.merged(runs, integer("i32", len(network.masks)))
    return network.results(runs)
