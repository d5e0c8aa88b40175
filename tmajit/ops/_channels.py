"""Which channels of the input each channel of a convolution's result takes: all, or those of its group."""

from typing import NamedTuple

import tmajit as tj

_FEW_INPUTS, _FEW_WEIGHTS = 8, 64  # of one tap of a group


class Groups(NamedTuple):
    """The channels of each."""

    inputs: int
    outputs: int

    @staticmethod
    def of(inputs: tj.Index, outputs: tj.Index, count: int) -> "Groups | None":
        """From the channels of all. None if they need not be told apart."""
        if count == 1 or inputs == 0 or outputs == 0:
            return None
        return Groups(tj.static(inputs // count), tj.static(outputs // count))

    @property
    def are_narrow(self) -> bool:
        """Whether they are too small for the tensor cores."""
        return self.inputs <= _FEW_INPUTS and self.inputs * self.outputs <= _FEW_WEIGHTS


def _patch(patches: tj.Tensor, at: tuple[tj.Scalar, tj.Index], shape: tuple[int, int]) -> tj.Tile:
    return tj.load(patches, at, shape, l2_promotion=128)


class Ungrouped:
    """A tile's outputs start at a `column` of `tiles`. One tap's weights are [outputs, inputs], unless `transposed`."""

    def __init__(self, inputs: tj.Index, outputs: tj.Index, width: int, depth: int, transposed: bool) -> None:
        self.inputs, self.columns = inputs, outputs
        self.width, self.depth, self.transposed = width, depth, transposed

    def outputs(self, rows: tj.Tensor, column: tj.Scalar) -> tuple[tj.Tensor, tj.Index]:
        """What the tile may write, and its first output."""
        return rows, column

    def added(
        self, acc: tj.Tile, patches: tj.Tensor, w: tj.Tensor, p: tj.Scalar, column: tj.Scalar, c: tj.Index
    ) -> tj.Tile:
        """One step through the inputs."""
        weights = self._weights(w, c, column)
        return tj.dot(_patch(patches, (p, c), (acc.shape[0], self.depth)), weights, acc)

    def _weights(self, w: tj.Tensor, first_input: tj.Index, first_output: tj.Index) -> tj.Tile:
        if self.transposed:
            return tj.load(w, (first_input, first_output), (self.depth, self.width))
        return tj.load(w, (first_output, first_input), (self.width, self.depth)).T


class WideGroups(Ungrouped):
    """Each has tiles of its own. The weights' first axis runs through all the groups, and their second through one."""

    def __init__(self, count: tj.Index, groups: Groups, width: int, depth: int, transposed: bool) -> None:
        self.groups, self.span = groups, tj.cdiv(groups.outputs, width) * width
        super().__init__(groups.inputs, count * self.span, width, depth, transposed)

    def outputs(self, rows: tj.Tensor, column: tj.Scalar) -> tuple[tj.Tensor, tj.Index]:
        group, own = divmod(column, self.span)
        first = group * self.groups.outputs
        return rows[:, : first + self.groups.outputs] if self.groups.outputs % self.width else rows, first + own

    def added(
        self, acc: tj.Tile, patches: tj.Tensor, w: tj.Tensor, p: tj.Scalar, column: tj.Scalar, c: tj.Index
    ) -> tj.Tile:
        group, own = divmod(column, self.span)
        first = group * self.groups.inputs
        if self.groups.inputs % self.depth:  # the next group's NaN would get past a weight of 0
            patches = patches[:, : first + self.inputs]
            w = w[: first + self.inputs] if self.transposed else w
        at = (first + c, own) if self.transposed else (c, group * self.groups.outputs + own)
        return tj.dot(_patch(patches, (p, first + c), (acc.shape[0], self.depth)), self._weights(w, *at), acc)


class NarrowGroups(Ungrouped):
    """A tile holds several whole ones, and multiplies element by element. Its weights are never transposed."""

    def __init__(self, count: tj.Index, groups: Groups, width: int, depth: int, transposed: bool) -> None:
        self.groups = groups
        super().__init__(1, count * groups.outputs, width, depth, transposed)

    def added(
        self, acc: tj.Tile, patches: tj.Tensor, w: tj.Tensor, p: tj.Scalar, column: tj.Scalar, c: tj.Index
    ) -> tj.Tile:
        (inputs, outputs), pixels = self.groups, acc.shape[0]
        first, count = column // self.width * (self.width // outputs), self.width // outputs
        values = _patch(patches, (p, first * inputs), (pixels, count * inputs)).astype(acc.dtype)
        for i in range(inputs):
            repeated = tj.broadcast_to(values[:, i::inputs, None], (pixels, count, outputs))
            acc += repeated.reshape(acc.shape) * tj.load(w[:, i], column, self.width)
        return acc
