"""Rewrites Dynamo's graph, and hands it to Inductor.

That graph has no backward pass yet, so each op that is put in brings its own gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tmajit.integrations.inductor import attention, convolutions, products
from tmajit.integrations.inductor.nodes import example, name_of
from tmajit.integrations.inductor.writes import Writes

SIMULATE = "tmajit.simulate"
_HOPPER = (9, 0)  # the only GPUs on which the ops have been timed against PyTorch's
_REWRITES = (products.rewrite, convolutions.rewrite, attention.rewrite)
_CHANGE_METADATA = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "detach_"),
)


def _is_ours(result: Any, *, simulates: bool) -> bool:
    """Under autocast, it is the result that tells the operands' dtype."""
    if type(result) is not torch._subclasses.FakeTensor or result.dtype not in (torch.float16, torch.bfloat16):
        return False
    if result.device.type == "cuda":
        return torch.cuda.get_device_capability(result.device) == _HOPPER
    return simulates and result.device.type == "cpu"


def _rules_out_the_graph(node: fx.Node) -> bool:
    """The ops have no rules for transforms or tangents. And an example shows only its tensor's last shape."""
    result = example(node)
    is_transformed = isinstance(result, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(result)
    has_tangents = getattr(node.target, "__name__", None) == "_enter_dual_level"
    return is_transformed or has_tangents or name_of(node) in _CHANGE_METADATA


def rewrite(module: fx.GraphModule, *, simulates: bool = False) -> None:
    """Changes it in place, and its checkpointed parts too. Other subgraphs have rules of their own."""
    if any(map(_rules_out_the_graph, module.graph.nodes)):
        return
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            rewrite(getattr(module, node.args[0].target), simulates=simulates)
    writes = Writes(module.graph)
    for node in list(module.graph.nodes):
        if not node._erased and _is_ours(example(node), simulates=simulates):
            any(each(node, writes) for each in _REWRITES)
    module.recompile()


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's. The option "tmajit.simulate" takes CPU tensors too, to the simulator."""
    settings = dict(options or {})
    rewrite(module, simulates=bool(settings.pop(SIMULATE, False)))
    return torch._TorchCompileInductorWrapper(mode, settings, None)(module, inputs)
