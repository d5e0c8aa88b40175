from pass_harness import MATRIX, around, around_matmul, chain, counts, find, inner_loop, notes, only, sequence

import tmajit as tj

STEPS = ("copies_wait", "sync", "thread_copy", "copies_commit")


def test_a_trip_has_one_wait_and_one_barrier():
    before, after = around_matmul("prefetch", target="sm_80", BM=64, BN=64, schedule=tj.Schedule(stages=3))
    assert before.find("channel") and not after.find("channel", "acquire", "release")
    loop = inner_loop(after)
    assert sequence(loop, *STEPS) == ["copies_wait", "sync", "thread_copy", "thread_copy", "copies_commit"]
    assert only(loop, "copies_wait")["pending"] == 1 and counts(after)["copies_commit"] == 3
    assert all(op["guarded"] for op in after.find("thread_copy"))
    assert {op["slots"] for op in after.find("shared")} == {3}


def test_with_one_stage_a_ring_is_filled_where_it_is_needed():
    _, after = around_matmul("prefetch", target="sm_80", BM=64, BN=64, schedule=tj.Schedule(stages=1))
    wanted = ["sync", "thread_copy", "thread_copy", "copies_commit", "copies_wait", "sync"]
    assert sequence(inner_loop(after), *STEPS) == wanted


def test_rings_take_turns_where_two_stages_do_not_fit():
    _, after = around("prefetch", chain, *[MATRIX] * 4, target="sm_86", BM=64)
    assert sequence(inner_loop(after), *STEPS) == list(STEPS) * 2 and "2 barriers" in notes(after)


def test_a_loop_of_one_sum_keeps_its_last_step_for_the_next_trip():
    before, after = around_matmul("fragments", target="sm_80", BM=64, BN=64, schedule=tj.Schedule(stages=3))
    loop = inner_loop(after)
    assert counts(before)["mma"] == 1 and counts(loop)["mma"] == 4 and counts(after)["mma"] == 5
    assert find(loop, "mma")[0].operands[:2] == loop.blocks[0].args[-2:]
    _, after = around("fragments", chain, *[MATRIX] * 4, target="sm_86", BM=64)
    assert counts(inner_loop(after))["mma"] == counts(after)["mma"]


@tj.kernel
def nested(a, b, c):
    acc = tj.zeros((64, 64))
    for k in range(0, a.shape[1], 64):
        for shift in range(b.shape[0] // 1024):
            acc += tj.load(a, (shift, k), (64, 64)) @ tj.load(b, (k, 64 * shift), (64, 64))
    tj.store(c, (0, 0), acc)


def test_nested_loops_are_joined_so_that_the_ring_is_not_drained():
    before, after = around("flatten_loops", nested, *[MATRIX] * 3, target="sm_80")
    assert counts(before)["for"] == 2 and counts(after)["for"] == 1
