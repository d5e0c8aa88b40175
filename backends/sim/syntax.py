"""Parses PTX text into statements. It knows the grammar, and nothing of what an instruction means."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from tmajit.ir.errors import CompileError, Location

MARKER = "tmajit."
END = "the end of the text"
MAX_NESTING = 100
Item = TypeVar("Item")

_TOKEN = re.compile(
    r"""
      "(?:[^"\\]|\\.)*"
    | //.*
    | [%$A-Za-z_.][\w$]*(?:(?:\.|::)[\w$]+)*
    | \d+\.\d*(?:[eE][-+]?\d+)?
    | \d\w*
    | \S
    """,
    re.VERBOSE | re.ASCII,
)
_BLOCK_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|(/\*[\s\S]*?\*/)')
_NAME = re.compile(r"[%$A-Za-z_][\w$.:]*", re.ASCII)
_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|b128|b?f16(x2)?")
_SPACES = ("shared", "global", "const", "local", "param")
_FUNCTION_DIRECTIVES = (
    ".reqntid", ".maxntid", ".minnctapersm", ".maxnctapersm", ".maxnreg", ".reqnctapercluster", ".maxclusterrank",
    ".explicitcluster", ".noreturn", ".abi_preserve", ".abi_preserve_control",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Name:
    text: str
    negated: bool = False
    offset: int = 0


@dataclass(frozen=True, slots=True)
class FloatBits:
    """A literal such as 0f3F800000."""

    bits: int
    size: int


@dataclass(frozen=True, slots=True)
class Group:
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Address:
    base: Name | None
    offset: int
    coordinates: Group | None = None


Number = int | float | FloatBits
Operand = Name | Group | Address | Number
SINK = Name("_")  # a destination that keeps nothing


@dataclass(frozen=True, slots=True)
class AddressByte:
    """`0xFF00(name)` in an initial value: the byte of an address that a mask picks."""

    mask: int
    name: Name


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    count: int | None  # None for `name[]`
    align: int
    initial: list[Operand | AddressByte]


@dataclass(eq=False)
class Scope:
    parent: "Scope | None"
    registers: dict[str, str] = field(default_factory=dict)
    register_ranges: dict[str, tuple[int, str]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)

    def variable(self, name: str) -> Variable | None:
        scope: Scope | None = self
        while scope and name not in scope.variables:
            scope = scope.parent
        return scope.variables[name] if scope else None


@dataclass(slots=True)
class Statement:
    opcode: str
    operands: list[Operand]
    guard: Name | None
    scope: Scope
    line: int
    source: tuple[tuple[int, int], ...]  # (file number, line), innermost first, then the lines it was inlined at


@dataclass(eq=False)
class Function:
    """A kernel (`.entry`) or a device function (`.func`), whose parameters and results may be in the space "reg"."""

    name: str
    line: int
    scope: Scope
    results: list[Variable]
    parameters: list[Variable]
    is_defined: bool = False
    directives: dict[str, list[int]] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


@dataclass
class Module:
    lines: list[str]
    target: str = ""
    scope: Scope = field(default_factory=lambda: Scope(None))
    entries: dict[str, Function] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


def malformed(
    lines: list[str], line: int, problem: str, fix: str | None = None, loc: Location | None = None
) -> CompileError:
    text = " ".join(lines[line - 1].split())[:160]
    return CompileError(f"PTX line {line}: {problem}" + (f"\n    {text}" if text else ""), fix=fix, loc=loc)


@lru_cache(maxsize=1 << 15)
def _tokens_of(line: str) -> tuple[str, ...]:
    tokens = _TOKEN.findall(line)
    if tokens and tokens[-1].startswith("//"):
        comment = tokens.pop()[2:].strip()
        if not tokens and comment.startswith(MARKER):
            return (*comment.split(), ";")
    return tuple(tokens)


def _without_block_comments(text: str) -> str:
    def blank(match: re.Match[str]) -> str:
        return " " + "\n" * match[1].count("\n") if match[1] else match[0]

    return _BLOCK_COMMENT.sub(blank, text) if "/*" in text else text


def parse(text: str) -> Module:
    return _Parser(text.removeprefix("\ufeff")).parse_module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.module = Module(text.split("\n"))
        self.tokens: list[str] = []
        self.line_numbers: list[int] = []
        for number, line in enumerate(_without_block_comments(text).split("\n"), 1):
            tokens = _tokens_of(line)
            self.tokens += tokens
            self.line_numbers += [number] * len(tokens)
        self.tokens.append(END)
        self.line_numbers.append(self.line_numbers[-1] if self.line_numbers else 1)
        self.position = 0
        self.source: tuple[tuple[int, int], ...] = ()
        self.inline_chains: dict[tuple[int, ...], tuple[tuple[int, int], ...]] = {}

    def peek(self) -> str:
        return self.tokens[self.position]

    def next(self) -> str:
        token = self.tokens[self.position]
        if token is END:
            raise self.error("the text ends in the middle of a kernel or a declaration", "pass the whole PTX module")
        self.position += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.tokens[self.position] == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"`{token}`")

    def error(self, problem: str, fix: str | None = None) -> CompileError:
        return malformed(self.module.lines, self.line_numbers[self.position], problem, fix)

    def unexpected(self, wanted: str) -> CompileError:
        return self.error(f"expected {wanted}, got {END if self.peek() is END else f'`{self.peek()}`'}")

    def name(self) -> str:
        if not _NAME.fullmatch(self.peek()):
            raise self.unexpected("a name")
        return self.next()

    def integer(self) -> int:
        token = self.peek().removesuffix("U")
        try:
            value = int(token, 8 if token.isdigit() and token.startswith("0") else 0)
        except ValueError:
            raise self.unexpected("an integer") from None
        if value >> 64:
            raise self.error(f"{token} does not fit 64 bits")
        self.position += 1
        return value

    def skip_line(self, line: int) -> None:
        while self.peek() is not END and self.line_numbers[self.position] == line:
            self.position += 1

    def skip_past(self, token: str) -> None:
        while self.next() != token:
            pass

    def parse_module(self) -> Module:
        if self.peek() != ".version":
            raise self.unexpected("`.version`, with which a PTX module begins")
        while self.peek() is not END:
            line = self.line_numbers[self.position]
            if self.accept(".version") or self.accept(".address_size"):
                self.skip_line(line)
            elif self.accept(".target"):
                self.module.target = self.name()
                self.skip_line(line)
            elif self.accept(".file"):
                self.file(line)
            elif self.accept(".section"):
                self.skip_past("}")
            elif self.accept(".pragma"):
                self.skip_past(";")
            elif self.peek() in (".visible", ".extern", ".weak", ".common"):
                self.next()
            elif self.accept(".entry"):
                self.function(is_kernel=True)
            elif self.accept(".func"):
                self.function(is_kernel=False)
            elif self.accept(".alias"):
                self.alias()
            elif self.starts_variable():
                self.module.variables += self.variables(self.module.scope)
            else:
                raise self.unexpected("a directive or a kernel")
        return self.module

    def file(self, line: int) -> None:
        number = self.integer()
        parts = []
        while self.peek().startswith('"'):
            parts.append(self.next()[1:-1])
        if not parts:
            raise self.unexpected("a file name in quotes")
        path = parts[-1] if parts[-1].startswith("/") else "/".join(filter(None, parts))
        # LLVM writes each byte outside ASCII as an octal escape.
        raw = re.sub(
            rb"\\([0-3][0-7]{2}|.)",
            lambda match: bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1],
            path.encode(errors="replace"),
        )
        self.module.files[number] = raw.decode(errors="replace")
        self.skip_line(line)

    def starts_variable(self) -> bool:
        return self.peek().startswith(".") and self.peek().split(".")[1] in _SPACES

    def attributes(self) -> tuple[list[str], str, int]:
        """The words before a declared name, its type, and its alignment (0 if none is given)."""
        words: list[str] = []
        align = 0
        while self.peek().startswith("."):
            words += self.next().split(".")[1:]
            if words[-1] == "attribute":  # managed or unified memory, which is all that the simulator has
                self.skip_past(")")
            elif words[-1] == "align":
                stated = self.integer()
                align = align if "ptr" in words else stated  # after .ptr it describes what is pointed at
        types = [word for word in words if _TYPE.fullmatch(word)]
        if len(types) != 1 or {"v2", "v4"} & set(words):
            raise self.error("a declaration needs exactly one scalar type, such as .b32")
        return words, types[0], align

    def variable(self, scope: Scope, words: list[str], type_name: str, align: int) -> Variable:
        variable = Variable(self.name(), words[0], type_name, 1, align, [])
        while self.accept("["):
            variable.count = None if self.peek() == "]" else (variable.count or 1) * self.integer()
            self.expect("]")
        if self.accept("="):
            variable.initial = self.listed(self.initial_value, "}") if self.accept("{") else [self.initial_value()]
            variable.count = variable.count or len(variable.initial)
        if variable.space == "reg":
            scope.registers[variable.name] = type_name
        else:
            scope.variables[variable.name] = variable
        return variable

    def listed(self, item: Callable[[], Item], closing: str) -> list[Item]:
        items: list[Item] = []
        while not self.accept(closing):
            if items:
                self.expect(",")
            items.append(item())
        return items

    def initial_value(self) -> Operand | AddressByte:
        value = self.generic_or_operand()
        if not isinstance(value, int) or not self.accept("("):
            return value
        name = self.generic_or_operand()
        if not isinstance(name, Name):
            raise self.unexpected("an address")
        self.expect(")")
        return AddressByte(value, name)

    def generic_or_operand(self) -> Operand:
        """The generic address of a global or constant variable is its plain address."""
        if not self.accept("generic"):
            return self.operand()
        self.expect("(")
        name = self.name()
        self.expect(")")
        return Name(name, offset=self.offset())

    def variables(self, scope: Scope) -> list[Variable]:
        attributes = self.attributes()
        declared = [self.variable(scope, *attributes)]
        while self.accept(","):
            declared.append(self.variable(scope, *attributes))
        self.expect(";")
        return declared

    def registers(self, scope: Scope) -> None:
        _, type_name, _ = self.attributes()
        while True:
            name = self.name()
            if self.accept("<"):
                scope.register_ranges[name] = (self.integer(), type_name)
                self.expect(">")
            else:
                scope.registers[name] = type_name
            if not self.accept(","):
                return self.expect(";")

    def formals(self, scope: Scope, spaces: tuple[str, ...]) -> list[Variable]:
        def formal() -> Variable:
            if not self.peek().startswith(spaces):
                raise self.unexpected("`.param`")
            return self.variable(scope, *self.attributes())

        return self.listed(formal, ")") if self.accept("(") else []

    def function(self, is_kernel: bool) -> None:
        scope, line = Scope(self.module.scope), self.line_numbers[self.position]
        spaces = (".param",) if is_kernel else (".param", ".reg")
        results = [] if is_kernel else self.formals(scope, spaces)
        function = Function(self.name(), line, scope, results, self.formals(scope, spaces))
        while self.peek() not in ("{", ";"):
            if self.accept(".pragma"):
                self.skip_past(";")
                continue
            if self.peek() not in _FUNCTION_DIRECTIVES:
                raise self.unexpected("`{` or a directive such as .reqntid")
            values = function.directives[self.next()[1:]] = []
            while self.peek()[0].isdigit():
                values.append(self.integer())
                self.accept(",")
        if self.next() == ";":
            self.module.functions.setdefault(function.name, function)
            return
        function.is_defined, self.source = True, ()
        self.body(function)
        (self.module.entries if is_kernel else self.module.functions)[function.name] = function

    def alias(self) -> None:
        name = self.name()
        self.expect(",")
        if self.peek() not in self.module.functions:
            raise self.unexpected("a function")
        self.module.functions[name] = self.module.functions[self.next()]
        self.expect(";")

    def body(self, function: Function) -> None:
        scopes = [function.scope]
        while scopes:
            scope, line = scopes[-1], self.line_numbers[self.position]
            if self.accept("{"):
                scopes.append(Scope(scope))
            elif self.accept("}"):
                scopes.pop()
            elif self.accept(".loc"):
                self.location(line)
            elif self.accept(".file"):
                self.file(line)
            elif self.accept(".pragma"):
                self.skip_past(";")
            elif self.peek().startswith(".reg"):
                self.registers(scope)
            elif self.starts_variable():
                function.variables += self.variables(scope)
            elif self.peek() is not END and self.tokens[self.position + 1] == ":":
                self.label(function, scope)
            else:
                function.statements.append(self.statement(scope, line))

    def location(self, line: int) -> None:
        place = (self.integer(), self.integer(), self.integer())
        chain: tuple[tuple[int, int], ...] = (place[:2],)
        while self.peek() is not END and self.line_numbers[self.position] == line:
            if self.next() == "inlined_at":
                caller = (self.integer(), self.integer(), self.integer())
                chain += self.inline_chains.get(caller, (caller[:2],))[:MAX_NESTING]
        self.inline_chains[place] = chain
        if place[1]:  # line 0 marks code that belongs to no line; the previous one is the best guess
            self.source = chain

    def label(self, function: Function, scope: Scope) -> None:
        if self.peek() in scope.labels:
            raise self.error(f"the label {self.peek()} is defined twice in one scope")
        name = self.name()
        self.expect(":")
        if self.accept(".branchtargets"):
            targets = scope.branch_targets[name] = [self.name()]
            while self.accept(","):
                targets.append(self.name())
            self.expect(";")
        elif self.peek() in (".callprototype", ".calltargets"):  # a call is checked against the function that it finds
            self.skip_past(";")
        else:
            scope.labels[name] = len(function.statements)

    def statement(self, scope: Scope, line: int) -> Statement:
        guard = None
        if self.accept("@"):
            negated = self.accept("!")
            guard = Name(self.name(), negated)
        if not self.peek()[0].isalpha():
            raise self.unexpected("an instruction")
        opcode = self.next()
        operands: list[Operand] = []
        while not self.accept(";"):
            if opcode.startswith(MARKER) and opcode not in ("tmajit.tile", "tmajit.tiles"):
                operands.append(Name(self.next()))
                continue
            if operands and not self.accept(","):
                raise self.unexpected("`,` or `;`")
            if opcode.startswith("call") and self.accept("("):
                operands.append(Group(tuple(self.listed(self.operand, ")"))))
                continue
            operand = self.operand()
            operands.append(Group((operand, self.operand())) if self.accept("|") else operand)
        return Statement(opcode, operands, guard, scope, line, self.source)

    def operand(self, depth: int = 0) -> Operand:
        token = self.peek()
        if depth > MAX_NESTING:
            raise self.error("the operand is nested too deeply")
        if token in ("{", "("):
            closing = "}" if self.next() == "{" else ")"
            items = self.listed(lambda: self.operand(depth + 1), closing)
            return items[0] if closing == ")" and len(items) == 1 else Group(tuple(items))
        if self.accept("["):
            return self.address(depth)
        if self.accept("!"):
            return Name(self.name(), negated=True)
        if token == "-" or token[0].isdigit():
            return self.number()
        if not _NAME.fullmatch(token):
            raise self.unexpected("an operand")
        return Name(self.next(), offset=self.offset())

    def number(self) -> Number:
        sign = -1 if self.accept("-") else 1
        token = self.peek()
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", token):
            size = len(self.next()) // 2 - 1
            return FloatBits(int(token[2:], 16) ^ (sign < 0) << (8 * size - 1), size)
        if token[0] in "0123456789" and "." in token:
            return sign * float(self.next())
        return sign * self.integer() + self.offset()

    def offset(self) -> int:
        total = 0
        while self.peek() in ("+", "-"):
            negative = (self.next() == "-") != self.accept("-")
            total += -self.integer() if negative else self.integer()
        return total

    def address(self, depth: int) -> Address:
        if self.peek()[0].isdigit():
            base, offset = None, self.integer() + self.offset()
        else:
            base, offset = Name(self.name()), self.offset()
        coordinates = self.operand(depth + 1) if self.accept(",") else None
        if coordinates is not None and not isinstance(coordinates, Group):
            raise self.error("coordinates go in braces")
        self.expect("]")
        return Address(base, offset, coordinates)
