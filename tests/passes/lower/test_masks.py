import pytest
from pass_harness import only, optimized


def compared(length, index="add"):
    text = f"""
    %bound: i64 = arg() {{"index": 0, "field": "value", "lo": 0, "hi": 100000}}
    %bounds: i64[{length}]<128@0*1> = broadcast(%bound)
    %count: i64[{length}]<128@0*1> = arange()
    %index: i64[{length}]<128@0*1> = {index}(%bounds, %count)
    %inside: bool[{length}]<128@0*1> = lt(%index, %bounds)
    """
    return only(optimized(text, "masks"), "lt").operands


@pytest.mark.parametrize(("index", "step"), [("add", 1), ("sub", -1)])
def test_each_register_compares_a_constant_with_the_threads_own_bound(index, step):
    offsets, bound = compared(1024, index)
    constants = offsets.source.operands[0].made_by("assemble").operands
    assert [value.constant for value in constants] == list(range(0, 1024 * step, 128 * step))
    assert bound.made_by("sub").operands[0].made_by("broadcast")


def test_a_few_registers_are_not_worth_it():
    assert compared(256)[0].made_by("add")
