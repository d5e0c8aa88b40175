"""Reads the text that `printer` writes. It checks the syntax; `verifier` checks the meaning."""

import json
import re
import struct
from typing import Any

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import BY_NAME, DType
from tmajit.ir.errors import CompileError, Location
from tmajit.ir.layouts import Digit, Layout, Shape, SharedLayout
from tmajit.ir.ops import OPS
from tmajit.ir.text.printer import FORMAT_NAME, FORMAT_VERSION, NAN_KEY
from tmajit.ir.types import Global, Handle, Shared, Tile, Type

MAX_BLOCK_DEPTH = 100
MAX_ATTRIBUTE_DEPTH = 32

_GLOBAL_KINDS = ("pointer", "tensor", "view", "map")


def _pattern(text: str) -> re.Pattern[str]:
    """`NUMBER` stands for a natural number of bounded length, which `int` always accepts."""
    return re.compile(text.replace("NUMBER", r"\d{1,20}"), re.ASCII)


_SHAPE = r"(?:\[(NUMBER(?:, ?NUMBER)*)\])?"
_HEADER = _pattern(FORMAT_NAME + r" (NUMBER)")
_FILE = _pattern(r"file (NUMBER) (\".*)")
_KERNEL = _pattern(r"kernel (\".*)")
_BLOCK = _pattern(r"(?:block|function (\w+))\(([^()]*)\)")
_OP = _pattern(r"(?:(%[^()]*) = )?(\w+)\(([^()]*)\)(.*)")
_LOCATION = _pattern(r"@(NUMBER):(-?NUMBER)")
_DEFINITION = _pattern(r"(%\w+): (.+)")
_BEFORE_VALUE = _pattern(r", ?(?=%)")
_TILE = _pattern(rf"(\w+){_SHAPE}(?:<([^<>]*)>)?")
_SHARED = _pattern(
    rf"shared<(\w+){_SHAPE} minor=(NUMBER) width=(NUMBER) pitch=(NUMBER) swizzle=(NUMBER)( interleaved)?>"
)
_GLOBAL = _pattern(rf"({'|'.join(_GLOBAL_KINDS)})<(\w+) rank=(NUMBER)>")
_HANDLE = _pattern(r"barrier|channel|variable")
_DIGIT = _pattern(r"(NUMBER)(!?)(?:@(NUMBER))?(?:\*(-?NUMBER))?")
_LINE_END = _pattern(r"\r\n?|\n")
_NAN_BITS = _pattern(r"[0-9a-f]{16}")

_decoder = json.JSONDecoder()


class _Damaged(Exception):
    """What is wrong with the current line."""


def parse_kernels(text: str, source: str = "<ir>") -> list[Kernel]:
    """One for each launch of a call. `source` names the text in errors."""
    parsers, number = [_Parser()], 1
    try:
        for number, raw_line in enumerate(_LINE_END.split(text.removeprefix("\ufeff")), start=1):
            line = raw_line.strip()
            if _HEADER.fullmatch(line) and parsers[-1].kernel and not parsers[-1].open:
                parsers.append(_Parser())
            if line and not line.startswith("#"):
                parsers[-1].read(line, Location(source, number))
        return [parser.finish() for parser in parsers]
    except _Damaged as damage:
        raise CompileError(
            f"damaged IR text: {damage}", fix="mend this line, or print the kernel again", loc=Location(source, number)
        ) from None


def parse_kernel(text: str, source: str = "<ir>") -> Kernel:
    kernels = parse_kernels(text, source)
    if len(kernels) > 1:
        raise CompileError(f"{source} holds the kernels of {len(kernels)} launches", fix="read it with `parse_kernels`")
    return kernels[0]


