"""Chooses, for each dot, whether to compute its transpose and how the warpgroups share it.

An instruction takes rows in 64s but columns in 8s, and only its left operand can be computed in registers. So few rows,
or a computed right operand, are better off swapped. Warpgroups lie side by side where there are too few rows for all.
Each of those reads the whole left operand, so a deep and narrow dot is quicker if the first does it alone.
With mma.sync each warp reads its own operands, so single warps lie side by side too, in the squarest grid.
Dots that feed each other choose together, since a tile that changes its layout goes through shared memory.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.hardware import costs
from tmajit.ir.hardware.atoms import Atom
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import UNSPLIT, WARP, WARPGROUP, Split, round_up, split_among_warps
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.accumulators import webs
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.analysis.views import contiguous_axis, view_of
from tmajit.passes.choices import atom_of, consumer_registers
from tmajit.passes.plan.skew_loads import comes_skewed

_TRIPS = 16  # that a loop is taken to make
_PANEL_BITS = 1024  # of a swizzled row
_MOST_COMBINATIONS = 256  # past this, dots choose in turns
_NEVER = 10**6
_LARGEST_ACCUMULATOR = 128 * 256 * 4  # bytes
_MOST_ALONE = 64 * 64  # elements of a result that one warpgroup of several holds
_SPARE_REGISTERS = 16
_FEW_COLUMNS = 64  # of tensor memory, that another dot is taken to need

# Costs beside the instructions' own, in cycles.
_TRAFFIC_SHARE = 0.1  # of the time that shared memory takes, where it is not the bottleneck
_SWAP_BIAS, _SPLIT_BIAS = 0.04, 0.02  # shares of a dot's time, so that the user's own form wins a tie
_PADDING_INSTRUCTIONS = 4  # for each element of padding in a tile that threads compute on
_IDLE_INSTRUCTIONS = 4  # for each element that a warpgroup does not hold
_EXCHANGE = 2 * costs.BARRIER_LATENCY + costs.SHARED_LATENCY


class Form(NamedTuple):
    swapped: bool = False
    across: int = 1  # warpgroups side by side, or for mma.sync warps
    alone: bool = False  # the first of them takes all columns, and the others lie past the edge

    @property
    def working(self) -> int:
        return 1 if self.alone else self.across


class Arrangement(NamedTuple):
    """A dot as the tensor cores run it: after any swap, and padded."""

    swapped: bool
    m: int
    n: int
    k: int
    split: Split
    stages_left: bool  # a computed left operand goes through shared memory
    is_dealt: bool  # in each 64 rows, the instruction's row 8 * j + i is the tile's row 8 * i + j


class _Origin(NamedTuple):
    """The dot whose result a tile lies like."""

    dot: Op
    flipped: bool


_Reader = tuple[Op, int]  # a dot, and the position of an operand
_Cost = Callable[[dict[Op, Form]], float]


def held_together(kernel: Kernel, dots: list[Op]) -> list[list[Op]]:
    """For each loop, one dot for each accumulator that it carries."""
    firsts = {value: web[0].source for web in webs(kernel.walk(), [dot.result for dot in dots]) for value in web}
    loops = kernel.find("for", "while")
    return [[firsts[value] for value in loop.results if value in firsts] for loop in loops]


def is_crowded(dot: Op, padded: tuple[int, int, int], target: Target) -> bool:
    """A thin dot that fits the SM must not be padded into one that does not."""
    (m, n, k), (left, right) = padded, dot.operands[:2]
    too_large = (
        m * n * dot.result.dtype.itemsize > _LARGEST_ACCUMULATOR
        or (m + n) * k * left.dtype.bits // 8 > target.shared_bytes // 2
    )
    return too_large and m * n * k > 2 * left.shape[0] * left.shape[1] * right.shape[1]


def arrange(kernel: Kernel, dots: list[Op], target: Target, threads: int) -> dict[Op, Arrangement]:
    arranged: dict[Op, Arrangement] = {}
    for atom in dict.fromkeys(atom_of(dot, target) for dot in dots):
        own = [dot for dot in dots if atom_of(dot, target) is atom]
        sharers = threads // (WARP if atom.scope == "warp" else WARPGROUP)
        arranged |= _Arranger(kernel, own, target, atom, sharers).choose()
    return arranged


class _Arranger:
    def __init__(self, kernel: Kernel, dots: list[Op], target: Target, atom: Atom, sharers: int) -> None:
        self.dots, self.target, self.atom, self.sharers = dots, target, atom, sharers
        self.structure = Structure(kernel)
        self.origins = self.find_origins(kernel)
        self.leader = {dot: dot for dot in dots}  # dots that share an accumulator take one form
        for dot in dots:
            if (origin := self.origins.get(dot.operands[2])) and not origin.flipped:
                old, new = self.leader[dot], self.leader[origin.dot]
                self.leader = {each: new if first is old else first for each, first in self.leader.items()}
        self.leaders = list(dict.fromkeys(self.leader.values()))
        self.terms: dict[Op, list[_Cost]] = defaultdict(list)  # by the leaders that each depends on
        for op in kernel.walk():
            self.add_terms(op)
        self.readers: dict[tuple[Value, Block], list[_Reader]] = defaultdict(list)  # of each computed operand
        for dot, position in itertools.product(dots, (0, 1)):
            if not _is_loaded(dot.operands[position]):
                self.readers[self.reading(dot, position)].append((dot, position))
        self.would_spill = {reader: self.has_no_room(*reader) for reader in itertools.product(dots, (0, 1))}
        self.add_staging()
        if atom.home == "tensor memory":
            self.add_overflows(kernel)

    def find_origins(self, kernel: Kernel) -> dict[Value, _Origin]:
        origins = {dot.result: _Origin(dot, False) for dot in self.dots}
        for _ in range(2):  # the second round follows the loops' back edges
            for op in kernel.walk():
                flows = carried(op)
                if op.name == "transpose" and (origin := origins.get(op.operands[0])):
                    origins[op.result] = _Origin(origin.dot, not origin.flipped)
                elif OPS[op.name].elementwise:
                    flows = [(op.operands, op.results)]
                elif op.name == "yield" and (parent := self.structure.parent[op]):
                    flows = carried(parent)
                for sources, receivers in flows:
                    if found := [origins[source] for source in sources if source in origins]:
                        origins.update(dict.fromkeys(receivers, found[-1 if op.name == "yield" else 0]))
        return origins

    def add(self, op: Op, dots: list[Op], cost: Callable[..., float]) -> None:
        """`cost` takes the forms of these dots, and gives the cycles of one run of the op."""
        weight, leaders = _TRIPS ** len(self.structure.loops_around(op)), [self.leader[dot] for dot in dots]

        def term(forms: dict[Op, Form]) -> float:
            return weight * cost(*(forms[leader] for leader in leaders))

        for leader in set(leaders):
            self.terms[leader].append(term)

    def add_terms(self, op: Op) -> None:
        if op in self.leader:
            sources = [self.origins.get(operand, _Origin(op, False)).dot for operand in op.operands[:2]]
            self.add(op, [op, *sources], lambda form, *feeding: self.dot_cycles(op, form, feeding[form.swapped]))
        found = [self.origins[operand] for operand in op.operands if operand in self.origins]
        if not found:
            return
        first, tile = found[0], next(operand for operand in op.operands if operand in self.origins)
        for other in found[1:] if OPS[op.name].elementwise else ():
            self.add(op, [first.dot, other.dot], lambda x, y, other=other: _mixing(tile, first, x, other, y))
        if op.name in ("reduce", "scan", "reduce_with", "scan_with", "sort"):
            self.add(op, [first.dot], lambda form: self.reducing(tile, op["axis"] ^ first.flipped, form))
        if op.name == "store" and (minor := Access.of(op).minor) is not None:
            self.add(op, [first.dot], lambda form: _EXCHANGE * (minor ^ first.flipped == form.swapped))

    def add_overflows(self, kernel: Kernel) -> None:
        """What a loop carries must fit tensor memory, and leave room for each other dot in the loop."""
        for loop, held in zip(kernel.find("for", "while"), held_together(kernel, self.dots), strict=True):
            if len(held) < 2:
                continue
            self.add(held[0], held, partial(self.overflow, held))
            kept = {self.leader[dot] for dot in held}
            for dot in self.dots:
                if self.leader[dot] not in kept and loop in self.structure.loops_around(dot):
                    self.add(dot, [*held, dot], partial(self.overflow, [*held, dot], spare=0))

    def add_staging(self) -> None:
        """A computed tile goes through shared memory once, for all the dots of a block that read it there."""
        for (tile, _), readers in self.readers.items():
            dots = [dot for dot, _ in readers]
            feeding = self.origins.get(tile, _Origin(dots[0], False)).dot
            self.add(dots[0], [feeding, *dots], partial(self.staging, tile, readers))

    def staging(self, tile: Value, readers: list[_Reader], feeding: Form, *forms: Form) -> float:
        pairs = zip(readers, forms, strict=True)
        stays = all(at == form.swapped and self.left_can_stay(dot, form, feeding) for (dot, at), form in pairs)
        is_free = stays and not self.is_read_two_ways(tile, readers, forms)
        return 0 if is_free else _exchanging(tile) / self.uses_per_value(tile, readers[0][0])

    def is_read_two_ways(self, tile: Value, readers: list[_Reader], forms: Sequence[Form]) -> bool:
        """A tile that lies like no dot's result can then be written as it was loaded, and need not be kept."""
        ways = {
            (at == form.swapped, view_of(dot.operands[at]).transposed ^ at)
            for (dot, at), form in zip(readers, forms, strict=True)
        }
        return tile not in self.origins and len(ways) > 1

    def reading(self, dot: Op, position: int) -> tuple[Value, Block]:
        return view_of(dot.operands[position], slices=False).source, self.structure.block[dot]

    def reducing(self, tile: Value, axis: int, form: Form) -> float:
        """Along rows, a reduction spans lanes and warps; along columns, the warpgroups that lie side by side."""
        if axis == form.swapped:
            return 2 * _EXCHANGE + math.prod(tile.shape) // WARPGROUP * costs.SHUFFLE_CYCLES
        return _EXCHANGE * (form.across > 1)

    def extents(self, dot: Op, form: Form) -> tuple[int, int, int]:
        atom, left = self.atom, dot.operands[0]
        rows, columns = dot.result.shape[:: -1 if form.swapped else 1]
        if atom.scope != "block":
            slab = atom.rows * self.sharers // form.across
        else:
            slab = atom.least_rows if rows <= atom.least_rows else atom.rows
        step = atom.step_of_columns(left.dtype) * form.working
        return round_up(rows, slab), round_up(columns, step), round_up(left.shape[1], atom.depth(left.dtype))

    def has_no_room(self, dot: Op, position: int) -> bool:
        """Whether shared memory can take an operand that would not fit beside the result and the carried tiles."""
        operand, loops = dot.operands[position], self.structure.loops_around(dot)
        if self.atom.scope != "warpgroup" or not loops or _nbytes(operand) > self.target.shared_bytes // 3:
            return False
        tiles = [operand, *(value for value in loops[0].results if value.is_tile)]
        tiles += [dot.result] * (dot.operands[2].constant is not None)
        tiles += [operand] * (self.uses_per_value(operand, dot) > 1)  # each use takes a copy
        warpgroups = max(self.sharers, 2)  # one is tried only to count how many are needed
        words = sum(map(_nbytes, tiles)) / 4 / WARPGROUP / warpgroups
        return words > consumer_registers(warpgroups) - _SPARE_REGISTERS

    def left_can_stay(self, dot: Op, form: Form, feeding: Form) -> bool:
        """Whether a computed left operand already lies as the instruction wants it, or can be made to."""
        left = dot.operands[form.swapped]
        if left.dtype.bits not in self.atom.computed_bits or form.across > 1 or self.would_spill[dot, form.swapped]:
            return False
        origin = self.origins.get(left)
        return not origin or _lying(origin, feeding) == Form(form.swapped, 1)

    def dot_cycles(self, dot: Op, form: Form, feeding: Form) -> float:
        (m, n, k), dtype = self.extents(dot, form), dot.operands[0].dtype
        left = dot.operands[form.swapped]
        stays = not _is_loaded(left) and self.left_can_stay(dot, form, feeding)
        readers = self.sharers // form.across if self.atom.scope == "warp" else -(-m // self.atom.rows)
        elements = (0 if stays else m * k * form.working) + n * k * readers
        reading = elements * dtype.bits / 8 / costs.SHARED_BYTES_PER_CYCLE
        cycles = max(self.atom.cycles(m, n, k, dtype), reading) + _TRAFFIC_SHARE * reading
        cycles *= 1 + _SWAP_BIAS * form.swapped + _SPLIT_BIAS * (form.across > 1 and self.atom.scope != "warp")
        if stays or any(OPS[user.name].elementwise for user in self.structure.users[dot.result]):
            cycles += _PADDING_INSTRUCTIONS * (m - dot.result.shape[form.swapped]) * (n + k * stays) / WARPGROUP
        if form.alone:  # it is waited for at once, and the others go through the arithmetic on its result too
            cycles += 2 * costs.MMA_LATENCY + _IDLE_INSTRUCTIONS * m * n * (form.across - 1) / WARPGROUP
            cycles += _NEVER * (m * n > _MOST_ALONE)
        if "trimmed" in dot.attrs:  # only an instruction's columns can be fewer
            cycles += _NEVER * (form != Form(swapped=dot["trimmed"] == 0))
        return cycles + self.overflow([dot], form) + _NEVER * is_crowded(dot, (m, n, k), self.target)

    def overflow(self, dots: list[Op], *forms: Form, spare: int = _FEW_COLUMNS) -> float:
        """Rules out forms in which these dots' accumulators do not fit tensor memory together."""
        columns = sum(-(-m // self.atom.rows) * n for m, n, _ in map(self.extents, dots, forms))
        columns += spare * (len(self.leaders) > len(dots))
        return _NEVER * (self.atom.home == "tensor memory" and self.target.tmem_columns < columns)

    def uses_per_value(self, operand: Value, dot: Op) -> float:
        maker = view_of(operand).source.op
        depths = [len(self.structure.loops_around(op)) for op in (dot, maker or dot)]
        return _TRIPS ** (depths[0] - depths[1])

    def choose(self) -> dict[Op, Arrangement]:
        ways = [across for across in range(1, self.sharers + 1) if self.sharers % across == 0]
        options = [Form(swapped, across) for swapped in (False, True) for across in ways]
        if self.atom.scope == "block":
            options = [form for form in options if form.across == 1]
        if self.atom.scope == "warpgroup" and self.sharers > 1:
            options.append(Form(False, self.sharers, alone=True))
        forms = dict.fromkeys(self.leaders, Form())
        size = max(1, int(math.log(_MOST_COMBINATIONS * len(options), len(options)) + 1e-9))
        for first in range(0, len(self.leaders), size):
            forms |= self.best(self.leaders[first : first + size], options, forms)
        return {dot: self.arrangement(dot, forms) for dot in self.dots}

    def best(self, leaders: list[Op], options: list[Form], forms: dict[Op, Form]) -> dict[Op, Form]:
        """The best forms for some dots, while the others keep theirs."""
        terms = list(dict.fromkeys(term for leader in leaders for term in self.terms[leader]))
        choices = (dict(zip(leaders, each, strict=True)) for each in itertools.product(options, repeat=len(leaders)))
        return min(choices, key=lambda choice: sum(term(forms | choice) for term in terms))

    def arrangement(self, dot: Op, forms: dict[Op, Form]) -> Arrangement:
        form = forms[self.leader[dot]]
        m, n, k = self.extents(dot, form)
        origin = self.origins.get(dot.operands[form.swapped], _Origin(dot, False))
        stages_left = not self.left_can_stay(dot, form, forms[self.leader[origin.dot]])
        tile, _ = reading = self.reading(dot, form.swapped)
        readers = self.readers[reading]
        stages_left |= self.is_read_two_ways(tile, readers, [forms[self.leader[each]] for each, _ in readers])
        # The lanes that read a skewed operand at once must read different banks, as those of one class do.
        lefts = [each.operands[form.swapped] for each in self.dots if self.leader[each] is self.leader[dot]]
        is_skewed = any(map(comes_skewed, lefts))
        is_dealt = is_skewed and self.atom.scope == "warpgroup" and not stages_left
        stages_left |= is_skewed and not is_dealt
        return Arrangement(form.swapped, m, n, k, self.split(dot, form, n), stages_left, is_dealt)

    def split(self, dot: Op, form: Form, n: int) -> Split:
        """Where one instruction can skip panels, warpgroups take them in turn: a store then needs less staging."""
        if form.across == 1:
            return UNSPLIT
        if form.alone:
            return form.across, n
        dtype = dot.operands[0].dtype
        if self.atom.scope == "warp":
            return split_among_warps(n, form.across)
        panel = _PANEL_BITS // dtype.bits
        can_skip = dtype.bits in self.atom.transposable_bits and n % (panel * form.across) == 0
        rights = [each.operands[not form.swapped] for each in self.dots if self.leader[each] is self.leader[dot]]
        by_panels = can_skip and all(_is_loaded(x) and contiguous_axis(x) == 1 - form.swapped for x in rights)
        return form.across, panel if by_panels else n // form.across


def _is_loaded(operand: Value) -> bool:
    source = view_of(operand).source
    joined = source.made_by("concat")
    parts = joined.operands if joined else [source]
    return all(part.made_by("load", "gather") for part in parts) and not comes_skewed(operand)


def _lying(origin: _Origin, form: Form) -> Form:
    return form._replace(swapped=form.swapped ^ origin.flipped)


def _nbytes(tile: Value) -> int:
    return math.prod(tile.shape) * tile.dtype.itemsize


def _exchanging(tile: Value) -> float:
    return _EXCHANGE + 2 * math.prod(tile.shape) * tile.dtype.bits / 8 / costs.SHARED_BYTES_PER_CYCLE


def _mixing(tile: Value, first: _Origin, form: Form, other: _Origin, other_form: Form) -> float:
    return 0 if _lying(first, form) == _lying(other, other_form) else _exchanging(tile)
