"""`print` and `assert`, as ordinary writes to a hidden buffer that the host decodes.

A call in the kernel would make ptxas serialise its MMAs, and a trap would kill the CUDA context. The buffer holds int64
words: the number of words that prints have claimed, the number of failed asserts, the first failure's record, and then
the prints' records. A record is the number of its statement followed by its values; the text stays on the host.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tmajit.ir.core import Block
from tmajit.ir.dtypes import DType, float64, int64
from tmajit.ir.errors import CompileError, KernelFault, Location
from tmajit.ir.types import Global, scalar
from tmajit.language.core.argument_classes import ALIGNMENT, TensorClass
from tmajit.language.core.context import Tracer, is_tracing, tracer, user_location
from tmajit.language.core.operands import index_value
from tmajit.language.core.tile import Index, Tile, format_array
from tmajit.language.memory import put
from tmajit.language.shapes import arange, reshape
from tmajit.language.tensor import Storage, Tensor

WORDS = 2**18
PRINTED, FAILED = 0, 1  # the header's words
FAILURE_START = 2
PRINTS_START = 2048


class Formatted(NamedTuple):
    """A tile in a text, with its format specification."""

    tile: Tile
    spec: str


@dataclass(frozen=True)
class Text:
    """A string with run-time values in it."""

    pieces: tuple[str | Formatted, ...]


class Placeholder(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    spec: str


class Statement(NamedTuple):
    pieces: tuple[str | Placeholder, ...]
    loc: Location

    @property
    def words(self) -> int:
        return 1 + sum(math.prod(piece.shape) for piece in self.pieces if isinstance(piece, Placeholder))

    def render(self, words: np.ndarray) -> str:
        text = ""
        for piece in self.pieces:
            if isinstance(piece, str):
                text += piece
                continue
            count = math.prod(piece.shape)
            values = words[:count].view(np.float64) if piece.dtype.is_float else words[:count]
            text += format_array(values.astype(piece.dtype.dtype).reshape(piece.shape), piece.spec)
            words = words[count:]
        return text


@dataclass(frozen=True)
class LogReader:
    statements: tuple[Statement, ...]
    words: int = WORDS
    header_words: int = FAILURE_START

    def used_words(self, header: np.ndarray) -> int:
        if not (header[PRINTED] or header[FAILED]):
            return self.header_words
        return min(PRINTS_START + int(header[PRINTED]), self.words)

    def report(self, buffer: np.ndarray) -> None:
        position, claimed = PRINTS_START, PRINTS_START + int(buffer[PRINTED])
        end = min(claimed, self.words)
        while position < end and position + (statement := self.statements[buffer[position]]).words <= end:
            sys.stdout.write(statement.render(buffer[position + 1 :]))
            position += statement.words
        if claimed > self.words:
            print(f"tmajit: the print buffer is full; {claimed - position} more values were dropped", file=sys.stderr)
        if buffer[FAILED]:
            statement = self.statements[buffer[FAILURE_START]]
            others = f" (and {buffer[FAILED] - 1} more failures)" if buffer[FAILED] > 1 else ""
            raise KernelFault(statement.render(buffer[FAILURE_START + 1 :]) + others, loc=statement.loc)


class LogWriter:
    def __init__(self) -> None:
        self.statements: list[Statement] = []

    @cached_property
    def buffer(self) -> Tensor:
        b = tracer()
        group = 1 + max((each.group for each in b.classes if isinstance(each, TensorClass)), default=-1)
        with b.inside(b.kernel.body):
            type_ = Global("pointer", int64)
            pointer = b.value("pointer", [], type_, index=len(b.classes), name="log", align=ALIGNMENT, group=group)
            return Tensor.whole(Storage.strided("log", pointer, 0, [WORDS], [1], small=True, nonempty=True))

    def register(self, text: Text, room: int) -> int:
        """Returns the statement's number."""
        pieces = [
            piece if isinstance(piece, str) else Placeholder(piece.tile.shape, piece.tile.dtype, piece.spec)
            for piece in text.pieces
        ]
        statement = Statement(tuple(pieces), user_location())
        if statement.words > room:
            raise CompileError(
                f"this message holds {statement.words - 1} values, and there is room for {room - 1}",
                fix="show a slice or a reduction of the tile",
            )
        if statement not in self.statements:
            self.statements.append(statement)
        return self.statements.index(statement)

    def claim(self, counter: int, amount: int) -> Tile:
        operands = [self.buffer.ir_view(), index_value(amount), index_value(counter)]
        return Tile(tracer().value("atomic", operands, scalar(int64), op="add", relaxed=True), weak=True)

    def write(self, position: Index, number: int, text: Text) -> None:
        """What does not fit is clipped, like any other store."""
        self.buffer[position] = number
        position += 1
        for piece in text.pieces:
            if isinstance(piece, Formatted):
                tile = Tile(piece.tile.value)  # as it is held, without a wide value
                indices = position
                for axis, extent in enumerate(tile.shape):
                    line = arange(extent) * math.prod(tile.shape[axis + 1 :])
                    indices = indices + reshape(line, (-1, *[1] * (tile.ndim - 1 - axis)))
                put(self.buffer, indices, tile.astype(float64).view(int64) if tile.dtype.is_float else tile)
                position += tile.size


