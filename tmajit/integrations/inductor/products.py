"""Linear layers and matrix products."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from tmajit import ops
from tmajit.integrations.inductor.epilogues import Epilogue, activation_from
from tmajit.integrations.inductor.nodes import are_plain, bound, example, in_order, name_of, replace, sizes, suits_tma

_LEAST_SIZE = 64  # of the sum, and of a row of the result: below it a tile is mostly padding
_MOST_AXES = 5


def product(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    *,
    is_transposed: bool,
    activation: object,
    dtype: torch.dtype,
    order: Sequence[int],
) -> torch.Tensor:
    left, right = a.to(dtype), (b.t() if is_transposed else b).to(dtype)
    if right.ndim == 2:  # as one tall product, its tiles are full
        left = left.reshape(-1, left.shape[-1])
    if residual is not None:
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        residual = residual.reshape(*batch, left.shape[-2], right.shape[-1])
    y = ops.matmul(left, right, bias=bias, activation=activation_from(activation), residual=residual)
    return in_order(y.reshape(*a.shape[:-1], y.shape[-1]) if right.ndim == 2 else y, order)


def _operands(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    name = name_of(node)
    if name == "linear" and (given := bound(node, lambda input, weight, bias=None: None)):
        return given["input"], given["weight"], given["bias"]
    if name == "addmm" and (given := bound(node, lambda input, mat1, mat2: None)):
        return given["mat1"], given["mat2"], given["input"]
    if name in ("matmul", "mm", "bmm") and (given := bound(node, lambda first, second, /: None)):
        return given["first"], given["second"], None
    return None


def _suits(node: fx.Node, a: fx.Node, b: fx.Node, bias: fx.Node | None) -> bool:
    if not are_plain(a, b, bias) or not all(2 <= example(each).ndim <= _MOST_AXES for each in (a, b)):
        return False
    *_, rows, width = sizes(node)
    if example(b).ndim == 2:
        rows = math.prod(sizes(node)[:-1])
    elif rows < _LEAST_SIZE:
        return False
    is_large = rows > 1 and min(sizes(a)[-1], width) >= _LEAST_SIZE
    has_row_of_biases = bias is None or sizes(bias) == [width]
    return is_large and has_row_of_biases and all(suits_tma(each, (-1, -2)) for each in (a, b, node))


def rewrite(node: fx.Node) -> bool:
    operands = _operands(node)
    if operands is None or not _suits(node, *operands):
        return False
    (a, b, bias), epilogue = operands, Epilogue(node)
    epilogue.skip_views()
    bias = bias or epilogue.take_bias()
    activation = epilogue.take_activation()
    # With both, the result would no longer show the ReLU's gradient.
    residual = None if activation and example(node).requires_grad else epilogue.take_residual()
    replace(node, product, a, b, bias, residual, is_transposed=name_of(node) == "linear", activation=activation)
    epilogue.remove()
    return True
