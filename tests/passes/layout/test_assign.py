from pass_harness import MATRIX, around, around_chain, counts, find, inner_loop

import tmajit as tj
from tmajit.ir.layouts import fragment


def tiles(owner):
    return [value for op in owner.walk() for value in op.results if value.is_tile]


def test_the_dots_layout_spreads_to_all_that_lies_between_two():
    before, after = around_chain("layout")
    assert not any(value.has_layout for value in tiles(before))
    assert all(value.has_layout for value in tiles(after))
    loop = inner_loop(after.find("role")[-1])
    assert {value.layout for value in tiles(loop)} == {fragment(256)}
    assert not find(loop, "shared_store")


@tj.kernel
def copy(x, y, *, flip):
    for m, n in tj.tiles(x.shape, (64, 64)):
        tile = tj.load(x, (m, n), (64, 64))
        tj.store(y, (m, n), tile + (tile.T if flip else tile))


def test_only_layouts_that_disagree_meet_in_shared_memory():
    straight, flipped = (counts(around("layout", copy, MATRIX, MATRIX, flip=flip)[1]) for flip in (False, True))
    assert not straight["shared_store"] and flipped["shared_store"] and flipped["shared_load"]


@tj.kernel
def scattered_product(x, y):
    for m in tj.tiles(x.shape[0], 64):
        tile = tj.load(x, (m, 0), (64, 64))
        tj.scatter(y, 2 * (m + tj.arange(64)), 0, tile @ tile)


def test_a_dots_result_is_scattered_in_whole_sectors():
    (scatter,) = around("layout", scattered_product, MATRIX, MATRIX)[1].find("scatter")
    assert scatter.operands[1].layout.covered(1, 64) == 64
