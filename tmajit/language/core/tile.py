"""Tiles and run-time scalars, as the user's code sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tmajit.backends.reference import Concrete
from tmajit.ir.core import Value
from tmajit.ir.dtypes import DType
from tmajit.ir.errors import CompileError
from tmajit.language.core.context import Tracer, active
from tmajit.language.core.host_values import decided
from tmajit.language.core.lazy import Lazy
from tmajit.language.core.promotion import DTypeLike, Intent, Kind, Number, as_dtype, as_number

Axes = int | tuple[int, ...] | None
ShapeLike = int | Sequence[int]
_Subscript = int | slice | EllipsisType | None


class TileRules:
    """What a tile's methods do. The modules that compute with tiles import this one, and each fills in its own."""

    operate: Callable[[str, object, object], Tile]
    signed: Callable[[str, Tile], Tile]
    invert: Callable[[Tile], Tile]
    astype: Callable[[Tile, DType], Tile]
    reinterpret: Callable[[Tile, DType], Tile]
    reshape: Callable[[Tile, Sequence[object]], Tile]
    transpose: Callable[[Tile, Sequence[object]], Tile]
    index: Callable[[Tile, object], Tile]
    total: Callable[[Tile, Axes, bool], Tile]
    product: Callable[[Tile, Axes, bool], Tile]
    mean: Callable[[Tile, Axes, bool], Tile]
    extreme: Callable[[str, Tile, Axes, bool], Tile]
    position_of_extreme: Callable[[str, Tile, int | None, bool], Tile]
    running_total: Callable[[Tile, int | None], Tile]
    running_product: Callable[[Tile, int | None], Tile]
    dot: Callable[[Tile, Tile], Tile]


TILE_RULES = TileRules()


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tile, TileLike], Tile]:
    def method(self: Tile, other: TileLike) -> Tile:
        return TILE_RULES.operate(name, other, self) if reflected else TILE_RULES.operate(name, self, other)

    return method


