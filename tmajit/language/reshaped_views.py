"""Views that describe a tensor's memory anew: `reshape` and `im2col`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tmajit.ir.core import Value
from tmajit.ir.errors import CompileError
from tmajit.ir.types import Global
from tmajit.language.core.argument_classes import SMALL, TensorClass
from tmajit.language.core.context import builder, is_tracing, tracer, unobserved
from tmajit.language.core.operands import as_index, as_tuple, constant_int, index_value
from tmajit.language.core.tile import Index, ShapeLike, Tile
from tmajit.language.elementwise import clip, maximum, where
from tmajit.language.launch_values import assume, check_at_launch, known_at_launch
from tmajit.language.tensor import IDLE_STRIDE, TENSOR_RULES, Span, Storage, Tensor, as_tensor, product

Factors = tuple[int, Counter[Value]]


def _is_constant(x: Index, number: int) -> bool:
    return isinstance(x, int) and x == number


def _factors(sizes: Sequence[Index]) -> Factors:
    """A product as a constant and its run-time factors, so that equal products can be recognised."""
    if not is_tracing():
        return math.prod(map(int, sizes)), Counter()
    constant = math.prod(size for size in sizes if isinstance(size, int))
    factors: Counter[Value] = Counter()
    waiting = [size.value for size in sizes if isinstance(size, Tile)]
    while waiting:
        value = waiting.pop()
        if value.constant is not None:
            constant *= value.constant
        elif value.made_by("mul", "assume"):
            waiting.extend(value.source.operands)
        else:
            factors[value] += 1
    return constant, factors


def _uncancelled(old: Sequence[Index], new: Sequence[Index]) -> tuple[Index, Index]:
    """The two products, without the factors that they share."""
    (old_constant, old_factors), (new_constant, new_factors) = _factors(old), _factors(new)
    shared = math.gcd(old_constant, new_constant) or 1
    sides = ((old_constant, old_factors - new_factors), (new_constant, new_factors - old_factors))
    left, right = (
        product([*(Tile(value, weak=True) for value in factors.elements()), constant // shared])
        for constant, factors in sides
    )
    if not is_tracing():  # as in a traced kernel, these stay run-time values
        return Tile(index_value(left), weak=True), Tile(index_value(right), weak=True)
    return left, right


def _resolved_shape(t: Tensor, shape: Sequence[object]) -> list[Index]:
    sizes = [as_index(size, "a size") for size in shape]
    unknown = [position for position, size in enumerate(sizes) if isinstance(size, int) and size < 0]
    if len(unknown) > 1 or any(sizes[position] != -1 for position in unknown):
        raise CompileError("a shape has at most one -1, and no other negative size", fix="give the other sizes")
    given = [size for position, size in enumerate(sizes) if position not in unknown]
    message = f"`{t.storage.name}` does not have the number of elements that its reshape asks for"
    for size in given:
        if isinstance(size, Tile) and not size.value.made_by("assume") and known_at_launch(size):
            check_at_launch(size >= 0, f"`{t.storage.name}` is reshaped to a negative size")
    have, want = _uncancelled(t.shape, given)
    if not unknown:
        check_at_launch(have == want, message)
        return sizes
    if _is_constant(want, 0):
        raise CompileError("-1 cannot be worked out beside a size of 0", fix="give every size")
    sizes[unknown[0]] = have // want
    if not _is_constant(want, 1):
        check_at_launch(sizes[unknown[0]] * want == have, message)
    return sizes


def _groups(old: list[Index], new: list[Index]) -> list[tuple[int, int]]:
    """Splits both shapes into runs of equal product, as finely as can be proved. Returns each run's two lengths."""
    for old_count in range(1, len(old)):
        for new_count in range(1, len(new)):
            heads_match = _factors(old[:old_count]) == _factors(new[:new_count])
            tails = _factors(old[old_count:])
            if heads_match or tails == _factors(new[new_count:]):
                return _groups(old[:old_count], new[:new_count]) + _groups(old[old_count:], new[new_count:])
    return [(len(old), len(new))]


