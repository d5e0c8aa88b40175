"""A product that has no room beside the sum which it joins is computed in parts, some columns at a time.

The arithmetic that joins them is cut alike, and so is a sum that a loop carries. The scheduler then finishes with one
part before it issues the next.
"""

import math

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.choices import atom_of, consumer_registers, note, plan_of, target_of, uses_tensor_cores
from tmajit.passes.rewriter import Replacement, Rewriter

_SPARE_REGISTERS = 32
_COUNTS = (2, 3, 4)
_COLUMN_STEP = 32


def cut_products(kernel: Kernel) -> Kernel:
    plan, target = plan_of(kernel), target_of(kernel)
    if not (plan.producer and plan.overlap) or plan.recasts or plan.skews:
        return kernel
    room = (consumer_registers(plan.consumers) - _SPARE_REGISTERS) * plan.threads
    fresh = [dot for dot in kernel.find("dot") if dot.operands[2].constant == 0 and not dot.get("scaled")]
    fresh = [dot for dot in fresh if uses_tensor_cores(dot, target) and atom_of(dot, target).scope != "warp"]
    counts = {dot: count for dot in fresh if (count := _count(dot, room))}
    if not counts:
        return kernel
    structure, cut = Structure(kernel), dict[Value, int]()
    for dot, count in counts.items():
        tiles = _alike(dot.result, structure)
        # Beside tensor memory, only a sum that arithmetic carries through a loop takes registers.
        if _meets_sum(tiles) if target.accumulates_in_registers else any(map(_is_carried_sum, tiles)):
            cut |= dict.fromkeys(tiles, count)
    return _Cutter(kernel, cut).run() if cut else kernel


