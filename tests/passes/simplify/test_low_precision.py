import pytest
from pass_harness import MATRIX, around, counts, only

import tmajit as tj

BYTES = tj.TensorSpec((4096, 2048), tj.uint8)


@tj.kernel
def product(x, packed, exponents, y, *, step=128):
    acc, k = tj.zeros((16, 64)), 0
    while k < x.shape[1]:
        weights = tj.load(packed.view(tj.float4_e2m1fn), (0, k), (64, 128))
        scales = tj.load(exponents.view(tj.float8_e8m0fnu), (0, k // 32), (64, 4))
        acc = tj.dot(tj.load(x, (0, k), (16, 128)), weights.T, acc, scale_b=scales)
        k += step
    tj.store(y, (0, 0), acc)


def test_a_scaled_dot_becomes_a_plain_one_of_bfloat16():
    before, after = around("low_precision", product, MATRIX, BYTES, BYTES, MATRIX)
    assert only(before, "dot")["scaled"] == "b" and counts(before)["unpack"] == counts(before)["halve"] == 1
    assert [x.dtype for x in only(after, "dot").operands] == [tj.bfloat16, tj.bfloat16, tj.float32]
    assert not after.find("unpack", "halve") and only(after, "bit_field").result.dtype is tj.float4_e2m1fn


def test_a_position_that_may_be_odd_is_refused():
    with pytest.raises(tj.CompileError, match="not known to be even"):
        product.compile(MATRIX, BYTES, BYTES, MATRIX, step=127)
