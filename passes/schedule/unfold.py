"""Spells out the ops that the scheduler moves as one."""

from contextlib import nullcontext

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.types import VARIABLE, scalar
from tmajit.passes.analysis.structure import declaration_of
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.scales import copy_scales

_I32 = scalar(int32)


def unfold(kernel: Kernel) -> Kernel:
    return _Unfolder(kernel).run() if kernel.find("send", "tcgen05_issue") else kernel


class _Unfolder(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.prologue = Builder(Block())
        self.cursors: dict[Op, Value] = {}  # for each staging ring, a variable: the slot that was written last

    def run(self) -> Kernel:
        super().run()
        self.output.body.ops[:0] = self.prologue.block.ops
        return self.output

    def visit_send(self, op: Op) -> None:
        """Writes the ring's next slot, once the copy that last read it is done."""
        b, (first, chunk, tensor_map, *at) = self.b, self.operands(op)
        ring, by, slots = declaration_of(op.operands[0]), op["by"], op["slots"]
        assert ring
        if ring not in self.cursors:
            self.cursors[ring] = self.prologue.value("variable", [self.prologue.const(0, int32)], VARIABLE)
        index = b.apply("xor", b.value("get", [self.cursors[ring]], _I32), slots - 1)
        b.op("set", [self.cursors[ring], index])
        if by == "warp":
            index = b.add(index, b.mul(b.cast(b.value("warp_index", [], scalar(int64)), int32), slots))
        slot = b.value("advance", [first, b.mul(index, ring.result.shared.nbytes)], first.type)
        scope, options = "warp" if by == "warp" else "role", {"reduce": op.get("reduce"), "evict": op.get("evict")}
        b.op("bulk_wait", pending=slots - 1, read=True)
        b.op("sync", scope=scope)
        b.op("shared_store", [slot, chunk])
        b.op("sync", scope=scope)
        copies = [
            [tensor_map, b.value("advance", [slot, offset], slot.type), *map(b.add, at, steps)]
            for offset, *steps in op.get("boxes", ())
        ]
        with nullcontext() if by == "threads" else b.region("elected", per_warp=by == "warp" or None):
            if by == "threads":
                b.op("tma_scatter", [tensor_map, slot, *at], **options)
            for operands in copies:
                b.op("tma_store", operands, mode="tile", **options)
            b.op("bulk_commit")

    def visit_tcgen05_issue(self, op: Op) -> Value:
        b, (*operands, channel) = self.b, self.operands(op)
        with b.region("elected"):
            slot = b.value("acquire", [channel], _I32)
            copy_scales(b, operands[4:6], operands[6:])
            b.op("tcgen05_mma", operands[:6], **op.attrs)
            b.op("publish", [channel, slot], by="commit")
        return b.const(0, int32)

    def visit_tcgen05_await(self, op: Op) -> None:
        channel = self[op.operands[1]]
        self.b.op("release", [channel, self.b.value("wait", [channel], _I32)], by="warp")

    def visit_tmem_claim(self, op: Op) -> None:
        pass
