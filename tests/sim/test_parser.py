"""Properties of the parser and the decoders. The examples are derived from the tests, so every run sees the same."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sim.cases import DATA
from sim.snippets import kernel, run

from tmajit import sim
from tmajit.backends.sim.loader import load_program
from tmajit.backends.sim.syntax import parse
from tmajit.ir.errors import CompileError, Error

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)
PTX = re.sub(r"//(?! tmajit).*", "", (DATA / "pair_gemm.ptx").read_text())
TOKENS = re.findall(r"//.*\n|[%\w.:$]+|\S|\n", PTX)
WORDS = sorted({*TOKENS, "-1", "0f3F80", "1.5", "99999999999999999999999", '"', "\\", "(", "/*", "é", "_", "{}"})


def statements(text):
    (entry,) = parse(text).entries.values()
    return [(statement.opcode, statement.guard, statement.operands) for statement in entry.statements]


@seeded
@given(st.integers(0, PTX.rindex("}")))
def test_every_truncation_is_an_error_with_a_line(length):
    with pytest.raises(CompileError, match=r"PTX line \d+"):
        load_program(PTX[:length], None)


@seeded
@given(st.integers(0, len(TOKENS) - 1), st.integers(0, 2), st.lists(st.sampled_from(WORDS), max_size=2))
def test_damaged_text_decodes_or_is_an_error_with_a_line(place, removed, inserted):
    text = " ".join(TOKENS[:place] + inserted + TOKENS[place + removed :])
    try:
        load_program(text, None)
    except CompileError as error:
        assert 1 <= int(re.search(r"PTX line (\d+)", str(error))[1]) <= text.count("\n") + 1


@seeded
@given(st.text(max_size=40))
def test_any_text_runs_or_raises_a_tmajit_error(text):
    with contextlib.suppress(Error):
        assert sim.run_ptx(kernel(text), [np.zeros(4)], block=1, max_steps=100).counts["ld.param.u64"] == 1


@settings(seeded, max_examples=20)
@given(st.randoms(use_true_random=True))
def test_spacing_and_comments_change_nothing(random):
    body = PTX.index("{")
    gaps = [" ", "\t", "\n", "\r\n", " /* ; } */ ", " // bra x; /*\n", "/*\n*/"]
    tokens = re.findall(r"//.*\n|[%\w.:$]+|\S", PTX[body:])
    spaced = "".join(("\n" if token.startswith("//") else random.choice(gaps)) + token for token in tokens)
    assert statements(PTX[:body] + spaced) == statements(PTX)


@seeded
@given(st.integers(-(1 << 63), (1 << 64) - 1), st.sampled_from(["{:d}", "{:#x}", "0{:o}", "{:#b}", "{:d}U"]))
def test_integer_literals_keep_their_value(value, spelling):
    literal = "-" * (value < 0) + spelling.format(abs(value))
    assert run(f"st.global.u64 [%out], {literal};", out=np.zeros(1, np.uint64), block=1)[0] == value % (1 << 64)


def test_a_byte_order_mark_and_windows_line_ends_change_nothing():
    assert statements("\ufeff" + PTX.replace("\n", "\r\n")) == statements(PTX)


def test_inner_scopes_have_their_own_registers_and_labels():
    block = "{ .reg .b32 %r1; mov.u32 %r1, 0; loop: add.u32 %r1, %r1, 1; add.u32 %r0, %r0, 1; "
    block += "setp.lt.u32 %p0, %r1, 3; @%p0 bra loop; }"
    out = run(f"mov.u32 %r0, 0; mov.u32 %r1, 9; {block} {{ {block} }} st.global.v2.u32 [%out], {{%r0, %r1}};")
    assert out[:2].tolist() == [6, 9]


def test_tables_variables_and_directives():
    body = """.shared .align 8 .b8 scratch[256]; .pragma "nounroll";
        and.b32 %r0, %t, 1; choices: .branchtargets even, odd; brx.idx %r0, choices;
        even: ld.const.u32 %r1, [table+4]; bra done; odd: ld.global.u32 %r1, [word];
        done: mov.u32 %r2, scratch; mad.lo.u32 %r2, %t, 4, %r2; cvt.u64.u32 %d0, %r2; cvta.shared.u64 %d0, %d0;
        st.u32 [%d0], %r1; ld.shared.u32 %r3, [%r2]; st.global.u32 [%slot], %r3;"""
    variables = ".const .align 4 .b8 table[8] = {1, 0, 0, 0, 2, 1}; .global .u32 word = 7;\n.visible"
    ptx = kernel(body, trailer=".section .debug_str { $L__name: .b8 102\n.b8 0 }").replace(".visible", variables)
    out = np.zeros(4, np.uint32)
    sim.run_ptx(ptx, [out], block=4)
    assert out.tolist() == [258, 7, 258, 7]
