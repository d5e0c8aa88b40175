import pytest
from pass_harness import counts, observe, optimized

WHILE = """
%stop: i64 = arg() {"index": 0, "field": "value", "lo": -1000, "hi": 1000}
%zero: i64 = const() {"value": 0}
%step: i64 = STEP
%enter: bool = TEST(%zero, %stop)
%last: i64 = while(%enter, %zero)
block(%k: i64)
  marker(%k) {"text": "trip"}
  %next: i64 = add(%k, %step)
  %again: bool = TEST(%next, %stop)
  yield(%again, %next)
end
marker(%last) {"text": "end"}
"""


@pytest.mark.parametrize("test", ["lt", "le"])
def test_a_while_that_counts_becomes_a_for_with_the_same_trips(test):
    text = WHILE.replace("STEP", 'const() {"value": 64}').replace("TEST", test)
    before, after = optimized(text), optimized(text, "count_loops")
    assert (counts(after)["while"], counts(after)["for"]) == (0, 1)
    assert observe(after, "marker", lambda _: 100) == [(0,), (64,), (128,)]
    for stop in (-70, -1, 0, 1, 63, 64, 65, 128):
        assert observe(after, "marker", lambda _: stop) == observe(before, "marker", lambda _: stop)


def test_a_while_with_an_unknown_step_stays():
    text = WHILE.replace("STEP", 'arg() {"index": 1, "field": "value"}').replace("TEST", "lt")
    assert counts(optimized(text, "count_loops"))["while"] == 1


def test_a_running_offset_follows_from_the_index():
    kernel = optimized(
        """
        %stop: i64 = arg() {"index": 0, "field": "value", "lo": 0, "hi": 1000}
        %two: i64 = const() {"value": 2}
        %stride: i64 = const() {"value": 64}
        %last: i64 = for(%two, %stop, %two, %stride)
        block(%i: i64, %offset: i64)
          marker(%offset) {"text": "trip"}
          %next: i64 = add(%offset, %stride)
          yield(%next)
        end
        """,
        "count_loops",
        "simplify",
    )
    assert not kernel.find("for")[0].results
    assert observe(kernel, "marker", lambda _: 7) == [(64,), (128,), (192,)]
