import pytest
from pass_harness import only, optimized


def narrowed(operation, lo, hi):
    text = f"""
    %x: i64 = arg() {{"index": 0, "field": "value", "lo": {lo}, "hi": {hi}}}
    %y: i64 = {operation}(%x, %x)
    asm(%y) {{"text": ""}}
    """
    return only(optimized(text, "narrow"), operation)


@pytest.mark.parametrize(("hi", "bits"), [(46340, 32), (46341, 64)])
def test_a_product_takes_32_bits_only_if_it_cannot_wrap(hi, bits):
    assert narrowed("mul", 0, hi).result.dtype.bits == bits


@pytest.mark.parametrize(("lo", "unsigned"), [(1, True), (0, None), (-1, None)])
def test_a_division_of_positive_numbers_needs_no_signs(lo, unsigned):
    assert narrowed("floordiv", lo, 1000).get("unsigned") is unsigned
