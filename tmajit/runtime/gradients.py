"""A backward function as a kernel of its own, and what must be kept for it. Nothing here knows a framework.

That kernel's arguments are flat: the gradient of each result, then the results and the forward call's arguments, which
together are what is *kept*. For a kept array whose elements it does not read, a stand-in will do.
"""

import inspect
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tmajit import tracing
from tmajit.ir.auto import Auto
from tmajit.ir.errors import Error
from tmajit.ir.hardware.targets import Target
from tmajit.ir.host_program import View
from tmajit.language import Tensor
from tmajit.language.core.code_origin import is_the_users
from tmajit.runtime.arguments.call import Call, checked_options
from tmajit.runtime.arguments.constants import ConstantsKey
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import Argument, Array, GradientError, stand_in
from tmajit.runtime.arrays.array import dense_strides
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.kernel import Kernel
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.outline import Outline
from tmajit.tracing.cutting import accessed
from tmajit.tracing.traced import Request, Traced

_MAX_PLANS = 4096  # per kernel. There is one for each set of shapes, and it takes milliseconds to make
_STAND_INS = "_stand_ins"  # a constant with their positions, so that no launcher for other calls takes one


@dataclass(frozen=True)
class _Convention:
    forward: Parameters
    taken: Sequence[int]  # the forward arguments that the function declares
    count: int  # of the forward results
    is_tuple: bool
    wanted: frozenset[str] = frozenset()

    @property
    def names(self) -> list[str]:
        numbers = list(map(str, range(self.count))) if self.is_tuple else [""]
        return [f"{kind}{number}" for kind in ("_dy", "_y") for number in numbers] + list(self.forward.names)

    def arranged(self, arguments: Sequence[object]) -> list[object]:
        gradients, results, rest = (arguments[start:] for start in (0, self.count, 2 * self.count))
        first = [tuple(each[: self.count]) if self.is_tuple else each[0] for each in (gradients, results)]
        return first + [rest[index] for index in self.taken]

    def flattened(self, returned: object, arguments: Sequence[object]) -> tuple[object, ...]:
        given = dict(zip(self.forward.names, arguments[2 * self.count :], strict=True))
        if not isinstance(returned, dict) or not returned.keys() <= given.keys():
            raise GradientError(
                f"the gradient of {self.forward.kernel} returns a dict by the names of parameters, got {returned!r}",
                fix=f"use keys among {', '.join(given)}",
            )
        return tuple(self._checked(name, returned.get(name), given[name]) for name in given if name in self.wanted)

    def _checked(self, name: str, gradient: object, argument: Any) -> Tensor:
        if gradient is None:
            raise GradientError(
                f"{self.forward.kernel} has no derivative with respect to {name!r}, and its gradient was asked for",
                fix="return it from the kernel's backward function, or pass an array that needs no gradient",
            )
        if isinstance(gradient, Tensor) and gradient.dtype.is_float and _are_equal(gradient.shape, argument.shape):
            return gradient
        raise GradientError(
            f"the gradient of {name!r} in {self.forward.kernel} is a float tensor of its shape, got {gradient!r}",
            fix=f"allocate it as tj.allocate({name}.shape, {name}.dtype)",
        )


def _are_equal(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.eq, first, second))


def _touched(traced: Traced) -> set[int]:
    """The arguments whose elements it reads or returns."""
    buffers = {each for each in traced.host.results if isinstance(each, int)}
    for launch, each in zip(traced.host.launches, traced.kernels, strict=True):
        views = [launch.arguments[index] for _, index in accessed(each.kernel.body.ops, "reads")]
        buffers |= {view.buffer for view in views if isinstance(view, View)}
    return {buffer for buffer in buffers if buffer < traced.host.arity}


class Backward(Kernel):
    """It returns the wanted gradients, in the order of the forward kernel's parameters."""

    def __init__(self, fn: Callable[..., object], forward: Parameters, count: int, is_tuple: bool) -> None:
        self.declared = Parameters.of(fn)
        self._convention = _Convention(forward, forward.positions_for(self.declared), count, is_tuple)
        constants = {**self.declared.constants, "wanted": None, _STAND_INS: ()}
        make = inspect.Parameter
        listed = [make(name, make.POSITIONAL_OR_KEYWORD) for name in self._convention.names]
        listed += [make(name, make.KEYWORD_ONLY, default=default) for name, default in constants.items()]
        super().__init__(fn, Parameters(f"the gradient of {forward.kernel}", inspect.Signature(listed)))

    def _trace(self, request: Request) -> Traced:
        constants: Mapping[str, Any] = request.constants
        declared = {name: value for name, value in constants.items() if name in self.declared.constants}
        traced = tracing.trace(
            self.fn,
            *request._replace(constants=declared),
            is_watched=any(map(is_the_users, (self.fn, *declared.values()))),
            convention=replace(self._convention, wanted=constants["wanted"]),
        )
        count = self._convention.count
        for index in set(traced.written).difference(range(count, 2 * count) if declared.get("is_last") else ()):
            raise GradientError(
                f"{self._parameters.kernel} writes its argument {self._parameters.names[index].lstrip('_')!r}",
                fix="write to a tensor from tj.allocate, since others may still read that one",
            )
        return traced

    def _settled(self, call: Call, target: Target) -> Call:
        return replace(call, constants={name: value for name, value in call.constants.items() if name != _STAND_INS})

    def _executable(self, call: Call, target: Target) -> Executable:
        stand_ins: Any = call.constants.get(_STAND_INS, ())
        for index in _touched(self._traced_for(call)).intersection(stand_ins):
            raise GradientError(
                f"{self._parameters.kernel} reads {call.names[index].lstrip('_')!r}, which was not saved: at the "
                "forward call it did not read it, for a dense gradient of each result",
                fix="read the same tensors whatever the gradients' strides, and change no state that it depends on",
            )
        return super()._executable(self._settled(call, target), target)


