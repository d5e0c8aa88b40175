"""A mixture-of-experts layer with top-k routing, forward and backward, in PyTorch.

Its products are ops, which do what those of mixture_of_experts.py do and have gradients. The steps between them are
kernels with a backward function of their own. The host never learns how many tokens an expert has, so nothing waits.
"""

import torch

import tmajit as tj
from tmajit import ops


@tj.kernel
def choose(scores, *, k, TOKENS=32):
    """The softmax of each token's k best scores, and their experts."""
    tokens, experts = scores.shape[0], tj.static(scores.shape[1])
    gates, choices = tj.allocate((tokens, k), tj.float32), tj.allocate((tokens, k), tj.int32)
    for token in tj.tiles(tokens, TOKENS):
        best, chosen = tj.topk(tj.load(scores, (token, 0), (TOKENS, experts)).astype(tj.float32), k)
        weights = tj.exp(best - best[:, :1])
        tj.store(gates, (token, 0), weights / weights.sum(1, keepdims=True))
        tj.store(choices, (token, 0), chosen)
    return gates, choices


@choose.gradient
def choose_backward(upstream, results, scores, *, k, TOKENS):
    dscores = tj.allocate(scores.shape, scores.dtype, fill=0)
    for token in tj.tiles(scores.shape[0], TOKENS):
        dgates, gates, choices = (tj.load(each, (token, 0), (TOKENS, k)) for each in (upstream[0], *results))
        dbest = gates * (dgates - (gates * dgates).sum(1, keepdims=True))
        tj.put(dscores, (token + tj.arange(TOKENS)[:, None], choices), dbest)
    return {"scores": dscores}


@tj.kernel
def by_expert(choices, *, experts, PAIRS=1024):
    """Sorts the (token, expert) pairs into rows. Gives each row's token, each pair's row, and each expert's first."""
    flat, k = choices.reshape(-1), tj.static(choices.shape[1])
    tokens, rows = tj.allocate(flat.shape, tj.int32), tj.allocate(choices.shape, tj.int32)
    offsets = tj.allocate(experts + 1, tj.int32)
    for expert in tj.tiles(experts + 1, 1):
        row = 0
        for pair in range(0, flat.shape[0], PAIRS):
            row += (tj.load(flat, pair, PAIRS, fill=experts) < expert).sum()
        offsets[expert] = row
        for pair in range(0, flat.shape[0], PAIRS):
            pairs, is_own = pair + tj.arange(PAIRS), tj.load(flat, pair, PAIRS, fill=-1) == expert
            places = row + is_own.cumsum() - 1
            tj.put(tokens, tj.where(is_own, places, -1), pairs // k)
            tj.put(rows.reshape(-1), tj.where(is_own, pairs, -1), places)
            row += is_own.sum()
    return tokens, rows, offsets


@tj.kernel
def combine(outputs, rows, gates, *, TOKENS=16, WIDTH=256):
    """Each token's sum of its experts' outputs, times their gates."""
    y = tj.allocate((rows.shape[0], outputs.shape[1]), outputs.dtype)
    for token, column in tj.tiles(y.shape, (TOKENS, WIDTH)):
        total = tj.zeros((TOKENS, WIDTH))
        for choice in range(rows.shape[1]):
            own = tj.gather(outputs, tj.load(rows[:, choice], token, TOKENS), column, WIDTH)
            total += own * tj.load(gates[:, choice], token, TOKENS)[:, None]
        tj.store(y, (token, column), total)
    return y


@combine.gradient
def combine_backward(dy, y, outputs, rows, gates, *, TOKENS, WIDTH):
    doutputs, dgates = tj.allocate(outputs.shape, outputs.dtype), tj.allocate(gates.shape, gates.dtype)
    for token, choice in tj.tiles(rows.shape, (TOKENS, 1)):
        own, gate = (tj.load(each[:, choice], token, TOKENS) for each in (rows, gates))
        dgate = tj.zeros(TOKENS)
        for column in range(0, dy.shape[1], WIDTH):
            upstream = tj.load(dy, (token, column), (TOKENS, WIDTH)).astype(tj.float32)
            dgate += (upstream * tj.gather(outputs, own, column, WIDTH)).sum(1)
            tj.scatter(doutputs, own, column, upstream * gate[:, None])
        tj.store(dgates[:, choice], token, dgate)
    return {"outputs": doutputs, "gates": dgates}


def expert_layer(x, router, up, down, k=2):
    """x: [tokens, width]; router: [width, experts]; up: [experts, width, hidden]; down: [experts, hidden, width]."""
    gates, choices = choose(ops.matmul(x, router, out_dtype=tj.float32), k=k)
    tokens, rows, offsets = by_expert(choices, experts=len(up))
    hidden = torch.nn.functional.silu(ops.grouped_matmul(x, up, offsets, index=tokens))
    return combine(ops.grouped_matmul(hidden, down, offsets), rows, gates)


def in_pytorch(x, router, up, down, k=2):
    """The same, with every expert run on every token."""
    best, chosen = (x @ router).topk(k)
    gates = x.new_zeros(len(x), len(up)).scatter(1, chosen, best.softmax(1))
    return (gates.T[..., None] * (torch.nn.functional.silu(x @ up) @ down)).sum(0)


if __name__ == "__main__":
    torch.manual_seed(0)
    device, shapes = "cuda" if torch.cuda.is_available() else "cpu", [(50, 64), (64, 8), (8, 64, 32), (8, 32, 64)]
    inputs = [(torch.randn(shape) / 4).to(device, torch.float16).requires_grad_() for shape in shapes]
    ours, theirs = expert_layer(*inputs), in_pytorch(*(each.double() for each in inputs))
    upstream = torch.randn_like(ours)
    gradients = [torch.autograd.grad(y, inputs, upstream.to(y.dtype)) for y in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs.half(), gradients[1]), rtol=1e-2, atol=1e-2)
    print("the result and its four gradients are PyTorch's")
