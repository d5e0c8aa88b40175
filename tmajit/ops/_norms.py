"""RMS norm and layer norm, over the last axis, and their gradients."""

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, ArrayT, LibraryKernel, OpKernel, runs, with_number
from tmajit.ops._copy import as_rows
from tmajit.ops._rows import RANKS, Chunks, Rows, only_chunk, tiling_of
from tmajit.ops._sums import summed_to
from tmajit.ops._views import merged
from tmajit.runtime.arrays import ArrayLike

_GRADIENT_WARPS = 16  # their tiles fill an SM's registers


def _deviations(rows: Rows, values: Chunks, eps: tj.Scalar, centred: bool) -> tuple[Chunks, tj.Tile]:
    """From the mean or from 0, and the factor that normalises them."""
    deviations = values
    if centred:
        mean = rows.sum(values) / rows.width
        deviations = rows.kept(lambda at: tj.where(at + tj.arange(rows.tile[1]) < rows.width, values(at) - mean, 0))
    return deviations, tj.rsqrt(rows.sum(lambda column: _squared(deviations(column))) / rows.width + eps)


def _squared(tile: tj.Tile) -> tj.Tile:
    return tile * tile


def _weighted(tile: tj.Tile, weight: tj.Tensor | None, column: tj.Index) -> tj.Tile:
    return tile if weight is None else tile * tj.load(weight, column, tile.shape[1])


@LibraryKernel
def norm_kernel(
    x: tj.Tensor,
    weight: tj.Tensor | None,
    bias: tj.Tensor | None,
    y: tj.Tensor,
    eps: tj.Scalar,
    *,
    centred: bool,
    tile: tuple[int, int],
    whole: bool,
) -> None:
    for *leading, row in tj.tiles(x.shape[:-1], (1,) * (x.ndim - 2) + tile[:1]):
        rows = Rows(leading, row, x.shape[-1], tile, whole)
        deviations, scale = _deviations(rows, rows.of(x), eps, centred)

        def normed(column: tj.Index) -> tj.Tile:
            values = _weighted(deviations(column) * scale, weight, column)
            return values if bias is None else values + tj.load(bias, column, tile[1])

        rows.store(y, normed)


def _row_gradients(
    rows: Rows, upstream: Chunks, x: Chunks, weight: tj.Tensor | None, dx: tj.Tensor, eps: tj.Scalar, centred: bool
) -> dict[str, Chunks]:
    """Writes that of `x`, and returns the terms that these rows add to the others."""
    deviations, scale = _deviations(rows, x, eps, centred)
    scale = tj.where(rows.first + tj.arange(rows.tile[0])[:, None] < dx.shape[0], scale, 0)  # `eps` may be 0
    normed = rows.kept(lambda column: deviations(column) * scale)
    inner = rows.kept(lambda column: _weighted(upstream(column), weight, column))
    along = rows.sum(lambda column: inner(column) * normed(column)) / rows.width
    mean = rows.sum(inner) / rows.width if centred else 0
    rows.store(dx, lambda column: (inner(column) - normed(column) * along - mean) * scale)
    return {"weight": lambda column: upstream(column) * normed(column), "bias": upstream}


@LibraryKernel
def norm_gradient_kernel(
    dy: tj.Tensor,
    x: tj.Tensor,
    weight: tj.Tensor | None,
    dx: tj.Tensor,
    shares: tj.Tensor,
    eps: tj.Scalar,
    *,
    summed: tuple[str, ...],
    centred: bool,
    tile: tuple[int, int],
    whole: bool,
) -> None:
    """Each part of the rows leaves its share of the gradients that are `summed` over all rows."""
    parts, step = shares.shape[1], shares.shape[1] * tile[0]
    for part in tj.tiles(parts, 1):
        totals = [tj.zeros(tile) for _ in summed]
        # With one block to an SM, nothing else would hide the wait for the next rows.
        ahead = [tj.load(each, (part * tile[0], 0), tile) for each in (dy, x) if whole]
        for row in range(part * tile[0], x.shape[0], step):
            rows = Rows((), row, x.shape[1], tile, whole)
            upstream, values = map(only_chunk, ahead) if whole else map(rows.of, (dy, x))
            ahead = [tj.load(each, (row + step, 0), tile) for each in (dy, x) if whole]
            terms = _row_gradients(rows, upstream, values, weight, dx, eps, centred)
            for i, name in enumerate(summed):
                if whole:
                    totals[i] += terms[name](0)
                else:
                    rows.for_each(lambda at: tj.store(shares[i, part], at, terms[name](at).sum(0), reduce="add"))
        for i, total in enumerate(totals if whole else ()):
            tj.store(shares[i, part], 0, total.sum(0))


