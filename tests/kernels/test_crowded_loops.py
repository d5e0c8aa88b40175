"""Loops whose tiles leave few registers keep nothing else in them, and `explain()` names what stays slow."""

import numpy as np
import pytest
from accuracy import assert_close, attention
from harness import normal, poisoned

import tmajit as tj

pytestmark = pytest.mark.sampled


@tj.kernel
def gated_state(q, k, v, gates, o):
    for h in tj.tiles(q.shape[0], 1):
        state, steps = tj.zeros((128, 64)), tj.arange(64)
        for t in range(0, q.shape[1], 64):
            queries, keys, logs = (tj.load(each[h], (t, 0), (64, 128)) for each in (q, k, gates))
            values, logs = tj.load(v[h], (t, 0), (64, 64)), logs.cumsum(0)
            queries = (queries * tj.exp(logs)).astype(q.dtype)
            scores = tj.where(steps[:, None] >= steps, queries @ (keys / tj.exp(logs)).astype(k.dtype).T, 0)
            tj.store(o[h], (t, 0), queries @ state.astype(q.dtype) + scores.astype(v.dtype) @ values)
            state = tj.exp(logs[-1:]).T * state + (keys * tj.exp(logs[-1:] - logs)).astype(k.dtype).T @ values


def test_addresses_are_computed_afresh_where_they_would_spill(run):
    q, k, v = normal((1, 128, 128)), normal((1, 128, 128), seed=1), normal((1, 128, 64))
    gates, o = -np.abs(normal(q.shape, np.float32)) / 16, poisoned(v.shape)
    run(gated_state, q, k, v, gates, o)
    decay = np.exp(gates[0].astype(float).cumsum(0))
    expected = np.tril((q[0] * decay) @ (k[0] / decay).T) @ v[0].astype(float)
    assert np.linalg.norm(o[0] - expected) < 2**-7 * np.linalg.norm(expected)  # four roundings to bfloat16
    assert "div.rn" not in run.built.ptx
    built = gated_state.compile(q, k, v, gates, o, target="sm_100a")
    assert "afresh" in built.ir("unhoist") and built.resources.spill_bytes <= 64


@tj.kernel
def attend(q, k, v, o, *, rows=128, keys=128, apart=False, cap=None):
    depth, width = tj.static(q.shape[1]), tj.static(o.shape[1])
    for m in tj.tiles(q.shape[0], rows):
        queries, acc = tj.load(q, (m, 0), (rows, depth)), tj.zeros((rows, width))
        top, total = tj.full((rows, 1), -np.inf), tj.zeros((rows, 1))
        for n in range(0, k.shape[0], keys):
            others = tj.load(k, (n, 0), (keys, depth)).astype(q.dtype)
            values = others if v is None else tj.load(v, (n, 0), (keys, width))
            scores = queries @ others.T * depth**-0.5
            scores = cap * tj.tanh(scores / cap) if cap else scores
            new_top = tj.maximum(top, scores.max(1, keepdims=True))
            weights, decay = tj.exp(scores - new_top), tj.exp(top - new_top)
            top, total = new_top, total * decay + weights.sum(1, keepdims=True)
            part = weights.astype(values.dtype) @ values
            acc = acc * decay + (part / total if apart else part)
        tj.store(o, (m, 0), acc / total)


@pytest.mark.thorough
def test_a_widened_tile_that_two_dots_read_is_written_once_and_not_kept(run):
    q, cache, o = normal((64, 512)), normal((128, 512), tj.float8_e4m3fn), poisoned((64, 512))
    run(attend, q, cache, None, o, rows=64, keys=64, schedule=tj.Schedule(split=1))
    wide = cache.astype(q.dtype)
    assert_close(o, attention(q, wide, wide, 512**-0.5))
    assert "A from" not in run.built.explain() and run.built.resources.spill_bytes <= 64


ADVICE = {
    "takes registers of its own until it is added": ((tj.bfloat16,) * 3, {"apart": True}),
    "B is computed, so threads write it": ((tj.bfloat16, tj.int8, tj.bfloat16), {}),
    "threads transpose v": ((tj.float8_e4m3fn,) * 3, {}),
    f"more of that is on line {attend.__wrapped__.__code__.co_firstlineno + 10} ": ((tj.bfloat16,) * 3, {"cap": 30}),
}


@pytest.mark.parametrize("advice", ADVICE)
def test_what_stays_slow_is_named(advice):
    dtypes, constants = ADVICE[advice]
    specs = [tj.TensorSpec((32768, 128), dtype) for dtype in (*dtypes, tj.bfloat16)]
    explanation = attend.compile(*specs, target="sm_90a", **constants).launches[0].program.explanation
    assert [text for text in ADVICE if text in explanation] == [advice]


@tj.kernel
def gated_layer(x, gate, up, down, y):
    for m in tj.tiles(x.shape[0], 128):
        rows, acc = tj.load(x, (m, 0), (128, 256)) * 2, tj.zeros((128, 256))
        for j in range(0, gate.shape[0], 64):
            hidden = (rows @ tj.load(gate, (j, 0), (64, 256)).T) * (rows @ tj.load(up, (j, 0), (64, 256)).T)
            acc += hidden.astype(x.dtype) @ tj.load(down, (j, 0), (64, 256))
        tj.store(y, (m, 0), acc)


def test_an_operand_that_would_spill_waits_in_shared_memory_at_the_cost_of_a_stage():
    built = gated_layer.compile(*[tj.TensorSpec((65536, 256), tj.bfloat16)] * 5, target="sm_90a")
    assert "1 stage" in built.explain() and built.resources.spill_bytes <= 64


@pytest.mark.parametrize("is_used", [False, True])
def test_an_atomic_that_only_adds_is_named(is_used):
    @tj.kernel
    def count(counts, before):
        old = tj.atomic(counts, tj.arange(128), "add", 1)
        tj.store(before, 0, old if is_used else tj.arange(128))

    explanation = count.compile(*[tj.TensorSpec((128,), tj.int32)] * 2).explain()
    assert ("reduce='add' is much faster" in explanation) != is_used
