"""Convolution and its transpose. Each is the gradient of the other."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import tmajit as tj
from tmajit.ops._arguments import REAL, Arguments, ArrayT, OpKernel, hashable, runs, shown
from tmajit.ops._convolutions import convolve
from tmajit.ops._copy import _copy, dense
from tmajit.ops._epilogue import Activation, activation_named, relu
from tmajit.ops._filter_gradient import filter_gradient
from tmajit.ops._schedules import UNSCHEDULED
from tmajit.ops._sums import summed_to, times
from tmajit.ops._views import merged
from tmajit.ops._windows import Settings
from tmajit.runtime.arrays import ArrayLike


def _per_axis(arguments: Arguments, name: str, setting: object, count: int, least: int) -> tuple[Any, ...]:
    def number(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
            raise arguments.refuse(f"`{name}` takes ints of at least {least}, got {setting!r}", "correct it")
        return operator.index(value)

    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * count
    if len(values) != count:
        raise arguments.refuse(f"`{name}` is an int or one per spatial axis, got {setting!r}", f"pass {count} of them")
    if name != "padding":
        return tuple(map(number, values))
    pairs = (value if isinstance(value, tuple | list) and len(value) == 2 else (value, value) for value in values)
    return tuple((number(before), number(after)) for before, after in pairs)


class _Layer(NamedTuple):
    """A call whose arguments have been checked."""

    arguments: Arguments
    x: tj.Tensor
    w: tj.Tensor
    bias: tj.Tensor | None
    settings: Settings
    groups: int
    transposed: bool

    @property
    def outputs(self) -> tj.Index:
        return self.w.shape[-1] * self.groups if self.transposed else self.w.shape[0]

    def result(self, sizes: Sequence[tj.Index], out: tj.Tensor | None, activation: Activation | None) -> tj.Tensor:
        y = self.arguments.output(out, (self.x.shape[0], *sizes, self.outputs), self.x.dtype)
        if out is None or merged([out], keep=1)[0].ndim == 2:
            self.into(y, activation)
        else:
            _copy(self.into(tj.allocate(y.shape, y.dtype), activation), y, schedule=UNSCHEDULED)
        return y

    def into(self, y: tj.Tensor, activation: Activation | None) -> tj.Tensor:
        function = activation_named(self.arguments, activation, y.dtype)
        return convolve(self.x, self.w, y, self.settings, self.groups, self.bias, function, transposed=self.transposed)

    def gradients(
        self, dy: tj.Tensor, y: tj.Tensor, activation: Activation | None, wanted: frozenset[str]
    ) -> dict[str, tj.Tensor]:
        x, w, settings, gradients = self.x, self.w, self.settings, {}
        dz = dense(dy)  # a layer that keeps its channels first would otherwise keep them from TMA
        if function := activation_named(self.arguments, activation, y.dtype):
            # The result of relu shows where it is flat. The argument of any other is computed again.
            z = y if function is relu else self.into(tj.allocate(y.shape, y.dtype), None)
            dz = times(dz, z, dz.dtype, slope_of=function)
        if self.bias is not None and "bias" in wanted:
            gradients["bias"] = summed_to(dz, self.bias.shape, self.bias.dtype)
        if self.transposed:
            dz, settings = _reached(dz, x, settings)
        if "x" in wanted:
            dx = tj.allocate(x.shape, x.dtype)
            gradients["x"] = convolve(dz, w, dx, settings, self.groups, transposed=not self.transposed)
        if "w" in wanted:
            image, upstream = (dz, x) if self.transposed else (x, dz)
            gradients["w"] = filter_gradient(image, upstream, w, settings, self.groups)
        return gradients


def _reached(image: tj.Tensor, x: tj.Tensor, settings: Settings) -> tuple[tj.Tensor, Settings]:
    """A transpose's result, and settings with which it has a window for each pixel of `x` and no more."""
    paddings = []
    for axis, (taps, step, (before, _), gap) in enumerate(zip(*settings, strict=True), 1):
        end = tj.maximum((x.shape[axis] - 1) * step + gap * (taps - 1) + 1 - before, 0)
        after = tj.static(end - image.shape[axis])
        image = image[(slice(None),) * axis + (slice(end),)] if after < 0 else image
        paddings.append((before, max(after, 0)))
    return image, settings._replace(paddings=tuple(paddings))


