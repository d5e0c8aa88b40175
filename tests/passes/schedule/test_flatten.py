from pass_harness import counts, observe, optimized

NEST = """
%zero: i64 = const() {"value": 0}
%two: i64 = const() {"value": 2}
%outer: i64 = arg() {"index": 0, "field": "value", "lo": -100, "hi": 100}
%inner: i64 = arg() {"index": 1, "field": "value", "lo": -100, "hi": 100}
%a: shared<bf16[64,64] minor=1 width=64 pitch=8192 swizzle=128> = shared() {"name": "a"}
%start: f32[64,64] = const() {"value": 0.0}
%total: f32[64,64] = for(%zero, %outer, %two, %start)
block(%i: i64, %partial: f32[64,64])
  %sum: f32[64,64] = for(%zero, %inner, %two, %partial)
  block(%j: i64, %acc: f32[64,64])
    %next: f32[64,64] = wgmma(%a, %a, %acc)
    MORE
    yield(%next)
  end
  yield(%sum)
end
"""


def test_loops_that_only_count_become_one_with_as_many_trips():
    kernel = optimized(NEST.replace("MORE", ""), "flatten_loops")
    assert counts(kernel)["for"] == 1
    for stops, trips in {(5, 4): 6, (0, 4): 0, (-4, -4): 0, (1, 1): 1}.items():
        assert len(observe(kernel, "wgmma", lambda op: stops[op["index"]])) == trips


def test_loops_whose_index_is_used_stay_nested():
    assert counts(optimized(NEST.replace("MORE", 'marker(%j) {"text": "trip"}'), "flatten_loops"))["for"] == 2
