import math

import pytest
from pass_harness import counts, only, optimized

LOOP = """
%one: i64 = const() {"value": 1}
%trips: i64 = arg() {"index": 0, "field": "value"}
%a: TYPE[64,64] = undefined()
%zero: f32[64,64] = const() {"value": 0.0}
%eight: f32[64,64] = const() {"value": 8.0}
for(%one, %trips, %one)
block(%i: i64)
  %scores: f32[64,64] = dot(%a, %a, %zero)
  BODY
  asm(%result) {"text": ""}
  yield()
end
"""
SOFTMAX = """
%top: f32[64,1] = reduce(%scaled) {"op": "max", "axis": 1}
%shift: f32[64,64] = broadcast(%top)
%difference: f32[64,64] = sub(%scaled, %shift)
%result: f32[64,64] = exp(%difference)
"""


def rewritten(body, dtype="bf16"):
    return optimized(LOOP.replace("BODY", body).replace("TYPE", dtype), "exponentials", "reciprocals", "simplify")


@pytest.mark.parametrize(("op", "scale"), [("mul", 8), ("div", 1 / 8)])
def test_scaling_shifting_and_exp_become_one_op_on_the_raw_scores(op, scale):
    kernel = rewritten(f"%scaled: f32[64,64] = {op}(%scores, %eight)" + SOFTMAX)
    fused, scores = only(kernel, "scaled_exp2"), only(kernel, "dot").result
    assert fused.operands[0] is scores and only(kernel, "reduce").operands[0] is scores
    assert (fused.operands[1].constant, fused["base"]) == (scale, math.log2(math.e))
    assert not [op for op in kernel.find("mul", "div", "sub", "exp") if op.result.shape == (64, 64)]


def test_a_negative_scale_is_applied_before_the_maximum():
    kernel = rewritten(
        '%minus: f32[64,64] = const() {"value": -8.0}\n%scaled: f32[64,64] = mul(%scores, %minus)' + SOFTMAX
    )
    assert only(kernel, "reduce").operands[0].made_by("mul")


@pytest.mark.parametrize("tanh", ["tanh", "fast_tanh"])
def test_scores_that_only_tanh_sees_are_multiplied_by_the_reciprocal(tanh):
    kernel = rewritten(f"%scaled: f32[64,64] = div(%scores, %eight)\n%result: f32[64,64] = {tanh}(%scaled)")
    assert not kernel.find("div") and only(kernel, "mul").operands[1].constant == 1 / 8


def test_a_quotient_that_anything_else_sees_stays_exact():
    body = '%scaled: f32[64,64] = div(%scores, %eight)\n%result: f32[64,64] = tanh(%scaled)\nasm(%scaled) {"text": ""}'
    assert counts(rewritten(body))["div"] == 1


def test_float32_scores_keep_the_arithmetic_as_written():
    found = counts(rewritten("%scaled: f32[64,64] = div(%scores, %eight)" + SOFTMAX, "f32"))
    assert (found["div"], found["exp"], found["scaled_exp2"]) == (1, 1, 0)
