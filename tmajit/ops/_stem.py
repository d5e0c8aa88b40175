"""Convolutions of images with few channels, such as a network's first.

A pixel of 6 bytes is too short for TMA and for the tensor cores. But once the image is padded, a row of the window is
one run in memory, and can pose as the channels of a window that is one pixel wide.
"""

import math
from typing import NamedTuple

import tmajit as tj
from tmajit.ops._arguments import Arguments, plane, view
from tmajit.runtime.arrays import Array

_FEW_CHANNELS = 16
_VECTOR = 8  # 16-bit elements


class Settings(NamedTuple):
    """Each has one entry per spatial axis."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]


@tj.kernel
def pad_kernel(src: tj.Tensor, dst: tj.Tensor, before: tj.Scalar, *, tile: tuple[int, int]) -> None:
    for *leading, pixel in tj.tiles(dst.shape[:-1], (1,) * (dst.ndim - 2) + tile[:1]):
        tj.store(plane(dst, leading), (pixel, 0), tj.load(plane(src, leading), (pixel - before, 0), tile))


def _padded(arguments: Arguments, source: Array, before: int, pixels: int, channels: int) -> Array:
    """A copy with this many pixels in a row and this many channels, whose rows start on 16 bytes."""
    pixels += -pixels % (_VECTOR // math.gcd(_VECTOR, channels))
    copy = arguments.temporary((*source.shape[:-2], pixels, channels), source.dtype)
    pad_kernel(source, copy, before, tile=(min(256, tj.next_power_of_2(pixels)), channels))
    return copy


def with_rows_as_channels(
    arguments: Arguments, image: Array, weights: Array, settings: Settings, result: Array
) -> tuple[Array, Array, Settings]:
    """The same convolution in that form, if it gains by it and the padded image is no larger than the result."""
    taps, stride, before = settings.window[-1], settings.strides[-1], settings.paddings[-1][0]
    channels = image.shape[-1] + -image.shape[-1] % (_VECTOR // math.gcd(_VECTOR, stride))
    outputs = result.shape[-2]
    pixels = (outputs - 1) * stride + taps
    gains = image.dtype.bits == 16 and 0 < channels <= _FEW_CHANNELS and taps > 1 and settings.dilations[-1] == 1
    if not gains or not 0 < math.prod(image.shape[:-2]) * pixels * channels <= result.size:
        return image, weights, settings
    rows, filters = _padded(arguments, image, before, pixels, channels), _padded(arguments, weights, 0, taps, channels)
    return (
        view(rows, (*rows.shape[:-2], outputs, taps * channels), (*rows.strides[:-2], stride * channels, 1)),
        view(filters, (*filters.shape[:-2], 1, taps * channels), (*filters.strides[:-2], filters.strides[-3], 1)),
        Settings._make((*setting[:-1], last) for setting, last in zip(settings, (1, 1, (0, 0), 1), strict=True)),
    )
