"""A call on the fake tensors of torch.compile becomes an operator, which is defined for it there and then.

The operator's arguments and name hold all that compiled code assumes of it, and it runs this process's kernel. So what
Inductor has on disk is right for any kernel that leads to the same graph.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from tmajit.backends.cuda.driver import Device
from tmajit.integrations.pytorch import derivatives, gradients
from tmajit.integrations.pytorch.gradients import Unsaved
from tmajit.integrations.pytorch.results import examples_of, result_sizes
from tmajit.integrations.pytorch.schema import Input, schema
from tmajit.integrations.pytorch.state import State, state_of
from tmajit.integrations.pytorch.writes import DeclaredWrites
from tmajit.ir.errors import Error
from tmajit.language.core.code_origin import is_the_users
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arrays import Array
from tmajit.runtime.arrays.device_array import DeviceArray
from tmajit.runtime.gradients import Backward, changed_state
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.outline import Outline

_library = torch.library.Library("tmajit", "FRAGMENT")
_operators: dict[Hashable, Any] = {}
_namesakes: Counter[str] = Counter()

_KINDS = (
    ((torch.Tensor,), "Tensor"),
    ((Unsaved,), "SymInt[]"),  # its sizes and then its strides
    ((bool, torch.SymBool), "bool"),
    ((int, torch.SymInt), "SymInt"),
    ((float, torch.SymFloat), "float"),
)


class _Result(NamedTuple):
    """It is dense, and shares no memory."""

    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory

    @staticmethod
    def like(example: Array) -> "_Result":
        order = sorted(range(len(example.shape)), key=lambda axis: -abs(example.strides[axis]))
        return _Result(getattr(torch, example.dtype.name), tuple(order))

    def empty(self, sizes: Sequence[int], device: torch.device) -> torch.Tensor:
        return torch.empty_permuted(sizes, self.order, dtype=self.dtype, device=device)


class _Signature(NamedTuple):
    inputs: tuple[Input, ...]  # the arguments that are not None, and then the sizes of each result
    written: tuple[str, ...]
    unsaved: tuple[tuple[str, torch.dtype], ...]
    results: tuple[_Result | int, ...]  # or the position of the argument that is returned


class _WithConstants(DeclaredWrites):
    """A call that names no constants is the quickest, since their key need not be made."""

    def __init__(self, kernel: Dispatcher, written: set[str], options: Mapping[str, Any]) -> None:
        super().__init__(kernel, written)
        self.constants = options

    def _located(self, arguments: Sequence[object], options: Mapping[str, object]) -> tuple[Call, Device | None]:
        return super()._located(arguments, {**options, **self.constants})


@lru_cache(maxsize=4096)
def _stand_in(numbers: tuple[int, ...], dtype: torch.dtype, device: torch.device, position: int) -> Array | DeviceArray:
    """On a GPU, of a type that the native door reads."""
    rank = len(numbers) // 2
    array = Unsaved(numbers[:rank], numbers[rank:], dtype, device).stand_in(position)
    return array if array.device is None else DeviceArray(array)


class _Operator:
    def __init__(
        self, kernel: Dispatcher, options: Mapping[str, Any], signature: _Signature, forward: State | None
    ) -> None:
        """`forward` is for a backward function's operator."""
        self._forward, self._state = forward, state_of(kernel, options) if forward or kernel._backward else None
        self._kernel = _WithConstants(kernel, set(signature.written), options)
        self._names, self._signature = kernel._parameters.names, signature
        self._made = [each for each in signature.results if isinstance(each, _Result)]
        self._positions = [self._names.index(each.name) for each in signature.inputs if each.name in self._names]
        self._unsaved = [(self._names.index(name), dtype) for name, dtype in signature.unsaved]
        self._first_tensor = [each.kind for each in signature.inputs].index("Tensor")

    def define(self) -> Any:
        constants = [(name, getattr(each, "__qualname__", type(each))) for name, each in self._kernel.constants.items()]
        digest = hashlib.sha256(repr((self._signature, constants)).encode()).hexdigest()[:12]
        stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', self._kernel._parameters.kernel).strip('_')}_{digest}"
        name = f"call_{stem}_{_namesakes[stem]}"
        _namesakes[stem] += 1
        inputs, written = self._signature.inputs, self._signature.written
        numbered = [each._replace(name=f"x{index}") for index, each in enumerate(inputs)]
        mutated = [new.name for old, new in zip(inputs, numbered, strict=True) if old.name in written]
        _library.define(name + schema(numbered, mutated, len(self._made)), tags=[torch.Tag.needs_exact_strides])
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tmajit::{name}", self._run_on_fakes, lib=_library)
        return getattr(torch.ops.tmajit, name).default

    def _run_on_fakes(self, *values: Any) -> object:
        device, sizes = values[self._first_tensor].device, values[len(self._positions) :]
        return _packed([result.empty(each, device) for result, each in zip(self._made, sizes, strict=True)])

    def _run(self, *values: Any) -> object:
        args: list[Any] = [None] * len(self._names)
        for position, value in zip(self._positions, values, strict=False):
            args[position] = value
        for position, dtype in self._unsaved:
            args[position] = _stand_in(tuple(args[position]), dtype, values[self._first_tensor].device, position)
        if self._state:
            if self._forward and not (self._state.holds() or self._forward.holds()):
                raise changed_state(self._kernel._parameters.kernel)
            self._state.note(args)
        returned = torch.no_grad()(self._kernel.__call__)(*args) if torch.is_grad_enabled() else self._kernel(*args)
        listed = returned if type(returned) is tuple else (returned,)
        if len(listed) != len(self._signature.results):
            raise self._changed()
        sizes = iter(values[len(self._positions) :])
        made: list[torch.Tensor] = []
        for tensor, promised in zip(listed, self._signature.results, strict=True):
            if isinstance(promised, _Result):
                made.append(self._as_promised(tensor, promised, next(sizes), (*made, *args)))
            elif tensor is not args[promised]:
                raise self._changed()
        return _packed(made)

    def _as_promised(self, tensor: Any, promised: _Result, sizes: list[int], others: Sequence[Any]) -> torch.Tensor:
        """A copy only for a view that skips elements or shares them, or one whose layout follows from the sizes."""
        if tensor.dtype != promised.dtype or list(tensor.shape) != sizes:
            raise self._changed()
        strides, step = tensor.stride(), 1
        is_dense = not tensor.storage_offset()
        for axis in reversed(promised.order):
            is_dense &= strides[axis] == step or sizes[axis] == 1
            step *= sizes[axis]
        if is_dense and tensor.data_ptr() not in [each.data_ptr() for each in others if hasattr(each, "data_ptr")]:
            return tensor
        return promised.empty(sizes, tensor.device).copy_(tensor)

    def _changed(self) -> Error:
        return Error(
            f"{self._kernel._parameters.kernel} returns other tensors than it did when torch.compile traced it",
            fix="call torch.compiler.reset() after changing the state that the kernel reads",
        )


