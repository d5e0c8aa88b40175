"""Printed IR parses back to the same kernel, and damaged text gets an error with its line."""

import math
import random
import struct
from pathlib import Path

import pytest

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.errors import CompileError, Location
from tmajit.ir.layouts import Digit, Layout, SharedLayout, blocked, fragment
from tmajit.ir.ops import OPS
from tmajit.ir.text.parser import MAX_BLOCK_DEPTH, parse_kernel
from tmajit.ir.text.printer import print_kernel
from tmajit.ir.types import BARRIER, CHANNEL, VARIABLE, Global, Shared, Tile
from tmajit.ir.verifier import verify

# Written by format version 1. Every later release must still open it, so it is never regenerated.
FIXTURE = (Path(__file__).parent / "all_forms.v1.ir").read_text()

AWKWARD_TEXT = ["", "end", '"\\', "a\nb\r", "%0: i64 = add(%1)", " @0:1", "é\u2028\x00", "{NaN}", "# no comment"]
AWKWARD_NUMBERS = [0, -1, 2**64 - 1, True, 1.0, -0.0, 5e-324, 0.1, math.inf, -math.inf, math.nan, -math.nan, None]


def random_attribute(rng, depth=0):
    kind = rng.randrange(4 if depth < 2 else 2)
    if kind < 2:
        return rng.choice(AWKWARD_NUMBERS if kind else AWKWARD_TEXT)
    if kind == 2:
        return tuple(random_attribute(rng, depth + 1) for _ in range(rng.randrange(3)))
    return random_attrs(rng, depth + 1)


def random_attrs(rng, depth=0):
    return {rng.choice(AWKWARD_TEXT): random_attribute(rng, depth) for _ in range(rng.randrange(3))}


def random_type(rng):
    shape, dtype = tuple(rng.choice([1, 3, 64, 176]) for _ in range(rng.randrange(4))), rng.choice(dt.ALL)
    digits = [Digit(rng.choice([1, 2, 2, 3, 4]), rng.choice([None, 0, 1]), rng.choice([0, 1, 2, 4])) for _ in range(7)]
    layout = rng.choice([None, fragment(384), blocked(shape, 128), Layout(tuple(digits))])
    buffer = Shared(shape, dtype, SharedLayout(1, 64, 8192, rng.choice([0, 128])))
    tensor = Global(rng.choice(["pointer", "tensor", "view", "map"]), dtype, len(shape))
    return rng.choice([Tile(shape, dtype, layout)] * 4 + [buffer, tensor, BARRIER, CHANNEL, VARIABLE])


def random_block(rng, visible, depth):
    block = Block([Value(random_type(rng)) for _ in range(rng.randrange(3) if depth else 0)])
    visible = visible + block.args
    for _ in range(rng.randrange(6)):
        op = Op(rng.choice(list(OPS)), rng.choices(visible, k=rng.randrange(4)) if visible else [], random_attrs(rng))
        op.loc = rng.choice([None, Location(rng.choice(AWKWARD_TEXT), rng.randrange(1000))])
        op.blocks = [random_block(rng, visible, depth + 1) for _ in range(rng.choice([0, 0, 1, 2]) if depth < 3 else 0)]
        op.results = [Value(random_type(rng), op) for _ in range(rng.randrange(3))]
        block.ops.append(op)
        visible = visible + op.results
    return block


