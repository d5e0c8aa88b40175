"""What each op demands of its operands, attributes and results. An op with no rule here gets only generic checks."""

import math
from collections.abc import Callable, Sequence

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op, Value
from tmajit.ir.ops import COMPARISONS, EVICTIONS, L2_PROMOTIONS, MATH, REDUCE_OPS
from tmajit.ir.printer import format_type
from tmajit.ir.tmem import M_TILE_ROWS
from tmajit.ir.types import BARRIER, CHANNEL, VARIABLE, Global, Handle, Shared, Tile, Type

Rule = Callable[[Op], None]

RULES: dict[str, Rule] = {}
BLOCK_COUNTS = {"tiles": 1, "for": 1, "while": 1, "if": 2, "role": 1, "elected": 1}


class Invalid(Exception):
    """The rule that the op being checked breaks."""


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _need(condition: object, rule: str) -> None:
    if not condition:
        raise Invalid(rule)


def _wrong(value: Value, wanted: str) -> Invalid:
    return Invalid(f"expected {wanted}, got {format_type(value.type)}")


def _tile(value: Value) -> Tile:
    if not isinstance(value.type, Tile):
        raise _wrong(value, "a tile or scalar")
    return value.type


def _shared(value: Value) -> Shared:
    if not isinstance(value.type, Shared):
        raise _wrong(value, "a shared buffer")
    return value.type


def _global(value: Value, kind: str) -> Global:
    if not isinstance(value.type, Global) or value.type.kind != kind:
        raise _wrong(value, f"a {kind}")
    return value.type


def _handle(value: Value, handle: Handle) -> None:
    if value.type != handle:
        raise _wrong(value, f"a {handle.kind}")


def _integers(values: Sequence[Value]) -> None:
    for value in values:
        type_ = value.type
        if not isinstance(type_, Tile) or type_.shape or not type_.dtype.is_integer:
            raise _wrong(value, "an integer scalar")


def _condition(value: Value) -> None:
    if _tile(value).shape or value.dtype is not dt.bool_:
        raise _wrong(value, "a bool scalar")


