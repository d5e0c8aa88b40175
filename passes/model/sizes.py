"""The sizes that a kernel's time depends on, as the launcher can estimate them."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress
from typing import Generic, NamedTuple, TypeVar

from tmajit.ir.core import Op, Value
from tmajit.ir.dtypes import bool_, int64
from tmajit.ir.hardware.targets import MAX_TILES
from tmajit.ir.layouts import SECTOR_BYTES
from tmajit.ir.steps import Steps, Term
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.model.workload import Survey, step_of

L2_LINE = 128
OFF_SECTORS = 2  # as `straddles` counts
LONGEST = 2**31  # past this a size changes no choice, and within it no estimate overflows
_UNKNOWN_TRIPS = 16
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "le")
_MOST_DEPTH = 64

N = TypeVar("N")


class Sizes(NamedTuple, Generic[N]):
    extents: list[N]  # of `tiles`
    spans: list[N]  # of each loop, from its start to its stop
    kibibytes: N  # of all the tensors
    sms: N


class SizeReader:
    """Estimates are for the tile in the middle. `argument` gives the term of an `arg` op."""

    def __init__(self, survey: Survey, steps: Steps, argument: Callable[[Op], Term]) -> None:
        self.survey, self.steps, self.argument = survey, steps, argument
        self.known: dict[Value, Term | None] = {}
        origins = survey.tiles.blocks[0].args
        extents = [self.extent(value, origin) for value, origin in zip(survey.tiles.operands, origins, strict=True)]
        self.known = {origin: extent // 2 for origin, extent in zip(origins, extents, strict=True)}
        spans = [self.span(loop) for loop in survey.loops]
        self.sizes = Sizes(extents, spans, self.kibibytes(), steps.add("num_sms"))

    def estimate(self, value: Value, depth: int = _MOST_DEPTH) -> Term | None:
        if value not in self.known:
            self.known[value] = self.derived(value.op, depth) if value.op and depth else None
        return self.known[value]

    def derived(self, op: Op, depth: int) -> Term | None:
        if len(op.results) != 1 or op.result.is_tile or op.result.dtype.is_float:
            return None
        if op.name == "arg":
            return self.argument(op)
        if op.name in ("const", "num_sms"):
            return self.steps.add(op.name, **op.attrs)
        if op.name not in (*_ARITHMETIC, "assume", "cast", "select"):
            return None
        if op.name == "select" and None not in (terms := [self.estimate(value, depth - 1) for value in op.operands]):
            return self.steps.add("select", *(term for term in terms if term is not None))
        operands = op.operands[op.name == "select" :]
        known = [term for value in operands if (term := self.estimate(value, depth - 1)) is not None]
        if len(known) < len(operands):
            return known[0] if known and op.name == "min" and known[0].constant is None else None  # a bound will do
        return self.steps.add(op.name, *known) if op.name in _ARITHMETIC else known[0]

    def extent(self, value: Value, origin: Value) -> Term:
        """One that comes from memory is taken to cover the tensor that it indexes in a store."""
        found = self.estimate(value)
        for access in sorted(self.survey.accesses, key=lambda each: bool(each.op.results)):
            for at, size in zip(access.at, tensor_parts(access.tensor)[2], strict=False):
                if found is None and origin in self.survey.structure.slice(values=[at], until=[origin]).values:
                    found = self.estimate(size)
        return _bounded(self.steps.term(LONGEST) if found is None else found)

    def span(self, loop: Op) -> Term:
        start, stop = (self.estimate(value) for value in loop.operands[:2]) if loop.name == "for" else (None, None)
        if stop is None:
            return self.steps.term(_UNKNOWN_TRIPS * step_of(loop))
        return _bounded(stop if start is None else stop - start)

    def kibibytes(self) -> Term:
        total = self.steps.term(0)
        for access in {tensor_parts(each.tensor)[0]: each for each in self.survey.accesses}.values():
            sizes = [_bounded(term) for x in tensor_parts(access.tensor)[2] if (term := self.estimate(x)) is not None]
            elements = reduce(lambda count, size: (count * size).min(LONGEST), sizes, self.steps.term(1))
            total += elements * access.dtype.itemsize // 1024
        return total

    def straddles(self) -> list[Term]:
        """For each load in a loop of dots, 1 if rows start off the cache's lines, and 2 if off its sectors too."""
        regions = [region for region in self.survey.workload.regions for _ in region.transfers]
        pitches = [
            self.pitch(access) if region.dots and access.op.results else None
            for region, access in zip(regions, self.survey.accesses, strict=True)
        ]
        zero = self.steps.term(0)
        return [zero if x is None else ~x.is_multiple(L2_LINE) + ~x.is_multiple(SECTOR_BYTES) for x in pitches]

    def lies_along_rows(self, axis: int) -> bool:
        """Whether this axis of `tiles` runs along the rows of something that is loaded, as a weight's width does."""
        origins = self.survey.tiles.blocks[0].args
        columns = [
            x.at[x.unit_axis] for x in self.survey.accesses if x.op.results and x.minor is not None and x.tile.shape[1:]
        ]
        return origins[axis] in self.survey.structure.slice(values=columns, until=origins).values

    def pitch(self, access: Access) -> Term | None:
        strides = tensor_parts(access.tensor)[3]
        axes = [axis for position, axis in enumerate(access.axes) if position != access.minor]
        stride = self.estimate(strides[-2 if access.im2col else axes[-1]]) if axes else None
        return None if stride is None else stride * access.dtype.itemsize

    def tile_count(self, axes: Sequence[bool] | None = None) -> Term | None:
        """Exactly, and at least 1; along just the axes that are true, if given. None if the launcher cannot tell."""
        total, tiles = self.steps.term(1), self.survey.tiles
        along = list(zip(tiles.operands, tiles["steps"], strict=True))
        for extent, step in along if axes is None else compress(along, axes):
            if (term := self.exact(extent)) is None:
                return None
            total = (total * ((term + (step - 1)) // step).max(1).min(MAX_TILES)).min(MAX_TILES)
        return total

    def exact(self, value: Value) -> Term | None:
        ops = self.survey.structure.slice(values=[value]).ops
        is_known = all(op.name in (*_ARITHMETIC, "const", "arg", "num_sms", "assume", "select") for op in ops)
        return self.estimate(value) if is_known and all(op.result.dtype in (int64, bool_) for op in ops) else None


def _bounded(size: Term) -> Term:
    return size.min(LONGEST).max(1)