def exactly(value):
    """Tells 1 from 1.0 and True, 0.0 from -0.0, and one NaN from another."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(exactly, value))
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def structure(block, numbers):
    def define(values):
        return [(numbers.setdefault(value, len(numbers)), value.type) for value in values]

    return define(block.args), [
        (
            (op.name, op.loc, exactly(op.attrs), [numbers[operand] for operand in op.operands]),
            [structure(inner, numbers) for inner in op.blocks],
            define(op.results),
            [result.op is op for result in op.results],
        )
        for op in block.ops
    ]


def test_random_kernels_round_trip_exactly():
    for seed in range(150):
        rng = random.Random(seed)
        kernel = Kernel(rng.choice(AWKWARD_TEXT), random_block(rng, [], 0), random_attrs(rng))
        text = print_kernel(kernel)
        parsed = parse_kernel(text)
        assert (parsed.name, exactly(parsed.attrs)) == (kernel.name, exactly(kernel.attrs)), seed
        assert structure(parsed.body, {}) == structure(kernel.body, {}), seed
        assert print_kernel(parsed) == text, seed


def test_version_1_text_opens():
    kernel = parse_kernel(FIXTURE)
    verify(kernel, "parsing")
    assert kernel.attrs["plan"] == {"cluster": (2, 1), "pingpong": False}
    assert kernel.find("store")[0].loc == Location("kernels/add one.py", 15)
    assert Tile((192, 8), dt.bfloat16, fragment(384)) in [op.result.type for op in kernel.find("const")]
    assert print_kernel(kernel).split("\n")[1:] == FIXTURE.split("\n")[1:]


def test_randomly_damaged_text_raises_only_compile_errors():
    refused = 0
    for seed in range(1500):
        rng = random.Random(seed)
        at = rng.randrange(len(FIXTURE))
        patch = rng.choice(["", rng.choice('%0189(){}[]<>",:@*-\n '), FIXTURE[rng.randrange(len(FIXTURE)) :][:9]])
        text = FIXTURE[:at] + patch + FIXTURE[at + rng.choice([0, 1, 1, 12]) :]
        try:
            kernel = parse_kernel(text)
        except CompileError as error:
            assert FIXTURE.count("\n", 0, at) < error.loc.line <= text.count("\n") + 1, seed
            refused += 1
            continue
        try:
            verify(kernel, "parsing")
        except CompileError:
            refused += 1
    assert refused > 900


def test_text_cut_at_any_line_is_refused():
    lines = FIXTURE.splitlines()
    for count in range(len(lines)):
        with pytest.raises(CompileError, match="stops before"):
            parse_kernel("\n".join(lines[:count]))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("tmajit-ir 1", "tmajit-ir 2", 1, "format version 2.*\n.*upgrade"),
        ("tmajit-ir 1", "hello", 1, "expected the header"),
        ("= exp(", "= expo(", 29, "no op 'expo'"),
        ("yield(%22)", "yield(%23)", 35, "'%23' is not a value in scope"),
        ("%3: i64", "%2: i64", 8, "%2 is defined twice"),
        ("%12: f16", "%12: f17", 17, "no element type 'f17'"),
        ("@1:5", "@2:5", 20, "no `file 2` line"),
        ('{"value": 1}', '{"value": 1', 8, "bad JSON"),
        ('{"value": 1}', '{"value": ' + "[" * 40 + "]" * 40 + "}", 8, "nest more than"),
        ('{"value": 1}', '{"value": ' + "[" * 100_000, 8, "nest more than"),
        ('{"value": 1}', '{"value": ' + "1" * 10_000 + "}", 8, "bad JSON"),
        ("  end\nend\n", "  end\nend\nend\n", 41, "text after"),
    ],
    ids=range(12),
)
def test_errors_name_the_line(old, new, line, message):
    with pytest.raises(CompileError, match=f"^saved.ir:{line}: .*{message}"):
        parse_kernel(FIXTURE.replace(old, new), "saved.ir")


def test_nesting_is_accepted_up_to_its_limit():
    def nested(depth):
        return 'tmajit-ir 1\nkernel "k"\n' + "elected()\nblock()\n" * depth + "yield()\nend\n" * depth + "end\n"

    deepest = parse_kernel(nested(MAX_BLOCK_DEPTH))
    verify(deepest, "parsing")
    assert print_kernel(deepest).count("elected") == MAX_BLOCK_DEPTH
    with pytest.raises(CompileError, match=f"<ir>:{2 * MAX_BLOCK_DEPTH + 4}: .*nest more than {MAX_BLOCK_DEPTH}"):
        parse_kernel(nested(10_000))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(line_end):
    assert print_kernel(parse_kernel("\ufeff" + FIXTURE.replace("\n", line_end))) == print_kernel(parse_kernel(FIXTURE))
