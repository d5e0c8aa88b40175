import pytest
from pass_harness import counts, only, optimized

LOOP = """
%one: i64 = const() {"value": 1}
%trips: i64 = arg() {"index": 0, "field": "value"}
%zero: f32[64,64] = const() {"value": 0.0}
%a: TYPE[64,32] = undefined()
%b: TYPE[32,64] = undefined()
%total: f32[64,64] = for(%one, %trips, %one, %zero)
block(%i: i64, %acc: f32[64,64])
  %product: f32[64,64] = dot(%a, %b, %zero)
  BODY
  yield(%sum)
end
asm(%total) {"text": ""}
"""
ADD = "%sum: f32[64,64] = add(%acc, %product)"


def accumulated(body, dtype="bf16"):
    return optimized(LOOP.replace("BODY", body).replace("TYPE", dtype), "accumulate", "simplify")


@pytest.mark.parametrize("body", [ADD, "%sum: f32[64,64] = add(%product, %acc)"])
def test_a_carried_sum_becomes_the_accumulator(body):
    kernel = accumulated(body)
    assert not kernel.find("add")
    assert only(kernel, "dot").operands[2] is only(kernel, "for").blocks[0].args[1]


def test_so_does_a_scaled_one():
    kernel = accumulated("%kept: f32[64,64] = mul(%acc, %acc)\n%sum: f32[64,64] = add(%kept, %product)")
    assert not kernel.find("add") and only(kernel, "dot").operands[2].made_by("mul")


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_float8_keeps_its_separate_add(dtype):
    kernel = accumulated(ADD, dtype)
    assert only(kernel, "dot").operands[2].constant == 0 and counts(kernel)["add"] == 1


def test_a_product_that_is_also_needed_alone_is_not_computed_twice():
    kernel = accumulated(ADD + '\nasm(%product) {"text": ""}')
    assert only(kernel, "dot").operands[2].constant == 0 and counts(kernel)["add"] == 1


def test_a_transposed_product_becomes_the_product_of_the_transposes():
    kernel = accumulated('%t: f32[64,64] = transpose(%product) {"axes": [1, 0]}\n%sum: f32[64,64] = add(%acc, %t)')
    left, right, acc = only(kernel, "dot").operands
    assert [x.made_by("transpose").operands[0].shape for x in (left, right)] == [(32, 64), (64, 32)]
    assert acc is only(kernel, "for").blocks[0].args[1]
