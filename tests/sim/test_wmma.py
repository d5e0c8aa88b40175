"""wmma in every shape, type and layout, with the register counts of the ISA's tables."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from sim.cases import small_integers
from sim.snippets import kernel, run, vector

from tmajit.backends.cuda import toolkit
from tmajit.ir.errors import CompileError, KernelFault, RaceError

DTYPES = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8"}
DTYPES |= {"s8": "i1", "u8": "u1", "s32": "i4"}
SUB_BYTE_BITS = {"s4": 4, "u4": 4, "b1": 1}
ACCUMULATOR_REGISTERS = {"f16": 4, "f32": 8, "s32": 8}
POINTERS = ", .param .u64 a, .param .u64 b, .param .u64 c"
ORDINARY = [
    (shape, operand, c_type, d_type, registers)
    for shape, eighths in (((16, 16, 16), (2, 2)), ((8, 32, 16), (1, 4)), ((32, 8, 16), (4, 1)))
    for operand, registers, sums in (
        ("f16", (8, 8), itertools.product(["f16", "f32"], repeat=2)),
        ("bf16", (2 * eighths[0], 2 * eighths[1]), [("f32", "f32")]),
        ("s8", eighths, [("s32", "s32")]),
        ("u8", eighths, [("s32", "s32")]),
    )
    for c_type, d_type in sums
]
OTHERS = [((16, 16, 8), "tf32", "f32", "f32", (4, 4)), ((8, 8, 4), "f64", "f64", "f64", (1, 1))]


def stored(matrix, layout, type_name, padding=0):
    """The matrix as it lies in memory, and its stride."""
    lines = matrix if layout == "row" else matrix.T
    lines = np.pad(lines, ((0, 0), (0, padding)), constant_values=1)
    if bits := SUB_BYTE_BITS.get(type_name):
        parts = (lines % (1 << bits)).reshape(len(lines), -1, 8 // bits)
        return np.ascontiguousarray((parts << np.arange(0, 8, bits)).sum(axis=2), np.uint8), lines.shape[1]
    return lines.astype(DTYPES[type_name], order="C"), lines.shape[1]


def multiply(a, b, c, operand, c_type, d_type, registers, layouts, padding=0, options="", assemble=False):
    (m, k), n = a.shape, b.shape[1]
    shape, types = f"m{m}n{n}k{k}", (operand, operand, c_type, d_type)
    counts = (*registers, *(2 if m * n == 64 else ACCUMULATOR_REGISTERS[name] for name in types[2:]))
    fragments = [vector(count, 10 * place) for place, count in enumerate(counts)]
    if operand == "f64":
        fragments = [fragment.replace("%r", "%wide") for fragment in fragments]
    arrays, strides = zip(*map(stored, (a, b, c, 0 * c), layouts, types, [padding] * 4), strict=True)
    strides = [f", {stride}" if padding else "" for stride in strides]
    body = ".reg .b64 %wide<40>;"
    for name, layout, type_name, fragment, stride in zip("abc", layouts, types, fragments, strides, strict=False):
        body += f"ld.param.u64 %d0, [{name}];"
        body += f"wmma.load.{name}.sync.aligned.{layout}.{shape}.{type_name} {fragment}, [%d0]{stride};"
    named = "" if operand == "f16" else f".{operand}.{operand}"
    before, after = (options, "") if operand == "b1" else ("", options)
    body += f"""wmma.mma{before}.sync.aligned.{layouts[0]}.{layouts[1]}.{shape}.{d_type}{named}.{c_type}{after}
            {fragments[3]}, {", ".join(fragments[:3])};
        wmma.store.d.sync.aligned.{layouts[3]}.{shape}.global.{d_type} [%out], {fragments[3]}{strides[3]};"""
    if assemble:
        toolkit.assemble(kernel(body, POINTERS), "sm_90a")
    out = run(body, *arrays[:3], out=arrays[3], parameters=POINTERS, block=32)
    assert (out[:, out.shape[1] - padding :] == 1).all()
    return out[:, :n] if layouts[3] == "row" else out[:, :m].T


@pytest.mark.parametrize(("shape", "operand", "c_type", "d_type", "registers"), ORDINARY + OTHERS, ids=str)
def test_every_shape_type_and_layout(shape, operand, c_type, d_type, registers):
    m, n, k = shape
    a, b, c = (small_integers(size, int, seed) for seed, size in enumerate([(m, k), (k, n), (m, n)]))
    a, b = (a % 256, b % 256) if operand == "u8" else (a, b)
    for number, layouts in enumerate(["row row row col", "row col col col", "col row col row", "col col row row"]):
        padding = 16 * (number % 2)
        result = multiply(a, b, c, operand, c_type, d_type, registers, layouts.split(), padding, assemble=not number)
        np.testing.assert_array_equal(result, a @ b + c)


@pytest.mark.parametrize(
    ("operand", "low", "high", "options"),
    [("s4", -8, 8, ""), ("u4", 0, 16, ".satfinite"), ("b1", 0, 2, ".and.popc"), ("b1", 0, 2, ".xor.popc")],
)
def test_sub_byte_operands(operand, low, high, options):
    random, k = np.random.default_rng(0), 128 // SUB_BYTE_BITS[operand]
    a, b, c = random.integers(low, high, (8, k)), random.integers(low, high, (k, 8)), random.integers(0, 99, (8, 8))
    c[0] = (1 << 31) - 1
    total = c + ((a[:, :, None] ^ b).sum(axis=1) if "xor" in options else a @ b)
    expected = total.clip(max=(1 << 31) - 1) if options == ".satfinite" else total.astype(np.int32)
    for padding in (0, k):
        layouts = ("row", "col", "row", "row")
        result = multiply(a, b, c, operand, "s32", "s32", (1, 1), layouts, padding, options, assemble=not padding)
        np.testing.assert_array_equal(result, expected)


STORE = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%s], {vector(8)}"


@pytest.mark.parametrize(
    ("body", "options", "error", "message"),
    [
        (f"{STORE};", {"block": 16}, KernelFault, "all 32 lanes"),
        (f"{STORE}, 17;", {}, KernelFault, "not a multiple of 16"),
        (f"{STORE}, %t;", {}, KernelFault, "stride of a wmma matrix must be the same"),
        (f"{STORE}; ld.shared.b32 %r9, [%mine];", {}, RaceError, "bar.warp.sync"),
        (f"{STORE.replace('f32', 'f64')};", {}, CompileError, "needs one of .f16, .f32, .s32"),
    ],
)
def test_mistakes(body, options, error, message):
    with pytest.raises(error, match=message):
        run(body, **{"block": 32} | options)
