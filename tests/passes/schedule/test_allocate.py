from itertools import pairwise

from pass_harness import around_chain, around_matmul, only

import tmajit as tj

SHARED_BYTES = 227 * 1024


def test_a_ring_is_as_deep_as_fits():
    _, after = around_matmul("allocate")
    slot_bytes = (128 + 256) * 64 * 2
    assert only(after, "channel")["stages"] == 4
    assert after.attrs["shared_bytes"] <= SHARED_BYTES < after.attrs["shared_bytes"] + slot_bytes


def test_a_schedule_sets_the_depth():
    assert only(around_matmul("allocate", schedule=tj.Schedule(stages=3))[1], "channel")["stages"] == 3


def test_buffers_are_aligned_and_apart():
    _, after = around_chain("allocate")
    buffers = sorted(after.find("shared"), key=lambda op: op["offset"])
    assert len(buffers) >= 4 and all(op["offset"] % 1024 == 0 for op in buffers)
    for op, following in pairwise(buffers):
        assert op["offset"] + op["slots"] * op.result.shared.nbytes <= following["offset"]


def test_tensor_memory_holds_two_accumulators_where_there_is_room():
    _, after = around_matmul("allocate", target="sm_100a")
    assert only(after, "tmem").operands[0].source["stages"] == 2 and after.attrs["tmem_columns"] == 512
