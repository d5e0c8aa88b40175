"""Rewrites a function so that its control flow calls the `control` module, which gives it meaning.

Each block becomes a nested function that declares what it assigns `nonlocal`. The variables thus live in cells, which
the tracer can read and replace around a run-time branch or loop.
"""

import ast
import functools
import itertools
import pickle
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import TypeVar

from tmajit.ir.errors import CompileError, Location
from tmajit.language.core.context import unobserved
from tmajit.tracing.control_flow import hooks
from tmajit.tracing.control_flow.regions import cells_of
from tmajit.tracing.syntax.jumps import HOOKS, SCOPES, JumpLowering, assign, at, hook, load
from tmajit.tracing.syntax.source import Definition, class_around, compile_like, definition_of, nested_code

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_PREFIX = "_tj_"
_Node = TypeVar("_Node", bound=ast.AST)


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of one scope."""
    waiting = list(nodes)
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, _COMPREHENSIONS):
            yield from (each.target for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        elif not isinstance(node, (*SCOPES, ast.Name, ast.Constant)):
            waiting += ast.iter_child_nodes(node)


def _copied(node: _Node) -> _Node:
    """Several times as quick as `copy.deepcopy`."""
    return pickle.loads(pickle.dumps(node))


def _assigned(nodes: Iterable[ast.AST]) -> list[str]:
    names: set[str | None] = set()
    for node in _own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(getattr(node, "name", None))
    return sorted(name for name in names if name)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _define(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    template = ast.parse(f"def {name}(): pass").body[0]  # its fields differ between Python versions
    assert isinstance(template, ast.FunctionDef)
    template.args, template.body = parameters, body or [ast.Pass()]
    del template.lineno
    return template


def _define_class(name: str, member: ast.stmt) -> ast.ClassDef:
    template = ast.parse(f"class {name}: pass").body[0]
    assert isinstance(template, ast.ClassDef)
    template.body = [member]
    del template.lineno
    return template


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(hook(name), list(arguments), [])


def _mangled(name: str, class_name: str | None) -> str:
    stem = (class_name or "").lstrip("_")
    return f"_{stem}{name}" if stem and name.startswith("__") and not name.endswith("__") else name


def _first_parameter(node: Definition) -> str | None:
    return next((each.arg for each in (*node.args.posonlyargs, *node.args.args)), None)


def _binds(*nodes: ast.expr) -> bool:
    """`:=` would bind in the wrong scope if it moved into a lambda."""
    return any(isinstance(each, ast.NamedExpr) for node in nodes for each in ast.walk(node))


def _is_generator(node: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in _own_nodes(node.body))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, class_name: str | None) -> None:
        self._jumps = JumpLowering(code.co_filename)
        self._class_name = class_name
        self._has_class_cell = "__class__" in code.co_freevars
        self._instance: str | None = None  # the current function's first parameter, for `super()`
        self._variables = list(code.co_freevars)  # of the current function and those around it
        self._globals: set[str] = set()  # what the current function declares global
        self._hoisted: list[ast.stmt] = []  # definitions that must precede the current statement
        self._can_hoist = True
        self._count = itertools.count()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        if _is_generator(node):
            return node
        declarations = [each for each in _own_nodes(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        outer = self._globals, self._instance, self._variables
        self._globals = {name for each in declarations if isinstance(each, ast.Global) for name in each.names}
        self._instance = _first_parameter(node)
        written = _assigned(node.body)
        parameters = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        self._variables = [*self._variables, *parameters, *written]
        body = self._jumps.function(node)
        # Each variable needs a binding here for `nonlocal` to find, even one that never runs.
        bindings: list[ast.stmt] = [assign(name, None) for name in sorted({*written, *_assigned(body)})]
        never = at(node, ast.If(ast.Constant(False), bindings or [ast.Pass()], []))
        node.body = [*declarations, never, *self._statements(body)]
        self._globals, self._instance, self._variables = outer
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return at(node, ast.Pass())

    visit_Nonlocal = visit_Global

    def _statements(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer = self._hoisted
        rewritten: list[ast.stmt] = []
        for statement in statements:
            self._hoisted = []
            replacement = self.visit(statement)
            rewritten += [*self._hoisted, *(replacement if isinstance(replacement, list) else [replacement])]
        self._hoisted = outer
        return rewritten

    def _thunk(self, body: ast.expr) -> ast.expr:
        """A function that evaluates the expression."""
        if not (self._can_hoist and _binds(body)):
            return ast.Lambda(_parameters(), body)
        function = self._block(f"operand_{next(self._count)}", _assigned([body]), [ast.Return(body)])
        self._hoisted.append(at(body, function))
        return load(function.name)

    def _stays_plain(self, *lazy_operands: ast.expr) -> bool:
        return not self._can_hoist and _binds(*lazy_operands)

    def _visit_expression_scope(self, node: ast.AST) -> ast.AST:
        """A hoisted function could not see this scope's variables."""
        outer, self._can_hoist = self._can_hoist, False
        self.generic_visit(node)
        self._can_hoist = outer
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_expression_scope

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        outer, first = self._instance, _first_parameter(node)
        if first and not first.startswith(_PREFIX):
            self._instance = first
        self._visit_expression_scope(node)
        self._instance = outer
        return node

    def _names(self, names: Iterable[str]) -> ast.Tuple:
        """As the cells are named."""
        return ast.Tuple([ast.Constant(_mangled(name, self._class_name)) for name in names], ast.Load())

    def _block(self, role: str, assigned: list[str], body: list[ast.stmt], *parameters: str) -> ast.FunctionDef:
        shared = [name for name in assigned if name not in self._globals]
        module_level = [name for name in assigned if name in self._globals]
        declarations = [kind(names) for kind, names in ((ast.Nonlocal, shared), (ast.Global, module_level)) if names]
        return _define(_PREFIX + role, _parameters(*parameters), [*declarations, *body])

    def _condition(self, node: ast.expr) -> ast.expr:
        """Only the truth of each operand matters here, so their types need not agree."""
        if isinstance(node, ast.BoolOp) and not self._stays_plain(*node.values[1:]):
            return self._short_circuit(node, node.op, [self._condition(value) for value in node.values])
        return at(node, _call("truth", self.visit(node)))

    def _short_circuit(self, node: ast.expr, op: ast.boolop, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = at(node, _call("and_" if isinstance(op, ast.And) else "or_", value, self._thunk(result)))
        return result

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        assigned = _assigned([*node.body, *node.orelse])
        then = self._block("then", assigned, self._statements(node.body))
        otherwise = self._block("else", assigned, self._statements(node.orelse))
        call = _call("if_", self._condition(node.test), load(then.name), load(otherwise.name))
        return [at(node, each) for each in (then, otherwise, ast.Expr(call))]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        assigned = _assigned([node.test, *node.body])
        test = self._block("test", assigned, [ast.Return(self._condition(node.test))])
        body = self._block("body", assigned, self._statements(node.body))
        call = _call("while_", load(test.name), load(body.name), self._names(assigned))
        return [at(node, each) for each in (test, body, ast.Expr(call))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        assigned = _assigned([node.target, *node.body])
        item = f"{_PREFIX}item"
        body = self._block(
            "body", assigned, [ast.Assign([node.target], load(item)), *self._statements(node.body)], item
        )
        early_end: list[ast.expr] = []
        if looping := self._jumps.looping.get(node):
            early_end = [ast.Constant(looping), ast.Lambda(_parameters(), _copied(node.iter))]
        iterable = self.visit(node.iter)
        match iterable:
            case ast.Call(func=ast.Name(id="reversed") as function, args=[argument], keywords=[]):
                iterable = _call("backwards", function, argument)
        call = _call("for_", iterable, load(body.name), self._names(assigned), *early_end)
        return [at(node, each) for each in (body, ast.Expr(call))]

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = at(node, _call("constant", node.subject, ast.Constant("`match`")))
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self._thunk(self._text(node.msg)) if node.msg else ast.Constant(None)
        checked = ast.Expr(_call("assert_", self._condition(node.test), message))
        return at(node, ast.If(load("__debug__"), [checked], []))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | list[ast.stmt]:
        """A nonlocal name cannot be annotated."""
        return self.visit(at(node, ast.Assign([node.target], node.value) if node.value else ast.Pass()))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if self._stays_plain(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, node.op, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return at(node, _call("not_", self._condition(node.operand)))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if self._stays_plain(node.body, node.orelse):
            return self.generic_visit(node)
        arms = [self._thunk(self.visit(arm)) for arm in (node.body, node.orelse)]
        return at(node, _call("if_", self._condition(node.test), *arms))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` becomes `(lambda x, y: x < y and y < c)(a, b)`, which evaluates `b` once."""
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=bool())]):
                node.left = at(node, _call("constant", node.left, ast.Constant("`is`")))
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            name = "equal" if isinstance(node.ops[0], ast.Eq) else "unequal"
            return at(node, _call(name, self.visit(node.left), self.visit(node.comparators[0])))
        if len(node.ops) == 1 or _binds(*node.comparators[1:]):
            return self.generic_visit(node)
        left, middle = (f"{_PREFIX}{side}_{len(node.ops)}" for side in ("left", "middle"))
        first = ast.Compare(load(left), node.ops[:1], [load(middle)])
        rest = ast.Compare(load(middle), node.ops[1:], node.comparators[1:])
        both = ast.Lambda(_parameters(left, middle), ast.BoolOp(ast.And(), [first, rest]))
        return self.visit(at(node, ast.Call(both, [node.left, node.comparators[0]], [])))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:  # these look into the caller's frame, which may now be a block's
            case ast.Call(func=ast.Name(id="super"), args=[], keywords=[]) if self._has_class_cell and self._instance:
                node.args = [at(node, load(name)) for name in ("__class__", self._instance)]
            case ast.Call(func=ast.Name(id="locals" | "vars"), args=[]) | ast.Call(func=ast.Name(id="eval" | "exec")):
                # A frame has the variables that a function inside it mentions.
                mention = ast.Lambda(_parameters(), ast.Tuple(list(map(load, self._variables)), ast.Load()))
                pair = ast.Tuple([mention, node.func], ast.Load())
                node.func = at(node, ast.Subscript(pair, ast.Constant(1), ast.Load()))
        if not (isinstance(node.func, ast.Name) and node.func.id in hooks.BUILTINS):
            return self.generic_visit(node)
        node.args = [self._text(each) if node.func.id == "print" else self.visit(each) for each in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        node.func = at(node, _call("builtin", node.func, ast.Constant(node.func.id)))
        return node

    def _text(self, node: ast.expr) -> ast.expr:
        """An f-string that is printed may hold run-time values."""
        if not isinstance(node, ast.JoinedStr):
            return self.visit(node)
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                conversion = ast.Constant(chr(part.conversion) if part.conversion > 0 else "")
                part = _call("formatted", self.visit(part.value), conversion, part.format_spec or ast.Constant(""))
            parts.append(part)
        return at(node, _call("joined", *parts))


def _renamed(code: CodeType, name: str, qualname: str) -> CodeType:
    """Blocks take their function's name, for tracebacks."""
    constants = list(code.co_consts)
    for position, inner in enumerate(constants):
        if isinstance(inner, CodeType):
            is_block = inner.co_name.startswith(_PREFIX) or inner.co_name == "<lambda>"
            names = (name, qualname) if is_block else (inner.co_name, f"{qualname}.<locals>.{inner.co_name}")
            constants[position] = _renamed(inner, *names)
    return code.replace(co_name=name, co_qualname=qualname, co_consts=tuple(constants))


@functools.lru_cache(maxsize=256)
def _rewritten_code(code: CodeType, filename: str, definition: Definition) -> CodeType:
    """Code objects compare equal across files, so the filename is part of the key."""
    node = _copied(definition)
    body: list[ast.stmt] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    parameters = node.args
    # The original function supplies the defaults, and nothing needs the annotations.
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for parameter in ast.walk(parameters):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    function = at(node, _define(f"{_PREFIX}function", parameters, body))
    if _is_generator(function):
        raise CompileError(
            f"`{code.co_name}` is a generator, which cannot hold run-time control flow",
            fix="return a tuple instead of yielding",
            loc=Location(filename, node.lineno),
        )
    class_name = class_around(definition)
    function = _Rewriter(code, class_name).visit(function)
    enclosing: ast.stmt = _define("enclosing", _parameters(HOOKS, *code.co_freevars), [function])
    if class_name:
        enclosing = _define_class(class_name, enclosing)
    module = compile_like(code, ast.Module([at(node, enclosing)], []))
    rewritten = next(each for each in nested_code(module) if each.co_name == function.name)
    return _renamed(rewritten, code.co_name, code.co_qualname)


@unobserved
def rewritten(function: FunctionType) -> FunctionType:
    """It shares the original's globals and cells. Raises MissingSource."""
    code = _rewritten_code(function.__code__, function.__code__.co_filename, definition_of(function))
    cells = cells_of(function) | {HOOKS: CellType(hooks)}
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new
