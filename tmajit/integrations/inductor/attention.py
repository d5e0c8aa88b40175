"""`scaled_dot_product_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tmajit import ops
from tmajit.integrations.inductor.masks import simplified
from tmajit.integrations.inductor.nodes import (
    are_equal,
    are_plain,
    bound,
    example,
    in_order,
    name_of,
    replace,
    sizes,
    suits_tma,
)
from tmajit.integrations.inductor.writes import Writes
from tmajit.integrations.pytorch.autocast import autocast
from tmajit.ops._attention_scores import Window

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
    window: Window,
    dtype: torch.dtype,
    order: Sequence[int],
) -> torch.Tensor:
    q, k, v, mask = q.to(dtype), k.to(dtype), v.to(dtype), autocast(mask)
    if is_causal:  # PyTorch's rule aligns top left, and ours bottom right
        surplus = k.shape[2] - q.shape[2]
        if surplus > 0:
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        elif surplus < 0:
            is_causal, window = False, (None, int(-surplus))
    factor, rate, like_q = None if scale is None else float(scale), float(dropout), order.index(2) < order.index(1)
    y = ops.attention(q, k, v, causal=is_causal, window=window, mask=mask, dropout=rate, scale=factor, like_q=like_q)
    return in_order(y, order)


def _before_repeating(heads: fx.Node, user: fx.Node, writes: Writes) -> fx.Node:
    """The heads that these repeat in groups, as models do for a mask's sake, or else these."""
    source: Any = heads
    for names in (("reshape",), ("expand",), ("getitem", "unsqueeze")):
        if name_of(source) not in names or not source.args or not writes.spare(source, source, user):
            return heads
        spread, source = source, source.args[0]
    every = slice(None)
    indices = [((every, every, None, *[every] * count),) for count in range(3)]
    has_new_axis = spread.args[1:] in (indices if name_of(spread) == "getitem" else [(2,)])
    if not (has_new_axis and are_plain(source) and example(source).ndim == 4 and suits_tma(source, [3])):
        return heads
    before, after, (batch, groups, _, *rest) = example(source), example(heads), example(heads.args[0]).shape
    keeps_other_axes = are_equal((batch, *rest), (after.shape[0], *after.shape[2:]))
    is_repeated = keeps_other_axes and are_equal(before.shape, (batch, groups, *rest))
    is_same = before.requires_grad == after.requires_grad and writes.spare(source, spread, user)
    return source if is_repeated and is_same else heads


def rewrite(node: fx.Node, writes: Writes) -> bool:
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
    shared = [_before_repeating(each, node, writes) for each in (k, v)]
    if are_equal(*(example(each).shape[:2] for each in shared)):
        k, v = shared
    if not all(example(each).ndim == 4 and sizes(each)[3] in _DIMS and suits_tma(each, [3]) for each in (q, k, v)):
        return False
    if not all(example(each).shape[3] <= _DIMS[-1] for each in (k, v)):  # for a dynamic width, this adds a guard
        return False
    if sizes(k)[:3] != sizes(v)[:3] or sizes(q)[0] != sizes(k)[0] or sizes(q)[1] % sizes(k)[1]:
        return False
    if mask is not None and (is_causal or example(mask).requires_grad):
        return False
    window: Window = None, None
    if mask is not None:
        window, mask = simplified(mask, example(q).shape[2], example(k).shape[2], node, writes)
    replace(node, attention, q, k, v, mask, dropout, scale, is_causal=is_causal, window=window)
    return True
