"""Importing this registers `attn_implementation="tmajit"` with Hugging Face transformers."""

import functools
import math
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

import tmajit as tj
from tmajit import ops
from tmajit.runtime.arrays.frameworks import may_need_gradient

NAME = "tmajit"

_FIX = 'load the model with attn_implementation="eager"'
# Keywords that ask for what the op does not compute. The others that models pass on are not meant for attention.
_REFUSED = {
    "output_attentions": "returning the weights",
    "head_mask": "a head mask",
    "sinks": "this model's kind of sinks",
    "block_indices": "block-sparse attention",
    "read_index": "continuous batching",
    "block_table": "continuous batching",
}


class _Band(NamedTuple):
    """A mask as the op takes it best: it then skips the hidden blocks, and reads only one row of padding."""

    window: tuple[int | None, int | None]
    keys: int  # those after them are a static cache's empty slots
    padding: torch.Tensor | None


def _band_of(
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: object = None,
    **_: object,
) -> _Band | None:
    """A caller allows a skip only for a plain pattern, which it will not edit."""
    is_sliding = getattr(config, "sliding_window", None) == local_size != getattr(config, "attention_chunk_size", None)
    if allow_is_causal_skip == allow_is_bidirectional_skip or not (local_size is None or is_sliding):
        return None
    if isinstance(q_offset, torch.Tensor) or isinstance(kv_offset, torch.Tensor):
        return None
    window: tuple[int | None, int | None]
    keys = q_offset + q_length - kv_offset  # up to the last query's own
    if allow_is_causal_skip and 0 < keys <= kv_length:
        window = None if local_size is None else local_size - 1, 0
    elif allow_is_bidirectional_skip and (local_size is None or keys == kv_length):
        window, keys = (local_size, local_size), kv_length
    else:
        return None
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return _Band(window, keys, None)
    aligned = padding.new_zeros(padding.shape[0], 1, 1, (keys + 15) // 16 * 16, dtype=torch.bool)[..., :keys]  # for TMA
    return _Band(window, keys, aligned.copy_(padding[:, None, None, kv_offset : kv_offset + keys]))


def make_mask(*, dtype: torch.dtype = torch.float32, **description: Any) -> torch.Tensor | None:
    """None where `sdpa` gets None, and otherwise the additive mask of `eager`, which is what models expect to handle.

    Its band goes with it. A tensor that a model computes from it has none, and is read whole.
    """
    visible = sdpa_mask(**description)
    if visible is None:
        return None
    mask = torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
    mask.tmajit_band = _band_of(**description)
    return mask


def _top_left(queries: int, keys: int) -> _Band:
    """PyTorch's `is_causal`, under which the first query stands at the first key."""
    return _Band((None, max(queries - keys, 0)), min(queries, keys), None)


def _capped(scores: tj.Tile, *indices_and_cap: tj.Tile, approximate: bool) -> tj.Tile:
    cap, inverse = indices_and_cap[-2:]
    return cap * tj.tanh(scores * inverse, approximate=approximate)


def _exactly_capped(scores: tj.Tile, *rest: tj.Tile) -> tj.Tile:
    return _capped(scores, *rest, approximate=False)


def _roughly_capped(scores: tj.Tile, *rest: tj.Tile) -> tj.Tile:
    """Its error is that of rounding a score to float16."""
    return _capped(scores, *rest, approximate=True)


def _biased(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim]. `s_aux` has each head's sink."""
    for name, what in _REFUSED.items():
        if others.get(name) is not None and others[name] is not False:
            raise tj.ArgumentError(f'attn_implementation="{NAME}" does not support {what} (`{name}`)', fix=_FIX)
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout}
    band: _Band | None = getattr(attention_mask, "tmajit_band", None)
    is_causal = attention_mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if cu_seq_lens_q is not None:
        options |= {"offsets": (cu_seq_lens_q, cu_seq_lens_k), "causal": is_causal}
    elif is_causal and query.shape[2] > 1:
        band = _top_left(query.shape[2], key.shape[2])
    if band is not None:
        options["window"], attention_mask = band.window, band.padding
        if band.keys != key.shape[2]:
            key, value = key[:, :, : band.keys], value[:, :, : band.keys]
            position_bias = None if position_bias is None else position_bias[..., : band.keys]
    if softcap is not None:
        options["score"] = _exactly_capped if value.dtype == torch.float32 else _roughly_capped
        options["score_args"] = float(softcap), 1 / softcap
    if query.shape[0] == 1 != key.shape[0]:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1).contiguous()
    mask = _biased(attention_mask, position_bias)
    if mask is not None and mask.requires_grad and torch.are_deterministic_algorithms_enabled():
        mask = mask.expand(*query.shape[:3], key.shape[2])  # so that PyTorch sums its gradient
    if s_aux is not None:
        out, log_sums = ops.attention(query, key, value, mask=mask, return_lse=True, **options)
        out = (out * torch.sigmoid(log_sums - s_aux[:, None])[..., None]).to(out.dtype)
    elif torch.compiler.is_compiling() or cu_seq_lens_q is not None or may_need_gradient(query, key, value, mask):
        out = ops.attention(query, key, value, mask=mask, **options)
    else:  # straight into the layout that is returned
        batch, heads, length, _ = query.shape
        out = value.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
        ops.attention(query, key, value, mask=mask, out=out, **options)
    return out.transpose(1, 2).contiguous(), None


def _calls_the_interface(model: Any) -> bool:
    """With no mask, its layers must say if they are causal. Pegasus-X claims FlashAttention, and yet does not."""
    if model._supports_attention_backend:
        return model._supports_sdpa or model._supports_flash_attn
    return model._supports_sdpa and model._can_set_attn_implementation()


_unchecked_choice = PreTrainedModel.get_correct_attn_implementation


@functools.wraps(_unchecked_choice)
def _checked_choice(model: Any, *args: object, **keywords: object) -> str:
    """transformers checks a model only against its own names. One with attention of its own would misread our mask."""
    chosen = _unchecked_choice(model, *args, **keywords)
    if chosen == NAME and not _calls_the_interface(model):
        rule = f'{type(model).__name__} has attention of its own, and cannot take attn_implementation="{NAME}"'
        raise tj.ArgumentError(rule, fix=_FIX)
    return chosen


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
PreTrainedModel.get_correct_attn_implementation = _checked_choice