def changed_state(kernel: str) -> GradientError:
    return GradientError(
        f"a Python value that {kernel} read has changed since the call, so its gradient would be another function's",
        fix="pass the value as an argument, or bind a loop's variable with functools.partial",
    )


class Plan(NamedTuple):
    """For the calls that are like one that has been looked at."""

    backward: Backward
    wanted: frozenset[str]
    saved: tuple[int, ...]  # the kept arrays whose elements are needed
    unsaved: tuple[int, ...]
    guards: tuple[Callable[[], bool], ...]  # of the forward trace, and of the backward one if there is one

    def check_state(self) -> None:
        """What only one of the two passes reads may change between them."""
        if not any(guard() for guard in self.guards):
            raise changed_state(self.backward._convention.forward.kernel)

    def options(
        self, forward_options: Mapping[str, object], *, deterministic: bool, is_last: bool = False
    ) -> dict[str, object]:
        """Of the backward call. A schedule is meant for the forward kernel's loops alone."""
        convention, declared = self.backward._convention, self.backward.declared.constants
        defaults = {
            name: value
            for name, value in convention.forward.constants.items()
            if not isinstance(value, Auto) or declared.get(name) is inspect.Parameter.empty
        }
        offered = {**defaults, **forward_options, "deterministic": deterministic, "is_last": is_last}
        options = {name: offered[name] for name in declared if name in offered}
        stand_ins = tuple(convention.count + index for index in self.unsaved)
        return options | {"wanted": self.wanted, _STAND_INS: stand_ins, "target": forward_options.get("target")}


class _Known(NamedTuple):
    plan: Plan | None
    guards: tuple[Callable[[], bool], ...]


class Gradient:
    """What is known of one kernel's backward function."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn
        self._kernels: dict[tuple[int, bool], Backward] = {}
        self._plans = BoundedTable[_Known](_MAX_PLANS)
        self._deciding: frozenset[int] = frozenset()  # the numbers whose values have made a difference

    @staticmethod
    def of(kernel: Dispatcher) -> "Gradient":
        assert kernel._backward
        if kernel not in _gradients or _gradients[kernel].fn is not kernel._backward:
            _gradients[kernel] = Gradient(kernel._backward)
        return _gradients[kernel]

    def plan(
        self,
        kernel: Dispatcher,
        arguments: Sequence[Argument],
        options: Mapping[str, object],
        wanted: frozenset[str],
        *,
        deterministic: bool,
    ) -> Plan | None:
        """None for a call that has no gradient, since it writes an argument or returns nothing."""
        constants = ConstantsKey.of(checked_options(kernel._parameters.kernel, options)[0])
        family = constants.key, options.get("schedule"), options.get("target"), wanted, deterministic
        known = self._plans.get((family, self._key(arguments)))
        if known is None or not all(guard() for guard in known.guards):
            known = self._looked_at(
                kernel._parameters, kernel._outline(arguments, options), options, wanted, deterministic
            )
            self._plans.put((family, self._key(arguments)), known, constants.held)
        return known.plan

    def _key(self, arguments: Sequence[Argument]) -> tuple[object, ...]:
        kinds = [each[1] if type(each) is Array else type(each) for each in arguments]
        return *kinds, *[(index, arguments[index]) for index in self._deciding if type(arguments[index]) is not Array]

    def _looked_at(
        self,
        forward: Parameters,
        outline: Outline,
        options: Mapping[str, object],
        wanted: frozenset[str],
        deterministic: bool,
    ) -> _Known:
        self._deciding |= outline.deciding_numbers()
        guards = outline.traced.guards
        if outline.traced.written or not outline.host.results:
            return _Known(None, (guards,))
        results, form = outline.results(), (len(outline.host.results), outline.host.returns_tuple)
        if form not in self._kernels:
            self._kernels[form] = Backward(self.fn, forward, *form)
        kept = [*results, *outline.call.arguments]
        arrays = tuple(index for index, each in enumerate(kept) if isinstance(each, Array))
        plan = Plan(self._kernels[form], wanted, arrays, (), (guards,))
        gradients = [
            stand_in(each.shape, dense_strides(each.shape), each.dtype, each.device, -1 - index)
            if each.dtype.is_float
            else None
            for index, each in enumerate(results)
        ]
        try:
            backward = plan.backward._outline([*gradients, *kept], plan.options(options, deterministic=deterministic))
        except Error:  # the gradient may never be asked for, or not that of every result
            return _Known(plan, (guards,))
        assert isinstance(backward.traced, Traced)
        self._deciding |= {index - 2 * len(results) for index in backward.deciding_numbers()}
        touched = {index - len(results) for index in _touched(backward.traced)}
        saved = tuple(index for index in arrays if index in touched)
        unsaved = tuple(index for index in arrays if index not in touched)
        both = guards, backward.traced.guards
        return _Known(plan._replace(saved=saved, unsaved=unsaved, guards=both), both)


_gradients: weakref.WeakKeyDictionary[Dispatcher, Gradient] = weakref.WeakKeyDictionary()
