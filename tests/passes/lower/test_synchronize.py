import pytest
from pass_harness import around_matmul, counts, matmul, sequence

import tmajit as tj
from tmajit.backends.cuda import toolkit


def barriers(kernel):
    return {op["name"]: (op["count"], op["slots"]) for op in kernel.find("barrier")}


def test_a_channel_becomes_two_barriers_a_stage_with_an_arrival_for_each_signaller():
    _, after = around_matmul("synchronize")
    assert not after.find("channel", "acquire", "publish", "wait", "release")
    assert (barriers(after)["a+b.full"], barriers(after)["a+b.empty"]) == ((1, 4), (2, 4))
    assert counts(after)["barrier_init"] == sum(slots for _, slots in barriers(after).values())


def test_a_slot_that_a_neighbour_fills_is_released_by_both_blocks():
    _, after = around_matmul("synchronize", schedule=tj.Schedule(cluster=(2, 1)))
    assert barriers(after)["a+b.empty"][0] == 4


def test_barriers_and_tensor_memory_are_ready_before_any_role_starts():
    _, after = around_matmul("synchronize", target="sm_100a")
    steps = ["tmem_allocate", "barrier_init", "role", "tmem_free"]
    assert list(dict.fromkeys(sequence(after, *steps))) == steps


@pytest.mark.skipif(not (toolkit.find("ptxas") and toolkit.find("nvdisasm")), reason="needs ptxas and nvdisasm")
def test_the_cursors_of_a_loop_that_may_make_no_trip_stay_in_uniform_registers():
    matrix = tj.TensorSpec((4096, 4096), tj.bfloat16)
    built = matmul.compile(
        matrix, matrix, matrix, BM=128, BN=64, BK=128, schedule=tj.Schedule(split=4), target="sm_90a"
    )
    assert built.launches[0].sass.count("R2UR") < 8


@pytest.mark.skipif(not (toolkit.find("ptxas") and toolkit.find("nvdisasm")), reason="needs ptxas and nvdisasm")
def test_the_launch_that_joins_a_split_starts_all_loads_before_it_adds():
    matrix = tj.TensorSpec((512, 512), tj.bfloat16)
    built = matmul.compile(matrix, matrix, matrix, BM=64, BN=112, schedule=tj.Schedule(split=2), target="sm_90a")
    sass = built.launches[1].sass
    assert sass.count("LDG") >= 8
    assert sass.rindex("LDG") < sass.index("FADD")


def test_only_the_launch_that_joins_a_split_is_not_started_early():
    matrix = tj.TensorSpec((512, 512), tj.bfloat16)
    built = matmul.compile(matrix, matrix, matrix, BM=64, BN=64, schedule=tj.Schedule(split=2), target="sm_90a")
    assert all("griddepcontrol.wait" in launch.ptx for launch in built.launches)
    assert ["launch_dependents" in launch.ptx for launch in built.launches] == [False, True]
