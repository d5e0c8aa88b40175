"""Tells PyTorch's autograd that a call has no derivative, so that asking for one raises, where it would be dropped.

Whether a gradient will be asked for is not known at the call, so what it writes gets a node whose backward raises.
The node saves no tensor. It needs an edge to each input, or `torch.autograd.grad` would prune it.
"""

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad

from tmajit.ir.errors import Location
from tmajit.runtime.arrays.array import GradientError, no_derivative

DETACH = "detach()"
_MOST_REMEMBERED = 32  # inputs of the calls that wrote one tensor

Tensors = Mapping[str, torch.Tensor]  # by the names of their parameters


class _Input(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    base: weakref.ref[torch.Tensor]


class NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: str, written: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.kernel, context.loc = kernel, _users_line()
        context.inputs = None  # or all that the tensor's history leads to, for `_restart_history`
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> NoReturn:
        raise no_derivative(context.kernel, DETACH, context.loc)


def refuse_tangents(kernel: str, tensors: Tensors, written: Tensors) -> None:
    """Forward mode differentiates as it goes, so it is refused at the call."""
    if any(tensor.is_floating_point() for tensor in written.values()):
        for name, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise GradientError(
                    f"{kernel} has no forward-mode derivative, and {name!r} has a tangent",
                    fix="call it in a torch.autograd.Function that has a jvp, or detach() that tensor",
                )


def refuse_gradients(kernel: str, tensors: Tensors, written: Tensors) -> None:
    """Makes a backward pass through the written tensors raise."""
    if torch.is_inference_mode_enabled():  # it records nothing, even under `enable_grad`
        return
    bases = bases_to_mark(kernel, tensors, written)
    restarted = {id(base): earlier for base in bases if (earlier := _restart_history(base)) is not None}
    read = [each for each in chain(tensors.values(), *restarted.values()) if id(_base(each)) not in restarted]
    for base in bases:
        inputs = inputs_of(base, read)
        NoDerivative.apply(kernel, base, *inputs)
        if id(base) in restarted and len(inputs) <= _MOST_REMEMBERED:
            base.grad_fn.inputs = [_Input(weakref.ref(each), weakref.ref(_base(each))) for each in inputs]


def bases_to_mark(kernel: str, tensors: Tensors, written: Tensors) -> Sequence[torch.Tensor]:
    """The whole tensors that are written. Their views follow them, whenever those were made."""
    differentiable = {name: tensor for name, tensor in written.items() if tensor.is_floating_point()}
    for name, tensor in differentiable.items():
        _check_can_record(kernel, name, tensor)
    bases = {id(base): base for base in map(_base, differentiable.values())}
    for tensor in tensors.values():
        # Autograd will not redo the history of a view from `chunk`, `unbind` or `no_grad`, lest it get a gradient
        # wrong. No gradient gets past this base.
        if tensor._base is not None and (id(tensor._base) in bases or _is_marked(tensor._base)):
            torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)
    return list(bases.values())


def inputs_of(base: torch.Tensor, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that need an edge of their own."""
    return list({id(each): each for each in tensors if each.requires_grad and _base(each) is not base}.values())


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_marked(base: torch.Tensor) -> bool:
    return isinstance(base.grad_fn, NoDerivative._backward_cls)


def _check_can_record(kernel: str, name: str, tensor: torch.Tensor) -> None:
    base, fix = _base(tensor), "make the call under torch.no_grad()"
    if torch._C._are_functorch_transforms_active():
        raise GradientError(f"{kernel} has no derivative under torch.func", fix="use torch.autograd.grad")
    if tensor.requires_grad and base.grad_fn is None:
        rule = f"{kernel} writes {name!r}, which is a leaf that needs a gradient, or a view of one"
        raise GradientError(rule, fix=f"{fix}, as for PyTorch's own in-place operations")
    if tensor.is_inference():
        rule = f"{kernel} writes the inference tensor {name!r} from tensors that need a gradient"
        raise GradientError(rule, fix=f"{fix} or torch.inference_mode()")


def _restart_history(base: torch.Tensor) -> list[torch.Tensor] | None:
    """Drops the node of earlier calls if these tensors lead to all that it did, or else returns None.

    A loop that fills one buffer from the same weights would otherwise grow a chain of nodes without end.
    """
    if base.grad_fn is None:
        return []
    if not _is_marked(base) or base.grad_fn.inputs is None:
        return None
    earlier = []
    for tensor, its_base in base.grad_fn.inputs:
        survivor = its_base() if tensor() is None else tensor()
        if survivor is None or not survivor.requires_grad:
            return None
        earlier.append(survivor)
    base.detach_()
    return earlier


def _users_line() -> Location | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tmajit", "torch"):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)
