"""Attention, forward, without a score matrix: a running softmax over tiles of keys."""

import math
from typing import Any

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, ArrayT, LibraryKernel, OpKernel, are_equal, runs, shown, with_number
from tmajit.ops._running_softmax import MOST_PACKED_QUERIES, Rows, attend, packed, padded_width
from tmajit.ops._views import real
from tmajit.runtime.arrays import ArrayLike

_MOST_DIM = 256
_FEW_KEYS = 256  # with no more than these, it matters how full the last tile is


@LibraryKernel
def attention_kernel(
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    o: tj.Tensor,
    scale: tj.Scalar,
    *,
    causal: bool,
    widths: tuple[int, int],
    BH: int = 1,
    BM: int,
    BN: int,
) -> None:
    (D, DV), keys, heads_per_key = widths, k.shape[2], q.shape[1] // k.shape[1]
    for b, h, m in tj.tiles(o.shape[:3], (1, BH, BM)):
        rows, shared = Rows(h, m, BH, BM), h // heads_per_key
        queries, earlier = rows.load(q[b], 0, D), keys - q.shape[2]  # keys before the first query

        def block(n: tj.Scalar) -> tuple[tj.Tile, tj.Tile]:
            scores = tj.dot(queries, tj.load(k[b, shared], (n, 0), (BN, D)).T) * scale
            visible = tj.minimum(keys, earlier + 1 + rows.indices()[1]) if causal else keys
            return tj.where(n + tj.arange(BN) < visible, scores, -math.inf), tj.load(v[b, shared], (n, 0), (BN, DV))

        rows.store(o[b], attend(block, (rows.count, DV), 0, tj.minimum(keys, earlier + m + BM) if causal else keys, BN))


def _tiling(q: tj.Tensor, k: tj.Tensor, widest: int) -> dict[str, Any]:
    """The tiles to choose among."""
    if q.dtype.bits > 16:
        return {"BM": 32, "BN": 32}
    columns = tj.auto(128, 112, 80, 64, 32) if k.shape[2] <= _FEW_KEYS else tj.auto(128, 64, 32)
    if q.shape[2] > MOST_PACKED_QUERIES:  # with narrow heads, two warpgroups leave the tensor cores waiting
        return {"BM": tj.auto(128, 64, 192) if widest <= 64 else tj.auto(128, 64), "BN": columns}
    heads, queries = packed(q.shape[1] // tj.maximum(k.shape[1], 1), q.shape[2])
    return {"BH": heads, "BM": queries, "BN": tj.auto(128, 64, 32)}


def scale_for(arguments: Arguments, scale: object, dim: tj.Index) -> tj.Scalar:
    factor = 1 / tj.sqrt(real(tj.maximum(dim, 1))) if scale is None else arguments.number("scale", scale)
    if factor - factor != 0:
        raise arguments.refuse("`scale` must be a finite number", "pass one, or leave it out")
    return factor


def check_heads(arguments: Arguments, heads: tj.Index, key_heads: tj.Index, name: str) -> None:
    if (heads > 0) & ((key_heads == 0) | (heads % key_heads != 0)):
        rule = f"`q` has {tj.static(heads)} heads, which is no multiple of the {tj.static(key_heads)} of `{name}`"
        raise arguments.refuse(rule, "repeat the key heads")


@OpKernel
def _attention(
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    scale: float | None = None,
    out: tj.Tensor | None = None,
    *,
    causal: bool = False,
) -> tj.Tensor:
    arguments = Arguments("attention")
    arguments.check("q", q, [4], REAL)
    arguments.check("k", k, [4], (q.dtype,))
    arguments.check("v", v, [4], (q.dtype,))
    batch, heads, length, dim = q.shape
    if not are_equal((k.shape[0], k.shape[3], *v.shape[:3]), (batch, dim, *k.shape[:3])):
        raise arguments.refuse(
            f"`q` {shown(q)}, `k` {shown(k)} and `v` {shown(v)} do not agree",
            "pass each as [batch, heads, length, dim]",
        )
    check_heads(arguments, heads, k.shape[1], "k")
    if tj.maximum(dim, v.shape[3]) > _MOST_DIM:
        raise arguments.refuse(f"a head has at most {_MOST_DIM} elements, got {shown(q)} and {shown(v)}", "split it")
    factor, widths = scale_for(arguments, scale, dim), (padded_width(dim), padded_width(v.shape[3]))
    o = arguments.output(out, (batch, heads, length, v.shape[3]), q.dtype)
    attention_kernel(
        q, k, v, o, factor, causal=causal and bool(length > 1), widths=widths, **_tiling(q, k, max(widths))
    )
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
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """`softmax(q @ k.T * scale) @ v` on [batch, heads, length, dim]; `scale` is 1 / sqrt(dim) by default.

    `k` and `v` may have fewer heads than `q`. The causal mask aligns bottom right, and a row with no keys gives 0.
    """
    if scale is None or type(scale) is float:
        return _attention(q, k, v, scale, out, causal=bool(causal), schedule=schedule)
    return with_number(
        "attention",
        "scale",
        scale,
        lambda number: _attention(q, k, v, number, out, causal=bool(causal), schedule=schedule),
    )
