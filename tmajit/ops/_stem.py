"""Convolutions of images with few channels, such as a network's first.

A pixel of 6 bytes is too short for TMA and for the tensor cores. But once the image is padded, a row of the window is
one run in memory, and can pose as the channels of a window that is one pixel wide.
"""

import math
from typing import NamedTuple

import tmajit as tj
from tmajit.language.tensor import product
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._views import plane, power_of_2, strided

_FEW_CHANNELS = 16
_VECTOR = 8  # 16-bit elements


class Settings(NamedTuple):
    """Each has one entry per spatial axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]


@LibraryKernel
def pad_kernel(src: tj.Tensor, dst: tj.Tensor, before: tj.Scalar, *, tile: tuple[int, int]) -> None:
    for *leading, pixel in tj.tiles(dst.shape[:-1], (1,) * (dst.ndim - 2) + tile[:1]):
        tj.store(plane(dst, leading), (pixel, 0), tj.load(plane(src, leading), (pixel - before, 0), tile))


def _padded(source: tj.Tensor, before: int, pixels: tj.Index, channels: int) -> tj.Tensor:
    """A copy with this many pixels in a row and this many channels, whose rows start on 16 bytes."""
    pixels += -pixels % (_VECTOR // math.gcd(_VECTOR, channels))
    copy = tj.allocate((*source.shape[:-2], pixels, channels), source.dtype)
    pad_kernel(source, copy, before, tile=(power_of_2(pixels, 1, 256), channels), schedule=tj.Schedule())
    return copy


def with_rows_as_channels(
    image: tj.Tensor, weights: tj.Tensor, settings: Settings, result: tj.Tensor
) -> tuple[tj.Tensor, tj.Tensor, Settings]:
    """The same convolution in that form, if it gains by it and the padded image is no larger than the result."""
    taps, stride, before = settings.window[-1], settings.strides[-1], settings.paddings[-1][0]
    padded = image.shape[-1] + -image.shape[-1] % (_VECTOR // math.gcd(_VECTOR, stride))
    outputs = result.shape[-2]
    pixels = (outputs - 1) * stride + taps
    gains = image.dtype.bits == 16 and taps > 1 and settings.dilations[-1] == 1 and 0 < padded <= _FEW_CHANNELS
    if not gains or not 0 < product(image.shape[:-2]) * pixels * padded <= result.size:
        return image, weights, settings
    channels = tj.static(padded)
    rows, filters = _padded(image, before, pixels, channels), _padded(weights, 0, taps, channels)
    return (
        strided(rows, (*rows.shape[:-2], outputs, taps * channels), (*rows.strides[:-2], stride * channels, 1)),
        strided(filters, (*filters.shape[:-2], 1, taps * channels), (*filters.strides[:-2], filters.strides[-3], 1)),
        Settings._make((*setting[:-1], last) for setting, last in zip(settings, (1, 1, (0, 0), 1), strict=True)),
    )