def _count(dot: Op, room: int) -> int | None:
    """The fewest parts of which one fits beside a whole, unless two wholes do."""
    size, columns = math.prod(dot.result.shape), dot.result.shape[1]
    fitting = (count for count in _COUNTS if size + size // count <= room and columns % (count * _COLUMN_STEP) == 0)
    return next(fitting, None) if 2 * size > room else None


def _alike(product: Value, structure: Structure) -> set[Value]:
    """What is computed from it element by element, in this trip and the next."""
    tiles, pending = set[Value](), [product]
    block = structure.block[product.source]
    while pending:
        if (tile := pending.pop()) in tiles:
            continue
        tiles.add(tile)
        for user in structure.users[tile]:
            adds_to_it = user.name == "dot" and user.operands[2:] == [tile] and tile not in user.operands[:2]
            if structure.block[user] is block and (adds_to_it or OPS[user.name].elementwise):
                pending.append(user.result)
        pending += [arg for arg in structure.outflows[tile] if arg in block.args and structure.inflows[arg][1] is tile]
    return tiles


def _meets_sum(tiles: set[Value]) -> bool:
    """Whether arithmetic joins these to a tile that is in registers while their dot runs."""
    pending, seen = list(tiles), set(tiles)
    while pending:
        op = (tile := pending.pop()).op
        if op is None or (tile not in tiles and (op.blocks or op.name == "dot")):
            return True
        if OPS[op.name].elementwise:
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return False


def _is_carried_sum(tile: Value) -> bool:
    return tile.op is None and tile.dtype.bits == 32


def _part_of(tile: Value, count: int) -> Tile:
    return Tile((tile.shape[0], tile.shape[1] // count), tile.dtype)


class _Cutter(Rewriter):
    def __init__(self, kernel: Kernel, counts: dict[Value, int]) -> None:
        super().__init__(kernel)
        self.counts = counts
        self.parts: dict[Value, list[Value]] = {}
        self.pending: list[Op] = []

    def columns(self, old: Value, count: int) -> list[Value]:
        """A tile's parts. A constant or a broadcast is made in parts, so that the whole never exists."""
        if self.counts.get(old) == count:
            return self.parts[old]
        b, width, part = self.b, old.shape[1], _part_of(old, count)
        if old.constant is not None:
            return [b.const(old.constant, part)] * count
        if op := old.made_by("broadcast"):
            (source,) = op.operands
            sources = self.columns(source, count) if source.shape[1:] == (width,) else [self[source]] * count
            return [b.value("broadcast", [each], part) for each in sources]
        starts = range(0, width, width // count)
        return [b.value("slice", [self[old]], part, start=(0, at), step=(1, 1)) for at in starts]

    def join(self, old: Value, parts: list[Value]) -> Value:
        self.parts[old] = parts
        return self.b.value("concat", parts, old.type, axis=1)

    def visit(self, op: Op) -> Replacement:
        """Ops that are cut wait until one needs their whole results."""
        is_cut = bool(op.results) and op.results[0] in self.counts
        wholes = op.operands
        if is_cut:
            wholes = op.operands[:2] if op.name == "dot" else []
        if op.blocks or op.name == "yield" or any(value.op in self.pending for value in wholes):
            self.emit_parts()
        if is_cut:
            self.pending.append(op)
            return None
        is_carrying = op.name in ("for", "while") and not self.counts.keys().isdisjoint(op.blocks[0].args)
        return self.loop(op) if is_carrying else self.copy(op)

    def emit_parts(self) -> None:
        """All waiting ops for the first columns, then all for the next."""
        b, outer, ops, self.pending = self.b, self.b.loc, self.pending, []
        self.parts |= {op.result: [] for op in ops}
        for number in range(max(_COUNTS)):
            parts = [self.emit_part(op, number) for op in ops if number < self.counts[op.result]]
            sums = [part for part in parts if part.dtype.bits == 32]
            if sums and not target_of(self.kernel).accumulates_in_registers:
                b.op("settle", sums[-1:])  # or the next part would be fetched before this one is added
        for op in ops:
            self.values[op.result] = self.join(op.result, self.parts[op.result])
        b.loc = outer

    def emit_part(self, op: Op, number: int) -> Value:
        self.b.loc, count = op.loc, self.counts[op.result]
        lefts = [self[op.operands[0]]] if op.name == "dot" else []  # which all parts share
        if lefts:
            note(self.output, op, f"the dot is cut into {count} by its columns, to fit the registers beside its sum")
        others = [self.columns(operand, count)[number] for operand in op.operands[len(lefts) :]]
        self.parts[op.result].append(self.b.value(op.name, [*lefts, *others], _part_of(op.result, count), **op.attrs))
        return self.parts[op.result][-1]

    def loop(self, op: Op) -> list[Value]:
        b, body = self.b, op.blocks[0]
        counts = [self.counts.get(arg) for _, (arg, _) in carried(op)]

        def counted(olds: list[Value]) -> list[tuple[Value, int | None]]:
            return list(zip(olds, [None] * (len(olds) - len(counts)) + counts, strict=True))

        def spread(olds: list[Value]) -> list[Value]:
            """With the parts in place of each carried tile that is cut."""
            pairs = counted(olds)
            return [new for old, count in pairs for new in (self.columns(old, count) if count else [self[old]])]

        def gathered(olds: list[Value], news: list[Value]) -> list[Value]:
            pairs, rest = counted(olds), iter(news)
            return [self.join(old, [next(rest) for _ in range(count)]) if count else next(rest) for old, count in pairs]

        operands = spread(op.operands)
        types = [value.type for value in operands[len(op.operands) - len(counts) :]]
        indices = [arg.type for arg in body.args[: len(body.args) - len(counts)]]
        with b.inside(Block([Value(type_) for type_ in (*indices, *types)])) as block:
            self.bind(body.args, gathered(body.args, block.args))
            self.emit_all(body.ops[:-1])
            self.emit_parts()
            b.op("yield", spread(body.yielded))
        return gathered(op.results, b.op(op.name, operands, types, [block], **op.attrs).results)
