"""The examples that sort, against numpy."""

import numpy as np
import pytest
from harness import assert_clean, normal, poisoned
from language.philox import philox
from mixture_of_experts import route
from top_k_routing import choose, group
from top_p_sampling import sample

import tmajit as tj


def sampled(logits, fraction, p, most):
    order = np.argsort(-logits, kind="stable")[:most]
    weights = np.exp(logits - logits.max())
    cumulative = np.cumsum(weights[order] / weights.sum())
    cumulative = cumulative[: np.searchsorted(cumulative, p) + 1]
    return order[np.searchsorted(cumulative, fraction * cumulative[-1], side="right")]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rows", "vocabulary", "p", "sizes"),
    [
        (2, 5000, 0.9, {"K": 256, "TILE": 4096}),
        (6, 700, 0.6, {"K": 32, "TILE": 256}),
        (6, 300, 1.0, {"K": 4, "TILE": 128}),
    ],
)
def test_top_p_sampling(run, rows, vocabulary, p, sizes):
    logits, tokens = (2 * normal((rows, vocabulary), tj.float32)).astype(tj.bfloat16), np.full(rows, -1, np.int32)
    logits[1, : vocabulary * 4 // 5] = -np.inf
    run(sample, logits, tokens, 11, p, 0.8, **sizes)
    fractions = (philox(11, np.arange(rows))[0] >> 8) / 2**24
    scaled = logits.astype(np.float64) / 0.8
    assert tokens.tolist() == [sampled(*each, p, sizes["K"]) for each in zip(scaled, fractions, strict=True)]
    assert_clean(run.built)


@pytest.mark.sampled
@pytest.mark.parametrize(("experts", "k"), [(8, 2), (60, 4), (128, 8)])
def test_top_k_routing(run, experts, k):
    x, w = (np.rint(2 * normal(shape, tj.float32)) / 4 for shape in [(100, 128), (128, experts)])  # exact, with ties
    choices, gates = np.full((100, k), -1, np.int32), poisoned((100, k))
    run(choose, x.astype(tj.bfloat16), w.astype(tj.bfloat16), choices, gates)
    np.testing.assert_array_equal(choices, np.argsort(-x @ w, kind="stable")[:, :k])
    weights = np.exp(np.take_along_axis(x @ w, choices, 1).astype(np.float64))
    np.testing.assert_allclose(gates, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    assert run.ran(run.mma)
    assert_clean(run.built)

    tokens, sorted_gates, offsets = (
        np.full(100 * k, -1, np.int32),
        poisoned(100 * k),
        np.full(experts + 1, -1, np.int32),
    )
    run(group, choices, gates, tokens, sorted_gates, offsets, PAIRS=1024)
    order, expected_tokens, expected_offsets = route(choices, experts)
    np.testing.assert_array_equal(tokens, expected_tokens)
    np.testing.assert_array_equal(offsets, expected_offsets)
    np.testing.assert_array_equal(sorted_gates, gates.ravel()[order])
