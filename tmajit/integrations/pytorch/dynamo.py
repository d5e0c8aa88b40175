"""Puts a kernel's call into the graph that Dynamo is building, as one node.

A graph holds only tensors and numbers. So the kernel and its constants, which may be functions, are set aside here, and
the node has their number. AOTAutograd then runs the node on fake tensors, which takes it to `graphs`. It does not cache
a graph with such a node, so no earlier version of a kernel or of its gradient can come back from disk.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator

from tmajit.integrations.pytorch.results import count_of
from tmajit.runtime.launch.dispatch import Dispatcher

_sites: list[tuple[Dispatcher, dict[str, Any]]] = []  # they last as long as the compiled code may


def call_in_graph(kernel: Dispatcher, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """Dynamo traces this. NotImplemented if the call has to break the graph."""
    named = {name: value for name, value in keywords.items() if name in kernel._parameters.names}
    options = tuple((name, value) for name, value in keywords.items() if name not in named)
    values = (*args, *named.values())
    is_plain = all(each is None or isinstance(each, (torch.Tensor, int, float)) for each in values)
    has_tensor = any(isinstance(each, torch.Tensor) for each in values)
    site = _site_of(kernel, options) if is_plain and has_tensor else "a kernel's arrays are not PyTorch's"
    if isinstance(site, str):
        torch._dynamo.graph_break(msg=site)
        return NotImplemented
    return kernel_call(site, *args, **named)


@torch.compiler.allow_in_graph
def kernel_call(site: int, /, *args: Any, **named: Any) -> Any:
    kernel, options = _sites[site]
    return kernel(*args, **named, **options)


def _site_of(kernel: Dispatcher, options: tuple[tuple[str, object], ...]) -> int | str:
    return _set_aside()


@torch.compiler.assume_constant_result
def _set_aside() -> int | str:
    """Takes the caller's `kernel` and `options` from Dynamo's variables: as arguments they would not be guarded.

    Gives their number, or else the reason for a break.
    """
    try:
        frame = InstructionTranslator.current_tx().output.current_tx
        # Before any guard, or each such kernel would count against the limit on recompiles.
        if not count_of(unguarded := frame.symbolic_locals["kernel"].realize().value):
            return f"{unguarded._parameters.kernel} returns nothing: return its results, or wrap it with tj.torch_op"
        kernel, options = (_value(frame, frame.symbolic_locals[name]) for name in ("kernel", "options"))
    except (AttributeError, KeyError, NotImplementedError, RecursionError) as error:
        return f"a constant of a kernel's call is not known while compiling: {error}"
    _sites.append((kernel, dict(options)))
    return len(_sites) - 1


def _value(frame: Any, variable: Any) -> Any:
    """The object that a variable stands for, with the guards that keep it so. Raises if it has no constant value."""
    variable, value = variable.realize(), functools.partial(_value, frame)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.TupleVariable) and variable.python_type() is tuple:
        return tuple(map(value, variable.items))
    is_record = isinstance(variable, variables.TupleVariable | variables.UserDefinedObjectVariable)
    if is_record and issubclass(kind := variable.python_type(), tuple) and hasattr(kind, "_fields"):
        return kind._make(value(variable.var_getattr(frame, name)) for name in kind._fields)
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return _nested_function(frame, variable)
    if isinstance(variable, variables.UserMethodVariable):
        return MethodType(variable.fn, value(variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: value(each) for name, each in variable.keywords.items()}
        return functools.partial(value(variable.func), *map(value, variable.args), **keywords)
    if isinstance(variable, variables.UserFunctionVariable):
        # Dynamo guards only a function's code, which closures with different values share.
        if variable.fn.__closure__ or variable.fn.__defaults__ or variable.fn.__kwdefaults__:
            _guard_identity(variable)
        return variable.fn
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return _object(frame, variable)
    return variable.as_python_constant()


def _guard_identity(variable: Any) -> None:
    if variable.source is not None:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


def _object(frame: Any, variable: Any) -> object:
    kind = variable.python_type()
    is_value = hasattr(kind, "__dataclass_fields__") and kind.__eq__ is not object.__eq__ and kind.__hash__
    if is_value:  # such as a Schedule
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        return kind(**{name: _value(frame, variable.var_getattr(frame, name)) for name in names})
    if variable.source is None:
        raise NotImplementedError("it is made by the compiled code, so it does not exist yet")
    _guard_identity(variable)
    return variable.value


def _nested_function(frame: Any, variable: Any) -> FunctionType:
    """One that the compiled code defines."""
    cells = variable.closure.items if variable.closure else ()
    closure = tuple(CellType(_value(frame, frame.output.side_effects.load_cell(cell))) for cell in cells)
    defaults = _value(frame, variable.defaults) if variable.defaults else None
    function = FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
    function.__kwdefaults__ = variable.kwdefaults.as_python_constant() if variable.kwdefaults else None
    return function
