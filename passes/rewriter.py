"""The base of most passes: copy a kernel op by op, replacing what the pass cares about."""

from collections.abc import Sequence
from typing import Any

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.types import Type

Replacement = Value | Sequence[Value] | None


class Rewriter:
    """`visit_<name>(op)` emits an old op's replacement through `self.b` and returns the new results.

    Ops without a visitor are copied. `self[old]` is the new value for an old one.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.output = Kernel(kernel.name, Block(), dict(kernel.attrs))
        self.b = Builder(self.output.body)
        self.values: dict[Value, Value] = {}

    def run(self) -> Kernel:
        self.emit_all(self.kernel.body.ops)
        return self.output

    def __getitem__(self, old: Value) -> Value:
        return self.values[old]

    def operands(self, op: Op) -> list[Value]:
        return list(map(self.__getitem__, op.operands))

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        if len(old) == len(new) == 1:  # the usual case, for which `zip` is slow
            self.values[old[0]] = new[0]
        elif old or new:
            self.values.update(zip(old, new, strict=True))

    def emit_all(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.emit(op)

    def emit(self, op: Op) -> None:
        outer, self.b.loc = self.b.loc, op.loc or self.b.loc
        results = self.visit(op)
        if results is not None:
            self.bind(op.results, [results] if isinstance(results, Value) else results)
        self.b.loc = outer

    def visit(self, op: Op) -> Replacement:
        return getattr(self, "visit_" + op.name, self.copy)(op)

    def type_of(self, old: Value) -> Type:
        return old.type

    def copy(self, op: Op, operands: Sequence[Value] | None = None, /, **attrs: Any) -> list[Value]:
        operands = self.operands(op) if operands is None else operands
        blocks = list(map(self.copy_block, op.blocks))
        if attrs:
            return self.b.op(
                op.name, operands, list(map(self.type_of, op.results)), blocks, **(op.attrs | attrs)
            ).results
        # Most of a compilation's time goes here, so this leaves out the builder's conversions.
        new = Op(op.name, list(operands), op.attrs.copy(), [], blocks, self.b.loc)
        new.results = [Value(self.type_of(result), new) for result in op.results]
        self.b.block.ops.append(new)
        return new.results

    def remade(self, old: Value) -> Value:
        """The new value if there is one, or else a copy of the pure ops that make it."""
        return self.values.get(old) or self.copy(old.source, list(map(self.remade, old.source.operands)))[0]

    def copy_block(self, block: Block) -> Block:
        with self.b.inside(Block([Value(self.type_of(arg)) for arg in block.args])) as new:
            self.bind(block.args, new.args)
            self.emit_all(block.ops)
        return new

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        """Emits a block's ops in place, and returns what it yields."""
        self.bind(block.args, args)
        self.emit_all(block.ops[:-1])
        return self.operands(block.ops[-1])


class Copier(Rewriter):
    """Copies ops within their own kernel, through `b`. Values that it has not replaced stay as they are."""

    def __init__(self, b: Builder) -> None:
        super().__init__(Kernel(""))
        self.b = b

    def __getitem__(self, old: Value) -> Value:
        return self.values.get(old, old)