def _merged_stride(t: Tensor, axes: list[int]) -> Index:
    """The stride of some axes taken as one, which the launcher checks to be evenly spaced."""
    sizes = [t.spans[axis].size for axis in axes]
    strides = [t.strides_for("reshape")[axis] for axis in axes]
    if len(sizes) < 2:
        return strides[0] if sizes else IDLE_STRIDE
    idle = [size == 1 if known_at_launch(size) else False for size in sizes]  # such an axis may have any stride
    stride = strides[0]
    for is_idle, inner in zip(idle[1:], strides[1:], strict=True):
        stride = where(is_idle, stride, inner) if isinstance(is_idle, Tile) else inner
    if _is_constant(strides[-1], 1) and sizes[-1] is t.storage.sizes[axes[-1]]:
        stride = 1  # wide accesses need to know this; the price is refusing a lone column of a wider array
    even: Tile | bool = True
    for axis in range(len(sizes) - 1):
        even = even & (idle[axis] | (strides[axis] == stride * product(sizes[axis + 1 :])))
    if not (t.storage.nonempty and t.is_unsliced):
        for size in filter(known_at_launch, (*t.shape, *t.storage.sizes)):
            even = even | (size == 0)
    fix = "pass a contiguous array, and name each axis that the reshape keeps by its size in `.shape`"
    check_at_launch(even, f"`{t.storage.name}` cannot be reshaped without a copy: {fix}")
    return stride


def _start(t: Tensor, strides: Sequence[Index]) -> Index:
    """The offset of the view's first element along the axes that are not indexed."""
    offset = t.storage.offset
    for axis in t.axes:
        if not _is_constant(t.spans[axis].lo, 0):
            offset = offset + t.spans[axis].lo * strides[axis]
    return offset


@unobserved
def reshape(t: Tensor, shape: Sequence[object]) -> Tensor:
    strides = t.strides_for("reshape")
    wanted = _resolved_shape(t, shape)
    old_axes = [axis for axis in t.axes if not _is_constant(t.spans[axis].size, 1)]
    old = [t.spans[axis].size for axis in old_axes]
    new = [size for size in wanted if not _is_constant(size, 1)]
    found: list[Index] = []
    for old_count, new_count in _groups(old, new):
        axes, old_axes = old_axes[:old_count], old_axes[old_count:]
        stride = _merged_stride(t, axes)
        run = new[len(found) : len(found) + new_count]
        found += [stride * product(run[position + 1 :]) for position in range(new_count)]
    new_strides = [IDLE_STRIDE if _is_constant(size, 1) else found.pop(0) for size in wanted]
    bounded = t.storage.small and t.storage.nonempty and t.is_unsliced
    sizes = [assume(size, 1, SMALL) if bounded else assume(size, 0, None) for size in wanted]

    # Indexed axes stay as they are: their bounds still clip, and the tensor does not depend on the index.
    indexed = [axis for axis in range(len(t.spans)) if axis not in t.axes]
    storage = t.restrided(
        _start(t, strides),
        [*(t.storage.sizes[axis] for axis in indexed), *sizes],
        [*(strides[axis] for axis in indexed), *new_strides],
    )
    spans = (*(t.spans[axis] for axis in indexed), *map(Span.whole, sizes))
    return Tensor(storage, spans, tuple(range(len(indexed), len(spans))))


def standalone(t: Tensor, use: str) -> Storage:
    """A `tensor` op with exactly the view's axes and elements. It is empty if an index lies outside."""
    strides = t.strides_for(use)
    if t.is_unsliced and t.axes == tuple(range(len(t.spans))):
        return t.storage
    offset, sizes = _start(t, strides), list(t.shape)
    for span, stride in zip(t.spans, strides, strict=True):
        if span.at is not None:
            offset = offset + clip(span.at, 0, maximum(span.hi - 1, 0)) * stride
            sizes[0] = where((span.lo <= span.at) & (span.at < span.hi), sizes[0], 0)
    storage = t.restrided(offset, sizes, [strides[axis] for axis in t.axes])
    return replace(storage, nonempty=storage.nonempty and t.ndim == len(t.spans))


