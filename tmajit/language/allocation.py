"""Tensors that a kernel makes for itself, and the tensors of a trace's arguments."""

from collections.abc import Sequence

import numpy as np

from tmajit.backends.reference import Evaluator
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Block, Op, Value
from tmajit.ir.dtypes import NIBBLES
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.host_program import Allocation
from tmajit.ir.types import Global, scalar
from tmajit.language.core.argument_classes import ALIGNMENT, MAX_FORWARD_STRIDE, SMALL, TensorClass, general_class
from tmajit.language.core.class_steps import ArrayTerms
from tmajit.language.core.context import builder, tracer, unobserved, user_location
from tmajit.language.core.host_values import check_at_top_level, host_values
from tmajit.language.core.operands import as_index, as_operand, as_tuple, convert, index_value
from tmajit.language.core.promotion import DTypeLike, Intent, as_dtype
from tmajit.language.core.tile import Index, Tile, TileLike, describe
from tmajit.language.memory import store
from tmajit.language.shapes import broadcast_to
from tmajit.language.tensor import Storage, Tensor, product

_MOST_BYTES = 2.0**47
_FILLED_BYTES = 8192  # by one tile
_GARBAGE = 0xFF  # a NaN in every float format
_NEGATIVE = "tj.allocate got a negative size"
_TOO_LARGE = "tj.allocate got more bytes than any memory holds"
_FIX = "check the arguments that its shape comes from"


class Fills(set[Op]):
    """One trace's loops that fill allocations. The caller's schedule is not meant for them."""


def integer_field(index: int, field: str, **facts: int | None) -> Tile:
    value = builder().value("arg", [], scalar(dt.int64), index=index, field=field, **facts)
    return Tile(value, weak=True, intent=Intent.EXACT if field == "size" else Intent.BITS)


def argument_tensor(index: int, name: str, class_: TensorClass, shape: Sequence[object] = ()) -> Tensor:
    """The sizes that are ints in `shape` stay constants."""
    itemsize = class_.dtype.itemsize
    align = ALIGNMENT if class_.aligned else itemsize
    pointer = builder().value(
        "pointer", [], Global("pointer", class_.dtype), index=index, name=name, align=align, group=class_.group
    )
    # An empty tensor has few elements however long its other axes are.
    longest = None if class_.empty or class_.size_class == "huge" else SMALL
    lo, hi = (1, MAX_FORWARD_STRIDE // itemsize) if class_.forward else (None, None)
    sizes: list[Index] = []
    strides: list[Index] = []
    for axis, known in enumerate(shape or [None] * class_.rank):
        is_unit = axis == class_.unit_axis
        multiple = ALIGNMENT // itemsize if (class_.rows_aligned if is_unit else class_.aligned) else None
        facts = {"lo": 0 if class_.empty else 1, "hi": longest, "multiple": multiple if is_unit else None}
        sizes.append(known if isinstance(known, int) else integer_field(index, "size", axis=axis, **facts))
        strides.append(1 if is_unit else integer_field(index, "stride", axis=axis, lo=lo, hi=hi, multiple=multiple))
    small = class_.size_class == "small" and not class_.empty
    return Tensor.whole(Storage.strided(name, pointer, 0, sizes, strides, small=small, nonempty=not class_.empty))


def hidden_tensor(name: str, array: ArrayTerms) -> Tensor:
    """To the device kernels it is one more argument, with a class like any other."""
    host = host_values()
    index = host.arity + 1 + len(host.tensors)
    class_, host.tensors[index] = host.classify(array, host.group_of(array.buffer))
    host.names[index] = name
    tensor = argument_tensor(index, name, class_, [size.constant for size in array.sizes])
    if array.view == host.allocations[array.buffer - host.arity].view:
        host.whole_allocations.add(tensor.storage.value)
    return tensor


@unobserved
def allocate(shape: Index | Sequence[Index], dtype: DTypeLike, *, fill: TileLike | None = None) -> Tensor:
    """A new row-major tensor, from the framework of the call's first array. Without `fill`, it holds anything.

    It stands outside `tj.tiles`. Its sizes may depend on sizes and number arguments. If it is not returned, it is a
    workspace of this call alone.
    """
    sizes, element_type = [as_index(size, "a size") for size in as_tuple(shape)], as_dtype(dtype)
    if element_type in NIBBLES:
        raise CompileError(
            f"a tensor cannot be allocated as {element_type}",
            fix=f"allocate uint8 with half of the last size, and write to its .view(tj.{element_type})",
        )
    if isinstance(fill, Tile) and fill.shape:
        raise CompileError(f"`fill` is a number or a scalar, got {describe(fill)}", fix="store the tile in a loop")
    b = builder()
    if isinstance(b, Evaluator):
        return _on_numpy(b, sizes, element_type, fill)
    host = check_at_top_level("tj.allocate")
    steps, where = host.steps, user_location()
    terms = [host.needed(each if isinstance(each, int) else index_value(each), "an allocation") for each in sizes]
    host.lift_requirements()
    strides, nbytes = [steps.term(1)], steps.term(float(element_type.itemsize))
    for size in reversed(terms):
        steps.add("require", size >= 0, message=f"{_NEGATIVE} ({where})", fix=_FIX)
        strides.insert(0, strides[0] * size.max(1))
        nbytes = steps.add("fmul", nbytes, steps.add("to_float", size.max(1)))
    steps.add("require", steps.add("fle", nbytes, _MOST_BYTES), message=f"{_TOO_LARGE} ({where})", fix=_FIX)
    buffer = host.arity + len(host.allocations)
    array = ArrayTerms(buffer, element_type, steps.term(0), tuple(terms), tuple(strides[1:]))
    name = f"allocation of line {where.line}"
    host.allocations.append(Allocation(name, array.view))
    if fill is not None:
        count = steps.term(1)
        for size in terms:
            count = count * size
        _fill(hidden_tensor(name, array._replace(sizes=(count,), strides=(steps.term(1),))), fill)
    return hidden_tensor(name, array)


def _fill(flat: Tensor, fill: TileLike) -> None:
    b, step = tracer(), _FILLED_BYTES // flat.dtype.itemsize
    extent = index_value(flat.shape[0])
    with b.inside(Block([Value(scalar(dt.int64))])) as block:
        store(flat, Tile(block.args[0], weak=True), broadcast_to(Tile(convert(as_operand(fill), flat.dtype)), (step,)))
        b.op("yield")
    b.part(Fills).add(b.op("tiles", [extent], [], [block], steps=(step,)))


def _on_numpy(b: Evaluator, sizes: list[Index], dtype: dt.DType, fill: TileLike | None) -> Tensor:
    shape = [int(size) for size in sizes]
    if min(shape, default=0) < 0:
        raise ArgumentError(_NEGATIVE, fix=_FIX)
    if product([max(size, 1) for size in shape]) * dtype.itemsize > _MOST_BYTES:
        raise ArgumentError(_TOO_LARGE, fix=_FIX)
    array = np.empty(shape, dtype.dtype)
    array.reshape(-1).view(np.uint8)[:] = _GARBAGE if dtype is not dt.bool_ else 1
    if fill is not None:
        array[...] = np.asarray(Tile(convert(as_operand(fill), dtype)))
    b.arguments.append(array)
    index = len(b.arguments) - 1
    return argument_tensor(index, f"allocation {index}", general_class(dtype, len(shape)), sizes)
