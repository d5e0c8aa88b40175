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
