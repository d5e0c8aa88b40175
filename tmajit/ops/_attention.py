"""Attention, forward, without a score matrix: a running softmax over tiles of keys."""

import math

import tmajit as tj
from tmajit.ir.hardware.targets import Target
from tmajit.ops._arguments import REAL, Arguments, ArrayT, public_op
from tmajit.runtime.arrays import Array, ArrayLike

_MOST_DIM = 256
_THIRD_WARPGROUP_COST = 1.35  # in time per tile; with narrow heads, two leave the tensor cores waiting for the softmax


@tj.kernel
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


def _tile(queries: Array, values: Array, sms: int, target: Target) -> tuple[int, int, int, int]:
    """Scores, their 16-bit copy and the output must all fit the registers, and two stages of K and V the SM."""
    (batch, heads, length, dim), (_, _, keys, value_dim) = queries.shape, values.shape
    dim, value_dim = (max(16, -(-size // 16) * 16) for size in (dim, value_dim))
    widest = max(dim, value_dim)
    if queries.dtype.bits > 16:
        return 32, 32, dim, value_dim

    def waves(rows: int) -> int:
        return math.ceil(batch * heads * math.ceil(length / rows) / sms)

    rows = 64 if length <= 64 else 128
    if target.accumulates_in_registers and widest <= 64 and waves(192) * _THIRD_WARPGROUP_COST < waves(128):
        rows = 192
    columns = 64 if widest > 128 or keys <= 64 else 128
    while 2 * (rows * dim + columns * (dim + value_dim + rows)) > target.shared_bytes:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return rows, columns, dim, value_dim


@public_op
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
    arguments = Arguments("attention")
    queries = arguments.array("q", q, [4], REAL)
    keys, values = (arguments.array(name, value, [4], (queries.dtype,)) for name, value in (("k", k), ("v", v)))
    batch, heads, length, dim = queries.shape
    if (keys.shape[0], keys.shape[3]) != (batch, dim) or values.shape[:3] != keys.shape[:3]:
        raise arguments.refuse(
            f"`q` {queries}, `k` {keys} and `v` {values} do not agree", "pass each as [batch, heads, length, dim]"
        )
    if heads and (not keys.shape[1] or heads % keys.shape[1]):
        raise arguments.refuse(
            f"`q` has {heads} heads, which is no multiple of the {keys.shape[1]} of `k`", "repeat the key heads"
        )
    if max(dim, values.shape[3]) > _MOST_DIM:
        raise arguments.refuse(f"a head has at most {_MOST_DIM} elements, got {queries} and {values}", "split it")
    if scale is not None and (not hasattr(scale, "__float__") or not math.isfinite(scale)):
        raise arguments.refuse(f"`scale` must be a finite number, got {scale!r}", "pass one, or leave it out")
    scale = 1 / math.sqrt(max(dim, 1)) if scale is None else arguments.number("scale", scale)
    written, result = arguments.output(out, (batch, heads, length, values.shape[3]), queries.dtype)
    tile = _tile(queries, values, *arguments.machine)
    attention_kernel(queries, keys, values, result, scale, causal=bool(causal), tile=tile)
    return arguments.result(written, out)
