"""The kernels of examples/ that users bring, each with its default tiles, beside what one would write in PyTorch.

python benchmarks/user_kernels.py    times a matmul with and without checks, which no CUDA graph can hold
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import torch
import torch.nn.functional as F
from attention_backward import attention_backward, mean_gradients
from cases import TOLERANCE, Case, checked_error, normal
from chunked_scan import running_sum
from cross_entropy import cross_entropy
from fp8_block_scales import BLOCK, quantize, scaled_matmul
from gated_linear_attention import gated_linear_attention
from histogram import histogram
from int4_matmul import GROUP, WORDS, int4_matmul
from latent_decoding import latent_decoding
from layer_norm import layer_norm, layer_norm_backward
from linear_cross_entropy import linear_cross_entropy
from matmul import matmul
from mixture_of_experts import from_experts, to_experts
from paged_attention import paged_attention
from rotary import angles, rotary
from timing import IDLE_MS
from two_layer_mlp import two_layer_mlp

import tmajit as tj

EPS = 1e-5
CHAINED_TOLERANCE = 2 * TOLERANCE  # PyTorch rounds to bfloat16 after each of several steps
floats = partial(normal, dtype=torch.float32)


def case(label, work, unit, expected, theirs, ours, output, **settings):
    """`ours` writes `output`. One set of inputs does, as each case moves more than twice the L2 or is compute-bound."""

    def tile_program(_):
        ours()
        return output

    settings.setdefault("reset", partial(output.fill_, float("nan")))
    return Case(label, work, unit, 1, expected, {"PyTorch": lambda _: theirs(), "tmajit": tile_program}, **settings)


def layer_norms(rows=16384, width=4096):
    x, dy, y, weight, bias = normal(rows, width), normal(rows, width), normal(rows, width), normal(width), normal(width)
    means, scales, sums = floats(rows), floats(rows), floats(2, width)
    forward = partial(layer_norm, x, weight, bias, y, means, scales, EPS)
    label = f"layer norm, {rows} x {width}"

    def their_forward(dtype=torch.bfloat16):
        return torch.native_layer_norm(x.to(dtype), [width], weight.to(dtype), bias.to(dtype), EPS)

    yield case(
        label, 2 * x.nbytes, "TB/s", lambda: their_forward(torch.float32)[0], lambda: their_forward()[0], forward, y
    )

    def their_backward(dtype):
        saved = (x.to(dtype), [width], *their_forward(dtype)[1:], weight.to(dtype), bias.to(dtype))
        return partial(torch.ops.aten.native_layer_norm_backward, dy.to(dtype), *saved, [True] * 3)

    def backward():
        layer_norm_backward(x, weight, means, scales, dy, y, *sums.zero_(), schedule=tj.Schedule(warps=8))

    forward()
    backward()
    dx, *expected_sums = their_backward(torch.float32)()
    torch.testing.assert_close(sums, torch.stack(expected_sums), rtol=TOLERANCE, atol=TOLERANCE * rows**0.5)
    theirs = their_backward(torch.bfloat16)
    yield case(f"{label}, backward", 3 * x.nbytes, "TB/s", lambda: dx, lambda: theirs()[0], backward, y)


def cross_entropies(rows=4096, words=50257):
    logits, losses, normalizers = normal(rows, words), floats(rows), floats(rows)
    labels = torch.randint(words, (rows,), device=logits.device)
    loss = partial(F.cross_entropy, target=labels, reduction="none")
    ours = partial(cross_entropy, logits, labels, losses, normalizers)
    label = f"cross-entropy, {rows} x {words}"
    yield case(label, logits.nbytes, "TB/s", lambda: loss(logits.float()), partial(loss, logits), ours, losses)


def rotary_embedding(tokens=16384, heads=32, dim=128):
    original = normal(tokens, heads, dim)
    x, positions = original.clone(), torch.randperm(tokens, device=original.device)
    table = torch.from_numpy(angles(tokens, dim)).to(x.device)
    cos, sin = table.cos().to(x.dtype), table.sin().to(x.dtype)

    def turned(x):
        (a, b), c, s = x.chunk(2, dim=2), cos[positions, None], sin[positions, None]
        return torch.cat([a * c - b * s, b * c + a * s], dim=2)

    label, ours = f"rotary, {tokens} x {heads} x {dim}", partial(rotary, x, positions, cos, sin)
    expected, reset = lambda: turned(original.float()), partial(x.copy_, original)
    yield case(label, 2 * x.nbytes, "TB/s", expected, partial(turned, x), ours, x, reset=reset)


def paged_decoding(sequences=64, longest=4096, heads=8, group=4, dim=128, page_size=64):
    """PyTorch has no paged attention, so it gathers the pages first."""
    pages = sequences * longest // page_size
    q, out = normal(sequences, heads, group, dim), normal(sequences, heads, group, dim)
    cache, device = normal(2, pages, heads, page_size, dim), q.device
    table = torch.randperm(pages, device=device).reshape(sequences, -1).int()
    lengths = torch.randint(longest // 2, longest + 1, (sequences,), device=device).int()
    visible = torch.arange(longest, device=device) < lengths[:, None, None, None]
    index = table[:, None].long(), torch.arange(heads, device=device)[:, None]

    def gathered(dtype):
        keys, values = (part[index].flatten(2, 3).to(dtype) for part in cache)
        return F.scaled_dot_product_attention(q.to(dtype), keys, values, visible)

    label = f"paged attention, {sequences} sequences of up to {longest}"
    work, ours = 4 * lengths.sum().item() * heads * dim, partial(paged_attention, q, *cache, table, lengths, out)
    yield case(label, work, "TB/s", partial(gathered, torch.float32), partial(gathered, q.dtype), ours, out)


def experts(count=64, token_count=8192, chosen=4, width=2048, inner=1536):
    x, up, down = normal(token_count, width), normal(count, inner, width).mT, normal(count, width, inner).mT
    choices, order = floats(token_count, count).topk(chosen).indices.flatten().sort()
    offsets = torch.searchsorted(choices, torch.arange(count + 1, device=x.device)).int()
    tokens, ends = (order // chosen).int(), offsets[1:].clone()
    gates, hidden, y = floats(len(tokens)), normal(len(tokens), inner), floats(token_count, width)

    def combined(rows):
        return torch.zeros_like(y).index_add_(0, tokens, rows * gates[:, None])

    def expected():
        parts = x[tokens].float().split(offsets.diff().tolist())
        return combined(torch.cat([part @ up[i].float() @ down[i].float() for i, part in enumerate(parts)]))

    def theirs():
        return combined(torch._grouped_mm(torch._grouped_mm(x[tokens], up, ends), down, ends))

    def ours():
        to_experts(x, tokens, offsets, up, hidden)
        from_experts(hidden, tokens, gates, offsets, down, y.zero_())

    label = f"{chosen} of {count} experts, {token_count} x {width} x {inner}"
    yield case(label, 4 * hidden.numel() * width, "TFLOP/s", expected, theirs, ours, y)


def histograms(size=2**26, bins=256):
    x, total = floats(size), floats(bins)
    counts = torch.zeros(bins, dtype=torch.int32, device=x.device)

    def ours():
        histogram(x, counts.zero_(), -4.0, 4.0)
        total.copy_(counts)

    theirs = partial(torch.histc, x, bins, -4.0, 4.0)
    yield case(f"histogram, {size} into {bins}", x.nbytes, "TB/s", theirs, theirs, ours, total, terms_cancel=False)


def scans(rows=2048, length=32768):
    x, y = floats(rows, length), floats(rows, length)
    theirs, ours = partial(torch.cumsum, x, 1), partial(running_sum, x, y)
    yield case(f"running sum, {rows} x {length}", 2 * x.nbytes, "TB/s", theirs, theirs, ours, y)


def block_scales(m=4096, n=7168, k=7168):
    x8, w8 = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    x_scales, w_scales, y = floats(k // BLOCK, m), floats(n // BLOCK, k // BLOCK).abs() + 0.5, normal(m, n)
    quantize(normal(m, k), x8, x_scales)

    def expected():
        x = x8.float() * x_scales.T.repeat_interleave(BLOCK, 1)
        return x @ (w8.float() * w_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)).T

    theirs = partial(torch._scaled_mm, x8, w8.T, x_scales.T, w_scales.T, out_dtype=y.dtype)
    ours = partial(scaled_matmul, x8, x_scales, w8, w_scales, y, BM=192, schedule=tj.Schedule(cluster=(1, 2)))
    yield case(f"fp8 with block scales, {m} x {n} x {k}", 2 * m * n * k, "TFLOP/s", expected, theirs, ours, y)


def int4_weights(m=16, n=32768, k=8192):
    """PyTorch's own 4-bit kernel gets the same weights in its own packing."""
    x, y, scales = normal(m, k), normal(m, n), normal(k // GROUP, n).abs()
    levels = torch.randint(-8, 8, (n, k), dtype=torch.int32, device=x.device)
    shifts = torch.arange(0, 32, 4, device=x.device)[:, None]
    packed = ((levels.reshape(n, -1, 8, WORDS) & 15).long() << shifts).sum(2).int().flatten(1)
    pairs = ((levels[:, 0::2] + 8) << 4 | (levels[:, 1::2] + 8)).to(torch.uint8)
    their_packed = torch._convert_weight_to_int4pack(pairs, 8)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2)

    def expected():
        return x.float() @ (levels * scales.T.float().repeat_interleave(GROUP, 1)).T

    theirs = partial(torch._weight_int4pack_mm, x, their_packed, GROUP, scales_and_zeros)
    ours = partial(int4_matmul, x, packed, scales.float(), y)
    yield case(f"4-bit weights, {m} x {n} x {k}", packed.nbytes, "TB/s", expected, theirs, ours, y)


