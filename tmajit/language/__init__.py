"""The tile language: its tracer and its public functions."""

# `tile` and `tensor` each close a cycle of imports with the modules that implement their methods, so they go first.
from tmajit.language.tile import Tile  # isort: skip
from tmajit.language.tensor import Tensor  # isort: skip

from tmajit.ir.dtypes import (
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tmajit.language.control import require
from tmajit.language.elementwise import (
    abs,
    cdiv,
    ceil,
    clip,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    next_power_of_2,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from tmajit.language.entry import reference as reference
from tmajit.language.entry import trace as trace
from tmajit.language.functions import function
from tmajit.language.groups import ragged
from tmajit.language.iteration import tiles, unroll
from tmajit.language.launch import num_sms, static
from tmajit.language.memory import atomic, gather, load, put, scatter, store, take
from tmajit.language.reductions import bincount, dot
from tmajit.language.restride import im2col
from tmajit.language.shapes import arange, broadcast_to, concatenate, full, stack, zeros

bool = bool_

__all__ = [
    "Tensor",
    "Tile",
    "abs",
    "arange",
    "atomic",
    "bfloat16",
    "bincount",
    "bool",
    "bool_",
    "broadcast_to",
    "cdiv",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "dot",
    "erf",
    "exp",
    "exp2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "floor",
    "fma",
    "full",
    "function",
    "gather",
    "im2col",
    "int8",
    "int16",
    "int32",
    "int64",
    "isnan",
    "load",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "next_power_of_2",
    "num_sms",
    "put",
    "ragged",
    "require",
    "rint",
    "rsqrt",
    "scatter",
    "sigmoid",
    "sin",
    "sqrt",
    "stack",
    "static",
    "store",
    "take",
    "tanh",
    "tiles",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "where",
    "zeros",
]
