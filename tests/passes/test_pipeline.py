"""The passes' names, and running them one by one on text."""

import pytest
from pass_harness import MATRIX, chain, optimized

import tmajit as tj
from tmajit.ir.text.parser import parse_kernel
from tmajit.passes.pipeline import PASSES, optimize_text


@pytest.fixture(scope="module", params=["sm_90a", "sm_100a"])
def built(request):
    return chain.compile(MATRIX, MATRIX, MATRIX, MATRIX, target=request.param, schedule=tj.Schedule(split=1))


def without_attributes(text):
    """The kernel's own attributes say which plans were tried."""
    return [line for line in text.splitlines() if not line.startswith("kernel ")]


def test_every_pass_is_a_stage(built):
    assert built.stages[0] == "trace"
    assert list(dict.fromkeys(name.partition("-")[0] for name in built.stages[1:])) == list(PASSES)


def test_the_text_holds_all_that_the_next_pass_needs(built):
    text = built.ir()
    for stage in built.stages[1:]:
        text = optimize_text(text, [stage.partition("-")[0]], built.target)
        assert without_attributes(text) == without_attributes(built.ir(after=stage)), stage


def test_the_target_is_the_texts_unless_another_is_named(built):
    text = built.ir(after="simplify")
    assert parse_kernel(optimize_text(text, [])).attrs["target"] == built.target
    assert parse_kernel(optimize_text(text, [], "sm_120")).attrs["target"] == "sm_120a"


def test_an_unknown_pass_lists_the_known_ones():
    with pytest.raises(tj.ArgumentError, match=r"no pass 'simplfy'(.|\n)*simplify"):
        optimized("", "simplfy")


@pytest.mark.parametrize("stage", ["trace", "select", "overlap", "narrow"])
def test_a_pass_out_of_its_turn_raises_only_our_own_errors(built, stage):
    text, refused = built.ir(after=stage), 0
    for name in PASSES:
        try:
            optimize_text(text, [name], built.target)
        except tj.Error:
            refused += 1
    assert 0 < refused < len(PASSES)


def test_the_text_of_several_launches_goes_through_a_pass_launch_by_launch():
    built = chain.compile(MATRIX, MATRIX, MATRIX, MATRIX, schedule=tj.Schedule(split=2))
    separately = [optimize_text(launch.ir(), ["simplify"]) for launch in built.launches]
    assert len(separately) == 2 and optimize_text(built.ir(), ["simplify"]) == "\n".join(separately)
    with pytest.raises(tj.CompileError, match="2 launches"):
        parse_kernel(built.ir())
