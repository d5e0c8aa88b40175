"""The gradient of a convolution's filters: for each tap, a product that sums over all the pixels."""

import math

import tmajit as tj
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._channels import Groups
from tmajit.ops._copy import _copy, as_rows, dense
from tmajit.ops._stem import Stem
from tmajit.ops._views import power_of_2, strided
from tmajit.ops._windows import PlainSettings, Settings

_PANEL = 64  # 16-bit channels in a row of shared memory
_LEAST_PANEL = 16
_ROWS, _COLUMNS = (64, 128, 256), (128, 192, 256)


@LibraryKernel
def filter_gradient_kernel(
    x: tj.Tensor,
    dy: tj.Tensor,
    *,
    settings: PlainSettings,
    blocks: int,
    inputs: int,
    outputs: int,
    WIDTH: int,
    PANELS: int,
    FILTERS: int,
    PIXELS: int = tj.auto,
) -> tj.Tensor:
    """[blocks, outputs, taps, inputs and some padding]. Each block takes the next channels of `dy` and of `x`.

    A tile has several panels of channels, of any taps, so that few channels still make a wide product.
    """
    patches, per_tap = tj.im2col(x, *settings), tj.cdiv(inputs, WIDTH)
    taps = patches.shape[0]
    sums = tj.allocate((blocks, outputs, taps * per_tap * WIDTH), x.dtype)
    for block, f, column in tj.tiles(sums.shape, (1, FILTERS, PANELS * WIDTH)):
        places = [divmod(column // WIDTH + i, per_tap) for i in range(PANELS)]
        panels = [(patches[tj.minimum(tap, taps - 1)], block * inputs + panel * WIDTH) for tap, panel in places]
        acc = tj.zeros((FILTERS, PANELS * WIDTH))
        for p in range(0, dy.shape[0], PIXELS):
            seen = [tj.load(patch, (p, c), (PIXELS, WIDTH), l2_promotion=128) for patch, c in panels]
            acc += tj.load(dy, (p, block * outputs + f), (PIXELS, FILTERS)).T @ tj.concatenate(seen, 1)
        tj.store(sums[block], (f, column), acc)
    return sums.reshape(blocks, outputs, taps, -1)


def _choices(panels: int, width: int, outputs: int) -> tuple[int, int]:
    """Of a tile's panels and filters. Every tap reads `x` again, so the L2 is the bound, and tiles must be large."""
    counts = {min(columns // width, panels) for columns in _COLUMNS}
    most_idle = min(-panels % count for count in counts) + panels // 10
    heights = {min(rows, power_of_2(outputs, 8, _ROWS[-1])) for rows in _ROWS}
    return tj.auto(*sorted(count for count in counts if -panels % count <= most_idle)), tj.auto(*sorted(heights))


def _sums(x: tj.Tensor, dy: tj.Tensor, settings: Settings, blocks: int, inputs: int, outputs: int) -> tj.Tensor:
    width = power_of_2(inputs, _LEAST_PANEL, _PANEL)
    total = math.prod(settings.window) * tj.cdiv(inputs, width)
    panels, filters = (1, tj.auto) if x.dtype == tj.float32 else _choices(total, width, outputs)
    return filter_gradient_kernel(
        x,
        as_rows(dy),
        settings=tuple(settings),
        blocks=blocks,
        inputs=inputs,
        outputs=outputs,
        WIDTH=width,
        PANELS=panels,
        FILTERS=filters,
    )


def _of_groups(x: tj.Tensor, dy: tj.Tensor, settings: Settings, groups: Groups, count: int) -> tj.Tensor:
    """Small groups fill a tile together. The tensor cores also sum across them, and only the diagonal is kept."""
    together = max((_LEAST_PANEL if x.dtype == tj.float32 else _PANEL) // tj.next_power_of_2(max(groups)), 1)
    blocks, (inputs, outputs) = tj.cdiv(count, together), groups
    sums = _sums(x, dy, settings, blocks, together * inputs, together * outputs)
    (_, _, taps, _), (per_block, per_output, per_tap, _) = sums.shape, sums.strides
    steps = per_block, outputs * per_output + inputs, per_output, per_tap, 1
    diagonal = strided(sums, (blocks, together, outputs, taps, inputs), steps)
    return _copy(diagonal, tj.allocate(diagonal.shape, x.dtype)).reshape(-1, *settings.window, inputs)[
        : count * outputs
    ]


def filter_gradient(x: tj.Tensor, dy: tj.Tensor, w: tj.Tensor, settings: Settings, group_count: int) -> tj.Tensor:
    """Of the convolution of `x` with `w` whose result has the gradient `dy`."""
    if w.size == 0 or dy.size == 0:
        return tj.allocate(w.shape, w.dtype, fill=0)
    channels, filters = tj.static((x.shape[-1], dy.shape[-1]))  # a model has few, and tiles should suit just those
    if groups := Groups.of(channels, filters, group_count):
        return _of_groups(x, dy, settings, groups, group_count)
    if stem := Stem.of(x, settings, dy):
        rows = settings.window[-1] * stem.channels
        sums = _sums(stem.image(x), dy, stem.settings, 1, rows, filters)[0, ..., :rows]
        by_row = sums.reshape(filters, *settings.window[:-1], rows)
        padded = by_row.reshape(*by_row.shape[:-1], settings.window[-1], stem.channels)
    else:
        padded = _sums(x, dy, settings, 1, channels, filters)[0].reshape(filters, *settings.window, -1)
    return dense(padded[..., :channels])
