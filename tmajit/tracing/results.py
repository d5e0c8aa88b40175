"""What a kernel returns: allocated tensors, views of them, its own array arguments, or a tuple of these."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tmajit.backends.reference import Evaluator
from tmajit.backends.reference.evaluator import contents
from tmajit.ir.errors import CompileError
from tmajit.ir.host_program import View
from tmajit.language.core.context import unobserved
from tmajit.language.core.host_values import HostValues
from tmajit.language.core.tile import describe
from tmajit.language.reshaped_views import standalone
from tmajit.language.tensor import Tensor
from tmajit.tracing.kernel_calls import array_of

_USE = "a returned view"


class Evaluated(NamedTuple):
    """One result of the reference."""

    name: str  # of the argument or the allocation
    array: np.ndarray
    whole: np.ndarray  # that of which it is a view
    argument: int | None  # if it is one


def _listed(returned: object) -> list[Tensor]:
    items: list[Any] = list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]
    for item in items:
        if not isinstance(item, Tensor):
            raise CompileError(
                f"a kernel returns nothing, a tensor or a tuple of tensors, got {describe(item)}",
                fix="store it into a tensor from tj.allocate, and return that",
            )
    return items


def _position(tensor: Tensor, arguments: Sequence[object]) -> int | None:
    return next((index for index, each in enumerate(arguments) if each is tensor), None)


def _view_of_argument(tensor: Tensor) -> CompileError:
    return CompileError(
        f"a kernel can return its argument `{tensor.storage.name}` whole, but not a view of it",
        fix="make the view outside the kernel, or copy it into a tensor from tj.allocate",
    )


@unobserved
def described(host: HostValues, returned: object, arguments: Sequence[object]) -> tuple[View | int, ...]:
    """As `HostProgram.results`."""
    results: list[View | int] = []
    for tensor in _listed(returned):
        host.become_whole()
        if (position := _position(tensor, arguments)) is not None:
            results.append(position)
            continue
        view = array_of(host, tensor, _USE).view
        if view.buffer < host.arity:
            raise _view_of_argument(tensor)
        results.append(view.buffer if _is_whole(host, tensor) else view)
    return tuple(results)


def _is_whole(host: HostValues, tensor: Tensor) -> bool:
    is_unchanged = tensor.is_unsliced and tensor.axes == tuple(range(len(tensor.spans)))
    return is_unchanged and tensor.storage.value in host.whole_allocations


def evaluated(b: Evaluator, returned: object, arguments: Sequence[object]) -> Evaluated | tuple[Evaluated, ...] | None:
    results = []
    for tensor in _listed(returned):
        name, position = tensor.storage.name, _position(tensor, arguments)
        if position is not None:
            results.append(Evaluated(name, b.arguments[position], b.arguments[position], position))
            continue
        if not name.startswith("allocation "):
            raise _view_of_argument(tensor)
        whole, strided = b.arguments[int(name.split()[1])], contents(standalone(tensor, _USE).value)
        offset = strided.offset * whole.itemsize if all(strided.sizes) else 0
        strides = [stride * whole.itemsize for stride in strided.strides]
        array = np.ndarray(strided.sizes, whole.dtype, whole.reshape(-1).view(np.uint8).data, offset, strides)
        results.append(Evaluated(name, array, whole, None))
    return tuple(results) if isinstance(returned, tuple) else next(iter(results), None)
