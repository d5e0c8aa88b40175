"""Which pixels of the input each pixel of a result takes, in a convolution and in its transpose."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tmajit as tj
from tmajit.language.tensor import product

PerAxis = tuple[int, ...]
PlainSettings = tuple[PerAxis, PerAxis, tuple[tuple[int, int], ...], PerAxis]  # as a kernel's constant


class Settings(NamedTuple):
    """Each has one entry per spatial axis."""

    window: PerAxis
    strides: PerAxis
    paddings: tuple[tuple[int, int], ...]
    dilations: PerAxis


def _unravelled(number: tj.Index, sizes: Sequence[tj.Index]) -> list[tj.Index]:
    return [number // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]


def _ravelled(place: Sequence[tj.Index], sizes: Sequence[tj.Index]) -> tj.Index:
    return sum((at * product(sizes[axis + 1 :]) for axis, at in enumerate(place)), 0)


class Windows:
    """Of a convolution of `x` into the matrix `y`."""

    phases: tuple[int, ...] = ()  # an extent for `tiles`, if the pixels are of several kinds

    def __init__(self, x: tj.Tensor, y: tj.Tensor, settings: Settings) -> None:
        self.patches, self.window, self.rows = tj.im2col(x, *settings), settings.window, y
        self.pixels = y.shape[0]

    def count(self, phase: Sequence[tj.Index]) -> tj.Index:
        """Of the taps that a pixel takes."""
        return self.patches.shape[0]

    def tap(self, phase: Sequence[tj.Index], number: tj.Index) -> tuple[list[tj.Index], tj.Index]:
        """One of those: its place in the filter, and its number in `patches`."""
        return _unravelled(number, self.window), number

    def store(self, rows: tj.Tensor, phase: Sequence[tj.Index], at: tuple[tj.Scalar, tj.Index], tile: tj.Tile) -> None:
        tj.store(rows, at, tile)


class _Axis(NamedTuple):
    """In a transpose, pixel `stride * q + phase` takes tap `t` from pixel `q + shift(phase, t)`, if that is whole."""

    taps: int
    stride: int
    before: int
    dilation: int

    @property
    def period(self) -> int:
        """Between the taps of a phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def shift(self, phase: tj.Index, tap: tj.Index) -> tj.Index:
        return (phase + self.before - tap * self.dilation) // self.stride

    def first(self, phase: tj.Index) -> tj.Index:
        common = self.stride // self.period
        return (phase + self.before) // common * pow(self.dilation // common, -1, self.period) % self.period

    def taken(self, phase: tj.Index) -> tj.Index:
        count, common = (self.taps + self.period - 1 - self.first(phase)) // self.period, self.stride // self.period
        return count if common == 1 else tj.where((phase + self.before) % common == 0, count, 0)

    def reach(self, spare: int) -> tuple[int, tuple[int, int]]:
        """The window and padding that hold every shift, and give each phase `spare` more pixels than the input has."""
        pairs = (
            (phase, tap) for phase in range(self.stride) for tap in range(self.first(phase), self.taps, self.period)
        )
        shifts = [int(self.shift(phase, tap)) for phase, tap in pairs]
        before, last = -min([0, *shifts]), max([0, -spare, *shifts])
        return before + last + 1, (before, last + spare)


class TransposedWindows(Windows):
    """Of a transposed convolution of `x` into the image `y`.

    The pixels of a *phase* lie a stride apart. They all take the same few taps, from neighbouring pixels of `x`, so
    each phase is a convolution of stride 1, and no zeros are put between the pixels to be multiplied.
    """

    def __init__(self, x: tj.Tensor, y: tj.Tensor, settings: Settings, spare: PerAxis) -> None:
        befores = [before for before, _ in settings.paddings]
        self.axes = list(map(_Axis, settings.window, settings.strides, befores, settings.dilations))
        self.window, self.paddings = zip(*map(_Axis.reach, self.axes, spare), strict=True)
        self.patches = tj.im2col(x, self.window, padding=self.paddings)
        self.strides, self.sizes = settings.strides, y.shape[1:-1]
        self.phases = (math.prod(self.strides),) if max(self.strides) > 1 else ()
        self.rows, self.pixels = y.reshape(-1, y.shape[-1]), self.patches.shape[1]

    def _phases(self, phase: Sequence[tj.Index]) -> list[tj.Index]:
        return _unravelled(phase[0] if phase else 0, self.strides)

    def _counts(self, phase: Sequence[tj.Index]) -> list[tj.Index]:
        return list(map(_Axis.taken, self.axes, self._phases(phase)))

    def count(self, phase: Sequence[tj.Index]) -> tj.Index:
        return product(self._counts(phase))

    def tap(self, phase: Sequence[tj.Index], number: tj.Index) -> tuple[list[tj.Index], tj.Index]:
        place, in_patches = [], []
        steps = _unravelled(number, [tj.maximum(count, 1) for count in self._counts(phase)])
        for axis, own, step, (before, _) in zip(self.axes, self._phases(phase), steps, self.paddings, strict=True):
            place.append(axis.first(own) + step * axis.period)
            in_patches.append(before + axis.shift(own, place[-1]))
        # The bounds never apply. They tell the compiler that TMA serves every tile.
        return place, tj.clip(_ravelled(in_patches, self.window), 0, self.patches.shape[0] - 1)

    def store(self, rows: tj.Tensor, phase: Sequence[tj.Index], at: tuple[tj.Scalar, tj.Index], tile: tj.Tile) -> None:
        if not phase:
            return tj.store(rows, at, tile)
        rest = at[0] + tj.arange(tile.shape[0])
        row, is_inside = tj.zeros(rest.shape, tj.int64), tj.full(rest.shape, True)
        for axis, own in reversed(list(enumerate(self._phases(phase)))):
            rest, step = divmod(rest, tj.cdiv(self.sizes[axis], self.strides[axis]))
            position = step * self.strides[axis] + own
            row, is_inside = row + position * product(self.sizes[axis + 1 :]), is_inside & (position < self.sizes[axis])
        return tj.scatter(rows, tj.where(is_inside, row + rest * product(self.sizes), -1), at[1], tile)
