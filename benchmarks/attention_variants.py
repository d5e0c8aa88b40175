"""Attention with its gradients beside cuDNN's, and its variants beside compiled FlexAttention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from cases import Case, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tmajit as tj
from tmajit import ops

# Batch, heads, key heads, length, dim, and whether it is causal.
STEPS = [
    (4, 16, 16, 4096, 128, False),
    (4, 16, 16, 4096, 128, True),
    (1, 32, 8, 8192, 128, True),
    (16, 12, 12, 1024, 64, True),
    (64, 12, 12, 197, 64, False),
]
VARIANT_HEADS, VARIANT_DIMS = 16, (64, 128)
DOCUMENTS = (2700, 310, 1450, 1024, 90, 1900, 718)
WINDOW, CAP = 1024, 30.0
TOLERANCE = 1e-2  # the weights and the scores' gradients are rounded on the way


@dataclass
class Pattern:
    """As FlexAttention takes it, and as `ops.attention` does."""

    name: str
    sees: Callable = lambda b, h, i, j: j <= i
    change: Callable | None = None
    options: dict = field(default_factory=dict)


class SideBySide(tuple):
    """Each token's results in one row, since a query's gradient may be 0. They are joined only to be checked."""

    def float(self):
        return torch.cat([each.float().transpose(1, 2).flatten(2) for each in self], 2)


def run(attend, operands, upstream):
    if upstream is None:
        return SideBySide([attend(*operands)])
    leaves = [each.detach().requires_grad_() for each in operands]
    return SideBySide(torch.autograd.grad(attend(*leaves), leaves, upstream))


def visible(pattern, positions):
    return pattern.sees(0, 0, positions[:, None], positions).expand(len(positions), -1)


def in_float32(pattern, operands, upstream):
    """One head at a time, so that the scores fit."""
    q, k, v = (each.float().requires_grad_() for each in operands)
    out, positions, group = torch.empty_like(q), torch.arange(q.shape[2], device=q.device), q.shape[1] // k.shape[1]
    hidden = ~visible(pattern, positions)
    for h in range(q.shape[1]):
        scores = q[:, h] @ k[:, h // group].mT * q.shape[3] ** -0.5
        scores = pattern.change(scores, 0, h, positions[:, None], positions) if pattern.change else scores
        head = scores.masked_fill(hidden, -torch.inf).softmax(2) @ v[:, h // group]
        out[:, h] = head.detach()
        if upstream is not None:
            head.backward(upstream[:, h].float())
    return SideBySide([out] if upstream is None else [q.grad, k.grad, v.grad]).float()


def case_of(pattern, shape, peers, *, with_gradients):
    batch, heads, key_heads, length, dim = shape
    *operands, upstream = (normal(batch, length, h, dim).transpose(1, 2) for h in (heads, key_heads, key_heads, heads))
    upstream = upstream if with_gradients else None
    attends = peers | {"tmajit": partial(ops.attention, **pattern.options)}
    contenders = {name: lambda _, each=each: run(each, operands, upstream) for name, each in attends.items()}
    pairs = int(visible(pattern, torch.arange(length, device=operands[0].device)).sum())
    work = (14 if with_gradients else 4) * batch * heads * pairs * dim
    label, expected = ", ".join(map(str, (pattern.name, *shape))), partial(in_float32, pattern, operands, upstream)
    return Case(label, work, "TFLOP/s", 1, expected, contenders, tolerance=TOLERANCE)


def pytorch(backend, causal, q, k, v):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def attention_step():
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    for *shape, causal in STEPS:
        pattern = Pattern("causal", options={"causal": True}) if causal else Pattern("whole", lambda b, h, i, j: j >= 0)
        peers = {name: partial(pytorch, backend, causal) for name, backend in backends.items()}
        yield case_of(pattern, shape, peers, with_gradients=True)


def alibi(s, b, h, i, j, slopes):
    return s + tj.take(slopes, h) * (j - i)


def soft_cap(s, b, h, i, j):
    return CAP * tj.tanh(s / CAP)


def patterns(device):
    """All are causal. The soft cap uses the exact tanh on both sides."""
    lengths = torch.tensor(DOCUMENTS, device=device)
    offsets, documents = F.pad(lengths.cumsum(0), (1, 0)).int(), torch.repeat_interleave(lengths)
    slopes = 2 ** (-8 * torch.arange(1, VARIANT_HEADS + 1, device=device) / VARIANT_HEADS)
    yield Pattern("window", lambda b, h, i, j: (j <= i) & (i - j < WINDOW), options={"window": (WINDOW - 1, 0)})
    yield Pattern(
        "documents",
        lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]),
        options={"causal": True, "offsets": (offsets, offsets)},
    )
    yield Pattern(
        "ALiBi",
        change=lambda s, b, h, i, j: s + slopes[h] * (j - i),
        options={"causal": True, "score": alibi, "score_args": (slopes,)},
    )
    yield Pattern(
        "soft cap", change=lambda s, *_: CAP * torch.tanh(s / CAP), options={"causal": True, "score": soft_cap}
    )


def variants(*, with_gradients):
    length, device = sum(DOCUMENTS), normal(1).device
    for dim in VARIANT_DIMS:
        for pattern in patterns(device):
            torch.compiler.reset()  # past a few recompiles, it would run eagerly
            blocks = create_block_mask(pattern.sees, None, None, length, length, device=device)
            flex = partial(torch.compile(flex_attention, dynamic=False), score_mod=pattern.change, block_mask=blocks)
            shape = 1, VARIANT_HEADS, VARIANT_HEADS, length, dim
            yield case_of(pattern, shape, {"FlexAttention": flex}, with_gradients=with_gradients)


def attention_variants():
    return variants(with_gradients=False)


def attention_variant_steps():
    return variants(with_gradients=True)


SUITES = [attention_step, attention_variants, attention_variant_steps]