def _layer(
    op: str, x: tj.Tensor, w: tj.Tensor, bias: tj.Tensor | None, given: Sequence[object], groups: object
) -> _Layer:
    """`given` is the stride, the padding and the dilation."""
    arguments, transposed = Arguments(op), op == "conv_transpose"
    arguments.check("x", x, range(3, 6), REAL)
    arguments.check("w", w, [x.ndim], (x.dtype,))
    if type(groups) is not int or groups < 1:
        raise arguments.refuse(f"`groups` is an int of at least 1, got {groups!r}", "correct it")
    channels, window = x.shape[-1], tj.static(w.shape[1:-1])
    if groups > 1 and (channels % groups != 0 or w.shape[0] % groups != 0):
        rule = f"{groups} groups do not divide the channels of `x` {shown(x)} and the first axis of `w` {shown(w)}"
        raise arguments.refuse(rule, "check `groups`")
    if (w.shape[0] if transposed else w.shape[-1] * groups) != channels or 0 in window:
        count = tj.static(channels)
        layout = f"[{count}, *window, K / groups]" if transposed else f"[K, *window, {count // groups}]"
        raise arguments.refuse(f"`w` is {shown(w)}, but `x` is {shown(x)}", f"pass `w` as {layout}")
    named = zip(("stride", "padding", "dilation"), given, (1, 0, 1), strict=True)
    settings = Settings(window, *(_per_axis(arguments, name, each, len(window), least) for name, each, least in named))
    layer = _Layer(arguments, x, w, bias, settings, groups, transposed)
    if bias is not None:
        arguments.shaped("bias", bias, (layer.outputs,))
    return layer


@OpKernel
def _conv(
    x: tj.Tensor,
    w: tj.Tensor,
    bias: tj.Tensor | None = None,
    out: tj.Tensor | None = None,
    *,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
    activation: Activation | None = None,
) -> tj.Tensor:
    layer = _layer("conv", x, w, bias, (stride, padding, dilation), groups)
    axes = zip(x.shape[1:-1], *layer.settings, strict=True)
    sizes = [(size + sum(pads) - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pads, gap in axes]
    if any(size < 1 for size in sizes):
        rule = f"the window {layer.settings.window} is larger than `x` {shown(x)} with its padding"
        raise layer.arguments.refuse(rule, "pad more")
    return layer.result(sizes, out, activation)


@OpKernel
def _conv_transpose(
    x: tj.Tensor,
    w: tj.Tensor,
    bias: tj.Tensor | None = None,
    out: tj.Tensor | None = None,
    *,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
    activation: Activation | None = None,
) -> tj.Tensor:
    layer = _layer("conv_transpose", x, w, bias, (stride, padding, dilation), groups)
    extras = _per_axis(layer.arguments, "output_padding", output_padding, x.ndim - 2, 0)
    axes = zip(x.shape[1:-1], *layer.settings, extras, strict=True)
    sizes = [
        (size - 1) * step + gap * (taps - 1) + 1 - sum(pads) + extra for size, taps, step, pads, gap, extra in axes
    ]
    if any(size < 1 for size in (*sizes, *x.shape[1:-1])):
        rule = f"nothing is left of `x` {shown(x)} once the padding {layer.settings.paddings} is taken off"
        raise layer.arguments.refuse(rule, "pad less")
    return layer.result(sizes, out, activation)


def _register_gradient(kernel: OpKernel) -> None:
    @kernel.gradient
    def backward(
        dy: tj.Tensor,
        y: tj.Tensor,
        x: tj.Tensor,
        w: tj.Tensor,
        bias: tj.Tensor | None,
        *,
        stride: object,
        padding: object,
        dilation: object,
        groups: object,
        activation: Activation | None,
        wanted: frozenset[str],
    ) -> dict[str, tj.Tensor]:
        layer = _layer(kernel.__name__, x, w, bias, (stride, padding, dilation), groups)
        return layer.gradients(dy, y, activation, wanted)


_register_gradient(_conv)
_register_gradient(_conv_transpose)


@runs(_conv, autocast=("x", "w"))
def conv(
    x: ArrayT,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: Activation | None = None,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """Cross-correlates `x` [N, *spatial, C] with `w` [K, *window, C / groups], giving [N, *output, K].

    There are 1 to 3 spatial axes. Each setting is an int or one per axis; an axis's padding may be `(before, after)`.
    """
    step, pads, gaps = hashable(stride), hashable(padding), hashable(dilation)
    if type(groups) is int and groups == 1:  # each constant costs a warm call a little
        return _conv(
            x, w, bias, out, stride=step, padding=pads, dilation=gaps, activation=activation, schedule=schedule
        )
    return _conv(
        x,
        w,
        bias,
        out,
        stride=step,
        padding=pads,
        dilation=gaps,
        groups=hashable(groups),
        activation=activation,
        schedule=schedule,
    )


@runs(_conv_transpose, autocast=("x", "w"))
def conv_transpose(
    x: ArrayT,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: Activation | None = None,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> ArrayT:
    """The transpose of `conv` with the same `w` and settings: `x` is [N, *spatial, C] and `w` [C, *window, K / groups].

    `padding` is taken off the result, and `output_padding` is then added at the end of each axis.
    """
    return _conv_transpose(
        x,
        w,
        bias,
        out,
        stride=hashable(stride),
        padding=hashable(padding),
        output_padding=hashable(output_padding),
        dilation=hashable(dilation),
        groups=hashable(groups),
        activation=activation,
        schedule=schedule,
    )
