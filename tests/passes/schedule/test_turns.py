from pass_harness import around_matmul, counts, find, role, sequence

import tmajit as tj


def test_a_team_issues_within_its_turn_and_steps_past_the_other_teams_slots():
    _, after = around_matmul("pingpong", BN=128, schedule=tj.Schedule(pingpong=True))
    compute = role(after, "compute")
    assert (compute["teams"], compute["warps"]) == (2, 4)
    mine, theirs = next(op for op in find(compute, "for")[0].blocks[0].ops if op.name == "if").blocks
    steps = sequence(mine, "take_turn", "wgmma", "pass_turn", "send")
    assert list(dict.fromkeys(steps)) == ["take_turn", "wgmma", "pass_turn", "send"]
    assert [op.get("skip") for op in find(theirs, "wait")] == [True] * counts(mine)["wait"]
    assert not find(theirs, "wgmma", "release", "send")
