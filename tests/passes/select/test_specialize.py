from pass_harness import around_matmul, counts, find, only, role

import tmajit as tj


def test_each_role_has_the_loops_and_only_its_own_effects():
    _, after = around_matmul("specialize")
    load, compute = role(after, "load"), role(after, "compute")
    assert counts(load)["for"] == counts(compute)["for"] == 2
    assert find(load, "tma_load") and not find(load, "wait", "wgmma", "release", "store")
    assert find(compute, "wgmma") and not find(compute, "acquire", "tma_load", "publish")


def test_the_roles_fill_the_block_and_share_its_registers():
    _, after = around_matmul("specialize")
    roles = after.find("role")
    assert sum(op["warps"] for op in roles) == only(after, "grid")["warps"] == 12
    assert sum(32 * op["warps"] * op["registers"] for op in roles) <= 65536
    assert role(after, "compute")["registers"] > 200


def test_tensor_memory_adds_a_role_that_only_issues():
    _, after = around_matmul("specialize", target="sm_100a")
    assert find(role(after, "mma"), "tcgen05_mma") == [only(after, "tcgen05_mma")]
    assert not find(role(after, "mma"), "tma_load", "tmem_load")


def test_a_plain_plan_has_no_roles():
    assert not around_matmul("specialize", schedule=tj.Schedule(plan="plain"))[1].find("role")
