import pytest
from pass_harness import counts, observe, optimized

TWO = """
%first: bool = arg() {"index": 0, "field": "value"}
%second: bool = arg() {"index": 1, "field": "value"}
%x: f32[64] = undefined()
%y: f32[64] = if(%first)
block()
  yield(%x)
end
block()
  %negated: f32[64] = neg(%x)
  yield(%negated)
end
%z: f32[64] = if(%second)
block()
  yield(%y)
end
block()
  %size: f32[64] = abs(%y)
  yield(%size)
end
asm(%z) {"text": ""}
"""


@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False), (True, True)])
def test_one_branch_skips_both_and_each_still_runs_when_it_should(flags):
    kernel = optimized(TWO, "join_guards")
    assert [op.name for op in kernel.body.ops].count("if") == 1
    runs = [len(observe(kernel, name, lambda op: flags[op["index"]])) for name in ("neg", "abs")]
    assert runs == [int(not flag) for flag in flags]


def test_a_tile_that_is_wanted_between_the_branches_keeps_them_apart():
    kernel = optimized(TWO + 'asm(%y) {"text": ""}', "join_guards")
    assert counts(kernel)["if"] == 2
