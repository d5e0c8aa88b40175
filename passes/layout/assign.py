"""Gives every tile its layout, and moves data between threads where two layouts disagree."""

from collections import ChainMap, defaultdict
from dataclasses import replace

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import bool_
from tmajit.ir.errors import CompileError
from tmajit.ir.layouts import WARP, Layout, replicated
from tmajit.ir.ops import OPS
from tmajit.ir.ops.lines import captured_by, tiles_of
from tmajit.ir.types import Tile, Type, scalar
from tmajit.passes.analysis.access import TILE_ACCESSES, Access
from tmajit.passes.analysis.structure import LOOPS, Structure, carried
from tmajit.passes.choices import plan_of
from tmajit.passes.layout import combining, sorting
from tmajit.passes.layout.exchange import Exchange
from tmajit.passes.layout.propagation import (
    SAME_LAYOUT,
    Propagation,
    broadcast_axes,
    coalesces,
    demands,
    inverse,
    memory_layout,
    natural_layout,
    without_copies,
)
from tmajit.passes.layout.votes import Vote, votes
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_CHUNK_BYTES = {True: 16384, False: 32768}  # by whether rings compete for shared memory


def layout(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Layouts(kernel).run())


def _in(layout: Layout, tile: Value) -> Tile:
    return Tile(tile.shape, tile.dtype, layout)


def _outermost_with_one_table(lookup: Op, structure: Structure) -> Op:
    """The outermost loop of its role in which the table does not change, or else the lookup itself."""
    table, found = lookup.operands[0], lookup
    home = structure.parent[table.op] if table.op else structure.owner[table]
    for outer in structure.ancestors(lookup):
        if outer is home or outer.name == "role":
            break
        if outer.name in LOOPS:
            found = outer
    return found