class Tile:
    """An immutable array of rank 0 to 5, held by the kernel. Rank 0 is a run-time scalar."""

    __slots__ = ("intent", "padding", "value", "weak", "wide")
    __array_ufunc__ = None  # so that `np.float32(2) * tile` comes here

    def __init__(
        self,
        value: Value,
        weak: bool = False,
        *,
        wide: Lazy | None = None,
        intent: Intent = Intent.BITS,
        padding: Lazy | None = None,
    ) -> None:
        self.value = value
        self.weak = weak
        self.wide = wide  # see the module `widening`
        self.intent = intent
        self.padding = padding  # see the module `padding`

    @property
    def shape(self) -> tuple[int, ...]:
        """Its extents, which are constants."""
        return self.value.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.value.dtype

    @property
    def kind(self) -> Kind:
        return Kind(self.dtype, self.weak)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> Tile:
        """A cast. One from float to integer truncates and saturates, and one to a float of 8 or 4 bits saturates."""
        return TILE_RULES.astype(self, as_dtype(dtype))

    def view(self, dtype: DTypeLike) -> Tile:
        """The same bits as another dtype. If the widths differ, the last axis changes length."""
        return TILE_RULES.reinterpret(self, as_dtype(dtype))

    def reshape(self, *shape: ShapeLike) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        return TILE_RULES.reshape(self, unpacked(shape))

    def transpose(self, *axes: ShapeLike) -> Tile:
        """Axis i of the result is `axes[i]`. With no arguments the axes are reversed."""
        return TILE_RULES.transpose(self, unpacked(axes))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The sum along `axis`, or of all elements, in at least 32 bits and in the compiler's order."""
        return TILE_RULES.total(self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The product along `axis`, or of all elements, in at least 32 bits and in the compiler's order."""
        return TILE_RULES.product(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The mean along `axis`, or of all elements, in float32 unless the tile is float64."""
        return TILE_RULES.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The greatest element along `axis`, or of all. NaN is passed on."""
        return TILE_RULES.extreme("max", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """The least element along `axis`, or of all. NaN is passed on."""
        return TILE_RULES.extreme("min", self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        """The position of the first greatest element, or of the first NaN."""
        return TILE_RULES.position_of_extreme("max", self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tile:
        """The position of the first least element, or of the first NaN."""
        return TILE_RULES.position_of_extreme("min", self, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """Whether an element is true or non-zero."""
        return self.astype(bool).max(axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tile:
        """Whether every element is true or non-zero."""
        return self.astype(bool).min(axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Tile:
        """The running sums along `axis`, or of the flattened tile, in at least 32 bits."""
        return TILE_RULES.running_total(self, axis)

    def cumprod(self, axis: int | None = None) -> Tile:
        """The running products along `axis`, or of the flattened tile, in at least 32 bits."""
        return TILE_RULES.running_product(self, axis)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __eq__(self, other: object) -> Tile:  # type: ignore[override]
        return False if other is None else TILE_RULES.operate("eq", self, other)  # type: ignore[return-value]

    def __ne__(self, other: object) -> Tile:  # type: ignore[override]
        return True if other is None else TILE_RULES.operate("ne", self, other)  # type: ignore[return-value]

    def __divmod__(self, other: TileLike) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: TileLike) -> tuple[Tile, Tile]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __matmul__(self, other: Tile) -> Tile:
        return TILE_RULES.dot(self, other)

    def __neg__(self) -> Tile:
        return TILE_RULES.signed("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return TILE_RULES.signed("abs", self)

    def __invert__(self) -> Tile:
        return TILE_RULES.invert(self)

    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> Tile:
        """Takes constant indices, slices with steps, `...` and None, as numpy does."""
        return TILE_RULES.index(self, key)

    if not TYPE_CHECKING:  # so that a type checker refuses it too

        def __setitem__(self, key, value):
            raise CompileError("tiles are immutable", fix="build a new tile with tj.where or tj.concatenate")

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no length and cannot be unpacked", fix="use it as a single value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return iter([self[row] for row in range(len(self))])

    def __bool__(self) -> bool:
        self.check_is_condition()
        if (number := decided(self.value)) is not None:
            return bool(number)
        fix = (
            "decorate a helper that branches on it with @tj.function; in place of `in`, any(), all() or a "
            "comprehension's `if`, combine conditions with | and &"
        )
        return bool(self._contents("bool", fix))

    def __index__(self) -> int:
        fix = "use a keyword-only constant, tj.static(x) or tj.unroll; a helper that loops over it needs @tj.function"
        return self._contents("index or size", fix).__index__()

    def __int__(self) -> int:
        return int(self._contents("int", "use x.astype(tj.int64), or tj.static(x) for a size or an int argument"))

    def __float__(self) -> float:
        return float(self._contents("float", "use x.astype(tj.float32), and tj's functions in place of math's"))

    def __hash__(self) -> int:
        return hash(self._contents("key", "compare it in an `if`, or keep the table in a tensor").item())

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._contents("array", "use tj's functions in place of numpy's"), dtype)

    def __format__(self, spec: str) -> str:
        fix = "pass it, or the f-string, straight to `print` in a kernel or in a helper decorated with @tj.function"
        return format_array(self._contents("string", fix), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        contents = f" {self}" if isinstance(self.value, Concrete) else ""
        return f"<{describe(self)}{contents}>"

    def check_is_condition(self) -> None:
        if self.shape:
            raise CompileError(
                f"a condition must be a scalar, got {describe(self)}",
                fix="reduce it with .any() or .all(), or work element by element with tj.where, &, | and ~",
            )

    def _contents(self, use: str, fix: str) -> np.ndarray:
        """Only the reference has them."""
        if isinstance(self.value, Concrete):
            return self.value.data
        current = active()
        if isinstance(current, Tracer) and current.missing_source:
            fix = current.missing_source
        raise CompileError(f"a run-time value cannot be used as a Python {use}", fix=fix)


Scalar: TypeAlias = Tile  # of rank 0: a size, an origin, or a number that the kernel is given or reads
Index: TypeAlias = Tile | int  # an integer, at run time or as a constant
TileLike: TypeAlias = Tile | float | np.number | np.bool_
Position: TypeAlias = Index | Sequence[Index]  # one for each axis; a bare one will do for rank 1
Operand: TypeAlias = Tile | Number  # a `TileLike` that has been checked


def unpacked(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Lets `f(2, 3)` mean `f((2, 3))`."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def format_array(array: np.ndarray, spec: str) -> str:
    """How a tile prints, in the reference and from the GPU alike."""
    if array.dtype.name.startswith(("bfloat16", "float4", "float8", "float16")):
        array = array.astype(np.float32)
    elif array.dtype.name in ("int4", "uint4"):
        array = array.astype(np.int8)
    if not spec:
        return str(array)
    if not array.ndim:
        return format(array.item(), spec)
    formatter: Any = {"all": lambda element: format(element.item(), spec)}
    return np.array2string(array, formatter=formatter)


def describe(x: object) -> str:
    """A few words for an error message."""
    if isinstance(x, Tile):
        return f"{x.dtype} tile of shape {x.shape}" if x.shape else f"run-time {x.dtype} scalar"
    if x is None or isinstance(x, str | DType) or as_number(x) is not None:
        return repr(x)
    if isinstance(x, tuple | list):
        return f"{type(x).__name__} of length {len(x)}"
    is_in_memory = type(x).__module__ in ("tmajit.language.tensor", "tmajit.language.byte_views")
    return repr(x) if is_in_memory else type(x).__name__