def log_reader(b: Tracer) -> LogReader | None:
    statements = b.part(LogWriter).statements
    return LogReader(tuple(statements)) if statements else None


def _holds_tiles(item: object) -> bool:
    return isinstance(item, Tile | Text) or (isinstance(item, tuple | list) and any(map(_holds_tiles, item)))


def formatted(item: object, conversion: str, spec: str) -> str | Text:
    """One field of an f-string, or one argument of `print`."""
    if not _holds_tiles(item):
        return format({"r": repr, "s": str, "a": ascii}[conversion](item) if conversion else item, spec)
    if isinstance(item, Text):
        return item
    if isinstance(item, Tile) and not is_tracing():
        return format(item, spec)
    if isinstance(item, Tile):
        format_array(np.zeros((), item.dtype.dtype), spec)  # a bad specification fails here, at its line
        return Text((Formatted(item, spec),))
    assert isinstance(item, tuple | list)
    opening, closing = "[]" if isinstance(item, list) else ("(", ",)" if len(item) == 1 else ")")
    return joined(opening, *_separated([formatted(each, "r", "") for each in item], ", "), closing)


def joined(*parts: str | Text) -> str | Text:
    pieces = tuple(piece for part in parts for piece in (part.pieces if isinstance(part, Text) else [part]))
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(texts) if len(texts) == len(pieces) else Text(pieces)


def _separated(parts: list[str | Text], separator: str) -> list[str | Text]:
    return [piece for part in parts for piece in (separator, part)][1:]


def _as_text(*parts: str | Text) -> Text:
    whole = joined(*parts)
    return whole if isinstance(whole, Text) else Text((whole,))


def _once_per_launch() -> AbstractContextManager[None]:
    """Every block runs the code outside `tiles`, and only one of them should speak."""
    b = tracer()
    if b.in_tiles or any(op.name == "grid" for op in b.kernel.body.ops):
        return nullcontext()
    return b.when(b.apply("eq", b.value("block_index", [], scalar(int64), axis=0), 0))


def record_print(
    *items: object, sep: str = " ", end: str = "\n", flush: bool = False, file: object | None = None
) -> None:
    if file is not None:
        raise CompileError("a kernel prints to standard output only", fix="leave out `file`")
    text = _as_text(*_separated([formatted(item, "s", "") for item in items], sep), end)
    if not is_tracing():
        print(*text.pieces, end="", flush=flush)
        return
    log = tracer().part(LogWriter)
    number = log.register(text, WORDS - PRINTS_START)
    with _once_per_launch():
        log.write(PRINTS_START + log.claim(PRINTED, log.statements[number].words), number, text)


def _failure(message: Callable[[], object] | None) -> Text:
    return _as_text("assertion failed: ", formatted(message(), "s", "")) if message else _as_text("assertion failed")


def failure_without_values(message: Callable[[], object] | None) -> str:
    """For an assert that the launcher checks. Its error lists the arguments, which makes up for the values."""
    with tracer().inside(Block()):  # a block that never runs
        return "".join(piece if isinstance(piece, str) else "?" for piece in _failure(message).pieces)


def record_failure(message: Callable[[], object] | None) -> None:
    log = tracer().part(LogWriter)
    text = _failure(message)
    number = log.register(text, PRINTS_START - FAILURE_START)
    with _once_per_launch(), tracer().when((log.claim(FAILED, 1) == 0).value):
        log.write(FAILURE_START, number, text)
