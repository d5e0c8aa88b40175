"""Keeps a slice of a kernel: dead code elimination, and the heart of warp specialisation."""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Slice, Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter


class Pruner(Rewriter):
    def __init__(self, kernel: Kernel, live: Slice) -> None:
        super().__init__(kernel)
        self.live = live

    def visit(self, op: Op) -> Replacement:
        if op not in self.live.ops:
            return None
        if not op.blocks:
            return self.copy(op)
        keep = [any(value in self.live.values for value in receivers) for _, receivers in carried(op)]

        def kept(values: list[Value]) -> list[Value]:
            """Drops the dead ones from the carried values at the end of a list."""
            fixed = len(values) - len(keep)
            return values[:fixed] + [value for value, live in zip(values[fixed:], keep, strict=True) if live]

        is_loop = op.name != "if"
        blocks = []
        for block in op.blocks:
            args = kept(block.args) if is_loop else []
            with self.b.inside(Block([Value(arg.type) for arg in args])) as new:
                self.bind(args, new.args)
                self.emit_all(block.ops[:-1])
                self.b.op("yield", [self[value] for value in kept(block.yielded)])
            blocks.append(new)
        operands = [self[value] for value in (kept(op.operands) if is_loop else op.operands)]
        results = kept(op.results)
        self.bind(results, self.b.op(op.name, operands, [r.type for r in results], blocks, **op.attrs).results)
        return None


def is_root(op: Op) -> bool:
    """Whether an op stays even if nothing uses it. An empty role still owns its warps."""
    return not OPS[op.name].removable or op.name == "role"


def remove_dead_code(kernel: Kernel) -> Kernel:
    """It may change the kernel, which must be a pass's own output. That saves a copy."""
    live = Structure(kernel).slice(filter(is_root, kernel.walk()))
    nests = [op for op in live.ops if op.blocks]
    if any(live.values.isdisjoint(receivers) for op in nests for _, receivers in carried(op)):
        return Pruner(kernel, live).run()
    for block in (kernel.body, *(block for op in nests for block in op.blocks)):
        block.ops = [op for op in block.ops if op in live.ops or op.name == "yield"]
    return kernel
