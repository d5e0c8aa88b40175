"""Attention, forward, without a score matrix: a running softmax over tiles of keys."""

import math

import tmajit as tj
from tmajit.language.launch_values import traced_target
from tmajit.ops._arguments import REAL, Arguments, ArrayT, LibraryKernel, OpKernel, are_equal, runs, shown, with_number
from tmajit.ops._views import real
from tmajit.runtime.arrays import ArrayLike

_MOST_DIM = 256
_THIRD_WARPGROUP_COST = 1.35  # in time per tile; with narrow heads, two leave the tensor cores waiting for the softmax


@LibraryKernel
def attention_kernel(
    q: tj.Tensor, k: tj.Tensor, v: tj.Tensor, o: tj.Tensor, scale: tj.Scalar, *, causal: bool, tile: tuple[int, ...]
) -> None:
    BM, BN, D, DV = tile
    keys, heads_per_key = k.shape[2], q.shape[1] // k.shape[1]
    for b, h, m in tj.tiles(o.shape[:3], (1, 1, BM)):
        queries, shared = tj.load(q[b, h], (m, 0), (BM, D)), h // heads_per_key
        first = m + keys - q.shape[2]  # the position of these queries among the keys
        top, total, acc = tj.full((BM, 1), -math.inf), tj.zeros((BM, 1)), tj.zeros((BM, DV))
        for n in range(0, tj.minimum(keys, first + BM) if causal else keys, BN):
            scores = tj.dot(queries, tj.load(k[b, shared], (n, 0), (BN, D)).T) * scale
            visible = tj.minimum(keys, first + 1 + tj.arange(BM)[:, None]) if causal else keys
            scores = tj.where(n + tj.arange(BN) < visible, scores, -math.inf)
            new_top = tj.maximum(top, scores.max(1, keepdims=True))
            shift = tj.where(new_top == -math.inf, 0, new_top)  # a row may have seen no key yet
            weights, decay = tj.exp(scores - shift), tj.exp(top - shift)
            top, total = new_top, total * decay + weights.sum(1, keepdims=True)
            acc = acc * decay + weights.astype(v.dtype) @ tj.load(v[b, shared], (n, 0), (BN, DV))
        tj.store(o[b, h], (m, 0), acc * tj.where(total == 0, 0, 1 / total))


def _tile(queries: tj.Tensor, values: tj.Tensor) -> tuple[int, int, int, int]:
    """Scores, their 16-bit copy and the output must all fit the registers, and two stages of K and V the SM."""
    (batch, heads, length, _), keys, target = queries.shape, values.shape[2], traced_target()
    dim, value_dim = (tj.static(tj.maximum(16, tj.cdiv(each.shape[3], 16) * 16)) for each in (queries, values))
    widest = max(dim, value_dim)
    if queries.dtype.bits > 16:
        return 32, 32, dim, value_dim

    def waves(rows: int) -> tj.Scalar:
        return real(tj.cdiv(batch * heads * tj.cdiv(length, rows), tj.num_sms()))

    rows = 64 if length <= 64 else 128
    if target.accumulates_in_registers and widest <= 64:
        rows = (rows, 192)[tj.cheapest([waves(128), waves(192) * _THIRD_WARPGROUP_COST])]
    columns = 64 if widest > 128 or keys <= 64 else 128
    while 2 * (rows * dim + columns * (dim + value_dim + rows)) > target.shared_bytes:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns, dim, value_dim


@OpKernel
def _attention(
    q: tj.Tensor, k: tj.Tensor, v: tj.Tensor, scale: float | None = None, out: tj.Tensor | None = None, *, causal: bool = False
) -> tj.Tensor:
    arguments = Arguments("attention")
    arguments.check("q", q, [4], REAL)
    arguments.check("k", k, [4], (q.dtype,))
    arguments.check("v", v, [4], (q.dtype,))
    batch, heads, length, dim = q.shape
    if not are_equal((k.shape[0], k.shape[3], *v.shape[:3]), (batch, dim, *k.shape[:3])):
        raise arguments.refuse(
            f"`q` {shown(q)}, `k` {shown(k)} and `v` {shown(v)} do not agree", "pass each as [batch, heads, length, dim]"
        )
    if (heads > 0) & ((k.shape[1] == 0) | (heads % k.shape[1] != 0)):
        rule = f"`q` has {tj.static(heads)} heads, which is no multiple of the {tj.static(k.shape[1])} of `k`"
        raise arguments.refuse(rule, "repeat the key heads")
    if tj.maximum(dim, v.shape[3]) > _MOST_DIM:
        raise arguments.refuse(f"a head has at most {_MOST_DIM} elements, got {shown(q)} and {shown(v)}", "split it")
    factor = 1 / tj.sqrt(real(tj.maximum(dim, 1))) if scale is None else arguments.number("scale", scale)
    if factor - factor != 0:
        raise arguments.refuse("`scale` must be a finite number", "pass one, or leave it out")
    o = arguments.output(out, (batch, heads, length, v.shape[3]), q.dtype)
    attention_kernel(q, k, v, o, factor, causal=causal, tile=_tile(q, v))
    return o


@runs(_attention)
def attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """`softmax(q @ k.T * scale) @ v` on [batch, heads, length, dim]; `scale` is 1 / sqrt(dim) by default.

    `k` and `v` may have fewer heads than `q`. The causal mask aligns bottom right, and a row with no keys gives 0.
    """
    if scale is None or type(scale) is float:
        return _attention(q, k, v, scale, out, causal=bool(causal))
    return with_number("attention", "scale", scale, lambda number: _attention(q, k, v, number, out, causal=bool(causal)))