def _packed(tensors: Sequence[torch.Tensor]) -> object:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def _in_graph(
    kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, Any], outline: Outline, forward: State | None = None
) -> Any:
    host, names = outline.host, kernel._parameters.names
    results = [
        each if isinstance(each, int) and each < host.arity else _Result.like(example)
        for each, example in zip(host.results, outline.results(), strict=True)
    ]
    # The library's ops branch on sizes only to choose their tiles, which is no reason to compile a graph again.
    sizes = result_sizes(outline, args, guards_branches=is_the_users(getattr(kernel, "fn", kernel)))
    if isinstance(kernel, Backward):
        sizes = [each.shape for name, each in zip(names, args, strict=True) if name in options["wanted"]]
    given = {name: each for name, each in zip(names, args, strict=True) if each is not None}
    given |= {f"sizes {at}": list(each) for at, each in enumerate(sizes) if isinstance(results[at], _Result)}
    signature = _Signature(
        tuple(Input.required(name, _kind(each)) for name, each in given.items()),
        tuple(names[index] for index in outline.traced.written),
        tuple((name, each.dtype) for name, each in given.items() if isinstance(each, Unsaved)),
        tuple(results),
    )
    key = kernel, ConstantsKey.of(options).key, signature, forward
    if forward:
        state_of(kernel, options).holds = outline.traced.guards
    if key not in _operators:
        _operators[key] = _Operator(kernel, options, signature, forward).define()
    returned = _operators[key](
        *([*each.shape, *each.strides] if isinstance(each, Unsaved) else each for each in given.values())
    )
    made = iter(returned if isinstance(returned, tuple) else [returned])
    listed = [args[each] if isinstance(each, int) else next(made) for each in results]
    return tuple(listed) if host.returns_tuple else next(iter(listed), None)


def _kind(value: object) -> str:
    return next((kind for types, kind in _KINDS if isinstance(value, types)), "SymInt[]")


def run_anywhere(forward: State, kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Given the state of a call's forward pass, this is a `gradients.Run` for real and fake tensors."""
    if not any(map(is_fake, args)):
        return gradients.run_now(kernel, args, options)
    try:
        outline = kernel._outline(examples_of(args), options)
        return _in_graph(kernel, args, options, outline, forward if isinstance(kernel, Backward) else None)
    except Error as error:
        if not isinstance(kernel, Backward):
            raise
        gradient = next(each for each in args if each is not None)
        wanted = [each for name, each in zip(kernel._parameters.names, args, strict=True) if name in options["wanted"]]
        return tuple(derivatives.refusal_when_run(gradient, each.shape, each.dtype, error) for each in wanted)


def traced(kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    names, examples = kernel._parameters.names, kernel._parameters.read(examples_of(args))
    tensors = {name: each for name, each in zip(names, args, strict=True) if isinstance(each, torch.Tensor)}
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
    if needs_gradient and kernel._backward:
        result = gradients.recorded(kernel, args, examples, options, partial(run_anywhere, state_of(kernel, options)))
        if result is not NotImplemented:
            return result
    outline = kernel._outline(examples, options)
    written = {names[index]: args[index] for index in outline.traced.written}
    run = partial(_in_graph, kernel, args, options, outline)
    return derivatives.run_without_derivative(kernel._parameters.kernel, run, tensors, written)
