"""Convolutions of channels-last tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tmajit import ops
from tmajit.integrations.inductor.epilogues import Epilogue, activation_from
from tmajit.integrations.inductor.nodes import are_plain, bound, example, in_order, name_of, replace, sizes, suits_tma

_LEAST_CHANNELS = 32
_LEAST_REUSE = 8  # results for each weight, from which scaling the weights is cheaper than scaling the results


def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Sequence[Any] | None,
    *,
    settings: Sequence[Any],
    activation: object,
    dtype: torch.dtype,
    order: Sequence[int],
) -> torch.Tensor:
    """`norm` is a batch norm in evaluation, which is folded into the weights and the bias."""
    if norm:
        mean, variance, scale, shift, eps = norm
        factor = torch.rsqrt(variance.float() + eps) * (1 if scale is None else scale)
        bias = ((0 if bias is None else bias) - mean.float()) * factor + (0 if shift is None else shift)
        weight = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    stride, padding, dilation = settings
    image, filters = x.to(dtype).movedim(1, -1), weight.to(dtype).movedim(1, -1).contiguous()
    function = activation_from(activation)
    y = ops.conv(image, filters, bias=bias, stride=stride, padding=padding, dilation=dilation, activation=function)
    return in_order(y.movedim(-1, 1), order)


def _per_axis(setting: object, count: int) -> tuple[int, ...] | None:
    listed = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    return listed * (count // len(listed)) if all(type(each) is int for each in listed) else None


def _take_norm(epilogue: Epilogue, node: fx.Node, weight: fx.Node) -> tuple[object, ...] | None:
    """Only before an activation that ends the work on the result. Else Inductor has a pass over it to make anyway."""
    norm, batch_norm = epilogue.next(), torch.nn.functional.batch_norm
    given = bound(norm, batch_norm) if norm and norm.target is batch_norm else None
    if norm is None or given is None or given["training"] is not False or given["input"] is not node:
        return None
    tensors = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    is_known = all(each is None or each < node for each in tensors) and type(given["eps"]) is float
    is_worthwhile = math.prod(sizes(node)) >= _LEAST_REUSE * math.prod(sizes(weight))
    is_activated = all(name_of(each) in ("relu", "relu_", "silu", "gelu") for each in norm.users)
    if example(norm).requires_grad or not (is_known and is_worthwhile and is_activated and are_plain(*tensors)):
        return None
    epilogue.take(norm)
    return *tensors, given["eps"]


def rewrite(node: fx.Node) -> bool:
    if name_of(node) not in ("conv1d", "conv2d", "conv3d"):
        return False
    given = bound(node, lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: None)
    if given is None or given["groups"] != 1 or not are_plain(given["input"], given["weight"], given["bias"]):
        return False
    x, weight = given["input"], given["weight"]
    settings = tuple(_per_axis(given[name], example(weight).ndim - 2) for name in ("stride", "padding", "dilation"))
    if None in settings or example(x).ndim != example(weight).ndim or min(sizes(weight)[:2]) < _LEAST_CHANNELS:
        return False
    if not (suits_tma(x, [1]) and suits_tma(node, [1])):
        return False
    epilogue = Epilogue(node)
    norm = _take_norm(epilogue, node, weight)
    replace(node, convolution, x, weight, given["bias"], norm, settings=settings, activation=epilogue.take_activation())
    epilogue.remove()
    return True
