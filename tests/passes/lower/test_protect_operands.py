import pytest
from pass_harness import only, optimized

LOOP = """
%one: i64 = const() {"value": 1}
%b: shared<bf16[64,64] minor=1 width=64 pitch=8192 swizzle=128> = shared() {"name": "b"}
%acc: f32[64,64] = undefined()
%held: bf16[64,64] = shared_load(%b)
for(%one, %one, %one)
block(%i: i64)
  %fresh: bf16[64,64] = shared_load(%b)
  %product: f32[64,64] = wgmma(OPERAND, %b, %acc)
  yield()
end
"""


@pytest.mark.parametrize(("operand", "refresh"), [("%held", True), ("%fresh", None), ("%b", None)])
def test_only_registers_that_the_next_trip_needs_are_copied(operand, refresh):
    assert only(optimized(LOOP.replace("OPERAND", operand), "protect_operands"), "wgmma").get("refresh") is refresh


CARRIED = """
%one: i64 = const() {"value": 1}
%b: shared<bf16[64,64] minor=1 width=64 pitch=8192 swizzle=128> = shared() {"name": "b"}
%zero: f32[64,64] = const() {"value": 0.0}
%total: f32[64,64] = for(%one, %one, %one, %zero)
block(%i: i64, %acc: f32[64,64])
  %continued: f32[64,64] = wgmma(%b, %b, %acc)
  %begun: f32[64,64] = wgmma(%b, %b, %zero)
  %old: f32[64,64], %new: f32[64,64] = wgmma_wait(%continued, %begun) {"pending": 0}
  yield(NEXT)
end
"""


@pytest.mark.parametrize(("following", "detach"), [("%old", None), ("%new", True)])
def test_an_accumulator_is_copied_only_if_another_takes_its_place(following, detach):
    kernel = optimized(CARRIED.replace("NEXT", following), "protect_operands")
    assert [op.get("detach") for op in kernel.find("wgmma")] == [detach, None]
