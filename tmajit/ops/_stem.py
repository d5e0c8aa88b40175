"""Convolutions of images with few channels, such as a network's first.

A pixel of 6 bytes is too short for TMA and for the tensor cores. But once the image is padded, a row of the window is
one run in memory, and can pose as the channels of a window that is one pixel wide.
"""

import math
from typing import NamedTuple

import tmajit as tj
from tmajit.language.tensor import product
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._schedules import UNSCHEDULED
from tmajit.ops._views import plane, power_of_2, strided
from tmajit.ops._windows import Settings

_FEW_CHANNELS = 16
_VECTOR = 8  # 16-bit elements


@LibraryKernel
def pad_kernel(src: tj.Tensor, dst: tj.Tensor, before: tj.Scalar, *, tile: tuple[int, int]) -> None:
    for *leading, pixel in tj.tiles(dst.shape[:-1], (1,) * (dst.ndim - 2) + tile[:1]):
        tj.store(plane(dst, leading), (pixel, 0), tj.load(plane(src, leading), (pixel - before, 0), tile))


def _padded(source: tj.Tensor, before: int, pixels: tj.Index, channels: int) -> tj.Tensor:
    """A copy with this many pixels in a row and this many channels, whose rows start on 16 bytes."""
    pixels += -pixels % (_VECTOR // math.gcd(_VECTOR, channels))
    copy = tj.allocate((*source.shape[:-2], pixels, channels), source.dtype)
    pad_kernel(source, copy, before, tile=(power_of_2(pixels, 1, 256), channels), schedule=UNSCHEDULED)
    return copy


class Stem(NamedTuple):
    """The same convolution in that form."""

    original: Settings
    channels: int  # once padded
    outputs: tj.Index  # in a row

    @staticmethod
    def of(image: tj.Tensor, settings: Settings, result: tj.Tensor) -> "Stem | None":
        """If it gains by it, and the padded image is no larger than the result."""
        taps, stride = settings.window[-1], settings.strides[-1]
        padded = image.shape[-1] + -image.shape[-1] % (_VECTOR // math.gcd(_VECTOR, stride))
        pixels = (result.shape[-2] - 1) * stride + taps
        gains = image.dtype.bits == 16 and taps > 1 and settings.dilations[-1] == 1 and 0 < padded <= _FEW_CHANNELS
        if not gains or not 0 < product(image.shape[:-2]) * pixels * padded <= result.size:
            return None
        return Stem(settings, tj.static(padded), result.shape[-2])

    @property
    def settings(self) -> Settings:
        lasts = zip(self.original, (1, 1, (0, 0), 1), strict=True)
        return Settings._make((*setting[:-1], last) for setting, last in lasts)

    def image(self, image: tj.Tensor) -> tj.Tensor:
        taps, stride, before = self.original.window[-1], self.original.strides[-1], self.original.paddings[-1][0]
        rows = _padded(image, before, (self.outputs - 1) * stride + taps, self.channels)
        shape = (*rows.shape[:-2], self.outputs, taps * self.channels)
        return strided(rows, shape, (*rows.strides[:-2], stride * self.channels, 1))

    def filters(self, weights: tj.Tensor) -> tj.Tensor:
        taps = self.original.window[-1]
        rows = _padded(weights, 0, taps, self.channels)
        return strided(rows, (*rows.shape[:-2], 1, taps * self.channels), (*rows.strides[:-2], rows.strides[-3], 1))
