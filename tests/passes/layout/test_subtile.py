import math

from pass_harness import around_matmul, only


def test_a_store_leaves_in_chunks_that_are_each_converted_just_before():
    before, after = around_matmul("subtile")
    assert only(before, "store")["tma"] and not after.find("store")
    sends = after.find("send")
    chunks = [send.operands[1] for send in sends]
    assert len(chunks) > 1 and all(chunk.made_by("cast").operands[0].made_by("slice") for chunk in chunks)
    senders = {"warp": 8, "role": 1}[sends[0]["by"]]
    assert senders * sum(math.prod(chunk.shape) for chunk in chunks) == 128 * 256


def test_the_staging_ring_is_smaller_than_the_tile():
    _, after = around_matmul("subtile")
    (staging,) = [op for op in after.find("shared") if op["name"] == "staging"]
    assert staging["slots"] * staging.result.shared.nbytes <= 128 * 256 * 2 // 2
