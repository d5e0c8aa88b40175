"""A kernel's backward function in PyTorch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tmajit import ops
from tmajit.integrations.pytorch.results import ordinal_of
from tmajit.runtime.arrays import Argument, Array, as_dtype, autograd, stand_in
from tmajit.runtime.gradients import Gradient, Plan
from tmajit.runtime.launch.dispatch import Dispatcher

Run = Callable[[Dispatcher, Sequence[Any], Mapping[str, Any]], Any]  # calls a kernel, with no regard to its gradient


class Unsaved(NamedTuple):
    """What is left of a tensor whose elements a backward function does not read."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> Sequence[int]:
        return self.strides

    def storage_offset(self) -> int:
        return 0

    def stand_in(self, position: int) -> Array:
        return stand_in(self.shape, self.strides, as_dtype(self.dtype), ordinal_of(self.device), position)


def run_now(kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return kernel(*[each.stand_in(at) if type(each) is Unsaved else each for at, each in enumerate(args)], **options)


class _Call(NamedTuple):
    kernel: Dispatcher
    options: Mapping[str, object]
    plan: Plan
    deterministic: bool
    run: Run


def _materialized(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd may pass one that is sparse, lazily negated, or zero with no memory.

    That of a sum has strides of 0, for which kernels would be compiled again, and without TMA.
    """
    if gradient is None:
        return None
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    if gradient.is_neg() or gradient._is_zerotensor() or 0 in gradient.stride():
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient


def _copy_of(example: Argument, array: Any) -> torch.Tensor:
    """Autograd would not notice a write to another library's array."""
    assert isinstance(example, Array)
    device = "cpu" if example.device is None else example.device
    return ops.copy(array, torch.empty(example.shape, dtype=getattr(torch, example.dtype.name), device=device))


class KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *args: object) -> object:
        returned = call.run(call.kernel, args, call.options)
        # Autograd forbids writing in place to a view that a Function returns.
        results = [
            each.detach() if each._is_view() else each for each in (returned if type(returned) is tuple else [returned])
        ]
        kept: list[Any] = [*results, *args]
        for index in call.plan.saved:
            if not isinstance(kept[index], torch.Tensor):
                kept[index] = _copy_of(call.kernel._parameters.read(args)[index - len(results)], kept[index])
        context.save_for_backward(*[kept[index] for index in call.plan.saved])
        for index, each in enumerate(kept):
            if isinstance(each, torch.Tensor):
                kept[index] = Unsaved(each.shape, each.stride(), each.dtype, each.device)
        context.call, context.kept = call, kept
        context.set_materialize_grads(False)
        return tuple(results) if type(returned) is tuple else results[0]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Autograd converts each to its parameter's dtype. Under `create_graph` they are marked as having none."""
        kernel, options, plan, deterministic, run = context.call
        names, kept = kernel._parameters.names, list(context.kept)
        if all(each is None for each in gradients):
            return (None,) * (1 + len(names))
        plan.check_state()
        is_recorded = run is not run_now or torch.is_grad_enabled()
        is_last = not (is_recorded or torch._C._autograd._get_current_graph_task_keep_graph())
        for index, tensor in zip(plan.saved, context.saved_tensors, strict=True):
            kept[index] = tensor.detach() if is_last and index < len(gradients) else tensor  # it may be handed on
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        options = plan.options(options, deterministic=deterministic, is_last=is_last)
        found = iter(run(plan.backward, [*map(_materialized, gradients), *kept], options))
        return None, *[next(found) if name in plan.wanted else None for name in names]


def recorded(
    kernel: Dispatcher,
    args: Sequence[object],
    arguments: Sequence[Argument],
    options: Mapping[str, object],
    run: Run = run_now,
) -> Any:
    """Makes a call in which a tensor needs a gradient. NotImplemented, with nothing done, if the call has none."""
    pairs = zip(kernel._parameters.names, args, strict=True)
    tensors = {name: each for name, each in pairs if isinstance(each, torch.Tensor)}
    if forward_ad._current_level >= 0:
        autograd.refuse_tangents(kernel._parameters.kernel, tensors, tensors)
    if torch._C._are_functorch_transforms_active():
        return NotImplemented
    wanted = frozenset([name for name, each in tensors.items() if each.requires_grad])
    deterministic = torch.are_deterministic_algorithms_enabled()
    plan = Gradient.of(kernel).plan(kernel, arguments, options, wanted, deterministic=deterministic)
    return NotImplemented if plan is None else KernelCall.apply(_Call(kernel, options, plan, deterministic, run), *args)
