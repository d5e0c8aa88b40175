"""A loaded tile that is used both alone and in a concatenation becomes a slice of that, so it is loaded in place."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.analysis.views import View, view_of
from tmajit.passes.choices import plan_of
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.select.operands import is_aligned


def join_loads(kernel: Kernel) -> Kernel:
    has_work = plan_of(kernel).has_rings and kernel.find("concat") and kernel.find("dot")
    return _Joiner(kernel).run() if has_work else kernel


def parts_of(joint: Op) -> list[View]:
    """Each operand of a concatenation of matrices, as a view of the result."""
    views, first = [], 0
    for part in joint.operands:
        views.append(View(joint.result, (0, first) if joint["axis"] else (first, 0), part.shape, False))
        first += part.shape[joint["axis"]]
    return views


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.joints: dict[Op, Op] = {}  # by the last of their loads
        taken: set[Value] = set()
        sources = [view_of(operand).source for dot in kernel.find("dot") for operand in dot.operands[:2]]
        for joint in dict.fromkeys(source.source for source in sources if source.made_by("concat")):
            if taken.isdisjoint(joint.operands) and (last := self.last_load(joint)):
                self.joints[last] = joint
                taken.update(joint.operands)

    def last_load(self, joint: Op) -> Op | None:
        """If the parts can land side by side, and have other users that all come after the last of their loads."""
        structure, parts = self.structure, joint.operands
        if not all(part.made_by("load") for part in parts) or len(set(parts)) < len(parts):
            return None
        loads = [part.source for part in parts]
        minors = {Access.of(load).minor for load in loads}
        are_plain = all(
            structure.is_read_only(load) and structure.block[load] is structure.block[joint] for load in loads
        )
        if not are_plain or minors not in ({0}, {1}):
            return None
        if not all(is_aligned(view, 1 in minors) for view in parts_of(joint)):
            return None
        last = max(loads, key=structure.position.__getitem__)
        others = [structure.position[user] for part in parts for user in structure.users[part] if user is not joint]
        return last if others and min(others) > structure.position[last] else None

    def emit(self, op: Op) -> None:
        if op in self.joints.values():
            return
        super().emit(op)
        if joint := self.joints.get(op):
            super().emit(joint)
            for part, view in zip(joint.operands, parts_of(joint), strict=True):
                self.values[part] = self.b.value(
                    "slice", [self[joint.result]], part.type, start=view.start, step=(1, 1)
                )
