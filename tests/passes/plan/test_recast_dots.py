from collections import Counter

import pytest
from pass_harness import find, matmul, only

import tmajit as tj
from tmajit.ir.text.parser import parse_kernel
from tmajit.passes.pipeline import optimize_text


def recast(dtype, target, **tile):
    matrix = tj.TensorSpec((4096, 4096), dtype)
    traced = matmul.compile(
        matrix, matrix, matrix, **{"BM": 64, "BN": 64, "BK": 64} | tile, schedule=tj.Schedule(split=1)
    ).ir()
    return parse_kernel(optimize_text(traced, ["simplify", "plan", "recast_dots"], target))


def types_of_dots(owner):
    return Counter(dot.operands[0].dtype for dot in find(owner, "dot"))


def test_float32_becomes_six_dots_for_each_short_stretch_of_k():
    rare, usual = only(recast(tj.float32, "sm_90a"), "if").blocks
    assert types_of_dots(rare) == {tj.float32: 1} and types_of_dots(usual) == {tj.bfloat16: 12}
    assert sum(dot.operands[2].constant == 0 for dot in find(usual, "dot")) == 2


@pytest.mark.parametrize(("target", "tile"), [("sm_89", {}), ("sm_90a", {"BM": 16})])
def test_not_where_multiply_adds_are_quicker(target, tile):
    assert types_of_dots(recast(tj.float32, target, **tile)) == {tj.float32: 1}


@pytest.mark.parametrize(("target", "dtype"), [("sm_86", tj.float16), ("sm_89", tj.float8_e5m2)])
def test_float8_is_widened_only_where_the_tensor_cores_lack_it(target, dtype):
    assert types_of_dots(recast(tj.float8_e5m2, target)) == {dtype: 1}
