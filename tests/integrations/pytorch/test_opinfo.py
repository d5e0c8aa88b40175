"""PyTorch's own samples for the operations that the ops match, with their gradients, against float64."""

from collections import Counter
from functools import cache

import pytest

import tmajit as tj
from tmajit import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.thorough
_MOST_SIMULATED = 1000  # elements of a volume: the larger samples have windows that take minutes


def linear(x, weight, bias=None):
    return ops.matmul(x, weight.T if weight.ndim == 2 else weight, bias=bias)


def channels_last(op, x, weight, **settings):
    is_batched = x.ndim == weight.ndim
    y = op((x if is_batched else x[None]).movedim(1, -1), weight.movedim(1, -1), **settings).movedim(-1, 1)
    return y if is_batched else y[0]


def per_axis(setting, weight):
    listed = list(setting) if isinstance(setting, tuple | list) else [setting]
    return listed * ((weight.ndim - 2) // len(listed))


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    stride, dilation = per_axis(stride, weight), per_axis(dilation, weight)
    if padding == "same":
        reaches = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        padding = [(each // 2, each - each // 2) for each in reaches]
    padding = per_axis(0 if padding == "valid" else padding, weight)
    return channels_last(
        ops.conv, x, weight, bias=bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def conv_transpose(x, weight, bias=None, groups=1, **settings):
    settings = {name: per_axis(each, weight) for name, each in settings.items()}
    return channels_last(ops.conv_transpose, x, weight, bias=bias, groups=groups, **settings)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    lifted = [each[(None,) * (4 - each.ndim)] for each in (q, k, v)]
    surplus = k.shape[-2] - q.shape[-2]
    if is_causal and surplus > 0:
        lifted[1:] = [each[:, :, : q.shape[-2]] for each in lifted[1:]]
    window = (None, max(-surplus, 0)) if is_causal else None
    y = ops.attention(*lifted, window=window, mask=attn_mask, dropout=dropout_p, scale=scale)
    return y.reshape(*q.shape[:-1], v.shape[-1])


def softmax(x, dim):
    return ops.softmax(x.movedim(dim, -1)).movedim(-1, dim)


def over_last_axes(op, x, shape, vectors, eps):
    flat = [None if each is None else each.flatten() for each in vectors]
    return op(x.flatten(-len(shape)), *flat, eps).reshape(x.shape)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    return over_last_axes(ops.layer_norm, x, shape, (weight, bias), eps)


def rms_norm(x, shape, weight=None, eps=None):
    return over_last_axes(ops.rms_norm, x, shape, (weight,), torch.finfo(torch.float32).eps if eps is None else eps)


def index_select(table, dim, index):
    rows = torch.atleast_1d(table).movedim(dim, 0)
    selected = ops.gather_rows(rows.reshape(len(rows), rows[0].numel()), index.flatten())
    return (
        selected.reshape(index.numel(), *rows.shape[1:]).movedim(0, dim).reshape(table.index_select(dim, index).shape)
    )


OURS = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), ops.matmul),
    "nn.functional.linear": linear,
    **{f"nn.functional.conv{rank}d": conv for rank in (1, 2, 3)},
    **{f"nn.functional.conv_transpose{rank}d": conv_transpose for rank in (1, 2, 3)},
    "nn.functional.scaled_dot_product_attention": attention,
    "softmax": softmax,
    "nn.functional.layer_norm": layer_norm,
    "nn.functional.rms_norm": rms_norm,
    "index_select": index_select,
}
# What the manual lists as refused.
REFUSED = {attention: "do not agree", softmax: "must have rank 1"}


@cache
def op_infos():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {each.name: each for each in op_db if not each.variant_test_name}


def with_gradients(function, sample, dtype):
    def converted(each):
        is_real = isinstance(each, torch.Tensor) and each.is_floating_point()
        return each.detach().to(dtype).requires_grad_() if is_real else each

    args, keywords = torch.utils._pytree.tree_map(converted, ((sample.input, *sample.args), sample.kwargs))
    result = function(*args, **keywords)
    leaves = [each for each in (*args, *keywords.values()) if getattr(each, "requires_grad", False)]
    upstream = torch.arange(result.numel(), device=result.device).reshape(result.shape).cos().to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, upstream)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", OURS)
def test_samples(name, device):
    info, outcomes = op_infos()[name], Counter()
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32):
        if device == "cpu" and name.endswith("conv3d") and sample.input.numel() > _MOST_SIMULATED:
            continue
        is_random = sample.kwargs.get("dropout_p", 0) > 0
        expected = with_gradients(info.op, sample, torch.float64)
        moved = sample.transform(lambda each: each.to(device) if isinstance(each, torch.Tensor) else each)
        try:
            found = with_gradients(OURS[name], moved, torch.float32)
        except tj.ArgumentError as error:
            assert OURS[name] in REFUSED and REFUSED[OURS[name]] in error.rule
            outcomes["refused"] += 1
            continue
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.shape == theirs.shape and ours.isfinite().all(), sample.summary()
            if not is_random and ours.numel():
                assert (ours.cpu() - theirs).abs().max() <= 1e-3 * max(1, theirs.abs().max()), sample.summary()
        outcomes["right"] += 1
    assert outcomes["right"] > 2 * outcomes["refused"]
