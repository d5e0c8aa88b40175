import pytest
from pass_harness import only, optimized

PRODUCT = """
%x: f32[64] = undefined()
%product: f32[64] = mul(%x, %x)
%sum: f32[64] = add(%product, %x)
"""


@pytest.mark.parametrize(
    ("use", "rounded"),
    [("", None), ("%other: f32[64] = neg(%product)", True), ("%power: f32[64] = exp(%sum)", True)],
    ids=["one sum", "two uses", "an exponent"],
)
def test_a_product_may_fuse_only_into_its_one_sum_and_not_under_exp(use, rounded):
    assert only(optimized(PRODUCT + use, "round_products"), "mul").get("rounded") is rounded
