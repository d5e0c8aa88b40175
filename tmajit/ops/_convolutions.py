"""The kernels behind conv, conv_transpose and their gradients: products of im2col tiles."""

import math
from typing import TypedDict

import tmajit as tj
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._channels import Groups, NarrowGroups, Ungrouped, WideGroups
from tmajit.ops._copy import _copy, as_rows
from tmajit.ops._epilogue import TileFunction
from tmajit.ops._schedules import UNSCHEDULED
from tmajit.ops._stem import Stem
from tmajit.ops._views import allocate_aligned, merged, power_of_2
from tmajit.ops._windows import PerAxis, PlainSettings, Settings, TransposedWindows, Windows

_VECTOR = 8  # 16-bit elements
_PANEL = 64  # the channels in a row of shared memory
_NARROW_TILE = 4096


class _Tiles(TypedDict, total=False):
    PIXELS: int
    FILTERS: int
    BK: int


class _FilterTiles(TypedDict):
    together: int
    WIDTH: int
    PANELS: int
    FILTERS: int


def _at_tap(w: tj.Tensor, place: list[tj.Index]) -> tj.Tensor:
    """Indexing each axis of the window takes any view of `w`, as a reshape would not."""
    return w[:, *place]


@LibraryKernel
def conv_kernel(
    x: tj.Tensor,
    w: tj.Tensor,
    y: tj.Tensor,
    bias: tj.Tensor | None,
    *,
    settings: PlainSettings,
    activation: TileFunction | None,
    spare: PerAxis | None,
    groups: tuple[int, int] | None,
    PIXELS: int = tj.auto,
    FILTERS: int = tj.auto,
    BK: int = tj.auto,
) -> None:
    """With `spare` it is transposed: each phase of `y` has that many more pixels than `x` along each axis."""
    plain, tile = Settings(*settings), (FILTERS, BK, spare is not None)
    windows = Windows(x, y, plain) if spare is None else TransposedWindows(x, y, plain, spare)
    if groups is None:
        channels = Ungrouped(x.shape[-1], y.shape[-1], *tile)
    else:
        kind = NarrowGroups if Groups(*groups).are_narrow else WideGroups
        channels = kind(x.shape[-1] // groups[0], Groups(*groups), *tile)
    extents = (*windows.phases, windows.pixels, channels.columns)
    for *phase, p, column in tj.tiles(extents, (1, PIXELS, FILTERS)[-len(extents) :]):
        acc = tj.zeros((PIXELS, FILTERS), tj.float32)
        for c in range(0, channels.inputs, BK):
            for number in range(windows.count(phase)):  # innermost, since neighbouring taps read the same cache lines
                place, tap = windows.tap(phase, number)
                acc = channels.added(acc, windows.patches[tap], _at_tap(w, place), p, column, c)
        rows, first = channels.outputs(windows.rows, column)
        if bias is not None:
            acc = acc + tj.load(bias, first, FILTERS)
        windows.store(rows, phase, (p, first), activation(acc) if activation else acc)


def _groups(inputs: tj.Index, outputs: tj.Index, count: int) -> Groups | None:
    return None if count == 1 or inputs == 0 else Groups(tj.static(inputs // count), tj.static(outputs // count))


def _tiles(x: tj.Tensor, groups: Groups | None) -> _Tiles:
    if groups is None:
        return {"BK": power_of_2(x.shape[-1], 16, 32) if x.shape[-1] <= 32 else tj.auto}
    if groups.are_narrow:
        count = max(_PANEL // tj.next_power_of_2(max(groups)), _VECTOR // math.gcd(_VECTOR, *groups))
        return {
            "PIXELS": max(_NARROW_TILE // tj.next_power_of_2(count * max(groups)), 8),
            "FILTERS": count * groups.outputs,
            "BK": 1,
        }
    most_depth, most_width = (32, 64) if x.dtype == tj.float32 else (64, 128)
    # A tile that ends with its group goes by TMA.
    depth = max(math.gcd(groups.inputs, most_depth), 16)
    width = math.gcd(groups.outputs, most_width)
    return {"FILTERS": width if width >= 16 else power_of_2(groups.outputs, 16, most_width), "BK": depth}


def _with_aligned_channels(w: tj.Tensor) -> tj.Tensor:
    """Filters are small beside their images, so a copy that TMA can read pays."""
    if w.strides[-1] == 1 and all(stride * w.dtype.itemsize % 16 == 0 for stride in w.strides[:-1]):
        return w
    return _copy(w, allocate_aligned(w.shape, w.dtype), schedule=UNSCHEDULED)


def convolve(
    x: tj.Tensor,
    w: tj.Tensor,
    y: tj.Tensor,
    settings: Settings,
    group_count: int,
    bias: tj.Tensor | None = None,
    activation: TileFunction | None = None,
    *,
    transposed: bool,
) -> tj.Tensor:
    """The pixels of `y` are evenly spaced."""
    if y.size == 0:
        return y
    groups, spare, target = _groups(x.shape[-1], y.shape[-1], group_count), None, y
    if transposed:
        axes = zip(y.shape[1:-1], settings.strides, x.shape[1:-1], strict=True)
        spare = tuple(tj.static(tj.cdiv(size, stride) - given) for size, stride, given in axes)
        w = w if groups and groups.are_narrow else _with_aligned_channels(w)
    else:
        (target,) = merged([y], keep=1)
        if groups is None and (stem := Stem.of(x, settings, y)):
            x, w, settings = stem.image(x), stem.filters(w), stem.settings
    sizes, tiles = groups and tuple(groups), _tiles(x, groups)
    conv_kernel(x, w, target, bias, settings=tuple(settings), activation=activation, spare=spare, groups=sizes, **tiles)
    return y


@LibraryKernel
def filter_gradient_kernel(
    x: tj.Tensor,
    dy: tj.Tensor,
    dw: tj.Tensor,
    *,
    settings: PlainSettings,
    groups: tuple[int, int] | None,
    together: int,
    WIDTH: int,
    PANELS: int,
    FILTERS: int,
    PIXELS: int = tj.auto,
) -> None:
    """`dy.T @ patches` for each tap. A tile has several panels of channels, of any taps, which share its `dy`.

    With groups, it takes so many `together`. What it sums across them is dropped.
    """
    patches = tj.im2col(x, *settings)
    taps, (inputs, outputs) = patches.shape[0], groups or (x.shape[-1], dy.shape[1])
    per_tap = tj.cdiv(together * inputs, WIDTH)
    extents = (*([tj.cdiv(dy.shape[1], together * outputs)] if groups else []), together * outputs, taps * per_tap)
    for *block, f, first in tj.tiles(extents, (1, FILTERS, PANELS)[-len(extents) :]):
        group = block[0] * together if block else 0
        row = group * outputs + f
        panels = [((first + i) // per_tap, group * inputs + (first + i) % per_tap * WIDTH) for i in range(PANELS)]
        acc = tj.zeros((FILTERS, PANELS * WIDTH))
        for p in range(0, dy.shape[0], PIXELS):
            seen = [
                tj.load(patches[tj.minimum(tap, taps - 1)], (p, c), (PIXELS, WIDTH), l2_promotion=128)
                for tap, c in panels
            ]
            acc += tj.load(dy, (p, row), (PIXELS, FILTERS)).T @ tj.concatenate(seen, 1)
        for i, (tap, c) in enumerate(panels):
            sums = acc[:, i * WIDTH : (i + 1) * WIDTH]
            if groups:
                rows = row + tj.arange(FILTERS)[:, None]
                own = dw[: (group + together) * outputs, tap]
                tj.put(own, (rows, c + tj.arange(WIDTH) - rows // outputs * inputs), sums)
            else:
                tj.store(dw[:, tap], (row, c), sums)


def _filter_tiles(x: tj.Tensor, groups: Groups | None) -> _FilterTiles:
    has_tensor_cores = x.dtype.bits == 16
    panels = tj.auto(1, 2, 3, 4) if has_tensor_cores else 1
    if groups is None:
        return {"together": 1, "WIDTH": power_of_2(x.shape[-1], 16, _PANEL), "PANELS": panels, "FILTERS": tj.auto}
    together = max((_PANEL if has_tensor_cores else 16) // tj.next_power_of_2(max(groups)), 1)
    width, filters = (power_of_2(together * each, 16, _PANEL) for each in groups)
    return {"together": together, "WIDTH": width, "PANELS": panels, "FILTERS": _PANEL if has_tensor_cores else filters}


def filter_gradient(x: tj.Tensor, dy: tj.Tensor, w: tj.Tensor, settings: Settings, group_count: int) -> tj.Tensor:
    """Of the convolution of `x` with `w` whose result has the gradient `dy`."""
    if w.size == 0 or dy.size == 0:
        return tj.allocate(w.shape, w.dtype, fill=0)
    groups, dw = _groups(x.shape[-1], dy.shape[-1], group_count), tj.allocate(w.shape, w.dtype)
    if groups is None and (stem := Stem.of(x, settings, dy)):
        padded = tj.allocate((*w.shape[:-1], stem.channels), w.dtype)
        _sum_filters(stem.image(x), dy, padded, stem.settings, groups)
        return _copy(padded[..., : w.shape[-1]], dw)
    _sum_filters(x, dy, dw, settings, groups)
    return dw


def _sum_filters(x: tj.Tensor, dy: tj.Tensor, dw: tj.Tensor, settings: Settings, groups: Groups | None) -> None:
    by_tap = dw.reshape(dw.shape[0], math.prod(settings.window), -1)
    sizes, tiles = groups and tuple(groups), _filter_tiles(x, groups)
    filter_gradient_kernel(x, as_rows(dy), by_tap, settings=tuple(settings), groups=sizes, **tiles)
