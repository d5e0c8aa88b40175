"""Tensors in global memory, and the views that indexing makes of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast, overload

from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import CompileError
from tmajit.ir.types import Global
from tmajit.language.core.argument_classes import ALIGNMENT, SMALL
from tmajit.language.core.context import builder, is_tracing, unobserved
from tmajit.language.core.operands import as_index, constant_int, expanded_key, index_value, permutation
from tmajit.language.core.promotion import DTypeLike, as_dtype
from tmajit.language.core.tile import Index, Scalar, ShapeLike, Tile, TileLike, describe, unpacked
from tmajit.language.elementwise import cdiv, clip, maximum
from tmajit.language.launch_values import assume

# An axis of size 1 may have any stride; this one suits TMA for every dtype.
IDLE_STRIDE = ALIGNMENT

_Item = TypeVar("_Item")
_Subscript = Index | slice | EllipsisType | None


class TensorRules:
    """Like `TileRules`, for the modules that import this one."""

    load: Callable[[Tensor, tuple[()], tuple[()]], Tile]
    store: Callable[[Tensor, tuple[()], TileLike], None]
    reshape: Callable[[Tensor, Sequence[object]], Tensor]
    view: Callable[[Tensor, DType], Any]


TENSOR_RULES = TensorRules()


@dataclass(frozen=True, eq=False)
class Storage:
    """What a `tensor` or `im2col` op describes. The latter has no strides."""

    value: Value
    name: str  # the argument's
    pointer: Value
    offset: Index
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...] | None
    small: bool  # known to have fewer than SMALL elements
    nonempty: bool  # known to have at least one

    @staticmethod
    def strided(
        name: str,
        pointer: Value,
        offset: Index,
        sizes: Sequence[Index],
        strides: Sequence[Index],
        *,
        small: bool,
        nonempty: bool,
    ) -> Storage:
        operands = [pointer, *map(index_value, (offset, *sizes, *strides))]
        value = builder().value("tensor", operands, Global("tensor", pointer.dtype, len(sizes)))
        return Storage(value, name, pointer, offset, tuple(sizes), tuple(strides), small, nonempty)


class Span(NamedTuple):
    """The part of one of the storage's axes that a view covers, and the coordinate on it once it is indexed."""

    lo: Index
    hi: Index
    size: Index
    at: Index | None = None

    @staticmethod
    def whole(size: Index) -> Span:
        return Span(0, size, size)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A view of an argument's memory. Loads and stores clip to it, and coordinates count from its start."""

    storage: Storage
    spans: tuple[Span, ...]  # one per axis of the storage
    axes: tuple[int, ...]  # the storage's axis for each of the view's

    @staticmethod
    def whole(storage: Storage) -> Tensor:
        return Tensor(storage, tuple(map(Span.whole, storage.sizes)), tuple(range(len(storage.sizes))))

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.storage.value.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def shape(self) -> tuple[Scalar, ...]:
        """Its sizes. One that the kernel gave as a constant, as to `reshape`, is a Python int."""
        return cast(tuple[Scalar, ...], tuple(self.spans[axis].size for axis in self.axes))

    @property
    def strides(self) -> tuple[Scalar, ...]:
        """In elements. That of an axis of size 1, or of an empty tensor, may be any number."""
        return cast(tuple[Scalar, ...], tuple(self.strides_for("`strides`")[axis] for axis in self.axes))

    @property
    def size(self) -> Scalar:
        """The number of elements."""
        return cast(Scalar, product(self.shape))

    @property
    def T(self) -> Tensor:
        """The view with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: ShapeLike) -> Tensor:
        """Axis i of the view is `axes[i]`. With no arguments the axes are reversed."""
        return replace(self, axes=tuple(self.axes[axis] for axis in permutation(unpacked(axes), self.ndim)))

    def reshape(self, *shape: Index | Sequence[Index]) -> Tensor:
        """The same elements in another shape, without a copy. One size may be -1."""
        return TENSOR_RULES.reshape(self, unpacked(shape))

    def view(self, dtype: DTypeLike) -> Any:
        """Its bytes as another type. A byte holds two 4-bit values, the low nibble first, so the last axis doubles."""
        return TENSOR_RULES.view(self, as_dtype(dtype))

    @overload
    def __getitem__(self, key: Index | tuple[Index, ...]) -> Any: ...
    @overload
    def __getitem__(self, key: slice | EllipsisType | tuple[_Subscript, ...] | None) -> Tensor: ...
    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> Tensor | Scalar:
        """A view. With every axis indexed it is the element, so for integers alone the rank decides the type."""
        view = self._select(key)
        return view if view.ndim else TENSOR_RULES.load(view, (), ())

    def __setitem__(self, key: Index | tuple[Index, ...], value: TileLike) -> None:
        """Writes one element, unless it is outside the view."""
        view = self._select(key)
        if view.ndim or (isinstance(value, Tile) and value.shape):
            raise CompileError(
                f"assignment writes one scalar to one element, got {describe(value)} for {view!r}",
                fix="index every axis, or write a tile with tj.store(t, at, tile)",
            )
        TENSOR_RULES.store(view, (), value)

    @unobserved
    def _select(self, key: object) -> Tensor:
        view = self
        position = 0
        for item in expanded_key(key, self.ndim, repr(self)):
            if item is None:
                view = view._with_new_axis(position)
            elif isinstance(item, slice):
                view = view._sliced(position, item)
            else:
                view = view._indexed(position, _position(item, "a tensor's index"))
                continue
            position += 1
        return view

    def _with_span(self, axis: int, span: Span) -> Tensor:
        return replace(self, spans=_replaced(self.spans, axis, span))

    def _indexed(self, position: int, index: Index) -> Tensor:
        axis = self.axes[position]
        span = self.spans[axis]
        view = self._with_span(axis, span._replace(at=span.lo + index))
        return replace(view, axes=self.axes[:position] + self.axes[position + 1 :])

    def _sliced(self, position: int, bounds: slice) -> Tensor:
        step = 1 if bounds.step is None else constant_int(bounds.step, "a slice's step")
        bounded = bounds.start is not None or bounds.stop is not None
        if step == 0 or (step < 0 and bounded):
            raise CompileError(
                f"a tensor's slice takes a positive step, or a negative one without bounds, got {step}",
                fix="slice first and reverse after, as in t[lo:hi][::-1]",
            )
        axis = self.axes[position]
        view = self._with_span(axis, self._narrowed(self.spans[axis], bounds)) if bounded else self
        return view if step == 1 else view._stepped(axis, step)

    def _narrowed(self, span: Span, bounds: slice) -> Span:
        start = 0 if bounds.start is None else _position(bounds.start, "a slice's bound")
        if isinstance(start, Tile) or start:
            start = clip(start, 0, span.size)
        lo = span.lo + start
        if bounds.stop is None:
            hi, stop = span.hi, span.size
        else:
            stop = clip(_position(bounds.stop, "a slice's bound"), start, span.size)
            hi = span.lo + stop
        return Span(lo, hi, assume(stop - start, 0, SMALL if self.storage.small else None))

    def _stepped(self, axis: int, step: int) -> Tensor:
        span, stride = self.spans[axis], self.strides_for("a slice with a step")[axis]
        first = span.lo if step > 0 else maximum(span.hi - 1, 0)
        size = cdiv(span.size, abs(step))
        storage = self.restrided(
            self.storage.offset + first * stride,
            _replaced(self.storage.sizes, axis, size),
            _replaced(self.strides_for("a slice with a step"), axis, stride * step),
        )
        return Tensor(storage, _replaced(self.spans, axis, Span.whole(size)), self.axes)

    def _with_new_axis(self, position: int) -> Tensor:
        strides = (IDLE_STRIDE, *self.strides_for("a new axis"))
        storage = self.restrided(self.storage.offset, (1, *self.storage.sizes), strides)
        axes = [axis + 1 for axis in self.axes]
        axes.insert(position, 0)
        return Tensor(storage, (Span.whole(1), *self.spans), tuple(axes))

    # The rest serves the language's other modules and tmajit.hw.

    @property
    def is_unsliced(self) -> bool:
        return all(span.size is size for span, size in zip(self.spans, self.storage.sizes, strict=True))

    def at(self, indices: Sequence[Index]) -> Tensor:
        """The view of one element."""
        view = self
        for index in indices:
            view = view._indexed(0, index)
        return view

    def strides_for(self, use: str) -> tuple[Index, ...]:
        if self.storage.strides is None:
            raise CompileError(
                f"an im2col view can be indexed, sliced and loaded from; it does not support {use}",
                fix="do that to the tensor before tj.im2col, or to the loaded tile",
            )
        return self.storage.strides

    def restrided(self, offset: Index, sizes: Sequence[Index], strides: Sequence[Index]) -> Storage:
        """Another description of this view's elements."""
        old = self.storage
        nonempty = old.nonempty and self.is_unsliced
        return Storage.strided(old.name, old.pointer, offset, sizes, strides, small=old.small, nonempty=nonempty)

    def ir_view(self) -> Value:
        bounds = [*(span.lo for span in self.spans), *(span.hi for span in self.spans)]
        type_ = Global("view", self.dtype, len(self.spans))
        return builder().value("view", [self.storage.value, *map(index_value, bounds)], type_)

    def coordinates(self, at: Sequence[Index]) -> list[Index]:
        """The storage's coordinates for the view's."""
        given = dict(zip(self.axes, at, strict=True))
        return [span.lo + given[axis] if span.at is None else span.at for axis, span in enumerate(self.spans)]

    def _not_a_tile(self, *_: object) -> NoReturn:
        raise CompileError(
            f"{self!r} is in memory, and only tiles and scalars can be computed with",
            fix="read a tile with tj.load(t, at, shape), or a scalar by indexing every axis",
        )

    if not TYPE_CHECKING:  # so that a type checker refuses these too
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _not_a_tile
        __matmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _not_a_tile

        def __len__(self) -> int:
            raise CompileError("len() must give a Python int, and a size is a run-time value", fix="use t.shape[0]")

    def __eq__(self, other: object) -> bool:
        return False if other is None else self._not_a_tile()

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} has no truth value", fix="test an optional argument with `is not None`")

    def __repr__(self) -> str:
        return f"{self.ndim}-D {self.dtype} tensor `{self.storage.name}`"


def product(numbers: Sequence[Index]) -> Index:
    result: Index = 1
    for number in numbers:
        result = result * number
    return result


def _replaced(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _position(x: object, what: str) -> Index:
    position = as_index(x, what)
    # The reference cannot tell a constant from a number that run-time control flow chose.
    if isinstance(position, int) and position < 0 and is_tracing():
        raise CompileError(
            f"{what} does not wrap around, so it cannot be the constant {position}",
            fix=f"count from the size, as in t.shape[0] - {-position}",
        )
    return position


def as_tensor(t: object, function: str) -> Tensor:
    if not isinstance(t, Tensor):
        raise CompileError(
            f"{function} takes a tensor, got {describe(t)}",
            fix="pass the array as a positional argument of the kernel, and leave at least one axis unindexed",
        )
    return t
