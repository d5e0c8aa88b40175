"""Which tensors Dynamo's graph may change in place. Only the others can be read later than the model reads them."""

from collections import defaultdict

import torch
from torch import fx
from torch.utils import _pytree

from tmajit.integrations.inductor.nodes import example, name_of


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    leaves = _pytree.tree_leaves(example(node))
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _may_write(node: fx.Node, tensor: torch.Tensor) -> bool:
    """PyTorch's public functions count their writes in a tensor's version, but for those to running statistics."""
    name = name_of(node)
    if name is None or (name.startswith("_") and not name.startswith("__")):
        return True
    is_statistic = tensor.ndim == 1 and name.endswith(("batch_norm", "instance_norm"))
    return is_statistic or tensor.is_inference() or bool(tensor._version)


class Writes:
    def __init__(self, graph: fx.Graph) -> None:
        self._suspects: dict[int, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in (each for given in node.all_input_nodes for each in _tensors(given)):
                if _may_write(node, tensor):
                    self._suspects[_memory(tensor)].append(node)

    def spare(self, value: fx.Node, after: fx.Node, before: fx.Node) -> bool:
        """Whether it is sure to stay as it is between those two nodes."""
        suspects = (node for tensor in _tensors(value) for node in self._suspects[_memory(tensor)])
        return not any(not node._erased and after < node < before for node in suspects)


def switches_modes(after: fx.Node, before: fx.Node) -> bool:
    """Whether a call between them gives no value, as those that set autocast, autograd and streams do."""
    node = after.next
    while node is not before and (example(node) is not None or not node.op.startswith("call")):
        node = node.next
    return node is not before
