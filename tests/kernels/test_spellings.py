"""However the same mathematics is written, it gets the same schedule, spills nothing and gives the same result."""

import re
from functools import cache

import numpy as np
import pytest
from accuracy import assert_close, attention, product
from harness import assert_clean, normal, poisoned
from spellings import Family, spelled

import tmajit as tj

PRODUCT = Family(
    "x, w, y",
    "for m, n in tj.tiles(y.shape, (128, 256)):",
    ("acc = tj.zeros((128, 256))",),
    "x.shape[1]",
    64,
    {
        "rows": ("LOAD(x, m, i, 128, 64)",),
        "weights": ("LOAD(w, n, i, 256, 64)",),
        "acc_next": ("DOT(rows, weights.T, acc)",),
    },
    "tj.store(y, (m, n), acc)",
)
GATED = Family(
    "x, gate, up, y",
    "for m, n in tj.tiles(y.shape, (128, 128)):",
    ("g, u = tj.zeros((128, 128)), tj.zeros((128, 128))",),
    "x.shape[1]",
    64,
    {
        "rows": ("LOAD(x, m, i, 128, 64)",),
        "gates": ("LOAD(gate, n, i, 128, 64)",),
        "g_next": ("DOT(rows, gates.T, g)",),
        "ups": ("LOAD(up, n, i, 128, 64)",),
        "u_next": ("DOT(rows, ups.T, u)",),
    },
    "tj.store(y, (m, n), tj.maximum(g, 0) * u)",
)
TWO_LAYERS = Family(
    "x, first, second, y",
    "for m in tj.tiles(y.shape[0], 128):",
    ("rows, acc = tj.load(x, (m, 0), (128, 128)), tj.zeros((128, 128))",),
    "first.shape[0]",
    128,
    {
        "inner": ("LOAD(first, i, 0, 128, 128)",),
        "hidden": ("DOT(rows, inner.T)",),
        "active": ("tj.maximum(hidden, 0).astype(x.dtype)", "tj.where(hidden > 0, hidden, 0).astype(x.dtype)"),
        "outer": ("LOAD(second, i, 0, 128, 128)",),
        "acc_next": ("DOT(active, outer, acc)",),
    },
    "tj.store(y, (m, 0), acc)",
)
ATTENTION = Family(
    "q, k, v, y",
    "for m in tj.tiles(y.shape[0], 128):",
    (
        "queries, acc = tj.load(q, (m, 0), (128, 128)), tj.zeros((128, 128))",
        "top, total = tj.full((128, 1), -math.inf), tj.zeros((128, 1))",
    ),
    "m + 128",
    128,
    {
        "keys": ("LOAD(k, i, 0, 128, 128)",),
        "raw": ("DOT(queries, keys.T)",),
        "scaled": ("raw * 128**-0.5", "0.08838834764831845 * raw", "raw / math.sqrt(128)"),
        "seen": (
            "(m + tj.arange(128))[:, None] >= i + tj.arange(128)",
            "(i + tj.arange(128))[None, :] <= m + tj.arange(128)[:, None]",
            "tj.arange(128)[:, None] - tj.arange(128) + (m - i) >= 0",
            "~(i + tj.arange(128) > (m + tj.arange(128))[:, None])",
        ),
        "scores": (
            "tj.where(seen, scaled, -math.inf)",
            "tj.where(~seen, -math.inf, scaled)",
            "scaled + tj.where(seen, 0.0, -math.inf)",
        ),
        "top_next": ("tj.maximum(top, scores.max(1, keepdims=True))", "tj.maximum(scores.max(1)[:, None], top)"),
        "weights": ("tj.exp(scores - top_next)", "tj.exp2((scores - top_next) * math.log2(math.e))"),
        "decay": ("tj.exp(top - top_next)",),
        "total_next": ("total * decay + weights.sum(1, keepdims=True)", "weights.sum(1)[:, None] + decay * total"),
        "values": ("LOAD(v, i, 0, 128, 128)",),
        "kept": ("acc * decay", "decay * acc"),
        "rounded": ("weights.astype(v.dtype)",),
        "acc_next": ("DOT(rounded, values, kept)",),
    },
    "tj.store(y, (m, 0), acc / total)",
)

