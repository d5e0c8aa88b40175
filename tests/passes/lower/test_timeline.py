from pass_harness import counts, optimized

from tmajit.ir.text.parser import parse_kernel
from tmajit.passes.pipeline import optimize_text

WAITS = """
%ready: barrier = barrier() {"name": "ready", "count": 1}
%parity: i32 = const() {"value": 0}
barrier_wait(%ready, %parity)
wgmma_wait() {"pending": 0}
"""


def test_each_wait_and_both_ends_get_a_site():
    text = f'tmajit-ir 1\nkernel "test" {{"timeline": 4096}}\n{WAITS}end'
    kernel = parse_kernel(optimize_text(text, ["timeline"]))
    assert [awaited for _, awaited, _ in kernel.attrs["sites"]] == [None, "ready", "tensor cores", None]
    assert sum("st.global" in op["text"] for op in kernel.find("asm")) == 4


def test_a_kernel_that_is_not_profiled_records_nothing():
    assert counts(optimized(WAITS, "timeline")) == counts(optimized(WAITS))
