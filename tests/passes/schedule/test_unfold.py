from pass_harness import around_chain, around_matmul, counts, role, sequence


def test_a_send_waits_for_its_slot_writes_it_and_copies_it():
    before, after = around_matmul("unfold", BN=64)
    steps = ["bulk_wait", "sync", "shared_store", "sync", "tma_store", "bulk_commit"]
    assert not after.find("send")
    assert sequence(role(after, "compute"), *steps) == steps * counts(before)["send"] + ["bulk_wait"]


def test_an_issue_becomes_an_mma_with_a_commit_and_an_await_a_wait():
    before, after = (counts(role(kernel, "compute")) for kernel in around_chain("unfold", target="sm_100a"))
    assert after["tcgen05_mma"] == after["publish"] == before["tcgen05_issue"] > 0
    assert after["wait"] == before["wait"] + before["tcgen05_await"]
    assert not after["tcgen05_issue"] and not after["tcgen05_await"]
