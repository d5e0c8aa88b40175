"""A builder that runs each op at once, instead of recording it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from tmajit.backends.reference.arithmetic import ELEMENTWISE, Array, cast, extreme_along, is_float, philox
from tmajit.backends.reference.memory import Patches, Pointer, Strided, View, tile_coordinates
from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.ops import OPS
from tmajit.ir.types import Global, Tile, Type

# Is told of each op that has run, with its operands.
OBSERVER: ContextVar[Callable[[Op, Sequence[Operand]], None] | None] = ContextVar("observer", default=None)


@dataclass(eq=False, repr=False, slots=True)
class Concrete(Value):
    """A value with its contents: an array for a tile or scalar."""

    data: Any = None
    error: Array | None = None  # set by `ErrorBounds`


class Evaluator(Builder):
    """`arguments` are numpy arrays and Python numbers. Control flow is left to the caller.

    `before_write` is told the name of each argument that is about to be written.
    """

    def __init__(self, arguments: Sequence[Any], sms: int, before_write: Callable[[str], None] | None = None) -> None:
        super().__init__(Block())
        self.arguments = list(arguments)  # and after them, what the kernel allocates
        self.has_float64_array = any(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in arguments)
        self.sms = sms
        self.before_write = before_write

    def op(
        self,
        name: str,
        operands: Sequence[Operand] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        /,
        **attrs: Any,
    ) -> Op:
        inputs = [contents(item) for item in operands]
        type_ = types[0] if types else None
        if self.before_write and OPS[name].writes == "global" and isinstance(inputs[0], View):
            self.before_write(inputs[0].tensor.pointer.name)
        with np.errstate(all="ignore"):
            if name in ("arg", "pointer", "num_sms"):
                results = [self._from_call(name, attrs, type_)]
            elif name == "sort":
                order = np.flip(np.lexsort(inputs[::-1], attrs["axis"]), attrs["axis"])
                results = [np.take_along_axis(word, order, attrs["axis"]) for word in inputs]
            else:
                results = [evaluate(name, inputs, attrs, type_)]
            op = Op(name, [], attrs, [Concrete(each, None, data) for each, data in zip(types, results, strict=False)])
            if observer := OBSERVER.get():
                observer(op, operands)
        return op

    def _from_call(self, name: str, attrs: dict[str, Any], type_: Type | None) -> Any:
        if name == "num_sms":
            return np.asarray(self.sms, np.int64)
        argument = self.arguments[attrs["index"]]
        if name == "pointer":
            return Pointer.to(argument, attrs["name"])
        if attrs["field"] == "size":
            argument = argument.shape[attrs["axis"]]
        elif attrs["field"] == "stride":
            argument = argument.strides[attrs["axis"]] // argument.itemsize
        assert isinstance(type_, Tile)
        return np.asarray(argument, type_.dtype.dtype)


def contents(operand: Operand) -> Any:
    if not isinstance(operand, Value):
        return np.asarray(operand, np.int64)
    if not isinstance(operand, Concrete):
        raise CompileError("this value was made while another kernel was traced", fix="compute it in this kernel")
    return operand.data


def evaluate(name: str, inputs: Sequence[Any], attrs: dict[str, Any], type_: Type | None) -> Any:
    """The result of one op without blocks."""
    if isinstance(type_, Tile):
        return np.asarray(_tile(name, inputs, attrs, type_)).astype(type_.dtype.dtype, copy=False)
    if isinstance(type_, Global):
        return _tensor(name, inputs[0], [int(number) for number in inputs[1:]], attrs)
    if name == "require":
        if not inputs[0]:
            raise ArgumentError(attrs["message"])
    elif name in ("store", "scatter", "put"):
        view, tile, *at = inputs
        view.write(tile_coordinates(at, attrs.get("axes", ()), tile.shape), tile, attrs.get("reduce"))
    else:
        raise _unsupported(name)
    return None


def _tile(name: str, inputs: Sequence[Any], attrs: dict[str, Any], type_: Tile) -> Array:
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](*inputs)
    shape, dtype = type_.shape, type_.dtype.dtype
    match name, inputs:
        case "const", []:
            return np.full(shape, attrs["value"], dtype)
        case "arange", []:
            return np.arange(shape[0])
        case "assume", [x]:
            return x
        case "cast", [x]:
            return cast(x, type_.dtype)
        case "bitcast", [x]:
            return x.view(dtype)
        case "philox", words:
            return philox(words[:4], words[4:])[attrs["word"]]
        case "broadcast", [x]:
            return np.broadcast_to(x, shape)
        case "reshape", [x]:
            return x.reshape(shape)
        case "transpose", [x]:
            return x.transpose(attrs["axes"])
        case "slice", [x]:
            ranges = zip(attrs["start"], attrs["step"], shape, strict=True)
            return x[np.ix_(*(start + step * np.arange(count) for start, step, count in ranges))]
        case "concat", parts:
            return np.concatenate(parts, attrs["axis"])
        case "reduce", [x] if attrs["op"] == "add":
            return np.sum(_widest(x), attrs["axis"], keepdims=True, initial=-0.0 if is_float(x) else 0)
        case "reduce", [x]:
            return extreme_along(attrs["op"], x, attrs["axis"])
        case "scan", [x]:
            return np.cumsum(_widest(x), attrs["axis"])
        case "bincount", [x]:
            return np.bincount(x[(x >= 0) & (x < shape[0])], minlength=shape[0])
        case "lookup", [table, indices]:
            return table[np.minimum(indices.astype(np.uint32), len(table) - 1)]
        case "unpack", [words]:
            along = np.ascontiguousarray(np.moveaxis(words, attrs["axis"], -1)).view(np.uint8)
            codes = np.stack([along & 0xF, along >> 4], -1).reshape(*along.shape[:-1], -1)
            return np.moveaxis(codes, -1, attrs["axis"]).view(dtype)
        case "pack", [nibbles]:
            codes = np.moveaxis(nibbles.view(np.uint8), attrs["axis"], -1)
            return np.moveaxis(codes[..., ::2] | codes[..., 1::2] << 4, -1, attrs["axis"])
        case "halve", [x]:
            if x % 2:
                raise CompileError(f"a tile of 4-bit values must start on a byte, got {x}", fix="use an even position")
            return x // 2
        case "dot", [a, b, acc, *scales]:
            a, b = with_scales(a, b, scales, attrs)
            return acc + _widest(a) @ _widest(b)
        case (("load" | "gather" | "take"), [view, *at]):
            return view.read(tile_coordinates(at, attrs.get("axes", ()), shape), np.full(shape, attrs["fill"], dtype))
        case "atomic", [view, value, *at]:
            return view.write(at, value, attrs["op"])
    raise _unsupported(name)


def with_scales(a: Array, b: Array, scales: Sequence[Array], attrs: dict[str, Any]) -> tuple[Array, Array]:
    """A dot's operands, each times its scales if it has any."""
    for side, factors in zip(attrs.get("scaled") or "", scales, strict=True):
        spread = np.abs(_widest(factors)).repeat(len(b) // factors.shape[1], axis=1)
        a, b = (_widest(a) * spread, b) if side == "a" else (a, _widest(b) * spread.T)
    return a, b


def _widest(x: Array) -> Array:
    """Sums have no fixed order, so the most useful oracle is the one that rounds least."""
    return x if x.dtype == np.uint64 else x.astype(np.float64 if is_float(x) else np.int64)


def _tensor(name: str, source: Any, numbers: list[int], attrs: dict[str, Any]) -> Strided | Patches | View:
    rank = len(numbers) // 2
    if name == "tensor":
        return Strided(source, numbers[0], numbers[1 : 1 + rank], numbers[1 + rank :])
    if name == "im2col":
        return Patches(source, numbers[:-1], attrs)
    if name == "view":
        return View(source, numbers[:rank], numbers[rank:])
    raise _unsupported(name)


def _unsupported(name: str) -> CompileError:
    return CompileError(
        f"`reference` runs tile programs, and `{name}` belongs to the explicit level",
        fix="call the kernel on host arrays, which runs it in the simulator",
    )