class _Layouts(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        plan = plan_of(kernel)
        structure = Structure(kernel)
        chosen = Propagation(kernel, structure)
        self.layouts, self.cheap = chosen.layouts, chosen.cheap
        self.threads = plan.threads
        self.exchange = Exchange(self.b, _CHUNK_BYTES[plan.has_rings])
        self.converted: ChainMap[tuple[Value, Layout], Value] = ChainMap()
        self.tables: ChainMap[Value, Value] = ChainMap()  # the buffer of each old tile that is looked up in
        self.tables_before: dict[Op, list[Value]] = defaultdict(list)
        self.votes = {} if plan.explicit else votes(kernel, structure)  # in `hw`, not all threads may get there
        self.replaced = {op for vote in self.votes.values() for op in vote.reductions}
        for lookup in kernel.find("lookup"):
            self.tables_before[_outermost_with_one_table(lookup, structure)].append(lookup.operands[0])

    def run(self) -> Kernel:
        super().run()
        self.output.body.ops[:0] = self.exchange.declare.block.ops
        return self.output

    def type_of(self, old: Value) -> Type:
        return _in(self.layouts[old], old) if old.is_tile else old.type

    def get(self, old: Value, layout: Layout | None) -> Value:
        """The new value for an old one, in this layout if it is a tile."""
        if not old.is_tile:
            return self[old]
        assert layout is not None
        if layout.threads > self.threads:
            raise self.made_outside_the_role()
        if old in self.values and self[old].layout == layout:
            return self[old]
        if (old, layout) not in self.converted:
            recompute = old in self.cheap or old.made_by("broadcast")
            self.converted[old, layout] = (
                self.compute(old.source, layout) if recompute else self.move(self[old], layout)
            )
        return self.converted[old, layout]

    def move(self, tile: Value, layout: Layout) -> Value:
        if tile.layout.threads != layout.threads:
            raise self.made_outside_the_role()
        return tile if tile.layout == layout else self.exchange.convert(tile, layout)

    def current(self, old: Value) -> Value:
        """A tile in whichever layout costs least."""
        return self.get(old, self.layouts.get(old) or natural_layout(old, self.threads))

    def made_outside_the_role(self) -> CompileError:
        return CompileError(
            "a tile made outside a role is used inside it", fix="compute it inside the role", loc=self.b.loc
        )

    def compute(self, op: Op, layout: Layout) -> Value:
        """An op whose operands' layouts follow from its result's."""
        result, wanted = _in(layout, op.result), layout
        source = op.operands[0] if op.operands else None
        if op.name == "reshape" and source and not source.is_tile:
            return self.b.value("broadcast", [self[source]], result)
        if op.name == "reshape" and source:
            found = layout.reshaped(op.result.shape, source.shape)
            if found is None:
                return self.reshape(self.current(source), result)
            wanted = found
        elif op.name == "broadcast":
            wanted = layout.without(*broadcast_axes(op))
        elif op.name == "transpose":
            wanted = layout.transposed(inverse(op["axes"]))
        return self.b.value(op.name, [self.get(operand, wanted) for operand in op.operands], result, **op.attrs)

    def reshape(self, tile: Value, result: Tile) -> Value:
        assert result.layout
        free = tile.layout.reshaped(tile.shape, result.shape)
        if free is None:
            return self.exchange.reshape(tile, result)
        return self.move(self.b.value("reshape", [tile], replace(result, layout=free)), result.layout)

    def visit(self, op: Op) -> Replacement:
        if op in self.replaced or (op.results and op.results[0] in self.cheap):
            return None
        for table in self.tables_before.get(op, ()):
            if table not in self.tables:
                self.tables[table] = self.exchange.table(self.current(table))
        if op.blocks:
            return self.control(op)
        if op.name in TILE_ACCESSES and Access.of(op).tile.is_tile:
            return self.access(op)
        if op.name == "meet":
            return self.meet(op)
        if fixed := demands(op, self.threads):
            operands = [self.get(operand, fixed.get(operand)) for operand in op.operands]
            types = [_in(fixed[result], result) if result.is_tile else result.type for result in op.results]
            return list(map(self.settled, op.results, self.b.op(op.name, operands, types, **op.attrs).results))
        if hasattr(self, "visit_" + op.name):
            return super().visit(op)
        tiles = [value for value in (*op.results, *op.operands) if value.is_tile]
        if tiles and (OPS[op.name].elementwise or op.name in (*SAME_LAYOUT, "broadcast", "transpose")):
            layout = next((self.layouts[tile] for tile in tiles if tile in self.layouts), None)
            layout = layout or natural_layout(tiles[0], self.threads, vector=1)
            if op.results:
                return self.compute(op, layout)
            return self.copy(op, [self.get(operand, layout) for operand in op.operands])
        return self.copy(op, [self.current(operand) if operand.is_tile else self[operand] for operand in op.operands])

    def settled(self, old: Value, new: Value) -> Value:
        return self.move(new, self.layouts[old]) if old.is_tile else new

    def control(self, op: Op) -> list[Value]:
        flows = [self.layouts.get(receivers[-1]) for _, receivers in carried(op)]

        def adapted(values: list[Value], wanted: list[Layout | None]) -> list[Value]:
            return list(map(self.get, values, [None] * (len(values) - len(wanted)) + wanted))

        operands = adapted(op.operands, [] if op.name == "if" else flows)
        outer = self.threads, self.converted, self.tables
        self.threads = op["warps"] * WARP if op.name == "role" else self.threads
        blocks = []
        for block in op.blocks:
            self.converted = outer[1].new_child()
            self.tables = ChainMap() if op.name == "role" else outer[2].new_child()  # a barrier orders one role
            for (_, (*args, _)), layout in zip(carried(op), flows, strict=True):
                self.layouts.update(dict.fromkeys(args, layout) if layout else {})
            with self.b.inside(Block([Value(self.type_of(arg)) for arg in block.args])) as new:
                self.bind(block.args, new.args)
                self.emit_all(block.ops[:-1])
                self.b.op("yield", adapted(block.yielded, flows))
            blocks.append(new)
        self.threads, self.converted, self.tables = outer
        return self.b.op(op.name, operands, [self.type_of(r) for r in op.results], blocks, **op.attrs).results

    def access(self, op: Op) -> Replacement:
        tile = Access.of(op).tile
        layout = self.layouts.get(tile)
        # Threads store a few tiles at a view's edge, but scatter them all, so there half sectors would count.
        in_sectors = op.name == "scatter"
        is_staged = op.get("tma") or op.get("narrow")
        if layout is None or not (is_staged or coalesces(layout, tile, op.get("minor"), in_sectors=in_sectors)):
            layout = memory_layout(op, tile, self.threads)
        fixed = demands(op, self.threads)
        operands = [
            self.get(operand, layout if operand is tile else fixed.get(operand) or layout.without(1))
            for operand in op.operands
        ]
        new = self.b.op(op.name, operands, [_in(layout, result) for result in op.results], **op.attrs)
        return list(map(self.settled, op.results, new.results))

    def meet(self, op: Op) -> list[Value]:
        types = [_in(layout, band) for band, layout in demands(op, self.threads).items()]
        places = self.exchange.offer(list(map(self.current, op.operands)), op["parts"])
        return list(map(self.settled, op.results, self.b.op("meet", places, types, **op.attrs).results))

    def visit_atomic(self, op: Op) -> Value:
        """A scalar's atomic runs in one thread, and all of them need its result."""
        view, value, *at = self.operands(op)
        one = Tile((1,), value.dtype, without_copies(replicated(self.threads), 1))
        old = self.b.value("atomic", [view, self.b.value("broadcast", [value], one), *at], one, **op.attrs)
        return self.b.value("reshape", [self.move(old, replicated(self.threads))], op.result.type)

    def visit_reshape(self, op: Op) -> Value:
        (source,) = op.operands
        if op in self.votes:
            return self.b.cast(self.vote(self.votes[op]), op.result.dtype)
        if not op.result.is_tile:
            return self.b.value("reshape", [self.get(source, replicated(self.threads))], op.result.type)
        return self.reshape(self.current(source), _in(self.layouts[op.result], op.result))

    def vote(self, vote: Vote) -> Value:
        b, tile = self.b, self.current(vote.tile)
        if vote.is_unanimous:
            return b.apply("not", b.value("any", [b.apply("not", tile)], scalar(bool_)))
        return b.value("any", [tile], scalar(bool_))

    def visit_reduce(self, op: Op) -> Value:
        return self.settled(op.result, self.exchange.reduce(self.current(op.operands[0]), op["op"], op["axis"]))

    def layout_of_lines(self, op: Op) -> Layout:
        """In which the op's tiles lie, if any of them has one."""
        known = [self.layouts[tile] for tile in tiles_of(op) if tile in self.layouts]
        return known[0] if known else natural_layout(op.operands[0], self.threads)

    def visit_reduce_with(self, op: Op) -> list[Value]:
        shape, commutative = op.operands[0].shape, bool(op.get("commutative"))
        layout = combining.reduction_layout(shape, op["axis"], self.layout_of_lines(op), commutative)
        tiles, captured = [self.get(tile, layout) for tile in tiles_of(op)], [self[x] for x in captured_by(op)]
        return list(map(self.settled, op.results, combining.reduce(self.exchange, tiles, captured, op.attrs)))

    def visit_scan_with(self, op: Op) -> list[Value]:
        first = op.results[0]
        layout = combining.scan_layout(first.shape, op["axis"], self.layouts[first])
        tiles, captured = [self.get(tile, layout) for tile in tiles_of(op)], [self[x] for x in captured_by(op)]
        attrs = op.attrs if op.functions else op.attrs | {"combine": combining.addition(first.dtype)}
        return list(map(self.settled, op.results, combining.scan(self.exchange, tiles, captured, attrs)))

    visit_scan = visit_scan_with

    def visit_sort(self, op: Op) -> list[Value]:
        layout = sorting.sortable(self.layout_of_lines(op), op["axis"])
        words = [self.get(word, layout) for word in op.operands]
        return list(map(self.settled, op.results, sorting.sort(self.exchange, words, op["axis"])))

    def visit_bincount(self, op: Op) -> Value:
        return self.exchange.bincount(self.current(op.operands[0]), _in(self.layouts[op.result], op.result))

    def visit_lookup(self, op: Op) -> Value:
        (table, indices), layout = op.operands, self.layouts[op.result]
        return self.b.value("shared_lookup", [self.tables[table], self.get(indices, layout)], _in(layout, op.result))

    def visit_slice(self, op: Op) -> Value:
        tile, result = self.current(op.operands[0]), _in(self.layouts[op.result], op.result)
        free = tile.layout.sliced(op["start"], op["step"], result.shape)
        if free is None:
            return self.exchange.slice(tile, op["start"], op["step"], result)
        return self.settled(op.result, self.b.value("slice", [tile], replace(result, layout=free), **op.attrs))

    def visit_concat(self, op: Op) -> Value:
        layout, axis = self.layouts[op.result], op["axis"]
        if all(part.shape[axis] % layout.span(axis) == 0 for part in op.operands[:-1]):
            return self.compute(op, layout)
        return self.exchange.concat([self.current(part) for part in op.operands], axis, _in(layout, op.result))
