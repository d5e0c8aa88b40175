"""`tj.torch_op`: a kernel as a PyTorch custom operator."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tmajit.integrations.pytorch.results import count_of, examples_of, fake_results
from tmajit.integrations.pytorch.schema import Input, schema, with_defaults
from tmajit.integrations.pytorch.state import state_of
from tmajit.integrations.pytorch.writes import DeclaredWrites
from tmajit.ir.errors import ArgumentError, Error
from tmajit.ir.host_program import HostProgram
from tmajit.ir.schedule import Schedule
from tmajit.runtime.launch.dispatch import Dispatcher

if TYPE_CHECKING:
    import torch


def _check_results(kernel: str, returns: int, host: HostProgram) -> None:
    if returns and len(host.results) != returns:
        raise ArgumentError(
            f"{kernel} returns {len(host.results)} tensors, and its PyTorch operator declares {returns}",
            fix="give torch_op that number as `returns`",
        )
    if returns and len(host.returned_allocations) < returns:
        raise ArgumentError(
            f"{kernel} returns an argument, or one allocation twice, and an operator's results may share no memory",
            fix="allocate each result on its own; for a written argument, use `mutates` and returns=0",
        )


def torch_op(
    name: str,
    kernel: Dispatcher | Callable[..., object],
    *,
    outputs: Mapping[str, Callable[..., "torch.Tensor"]] | None = None,
    mutates: Sequence[str] = (),
    returns: int | None = None,
    schedule: Schedule | None = None,
    **constants: Any,
) -> "torch.library.CustomOpDef":
    """Registers a kernel, op or bundle as the operator `name` ("library::operator"), and returns that operator.

    It returns the `returns` tensors that the kernel does, by default as many as its first `return` lists. Or else
    `outputs` maps each parameter that the operator should return to a function that allocates it from the other
    arguments. `mutates` names the arguments that it writes in place. `schedule` and `constants` go to the kernel.
    A parameter is a tensor unless its annotation or default is an int, float or bool. The operator has the
    kernel's gradient, if it mutates nothing, unless its `register_autograd` gives it another.
    """
    try:
        import torch
    except ImportError:
        raise Error("tj.torch_op needs PyTorch", fix="pip install torch") from None
    from tmajit.integrations.pytorch import dispatch_keys

    kernel = getattr(kernel, "kernel", kernel)
    if not isinstance(kernel, Dispatcher):
        raise ArgumentError(f"torch_op takes a kernel or a bundle, got {kernel!r}", fix="put @tj.kernel on it")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f"{name!r} is not an operator's name", fix="write it like 'mylibrary::matmul'")
    parameters = kernel._parameters
    allocators = dict(outputs or {})
    mutated = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    declared = [*allocators, *mutated]
    count = (0 if allocators else count_of(kernel)) if returns is None else returns
    if type(count) is not int or count < 0 or (count and allocators):
        raise ArgumentError(f"returns is a count, and 0 beside outputs, got {returns!r}", fix="leave it out")
    if not (declared or count) or not set(declared) <= set(parameters.names) or len(set(declared)) < len(declared):
        raise ArgumentError(
            f"outputs and mutates name each parameter that {parameters.kernel} writes once, got {declared}",
            fix=f"choose from {', '.join(parameters.names)}",
        )
    for option in constants.keys() - parameters.options:
        raise parameters.mismatch(f"there is no constant {option!r}")
    inputs = [Input.of(parameters, each) for each in parameters.names if each not in allocators]
    check_results = partial(_check_results, parameters.kernel, count)
    options: dict[str, Any] = constants | {"schedule": schedule}
    checked, dispatcher = DeclaredWrites(kernel, set(declared), check_results), kernel
    state = state_of(kernel, options) if kernel._backward else None

    def allocate(args: tuple[object, ...]) -> dict[str, Any]:
        given = with_defaults(inputs, args)
        return given | {output: allocator(*given.values()) for output, allocator in allocators.items()}

    def results(arguments: dict[str, Any], returned: Sequence[object]) -> object:
        tensors = tuple(returned) if count else tuple(arguments[output] for output in allocators)
        return tensors[0] if len(tensors) == 1 else tensors or None

    def run(*args: object) -> object:
        with torch.no_grad():  # the operator has seen to autograd already
            arguments = allocate(args)
            values = [arguments[each] for each in parameters.names]
            returned = checked(*values, **options)
            if state:
                state.note(values)
        return results(arguments, returned if isinstance(returned, tuple) else [returned])

    def run_on_fakes(*args: object) -> object:
        arguments = allocate(args)
        if not count:
            return results(arguments, ())
        values = [arguments[each] for each in parameters.names]
        outline = dispatcher._outline(examples_of(values), options)
        check_results(outline.host)
        return results(arguments, fake_results(outline, values))

    declaration = schema(inputs, mutated, count or len(allocators))
    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=declaration)
    operator.register_fake(run_on_fakes)
    dispatch_keys.register_autograd(operator, kernel, options, inputs, mutated)
    if kernel._autocast:
        dispatch_keys.register_autocast(operator, kernel._autocast, inputs)
    if any(each.name in mutated and each.default is not inspect.Parameter.empty for each in inputs):
        # Some releases of PyTorch fail to bump the version of an argument that was left out. The call does that anyway.
        with warnings.catch_warnings(action="ignore"):
            skip = torch.library.fallthrough_kernel
            operator._lib.impl(operator._opoverload, skip, "ADInplaceOrView", allow_override=True)
    return operator
