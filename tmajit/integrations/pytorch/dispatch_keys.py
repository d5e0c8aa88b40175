"""What an operator from `tj.torch_op` does at PyTorch's keys for autograd and autocast."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from tmajit.integrations.pytorch import derivatives, gradients, graphs
from tmajit.integrations.pytorch.autocast import with_autocast
from tmajit.integrations.pytorch.results import examples_of
from tmajit.integrations.pytorch.schema import Input, with_defaults
from tmajit.integrations.pytorch.state import state_of
from tmajit.runtime.launch.dispatch import Dispatcher


def register_autograd(
    operator: torch.library.CustomOpDef,
    kernel: Dispatcher,
    options: Mapping[str, object],
    inputs: Sequence[Input],
    mutated: Collection[str],
) -> None:
    """The gradient is the one from the operator's own `register_autograd`, or else the kernel's, or else it raises."""
    standard, name = make_autograd_impl(operator._opoverload, operator), operator._qualname
    has_own_arguments = len(inputs) == len(kernel._parameters.names) and not mutated
    if kernel._backward:
        # That cache knows an operator by its name alone, and would bring back the gradient of an earlier process.
        torch._functorch.config.enable_autograd_cache = False

    def differentiate(keys: torch.DispatchKeySet, *args: object) -> object:
        values = with_defaults(inputs, args)
        tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
        written = {key: tensor for key, tensor in tensors.items() if key in mutated}
        below = partial(operator._opoverload.redispatch, keys & torch._C._after_autograd_keyset)

        def run_either(called: Dispatcher, given: Sequence[Any], constants: Mapping[str, Any]) -> Any:
            if called is not kernel:
                return graphs.run_anywhere(state_of(kernel, options), called, given, constants)
            with torch._C._AutoDispatchBelowAutograd():
                return below(*given)

        def run() -> object:
            listed = list(values.values())
            needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
            if operator._backward_fn or not needs_gradient:
                return standard(keys, *listed)
            if kernel._backward and has_own_arguments:
                examples = kernel._parameters.read(examples_of(listed))
                if (result := gradients.recorded(kernel, listed, examples, options, run_either)) is not NotImplemented:
                    return result
            return derivatives.run_without_derivative(name, partial(below, *listed), tensors, written)

        return derivatives.run_without_tangents(name, run, tensors, written)

    for key in ("AutogradCPU", "AutogradCUDA"):  # these take precedence over the "Autograd" that it has
        operator._lib.impl(operator._opoverload, differentiate, key, with_keyset=True)


def register_autocast(operator: torch.library.CustomOpDef, operands: Collection[str], inputs: Sequence[Input]) -> None:
    keys = (torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA)
    both, names = torch._C.DispatchKeySet(keys[0]).add(keys[1]), [each.name for each in inputs]

    def cast(*args: object) -> object:
        converted = with_autocast(names, args, operands)
        with torch._C._ExcludeDispatchKeyGuard(both):
            return operator._opoverload(*converted)

    for key in keys:
        operator._lib.impl(operator._opoverload, cast, key.name)
