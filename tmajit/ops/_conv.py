"""Convolution, as a product of im2col tiles and filters."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, ArrayT, LibraryKernel, OpKernel, hashable, runs, shown
from tmajit.ops._copy import _copy
from tmajit.ops._epilogue import Activation, TileFunction, activation_named
from tmajit.ops._stem import Settings, with_rows_as_channels
from tmajit.ops._views import merged, power_of_2
from tmajit.runtime.arrays import ArrayLike

_PerAxis = tuple[int, ...]


def _at_tap(w: tj.Tensor, tap: tj.Index, window: tuple[int, ...]) -> tj.Tensor:
    """[filters, channels]. Indexing each axis of the window takes any view of `w`, as a reshape would not."""
    for axis, size in enumerate(window):
        w = w[:, tap // math.prod(window[axis + 1 :]) % size]
    return w


@LibraryKernel
def conv_kernel(
    x: tj.Tensor,
    w: tj.Tensor,
    y: tj.Tensor,
    bias: tj.Tensor | None,
    *,
    settings: tuple[_PerAxis, _PerAxis, tuple[tuple[int, int], ...], _PerAxis],
    activation: TileFunction | None,
    PIXELS: int = tj.auto,
    FILTERS: int = tj.auto,
    BK: int = tj.auto,
) -> None:
    patches = tj.im2col(x, *settings)
    for p, f in tj.tiles(y.shape, (PIXELS, FILTERS)):
        acc = tj.zeros((PIXELS, FILTERS), tj.float32)
        for c in range(0, x.shape[-1], BK):
            for tap in range(patches.shape[0]):  # innermost, since neighbouring taps read the same cache lines
                filters = tj.load(_at_tap(w, tap, settings[0]), (f, c), (FILTERS, BK))
                acc = tj.dot(tj.load(patches[tap], (p, c), (PIXELS, BK), l2_promotion=128), filters.T, acc)
        if bias is not None:
            acc = acc + tj.load(bias, f, FILTERS)
        tj.store(y, (p, f), activation(acc) if activation else acc)


def _per_axis(arguments: Arguments, name: str, setting: object, count: int, least: int) -> tuple[Any, ...]:
    def number(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
            raise arguments.refuse(f"`{name}` takes ints of at least {least}, got {setting!r}", "correct it")
        return operator.index(value)

    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    if len(values) != count:
        raise arguments.refuse(f"`{name}` is an int or one per spatial axis, got {setting!r}", f"pass {count} of them")
    if name != "padding":
        return tuple(map(number, values))
    pairs = (value if isinstance(value, tuple | list) and len(value) == 2 else (value, value) for value in values)
    return tuple((number(before), number(after)) for before, after in pairs)


@OpKernel
def _conv(
    x: tj.Tensor,
    w: tj.Tensor,
    bias: tj.Tensor | None = None,
    out: tj.Tensor | None = None,
    *,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    activation: Activation | None = None,
) -> tj.Tensor:
    arguments = Arguments("conv")
    arguments.check("x", x, range(3, 6), REAL)
    arguments.check("w", w, [x.ndim], (x.dtype,))
    (batch, *spatial, channels), filters, window = x.shape, w.shape[0], tj.static(w.shape[1:-1])
    if w.shape[-1] != channels or 0 in window:
        rule = f"`w` is {shown(w)}, but `x` is {shown(x)}"
        raise arguments.refuse(rule, f"pass `w` as [K, *window, {tj.static(channels)}]")
    strides, paddings, dilations = (
        _per_axis(arguments, name, setting, len(spatial), least)
        for name, setting, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    )
    axes = zip(spatial, window, strides, paddings, dilations, strict=True)
    sizes = [(size + sum(pads) - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pads, gap in axes]
    if any(size < 1 for size in sizes):
        raise arguments.refuse(f"the window {window} is larger than `x` {shown(x)} with its padding", "pad more")
    if bias is not None:
        arguments.shaped("bias", bias, (filters,))
    y = arguments.output(out, (batch, *sizes, filters), x.dtype)
    function, settings = (
        activation_named(arguments, activation, y.dtype),
        Settings(window, strides, paddings, dilations),
    )
    if out is None or merged([out], keep=1)[0].ndim == 2:
        _into_evenly_spaced(x, w, bias, y, settings, function)
    else:
        dense = tj.allocate(y.shape, y.dtype)
        _into_evenly_spaced(x, w, bias, dense, settings, function)
        _copy(dense, y)
    return y


def _into_evenly_spaced(
    x: tj.Tensor, w: tj.Tensor, bias: tj.Tensor | None, y: tj.Tensor, settings: Settings, function: TileFunction | None
) -> None:
    (rows,) = merged([y], keep=1)
    x, w, settings = with_rows_as_channels(x, w, settings, y)
    depth = power_of_2(x.shape[-1], 16, 32) if x.shape[-1] <= 32 else tj.auto
    conv_kernel(x, w, rows, bias, settings=tuple(settings), activation=function, BK=depth)


@runs(_conv)
def conv(
    x: ArrayT,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    activation: Activation | None = None,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """Cross-correlates `x` [N, *spatial, C] with `w` [K, *window, C], in 1 to 3 dimensions, giving [N, *output, K].

    Each setting is an int or one per spatial axis; an axis's padding may be `(before, after)`.
    """
    return _conv(
        x,
        w,
        bias,
        out,
        stride=hashable(stride),
        padding=hashable(padding),
        dilation=hashable(dilation),
        activation=activation,
        schedule=schedule,
    )
