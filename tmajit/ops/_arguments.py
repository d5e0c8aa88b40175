"""What makes an op a kernel, and the checks of its arguments, which are traced like the rest of it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tmajit as tj
from tmajit import tracing
from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.language.core.code_origin import is_the_users
from tmajit.language.core.context import is_tracing
from tmajit.language.core.host_values import host_values
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.arrays import ArrayLike, as_dtype
from tmajit.runtime.arrays.frameworks import (
    NotAnArray,
    is_being_compiled,
    may_need_gradient,
    outside_the_graph,
    read_array,
)
from tmajit.runtime.launch.allocations import announce_writes
from tmajit.tracing.kernel_calls import share_elements
from tmajit.tracing.traced import Request, Traced

REAL = (dt.float16, dt.bfloat16, dt.float32)
INDICES = (dt.int32, dt.int64)

ArrayT = TypeVar("ArrayT", bound=ArrayLike)  # an op's result is of its first argument's framework
_Function = TypeVar("_Function", bound=Callable[..., object])


class LibraryKernel(tj.Kernel):
    """The library's code does not change, so only a trace that may run the user's is watched for changes."""

    def _trace(self, request: Request) -> Traced:
        return tracing.trace(self.fn, *request, is_watched=any(map(is_the_users, request.constants.values())))


class _OpParameters(Parameters):
    def refusal(self, name: str, value: object, error: ArgumentError) -> ArgumentError:
        if isinstance(error, NotAnArray) and not isinstance(value, tj.TensorSpec):
            return _not_an_array(self.kernel, name, type(value).__name__)
        return ArgumentError(f"{self.kernel}, argument `{name}`: {error.rule}", fix=error.fix)


class OpKernel(tj.Kernel):
    """All of an op: it checks, allocates, chooses tiles and calls device kernels. It calls none of the user's code."""

    def __init__(self, fn: Callable[..., object]) -> None:
        super().__init__(fn)
        self.__name__ = fn.__name__.lstrip("_")
        self._parameters = _OpParameters(f"ops.{self.__name__}", self._parameters.signature, fn.__globals__)

    def _trace(self, request: Request) -> Traced:
        try:
            return tracing.trace(self.fn, *request, is_watched=False)
        except ArgumentError as error:  # the caller's mistake, so no line of the library's is to blame
            raise ArgumentError(error.rule, fix=error.fix) from None


def runs(kernel: tj.Kernel, *, autocast: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    """For an op's public function, which gives the kernel its typed signature and hashable constants.

    `autocast` names the operands that take the dtype of `torch.autocast`.
    """
    kernel._autocast = autocast

    def with_kernel(function: _Function) -> _Function:
        vars(function)["kernel"] = kernel
        return function

    return with_kernel


def hashable(setting: Any) -> object:
    """Sequences as tuples, and whatever stands for an int as one."""
    if setting is None or type(setting) is int or isinstance(setting, bool):
        return setting
    if isinstance(setting, tuple | list):
        return tuple(map(hashable, setting))
    try:
        return operator.index(setting)
    except TypeError:
        return setting


def with_number(op: str, name: str, value: Any, run: Callable[[Any], Any]) -> Any:
    """For a number that is not a Python float. An array of one element passes for one, and the result depends on it."""
    if is_being_compiled():
        if isinstance(value, int | float):
            return run(float(value))
        return outside_the_graph(with_number)(op, name, value, run)
    if isinstance(value, tj.Tile):
        return run(value)
    if not hasattr(value, "__float__"):
        raise ArgumentError(f"ops.{op}: `{name}` must be a finite number, got {value!r}", fix="pass a float")
    try:
        array = read_array(value)
    except ArgumentError as error:
        raise ArgumentError(f"ops.{op}, argument `{name}`: {error.rule}", fix=error.fix) from None
    result = run(float(value))
    for each in result if isinstance(result, tuple) else [result]:
        keeps_its_gradient = may_need_gradient(each) and not may_need_gradient(value)
        if array is not None and not isinstance(each, tj.Tensor) and not keeps_its_gradient:
            announce_writes(f"ops.{op}", ("out", name), (read_array(each), array), [0])
    return result


def _not_an_array(op: str, name: str, kind: str) -> ArgumentError:
    return ArgumentError(f"{op}: `{name}` must be an array, got {kind}", fix="pass a host or GPU array")


def shown(tensor: tj.Tensor) -> str:
    """For a refusal: it makes the sizes static."""
    return f"{tensor.dtype.short}[{','.join(map(str, tj.static(tensor.shape)))}]"


def are_equal(first: Sequence[tj.Index], second: Sequence[tj.Index]) -> bool:
    return len(first) == len(second) and all(x == y for x, y in zip(first, second, strict=True))


class Arguments:
    """The tensors of one trace of an op. A check that fails needs a trace of its own, which raises."""

    def __init__(self, op: str) -> None:
        self._op = f"ops.{op}"
        self._tensors: dict[str, tj.Tensor] = {}
        if is_tracing():
            host_values().become_whole()

    def refuse(self, rule: str, fix: str) -> ArgumentError:
        return ArgumentError(f"{self._op}: {rule}", fix=fix)

    def check(self, name: str, value: object, ranks: Sequence[int] = (), dtypes: Sequence[dt.DType] = ()) -> tj.Tensor:
        if not isinstance(value, tj.Tensor):
            raise _not_an_array(self._op, name, "None" if value is None else "a number")
        if ranks and value.ndim not in ranks:
            wanted = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise self.refuse(f"`{name}` must have rank {wanted}, got {shown(value)}", "reshape it")
        if dtypes and value.dtype not in dtypes:
            raise self.refuse(f"`{name}` must be {' or '.join(map(str, dtypes))}, got {shown(value)}", "convert it")
        self._tensors[name] = value
        return value

    def shaped(self, name: str, value: object, shape: Sequence[tj.Index], dtypes: Sequence[dt.DType] = ()) -> tj.Tensor:
        tensor = self.check(name, value, dtypes=dtypes)
        if not are_equal(tensor.shape, shape):
            rule = f"`{name}` must have shape {tj.static(tuple(shape))}, got {shown(tensor)}"
            raise self.refuse(rule, "check the arguments' shapes")
        return tensor

    def number(self, name: str, value: object) -> tj.Scalar:
        if not isinstance(value, tj.Tile):
            raise self.refuse(f"`{name}` must be a number", "pass a float")
        return value.astype(tj.float64)

    def output(
        self, out: tj.Tensor | None, shape: Sequence[tj.Index], dtype: object, in_place: str | None = None
    ) -> tj.Tensor:
        """`in_place` names an input that `out` may be."""
        if out is None:
            return tj.allocate(tuple(shape), as_dtype(dtype))
        inputs = dict(self._tensors)
        self.check_apart("out", self.shaped("out", out, shape), inputs, in_place)
        return out

    def check_apart(
        self, name: str, tensor: tj.Tensor, inputs: Mapping[str, tj.Tensor], in_place: str | None = None
    ) -> None:
        for other_name, other in inputs.items():
            if share_elements(tensor, other, unless_same=other_name == in_place):
                raise self.refuse(f"`{name}` overlaps `{other_name}`", "write to an array of its own")