class _Parser:
    def __init__(self) -> None:
        self.version: int | None = None
        self.kernel: Kernel | None = None
        self.files: dict[int, str] = {}
        self.types: dict[str, Type] = {}
        self.values: dict[str, Value] = {}  # those in scope
        self.open: list[tuple[Block, list[str]]] = []  # each with the names that it defines

    def read(self, line: str, loc: Location) -> None:
        if self.version is None:
            self.read_header(line, loc)
        elif self.kernel is None:
            self.read_preamble(line)
        elif not self.open:
            raise _Damaged("there is text after the kernel's `end`")
        elif line == "end":
            for name in self.open.pop()[1]:
                del self.values[name]
        elif match := _BLOCK.fullmatch(line):
            self.open_block(match[2], match[1])
        else:
            self.read_op(line)

    def finish(self) -> Kernel:
        if self.kernel is None or self.open:
            raise _Damaged("the text stops before the kernel's `end`")
        return self.kernel

    def read_header(self, line: str, loc: Location) -> None:
        self.version = int(_expect(_HEADER, line, f"the header `{FORMAT_NAME} {FORMAT_VERSION}`")[1])
        if not 1 <= self.version <= FORMAT_VERSION:
            raise CompileError(
                f"this IR text has format version {self.version}, and this tmajit reads up to {FORMAT_VERSION}",
                fix="upgrade tmajit, or print the kernel again with this release",
                loc=loc,
            )

    def read_preamble(self, line: str) -> None:
        if match := _FILE.fullmatch(line):
            self.files[int(match[1])], rest = _read_json(match[2])
        else:
            name, rest = _read_json(_expect(_KERNEL, line, '`kernel "name"`')[1])
            attrs, rest = _read_attrs(rest)
            self.kernel = Kernel(name, Block(), attrs)
            self.open.append((self.kernel.body, []))
        if rest:
            raise _Damaged(f"expected the end of the line, got {_quote(rest)}")

    def open_block(self, arguments: str, attribute: str | None) -> None:
        """A function is the value of an attribute."""
        outer = self.open[-1][0]
        if not outer.ops:
            raise _Damaged("a block must follow the op that owns it")
        if len(self.open) > MAX_BLOCK_DEPTH:
            raise _Damaged(f"blocks nest more than {MAX_BLOCK_DEPTH} deep")
        block = Block()
        if attribute is None:
            outer.ops[-1].blocks.append(block)
        elif outer.ops[-1].attrs.setdefault(attribute, block) is not block:
            raise _Damaged(f"the attribute {_quote(attribute)} is given twice")
        self.open.append((block, []))
        block.args = self.define(arguments, None)

    def read_op(self, line: str) -> None:
        results, name, operands, rest = _expect(_OP, line, "an op, `block(...)` or `end`").groups()
        if name not in OPS:
            raise _Damaged(f"there is no op {_quote(name)}")
        attrs, rest = _read_attrs(rest.lstrip())
        op = Op(name, [self.use(word.strip()) for word in operands.split(",")] if operands else [], attrs)
        if rest:
            file, row = map(int, _expect(_LOCATION, rest, "attributes, or a location such as `@0:12`").groups())
            if file not in self.files:
                raise _Damaged(f"no `file {file}` line names this location's file")
            op.loc = Location(self.files[file], row)
        op.results = self.define(results or "", op)
        self.open[-1][0].ops.append(op)

    def use(self, name: str) -> Value:
        if name not in self.values:
            raise _Damaged(f"{_quote(name)} is not a value in scope")
        return self.values[name]

    def define(self, text: str, op: Op | None) -> list[Value]:
        values = []
        for definition in _BEFORE_VALUE.split(text) if text else []:
            name, spelling = _expect(_DEFINITION, definition, "`%name: type`").groups()
            if name in self.values:
                raise _Damaged(f"{name} is defined twice")
            if spelling not in self.types:
                self.types[spelling] = _parse_type(spelling)
            values.append(Value(self.types[spelling], op))
            self.values[name] = values[-1]
            self.open[-1][1].append(name)
        return values


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def _expect(pattern: re.Pattern[str], text: str, wanted: str) -> re.Match[str]:
    match = pattern.fullmatch(text)
    if match is None:
        raise _Damaged(f"expected {wanted}, got {_quote(text)}")
    return match


def _read_json(text: str) -> tuple[Any, str]:
    """The JSON value at the start of the text, and what follows it."""
    try:
        value, end = _decoder.raw_decode(text)
    except RecursionError:
        raise _Damaged(f"attributes nest more than {MAX_ATTRIBUTE_DEPTH} deep") from None
    except ValueError as error:
        raise _Damaged(f"bad JSON ({getattr(error, 'msg', error)}) in {_quote(text)}") from None
    return value, text[end:].lstrip()


def _read_attrs(text: str) -> tuple[dict[str, Any], str]:
    if not text.startswith("{"):
        return {}, text
    attrs, rest = _read_json(text)
    return {key: _attribute(value, 1) for key, value in attrs.items()}, rest


def _attribute(value: Any, depth: int) -> Any:
    if depth > MAX_ATTRIBUTE_DEPTH:
        raise _Damaged(f"attributes nest more than {MAX_ATTRIBUTE_DEPTH} deep")
    if isinstance(value, list):
        return tuple(_attribute(item, depth + 1) for item in value)
    if isinstance(value, dict) and list(value) == [NAN_KEY]:
        bits = _expect(_NAN_BITS, str(value[NAN_KEY]), "a NaN's 16 hexadecimal digits")[0]
        return struct.unpack(">d", bytes.fromhex(bits))[0]
    if isinstance(value, dict):
        return {key: _attribute(item, depth + 1) for key, item in value.items()}
    return value


def _parse_type(text: str) -> Type:
    if _HANDLE.fullmatch(text):
        return Handle(text)
    if match := _GLOBAL.fullmatch(text):
        return Global(match[1], _parse_dtype(match[2]), int(match[3]))
    if match := _SHARED.fullmatch(text):
        minor, width, pitch, swizzle = map(int, match.groups()[2:6])
        panels = SharedLayout(minor, width, pitch, swizzle, interleaved=bool(match[7]))
        return Shared(_parse_shape(match[2]), _parse_dtype(match[1]), panels)
    dtype, shape, layout = _expect(_TILE, text, "a type").groups()
    return Tile(_parse_shape(shape), _parse_dtype(dtype), None if layout is None else _parse_layout(layout))


def _parse_dtype(name: str) -> DType:
    if name not in BY_NAME:
        raise _Damaged(f"there is no element type {_quote(name)}")
    return BY_NAME[name]


def _parse_shape(text: str | None) -> Shape:
    return tuple(int(extent) for extent in text.split(",")) if text else ()


def _parse_layout(text: str) -> Layout:
    digits = []
    for word in text.split():
        match = _expect(_DIGIT, word, "a layout digit such as `4@1*2`")
        size, axis, stride = int(match[1]), None if match[3] is None else int(match[3]), int(match[4] or 0)
        if size > 1 and size.bit_count() == 1 and not match[2]:
            digits += [Digit(2, axis, stride << bit) for bit in range(size.bit_length() - 1)]
        else:
            digits.append(Digit(size, axis, stride))
    return Layout(tuple(digits))
