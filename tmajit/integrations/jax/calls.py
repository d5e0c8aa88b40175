"""A call on JAX's tracers becomes a foreign call, with the kernel's backward function as its custom VJP."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tmajit.integrations.jax.sites import Site
from tmajit.ir.errors import ArgumentError
from tmajit.ir.host_program import View
from tmajit.runtime.arguments.call import checked_options
from tmajit.runtime.arguments.constants import ConstantsKey, constant_key
from tmajit.runtime.arrays import Argument, Array, as_dtype, stand_in, xla_ffi
from tmajit.runtime.arrays.array import dense_strides, no_derivative
from tmajit.runtime.bounded_table import BoundedTable
from tmajit.runtime.gradients import Gradient, Plan, changed_state
from tmajit.runtime.launch import simulation
from tmajit.runtime.launch.dispatch import Dispatcher

_MAX_SITES = 1024
_sites = BoundedTable[Site](_MAX_SITES)


@cache
def _gpu() -> int | None:
    """A trace does not say where it will run, so it is compiled for the GPU if JAX has one."""
    try:
        return jax.local_devices(backend="cuda")[0].local_hardware_id
    except RuntimeError:
        return None


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _examples(kernel: Dispatcher, args: Sequence[Any]) -> list[Argument]:
    def example(position: int, each: Any) -> object:
        if _is_array(each) or isinstance(each, jax.ShapeDtypeStruct):
            if any(map(jax.export.is_symbolic_dim, each.shape)):
                rule = f"{kernel._parameters.kernel}: one array has the symbolic shape {each.shape}"
                raise ArgumentError(rule, fix="trace the call for each size")
            return stand_in(each.shape, dense_strides(each.shape), as_dtype(each.dtype), _gpu(), position)
        if hasattr(each, "shape") and not isinstance(each, np.generic):
            rule = f"{kernel._parameters.kernel}: JAX is tracing the call, and one array is a {type(each).__name__}"
            raise ArgumentError(rule, fix="pass JAX's arrays or numpy's")
        return each

    return kernel._parameters.read([example(position, each) for position, each in enumerate(args)])


def _site_for(kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, object]) -> Site:
    name, arguments = kernel._parameters.kernel, _examples(kernel, args)
    checked_options(name, options)
    operands = tuple(index for index, each in enumerate(args) if _is_array(each))
    kinds = tuple(each.layout if isinstance(each, Array) else constant_key(each) for each in arguments)
    key, settings = (kernel, kinds, operands, ConstantsKey.of(options).key), simulation.active()
    if (site := _sites.get((key, id(settings)))) and site.is_current():
        return site
    traced = kernel._outline(arguments, options).traced
    if traced.written or not traced.host.results:
        fault = f"writes {kernel._parameters.names[traced.written[0]]!r}" if traced.written else "returns nothing"
        raise ArgumentError(
            f"{name} {fault}, but it is being traced by JAX, whose arrays are immutable",
            fix="make the result with tj.allocate, and return it",
        )
    site = Site(kernel, arguments, options, operands)
    _sites.put((key, id(settings)), site)  # which keeps the settings and the constants alive
    return site


def _buffer_for(kernel: str, allocation: Array, *, is_returned: bool) -> jax.ShapeDtypeStruct:
    dtype = allocation.dtype.dtype
    if not is_returned:
        return jax.ShapeDtypeStruct((*allocation.shape, dtype.itemsize), np.uint8)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentError(f"{kernel} returns {dtype}, which JAX does not use", fix="turn on jax_enable_x64")
    return jax.ShapeDtypeStruct(allocation.shape, dtype)


def _viewed(whole: jax.Array, view: Array, offset: int) -> jax.Array:
    flat, order = whole.reshape(-1), sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    shape, strides = ([numbers[axis] for axis in order] for numbers in (view.shape, view.strides))
    if all(size <= 1 or x == y for size, x, y in zip(shape, strides, dense_strides(shape), strict=True)):
        return flat[offset : offset + math.prod(shape)].reshape(shape).transpose(np.argsort(order).tolist())
    return flat[offset + sum(each * stride for each, stride in zip(jnp.indices(view.shape), view.strides, strict=True))]


def _varying_axes(array: jax.Array) -> frozenset[str]:
    """Under `jax.shard_map`, the mesh's axes along which it differs between devices."""
    kind = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _varying_like(args: Sequence[Any], value: Any) -> Any:
    if not _is_array(value):
        return value
    missing = frozenset().union(*map(_varying_axes, filter(_is_array, args))) - _varying_axes(value)
    return jax.lax.pcast(value, tuple(missing), to="varying") if missing else value


