"""What matmul and conv do to a finished tile."""

import math
from collections.abc import Callable
from typing import Any

import tmajit as tj
from tmajit.ops._arguments import Arguments

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _relu(x: Any) -> Any:
    return tj.maximum(x, 0)


def _gelu(x: Any) -> Any:
    half = 0.5 * x
    return half + half * tj.erf(x * math.sqrt(0.5))


def _gelu_tanh(x: Any) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which takes fewer instructions."""
    return x * tj.sigmoid(x * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * (x * x)))


def _silu(x: Any) -> Any:
    return x * tj.sigmoid(x)


_ACTIVATIONS = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}


def activation_named(arguments: Arguments, activation: Any) -> Callable[[Any], Any] | None:
    if activation is None or callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise arguments.refuse(
            f"there is no activation {activation!r}", f"use one of {', '.join(_ACTIVATIONS)}, or a function of a tile"
        )
    return _ACTIVATIONS[activation]
