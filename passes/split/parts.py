"""Runs one part of a split loop, and joins the parts' states, wherever those meet."""

from collections.abc import Iterator
from contextlib import contextmanager

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.types import scalar
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.split.bands import Uncut, epilogue_of
from tmajit.passes.split.loops import Divisible

INDEX = scalar(int64)


class Parted(Rewriter):
    count: Value  # of the parts of a tile, or of the shares of all

    def __init__(self, kernel: Kernel, found: Divisible) -> None:
        super().__init__(kernel)
        self.found, self.body = found, found.tiles.blocks[0]

    @contextmanager
    def for_each_part(self, tiles: Op) -> Iterator[Value]:
        """Emits the loop over tiles with a first axis of parts, and gives the part's number after the prologue."""
        b = self.b
        with b.inside(Block([Value(INDEX) for _ in range(len(tiles.operands) + 1)])) as block:
            part, *origins = block.args
            self.bind(self.body.args, origins)
            self.emit_all(self.found.prologue)
            yield part
            b.op("yield")
        b.op("tiles", [self.count, *self.operands(tiles)], [], [block], steps=(1, *tiles["steps"]), parts=True)

    def trips(self) -> Value:
        b, (start, stop, step) = self.b, (self[value] for value in self.found.loop.operands[:3])
        return b.cdiv(b.apply("max", b.sub(stop, start), 0), step)

    def run_part(self, first: Value, last: Value) -> list[Value]:
        """Makes the trips from one number up to another, and returns the state."""
        b, loop = self.b, self.found.loop
        start, stop, step = (self[value] for value in loop.operands[:3])
        bounds = b.add(start, b.mul(first, step)), b.apply("min", b.add(start, b.mul(last, step)), stop), step
        # A sum's first value is added when the parts are joined.
        initial = [self[x] if self.found.combiner else b.const(0, x.type) for x in loop.operands[3:]]
        return self.copy(loop, [*bounds, *initial])

    def run_equal_part(self, part: Value) -> list[Value]:
        b = self.b
        b.loc, trips = self.found.loop.loc, self.trips()
        each = b.cdiv(trips, self.count)
        return self.run_part(*(b.apply("min", b.mul(number, each), trips) for number in (part, b.add(part, 1))))

    def finish(self, state: list[Value]) -> None:
        """Runs the epilogue of a tile whose one part was its whole loop."""
        loop = self.found.loop
        if not self.found.combiner:
            sums = zip(loop.operands[3:], state, strict=True)
            state = [part if first.constant == 0 else self.b.add(self[first], part) for first, part in sums]
        whole = dict(zip(loop.results, state, strict=True))
        self.values.update((result, whole[own]) for result, own in self.found.results.items())
        self.emit_all(epilogue_of(self.found))

    def first_state(self, tiles: Uncut) -> list[Value]:
        initial = dict(zip(self.found.loop.results, self.found.loop.operands[3:], strict=True))
        return [tiles.values[initial[field]] for field in self.found.results.values() if tiles.has(field)]

    def combined(self, tiles: Uncut, state: list[Value], part: list[Value], number: Value) -> list[Value]:
        combiner = self.found.combiner
        if combiner is None:
            return list(map(self.b.add, state, part))
        (body,) = combiner.blocks
        tiles.values.update(zip(filter(tiles.has, self.found.loop.results), part, strict=True))
        needed = [place for place, field in enumerate(combiner.operands[3:]) if tiles.has(field)]
        self.values[body.args[0]] = number
        tiles.values.update(zip((body.args[1 + place] for place in needed), state, strict=True))
        tiles.emit_all(body.ops[:-1])
        return [tiles.values[body.yielded[place]] for place in needed]

    def run_epilogue(self, tiles: Uncut, state: list[Value]) -> None:
        results = [result for result, field in self.found.results.items() if tiles.has(field)]
        tiles.values.update(zip(results, state, strict=True))
        tiles.emit_all(epilogue_of(self.found))
