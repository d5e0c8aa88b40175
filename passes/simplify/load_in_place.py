"""A tile that a loop of dots loads for its next trip, and carries there, is loaded in the trip that uses it.

A ring runs further ahead than one trip, and keeps the tile out of the registers.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.linear import Linear
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code


def load_in_place(kernel: Kernel) -> Kernel:
    flows = (sources for loop in kernel.find("for") for sources, _ in carried(loop))
    carries_load = kernel.find("dot") and any(all(x.made_by("load") for x in sources) for sources in flows)
    return remove_dead_code(_Placer(kernel).run()) if carries_load else kernel


class _Placer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.reloads: dict[Op, list[tuple[Value, Op, list[Linear]]]] = {}  # by the first op of their loop
        for loop in kernel.find("for"):
            for (first, following), (arg, _) in carried(loop):
                if at := self.coordinates(loop, first, following):
                    self.reloads.setdefault(loop.blocks[0].ops[0], []).append((arg, first.source, at))

    def coordinates(self, loop: Op, first: Value, following: Value) -> list[Linear] | None:
        """Those of the carried tile, if one formula gives them for the first trip and for the others."""
        early, late = first.made_by("load"), following.made_by("load")
        if not (early and late and early.operands[0] is late.operands[0] and repr(early.attrs) == repr(late.attrs)):
            return None
        index, start, step = loop.blocks[0].args[0], Linear.of(loop.operands[0]), Linear.of(loop.operands[2])
        at = [Linear.of(x).at({index: Linear.of(index).plus(step, -1)}) for x in late.operands[1:]]
        varies_otherwise = any(x is not index and self.structure.is_inside(x, loop) for form in at for x in form.terms)
        starts_alike = [form.at({index: start}) for form in at] == list(map(Linear.of, early.operands[1:]))
        return at if starts_alike and not varies_otherwise and self.structure.is_read_only(late) else None

    def visit(self, op: Op) -> Replacement:
        for arg, load, at in self.reloads.get(op, ()):
            self.b.loc = load.loc
            coordinates = [form.emit(self.b, self.__getitem__) for form in at]
            self.bind([arg], self.copy(load, [self[load.operands[0]], *coordinates]))
        self.b.loc = op.loc or self.b.loc
        return super().visit(op)
