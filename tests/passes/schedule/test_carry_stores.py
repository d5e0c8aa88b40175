from pass_harness import around_matmul, counts, find, inner_loop, notes, role

import tmajit as tj


def test_the_last_chunks_leave_during_the_next_tiles_loop_or_after_all_tiles():
    before, after = (role(kernel, "compute") for kernel in around_matmul("carry_stores"))
    assert not find(inner_loop(before), "send")
    carried = find(inner_loop(after), "send")
    assert carried and all(send.operands[1].made_by("get") for send in carried)
    at_once = [send for send in find(after, "send") if not send.operands[1].made_by("get")]
    assert len(at_once) + len(carried) == counts(before)["send"]
    in_tiles = find(find(after, "for")[0], "send")
    assert counts(after)["send"] - len(in_tiles) == len(carried)


def test_explain_says_so():
    assert "chunks leave during the next tile's dots" in notes(around_matmul("carry_stores")[1])


def test_nothing_is_carried_where_the_ring_holds_the_whole_tile():
    before, after = around_matmul("carry_stores", BN=64)
    assert counts(after) == counts(before)


def test_nothing_is_carried_in_ping_pong():
    before, after = around_matmul("carry_stores", BN=128, schedule=tj.Schedule(pingpong=True))
    assert counts(after) == counts(before)
