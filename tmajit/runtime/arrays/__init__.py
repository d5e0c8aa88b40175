"""Arrays of every framework, read into one form."""

from tmajit.runtime.arrays.array import (
    Argument,
    Array,
    ArrayLike,
    GradientError,
    StreamSource,
    TensorSpec,
    as_dtype,
    fixed_stream,
    layout_of,
    stand_in,
)

__all__ = [
    "Argument",
    "Array",
    "ArrayLike",
    "GradientError",
    "StreamSource",
    "TensorSpec",
    "as_dtype",
    "fixed_stream",
    "layout_of",
    "stand_in",
]
