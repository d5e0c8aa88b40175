"""`tj.torch_op`: a kernel as a PyTorch custom operator."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError, Error
from tmajit.ir.hardware.targets import Target
from tmajit.runtime.calls import Call
from tmajit.runtime.dispatch import Dispatcher
from tmajit.runtime.executable import Executable

_SCHEMA_TYPES = {"int": "SymInt", "float": "float", "bool": "bool"}


class _DeclaredWrites(Dispatcher):
    """Refuses a kernel that writes more than PyTorch was told, since torch.compile would drop or reorder the write."""

    def __init__(self, kernel: Dispatcher, declared: set[str]) -> None:
        super().__init__(kernel._parameters)
        self._kernel = kernel
        self._declared = declared

    def _default_target(self) -> str:
        return self._kernel._default_target()

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        executable = self._kernel._select(call, target, device)
        for name in (call.names[index] for index in executable.written):
            if name not in self._declared:
                raise ArgumentError(
                    f"{call.kernel} writes {name!r}, which its PyTorch operator does not declare",
                    fix="name it in torch_op's outputs or mutates",
                )
        return executable


def torch_op(
    name: str,
    kernel: Dispatcher,
    *,
    outputs: Mapping[str, Callable[..., Any]] | None = None,
    mutates: Sequence[str] = (),
    **options: Any,
) -> Any:
    """Registers a kernel or bundle as the operator `name` ("library::operator"), and returns that operator.

    `outputs` maps each parameter that the operator should return to a function that allocates it from the other
    arguments. `mutates` names the arguments that it writes in place. `options` are the kernel's constants and schedule.
    A parameter is a tensor unless its annotation or default is an int, float or bool.
    """
    try:
        import torch
    except ImportError:
        raise Error("tj.torch_op needs PyTorch", fix="pip install torch") from None
    if not isinstance(kernel, Dispatcher):
        raise ArgumentError(f"torch_op takes a kernel or a bundle, got {kernel!r}", fix="put @tj.kernel on it")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f"{name!r} is not an operator's name", fix="write it like 'mylibrary::matmul'")
    parameters = kernel._parameters
    allocators = dict(outputs or {})
    mutated = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    declared = [*allocators, *mutated]
    if not declared or not set(declared) <= set(parameters.names) or len(set(declared)) < len(declared):
        raise ArgumentError(
            f"outputs and mutates name each parameter that {parameters.kernel} writes once, got {declared}",
            fix=f"choose from {', '.join(parameters.names)}",
        )
    for option in options.keys() - parameters.options:
        raise parameters.mismatch(f"there is no constant {option!r}")
    inputs = [parameters.signature.parameters[each] for each in parameters.names if each not in allocators]
    checked = _DeclaredWrites(kernel, set(declared))

    def allocate(args: tuple[Any, ...]) -> dict[str, Any]:
        # PyTorch leaves out trailing arguments that equal their defaults.
        values = (*args, *(parameter.default for parameter in inputs[len(args) :]))
        given = {parameter.name: value for parameter, value in zip(inputs, values, strict=True)}
        return given | {output: allocator(*values) for output, allocator in allocators.items()}

    def results(arguments: dict[str, Any]) -> Any:
        tensors = tuple(arguments[output] for output in allocators)
        return tensors[0] if len(tensors) == 1 else tensors or None

    def run(*args: Any) -> Any:
        arguments = allocate(args)
        checked(*[arguments[each] for each in parameters.names], **options)
        return results(arguments)

    schema = _schema(inputs, mutated, len(allocators))
    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    operator.register_fake(lambda *args: results(allocate(args)))
    return operator


def _schema(inputs: Sequence[inspect.Parameter], mutated: Sequence[str], outputs: int) -> str:
    entries = []
    for position, parameter in enumerate(inputs):
        has_default = parameter.default is not parameter.empty
        hints = str(getattr(parameter.annotation, "__name__", parameter.annotation)), type(parameter.default).__name__
        kind = next((_SCHEMA_TYPES[hint] for hint in hints if hint in _SCHEMA_TYPES), "Tensor")
        if parameter.name in mutated:
            kind = f"Tensor(a{position}!)"
        if parameter.default is None:
            kind += "?"
        entries.append(f"{kind} {parameter.name}" + (f"={parameter.default!r}" if has_default else ""))
    returned = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    return f"({', '.join(entries)}) -> {returned}"
