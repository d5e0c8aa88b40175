"""Turns a kernel into text that `parser` reads back. The same kernel always gives the same text."""

import json
import math
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.layouts import Digit, Layout, Shape
from tmajit.ir.types import Global, Shared, Tile, Type

FORMAT_NAME = "tmajit-ir"
FORMAT_VERSION = 1
NAN_KEY = "$nan"  # JSON has one NaN; any other is written as {"$nan": its bits}


def print_kernel(kernel: Kernel) -> str:
    printer = _Printer()
    printer.add_ops(kernel.body, "  ")
    head = [f"{FORMAT_NAME} {FORMAT_VERSION}"]
    head += [f"file {number} {json.dumps(path)}" for path, number in printer.files.items()]
    head.append(f"kernel {json.dumps(kernel.name)}{_format_attrs(kernel.attrs)}")
    return "\n".join([*head, *printer.lines, "end", ""])


def format_op(op: Op) -> str:
    """One op with the types of its operands, for messages."""
    operands = ", ".join(format_type(value.type) for value in op.operands)
    results = ", ".join(format_type(value.type) for value in op.results)
    return f"{op.name}({operands}) {_plain_attrs(op)} -> ({results})"


def _plain_attrs(op: Op) -> dict[str, Any]:
    return {key: value for key, value in op.attrs.items() if not isinstance(value, Block)}


@lru_cache(maxsize=4096)
def format_type(type_: Type) -> str:
    if isinstance(type_, Tile):
        layout = "" if type_.layout is None else f"<{format_layout(type_.layout)}>"
        return f"{type_.dtype.short}{_format_shape(type_.shape)}{layout}"
    if isinstance(type_, Shared):
        panels = type_.layout
        return (
            f"shared<{type_.dtype.short}{_format_shape(type_.shape)} "
            f"minor={panels.minor} width={panels.width} pitch={panels.pitch} swizzle={panels.swizzle}>"
        )
    if isinstance(type_, Global):
        return f"{type_.kind}<{type_.dtype.short} rank={type_.rank}>"
    return type_.kind


def format_layout(layout: Layout) -> str:
    """Each digit is `size@axis*stride`. Bits that count on from one another are joined: 2@0*1 2@0*2 is 4@0*1."""
    runs: list[tuple[Digit, bool]] = []  # each with whether it is made of bits
    for digit in layout.digits:
        if runs and runs[-1][1] and digit == Digit(2, runs[-1][0].axis, runs[-1][0].stride * runs[-1][0].size):
            runs[-1] = (runs[-1][0]._replace(size=2 * runs[-1][0].size), True)
        else:
            runs.append((digit, digit.size == 2))
    words = []
    for (size, axis, stride), is_bits in runs:
        unsplit = "!" if not is_bits and size > 2 and size.bit_count() == 1 else ""
        words.append(f"{size}{unsplit}" + ("" if axis is None else f"@{axis}") + (f"*{stride}" if stride else ""))
    return " ".join(words)


def _format_shape(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]" if shape else ""


def _plain_number(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"attributes are JSON values, got {value!r}")


_encode = json.JSONEncoder(sort_keys=True, default=_plain_number).encode


def _format_attrs(attrs: dict[str, Any]) -> str:
    if not attrs:
        return ""
    text = _encode(attrs)
    return " " + (_encode(_with_nan_bits(attrs)) if "NaN" in text else text)


def _with_nan_bits(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nan_bits(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_with_nan_bits(item) for item in value]
    if isinstance(value, float) and math.isnan(value) and struct.pack(">d", value) != struct.pack(">d", math.nan):
        return {NAN_KEY: struct.pack(">d", value).hex()}
    return value


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.files: dict[str, int] = {}

    def name(self, value: Value) -> str:
        return self.names.get(value) or self.names.setdefault(value, f"%{len(self.names)}")

    def definitions(self, values: list[Value]) -> str:
        return ", ".join([f"{self.name(value)}: {format_type(value.type)}" for value in values])

    def add_ops(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = f"{self.definitions(op.results)} = " if op.results else ""
            operands = ", ".join([self.name(value) for value in op.operands])
            where = f" @{self.files.setdefault(op.loc.file, len(self.files))}:{op.loc.line}" if op.loc else ""
            self.lines.append(f"{indent}{results}{op.name}({operands}){_format_attrs(_plain_attrs(op))}{where}")
            for key, function in op.functions.items():
                self.add_block(f"function {key}", function, indent)
            for inner in op.blocks:
                self.add_block("block", inner, indent)

    def add_block(self, head: str, block: Block, indent: str) -> None:
        self.lines.append(f"{indent}{head}({self.definitions(block.args)})")
        self.add_ops(block, indent + "  ")
        self.lines.append(f"{indent}end")
