"""Rows by index."""

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ops._arguments import INDICES, Arguments, ArrayT, LibraryKernel, OpKernel, runs
from tmajit.ops._copy import check_reduce, converted, row_tile
from tmajit.ops._schedules import unless_given
from tmajit.runtime.arrays import ArrayLike

_NO_POSITION = 2**63 - 1
_EXPONENT_BITS, _LEAST_NORMAL, _GREATEST_POWER = 0x7F800000, 0x00800000, 0x7F000000  # of a float32


@LibraryKernel
def gather_kernel(table: tj.Tensor, index: tj.Tensor, out: tj.Tensor, *, tile: tuple[int, int]) -> None:
    for row, column in tj.tiles(out.shape, tile):
        tj.store(out, (row, column), tj.gather(table, tj.load(index, row, tile[0]), column, tile[1]))


@LibraryKernel
def scatter_kernel(
    table: tj.Tensor, index: tj.Tensor, rows: tj.Tensor, *, reduce: tj.Reduction | None, tile: tuple[int, int]
) -> None:
    for row, column in tj.tiles(rows.shape, tile):
        targets = tj.load(index, row, tile[0], fill=-1)
        tj.scatter(table, targets, column, tj.load(rows, (row, column), tile), reduce=reduce)


@LibraryKernel
def first_position_kernel(index: tj.Tensor, count: tj.Scalar, *, BLOCK: int = 1024) -> tuple[tj.Tensor, tj.Tensor]:
    """The first position in `index` that names each of `count` rows, and the first that names what each one does."""
    of_row, of_position = tj.allocate(count, tj.int64, fill=_NO_POSITION), tj.allocate(index.shape, tj.int64)
    for i in tj.tiles(index.shape[0], BLOCK):
        tj.put(of_row, tj.load(index, i, BLOCK), i + tj.arange(BLOCK), reduce="min")
    for i in tj.tiles(index.shape[0], BLOCK):
        tj.store(of_position, i, tj.take(of_row, tj.load(index, i, BLOCK), fill=-1))
    return of_row, of_position


@LibraryKernel
def exact_sums_kernel(rows: tj.Tensor, index: tj.Tensor, count: tj.Scalar, *, tile: tuple[int, int]) -> tj.Tensor:
    """Sums in any order give the same bits if none of them rounds.

    So each term is first rounded, by adding and taking away a number that exceeds any sum of its element's terms.
    Of float64's 53 bits, that leaves the largest term 50, less those of the number of rows.
    """
    peaks = tj.allocate((count, rows.shape[1]), tj.int32, fill=_LEAST_NORMAL)
    sums = tj.allocate(peaks.shape, tj.float64, fill=0)
    for row, column in tj.tiles(rows.shape, tile):
        powers = tj.load(rows, (row, column), tile).astype(tj.float32).view(tj.int32) & _EXPONENT_BITS
        tj.scatter(peaks, tj.load(index, row, tile[0]), column, tj.minimum(powers, _GREATEST_POWER), reduce="max")
    for row, column in tj.tiles(rows.shape, tile):
        targets = tj.load(index, row, tile[0])
        peak = tj.gather(peaks, targets, column, tile[1]).view(tj.float32).astype(tj.float64)
        bound = peak * (6 * tj.next_power_of_2(rows.shape[0]))
        tj.scatter(sums, targets, column, (tj.load(rows, (row, column), tile) + bound) - bound, reduce="add")
    return sums


def _wide_sums(rows: tj.Tensor, index: tj.Tensor, count: tj.Index, deterministic: bool) -> tj.Tensor:
    if deterministic and rows.dtype is dt.float64:
        rule = "float64 rows cannot be summed by index in a way that always gives the same bits"
        raise tj.GradientError(rule, fix="use float32, or do without deterministic algorithms")
    if deterministic:
        return exact_sums_kernel(rows, index, count, tile=row_tile(rows.shape[1], 8))
    sums = tj.allocate((count, rows.shape[1]), dt.float64 if rows.dtype is dt.float64 else dt.float32, fill=0)
    return _scatter_rows(sums, index, rows, reduce="add")


def summed_by_index(rows: tj.Tensor, index: tj.Tensor, like: tj.Tensor, deterministic: bool) -> tj.Tensor:
    """A table like that one, in which each row is the sum of those that name it, taken in at least float32."""
    if like.shape[0] <= 2 * rows.shape[0] or (like.dtype.bits >= 32 and not deterministic):
        return converted(_wide_sums(rows, index, like.shape[0], deterministic), like.dtype)
    # Most rows of a vocabulary are not named, and need no wide sum.
    of_row, of_position = first_position_kernel(index, like.shape[0])
    sums = _wide_sums(rows, of_position, rows.shape[0], deterministic)
    return _gather_rows(sums, of_row, tj.allocate(like.shape, like.dtype))


@OpKernel
def _gather_rows(table: tj.Tensor, index: tj.Tensor, out: tj.Tensor | None = None) -> tj.Tensor:
    arguments = Arguments("gather_rows")
    arguments.check("table", table, [2])
    arguments.check("index", index, [1], INDICES)
    rows = arguments.output(out, (index.shape[0], table.shape[1]), table.dtype)
    gather_kernel(table, index, rows, tile=row_tile(table.shape[1], table.dtype.itemsize))
    return rows


@_gather_rows.gradient
def _gather_rows_gradient(
    dy: tj.Tensor, y: tj.Tensor, table: tj.Tensor, index: tj.Tensor, *, deterministic: bool
) -> dict[str, tj.Tensor]:
    return {"table": summed_by_index(dy, index, table, deterministic)}


@runs(_gather_rows)
def gather_rows(
    table: ArrayT, index: ArrayLike, *, out: ArrayT | None = None, schedule: tj.Schedule | None = None
) -> ArrayT:
    """`table[index]`. An index outside the table, a negative one too, gives a row of zeros."""
    return _gather_rows(table, index, out, schedule=schedule)


@OpKernel
def _scatter_rows(
    table: tj.Tensor, index: tj.Tensor, rows: tj.Tensor, *, reduce: tj.Reduction | None = None
) -> tj.Tensor:
    arguments = Arguments("scatter_rows")
    arguments.check("table", table, [2])
    arguments.check("index", index, [1], INDICES)
    arguments.shaped("rows", rows, (index.shape[0], table.shape[1]))
    arguments.check_apart("table", table, {"index": index, "rows": rows})
    check_reduce(arguments, reduce, table)
    # Hopper's threads add narrow floats a little faster than its TMA does, and as exactly.
    by_threads = reduce == "add" and table.dtype in (dt.float16, dt.bfloat16)
    tile = row_tile(table.shape[1], table.dtype.itemsize)
    schedule = unless_given(tj.Schedule(plan="plain" if by_threads else None))
    scatter_kernel(table, index, rows, reduce=reduce, tile=tile, schedule=schedule)
    return table


@runs(_scatter_rows)
def scatter_rows(
    table: ArrayT,
    index: ArrayLike,
    rows: ArrayLike,
    *,
    reduce: tj.Reduction | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """`table[index] = rows`, in place, skipping indices outside the table. Returns `table`.

    Repeated indices all apply under `reduce`; without it, each element takes one of their values.
    """
    return _scatter_rows(table, index, rows, reduce=reduce, schedule=schedule)
