"""What a kernel that returns its results will return, worked out for PyTorch's fake tensors."""

import ast
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

from tmajit.ir.host_program import View
from tmajit.ir.steps import ARITHMETIC, Source, Step, needed_by, value_of
from tmajit.language.core.argument_classes import Field
from tmajit.runtime.arrays import Array, as_dtype, stand_in
from tmajit.runtime.bundles.loading import Bundle
from tmajit.runtime.kernel import Kernel
from tmajit.runtime.launch.allocations import output_positions
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.evaluation import source_of
from tmajit.runtime.launch.outline import Outline
from tmajit.tracing.syntax.source import MissingSource, definition_of

if TYPE_CHECKING:
    import torch

_UNKNOWN_SIZE = 64  # stands for one that depends on data
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
    "floordiv": lambda x, y: x // y if y != 0 else 0,
    "and": operator.and_,
    "or": operator.or_,
}


def count_of(kernel: Dispatcher) -> int:
    """How many tensors its `return` statements seem to give."""
    if isinstance(kernel, Bundle):
        return kernel._result_count
    assert isinstance(kernel, Kernel)
    with suppress(MissingSource):
        waiting: list[ast.AST] = list(ast.iter_child_nodes(definition_of(cast(FunctionType, kernel.fn))))
        for node in waiting:
            if isinstance(node, ast.Return) and node.value and getattr(node.value, "value", True) is not None:
                return len(node.value.elts) if isinstance(node.value, ast.Tuple) else 1
            if not isinstance(node, ast.FunctionDef | ast.Lambda):
                waiting += ast.iter_child_nodes(node)
    return 0


def ordinal_of(device: "torch.device") -> int | None:
    return (device.index or 0) if device.type == "cuda" else None


def fake_results(outline: Outline, args: Sequence[Any]) -> list[Any]:
    """Sizes may be symbolic. PyTorch then gets a guard for each branch on them that the kernel took."""
    import torch

    host, values = outline.host, _symbolic_values(outline, args, output_positions(outline.host), guards_branches=True)
    device = next((each.device for each in args if isinstance(each, torch.Tensor)), "cpu")
    results = []
    for result in host.results:
        whole = host.allocations[(result.buffer if isinstance(result, View) else result) - host.arity].view
        made = torch.empty([values[each] for each in whole.sizes], dtype=getattr(torch, whole.dtype), device=device)
        if isinstance(result, View):
            sizes, strides = ([values[each] for each in positions] for positions in (result.sizes, result.strides))
            made = made.as_strided(sizes, strides, values[result.offset])
        results.append(made)
    return results


def result_sizes(outline: Outline, args: Sequence[Any], *, guards_branches: bool) -> list[Sequence[Any]]:
    """Without `guards_branches`, the only guards are for the sizes and numbers that the kernel made static."""
    host = outline.host

    def positions(result: View | int) -> Sequence[int]:
        if isinstance(result, View):
            return result.sizes
        return host.allocations[result - host.arity].view.sizes if result >= host.arity else ()

    every = list(map(positions, host.results))
    values = _symbolic_values(outline, args, list(chain(*every)), guards_branches=guards_branches)
    return [[values[position] for position in each] for each in every]


def examples_of(args: Sequence[Any]) -> tuple[object, ...]:
    """Stand-ins for the tensors, and plain numbers."""
    return tuple(_stand_in(each, at) if hasattr(each, "stride") else hint(each) for at, each in enumerate(args))


def _stand_in(tensor: Any, position: int) -> Array:
    shape, strides = (list(map(hint, each)) for each in (tensor.shape, tensor.stride()))
    array = stand_in(shape, strides, as_dtype(tensor.dtype), ordinal_of(tensor.device), position)
    return array.view(shape, strides, hint(tensor.storage_offset()))


def hint(number: Any) -> Any:
    """Its value in the call that is being compiled, without the guard that `int()` would add."""
    if not hasattr(number, "node"):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.pytype(number.node.hint)


def _symbolic_values(outline: Outline, args: Sequence[Any], roots: list[int], *, guards_branches: bool) -> list[Any]:
    steps = outline.host.steps

    def given(field: Field) -> Any:
        value = args[field.argument]
        return value if field.axis is None else (value.shape if field.field == "size" else value.stride())[field.axis]

    def source(step: Step) -> Any:
        return given(Field.of(step)) if step.op == "arg" else source_of(outline.call.field, len(args))(step)

    for field, _ in getattr(outline.traced, "statics", ()):
        int(given(field))
    branches = [position for position, step in enumerate(steps) if guards_branches and step.attrs.get("is_branch")]
    values: list[Any] = [None] * len(steps)
    for position in needed_by(steps, [*branches, *roots]):
        values[position] = _symbolic_value(steps[position], values, source)
    for position in branches:
        bool(values[position])
    for position in roots:
        values[position] = _number(values[position])
    return values


def _is_condition(value: object) -> bool:
    return type(value).__name__ in ("bool", "SymBool")


def _number(value: Any) -> Any:
    return int(bool(value)) if _is_condition(value) else value


def _symbolic_value(step: Step, values: Sequence[Any], source: Source) -> Any:
    """A condition stays symbolic for as long as it can, so that a guard is on the whole of it and not on each part."""
    import torch

    if step.op not in ARITHMETIC:
        return value_of(step, values, source)
    operands = [values[each] for each in step.operands]
    if step.op in ("and", "or") and all(map(_is_condition, operands)):
        return _SYMBOLIC[step.op](*operands)
    if step.op == "eq" and _is_condition(operands[0]) and type(operands[1]) is int and operands[1] in (0, 1):
        return operands[0] if operands[1] else torch.sym_not(operands[0])
    functions = {**ARITHMETIC, **_SYMBOLIC, "min": torch.sym_min, "max": torch.sym_max}
    return functions[step.op](*map(_number, operands))
