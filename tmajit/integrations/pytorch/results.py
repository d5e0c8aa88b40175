"""What a kernel that returns its results will return, worked out for PyTorch's fake tensors."""

import ast
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, cast

from tmajit.ir.host_program import UNALLOCATED, HostProgram, View
from tmajit.ir.steps import Step, needed_by, value_of
from tmajit.runtime.arrays import as_dtype, stand_in
from tmajit.runtime.bundles.loading import Bundle
from tmajit.runtime.kernel import Kernel
from tmajit.runtime.launch.allocations import output_positions
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.tracing.syntax.source import MissingSource, definition_of

_UNKNOWN_SIZE = 64  # stands for one that depends on data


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


def fake_results(host: HostProgram, args: Sequence[Any], sms: int) -> list[Any]:
    """Sizes may be symbolic. PyTorch then gets a guard for each branch on them that the kernel took."""
    import torch

    values = _symbolic_values(host, args, sms)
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


def examples_of(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple(_example(each, position) for position, each in enumerate(args))


def _example(value: Any, position: int = 0) -> Any:
    """Without the guard that `int()` would add."""
    if hasattr(value, "storage_offset"):
        shape, strides = (list(map(_example, each)) for each in (value.shape, value.stride()))
        device = (value.device.index or 0) if value.device.type == "cuda" else None
        array = stand_in(shape, strides, as_dtype(value.dtype), device, position)
        return array.view(shape, strides, _example(value.storage_offset()))
    if not hasattr(value, "node"):
        return value
    return _UNKNOWN_SIZE if value.node.hint is None else value.node.pytype(value.node.hint)


def _symbolic_values(host: HostProgram, args: Sequence[Any], sms: int) -> list[Any]:
    import torch

    symbolic: dict[str, Callable[[Any, Any], Any]] = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        "floordiv": lambda x, y: x // y if y != 0 else 0,
        "min": torch.sym_min,
        "max": torch.sym_max,
        "and": lambda x, y: int(x) & int(y),
        "or": lambda x, y: int(x) | int(y),
    }

    def source(step: Step) -> Any:
        if step.op != "arg":
            return {"num_sms": sms, "pointer": UNALLOCATED, "disjoint": 1}[step.op]
        given, field = args[step.attrs["index"]], step.attrs["field"]
        return given if field == "value" else (given.shape if field == "size" else given.stride())[step.attrs["axis"]]

    branches = [position for position, step in enumerate(host.steps) if step.attrs.get("is_branch")]
    values: list[Any] = [None] * len(host.steps)
    for position in needed_by(host.steps, [*branches, *output_positions(host)]):
        step = host.steps[position]
        if step.op in symbolic:
            values[position] = symbolic[step.op](*(values[each] for each in step.operands))
        else:
            values[position] = value_of(step, values, source)
    return values
