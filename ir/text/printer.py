"""Turns a kernel into text that `parser` reads back. The same kernel always gives the same text."""

import json
import math
import struct
from typing import Any

import numpy as np

from tmajit.ir.core import Block, Kernel, Value
from tmajit.ir.notation import format_type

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
        self.prefix = "%"
        self.files: dict[str, int] = {}

    def name(self, value: Value) -> str:
        return self.names.get(value) or self.names.setdefault(value, f"{self.prefix}{len(self.names)}")

    def definitions(self, values: list[Value]) -> str:
        return ", ".join([f"{self.name(value)}: {format_type(value.type)}" for value in values])

    def add_ops(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = f"{self.definitions(op.results)} = " if op.results else ""
            operands = ", ".join([self.name(value) for value in op.operands])
            where = f" @{self.files.setdefault(op.loc.file, len(self.files))}:{op.loc.line}" if op.loc else ""
            self.lines.append(f"{indent}{results}{op.name}({operands}){_format_attrs(op.plain_attrs)}{where}")
            for key, function in op.functions.items():
                self.add_function(key, function, indent)
            for inner in op.blocks:
                self.add_block("block", inner, indent)

    def add_function(self, key: str, function: Block, indent: str) -> None:
        """Its values are numbered apart, since several ops may share it."""
        outer = self.names, self.prefix
        self.names, self.prefix = {}, self.prefix + "f"
        self.add_block(f"function {key}", function, indent)
        self.names, self.prefix = outer

    def add_block(self, head: str, block: Block, indent: str) -> None:
        self.lines.append(f"{indent}{head}({self.definitions(block.args)})")
        self.add_ops(block, indent + "  ")
        self.lines.append(f"{indent}end")
