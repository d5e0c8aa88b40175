"""The verifier objects to each kind of broken IR, and names the pass that made it."""

from pathlib import Path

import pytest

from tmajit.backends.ptx.control import RULES
from tmajit.ir.core import Op
from tmajit.ir.errors import CompileError
from tmajit.ir.ops import OPS
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.verifier import verify

FIXTURE = (Path(__file__).parent / "all_forms.v1.ir").read_text()

PRELUDE = """tmajit-ir 1
kernel "k"
%n: i64 = const() {"value": 4}
%yes: bool = const() {"value": true}
%x: f32[4,8] = const() {"value": 1.0}
%h: f16[4,8] = const() {"value": 1.0}
%spread: f32[4,8]<32@1*1> = const() {"value": 1.0}
%p: pointer<f32 rank=0> = pointer() {"index": 0, "name": "x", "align": 16, "group": 0}
%t: tensor<f32 rank=2> = tensor(%p, %n, %n, %n, %n, %n)
%v: view<f32 rank=2> = view(%t, %n, %n, %n, %n)
"""

SCAN = '%y: f32[4,8] = scan_with(%x) {"axis": 1}; function combine(%a: f32, %b: f32); '
FIRST = "; function combine(%a: f32, %b: f32); yield(%a); end"
KEYS = '%k: u32[4,8] = const() {"value": 1}; '

BROKEN = {
    SCAN + "yield(%n); end": "not defined in this scope",
    SCAN + "%c: bool = lt(%a, %b); yield(%c); end": r"a yield of \(f32\), got \(bool\)",
    SCAN + "%c: f32[2] = broadcast(%a); yield(%a); end": "only scalar arithmetic",
    '%y: f32[4,8] = scan_with(%x) {"axis": 1}': "'combine' is missing",
    '%y: f32[4,8] = scan_with(%x) {"axis": 1, "combine": "add"}': "combine is a function",
    '%y: f32[4,8] = scan_with(%x, %n) {"axis": 1}' + FIRST: "the combiner's arguments",
    '%y: f32[4,8] = scan_with(%x, %x) {"axis": 1}' + FIRST: "only scalars may follow",
    '%y: f32[4,8] = scan_with(%h) {"axis": 1}' + FIRST: "one tile for each result",
    '%y: f32[4,2] = scan_with(%x) {"axis": 1}' + FIRST: "keeps the shape",
    '%y: f32[4,2] = reduce_with(%x) {"axis": 1}' + FIRST: "extent 1",
    '%y: f32[2,1] = reduce_with(%x) {"axis": 1}' + FIRST: "the other axes",
    KEYS + '%y: u32[4,8] = sort(%k) {"axis": 2}': "one of the operands'",
    KEYS + '%y: u32[4,4] = sort(%k) {"axis": 1}': "expected results of",
    '%i: i64[4] = arange(); %y: i64[4] = sort(%i) {"axis": 0}': "uint32 or uint64",
    KEYS + '%y: u32[4,8] = philox(%k, %k, %k, %k, %k, %k) {"word": 4}': "word is one of",
    "%y: f32[4,4] = add(%x, %x)": "result's shape",
    "%y: f32[4,8] = add(%x, %h)": "one dtype",
    "%y: f16[4,8] = add(%h, %h)": "got float16",
    "%y: f32[4,8] = add(%x, %spread)": "result's layout",
    "%y: f32[4,8] = add(%x)": "expected 2 operands",
    "%y: f32[4,8] = lt(%x, %x)": "wrong dtype",
    "%y: f32[4,8] = select(%x, %x, %x)": "must be bool",
    "%y: f32[4,8] = bitcast(%h)": "keeps the width",
    '%y: u8 = const() {"value": 256}': "hold the value",
    "%y: u8 = const()": "'value' is missing",
    '%y: f32[4,8] = add(%x, %x) {"fast": true}': "no attribute 'fast'",
    '%y: f32[4,8] = scan(%x) {"axis": "last"}': "axis is an integer",
    'sync(%n) {"scope": "role"}': "expected 0 operands, got 1",
    "%y: i64 = bulk_commit()": "expected 0 results, got 1",
    "%y: f32[4] = cluster_rank()": "expected an integer scalar",
    "%y: f32[8,8] = broadcast(%x)": "extents equal or 1",
    "%y: f32[33] = reshape(%x)": "number of elements",
    '%y: f32[4,8] = transpose(%x) {"axes": [1, 0]}': "permuted shape",
    '%y: f32[4,5] = slice(%x) {"start": [0, 0], "step": [1, 2]}': "inside its source",
    '%y: f32[9,8] = concat(%x, %x) {"axis": 0}': "fill the result",
    "%y: f32[4,7] = pad(%x)": "cannot shrink",
    '%y: f32[4] = reduce(%x) {"op": "add", "axis": 1}': "extent 1",
    '%y: f16[4,8] = scan(%h) {"axis": 1}': "32 or 64 bits",
    "%y: f32[4,8] = lookup(%x, %n)": "table must be 1-D",
    "%y: f32[4,8] = dot(%h, %h, %x)": r"\(M, K\), \(K, N\)",
    '%y: f32[4,8] = load(%t, %n, %n) {"axes": [0, 1], "fill": 0}': "expected a view",
    '%y: f32[4,8] = load(%v, %n) {"axes": [0, 1], "fill": 0}': "one coordinate per axis",
    '%y: f32[4,8] = load(%v, %n, %n) {"axes": [1, 1], "fill": 0}': "distinct tensor axis",
    'store(%v, %h, %n, %n) {"axes": [0, 1]}': "view's dtype",
    'store(%v, %x, %n, %n) {"axes": [0, 1], "reduce": "mul"}': "reduce is one of",
    '%y: f32[4,8] = gather(%v, %n, %n) {"axes": [0, 1], "fill": 0}': "one coordinate per row",
    "put(%v, %x, %x, %n)": "expected an integer tile",
    "%i: i64[4] = arange(); put(%v, %x, %i, %n)": "a coordinate is a scalar or like the tile",
    "if(%n); block(); yield(); end; block(); yield(); end": "a bool scalar",
    "if(%yes); block(); yield(); end": "expected 2 blocks",
    "%y: i64 = if(%yes); block(); yield(%n); end; block(); yield(%yes); end": r"a yield of \(i64\), got \(bool\)",
    "%y: f32[4,8] = for(%n, %n, %n, %x); block(%i: i64, %c: f32[4,8]); yield(%spread); end": "a yield of",
    "while(%yes); block(); yield(); end": r"a yield of \(bool\)",
    "elected(); block(); end": "must end with a yield",
    "yield()": "only at the end",
    'elected(); block(); grid(%n, %n, %n) {"warps": 4}; yield(); end; ': "top level",
    "barrier_wait(%n, %n)": "expected a barrier",
    "tma_store(%t, %x, %n)": "expected a map",
}


