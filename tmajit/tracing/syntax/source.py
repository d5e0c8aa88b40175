"""Finds a function's syntax tree, and makes sure that it is the one from which the function was compiled."""

import __future__

import ast
import dis
import functools
import linecache
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

Definition = ast.FunctionDef | ast.Lambda
Token = tuple[int | None, str, Any]  # line, operation, argument

# How a call is compiled depends on the code around the function, which a notebook compiles statement by statement.
_INCIDENTAL = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS", "MAKE_CELL"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_FILTERS_LOCK = threading.Lock()  # the warning filters are global
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock held, nor the warnings off
    os.register_at_fork(
        before=_FILTERS_LOCK.acquire, after_in_parent=_FILTERS_LOCK.release, after_in_child=_FILTERS_LOCK.release
    )

_classes: WeakKeyDictionary[Definition, str] = WeakKeyDictionary()


class MissingSource(Exception):
    """Its message tells the user what to do."""


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The user saw them when the file was first compiled."""
    with _FILTERS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def compile_like(code: CodeType, tree: ast.Module) -> CodeType:
    flags = (code.co_flags & __future__.annotations.compiler_flag) | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with _without_warnings():
        return compile(tree, code.co_filename, "exec", flags, dont_inherit=True)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def remember_source(function: FunctionType) -> None:
    """Reads the file while it is likely to be as it was imported, so that a later edit does no harm."""
    linecache.getlines(function.__code__.co_filename, function.__globals__)


def definition_of(function: FunctionType) -> Definition:
    """The tree is shared: copy it before changing it."""
    code = function.__code__
    found_text = False
    for _ in range(2):  # the cached text may be that of an earlier import
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        found_text |= bool(text)
        definition = _matching_definition(code, text) if text else None
        if definition:
            return definition
        linecache.checkcache(code.co_filename)
    if found_text and not code.co_filename.startswith("<string"):
        raise MissingSource(
            f"run-time control flow needs the source of `{code.co_name}`, and {code.co_filename} has changed "
            "since it was imported: reload the module, or restart Python"
        )
    raise MissingSource(
        f"run-time control flow needs the source of `{code.co_name}`, and Python has none for {code.co_filename}: "
        "define it in a file or a notebook cell"
    )


def class_around(definition: Definition) -> str | None:
    """The name of the innermost class whose text holds it, which Python puts before its private names."""
    return _classes.get(definition)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    with _without_warnings():
        return ast.parse(text)


def _definitions_at(line: int, nodes: Iterable[ast.AST], class_name: str | None = None) -> Iterator[Definition]:
    for node in nodes:
        if isinstance(node, ast.stmt) and not _holds_line(node, line):
            continue
        if isinstance(node, Definition) and _first_line(node) == line:
            if class_name:
                _classes[node] = class_name
            yield node
        for child in ast.iter_child_nodes(node):
            around = node.name if isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt) else class_name
            yield from _definitions_at(line, [child], around)


def _holds_line(statement: ast.stmt, line: int) -> bool:
    return _first_line(statement) <= line <= (statement.end_lineno or 0)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=256)
def _matching_definition(code: CodeType, text: str) -> Definition | None:
    try:
        line = code.co_firstlineno
        statements = [each for each in _parsed(text).body if _holds_line(each, line)]
        # With its imports a function compiles to the very same code, which is quick to compare.
        imports = [each for each in _parsed(text).body if isinstance(each, ast.Import | ast.ImportFrom)]
        fresh = list(nested_code(compile_like(code, ast.Module([*imports, *statements], []))))
    except (SyntaxError, ValueError):
        return None
    nodes = [node for node in _definitions_at(line, statements) if getattr(node, "name", "<lambda>") == code.co_name]
    candidates = [each for each in fresh if (each.co_name, each.co_firstlineno) == (code.co_name, line)]
    if len(nodes) > 1:  # lambdas on one line
        nodes = [node for node in nodes if isinstance(node, ast.Lambda) and _is_compiled_from(code, node)]
    if len(nodes) == 1 and any(_same_code(code, candidate, nodes[0]) for candidate in candidates):
        return nodes[0]
    return None


def _is_compiled_from(code: CodeType, node: ast.Lambda) -> bool:
    parts = {position_of(part) for part in ast.walk(node.body) if isinstance(part, ast.expr)}
    return not parts.isdisjoint(code.co_positions())


def position_of(node: ast.expr) -> tuple[int | None, ...]:
    """In the form of `co_positions`."""
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _tokens(code: CodeType) -> list[Token]:
    instructions = list(dis.get_instructions(code))
    lines = {each.offset: each.positions.lineno if each.positions else None for each in instructions}
    tokens: list[Token] = [(None, "parameters", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])]
    for each in instructions:
        if isinstance(each.argval, CodeType):
            tokens += _tokens(each.argval)
        elif each.opcode in _JUMPS:
            tokens.append((lines[each.offset], each.opname, lines[each.argval]))
        elif each.opname not in _INCIDENTAL:
            argument = sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval
            tokens.append((lines[each.offset], each.opname.replace("METHOD", "ATTR"), repr(argument)))
    return tokens


def _same_code(actual: CodeType, fresh: CodeType, definition: Definition) -> bool:
    if actual == fresh:
        return True
    actual_tokens, fresh_tokens = _tokens(actual), _tokens(fresh)
    if actual_tokens == fresh_tokens:
        return True
    if not any("@pytest_ar" in each.co_names for each in (actual, *nested_code(actual))):
        return False
    # pytest has expanded the asserts, which also moves jumps and returns. The operations on other lines must agree.
    asserts = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}

    def operations(tokens: list[Token]) -> set[Token]:
        wanted = ("LOAD_CONST", "LOAD_ATTR", "LOAD_GLOBAL", "BINARY_OP", "COMPARE_OP", "STORE_DEREF")
        return {each for each in tokens if each[1] in wanted and each[0] not in skipped and each[2] != "None"}

    return operations(actual_tokens) == operations(fresh_tokens)
