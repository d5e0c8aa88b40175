"""Two blocks that share one MMA: each has its own rows of A, and half of B."""

from dataclasses import replace

from tmajit.ir.core import Op
from tmajit.ir.hardware.atoms import MOST_COLUMNS
from tmajit.ir.hardware.tensor_memory import LANES
from tmajit.ir.layouts import widest_swizzle
from tmajit.passes.analysis.views import view_of
from tmajit.passes.select.feeds import Feed, FeedPlanner
from tmajit.passes.select.rings import Ring
from tmajit.passes.select.tma import boxes_of

_COLUMN_STEP = 32

Operands = dict[Op, tuple[Feed, Feed]]  # of each dot that the MMA role issues


def why_not_paired(planner: FeedPlanner, dots: list[Op], operands: Operands) -> str | None:
    if planner.plan.cluster_size != 2 or not dots:
        return "there is no cluster of two"
    if not all(dot in operands for dot in dots):
        return "the compute role issues a dot itself"
    if any(planner.varying_axes(dot, data=False) for dot in dots):
        return "the two blocks may take different paths"
    lefts, rights = ({operands[dot][position] for dot in dots} for position in (0, 1))
    if lefts & rights or any(planner.varying_axes(load, data=True) for feed in rights for load in feed.loads):
        return "the two blocks do not share operand B"
    if any(planner.varying_axes(scales.source, data=True) for dot in dots for scales in dot.operands[4:]):
        return "the two blocks do not share the scales of operand B"
    views = {view_of(dot.operands[1]) for dot in dots}
    is_narrower = any(view.shape[1 - view.transposed] < view.source.shape[1 - view.transposed] for view in views)
    if is_narrower or any(len(feed.copies) > 1 for feed in rights):
        return "operand B is a concatenation, or some of a tile's columns"
    if len({(view.source, view.transposed) for view in views}) > len(rights):
        return "a tile is operand B both as it is and transposed, and can be halved only one way"
    if any(m % LANES or n % _COLUMN_STEP or n > MOST_COLUMNS for m, n in (dot.result.shape for dot in dots)):
        return f"M is not a multiple of {LANES}, or N is not a multiple of {_COLUMN_STEP} up to {MOST_COLUMNS}"
    if any(feed.copies[0].access.by_rows for feed in rights):
        return "operand B is gathered"
    if not all(map(planner.is_all_tma, lefts | rights)):
        return "TMA cannot load every tile"
    return None


def pair_up(planner: FeedPlanner, rings: list[Ring], operands: Operands) -> None:
    halved = {right: 1 - view_of(dot.operands[1]).transposed for dot, (_, right) in operands.items()}
    for ring in (ring for ring in rings if ring.dots):
        ring.paired = True
        for feed in (feed for feed in ring.feeds if not feed.holds_scales):  # each block needs all of B's scales
            if (axis := halved.get(feed)) is not None:
                shape = tuple(extent // 2 if each == axis else extent for each, extent in enumerate(feed.buffer.shape))
                layout = widest_swizzle(shape, feed.buffer.dtype.itemsize, feed.buffer.layout.minor)
                feed.buffer = replace(feed.buffer, shape=shape, layout=layout)
            for copy in feed.copies:
                boxes = boxes_of(feed.part(copy))
                assert boxes
                copy.boxes, copy.shared_by = boxes, ()
                if axis is not None:
                    copy.boxes = replace(boxes, parts=2, part_axis=axis, part_extent=feed.buffer.shape[axis])
                    copy.shared_by = (planner.plan.cluster.index(2),)
