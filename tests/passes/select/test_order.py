import pytest
from pass_harness import optimized, sequence

TENSORS = """
%zero: i64 = const() {"value": 0}
%one: i64 = const() {"value": 1}
%half: i64 = const() {"value": 32}
%past: i64 = const() {"value": 64}
%size: i64 = const() {"value": 4096}
%tile: f32[64] = undefined()
%p: pointer<f32 rank=0> = pointer() {"index": 0, "name": "x", "align": 16, "group": 0}
%q: pointer<f32 rank=0> = pointer() {"index": 1, "name": "y", "align": 16, "group": 1}
%x_tensor: tensor<f32 rank=1> = tensor(%p, %zero, %size, %one)
%y_tensor: tensor<f32 rank=1> = tensor(%q, %zero, %size, %one)
%x: view<f32 rank=1> = view(%x_tensor, %zero, %size)
%y: view<f32 rank=1> = view(%y_tensor, %zero, %size)
"""


def ordered(body):
    return sequence(optimized(TENSORS + body, "order"), "load", "store", "sync", "bulk_wait")


def load(view, at):
    return f'%loaded: f32[64] = load({view}, {at}) {{"axes": [0], "fill": 0}}\n'


def store(view, at, more=""):
    return f'store({view}, %tile, {at}) {{"axes": [0]{more}}}\n'


def test_a_load_waits_for_a_store_that_it_overlaps():
    assert ordered(store("%x", "%zero") + load("%x", "%half")) == ["store", "sync", "load"]


def test_a_tma_store_is_drained_first():
    body = store("%x", "%zero", ', "tma": true') + load("%x", "%half")
    assert ordered(body) == ["store", "bulk_wait", "sync", "load"]


@pytest.mark.parametrize(("view", "at"), [("%x", "%past"), ("%y", "%zero")])
def test_accesses_that_cannot_meet_are_not_ordered(view, at):
    assert ordered(store("%x", "%zero") + load(view, at)) == ["store", "load"]


def test_sums_into_one_place_need_no_order():
    assert ordered(store("%x", "%zero", ', "reduce": "add"') * 2) == ["store", "store"]


@pytest.mark.parametrize(("step", "expected"), [("%half", ["sync", "store"]), ("%past", ["store"])])
def test_a_store_waits_for_the_trip_before_only_if_they_overlap(step, expected):
    assert ordered(f"for(%zero, %size, {step})\nblock(%i: i64)\n{store('%x', '%i')}yield()\nend") == expected
