import pytest
from pass_harness import optimized


def planned(rows, columns, dtype="bf16"):
    text = f"""
    %a: {dtype}[{rows},64] = undefined()
    %b: {dtype}[64,{columns}] = undefined()
    %acc: f32[{rows},{columns}] = undefined()
    %product: f32[{rows},{columns}] = dot(%a, %b, %acc)
    """
    return optimized(text, "plan").attrs["plan"]


@pytest.mark.parametrize(
    ("rows", "columns", "warpgroups"), [(64, 64, 1), (128, 128, 2), (192, 64, 3), (64, 512, 2)], ids=str
)
def test_warpgroups_follow_the_rows_and_the_accumulators_size(rows, columns, warpgroups):
    plan = planned(rows, columns)
    assert plan["producer"] and plan["threads"] == 128 * warpgroups


def test_a_kernel_without_tensor_cores_has_no_producer():
    assert not planned(32, 32, "f32")["producer"]
