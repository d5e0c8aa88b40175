"""Under `torch.autocast`, a product's operands take its dtype, as in PyTorch's own products."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def autocast(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _ELIGIBLE:
        return value
    kind = "cuda" if value.is_cuda else "cpu"
    return value.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else value


def with_autocast(names: Sequence[str], args: Sequence[object], operands: Collection[str]) -> tuple[Any, ...]:
    return tuple(autocast(each) if name in operands else each for name, each in zip(names, args, strict=False))