def _per_axis(setting: object, what: str, count: int) -> tuple[object, ...]:
    items = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    if len(items) != count:
        raise CompileError(
            f"im2col's {what} has {len(items)} entries for {count} spatial axes", fix="give one int, or one per axis"
        )
    return items


def _paddings(padding: object, count: int) -> tuple[tuple[int, ...], ...]:
    if count == 1 and len(as_tuple(padding)) == 2:
        padding = (padding,)
    pairs = [as_tuple(item) for item in _per_axis(padding, "padding", count)]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise CompileError(f"an axis's padding is an int or (before, after), got {padding}", fix="give one of these")
    return tuple(tuple(constant_int(side, "padding", least=0) for side in (pair[0], pair[-1])) for pair in pairs)


@unobserved
def im2col(
    x: Tensor, window: ShapeLike, stride: ShapeLike = 1, padding: int | Sequence[ShapeLike] = 0, dilation: ShapeLike = 1
) -> Tensor:
    """A view `[taps, output pixels, channels]` of a channels-last tensor `[batch, *spatial, channels]`, to load from.

    Each setting is an int or one per spatial axis; an axis's padding may be `(before, after)`.
    """
    x = as_tensor(x, "im2col")
    if x.ndim not in (3, 4, 5):
        raise CompileError(
            f"im2col takes a tensor of rank 3, 4 or 5, got {x!r}", fix="lay it out as [batch, *spatial, channels]"
        )
    count = x.ndim - 2
    settings = {
        what: tuple(constant_int(item, f"im2col's {what}", least=1) for item in _per_axis(setting, what, count))
        for what, setting in (("window", window), ("stride", stride), ("dilation", dilation))
    }
    paddings = _paddings(padding, count)
    image = standalone(x, "im2col")
    outputs: list[Index] = []
    for axis, size in enumerate(image.sizes[1:-1]):
        reach = settings["dilation"][axis] * (settings["window"][axis] - 1) + 1
        step = settings["stride"][axis]
        outputs.append((size + (sum(paddings[axis]) - reach + step)) // step)
    outputs, pixels = _bounded_outputs(image, outputs)
    operands = [image.value, *map(index_value, [*outputs, pixels])]
    value = builder().value("im2col", operands, Global("tensor", x.dtype, 3), **settings, padding=paddings)
    sizes = (math.prod(settings["window"]), pixels, image.sizes[-1])
    return Tensor.whole(replace(image, value=value, sizes=sizes, strides=None, small=False, nonempty=False))


def _bounded_outputs(image: Storage, outputs: list[Index]) -> tuple[list[Index], Index]:
    """The output sizes and the number of pixels, with the ranges that let TMA's 32-bit coordinates serve them."""
    batch = image.sizes[0]
    clamped = [maximum(output, 0) for output in outputs]
    if not (is_tracing() and image.small and image.nonempty and all(map(known_at_launch, image.sizes))):
        return clamped, product([batch, *clamped])
    if any(isinstance(each, TensorClass) and each.empty for each in tracer().classes):
        return clamped, product([batch, *clamped])  # a call that expects no output pixels passes an empty output
    pixels = batch
    for output in outputs:
        check_at_launch(output >= 1, f"im2col's window is larger than `{image.name}` with its padding")
        pixels = pixels * output
        check_at_launch(
            (output <= SMALL) & (pixels <= SMALL), f"padding gives `{image.name}` more than {SMALL} output pixels"
        )
    return [assume(output, 1, SMALL) for output in outputs], assume(pixels, 1, SMALL)


TENSOR_RULES.reshape = reshape
