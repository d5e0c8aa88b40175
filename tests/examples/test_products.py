"""The examples with a dot, against numpy. All run under `strict`, with the tiles that the benchmarks use."""

import re

import nf4_matmul as nf4
import numpy as np
import pytest
from accuracy import SUM_ERROR, assert_close, attention, exact, product
from chunked_scan import linear_attention
from fp8_block_scales import BLOCK, LARGEST, quantize, scaled_matmul
from harness import assert_clean, normal, poisoned
from int4_matmul import int4_matmul, pack
from mixture_of_experts import from_experts, route, to_experts
from paged_attention import paged_attention

import tmajit as tj

pytestmark = pytest.mark.sampled


@pytest.fixture
def run_strictly(run):
    def call(kernel, *args):
        run(kernel, *args, schedule=tj.Schedule(strict=True), sms=2)
        assert run.ran(run.mma) and run.ran(run.load_ahead)
        assert_clean(run.built)

    return call


def test_paged_attention(run_strictly):
    lengths = np.array([130, 0, 64, 1], np.int32)
    block_table = np.array([[4, 0, 2], [-1, -1, -1], [1, -1, -1], [4, -1, -1]], np.int32)
    q, (key_pages, value_pages), out = normal((4, 2, 4, 128)), normal((2, 5, 2, 64, 128)), poisoned((4, 2, 4, 128))
    key_pages[2, :, 2:] = value_pages[2, :, 2:] = value_pages[3] = np.nan  # the slots that no sequence uses
    run_strictly(paged_attention, q, key_pages, value_pages, block_table, lengths, out)
    for sequence, length in enumerate(lengths):
        pages = block_table[sequence]
        keys, values = (np.concatenate(part[pages], axis=1)[:, :length] for part in (key_pages, value_pages))
        assert_close(out[sequence], attention(q[sequence], keys, values, 128**-0.5))


def test_mixture_of_experts_with_an_empty_and_a_crowded_expert(run_strictly):
    rng = np.random.default_rng(0)
    choices = np.stack([np.full(150, 2), rng.choice([0, 3], 150)], axis=1)
    order, tokens, offsets = route(choices, 4)
    experts, gates = choices.ravel()[order], rng.random(300, np.float32)
    x, up, down = normal((150, 128)), normal((4, 128, 200)), normal((4, 200, 128))
    hidden, y = poisoned((300, 200), tj.bfloat16), np.zeros((150, 128), np.float32)
    run_strictly(to_experts, x, tokens, offsets, up, hidden)
    assert_close(hidden, product(x[tokens], up)[experts, range(300)])
    run_strictly(from_experts, hidden, tokens, gates, offsets, down, y)
    shares = (np.arange(150)[:, None] == tokens) * gates
    assert_close(y, product(shares, product(hidden, down)[experts, range(300)], SUM_ERROR))


def test_int4_matmul(run, run_strictly):
    original, x, y = normal((136, 640), np.float32), normal((20, 640)), poisoned((20, 136))
    packed, scales, w = pack(original)
    assert np.abs(w - original).max() < 0.501 * scales.max()
    run_strictly(int4_matmul, x, packed, scales, y)
    assert_close(y, product(x, w.astype(x.dtype).T))
    assert run.target != "sm_90a" or "A from registers" in run.built.explain()


def test_nf4_matmul(run, run_strictly):
    original, levels, x, y = normal((136, 640), np.float32), nf4.normal_levels(), normal((20, 640)), poisoned((20, 136))
    packed, scales, w = nf4.pack(original, levels)
    assert np.abs(w - original).max() < 0.501 * np.diff(levels).max() * scales.max()
    run_strictly(nf4.nf4_matmul, x, packed, scales, levels, y)
    assert_close(y, product(x, w.astype(x.dtype).T))
    assert re.search(r"load of packed: (TMA|cp.async).*channel packed\S*: [2-8] stages", run.built.explain(), re.DOTALL)
    assert_clean(run.built)


def test_fp8_with_block_scales(run, run_strictly):
    x = (normal((136, 384), np.float32) * np.repeat([1, 100, 0], BLOCK)).astype(tj.bfloat16)
    x8, x_scales = poisoned(x.shape, tj.float8_e4m3fn), poisoned((3, 136))
    run(quantize, x, x8, x_scales)
    assert_close(x_scales, np.maximum(exact(np.abs(x).reshape(136, 3, BLOCK).max(2).T), 1e-12) / LARGEST)
    scales = x_scales.T.repeat(BLOCK, 1)
    assert_close(x8, exact(x) / scales)
    assert_clean(run.built)

    w8, y = normal((256, 384), tj.float8_e4m3fn), poisoned((136, 256))
    w_scales = np.array([[90, 1, 3], [50, 2, 7]], np.float32)
    run_strictly(scaled_matmul, x8, x_scales, w8, w_scales, y)
    weights = exact(w8.T) * np.kron(w_scales.T, np.ones((BLOCK, BLOCK)))
    assert_close(y, product(exact(x8) * scales, weights, run.dot_error(tj.float8_e4m3fn)))


def test_linear_attention(run_strictly):
    (q, k, v), out = normal((3, 3, 300, 128)), poisoned((3, 300, 128), tj.bfloat16)
    run_strictly(linear_attention, q, k, v, out)
    for start in range(0, 300, 64):
        chunk, before = np.s_[:, start : start + 64], np.s_[:, :start]
        scores = product(q[chunk], k[chunk].mT).rearranged(np.tril).astype(tj.bfloat16)
        state = product(k[before].mT, v[before]).astype(tj.bfloat16)
        assert_close(out[chunk], scores @ v[chunk] + q[chunk] @ state)
