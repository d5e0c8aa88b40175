"""One test case: a kernel as a tree of statements, its arguments, and how to run it."""

import itertools
import linecache
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import tmajit as tj

BUFFER_ALIGNMENT = 256
_file_numbers = itertools.count()


@dataclass
class Statement:
    """A line and the block under it. `simpler` lines keep the program well defined; a `fixed` one must stay."""

    text: str
    body: list["Statement"] = field(default_factory=list)
    simpler: tuple[str, ...] = ()
    fixed: bool = False

    def lines(self, depth):
        yield "    " * depth + self.text
        if self.text.endswith(":"):
            for statement in self.body or [Statement("pass")]:
                yield from statement.lines(depth + 1)


class Buffer(NamedTuple):
    """Random integers from `least` to `most`, in the guards and gaps too, unless `contents` lists them all."""

    dtype: tj.DType
    length: int
    least: int = 0
    most: int = 0
    contents: tuple[int, ...] | None = None

    def values(self, rng):
        numbers = rng.integers(self.least, self.most + 1, self.length) if self.contents is None else self.contents
        return np.asarray(numbers).astype(self.dtype.dtype)


class View(NamedTuple):
    """An array argument. The offset and strides count elements of the buffer."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, memory):
        size = memory.itemsize
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * size, [step * size for step in self.strides])


@dataclass
class Case:
    seed: int
    body: list[Statement]
    parameters: dict[str, View | int | float | bool]
    buffers: list[Buffer]
    plain: dict  # fields of the two schedules
    tuned: dict
    sms: int

    @property
    def source(self):
        header = Statement(f"def program({', '.join(self.parameters)}):", self.body)
        return "\n".join(header.lines(0)) + "\n"

    def kernel(self):
        source, name = self.source, f"<program {self.seed}.{next(_file_numbers)}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        namespace = {"tj": tj}
        exec(compile(source, name, "exec"), namespace)
        return tj.kernel(namespace["program"])

    def arguments(self):
        """Fresh buffers, and the arguments that look into them."""
        memories = []
        for number, buffer in enumerate(self.buffers):
            memories.append(aligned_copy(buffer.values(np.random.default_rng([self.seed, number]))))
        values = self.parameters.values()
        return memories, [value.of(memories[value.buffer]) if isinstance(value, View) else value for value in values]

    def __str__(self):
        lines = [f"{number:3} {line}" for number, line in enumerate(self.source.splitlines(), 1)]
        for name, value in self.parameters.items():
            dtype = f" of {self.buffers[value.buffer].dtype}" if isinstance(value, View) else ""
            lines.append(f"{name} = {value}{dtype}")
        return "\n".join([*lines, f"plain = {self.plain}, tuned = {self.tuned}, sms = {self.sms}"])


def aligned_copy(values):
    raw = np.zeros(values.nbytes + BUFFER_ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % BUFFER_ALIGNMENT :][: values.nbytes].view(values.dtype)
    copy[:] = values
    return copy
