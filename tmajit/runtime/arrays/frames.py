"""Packs a call's arguments into the frame that the native launcher reads."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from tmajit.backends.host import frames
from tmajit.backends.host.code import packed
from tmajit.language.core.argument_classes import ArgumentClass, TensorClass
from tmajit.runtime.arrays import dlpack
from tmajit.runtime.arrays.array import Argument, Array, Layout

_address = struct.Struct("Q").pack
_integer = struct.Struct("qQ").pack
_real = struct.Struct("dQ").pack
_SCALAR_TAGS = {"bool": frames.BOOL, "int": frames.INT, "float": frames.FLOAT}


def tag_of(class_: ArgumentClass) -> int:
    if isinstance(class_, TensorClass):
        return frames.array_tag(dlpack.dtype_word(class_.dtype), class_.rank)
    return frames.NONE if class_ is None else _SCALAR_TAGS[class_.kind]


@lru_cache(maxsize=256)
def _words(layout: Layout) -> bytes:
    tag = frames.array_tag(dlpack.dtype_word(layout.dtype), len(layout.shape))
    return packed([tag if layout.read_only is None else tag | frames.READ_ONLY, *layout.shape, *layout.strides])


def frame_of(arguments: Sequence[Argument]) -> tuple[bytes, list[Layout]]:
    """With the layout of each array."""
    parts, layouts = [], []
    for argument in arguments:
        if type(argument) is Array:
            parts.append(_address(argument.address) + _words(argument.layout))
            layouts.append(argument.layout)
        elif type(argument) is float:
            parts.append(_real(argument, frames.FLOAT))
        elif argument is None:
            parts.append(_integer(0, frames.NONE))
        else:
            parts.append(_integer(argument, frames.BOOL if type(argument) is bool else frames.INT))
    return b"".join(parts), layouts
