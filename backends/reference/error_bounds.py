"""Follows a run of the reference, and bounds for each element how far a correct kernel may be from it.

Each float op passes on the errors of its operands and adds its own, in proportion to the absolute values of that
element's terms. Where no rule says how an error spreads, the bound is infinite.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from tmajit.backends.reference.arithmetic import ELEMENTWISE, Array, is_float
from tmajit.backends.reference.evaluator import OBSERVER, Concrete, contents, evaluate, with_scales
from tmajit.backends.reference.memory import Patches, Pointer, Strided, View, tile_coordinates
from tmajit.ir.builder import Operand
from tmajit.ir.core import Op
from tmajit.ir.dtypes import float64
from tmajit.ir.types import Tile

_MOVES = ("assume", "broadcast", "reshape", "transpose", "slice", "concat")
_ROUNDED_ONCE = ("add", "sub", "mul", "neg", "abs", "min", "max", "select", "cast")
_EXACT = np.zeros(())


class ErrorBounds:
    """`tolerance` is the relative error of a sum, a dot or a math function, beyond its rounding."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self._stored: dict[str, Pointer] = {}  # by argument, the error of each element in memory
        self._written: dict[str, Array] = {}  # and that memory

    @contextmanager
    def following(self) -> Iterator[None]:
        token = OBSERVER.set(self._follow)
        try:
            yield
        finally:
            OBSERVER.reset(token)

    def of_array(self, array: Array) -> Array:
        """For an argument, or a view of an allocation."""
        for name, memory in self._written.items():
            first = (array.ctypes.data - memory.ctypes.data) // array.itemsize
            if 0 <= first < len(memory):
                stored, strides = self._stored[name], [stride // array.itemsize for stride in array.strides]
                placed = Strided(stored, first - stored.first, array.shape, strides)
                return stored.memory[placed.locate(np.indices(array.shape, sparse=True))[0]]
        return _EXACT

    def _follow(self, op: Op, operands: Sequence[Operand]) -> None:
        inputs = [contents(item) for item in operands]
        errors = [item.error if isinstance(item, Concrete) and item.error is not None else _EXACT for item in operands]
        if op.name in ("store", "scatter", "put", "atomic"):
            self._write(op, inputs[0], inputs[1], errors[1], inputs[2:])
        for result in op.results:
            if isinstance(result, Concrete) and isinstance(result.type, Tile):
                error = self._passed_on(op, inputs, errors)
                if is_float(result.data) and op.name in _ROUNDED_ONCE:
                    error = error + _rounding(result.data)
                elif is_float(result.data) and op.name in ELEMENTWISE:
                    error = error + self._own_error(result.data)
                result.error = np.broadcast_to(np.where(np.isnan(error), np.inf, error), result.shape)

    def _own_error(self, terms: Array) -> Array:
        flushed = float(ml_dtypes.finfo(terms.dtype).tiny)  # as by the math functions
        return self.tolerance * _magnitude(terms) + _rounding(terms) + flushed

    def _passed_on(self, op: Op, inputs: list[Any], errors: list[Array]) -> Array:
        name, type_ = op.name, Tile(op.results[0].shape, float64)
        if name in ("load", "gather", "take"):
            return evaluate(name, [self._shadow(inputs[0]), *inputs[1:]], op.attrs | {"fill": 0}, type_)
        if name == "atomic":
            return np.asarray(np.inf)
        if not any(is_float(x) or error.any() for x, error in zip(inputs, errors, strict=True)):
            return _EXACT
        if name in _MOVES or (name == "reduce" and op["op"] != "add"):
            return evaluate(name, errors, op.attrs | {"op": "max"}, type_)
        if name == "lookup":
            return np.where(errors[1] > 0, np.inf, evaluate(name, [errors[0], inputs[1]], op.attrs, type_))
        if name in ("reduce", "scan") and is_float(inputs[0]):
            return evaluate(name, [errors[0] + self._own_error(inputs[0])], op.attrs, type_)
        if name == "dot" and is_float(inputs[2]):
            if any(error.any() for error in errors[3:]):
                return np.asarray(np.inf)
            a, b = map(_magnitude, with_scales(inputs[0], inputs[1], inputs[3:], op.attrs))
            (a_error, b_error), acc_error = with_scales(errors[0], errors[1], inputs[3:], op.attrs), errors[2]
            spread = (a_error + self.tolerance * a) @ b + (a + a_error) @ b_error
            return spread + acc_error + self._own_error(inputs[2]) + self._own_error(contents(op.result))
        if not any(error.any() for error in errors):
            return _EXACT
        if name == "cast" and op.result.dtype.is_float:
            return errors[0]
        if name in ELEMENTWISE and (is_float(inputs[-1]) or name == "select"):
            return _spread(name, inputs, errors)
        return np.asarray(np.inf)

    def _write(self, op: Op, view: View, tile: Array, error: Array, at: Sequence[Array]) -> None:
        reduce = op.attrs.get("op" if op.name == "atomic" else "reduce")
        coordinates = tile_coordinates(at, op.attrs.get("axes", ()), tile.shape)
        if reduce == "add" and is_float(tile):
            error = error + self._own_error(tile) + self._own_error(view.read(coordinates, np.zeros_like(tile)))
        combined = reduce if reduce in (None, "exchange", "add") else "max"
        self._shadow(view).write(coordinates, np.broadcast_to(error, tile.shape), combined)

    def _shadow(self, view: View) -> View:
        """The same view, of the errors."""
        tensor, pointer = view.tensor, view.tensor.pointer
        if pointer.name not in self._stored:
            self._stored[pointer.name] = replace(pointer, memory=np.zeros(len(pointer.memory)))
            self._written[pointer.name] = pointer.memory
        stored = self._stored[pointer.name]
        if isinstance(tensor, Patches):
            return replace(view, tensor=replace(tensor, image=replace(tensor.image, pointer=stored)))
        return replace(view, tensor=replace(tensor, pointer=stored))


def _magnitude(x: Array) -> Array:
    """An infinity, such as a masked score, is exact."""
    return np.where(np.isfinite(x), np.abs(x.astype(np.float64)), 0)


def _rounding(x: Array) -> Array:
    limits = ml_dtypes.finfo(x.dtype)
    return np.maximum(float(limits.eps) * _magnitude(x), float(limits.smallest_subnormal))


def _spread(name: str, inputs: list[Array], errors: list[Array]) -> Array:
    """The most that an elementwise result moves when each operand is at either end of its range, or in the middle."""
    centres = [x.astype(np.float64) for x in inputs]
    ranges = [(x, x - error, x + error) if error.any() else (x,) for x, error in zip(centres, errors, strict=True)]
    first, *others = (np.asarray(ELEMENTWISE[name](*corner), np.float64) for corner in itertools.product(*ranges))
    return np.max([np.where(other == first, 0, np.abs(other - first)) for other in others], axis=0)