# The running sum is divided on each trip, as in the first FlashAttention paper.
NORMALIZED = ATTENTION._replace(
    body=ATTENTION.body
    | {
        "kept": ("total * decay * acc", "acc * total * decay", "decay * (acc * total)"),
        "summed": ("DOT(rounded, values, kept)",),
        "acc_next": ("summed / total_next", "summed * (1 / total_next)"),
    },
    after="tj.store(y, (m, 0), acc)",
)
CAST_UP = PRODUCT._replace(
    body=PRODUCT.body
    | {
        "left": ("rows", "rows.astype(tj.float32)"),
        "right": ("weights.T.astype(left.dtype)", "weights.astype(left.dtype).T"),
        "acc_next": ("DOT(left, right, acc)",),
    }
)


def gated(x, gate, up):
    return np.maximum(product(x, gate.T), 0) * product(x, up.T)


def two_layers(x, first, second):
    return np.maximum(product(x, first.T), 0).astype(x.dtype) @ second


def causal_attention(q, k, v):
    return attention(q, k, v, 128**-0.5, np.tri(len(q), dtype=bool))


# Each has the shapes of its inputs, and what it computes.
FAMILIES = {
    "product": (PRODUCT, [(120, 200), (256, 200)], lambda x, w: product(x, w.T)),
    "cast up": (CAST_UP, [(120, 200), (256, 200)], lambda x, w: product(x, w.T)),
    "gated": (GATED, [(120, 200), (128, 200), (128, 200)], gated),
    "two layers": (TWO_LAYERS, [(120, 128), (384, 128), (384, 128)], two_layers),
    "attention": (ATTENTION, [(256, 128)] * 3, causal_attention),
    "normalized": (NORMALIZED, [(256, 128)] * 3, causal_attention),
}


def schedule_of(built):
    """What `explain()` says of roles, rings and the loop, without names, numbering and the arithmetic between dots."""
    text = built.launches[0].program.explanation
    steps = re.findall(r"(issue|await) dot \d('?)", "".join(re.findall("each trip: .*", text)))
    return {
        "launches": len(built.launches),
        "first step": steps[:1],
        "left to the next trip": {kind for kind, mark in steps if mark},
        "roles": re.findall(r"role \w+:.*|persistent.*", text),
        "rotation": re.findall(r"the loop is rotated.*", text),
        "stages": sorted(re.findall(r"channel .*: (\d+) stage", text)),
        "instructions": set(re.findall(r"wgmma\.mma_async\S*|tcgen05\.mma\S*|ld\.global|cp\.async\.c", built.ptx)),
        "staged operands": len(re.findall("A from", text)),
    }


@cache
def built_for(name, seed, target, schedule=None):
    family, shapes, _ = FAMILIES[name]
    kernel, source = spelled(family, seed)
    specs = [tj.TensorSpec((4096, 128), tj.bfloat16) for _ in range(len(shapes) + 1)]
    return kernel.compile(*specs, target=target, schedule=schedule), source


@pytest.mark.sampled(16)
@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_spelling_gets_the_schedule_of_the_plain_one(name, target, seed):
    built, source = built_for(name, seed, target)
    is_unpaired = "cannot work in pairs, because operand B is a concatenation" in built.explain()
    plain, _ = built_for(name, 0, target, tj.Schedule(cluster=(1,)) if is_unpaired else None)
    assert schedule_of(built) == schedule_of(plain), source
    assert_clean(built)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", [5, 6])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_spelling_computes_what_numpy_does(run, name, seed):
    family, shapes, expected = FAMILIES[name]
    inputs = [normal(shape, seed=number) for number, shape in enumerate(shapes)]
    wanted = expected(*inputs)
    y = poisoned(wanted.value.shape, tj.bfloat16)
    run(spelled(family, seed)[0], *inputs, y)
    assert_close(y, wanted)
