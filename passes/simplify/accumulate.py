"""`acc + dot(a, b)` accumulates in the dot, so that the sum needs neither registers nor a wait of its own.

So does `acc - dot(a, b)`, as the tensor cores can negate an operand of floats.

A transposed product becomes the product of the transposes, which leaves the choice between them to the planner.
"""

from typing import NamedTuple

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.ops import OPS
from tmajit.ir.ops.tiles import swapped_attrs
from tmajit.ir.types import Tile
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.rewriter import Replacement, Rewriter


def accumulate(kernel: Kernel) -> Kernel:
    return _Accumulator(kernel).run() if kernel.find("dot") and kernel.find("add", "sub", "transpose") else kernel


class _Term(NamedTuple):
    dot: Op
    transposed: bool = False
    negative: bool = False


def keeps_add(dot: Op) -> bool:
    """The tensor cores sum float8 products coarsely, and the manual promises that the user's add stays one."""
    dtype = dot.operands[0].dtype
    is_coarse = dot.get("scaled") or dot.get("apart") or (dtype.is_float and dtype.bits <= 8)
    return bool(is_coarse) and not dot.get("block_scaled")


class _Accumulator(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        # Tiles that are in registers anyway. Any other addend, such as a bias, is better loaded while the dot runs.
        self.sums = {value for value in self.structure.inflows if value.is_tile}
        # For each value that is only a sum of dots: the dots, in order.
        self.terms: dict[Value, list[_Term]] = {}

    def visit(self, op: Op) -> Replacement:
        follows_sum = (OPS[op.name].elementwise or op.name == "transpose") and not self.sums.isdisjoint(op.operands)
        if follows_sum or op.name == "dot":
            self.sums.update(op.results)
        return super().visit(op)

    def is_own(self, value: Value, user: Op) -> bool:
        users, block = self.structure.users, self.structure.block
        return users[value] == [user] and value.op is not None and block[value.op] is block[user]

    def terms_of(self, value: Value, user: Op) -> list[_Term] | None:
        return self.terms.get(value) if self.is_own(value, user) else None

    def visit_dot(self, op: Op) -> Replacement:
        acc = op.operands[2]
        earlier = [] if acc.constant == 0 else self.terms_of(acc, op)
        if earlier is not None and not keeps_add(op):
            self.terms[op.result] = [*earlier, _Term(op, negative=bool(op.get("subtracts")))]
        return self.copy(op)

    def visit_transpose(self, op: Op) -> Replacement:
        if terms := self.terms_of(op.operands[0], op):
            self.terms[op.result] = [term._replace(transposed=not term.transposed) for term in terms]
            return self.add_dots(self.terms[op.result], self.b.const(0, op.result.type))
        return self.copy(op)

    def visit_add(self, op: Op) -> Replacement:
        for product, addend in (op.operands[::-1], op.operands):
            if (terms := self.terms_of(product, op)) and addend in self.sums:
                return self.continued(op, addend, terms)
        for product, addend in (op.operands[::-1], op.operands):  # a dot that starts from a tile takes one more
            dot = product.made_by("dot")
            if dot and not keeps_add(dot) and self.is_own(product, op) and {addend, dot.operands[2]} <= self.sums:
                start = self.b.add(self[addend], self[dot.operands[2]])
                return self.add_dots([_Term(dot, negative=bool(dot.get("subtracts")))], start)
        return self.copy(op)

    def visit_sub(self, op: Op) -> Replacement:
        total, product = op.operands
        if (terms := self.terms_of(product, op)) and total in self.sums and product.dtype.is_float:
            return self.continued(op, total, [term._replace(negative=not term.negative) for term in terms])
        return self.copy(op)

    def continued(self, op: Op, total: Value, terms: list[_Term]) -> Value:
        if earlier := self.terms_of(total, op):
            self.terms[op.result] = earlier + terms
        return self.add_dots(terms, self[total])

    def add_dots(self, terms: list[_Term], total: Value) -> Value:
        b, outer = self.b, self.b.loc
        for dot, transposed, negative in terms:
            b.loc, (left, right, _, *scales) = dot.loc, self.operands(dot)
            operands, attrs = [left, right], dot.attrs | {"subtracts": negative or None}
            if transposed:
                operands = [
                    b.value("transpose", [x], Tile(x.shape[::-1], x.dtype), axes=(1, 0)) for x in operands[::-1]
                ]
                scales, attrs = scales[::-1], attrs | swapped_attrs(dot)
            total = b.value("dot", [*operands, total, *scales], total.type, **attrs)
        b.loc = outer
        return total