def on_capture_stream(function):
    """Autograd works on the stream of the forward pass, and a graph records only its own."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.graph(torch.cuda.CUDAGraph()).capture_stream):
        result = function()
    torch.cuda.synchronize()
    return result


def attention_gradients(heads=64, length=4096, dim=128):
    """Like PyTorch's, our time includes the row means, and clearing and rounding the queries' gradient."""
    q, k, v, d_out, dq, dk, dv = (normal(heads, length, dim) for _ in range(7))
    means, log_sums, sums = floats(heads, length), floats(heads, length), floats(heads, length, dim)
    future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
    expected = floats(heads, length, 3 * dim)
    for head in range(heads):
        queries, keys, values = leaves = [part[head].float().requires_grad_() for part in (q, k, v)]
        scores = (queries @ keys.T * dim**-0.5).masked_fill(future, -torch.inf)
        log_sums[head] = scores.detach().logsumexp(1)
        expected[head] = torch.cat(torch.autograd.grad(scores.softmax(1) @ values, leaves, d_out[head].float()), 1)

    def forward():
        leaves = [part[None].detach().requires_grad_() for part in (q, k, v)]
        return F.scaled_dot_product_attention(*leaves, is_causal=True), leaves

    their_out, their_leaves = on_capture_stream(forward)
    out = their_out.detach()[0].contiguous()

    def theirs():
        return torch.autograd.grad(their_out, their_leaves, d_out[None], retain_graph=True)[2]

    def ours():
        mean_gradients(out, d_out, means)
        attention_backward(q, k, v, d_out, log_sums, means, sums.zero_(), dk, dv)
        dq.copy_(sums)

    label = f"causal attention, {heads} x {length} x {dim}, backward"
    ours()
    checked_error(label, torch.cat([dq, dk, dv], 2), expected)  # side by side, as the first row of dq is zero
    work, expected_dv = 5 * heads * length**2 * dim, expected[..., 2 * dim :]
    yield case(label, work, "TFLOP/s", lambda: expected_dv, theirs, ours, dv, tolerance=CHAINED_TOLERANCE)


def latent_attention(sequences=128, heads=128, length=4096, latent=512, width=576):
    q, cache, out = normal(sequences, heads, width), normal(sequences, length, width), normal(sequences, heads, latent)
    lengths, scale = torch.full((sequences,), length, dtype=torch.int32, device=q.device), width**-0.5

    def attend(dtype):
        entries = cache.to(dtype)
        return (q.to(dtype) * scale @ entries.mT).softmax(2) @ entries[..., :latent]

    label = f"latent decoding, {sequences} x {heads} x {length}"
    work = 2 * sequences * heads * length * (width + latent)
    expected, theirs = partial(attend, torch.float32), partial(attend, q.dtype)
    ours = partial(latent_decoding, q, cache, lengths, out, scale)
    yield case(label, work, "TFLOP/s", expected, theirs, ours, out, tolerance=CHAINED_TOLERANCE)


def gated_attention(heads=128, length=4096, dim=128, chunk=64):
    """PyTorch takes all chunks at once. The states that enter them are one product, with the fading between chunks."""
    q, k, v, out = (normal(heads, length, dim) for _ in range(4))
    g = F.logsigmoid(normal(heads, length, dim) + 2) / 16
    earlier = torch.ones(length // chunk, length // chunk, dtype=torch.bool, device=q.device).tril(-1)

    def in_chunks(dtype):
        queries, keys, values, gates = (part.unflatten(1, (-1, chunk)) for part in (q, k, v.to(dtype), g))
        faded = gates.cumsum(2, dtype=torch.float32)
        queries, keys = (queries * faded.exp()).to(dtype), (keys * (-faded).exp()).to(dtype)
        totals = faded[:, :, -1].mT  # [heads, dim, chunks]
        starts = totals.cumsum(2) - totals
        between = torch.where(earlier, starts[..., None] - starts[..., None, :], -torch.inf).exp().to(dtype)
        states = (between @ (keys.mT @ values).transpose(1, 2)).transpose(1, 2)
        return (queries @ states + (queries @ keys.mT).tril() @ values).flatten(1)  # a first row's terms may cancel

    label = f"gated linear attention, {heads} x {length} x {dim}"
    ours = partial(gated_linear_attention, q, k, v, g, out)
    expected, theirs = partial(in_chunks, torch.float32), partial(in_chunks, q.dtype)
    yield case(label, 5 * q.nbytes, "TB/s", expected, theirs, ours, out, tolerance=CHAINED_TOLERANCE)


def fused_losses(tokens=16384, width=2048, words=32000):
    x, w, losses = normal(tokens, width), normal(words, width) * width**-0.5, floats(tokens)
    labels = torch.randint(words, (tokens,), device=x.device)

    def loss(dtype):
        return F.cross_entropy(x.to(dtype) @ w.to(dtype).T, labels, reduction="none")

    label = f"linear cross-entropy, {tokens} x {words} x {width}"
    ours = partial(linear_cross_entropy, x, w, labels, losses)
    expected, theirs = partial(loss, torch.float32), partial(loss, x.dtype)
    yield case(label, 2 * tokens * words * width, "TFLOP/s", expected, theirs, ours, losses)


def two_layers(tokens=65536, width=1024, hidden=256):
    x, y = normal(tokens, width), normal(tokens, width)
    down, up = normal(hidden, width) * width**-0.5, normal(width, hidden) * hidden**-0.5

    def layers(dtype):
        return F.silu(x.to(dtype) @ down.to(dtype).T) @ up.to(dtype).T

    label, ours = f"two-layer MLP, {tokens} x {width} x {hidden}", partial(two_layer_mlp, x, down, up, y)
    expected, theirs = partial(layers, torch.float32), partial(layers, x.dtype)
    yield case(label, 4 * tokens * width * hidden, "TFLOP/s", expected, theirs, ours, y, tolerance=CHAINED_TOLERANCE)


def user_kernels():
    """Rates are in TB/s of the bytes that must move, or in TFLOP/s where the tensor cores set the pace."""
    for cases in (layer_norms, cross_entropies, rotary_embedding, paged_decoding, experts, histograms, scans):
        yield from cases()
    yield from block_scales()
    yield from int4_weights()
    for cases in (attention_gradients, latent_attention, gated_attention, fused_losses, two_layers):
        yield from cases()


@tj.kernel
def checked_matmul(a, b, c, limit, *, BM=128, BN=256, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN), tj.float32)
        for k in range(0, a.shape[1], BK):
            assert k < limit, f"step {k} is past the limit"
            if k == limit:
                print("at the limit in", m, n)
            acc = tj.dot(tj.load(a, (m, k), (BM, BK)), tj.load(b, (k, n), (BK, BN)), acc)
        tj.store(c, (m, n), acc)


def milliseconds(launch):
    """Up to when the host has seen the kernel end, since a checked call always waits for that."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    time.sleep(IDLE_MS / 1000)
    events[0].record()
    launch()
    torch.cuda.synchronize()
    events[1].record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1])


def cost_of_checks(size=8192, depths=(256, 16384)):
    """The short product shows the call's fixed cost, and the long one what the checks do to the loop."""
    for depth in depths:
        a, w, c, checked_c = normal(size, depth), normal(size, depth), normal(size, size), normal(size, size)
        plain, checked = partial(matmul, a, w.T, c), partial(checked_matmul, a, w.T, checked_c, depth)
        plain()
        checked()
        torch.testing.assert_close(checked_c, c)
        times = [milliseconds(launch) for launch in (plain, checked, checked, plain) * 2]
        without, with_checks = (statistics.median(times[i::4] + times[3 - i :: 4]) for i in (0, 1))
        print(f"{size} x {size} x {depth}: {without:.3f} ms, and {with_checks:.3f} ms with an assert and a print")


if __name__ == "__main__":
    cost_of_checks()
