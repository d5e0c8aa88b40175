"""The kernel behind conv and conv_transpose: a product of im2col tiles and filters."""

import math
from typing import TypedDict

import tmajit as tj
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._channels import Groups, NarrowGroups, Ungrouped, WideGroups
from tmajit.ops._copy import _copy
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


def _with_outputs_contiguous(w: tj.Tensor, count: int, transposed: bool) -> tj.Tensor:
    """A copy as [outputs, *window, inputs of a group], in which a thread loads its outputs' weights at once."""
    (rows, *window, columns), axes = w.shape, range(2, w.ndim)
    by_group = w.reshape(count, rows // count, *window, columns)
    source = by_group.transpose(*axes, *((1, 0, w.ndim) if transposed else (w.ndim, 0, 1)))
    copy = _copy(source, tj.allocate(source.shape, w.dtype), schedule=UNSCHEDULED)
    return copy.reshape(*copy.shape[:-2], -1).transpose(w.ndim - 1, *range(w.ndim - 1))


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
    if transposed and y.size == 0:
        return y
    groups, spare, target = Groups.of(x.shape[-1], y.shape[-1], group_count), None, y
    if groups and groups.are_narrow:
        w = _with_outputs_contiguous(w, group_count, transposed)
    elif transposed:
        w = _with_aligned_channels(w)
    if transposed:
        axes = zip(y.shape[1:-1], settings.strides, x.shape[1:-1], strict=True)
        spare = tuple(tj.static(tj.cdiv(size, stride) - given) for size, stride, given in axes)
    else:
        (target,) = merged([y], keep=1)
        if groups is None and (stem := Stem.of(x, settings, y)):
            x, w, settings = stem.image(x), stem.filters(w), stem.settings
    sizes, tiles = groups and tuple(groups), _tiles(x, groups)
    if groups is None and not transposed and math.prod(settings.strides) > 1:
        tiles["PIXELS"] = tj.auto(128, 64, 32)  # the pixels that more would skip over crowd the rest out of the L2
    conv_kernel(x, w, target, bias, settings=tuple(settings), activation=activation, spare=spare, groups=sizes, **tiles)
    return y
