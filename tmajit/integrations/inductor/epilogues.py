"""Finds the elementwise work after a product that its kernel can do.

Dynamo's graph may mutate tensors and switch modes. So an epilogue is an unbroken run of nodes, and nothing is moved.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

import tmajit as tj
from tmajit.integrations.inductor.nodes import are_plain, bound, example, name_of

_MOST_STEPS = 16
_FUNCTIONS: dict[str, Callable[..., tj.Tile]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    **{name: getattr(tj, name) for name in ("tanh", "sigmoid", "erf", "exp")},
    "relu": lambda x: tj.maximum(x, 0),
    "pow": lambda x, exponent: x * x if exponent == 2 else x * x * x,
}


class Step(NamedTuple):
    function: str
    operands: tuple[int | float, ...]  # an int is the position of an earlier value, and a float is itself


@dataclass(frozen=True)
class Formula:
    """An activation that a model spells out, as a function of a tile."""

    steps: tuple[Step, ...]

    def __call__(self, tile: tj.Tile) -> tj.Tile:
        values = [tile]
        for function, operands in self.steps:
            values.append(_FUNCTIONS[function](*(values[each] if type(each) is int else each for each in operands)))
        return values[-1]


def activation_from(description: Any) -> Any:
    """A graph holds only names, numbers and tuples of them."""
    if not isinstance(description, tuple):
        return description
    return Formula(tuple(Step(name, tuple(operands)) for name, *operands in description))


class Epilogue:
    """Each `take_*` adds the next nodes if they fit, in the order in which a kernel applies them."""

    def __init__(self, product: fx.Node) -> None:
        self._product = self._kept = self._last = product  # the nodes after `_kept` and up to `_last` will go
        self._taken: list[fx.Node] = []

    def _following(self) -> Iterator[fx.Node]:
        """But for arithmetic on sizes."""
        node = self._last.next
        while node.op not in ("output", "root"):
            if not isinstance(example(node), int | torch.SymInt | torch.Size):
                yield node
            node = node.next

    def next(self) -> fx.Node | None:
        """The next node, if it is all that uses the result so far."""
        node = next(self._following(), None)
        return node if node and list(self._last.users) == [node] else None

    def take(self, *nodes: fx.Node) -> None:
        self._taken += nodes
        self._last = nodes[-1]

    def _is_like_result(self, value: object) -> bool:
        tensor, result = example(value), example(self._last)
        is_alike = are_plain(value) and (tensor.dtype, tensor.device) == (result.dtype, result.device)
        return is_alike and statically_known_true(sym_eq(tuple(tensor.shape), tuple(result.shape)))

    def skip_views(self) -> None:
        """Those that only regroup the rows stay in the graph."""
        while (node := self.next()) and name_of(node) in ("view", "reshape") and example(node).ndim:
            before, after = example(self._last), example(node)
            if before.dtype != after.dtype or not statically_known_true(before.shape[-1] == after.shape[-1]):
                return
            self._kept = self._last = node

    def _take_addend(self, fits: Callable[[fx.Node], bool]) -> fx.Node | None:
        node = self.next()
        if not node or name_of(node) not in ("add", "iadd", "add_") or node.kwargs or len(node.args) != 2:
            return None
        is_first = node.args[0] is self._last
        addend = node.args[is_first]
        if not isinstance(addend, fx.Node) or not (is_first or name_of(node) == "add") or not addend < self._product:
            return None
        if not (are_plain(addend) and fits(addend) and self._keeps_layout(node)):
            return None
        self.take(node)
        return addend

    def _keeps_layout(self, node: fx.Node) -> bool:
        strides = (tuple(example(each).stride()) for each in (node, self._last))
        return self._is_like_result(node) and statically_known_true(sym_eq(*strides))

    def take_bias(self) -> fx.Node | None:
        width = example(self._last).shape[-1]
        return self._take_addend(lambda x: example(x).ndim == 1 and statically_known_true(example(x).shape[0] == width))

    def take_residual(self) -> fx.Node | None:
        while (node := self.next()) and name_of(node) == "dropout" and _is_identity(node):
            self.take(node)
        return self._take_addend(self._is_like_result)

    def take_activation(self) -> object:
        """For `activation_from`. In training only a ReLU pays: any other's gradient computes the product again."""
        node, needs_gradient = self.next(), example(self._product).requires_grad
        if node and (name := _named_activation(node)) and (name == "relu" or not needs_gradient):
            self.take(node)
            return name
        return None if needs_gradient else self._take_formula()

    def _take_formula(self) -> object:
        """The longest run of arithmetic on the result and constants, of which only the last value is used further."""
        values, count = [self._last], 0
        steps: list[object] = []
        for node in self._following():
            step = _step(node, values) if len(steps) < _MOST_STEPS else None
            if step is None or not self._keeps_layout(node):
                break
            values.append(node)
            steps.append(step)
            if all(user in values for each in values[:-1] for user in each.users):
                count = len(steps)
        if count:
            self.take(*values[1 : count + 1])
        return tuple(steps[:count]) or None

    def remove(self) -> None:
        """Once the product's node computes all that was taken."""
        if self._taken:
            self._last.replace_all_uses_with(self._kept)
        for node in reversed(self._taken):
            node.graph.erase_node(node)


def _is_identity(dropout: fx.Node) -> bool:
    arguments = bound(dropout, torch.nn.functional.dropout)
    is_functional = dropout.target is torch.nn.functional.dropout
    return is_functional and arguments is not None and (arguments["training"] is False or arguments["p"] == 0)


def _named_activation(node: fx.Node) -> str | None:
    name = name_of(node)
    if name == "gelu" and (arguments := bound(node, lambda input, approximate="none": None)):
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(arguments["approximate"])
    if name in ("relu", "relu_", "silu") and bound(node, lambda input, inplace=False: None):
        return name.rstrip("_")
    return None


def _step(node: fx.Node, values: Sequence[fx.Node]) -> tuple[object, ...] | None:
    name = name_of(node)
    count = 2 if name in ("add", "sub", "mul", "truediv", "pow") else 1
    if name not in _FUNCTIONS or node.kwargs or len(node.args) != count or not node.all_input_nodes:
        return None
    if name == "pow" and not (type(node.args[1]) in (int, float) and node.args[1] in (2, 3)):
        return None
    if not all(each in values if isinstance(each, fx.Node) else type(each) in (int, float) for each in node.args):
        return None
    return name, *(values.index(each) if isinstance(each, fx.Node) else float(each) for each in node.args)
