import pytest
from pass_harness import counts, observe, only, optimized

LOOP = """
%length: i64 = arg() {"index": 0, "field": "value", "lo": 0, "hi": 100000}
%first: i64 = const() {"value": 0}
%step: i64 = const() {"value": 64}
%a: TYPE[64,64] = undefined()
%zero: f32[64,64] = const() {"value": 0.0}
%hidden: f32[64,64] = const() {"value": -Infinity}
for(%first, %length, %step)
block(%n: i64)
  %scores: f32[64,64] = dot(%a, %a, %zero)
  %count: i64[64] = COUNT
  %row: i64[1,64] = reshape(%count)
  %columns: i64[64,64] = broadcast(%row)
  %origin: i64[64,64] = broadcast(%n)
  %keys: i64[64,64] = add(%origin, %columns)
  %limit: i64[64,64] = broadcast(%length)
  MASK
  asm(%masked) {"text": ""}
  yield()
end
"""
SEEN = "%seen: bool[64,64] = lt(%keys, %limit)\n"
MASKS = {
    "where seen": SEEN + "%masked: f32[64,64] = select(%seen, %scores, %hidden)",
    "where hidden": "%past: bool[64,64] = le(%limit, %keys)\n%masked: f32[64,64] = select(%past, %hidden, %scores)",
    "added": SEEN + "%bias: f32[64,64] = select(%seen, %zero, %hidden)\n%masked: f32[64,64] = add(%scores, %bias)",
}


def guarded(mask="where seen", dtype="bf16", count="arange()"):
    return optimized(LOOP.replace("MASK", MASKS[mask]).replace("TYPE", dtype).replace("COUNT", count), "guard_masks")


@pytest.mark.parametrize("mask", MASKS)
def test_the_mask_is_skipped_in_just_the_trips_where_it_hides_nothing(mask):
    kernel = guarded(mask)
    assert only(kernel, "if").blocks[0].yielded == [only(kernel, "dot").result]
    for length in (63, 64, 127, 128, 129):
        expected = [(n + 64 <= length,) for n in range(0, length, 64)]
        assert observe(kernel, "if", lambda _: length) == expected


def test_a_mask_of_unknown_indices_is_always_applied():
    assert not counts(guarded(count="undefined()"))["if"]


def test_a_dot_without_tensor_cores_is_left_alone():
    assert not counts(guarded(dtype="f32"))["if"]
