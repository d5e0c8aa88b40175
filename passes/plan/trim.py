"""Marks the dots of which only the first rows are stored, where the launcher knows how many.

Such a dot is computed as its transpose, since a wgmma has a width for each multiple of 8 columns, and the kernel
branches to the one that it needs. The result's other rows hold anything, and the operand's are not loaded.
"""

from tmajit.ir.builder import Builder
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.hardware.atoms import MOST_WIDTHS, WGMMA
from tmajit.ir.layouts import UNSPLIT
from tmajit.ir.types import scalar
from tmajit.passes.analysis.access import Access
from tmajit.passes.analysis.linear import Linear
from tmajit.passes.analysis.lines import Cuts, lines_behind
from tmajit.passes.analysis.structure import Structure, has_effect
from tmajit.passes.choices import atom_of, note, target_of, uses_tensor_cores
from tmajit.passes.rewriter import Replacement, Rewriter


def trim(kernel: Kernel) -> Kernel:
    ends = {op: _end_of(op) for op in kernel.walk() if not op.blocks and has_effect(op) and op.name != "require"}
    heights = {end and end[0] for end in ends.values()}
    height = heights.pop() if len(heights) == 1 else None
    lines = height and lines_behind({op: end[1] for op, end in ends.items() if end}, Structure(kernel))
    return _Trimmer(kernel, height.source, lines.cuts).run() if height and lines else kernel


def _end_of(effect: Op) -> tuple[Value, int] | None:
    """For a store whose view ends so many rows after its tile's start: that argument, and the tile's axis."""
    if effect.name != "store":
        return None
    store = Access.of(effect)
    for at, axis in enumerate(store.axes):
        least = store.hi[axis].made_by("min")
        for bound in least.operands if least else ():
            rows = Linear.of(bound).plus(Linear.of(store.at[axis]), -1)
            for height in rows.terms:
                if rows == Linear({height: 1}) and height.made_by("arg") and height.source.get("multiple"):
                    return height, at
    return None


def heights_of(kernel: Kernel) -> range:
    argument = kernel.attrs["height"]
    return range(argument["lo"], argument["hi"] + 1, argument["multiple"])


def height_of(b: Builder, kernel: Kernel) -> Value:
    return b.value("arg", [], scalar(int64), **kernel.attrs["height"])


def is_narrowed(dot: Op, kernel: Kernel) -> bool:
    """Whether a shaped dot has kept the form in which its instructions are as wide as the height."""
    is_across = dot.get("trimmed") == 1 and dot.get("tensor_cores") and dot.get("split", UNSPLIT) == UNSPLIT
    return bool(is_across) and dot.result.shape[1] == heights_of(kernel)[-1]


class _Trimmer(Rewriter):
    def __init__(self, kernel: Kernel, height: Op, cuts: Cuts) -> None:
        super().__init__(kernel)
        self.cuts, self.target = cuts, target_of(kernel)
        self.output.attrs["height"] = {"lo": 0, "hi": 0} | height.attrs

    def visit_dot(self, op: Op) -> Replacement:
        heights, axis = heights_of(self.output), self.cuts.get(op.result)
        if axis is None or not (uses_tensor_cores(op, self.target) and atom_of(op, self.target) is WGMMA):
            return self.copy(op)
        are_widths = heights.start > 0 and heights.step % WGMMA.step_of_columns(op.operands[0].dtype) == 0
        if not (are_widths and 0 < len(heights) <= MOST_WIDTHS and heights[-1] == op.result.shape[axis]):
            return self.copy(op)
        note(self.output, op, f"the launcher sets the tile's height, from {heights[0]} to {heights[-1]}")
        return self.copy(op, trimmed=axis)
