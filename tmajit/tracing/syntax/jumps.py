"""Replaces `break`, `continue`, `return` and a loop's `else` by flags and `if`, so that each block has one exit."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from tmajit.ir.errors import CompileError, Location
from tmajit.tracing.user_errors import RESULT

HOOKS = "_tj"  # the name under which rewritten code finds the `control` module
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

_Node = TypeVar("_Node", bound=ast.AST)


def at(origin: ast.AST, node: _Node) -> _Node:
    """Puts the new parts of `node` on the first line of `origin`, where errors and ops will point."""
    line = origin.lineno  # type: ignore[attr-defined]
    waiting: list[ast.AST] = [node]
    while waiting:
        part = waiting.pop()
        if not hasattr(part, "lineno"):
            part.__dict__.update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
            waiting.extend(ast.iter_child_nodes(part))
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def hook(name: str) -> ast.Attribute:
    return ast.Attribute(load(HOOKS), name, ast.Load())


def assign(name: str, value: ast.expr | bool | None) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value))


@dataclass(frozen=True)
class Level:
    """A function's or a loop's body. `running` is cleared to skip the rest of it, and `looping` to end the loop."""

    running: str
    looping: str | None = None


def _blocks(statement: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    for field in ("body", "orelse", "finalbody"):
        if getattr(statement, field, None):
            yield statement, field
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause, "body"


def _exits(statements: list[ast.stmt]) -> set[type]:
    """The kinds of jump that may leave these statements."""
    found: set[type] = set()
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Continue | ast.Return):
            found.add(type(statement))
        elif isinstance(statement, ast.For | ast.While):
            found |= (_exits(statement.body) & {ast.Return}) | _exits(statement.orelse)
        elif not isinstance(statement, SCOPES):
            for holder, field in _blocks(statement):
                found |= _exits(getattr(holder, field))
    return found


def _never_falls_through(statements: list[ast.stmt]) -> bool:
    for statement in statements:
        match statement:
            case ast.Break() | ast.Continue() | ast.Return():
                return True
            case ast.If(body=body, orelse=orelse) if _never_falls_through(body) and _never_falls_through(orelse):
                return True
            case ast.While(test=ast.Constant(value=test), body=body) if test and ast.Break not in _exits(body):
                return True
            case ast.For() | ast.While() if _never_falls_through(statement.orelse):
                if ast.Break not in _exits(statement.body):
                    return True
            case ast.With(body=body) if _never_falls_through(body):
                return True
    return False


class JumpLowering:
    """Afterwards `looping[loop]` names the flag of each `for` that may end early."""

    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.looping: dict[ast.AST, str] = {}
        self._count = 0

    def function(self, node: ast.FunctionDef) -> list[ast.stmt]:
        body, last = node.body, node.body[-1]
        if isinstance(last, ast.Return) and not _exits(body[:-1]):
            return [*self._block(body[:-1], []), last]
        if not _exits(body):
            return self._block(body, [])
        level = Level("_tj_running")
        start = [at(node, assign(level.running, True)), at(node, assign(RESULT, hook("NOT_RETURNED")))]
        lowered = self._block([*body, at(node, ast.Return(None))], [level])
        return [*start, *lowered, at(node, ast.Return(load(RESULT)))]

    def _block(self, statements: list[ast.stmt], levels: list[Level]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            if not _exits([statement]):
                lowered += self._statement(statement, levels)
                continue
            if _never_falls_through([statement]):
                rest = []
            elif isinstance(statement, ast.If):
                # The rest belongs to the one arm that reaches it, so no flag is needed and names stay bound.
                if _never_falls_through(statement.body):
                    statement.orelse, rest = [*statement.orelse, *rest], []
                elif _never_falls_through(statement.orelse):
                    statement.body, rest = [*statement.body, *rest], []
            lowered += self._statement(statement, levels)
            if rest:
                lowered.append(at(statement, ast.If(load(levels[-1].running), self._block(rest, levels), [])))
            break
        return lowered

    def _statement(self, statement: ast.stmt, levels: list[Level]) -> list[ast.stmt]:
        if isinstance(statement, ast.Break | ast.Continue | ast.Return):
            return [at(statement, each) for each in _jump(statement, levels)]
        if isinstance(statement, ast.For | ast.While):
            return self._loop(statement, levels)
        if isinstance(statement, ast.Try) and (statement.orelse or statement.finalbody) and _exits([statement]):
            raise CompileError(
                "`break`, `continue` and `return` cannot leave a `try` that has an `else` or a `finally`",
                fix="move the jump after the `try` statement",
                loc=Location(self.filename, statement.lineno),
            )
        if not isinstance(statement, SCOPES):
            for holder, field in _blocks(statement):
                setattr(holder, field, self._block(getattr(holder, field), levels))
        return [statement]

    def _loop(self, loop: ast.For | ast.While, levels: list[Level]) -> list[ast.stmt]:
        self._count += 1
        exits = _exits(loop.body)
        level = Level(f"_tj_running_{self._count}", f"_tj_looping_{self._count}" if exits - {ast.Continue} else None)
        start = [at(loop, assign(level.running, True))] if exits else []
        loop.body = [*start, *self._block(loop.body, [*levels, level])]
        after, loop.orelse = self._block(loop.orelse, levels), []
        if not level.looping:
            return [loop, *after]
        if isinstance(loop, ast.While):
            loop.test = at(loop, ast.BoolOp(ast.And(), [load(level.looping), loop.test]))
        self.looping[loop] = level.looping
        lowered: list[ast.stmt] = [at(loop, assign(level.looping, True)), loop]
        return [*lowered, at(loop, ast.If(load(level.looping), after, []))] if after else lowered


def _jump(statement: ast.Break | ast.Continue | ast.Return, levels: list[Level]) -> list[ast.stmt]:
    if isinstance(statement, ast.Continue):
        return [assign(levels[-1].running, False)]
    left = levels if isinstance(statement, ast.Return) else levels[-1:]
    cleared: list[ast.stmt] = [assign(flag, False) for level in left for flag in (level.running, level.looping) if flag]
    return [assign(RESULT, statement.value), *cleared] if isinstance(statement, ast.Return) else cleared
