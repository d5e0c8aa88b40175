"""Makes an operator raise for the derivatives that it lacks.

PyTorch's own operators from `custom_op` drop tangents, and the gradients of the tensors that they mutate.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from tmajit.integrations.pytorch.schema import Input, with_defaults
from tmajit.runtime.arrays import autograd


@torch.library.custom_op("tmajit::no_derivative", mutates_args=())
def _no_derivative(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, operator: str) -> torch.Tensor:
    raise autograd.no_derivative(operator)


@_no_derivative.register_fake
def _(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, operator: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _NoDerivativeWhenRun(torch.autograd.Function):
    """torch.compile traces a backward pass that may never run, so this one holds an operator that raises if it does."""

    @staticmethod
    def forward(context: Any, operator: str, written: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.operator, context.types = operator, [(each.shape, each.dtype) for each in (written, *inputs)]
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(_no_derivative(gradient, shape, dtype, context.operator) for shape, dtype in context.types)


def refuse_missing_derivatives(
    operator: torch.library.CustomOpDef, name: str, inputs: Sequence[Input], mutated: Collection[str]
) -> None:
    """Puts a step in front of the operator's own autograd kernel."""
    standard = make_autograd_impl(operator._opoverload, operator)

    def differentiate(keys: torch.DispatchKeySet, *args: object) -> object:
        values = with_defaults(inputs, args)
        tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
        written = {key: tensor for key, tensor in tensors.items() if key in mutated}
        may_have_tangents = forward_ad._current_level >= 0
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
        lacks_gradient = needs_gradient and operator._backward_fn is None
        if may_have_tangents:
            autograd.refuse_tangents(name, tensors, written)
        if lacks_gradient:
            autograd.bases_to_mark(name, tensors, written)  # refuses before anything is written
            # Not under `no_grad`, or torch.compile would take a mutated input for one that needs no gradient.
            with torch._C._AutoDispatchBelowAutograd():
                results = operator._opoverload.redispatch(keys & torch._C._after_autograd_keyset, *values.values())
        else:
            results = standard(keys, *values.values())
        listed = results if isinstance(results, tuple) else () if results is None else (results,)
        written |= {f"result {number}": result for number, result in enumerate(listed)}
        if may_have_tangents:
            autograd.refuse_tangents(name, tensors, written)
        if lacks_gradient and any(map(is_fake, tensors.values())):
            for base in autograd.bases_to_mark(name, tensors, written):
                _NoDerivativeWhenRun.apply(name, base, *autograd.inputs_of(base, tensors.values()))
        elif lacks_gradient:
            autograd.refuse_gradients(name, tensors, written)
        return results

    for key in ("AutogradCPU", "AutogradCUDA"):  # these take precedence over the "Autograd" that it has
        operator._lib.impl(operator._opoverload, differentiate, key, with_keyset=True)