def _run(site: Site, args: Sequence[Any]) -> list[Any]:
    host, name = site.outline.host, site.outline.call.kernel
    buffers = [
        _buffer_for(name, each, is_returned=buffer in host.returned_allocations)
        for buffer, each in enumerate(site.allocations, host.arity)
    ]
    made = [*args, *xla_ffi.call(site.number, list(filter(_is_array, args)), buffers)] if buffers else args

    def result(each: View | int, example: Array) -> Any:
        if isinstance(each, int):
            return made[each]
        start = site.allocations[each.buffer - host.arity].address
        return _viewed(made[each.buffer], example, (example.address - start) // example.dtype.itemsize)

    return [_varying_like(args, each) for each in map(result, host.results, site.outline.results())]


@jax.tree_util.register_static
class _Unsaved:
    """All of the residuals but their arrays."""

    def __init__(self, plan: Plan | None, kept: list[Any], wanted: Sequence[bool]) -> None:
        self.plan, self.kept, self.wanted = plan, kept, wanted


class _Call(NamedTuple):
    """Its methods are those of a `jax.custom_vjp`, on the arguments that are arrays."""

    kernel: Dispatcher
    site: Site
    options: Mapping[str, object]
    positions: Sequence[int]
    others: Sequence[object]  # all the arguments, with no arrays in their places

    def args(self, arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.positions, arrays, strict=True))
        return [given.get(index, each) for index, each in enumerate(self.others)]

    def differentiable(self, *arrays: jax.Array) -> list[jax.Array]:
        function = jax.custom_vjp(lambda *arrays: _run(self.site, self.args(arrays)))
        function.defvjp(self.forward, self.backward, symbolic_zeros=True)
        return function(*arrays)

    def forward(self, *primals: Any) -> tuple[list[jax.Array], tuple[dict[int, jax.Array], _Unsaved]]:
        kernel, arrays = self.kernel, [each.value for each in primals]
        is_wanted = [each.perturbed and jnp.issubdtype(each.value.dtype, jnp.floating) for each in primals]
        results, args, plan = self.differentiable(*arrays), self.args(arrays), None
        if kernel._backward:
            if not self.site.is_current():  # `jit` traced the call earlier
                raise changed_state(kernel._parameters.kernel)
            names = [kernel._parameters.names[index] for index in self.positions]
            wanted = frozenset(name for name, flag in zip(names, is_wanted, strict=True) if flag)
            plan = Gradient.of(kernel).plan(kernel, _examples(kernel, args), self.options, wanted, deterministic=False)
        kept = [*results, *args]
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype) if _is_array(each) else each for each in kept]
        return results, (
            {index: kept[index] for index in (plan.saved if plan else ())},
            _Unsaved(plan, types, is_wanted),
        )

    def backward(self, residuals: tuple[dict[int, jax.Array], _Unsaved], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (saved, rest), count = residuals, len(cotangents)
        given = [None if isinstance(each, SymbolicZero) or each.dtype == jax.float0 else each for each in cotangents]
        if all(each is None for each in given) or not any(rest.wanted):
            return (None,) * len(self.positions)
        if rest.plan is None:
            raise no_derivative(self.kernel._parameters.kernel, "jax.lax.stop_gradient")
        rest.plan.check_state()
        kept = [saved.get(index, each) for index, each in enumerate(rest.kept)]
        found = iter(traced(rest.plan.backward, [*given, *kept], rest.plan.options(self.options, deterministic=False)))
        dtypes = [kept[count + index].dtype for index in self.positions]
        return tuple(
            next(found).astype(dtype) if flag else None for flag, dtype in zip(rest.wanted, dtypes, strict=True)
        )


def traced(kernel: Dispatcher, args: Sequence[Any], options: Mapping[str, object]) -> Any:
    args = [jnp.asarray(each) if _is_array(each) else each for each in args]
    args = [_varying_like(args, each) for each in args]  # so that JAX sums the gradients of replicated ones
    site, positions = _site_for(kernel, args, options), [index for index, each in enumerate(args) if _is_array(each)]
    call = _Call(kernel, site, options, positions, [None if _is_array(each) else each for each in args])
    results = call.differentiable(*filter(_is_array, args))
    return tuple(results) if site.outline.host.returns_tuple else results[0]