def _same_types(got: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    if [value.type for value in got] != [value.type for value in wanted]:
        expected, found = (", ".join(format_type(value.type) for value in values) for values in (wanted, got))
        raise Invalid(f"expected {what} of ({expected}), got ({found})")


def _choice(op: Op, key: str, allowed: Sequence[object]) -> None:
    if key in op.attrs and op[key] not in allowed:
        raise Invalid(f"{key} is one of {allowed}, got {op[key]!r}")


# Elementwise ops


_WIDE_FLOATS = (dt.float32, dt.float64)
_NUMBERS = dt.INTEGERS + _WIDE_FLOATS


def _alike(op: Op) -> Tile:
    """Checks that operands are spread like the result, whose type it returns."""
    result = _tile(op.result)
    for operand in op.operands:
        type_ = _tile(operand)
        _need(type_.shape == result.shape, "operands must have the result's shape")
        _need(type_.layout is result.layout or type_.layout == result.layout, "operands must have the result's layout")
    return result


def _arithmetic(names: str, arity: int, dtypes: Sequence[dt.DType]) -> None:
    allowed = frozenset(dtypes)

    @_rule(names)
    def check(op: Op) -> None:
        result = _alike(op)
        if len(op.operands) != arity:
            raise Invalid(f"expected {arity} operands, got {len(op.operands)}")
        dtype = op.operands[0].dtype
        if dtype not in allowed:
            raise Invalid(f"expected one of {', '.join(item.name for item in dtypes)}, got {dtype}")
        for operand in op.operands[1:]:
            _need(operand.dtype is dtype, "operands must have one dtype")
        _need(result.dtype is (dt.bool_ if op.name in COMPARISONS else dtype), "the result has the wrong dtype")


_arithmetic("add sub mul min max lt le", 2, _NUMBERS)
_arithmetic("eq ne", 2, (dt.bool_, *_NUMBERS))
_arithmetic("floordiv mod shl shr", 2, dt.INTEGERS)
_arithmetic("and or xor", 2, (dt.bool_, *dt.INTEGERS))
_arithmetic("not", 1, (dt.bool_, *dt.INTEGERS))
_arithmetic("neg abs", 1, _NUMBERS)
_arithmetic("assume", 1, dt.INTEGERS)
_arithmetic("div fmod", 2, _WIDE_FLOATS)
_arithmetic("fma", 3, _WIDE_FLOATS)
_arithmetic(" ".join(["floor ceil rint sqrt", *MATH]), 1, _WIDE_FLOATS)
_arithmetic("fast_exp2 fast_log2 fast_rcp fast_rsqrt fast_tanh", 1, (dt.float32,))


@_rule("select")
def _select(op: Op) -> None:
    result = _alike(op)
    condition, x, y = op.operands
    _need(condition.dtype is dt.bool_, "the condition must be bool")
    _need(x.dtype is y.dtype is result.dtype, "both arms must have the result's dtype")


@_rule("cast bitcast")
def _cast(op: Op) -> None:
    result = _alike(op)
    (x,) = op.operands
    _need(op.name == "cast" or x.dtype.bits == result.dtype.bits, "a bitcast keeps the width")


# Tiles


@_rule("const")
def _const(op: Op) -> None:
    dtype, value = _tile(op.result).dtype, op["value"]
    _need(not op.operands, "a constant has no operands")
    if dtype.is_float:
        _need(isinstance(value, float | int), "the value must be a number")
    else:
        least, most = dtype.limits
        _need(isinstance(value, int) and least <= value <= most, "the dtype must be able to hold the value")


@_rule("arange")
def _arange(op: Op) -> None:
    result = _tile(op.result)
    _need(not op.operands and len(result.shape) == 1 and result.dtype.is_integer, "expected a 1-D integer tile")


def _moved(op: Op) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes before and after an op that has one operand and keeps its dtype."""
    (x,) = op.operands
    _need(_tile(x).dtype is _tile(op.result).dtype, "the result must have the operand's dtype")
    return x.shape, op.result.shape


@_rule("broadcast")
def _broadcast(op: Op) -> None:
    old, new = _moved(op)
    fits = len(old) == len(new) and all(before in (1, after) for before, after in zip(old, new, strict=True))
    _need(not old or fits, "the operand is a scalar, or has the result's rank and extents equal or 1")


@_rule("reshape")
def _reshape(op: Op) -> None:
    old, new = _moved(op)
    _need(math.prod(old) == math.prod(new), "a reshape keeps the number of elements")


@_rule("transpose")
def _transpose(op: Op) -> None:
    old, new = _moved(op)
    _need(sorted(op["axes"]) == list(range(len(old))), "axes must be a permutation")
    _need(new == tuple(old[axis] for axis in op["axes"]), "the result must have the permuted shape")


def _inside(whole: Sequence[int], part: Sequence[int], start: Sequence[int], step: Sequence[int]) -> None:
    _need(len(whole) == len(part) == len(start) == len(step), "a slice has one start, step and extent per axis")
    for size, extent, first, stride in zip(whole, part, start, step, strict=True):
        _need(0 <= first < size and 0 <= first + (extent - 1) * stride < size, "the slice must lie inside its source")


@_rule("slice")
def _slice(op: Op) -> None:
    _inside(*_moved(op), op["start"], op["step"])


@_rule("concat")
def _concat(op: Op) -> None:
    result, axis = _tile(op.result), op["axis"]
    _need(0 <= axis < len(result.shape), "the axis must be one of the result's")
    for part in map(_tile, op.operands):
        widened = (*part.shape[:axis], result.shape[axis], *part.shape[axis + 1 :])
        _need(widened == result.shape and part.dtype is result.dtype, "parts may differ only along the axis")
    _need(sum(part.shape[axis] for part in op.operands) == result.shape[axis], "the parts must fill the result")


@_rule("pad")
def _pad(op: Op) -> None:
    _need(all(before <= after for before, after in zip(*_moved(op), strict=True)), "padding cannot shrink a tile")


@_rule("reduce scan")
def _reduce(op: Op) -> None:
    (old, new), axis = _moved(op), op["axis"]
    _need(0 <= axis < len(old), "the axis must be one of the operand's")
    _need(op.result.dtype.bits >= 32, "reductions and scans work on 32 or 64 bits")
    if op.name == "reduce":
        _need(op["op"] in ("add", "min", "max"), "op is add, min or max")
        _need(new == (*old[:axis], 1, *old[axis + 1 :]), "the result keeps the axis, with extent 1")
    else:
        _need(new == old, "a scan keeps the shape")


@_rule("bincount")
def _bincount(op: Op) -> None:
    _need(len(_moved(op)[1]) == 1 and op.result.dtype is dt.int32, "bincount makes a 1-D int32 tile of an int32 one")


@_rule("dot wgmma fma_dot")
def _dot(op: Op) -> None:
    a, b, acc = op.operands[:3]
    (m, k), (k_of_b, n) = a.shape, b.shape
    _need(k == k_of_b and _tile(acc).shape == (m, n), "expected shapes (M, K), (K, N) and (M, N)")
    _need(a.dtype is b.dtype or a.dtype.bits == b.dtype.bits == 8, "operands must have one dtype")
    _same_types(op.results, [acc], "a result")
    if op.name == "wgmma":
        _shared(b)


# Global memory


@_rule("arg num_sms block_index block_count cluster_rank warp_index thread_index resident_blocks")
def _scalar_source(op: Op) -> None:
    _need(not op.operands and not _tile(op.result).shape, "expected no operands and a scalar result")


@_rule("pointer")
def _pointer(op: Op) -> None:
    _global(op.result, "pointer")


@_rule("tensor")
def _tensor(op: Op) -> None:
    result = _global(op.result, "tensor")
    _global(op.operands[0], "pointer")
    _need(len(op.operands) == 2 + 2 * result.rank, "expected an offset, and a size and a stride per axis")
    _integers(op.operands[1:])


@_rule("im2col")
def _im2col(op: Op) -> None:
    source, result = _global(op.operands[0], "tensor"), _global(op.result, "tensor")
    _need(result.rank == 3 and result.dtype is source.dtype, "the result has rank 3 and the source's dtype")
    for key in ("window", "stride", "padding", "dilation"):
        _need(len(op[key]) == source.rank - 2, "expected one setting per spatial axis")
    _integers(op.operands[1:])


@_rule("view")
def _view(op: Op) -> None:
    tensor, result = _global(op.operands[0], "tensor"), _global(op.result, "view")
    _need((result.dtype, result.rank) == (tensor.dtype, tensor.rank), "a view has its tensor's dtype and rank")
    _need(len(op.operands) == 1 + 2 * tensor.rank, "expected two bounds per axis")
    _integers(op.operands[1:])


def _access(op: Op, tile: Tile | Shared, at: Sequence[Value]) -> None:
    view = _global(op.operands[0], "view")
    _need(tile.dtype is view.dtype, "the tile must have the view's dtype")
    _need(len(at) == view.rank, "expected one coordinate per axis of the view")
    _choice(op, "reduce", REDUCE_OPS)
    _choice(op, "evict", EVICTIONS)
    _choice(op, "l2_promotion", L2_PROMOTIONS)


def _tile_and_coordinates(op: Op) -> tuple[Tile, list[Value]]:
    if op.name in ("load", "gather", "take"):
        _need(isinstance(op["fill"], int | float), "fill must be a number")
        return _tile(op.result), op.operands[1:]
    if op.name == "atomic":
        _need(op["op"] in (*REDUCE_OPS, "exchange"), "op is a reduce op or exchange")
        _same_types(op.results, op.operands[1:2], "a result")
    else:
        _need(not op.results, "this op has no results")
    return _tile(op.operands[1]), op.operands[2:]


@_rule("load store gather scatter")
def _boxed_access(op: Op) -> None:
    tile, at = _tile_and_coordinates(op)
    _access(op, tile, at)
    axes = op["axes"]
    _need(len(axes) == len(set(axes)) == len(tile.shape), "expected a distinct tensor axis per axis of the tile")
    _need(all(0 <= axis < len(at) for axis in axes), "axes must be the tensor's")
    if op.name in ("gather", "scatter"):
        rows = _tile(at.pop(axes[0]))
        _need(len(tile.shape) == 2 and rows.dtype.is_integer, "expected a 2-D tile and integer rows")
        # The layout pass may turn the rows into a column, or a whole tile, that lies like the data.
        _need(rows.shape in (tile.shape[:1], (tile.shape[0], 1), tile.shape), "expected one coordinate per row")
    _integers(at)


@_rule("take put atomic")
def _elementwise_access(op: Op) -> None:
    tile, at = _tile_and_coordinates(op)
    _access(op, tile, at)
    for index in map(_tile, at):
        _need(index.dtype.is_integer and index.shape in ((), tile.shape), "a coordinate is a scalar or like the tile")


@_rule("require")
def _require(op: Op) -> None:
    _condition(op.operands[0])
    _need(isinstance(op["message"], str), "the message must be text")


# Control


@_rule("tiles")
def _tiles(op: Op) -> None:
    (body,) = op.blocks
    _integers(op.operands + body.args)
    _need(len(op.operands) == len(op["steps"]) == len(body.args), "expected a step and an origin per extent")
    _need(not body.yielded and not op.results, "nothing is carried between tiles")


@_rule("for")
def _for(op: Op) -> None:
    start, stop, step, *initial = op.operands
    index, *carried = op.blocks[0].args
    _integers([start, stop, step, index])
    _need(step.constant is None or step.constant > 0, "the step must be positive")
    _same_types(carried, initial, "block arguments")
    _same_types(op.blocks[0].yielded, initial, "a yield")
    _same_types(op.results, initial, "results")


@_rule("while")
def _while(op: Op) -> None:
    condition, *initial = op.operands
    _condition(condition)
    _same_types(op.blocks[0].args, initial, "block arguments")
    _same_types(op.blocks[0].yielded, op.operands, "a yield")
    _same_types(op.results, initial, "results")


@_rule("if")
def _if(op: Op) -> None:
    (condition,) = op.operands
    _condition(condition)
    for block in op.blocks:
        _need(not block.args, "a branch takes no arguments")
        _same_types(block.yielded, op.results, "a yield")


@_rule("role elected")
def _region(op: Op) -> None:
    _need(not op.blocks[0].args, "the block takes no arguments")
    _same_types(op.blocks[0].yielded, op.results, "a yield")
    _need(op.name != "role" or op["warps"] > 0, "a role has at least one warp")


# The explicit level. Passes may append operands and attributes to these ops, so only what leads is checked.


def _leading(names: str, *kinds: Type | type | str, result: Type | type | str | None = None) -> None:
    """A kind is a handle, the class `Shared` or `Tile`, `int` for an integer scalar, or a kind of `Global`."""

    def check_kind(value: Value, kind: Type | type | str) -> None:
        if isinstance(kind, Handle):
            _handle(value, kind)
        elif isinstance(kind, str):
            _global(value, kind)
        elif kind is int:
            _integers([value])
        elif kind is Shared:
            _shared(value)
        else:
            _tile(value)

    @_rule(names)
    def check(op: Op) -> None:
        for position, kind in enumerate(kinds):
            check_kind(op.operands[position], kind)
        if result is not None:
            check_kind(op.result, result)


_leading("grid", int, int, int)
_leading("variable", Tile, result=VARIABLE)
_leading("get", VARIABLE, result=Tile)
_leading("set", VARIABLE, Tile)
_leading("shared", result=Shared)
_leading("barrier", result=BARRIER)
_leading("advance", Shared, int, result=Shared)
_leading("shared_load", Shared, result=Tile)
_leading("shared_store shared_count", Shared, Tile)
_leading("barrier_arrive", BARRIER)
_leading("barrier_expect", BARRIER, int)
_leading("barrier_wait", BARRIER, Tile)
_leading("channel", result=CHANNEL)
_leading("acquire wait", CHANNEL, result=int)
_leading("channel_barrier", CHANNEL, int, result=BARRIER)
_leading("publish release", CHANNEL, int)
_leading("tensor_map", "tensor", result="map")
_leading("tma_load", "map", Shared, BARRIER, int, int)
_leading("tma_store", "map", Shared, int)
_leading("tma_prefetch", "map")
_leading("tmem tmem_base", result=int)
_leading("tmem_load", int, Tile, result=Tile)
_leading("tmem_store tcgen05_st", int, Tile)
_leading("tcgen05_ld tmem_free", int)
_leading("tcgen05_commit", BARRIER)
_leading("thread_copy", "view", Shared)


@_rule("slot")
def _slot(op: Op) -> None:
    ring, index = op.operands
    _need(isinstance(ring.type, Shared | Handle), "expected a shared buffer or a barrier")
    _integers([index])
    _same_types(op.results, [ring], "a result")


@_rule("tcgen05_mma")
def _tcgen05_mma(op: Op) -> None:
    address, a, b, accumulate = op.operands
    _integers([address] if isinstance(a.type, Shared) else [address, a])
    _need(a.shape in ((), (op["rows"], _shared(b).shape[0])), "expected shapes (rows, K) and (K, N)")
    _need(op["rows"] % M_TILE_ROWS == 0, f"rows must be a multiple of {M_TILE_ROWS}")
    _condition(accumulate)


@_rule("wgmma_wait")
def _wgmma_wait(op: Op) -> None:
    _need(op["pending"] >= 0, "pending cannot be negative")
    _same_types(op.results, op.operands[: len(op.results)], "results")
