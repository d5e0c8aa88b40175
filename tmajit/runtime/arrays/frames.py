"""Packs a call's arguments into the frame that the native launcher reads."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tmajit.backends.host import frames
from tmajit.backends.host.code import packed
from tmajit.language.core.argument_classes import ArgumentClass, TensorClass
from tmajit.runtime.arrays import dlpack
from tmajit.runtime.arrays.array import Argument, Array, Framework, Layout, StreamSource

_address = struct.Struct("Q").pack
_integer = struct.Struct("qQ").pack
_real = struct.Struct("dQ").pack
_NONE = _integer(0, frames.NONE)
_SCALAR_TAGS = {"bool": frames.BOOL, "int": frames.INT, "float": frames.FLOAT}


def tag_of(class_: ArgumentClass) -> int:
    if isinstance(class_, TensorClass):
        return frames.array_tag(dlpack.dtype_word(class_.dtype), class_.rank)
    return frames.NONE if class_ is None else _SCALAR_TAGS[class_.kind]


class Place(NamedTuple):
    """What decides how a launch is queued, of an array's layout."""

    device: int | None
    framework: Framework | None
    stream: StreamSource | None
    needs_wait: bool


@lru_cache(maxsize=256)
def _described(layout: Layout) -> tuple[bytes, Place]:
    tag = frames.array_tag(dlpack.dtype_word(layout.dtype), len(layout.shape))
    words = packed([tag if layout.read_only is None else tag | frames.READ_ONLY, *layout.shape, *layout.strides])
    return words, Place(layout.device, layout.framework, layout.stream, layout.needs_wait)


def frame_of(arguments: Sequence[Argument]) -> tuple[bytes, int, tuple[Place, ...]]:
    """With a hash of all but its addresses, and the place of each array."""
    frame, fixed, places = b"", [], []
    for argument in arguments:
        if type(argument) is Array:
            words, place = _described(argument[1])
            frame += _address(argument[0])
            places.append(place)
        elif type(argument) is float:
            words = _real(argument, frames.FLOAT)
        elif argument is None:
            words = _NONE
        else:
            words = _integer(argument, frames.BOOL if type(argument) is bool else frames.INT)
        frame += words
        fixed.append(words)
    return frame, hash(tuple(fixed)), tuple(places)
