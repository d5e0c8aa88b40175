"""A kernel that calls a kernel. The callee is traced on its own, and its host program joins the caller's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tmajit.backends.reference import Evaluator
from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op
from tmajit.ir.errors import CompileError
from tmajit.ir.host_program import Allocation, HostProgram, Launch, View
from tmajit.ir.schedule import Schedule
from tmajit.ir.steps import Step, Term
from tmajit.language.allocation import hidden_tensor
from tmajit.language.core.argument_classes import ArgumentClass, Field, ScalarClass, TensorClass, int_class
from tmajit.language.core.class_steps import ArrayTerms, int_is_of
from tmajit.language.core.context import activated, builder, is_tracing, tracer, unobserved
from tmajit.language.core.host_values import HostValues, check_at_top_level, host_values
from tmajit.language.core.operands import as_tile, convert, index_value
from tmajit.language.core.promotion import as_number
from tmajit.language.core.tile import Tile, describe
from tmajit.language.reshaped_views import standalone
from tmajit.language.tensor import Tensor
from tmajit.tracing.functions import call
from tmajit.tracing.traced import DeviceKernel, Request, Traced

_Binding = ArrayTerms | Term | None


@dataclass
class KernelCall:
    kernels: list[DeviceKernel]
    launches: list[Launch]
    written: set[int]  # buffers


@dataclass
class KernelCalls:
    """Those of one trace. Each is marked in the kernel's body, until that is cut, by an op of no declared kind."""

    schedule: Schedule = field(default_factory=Schedule)  # the caller's
    by_marker: dict[Op, KernelCall] = field(default_factory=dict)
    guards: list[Callable[[], bool]] = field(default_factory=list)
    constants: list[object] = field(default_factory=list)  # the callees' guards fail once these are gone


def array_of(host: HostValues, tensor: Tensor, what: str) -> ArrayTerms:
    storage = standalone(tensor, what)
    assert storage.strides is not None
    base = host.array(storage.pointer.source["index"])
    offset, *numbers = (
        host.needed(each if isinstance(each, int) else index_value(each), what)
        for each in (storage.offset, *storage.sizes, *storage.strides)
    )
    sizes, strides = tuple(numbers[: tensor.ndim]), tuple(numbers[tensor.ndim :])
    return ArrayTerms(base.buffer, base.dtype, base.offset + offset, sizes, strides)


def evaluate_call(fn: FunctionType, args: Sequence[object], constants: Mapping[str, object]) -> object:
    """For the reference."""
    b = builder()
    assert isinstance(b, Evaluator)
    outer, b.has_float64_array = b.has_float64_array, any(_is_float64_tensor(each) for each in args)
    try:
        return call(
            fn, [each if each is None or isinstance(each, Tensor) else as_tile(each) for each in args], constants
        )
    finally:
        b.has_float64_array = outer


def _is_float64_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is dt.float64


@unobserved
def trace_call(
    name: str,
    args: Mapping[str, object],
    constants: Mapping[str, object],
    schedule: Schedule | None,
    traced_for: Callable[[Request], Traced],
) -> object:
    b, host = tracer(), check_at_top_level(f"a call of the kernel {name}")
    classes: list[ArgumentClass] = []
    bindings: list[_Binding] = []
    groups: dict[int, int] = {}  # the callee's, by the caller's
    for index, (parameter, value) in enumerate(args.items()):
        class_, binding = _bound(host, value, f"the argument {parameter!r} of {name}")
        if isinstance(class_, TensorClass):
            class_ = class_._replace(group=index if class_.empty else groups.setdefault(class_.group, index))
        classes.append(class_)
        bindings.append(binding)

    def read(asked: Field) -> Any:
        return host.value(_field(host, bindings, asked))

    with activated(None):
        traced = traced_for(
            Request(tuple(classes), constants, read, b.target, schedule or b.part(KernelCalls).schedule)
        )
    host.reads_target |= traced.target is not None
    inclusion = _Inclusion(host, traced.host, bindings)
    written = {each.buffer for index in traced.written if isinstance(each := bindings[index], ArrayTerms)}
    kernels = [each._replace(schedule=each.schedule or schedule) for each in traced.kernels]
    calls, marker = b.part(KernelCalls), Op("call", [], {}, loc=b.loc)
    calls.by_marker[marker] = KernelCall(kernels, list(map(inclusion.launch, traced.host.launches)), written)
    calls.guards.append(traced.guards)
    calls.constants += constants.values()
    b.kernel.body.ops.append(marker)
    results = [inclusion.result(each, list(args.values())) for each in traced.host.results]
    return tuple(results) if traced.host.returns_tuple else next(iter(results), None)


