"""Which operand of a dot the L2 need not keep."""

import math

from tmajit.ir.core import Op, Value
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.views import view_of
from tmajit.passes.rewriter import Rewriter

_FEW, _MANY_TIMES = 256, 4


def is_read_once(new: Rewriter, access: Access, dot: Op, host: set[Value]) -> Value | None:
    """Where a product has few rows, all who want a weight want it at once. So too with few columns, and the left side.

    Gives the launcher's test for that, if the load is one of the dot's operands and the other is loaded too.
    """
    if access.im2col and math.prod(access.im2col["window"]) > 1:  # each pixel comes again for the next tap
        return None
    sizes, ranks = {}, {}
    for position, operand in enumerate(dot.operands[:2]):
        view = view_of(operand)
        if (load := view.source.made_by("load")) is None:
            return None
        loaded, is_own = Access.of(load), load is access.op
        sizes[is_own] = loaded.size(loaded.axes[position ^ view.transposed])
        ranks[is_own] = len(tensor_parts(loaded.tensor)[2])
    # One with fewer axes serves a whole batch.
    if len(sizes) < 2 or ranks[True] < ranks[False] or not host.issuperset(sizes.values()):
        return None
    if not all(size in new.values for size in sizes.values()):  # the other's view is made after this load
        return None
    b, own, other = new.b, new[sizes[True]], new[sizes[False]]
    return b.apply("and", b.apply("le", other, _FEW), b.apply("le", other, b.apply("floordiv", own, _MANY_TIMES)))
