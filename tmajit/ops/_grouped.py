"""Products of groups of rows, each with a matrix of its own."""

import tmajit as tj
from tmajit.ops._arguments import INDICES, Arguments, ArrayT, LibraryKernel, OpKernel, runs
from tmajit.ops._indexing import _gather_rows, summed_by_index
from tmajit.ops._products import accumulator_type, check_has_gradient, check_operands, depth_for, result_type
from tmajit.ops._schedules import UNSCHEDULED, unless_given
from tmajit.ops._views import is_column_major, swapped
from tmajit.runtime.arrays import ArrayLike

_SHORT_GROUP = 2048  # rows


@LibraryKernel
def grouped_kernel(
    x: tj.Tensor,
    w: tj.Tensor,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    y: tj.Tensor,
    *,
    BM: int,
    BN: int = tj.auto,
    BK: int = tj.auto,
) -> None:
    for (group, m), n in tj.tiles((tj.ragged(offsets), y.shape[1]), (BM, BN)):
        # Only the store clips to the group: multiplying a few of the next group's rows is cheaper than masking them.
        first = offsets[group]
        rows = None if index is None else tj.load(index, first + m, BM, fill=-1)
        acc = tj.zeros((BM, BN), accumulator_type(x.dtype))
        for k in range(0, x.shape[1], BK):
            left = tj.load(x, (first + m, k), (BM, BK)) if rows is None else tj.gather(x, rows, k, BK)
            acc += left @ tj.load(w[group], (k, n), (BK, BN))
        tj.store(y[: offsets[group + 1]], (first + m, n), acc)


@LibraryKernel
def _clear_ungrouped(offsets: tj.Tensor, y: tj.Tensor, *, BM: int = 16, BN: int = 256) -> None:
    before, after = y[: offsets[0]], y[offsets[offsets.shape[0] - 1] :]
    for m, n in tj.tiles((tj.maximum(before.shape[0], after.shape[0]), y.shape[1]), (BM, BN)):
        tj.store(before, (m, n), tj.zeros((BM, BN), y.dtype))
        tj.store(after, (m, n), tj.zeros((BM, BN), y.dtype))


@OpKernel
def _grouped_matmul(
    x: tj.Tensor, w: tj.Tensor, offsets: tj.Tensor, index: tj.Tensor | None = None, out: tj.Tensor | None = None
) -> tj.Tensor:
    arguments = Arguments("grouped_matmul")
    check_operands(arguments, ("x", "w"), x, w, ([2], [3]))
    groups, _, n = w.shape
    arguments.shaped("offsets", offsets, (groups + 1,), INDICES)
    rows = x.shape[0] if index is None else arguments.check("index", index, [1], INDICES).shape[0]
    y = arguments.output(out, (rows, n), result_type(x.dtype))
    if out is None:
        _clear_ungrouped(offsets, y, schedule=UNSCHEDULED)
    # A band of tiles that spans many groups has as many right operands in the L2 at once.
    schedule = unless_given(tj.Schedule(group=8 if rows < _SHORT_GROUP * groups else None))
    BM = 64 if rows <= 64 * groups else 128  # the model cannot know how full a group's last tile is
    grouped_kernel(x, w, offsets, index, y, BM=BM, BK=depth_for(x.dtype), schedule=schedule)
    return y


@LibraryKernel
def group_sums_kernel(
    x: tj.Tensor, y: tj.Tensor, offsets: tj.Tensor, *, BM: int = tj.auto, BN: int = tj.auto, ROWS: int = tj.auto
) -> tj.Tensor:
    """`x.T @ y` over each group's rows."""
    sums = tj.allocate((offsets.shape[0] - 1, x.shape[1], y.shape[1]), x.dtype)
    for group, m, n in tj.tiles(sums.shape, (1, BM, BN)):
        left, right = (each[offsets[group] : offsets[group + 1]] for each in (x, y))
        acc = tj.zeros((BM, BN), accumulator_type(x.dtype))
        for row in range(0, left.shape[0], ROWS):
            acc += tj.load(left, (row, m), (ROWS, BM)).T @ tj.load(right, (row, n), (ROWS, BN))
        tj.store(sums[group], (m, n), acc)
    return sums


@_grouped_matmul.gradient
def _grouped_matmul_gradient(
    dy: tj.Tensor,
    y: tj.Tensor,
    x: tj.Tensor,
    w: tj.Tensor,
    offsets: tj.Tensor,
    index: tj.Tensor | None,
    *,
    wanted: frozenset[str],
    deterministic: bool,
) -> dict[str, tj.Tensor]:
    check_has_gradient("grouped_matmul", min(wanted), x)
    gradients = {}
    if "x" in wanted:
        rows = _grouped_matmul(dy, swapped(w), offsets)
        gradients["x"] = rows if index is None else summed_by_index(rows, index, x, deterministic)
    if "w" in wanted:
        rows = x if index is None else _gather_rows(x, index)  # once, since every tile of columns reads them
        is_transposed = is_column_major(w)
        gradients["w"] = (
            swapped(group_sums_kernel(dy, rows, offsets)) if is_transposed else group_sums_kernel(rows, dy, offsets)
        )
    return gradients


@runs(_grouped_matmul, autocast=("x", "w"))
def grouped_matmul(
    x: ArrayT,
    w: ArrayLike,
    offsets: ArrayLike,
    *,
    index: ArrayLike | None = None,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """Rows `offsets[g]:offsets[g + 1]` of `x`, or of `x[index]`, times `w[g]`, into the same rows of the result.

    The offsets stay on the device, and must not decrease. Rows that no group covers are zero in a new result, and
    are left as they are in `out`.
    """
    return _grouped_matmul(x, w, offsets, index, out, schedule=schedule)
