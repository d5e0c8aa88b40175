"""Calls in the forms that nvcc does not write, their limits, and their mistakes. test_nvcc.py has the usual ones."""

import numpy as np
import pytest
from sim.snippets import kernel, run

from tmajit import sim
from tmajit.ir.errors import CompileError, KernelFault

FUNCTIONS = """
.extern .func elsewhere(.param .b32 x);
.extern .func free(.param .b64 pointer);
.func (.reg .u32 sum, .reg .pred odd) plus(.reg .u32 a, .reg .u32 b) {
    .reg .b32 %bit; add.u32 sum, a, b; and.b32 %bit, sum, 1; setp.eq.u32 odd, %bit, 1;
}
.func (.reg .u32 y) swap(.reg .u32 x) { shfl.sync.bfly.b32 y, x, 1, 31, -1; }
.func endless { call endless; }
.func greedy { .local .b8 depot[100000]; call greedy; }
.func leave { exit; }
.func (.reg .u64 pointer) dangling { .local .b32 own; mov.u64 pointer, own; }
.func unused { frobnicate; }
.alias add_up, plus;
"""


def call(body, **options):
    return run(body, trailer=FUNCTIONS, **{"block": 32} | options)[:32]


def test_registers_and_literals_pass_under_a_guard():
    body = """mov.u32 %r0, 7; setp.lt.u32 %p0, %t, 9; setp.eq.u32 %p1, 0, 1;
        @%p0 call (%r0, %p1), add_up, (%t, 100); @%p1 neg.s32 %r0, %r0; st.global.u32 [%slot], %r0;"""
    assert call(body).view(np.int32).tolist() == [(100 + t) * (-1) ** t for t in range(9)] + [7] * 23


def test_lanes_from_two_calls_meet_in_one_function_and_each_returns_to_its_own():
    body = """and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra even;
        call (%r1), swap, (%t); add.u32 %r1, %r1, 100; bra done;
        even: call (%r1), swap, (%t); done: st.global.u32 [%slot], %r1;"""
    assert call(body).tolist() == [(t ^ 1) + 100 * (t % 2) for t in range(32)]


def test_exit_in_a_function_ends_the_thread():
    assert call("@%first call leave; bar.sync 0; st.global.u32 [%slot], 1;").tolist() == [0] + [1] * 31


def test_alloca_gives_each_lane_its_own_bytes_until_the_stack_is_restored():
    body = """stacksave.u64 %d2; mul.wide.u32 %d0, %t, 4; add.u64 %d3, %d0, 4; alloca.u64 %d1, %d3, 8;
        add.u64 %d1, %d1, %d0; st.local.u32 [%d1], %t; ld.local.u32 %r0, [%d1]; st.global.u32 [%slot], %r0;"""
    assert call(body).tolist() == list(range(32))
    with pytest.raises(KernelFault, match="local address"):
        call(body + "stackrestore.u64 %d2; ld.local.u32 %r0, [%d1];")


def test_an_external_function_is_an_error_only_when_it_is_called():
    body = "setp.eq.u32 %p0, %t, 40; @%p0 call elsewhere, (%t); st.global.u32 [%slot], 1;"
    assert call(body).all()
    with pytest.raises(KernelFault, match="calls `elsewhere`, which its PTX declares and does not define"):
        call(body, block=64)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("call endless;", KernelFault, "nested more than 1024 deep"),
        ("call greedy;", KernelFault, "stack has overflowed"),
        ("call (%d0), dangling; ld.local.u32 %r0, [%d0];", KernelFault, "local address"),
        ("call (%r0), swap, (%d0);", KernelFault, r"values of \[8\] bytes are passed as \[4\]"),
        ("call (%d0), swap, (%r0);", KernelFault, r"values of \[4\] bytes are passed as \[8\]"),
        ("shape: .callprototype _ (); call %out, (), shape;", KernelFault, "does not point to a function"),
        ("call free, (%out);", KernelFault, "malloc did not return"),
        ("call missing;", CompileError, "`missing` is not declared"),
        ("call swap, (out);", CompileError, "a call passes registers"),
        ("call;", CompileError, "needs a function"),
        ("call unused;", CompileError, "unknown instruction `frobnicate`"),
    ],
)
def test_mistakes(body, error, message):
    with pytest.raises(error, match=f"(?s)(?=.*PTX line).*{message}"):
        call(body)


def test_only_the_shared_variables_that_a_kernel_reaches_take_room():
    body = "mov.u32 %r0, mine; mov.u32 %r0, %total_smem_size; st.global.u32 [%out], %r0;"
    ptx = kernel(body, trailer=".shared .b8 others[200000]; .shared .b8 mine[102400];")
    sim.run_ptx(ptx, [out := np.zeros(1, np.uint32)], shared_bytes=1)
    assert out == 102400 + 128
