import pytest
from pass_harness import only, optimized

DOT = """
%words: u8[128,32] = undefined()
%a: e2m1[128,64] = unpack(%words) {"axis": 1}
%b: e2m1[64,16] = undefined()
%codes: u8[128,COUNT] = undefined()
%a_scales: e8m0[128,COUNT] = bitcast(%codes)
%acc: f32[128,16] = undefined()
%sum: f32[128,16] = dot(%a, %b, %acc, %a_scales) {"scaled": "a"}
%kept: shared<f32[128,16] minor=1 width=16 pitch=8192 swizzle=0> = shared() {"name": "kept"}
shared_store(%kept, %sum)
"""


@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_operands_and_scales_become_the_bytes_that_hold_them(target):
    dot = only(optimized(DOT.replace("COUNT", "2"), "block_scale", target=target), "dot")
    assert dot["block_scaled"] == ("uint8", "uint8", "float8_e8m0fnu")
    assert [x.source.name for x in dot.operands] == ["undefined", "pack", "undefined", "undefined", "const"]
    assert dot.operands[1].shape == (32, 16) and dot.operands[4].constant == 1


@pytest.mark.parametrize(("target", "count"), [("sm_90a", "2"), ("sm_100a", "4")])
def test_other_targets_and_formats_are_left_alone(target, count):
    dot = only(optimized(DOT.replace("COUNT", count), "block_scale", target=target), "dot")
    assert dot["scaled"] == "a" and not dot.get("block_scaled")