def _bound(host: HostValues, value: object, what: str) -> tuple[ArgumentClass, _Binding]:
    if value is None:
        return None, None
    if isinstance(value, Tensor):
        array = array_of(host, value, what)
        return host.classify(array, host.group_of(array.buffer))
    if isinstance(value, Tile) and not value.shape:
        kind = "float" if value.dtype.is_float else "bool" if value.dtype is dt.bool_ else "int"
        term = host.needed(convert(value, dt.float64 if kind == "float" else dt.int64), what)
    elif (number := as_number(value)) is not None:
        kind, term = type(number).__name__, host.steps.term(number)
    else:
        raise CompileError(
            f"{what} is a tensor, a number or None, got {describe(value)}",
            fix="store a tile in a tensor from tj.allocate, or make the callee a @tj.function",
        )
    if kind != "int":
        return ScalarClass(kind), term
    class_ = int_class(host.value(term))
    host.steps.add("expect", int_is_of(term, class_))
    return class_, term


def _field(host: HostValues, bindings: Sequence[_Binding], asked: Field) -> Term:
    if asked.field == "num_sms":
        return host.steps.add("num_sms")
    binding = bindings[asked.argument]
    if not isinstance(binding, ArrayTerms):
        assert binding is not None
        return binding
    if asked.field == "disjoint":
        return host.steps.term(0)  # their spans overlap, and only for a call's own arguments can Python look closer
    if asked.axis is None:
        return binding.address
    return (binding.sizes if asked.field == "size" else binding.strides)[asked.axis]


@unobserved
def share_elements(first: Tensor, second: Tensor, *, unless_same: bool) -> bool:
    """Decides it for two whole arguments. With `unless_same`, not if they are the very same view."""
    if not is_tracing():
        return False  # the reference runs one tile after another
    host = host_values()
    x, y = (array_of(host, each, "an overlap") for each in (first, second))
    if host.group_of(x.buffer) != host.group_of(y.buffer):
        return False
    if unless_same and (x.dtype, len(x.sizes)) == (y.dtype, len(y.sizes)):
        pairs = zip((x.address, *x.sizes, *x.strides), (y.address, *y.sizes, *y.strides), strict=True)
        if host.decide(host.steps.all(one.equals(other) for one, other in pairs)):
            return False
    if host.decide(x.is_apart_from(y)):
        return False
    return not host.decide(host.steps.add("disjoint", index=x.buffer, other=y.buffer))


class _Inclusion:
    """A callee's host program, in the caller's steps and buffers."""

    def __init__(self, host: HostValues, callee: HostProgram, bindings: Sequence[_Binding]) -> None:
        self._host, self._callee, self._bindings = host, callee, bindings
        self._shift = host.arity + len(host.allocations) - callee.arity  # of the numbers of its allocations
        self._terms = host.steps.include(callee.steps, self._replaced)
        host.allocations += [Allocation(each.name, self._array(each.view).view) for each in callee.allocations]

    def _replaced(self, step: Step, operands: list[Term]) -> Term | None:
        if step.op == "pointer" and step.attrs["index"] >= self._callee.arity:
            return self._host.steps.add("pointer", index=step.attrs["index"] + self._shift)
        return _field(self._host, self._bindings, Field.of(step)) if step.op in ("arg", "pointer", "disjoint") else None

    def _array(self, view: View) -> ArrayTerms:
        buffer, offset = view.buffer + self._shift, self._terms[view.offset]
        if view.buffer < self._callee.arity:
            base = self._bindings[view.buffer]
            assert isinstance(base, ArrayTerms)
            buffer, offset = base.buffer, base.offset + offset
        sizes, strides = (tuple(self._terms[each] for each in positions) for positions in (view.sizes, view.strides))
        return ArrayTerms(buffer, dt.BY_NAME[view.dtype], offset, sizes, strides)

    def launch(self, launch: Launch) -> Launch:
        def moved(argument: View | int | str | None) -> View | int | str | None:
            if isinstance(argument, View):
                return self._array(argument).view
            return self._terms[argument].position if isinstance(argument, int) else argument

        return Launch(launch.names, tuple(map(moved, launch.arguments)))

    def result(self, result: View | int, args: Sequence[object]) -> object:
        buffer = result if isinstance(result, int) else result.buffer
        if buffer < self._callee.arity:
            return args[buffer]
        name, whole = self._callee.allocations[buffer - self._callee.arity]
        return hidden_tensor(name, self._array(whole if isinstance(result, int) else result))
