from itertools import product

import pytest
from pass_harness import MATRIX, around, around_matmul, notes, observe, only

import tmajit as tj


def origins_by_block(kernel, size, blocks):
    """Where each block stores its tiles, if every array is a square of this size."""

    def origins(block):
        known = {"arg": size, "block_index": block, "block_count": blocks, "resident_blocks": blocks}
        return observe(kernel, "store", lambda op: known[op.name])

    return [origins(block) for block in range(blocks)]


def test_tiles_become_one_persistent_loop():
    before, after = around_matmul("distribute")
    assert before.find("tiles") and not after.find("tiles")
    assert [bool(op.get("parallel")) for op in after.find("for")] == [True, False]
    assert observe(after, "grid", lambda op: 1024 if op.name == "arg" else 5) == [(5, 1, 1)]


def test_every_tile_is_taken_once_in_bands_of_rows():
    _, after = around_matmul("distribute", schedule=tj.Schedule(group=2))
    everything = list(product(range(0, 600, 128), range(0, 600, 256)))
    assert sorted(tile for block in origins_by_block(after, 600, 4) for tile in block) == everything
    (in_order,) = origins_by_block(after, 600, 1)
    assert in_order[:4] == [(0, 0), (128, 0), (0, 256), (128, 256)]


@tj.kernel
def triangular(a, b, c):
    for m in tj.tiles(c.shape[0], 64):
        acc = tj.zeros((64, 64))
        for k in range(0, m + 64, 64):
            acc += tj.load(a, (m, k), (64, 64)) @ tj.load(b, (k, 0), (64, 64))
        tj.store(c, (m, 0), acc)


def test_tiles_of_uneven_length_are_paired_from_both_ends():
    _, after = around("distribute", triangular, MATRIX, MATRIX, MATRIX)
    assert "tiles differ in length along axis 0" in notes(after)
    trips = [sum(m // 64 + 1 for m, _ in block) for block in origins_by_block(after, 16 * 64, 4)]
    assert trips == [sum(range(1, 17)) // 4] * 4


@pytest.mark.parametrize("blocks", [1, 3, 4])
def test_the_mirrored_order_takes_every_tile_once(blocks):
    _, after = around("distribute", triangular, MATRIX, MATRIX, MATRIX)
    for tiles in range(blocks, 4 * blocks + 2):
        taken = [m for block in origins_by_block(after, tiles * 64, blocks) for m, _ in block]
        assert sorted(taken) == list(range(0, tiles * 64, 64))


@pytest.mark.parametrize("schedule", [{"plan": "plain"}, {"block_per_tile": True, "cluster": (1, 1)}], ids=str)
def test_a_block_for_each_tile(schedule):
    _, after = around_matmul("distribute", schedule=tj.Schedule(**schedule))
    assert only(after, "grid")["cluster"] == 1
    assert observe(after, "grid", lambda op: 1024 if op.name == "arg" else 5) == [(8 * 4, 1, 1)]
