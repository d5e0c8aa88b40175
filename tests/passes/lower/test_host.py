import pytest
from pass_harness import counts, optimized

import tmajit as tj

KERNEL = """
%one: i64 = const() {"value": 1}
%size: i64 = arg() {"index": 0, "field": "size", "axis": 0, "lo": 0, "hi": 1000}
%square: i64 = mul(%size, %size)
%block: i64 = block_index() {"axis": 0}
%sum: i64 = add(%square, %block)
grid(BLOCKS, %one, %one) {"warps": 4}
asm(%sum) {"text": ""}
"""


def test_what_depends_only_on_arguments_moves_to_the_launcher():
    kernel = optimized(KERNEL.replace("BLOCKS", "%size"), "host")
    assert set(counts(kernel)) == {"param", "cast", "block_index", "add", "asm"}
    steps = [name for name, _, _ in kernel.attrs["steps"]]
    assert [(steps[step], kind) for step, kind in kernel.attrs["params"]] == [("mul", "i32")]
    assert [steps[step] for step in kernel.attrs["grid"]] == ["arg", "const", "const"]


def test_a_grid_that_only_the_gpu_could_compute_is_refused():
    with pytest.raises(tj.CompileError, match="the launcher computes this grid"):
        optimized(KERNEL.replace("BLOCKS", "%sum"), "host")