@pytest.mark.parametrize("lines", BROKEN)
def test_each_rule_can_fail(lines):
    kernel = parse_kernel(PRELUDE + lines.replace("; ", "\n") + "\nend")
    with pytest.raises(CompileError, match=f"invalid IR after some_pass: .*{BROKEN[lines]}"):
        verify(kernel, "some_pass")


def use_outside_its_block(kernel):
    kernel.find("store")[0].operands[1] = kernel.find("exp")[0].result


def use_before_definition(kernel):
    kernel.find("exp")[0].operands[0] = kernel.find("for")[0].result


def unlink_a_result(kernel):
    kernel.find("exp")[0].result.op = None


def repeat_an_op(kernel):
    kernel.body.ops.insert(0, kernel.body.ops[0])


def invent_an_op(kernel):
    kernel.body.ops.append(Op("frobnicate", [], {}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (use_outside_its_block, "add one.py:15: .*operand 1 is not defined"),
        (use_before_definition, "add one.py:14: .*operand 0 is not defined"),
        (unlink_a_result, "link to its op"),
        (repeat_an_op, "defined twice"),
        (invent_an_op, "no such op"),
    ],
)
def test_broken_structure_is_reported_at_the_users_line(damage, message):
    kernel = parse_kernel(FIXTURE)
    damage(kernel)
    with pytest.raises(CompileError, match=message):
        verify(kernel, "some_pass")


def test_the_backend_emits_only_declared_ops():
    assert set(RULES) <= set(OPS)
