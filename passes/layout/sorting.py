"""A bitonic sort: each warp sorts what it holds, and then the warps merge their pieces through shared memory.

The order of the input is of no account, so the keys start wherever they lie.
"""

from tmajit.ir.core import Value
from tmajit.ir.layouts import VECTOR_BYTES, Digit, Layout, Shape, dense, widest_swizzle, with_axis
from tmajit.ir.types import Tile
from tmajit.passes.layout.exchange import Exchange


def sortable(layout: Layout, axis: int) -> Layout:
    """The network halves a line again and again, so an odd number of warps cannot share one."""
    return layout.map(lambda digit: Digit(digit.size) if digit.axis == axis and digit.size != 2 else digit)


def sorted_layout(layout: Layout, shape: Shape, axis: int) -> Layout:
    """The same threads hold a line, each one run of it, whose length is a power of two."""
    layout = sortable(layout, axis)
    stride = 1 << (len(layout.offsets(axis, shape[axis])) - 1).bit_length()
    digits = []
    for digit in layout.digits:
        digits.append(digit._replace(stride=stride) if digit.axis == axis else digit)
        stride *= 2 if digit.axis == axis else 1
    return Layout(tuple(digits))


def sort(exchange: Exchange, words: list[Value], axis: int) -> list[Value]:
    b, shape = exchange.b, words[0].shape
    layout = sorted_layout(words[0].layout, shape, axis)
    padded = with_axis(shape, axis, max(layout.span(axis), shape[axis]))
    types = [Tile(padded, word.dtype, layout) for word in words]
    words = b.op("warp_sort", words, types, axis=axis).results
    strides = [digit.stride for digit in layout.warps if digit.axis == axis]
    for half in strides:
        for stride in reversed(strides[: strides.index(half) + 1]):
            mirrored = stride == half
            partners = [_partners(exchange, word, axis, stride, mirrored) for word in words]
            words = b.op("warp_merge", words + partners, types, axis=axis, stride=stride, mirrored=mirrored).results
    whole = {"start": (0,) * len(shape), "step": (1,) * len(shape)}
    return [b.value("slice", [word], Tile(shape, word.dtype, layout), **whole) for word in words]


def _partners(exchange: Exchange, word: Value, axis: int, stride: int, mirrored: bool) -> Value:
    """Swaps the halves of each block of `2 * stride`. If `mirrored`, the runs within a half are reversed too."""
    b, extent, itemsize = exchange.b, word.shape[axis], word.dtype.itemsize
    run = word.layout.run(axis, extent)
    shape = (*word.shape[:axis], extent // (2 * stride), 2, stride // run, run, *word.shape[axis + 1 :])
    blocks, halves, runs, within_run = range(axis, axis + 4)

    def placed(digit: Digit) -> Digit:
        assert digit.axis is not None
        if digit.axis != axis:
            return digit._replace(axis=digit.axis + 3 * (digit.axis > axis))
        if digit.stride < stride:
            return Digit(2, runs, digit.stride // run)
        return Digit(2, halves, 1) if digit.stride == stride else Digit(2, blocks, digit.stride // (2 * stride))

    split = Tile(shape, word.dtype, word.layout.map(placed))
    has_vectors = run * itemsize >= VECTOR_BYTES
    buffer = exchange.buffer(
        shape, word.dtype, widest_swizzle(shape, itemsize, within_run) if has_vectors else dense(shape, itemsize)
    )
    b.op("shared_store", [buffer, b.value("reshape", [word], split)])
    backwards = (halves, runs) if mirrored else (halves,)
    start = tuple(size - 1 if each in backwards else 0 for each, size in enumerate(shape))
    step = tuple(-1 if each in backwards else 1 for each in range(len(shape)))
    return b.value("reshape", [b.value("shared_load", [buffer], split, start=start, step=step)], word.type)
