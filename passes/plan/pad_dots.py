"""Pads each dot to a shape that the tensor cores take: whole slabs of rows, 8 or 16 columns, 32 bytes of K."""

from dataclasses import replace

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.hardware.atoms import Atom
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import WARPGROUP, Shape, round_up
from tmajit.ir.types import Tile, Type
from tmajit.passes.analysis.accumulators import flow_groups, web_of
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.plan.choices import compute_threads, target_of, uses_tensor_cores
from tmajit.passes.rewriter import Replacement, Rewriter

_LARGEST_ACCUMULATOR = 128 * 256


def pad_dots(kernel: Kernel) -> Kernel:
    target = target_of(kernel)
    return _Padder(kernel, target, target.mma).run() if target.mma and kernel.find("dot") else kernel


class _Padder(Rewriter):
    def __init__(self, kernel: Kernel, target: Target, atom: Atom) -> None:
        super().__init__(kernel)
        structure = Structure(kernel)
        self.padded: dict[Op, tuple[int, int, int]] = {}
        self.widened: dict[Value, Shape] = {}
        for dot in kernel.find("dot"):
            threads = compute_threads(kernel, structure, dot)
            if not uses_tensor_cores(dot, target) or threads % WARPGROUP or threads > WARPGROUP * atom.most_warpgroups:
                continue
            a, b, _ = dot.operands
            slab = atom.rows * (threads // WARPGROUP if atom.scope == "warpgroup" else 1)
            m, n = round_up(a.shape[0], slab), round_up(b.shape[1], atom.step_of_columns(a.dtype))
            k = round_up(a.shape[1], atom.depth(a.dtype))
            crowded = m * n > _LARGEST_ACCUMULATOR or 2 * (m + n) * k * a.dtype.itemsize > target.shared_bytes
            if crowded and m * n * k > 2 * a.shape[0] * a.shape[1] * b.shape[1]:
                continue  # a thin dot that fits the SM must not be padded into one that does not
            self.padded[dot] = m, n, k
            # Surplus rows and columns are dropped again, so they may as well come from memory, by TMA.
            for operand, shape in ((a, (m, k)), (b, (k, n))):
                load = operand.made_by("load")
                if load and k == a.shape[1] and len(structure.users[operand]) == 1 and structure.is_read_only(load):
                    self.widened[operand] = shape
        self.structure = structure
        # An accumulator keeps its padding through loops and branches, and so stays where the tensor cores left it.
        self.accumulators: dict[Value, Shape] = {}
        groups = [[value for value in group if value.constant is None] for group in flow_groups(kernel.walk())]
        for dot, (m, n, _) in self.padded.items():
            web = web_of([dot.result], groups) if (m, n) != dot.result.shape else set()
            if all(value in structure.inflows or value.op in self.padded for value in web):
                self.accumulators |= {value: (m, n) for value in web if value in structure.inflows}
        self.accumulators |= {dot.result: (m, n) for dot, (m, n, _) in self.padded.items()}

    def type_of(self, old: Value) -> Type:
        shape = self.widened.get(old) or self.accumulators.get(old)
        return Tile(shape, old.dtype) if shape else old.type

    def operands(self, op: Op) -> list[Value]:
        flow = self.structure.parent[op] if op.name == "yield" else op
        receivers = [targets[0] for _, targets in carried(flow)] if flow and op.name != "if" else []
        shapes = [None] * (len(op.operands) - len(receivers)) + [self.accumulators.get(value) for value in receivers]
        return [
            self.accumulator(old, shape) if shape else self.exact(old)
            for old, shape in zip(op.operands, shapes, strict=True)
        ]

    def exact(self, old: Value) -> Value:
        if old not in self.accumulators or self[old].shape == old.shape:
            return self[old]
        return self.b.value("slice", [self[old]], old.type, start=(0, 0), step=(1, 1))

    def accumulator(self, old: Value, shape: Shape) -> Value:
        """What its padding holds does not matter."""
        return self[old] if self[old].shape == shape else self.pad(self.exact(old), shape)

    def pad(self, value: Value, shape: Shape) -> Value:
        assert isinstance(value.type, Tile)
        return value if value.shape == shape else self.b.value("pad", [value], replace(value.type, shape=shape))

    def visit_dot(self, op: Op) -> Replacement:
        if op not in self.padded:
            return self.copy(op)
        m, n, k = self.padded[op]
        a, b, acc = op.operands
        operands = [self.pad(self.exact(a), (m, k)), self.pad(self.exact(b), (k, n)), self.accumulator(acc, (m, n))]
        return self.b.value("dot", operands, operands[2].type, **op.attrs, tensor_cores=True)
