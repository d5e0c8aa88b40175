"""Makes a call raise for the derivatives that it lacks, on real tensors and on torch.compile's fake ones.

PyTorch's own operators from `custom_op` drop tangents, and the gradients of the tensors that they mutate.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from tmajit.ir.errors import Error
from tmajit.runtime.arrays import GradientError, autograd
from tmajit.runtime.arrays.autograd import Tensors


@torch.library.custom_op("tmajit::refusal", mutates_args=())
def _refusal(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, rule: str, fix: str) -> torch.Tensor:
    raise GradientError(rule, fix=fix)


@_refusal.register_fake
def _(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, rule: str, fix: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def refusal_when_run(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, error: Error) -> torch.Tensor:
    """torch.compile traces a backward pass that may never run, so this is an operator that raises if it does."""
    rule = f"{error.loc}: {error.rule}" if error.loc else error.rule
    return _refusal(gradient, shape, dtype, rule, error.fix or "")


class _NoDerivativeWhenRun(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: str, written: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.kernel, context.types = kernel, [(each.shape, each.dtype) for each in (written, *inputs)]
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        error = autograd.no_derivative(context.kernel, autograd.DETACH)
        return None, *(refusal_when_run(gradient, shape, dtype, error) for shape, dtype in context.types)


def _with_results(tensors: Tensors, written: Tensors, results: object) -> Tensors:
    listed = results if isinstance(results, tuple) else () if results is None else (results,)
    new = [result for result in listed if not any(result is each for each in tensors.values())]
    return {**written, **{f"result {number}": result for number, result in enumerate(new)}}


def run_without_tangents(kernel: str, run: Callable[[], Any], tensors: Tensors, written: Tensors) -> Any:
    if forward_ad._current_level < 0:
        return run()
    autograd.refuse_tangents(kernel, tensors, written)
    results = run()
    autograd.refuse_tangents(kernel, tensors, _with_results(tensors, written, results))
    return results


def run_without_derivative(kernel: str, run: Callable[[], Any], tensors: Tensors, written: Tensors) -> Any:
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
    if needs_gradient:
        autograd.bases_to_mark(kernel, tensors, written)  # refuses before anything is written
    # Not under `no_grad`, or torch.compile would take a mutated input for one that needs no gradient.
    with torch._C._AutoDispatchBelowAutograd():
        results = run()
    written = _with_results(tensors, written, results)
    if needs_gradient and any(map(is_fake, tensors.values())):
        for base in autograd.bases_to_mark(kernel, tensors, written):
            _NoDerivativeWhenRun.apply(kernel, base, *autograd.inputs_of(base, tensors.values()))
    elif needs_gradient:
        autograd.refuse_gradients(kernel, tensors, written)
    return results
