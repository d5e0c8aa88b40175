"""The host steps, in Python and in C, and the limits that a launch is held to."""

import ctypes
import inspect
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

import tmajit as tj
from tmajit.ir.program import Param, Program, Step
from tmajit.language.core.argument_classes import ScalarClass
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.bundles import c_launcher, c_templates
from tmajit.runtime.cache import program_json
from tmajit.runtime.launch.host_program import Evaluator, HostProgram

EDGES = [0, 1, -1, 7, -7, 3, -3, 2**31, 2**63 - 1, -(2**63)]
NUMPY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod,
    "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
}  # fmt: skip
ARITHMETIC = (
    *(Step("arg", (), {"index": index, "field": "value"}) for index in (0, 1)),
    *(Step(name, (0, 1), {}) for name in NUMPY),
    Step("select", (0, 1, 2), {}),
)


def call_of(*args):
    return Call.of(Parameters("k", inspect.signature(lambda x, y=None: None)), (*args, None)[:2], {}, specs=True)


def by_numpy(x, y):
    with np.errstate(all="ignore"):
        results = [int(function(np.int64(x), np.int64(y))) for function in NUMPY.values()]
    return [x, y, *results, y if x else results[0]]


def test_python_arithmetic_is_int64():
    evaluator = Evaluator(ARITHMETIC)
    for x, y in itertools.product(EDGES, EDGES):
        assert evaluator.values(call_of(x, y)) == by_numpy(x, y)


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_c_arithmetic_is_int64(tmp_path):
    helpers = re.search(r"(?s)TJ_HELPER int64_t tj_add.*?\n\n", c_templates.SOURCE.template)[0]
    body = c_launcher.statements(ARITHMETIC, [ScalarClass("int")] * 2)
    body += [f"out[{position}] = v{position};" for position in range(len(ARITHMETIC))]
    (tmp_path / "steps.c").write_text(
        f"#include <stdint.h>\n#define TJ_HELPER static\n{helpers}typedef struct {{ int64_t integer; }} argument;\n"
        f"void steps(const argument *args, int64_t *out) {{ {' '.join(body)} }}"
    )
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "steps.c", "-o", "steps.so"], cwd=tmp_path, check=True)
    steps, out = ctypes.CDLL(str(tmp_path / "steps.so")).steps, (ctypes.c_int64 * len(ARITHMETIC))()
    for x, y in itertools.product(EDGES, EDGES):
        steps((ctypes.c_int64 * 2)(x, y), out)
        assert list(out) == by_numpy(x, y)


def program_of(steps, params=(), grid=(0, 0, 0), cluster=1):
    return Program("k", "sm_90a", "", tuple(steps), tuple(params), grid, 128, cluster, 0, False, (), "")


def constants(*values):
    return [Step("const", (), {"value": value}) for value in values]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ((2, 65536, 1), "65536 blocks along y, and the limit is 65535"),
        ((2**31, 1, 1), "2147483648 blocks along x"),
        ((9, 1, 1), "9 blocks along x is not a multiple of the cluster size 2"),
    ],
)
def test_bad_grids(grid, message):
    with pytest.raises(tj.ArgumentError, match=message):
        HostProgram(program_of(constants(*grid), grid=(0, 1, 2), cluster=2)).evaluate(call_of(0), (), 4, 4)


@pytest.mark.parametrize(
    ("values", "corners", "message"),
    [
        ((20, 8, 8, 8, 16, 128), {}, "0x14 is 4 past"),
        ((16, 8, 0, 8, 16, 128), {}, r"sizes from 1 to 4294967296, got \(8, 0, 8\)"),
        ((16, 8, 8, 8, 120, 128), {}, "multiples of 16 bytes, got 120"),
        ((16, 8, 8, 8, -16, 128), {}, "got -16"),
        ((16, 8, 8, 8, 16, 2**40), {}, "below 2..40"),
        ((16, 8, 2, 8, 16, 128), {"lower": (0,), "upper": (-2,)}, "room for one window"),
    ],
)
def test_maps_that_the_encoder_would_refuse(values, corners, message):
    attrs = {"index": 0, "dtype_code": 6, "box": (8, 8, 1), **corners}
    steps = [*constants(1, *values), Step("tensor_map", (1, 2, 3, 4, 5, 6), attrs)]
    with pytest.raises(tj.ArgumentError, match=f"argument 'x'.*{message}"):
        HostProgram(program_of(steps, [Param(7, "map")])).evaluate(call_of(0), (), 4, 4)


def test_only_added_offsets_let_a_launch_move_to_new_arrays():
    start = [Step("pointer", (), {"index": 1}), *constants(16)]
    assert HostProgram(
        program_of([*start, Step("add", (1, 0), {})], [Param(2, "i64"), Param(1, "i32")], (1, 1, 1))
    ).bases == [
        1,
        None,
    ]
    assert HostProgram(program_of([*start, Step("mod", (0, 1), {})], grid=(1, 1, 1))).bases is None


@pytest.mark.parametrize(
    "step",
    [
        ["print('x')", [], {}],
        ["add", ["0; print('x')", 0], {}],
        ["add", [0, 1], {}],
        ["const", [], {"value": "print('x')"}],
        ["arg", [], {"index": "print('x')", "field": "value"}],
        ["arg", [], {"index": 0, "field": "__class__", "axis": 0}],
    ],
)
def test_stored_steps_cannot_carry_code(step):
    data = program_json.to_json(program_of(constants(1)))
    assert program_json.from_json(data) == program_of(constants(1))
    with pytest.raises(program_json.MALFORMED):
        program_json.from_json(data | {"steps": [*data["steps"], step]})
