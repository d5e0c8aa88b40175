"""Pads each dot to a shape that the tensor cores take: whole slabs of rows, 8 or 16 columns, 32 bytes of K."""

from dataclasses import replace

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.layouts import WARPGROUP, Shape, round_up
from tmajit.ir.targets import Target
from tmajit.ir.types import Tile, Type
from tmajit.passes.plan import compute_threads, uses_tensor_cores
from tmajit.passes.rewrite import Replacement, Rewriter
from tmajit.passes.structure import Structure

K_BYTES = 32
_LARGEST_ACCUMULATOR = 128 * 256


def pad_dots(kernel: Kernel, target: Target) -> Kernel:
    return _Padder(kernel, target).run()


class _Padder(Rewriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        structure = Structure(kernel)
        self.padded: dict[Op, tuple[int, int, int]] = {}
        self.widened: dict[Value, Shape] = {}
        for dot in kernel.find("dot"):
            threads = compute_threads(kernel, structure, dot)
            if not uses_tensor_cores(dot, target) or threads % WARPGROUP or (target.tmem_columns and threads > 256):
                continue
            a, b, _ = dot.operands
            slab = 128 if target.mma == "tcgen05" else threads // 2
            columns = 16 if target.mma == "tcgen05" or a.dtype.is_integer else 8
            m, n = round_up(a.shape[0], slab), round_up(b.shape[1], columns)
            k = round_up(a.shape[1], K_BYTES // a.dtype.itemsize)
            crowded = m * n > _LARGEST_ACCUMULATOR or 2 * (m + n) * k * a.dtype.itemsize > target.shared_bytes
            if crowded and m * n * k > 2 * a.shape[0] * a.shape[1] * b.shape[1]:
                continue  # a thin dot that fits the SM must not be padded into one that does not
            self.padded[dot] = m, n, k
            # Surplus rows and columns are dropped again, so they may as well come from memory, by TMA.
            for operand, shape in ((a, (m, k)), (b, (k, n))):
                load = operand.made_by("load")
                if load and k == a.shape[1] and len(structure.users[operand]) == 1 and structure.is_read_only(load):
                    self.widened[operand] = shape

    def type_of(self, old: Value) -> Type:
        return Tile(self.widened[old], old.dtype) if old in self.widened else old.type

    def pad(self, value: Value, shape: Shape) -> Value:
        assert isinstance(value.type, Tile)
        return value if value.shape == shape else self.b.value("pad", [value], replace(value.type, shape=shape))

    def visit_dot(self, op: Op) -> Replacement:
        if op not in self.padded:
            return self.copy(op)
        m, n, k = self.padded[op]
        a, b, acc = map(self.pad, self.operands(op), ((m, k), (k, n), (m, n)))
        product = self.b.value("dot", [a, b, acc], acc.type, **op.attrs, tensor_cores=True)
        if product.shape == op.result.shape:
            return product
        return self.b.value("slice", [product], op.result.type, start=(0, 0), step=(1, 1))