def _normed(
    arguments: Arguments,
    x: tj.Tensor,
    weight: tj.Tensor | None,
    bias: tj.Tensor | None,
    eps: object,
    out: tj.Tensor | None,
    *,
    centred: bool,
) -> tj.Tensor:
    arguments.check("x", x, RANKS, REAL)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            arguments.shaped(name, vector, x.shape[-1:], REAL)
    y = arguments.output(out, x.shape, x.dtype, in_place="x")
    source, target = merged([x, y], keep=1)
    norm_kernel(source, weight, bias, target, arguments.number("eps", eps), centred=centred, **tiling_of(x))
    return y


def _gradients(
    dy: tj.Tensor, x: tj.Tensor, vectors: dict[str, tj.Tensor | None], eps: tj.Scalar, wanted: frozenset[str]
) -> dict[str, tj.Tensor]:
    summed = {name: vector for name, vector in vectors.items() if vector is not None and name in wanted}
    dx, rows, tiling = tj.allocate(x.shape, x.dtype), as_rows(x), tiling_of(x, held=4)
    parts = tj.minimum(tj.cdiv(rows.shape[0], tiling["tile"][0]), tj.num_sms())
    shares = tj.allocate((len(summed), parts, x.shape[-1]), tj.float32, fill=None if tiling["whole"] else 0)
    norm_gradient_kernel(
        as_rows(dy),
        rows,
        vectors["weight"],
        as_rows(dx),
        shares,
        eps,
        summed=tuple(summed),
        centred="bias" in vectors,
        **tiling,
        schedule=tj.Schedule(warps=_GRADIENT_WARPS),
    )
    sums = {name: summed_to(shares[i], each.shape, each.dtype) for i, (name, each) in enumerate(summed.items())}
    return {"x": dx, **sums}


@OpKernel
def _rms_norm(
    x: tj.Tensor, weight: tj.Tensor | None = None, eps: float = 1e-6, out: tj.Tensor | None = None
) -> tj.Tensor:
    return _normed(Arguments("rms_norm"), x, weight, None, eps, out, centred=False)


@_rms_norm.gradient
def _rms_norm_gradient(
    dy: tj.Tensor, y: tj.Tensor, x: tj.Tensor, weight: tj.Tensor | None, eps: tj.Scalar, *, wanted: frozenset[str]
) -> dict[str, tj.Tensor]:
    return _gradients(dy, x, {"weight": weight}, eps, wanted)


@runs(_rms_norm)
def rms_norm(
    x: ArrayT,
    weight: ArrayLike | None = None,
    eps: float = 1e-6,
    *,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis, computed in float32."""
    if type(eps) is float:
        return _rms_norm(x, weight, eps, out, schedule=schedule)
    return with_number("rms_norm", "eps", eps, lambda number: _rms_norm(x, weight, number, out, schedule=schedule))


@OpKernel
def _layer_norm(
    x: tj.Tensor,
    weight: tj.Tensor | None = None,
    bias: tj.Tensor | None = None,
    eps: float = 1e-5,
    out: tj.Tensor | None = None,
) -> tj.Tensor:
    return _normed(Arguments("layer_norm"), x, weight, bias, eps, out, centred=True)


@_layer_norm.gradient
def _layer_norm_gradient(
    dy: tj.Tensor,
    y: tj.Tensor,
    x: tj.Tensor,
    weight: tj.Tensor | None,
    bias: tj.Tensor | None,
    eps: tj.Scalar,
    *,
    wanted: frozenset[str],
) -> dict[str, tj.Tensor]:
    return _gradients(dy, x, {"weight": weight, "bias": bias}, eps, wanted)


@runs(_layer_norm)
def layer_norm(
    x: ArrayT,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last axis, computed in float32."""
    if type(eps) is float:
        return _layer_norm(x, weight, bias, eps, out, schedule=schedule)
    return with_number(
        "layer_norm", "eps", eps, lambda number: _layer_norm(x, weight, bias, number, out, schedule=schedule)
    )
