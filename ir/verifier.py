"""Checks that a kernel is well formed. What each op demands of its types is declared with it, in `ops`."""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.notation import format_op
from tmajit.ir.ops import OPS, Invalid


def verify(kernel: Kernel, blame: str) -> None:
    """Raises a CompileError that names the op at fault, and `blame`: the pass that made this kernel."""
    verifier = _Verifier()
    try:
        verifier.check_block(kernel.body, None)
    except Invalid as invalid:
        op = verifier.current
        raise CompileError(
            f"invalid IR after {blame}: {invalid}" + (f"\n    in {format_op(op)}" if op else ""),
            fix="if tmajit made this IR, the fault is the compiler's: please report it with the kernel",
            loc=op.loc if op else None,
        ) from None


class _Verifier:
    def __init__(self) -> None:
        self.in_scope: dict[Value, bool] = {}  # holds every value defined so far
        self.current: Op | None = None

    def check_block(self, block: Block, owner: Op | None) -> None:
        self.define(block.args, None)
        if owner is None and block.args:
            raise Invalid("the kernel's body takes no arguments")
        if owner is not None and (not block.ops or block.ops[-1].name != "yield"):
            raise Invalid("a nested block must end with a yield")
        for op in block.ops:
            self.current = op
            if op.name == "yield" and (owner is None or op is not block.ops[-1]):
                raise Invalid("a yield stands only at the end of a nested block")
            if op.name not in OPS:
                raise Invalid("there is no such op")
            if owner is not None and OPS[op.name].top_level:
                raise Invalid("this op stands only at the top level")
            self.check_op(op)
        if owner is not None:
            self.in_scope.update(dict.fromkeys(block.args, False))
            self.in_scope.update({result: False for op in block.ops for result in op.results})

    def check_op(self, op: Op) -> None:
        for position, operand in enumerate(op.operands):
            if not self.in_scope.get(operand):
                raise Invalid(f"operand {position} is not defined in this scope")
        declaration = OPS[op.name]
        if len(op.blocks) != declaration.blocks:
            raise Invalid(f"expected {declaration.blocks} blocks, got {len(op.blocks)}")
        for block in op.blocks:
            self.check_block(block, op)
            self.current = op
        for function in op.functions.values() if op.attrs else ():
            outer, self.in_scope = self.in_scope, {}
            self.check_block(function, op)
            self.in_scope, self.current = outer, op
        declaration.check(op)
        self.define(op.results, op)

    def define(self, values: list[Value], op: Op | None) -> None:
        for value in values:
            if value.op is not op:
                raise Invalid("a result must link to its op, and a block's argument to none")
            if value in self.in_scope:
                raise Invalid("a value is defined twice")
            self.in_scope[value] = True
