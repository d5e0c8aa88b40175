"""`scaled_dot_product_attention`."""

from collections.abc import Sequence

import torch
from torch import fx

from tmajit import ops
from tmajit.integrations.inductor.nodes import are_plain, bound, example, in_order, name_of, replace, sizes, suits_tma

_DIMS = range(32, 257, 8)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scale: float | None,
    *,
    is_causal: bool,
    dtype: torch.dtype,
    order: Sequence[int],
) -> torch.Tensor:
    q, k, v, window = q.to(dtype), k.to(dtype), v.to(dtype), None
    if is_causal:  # PyTorch's rule aligns top left, and ours bottom right
        surplus = k.shape[2] - q.shape[2]
        if surplus > 0:
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        elif surplus < 0:
            is_causal, window = False, (None, int(-surplus))
    factor, rate, like_q = None if scale is None else float(scale), float(dropout), order.index(2) < order.index(1)
    y = ops.attention(q, k, v, causal=is_causal, window=window, mask=mask, dropout=rate, scale=factor, like_q=like_q)
    return in_order(y, order)


def rewrite(node: fx.Node) -> bool:
    if name_of(node) != "scaled_dot_product_attention":
        return False
    given = bound(
        node,
        lambda query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False: None,
    )
    if given is None:
        return False
    q, k, v, mask, dropout, is_causal, scale, _ = given.values()
    if not are_plain(q, k, v, mask) or type(is_causal) is not bool or dropout == 1:
        return False
    if not all(example(each).ndim == 4 and sizes(each)[3] in _DIMS and suits_tma(each, [3]) for each in (q, k, v)):
        return False
    if sizes(k)[:3] != sizes(v)[:3] or sizes(q)[0] != sizes(k)[0] or sizes(q)[1] % sizes(k)[1]:
        return False
    if mask is not None and (is_causal or example(mask).requires_grad):
        return False
    replace(node, attention, q, k, v, mask, dropout, scale, is_causal=is_causal)
    return True
