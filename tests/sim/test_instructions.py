"""Single instructions against values worked out from the PTX ISA, and against exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim.instruction_probe import evaluate
from sim.snippets import run

ONE, TINY, NAN, INF = 0x3F80_0000, 0x0000_0001, 0x7FFF_FFFF, 0x7F80_0000
SIGN = 1 << 31


def f32(value):
    return int(np.float32(value).view(np.uint32))


def f64(value):
    return int(np.float64(value).view(np.uint64))


# In a statement, the letter after % gives the size (h, r, d), and 0 is the result.
@pytest.mark.parametrize(
    ("statement", "operands", "expected"),
    [
        ("prmt.b32 %r0, %r1, %r2, %r3", (0x33221180, 0x77665544, 0x8705), 0xFF778055),
        ("prmt.b32.f4e %r0, %r1, %r2, %r3", (0x33221100, 0x77665544, 1), 0x44332211),
        ("prmt.b32.b4e %r0, %r1, %r2, %r3", (0x33221100, 0x77665544, 0), 0x55667700),
        ("lop3.b32 %r0, %r1, %r2, %r3, 0x1A", (0xF0, 0xCC, 0xAA), 0x1A),
        ("bfe.s32 %r0, %r1, 4, 4", (0xA5,), 0xFFFF_FFFA),
        ("bfe.s32 %r0, %r1, 28, 8", (SIGN,), 0xFFFF_FFF8),
        ("bfe.s32 %r0, %r1, 4, 0", (0xFFFF_FFFF,), 0),
        ("bfe.u64 %d0, %d1, 60, 9", (0xF << 60,), 0xF),
        ("bfi.b32 %r0, %r1, %r2, 28, 8", (0xAB, 0x1234_5678), 0xB234_5678),
        ("bfind.shiftamt.u32 %r0, %r1", (0x100,), 23),
        ("bfind.s32 %r0, %r1", (0xFFFF_FFFF,), 0xFFFF_FFFF),
        ("bmsk.wrap.b32 %r0, %r1, %r2", (1, 34), 6),
        ("szext.clamp.s32 %r0, %r1, %r2", (0x80, 8), 0xFFFF_FF80),
        ("shl.b32 %r0, %r1, %r2", (1, 32), 0),
        ("shr.s16 %h0, %h1, %r2", (0x8000, 1 << 16), 0xFFFF),
        ("shf.r.clamp.b32 %r0, %r1, %r2, %r3", (1, 2, 40), 2),
        ("add.sat.s32 %r0, %r1, %r2", (0x7FFF_FFFF, 5), 0x7FFF_FFFF),
        ("max.relu.s16x2 %r0, %r1, %r2", (0xFFFF_0002, 0xFFFE_0001), 2),
        ("mad.wide.s16 %r0, %h1, %h2, %r3", (0xFFFF, 3, 1), 0xFFFF_FFFE),
        ("add.cc.u32 %r0, %r1, %r2; addc.u32 %r0, %r3, 0", (0xFFFF_FFFF, 1, 5), 6),
        ("sub.cc.u64 %d0, %d1, %d2; subc.u64 %d0, %d3, 0", (0, 1, 5), 4),
        ("sub.cc.u32 %r0, %r1, %r2; addc.u32 %r0, %r3, 0", (2, 1, 5), 6),
        ("mul24.lo.u32 %r0, %r1, %r2", (0xFF80_0001, 3), 0x180_0003),
        ("mad24.hi.s32 %r0, %r1, %r2, %r3", (0x00FF_0000, 3, 10), 7),
        ("fns.b32 %r0, %r1, %r2, %r3", (0b1011_0000, 7, 0xFFFF_FFFE), 5),
        ("fns.b32 %r0, %r1, %r2, %r3", (0b1011_0000, 6, 0), 0xFFFF_FFFF),
        ("vabsdiff4.u32.u32.u32 %r0, %r1, %r2, %r3", (0x01FF_1000, 0x0300_0100, 9), 0x02FF_0F00),
        ("vabsdiff2.u32.u32.u32.add %r0, %r1, %r2, %r3", (0x0001_FFFF, 0x0003_0000, 9), 0xFFFF + 11),
        ("div.s32 %r0, %r1, %r2", (SIGN, 0xFFFF_FFFF), SIGN),
        ("dp4a.s32.u32 %r0, %r1, %r2, %r3", (0xFF01, 0xFF02, 300), 47),
        ("sad.u32 %r0, %r1, %r2, %r3", (3, 10, 1), 8),
        ("cvt.sat.u8.s32 %r0, %r1", (300,), 255),
        ("cvt.s32.s8 %r0, %r1", (0x180,), 0xFFFF_FF80),
        ("cvt.rzi.s32.f32 %r0, %r1", (NAN,), 0),
        ("cvt.rzi.s64.f32 %d0, %r1", (NAN,), 1 << 63),
        ("cvt.rzi.u64.f32 %d0, %r1", (INF,), (1 << 64) - 1),
        ("cvt.rmi.s16.f32 %h0, %r1", (f32(-0.5),), 0xFFFF),
        ("cvt.rpi.ftz.s32.f32 %r0, %r1", (TINY,), 0),
        ("cvt.rn.f32.u64 %r0, %d1", ((1 << 63) + (1 << 39) + 1,), f32(2.0**63) + 1),
        ("cvt.rz.f64.u64 %d0, %d1", ((1 << 64) - 1,), f64(2.0**64) - 1),
        ("cvt.rn.bf16.f64 %h0, %d1", (f64(1 + 2.0**-8 + 2.0**-40),), 0x3F81),
        ("cvt.rz.f16.f32 %h0, %r1", (f32(1e9),), 0x7BFF),
        ("cvt.rn.f16.f32 %h0, %r1", (f32(65520),), 0x7C00),
        ("cvt.rn.relu.satfinite.f16x2.f32 %r0, %r1, %r2", (INF, f32(-1)), 0x7BFF_0000),
        ("cvt.rn.bf16x2.f32 %r0, %r1, %r2", (ONE, NAN), 0x3F80_7FFF),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2", (f32(-1000), NAN), 0xFE7F),
        ("cvt.rn.satfinite.e5m2x2.f16x2 %h0, %r1", (0x7C00_3C00,), 0x7B3C),
        ("cvt.rn.f16x2.e4m3x2 %r0, %h1", (0x7E01,), 0x5F00_1800),
        ("cvt.rna.tf32.f32 %r0, %r1", (ONE + 0x1000,), ONE + 0x2000),
        ("cvt.rn.tf32.f32 %r0, %r1", (ONE + 0x1000,), ONE),
        ("cvt.sat.f32.f32 %r0, %r1", (NAN,), 0),
        ("add.ftz.f32 %r0, %r1, %r2", (TINY, TINY), 0),
        ("add.f32 %r0, %r1, %r2", (INF, INF | SIGN), NAN),
        ("sub.rm.f32 %r0, %r1, %r2", (ONE, ONE), SIGN),
        ("sub.rm.f64 %d0, %d1, %d2", (f64(1), f64(1)), 1 << 63),
        ("fma.rn.f32 %r0, %r1, %r2, %r3", (f32(1 + 2.0**-12), f32(1 + 2.0**-12), TINY), f32(1 + 2.0**-11) + 1),
        ("fma.rn.relu.bf16x2 %r0, %r1, %r2, %r3", (0x4000_4000, 0xBF80_3F80, 0x3F80_3F80), 0x0000_4040),
        ("min.f32 %r0, %r1, %r2", (0, SIGN), SIGN),
        ("max.f32 %r0, %r1, %r2", (NAN, ONE), ONE),
        ("min.f16x2 %r0, %r1, %r2", (0x7C01_3C00, 0x4000_7C01), 0x4000_3C00),
        ("max.NaN.f16x2 %r0, %r1, %r2", (0x7E00_8000, 0x3C00_0000), 0x7FFF_0000),
        ("max.xorsign.abs.f32 %r0, %r1, %r2", (f32(2), f32(-1)), f32(-2)),
        ("ex2.approx.ftz.f32 %r0, %r1", (f32(-127),), 0),
        ("ex2.approx.f16x2 %r0, %r1", (0x4200_FC00,), 0x4800_0000),
        ("lg2.approx.f32 %r0, %r1", (TINY,), f32(-149)),
        ("rsqrt.approx.f32 %r0, %r1", (f32(4),), f32(0.5)),
        ("div.approx.f32 %r0, %r1, %r2", (f32(2.0**127), f32(2.0**127)), 0),
        ("set.lt.f32.s32 %r0, %r1, %r2", (0xFFFF_FFFF, 0), ONE),
        ("set.gtu.u32.f16x2 %r0, %r1, %r2", (0x7E00_0000, 0), 0xFFFF_0000),
        ("setp.lt.u32 %p0|%p1, %r1, %r2; setp.eq.xor.u32 %p0, 0, 0, !%p1; selp.b32 %r0, 1, 2, %p0", (1, 2), 2),
        ("testp.subnormal.f32 %p0, %r1; selp.b32 %r0, 1, 2, %p0", (TINY,), 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_known_values(statement, operands, expected):
    inputs = np.array([*operands, 0, 0][:3], np.uint64)[:, None].repeat(32, axis=1)
    assert hex(evaluate(statement, inputs)[0]) == hex(expected)


def neighbours(value, dtype):
    bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
    return [Fraction(float(np.array(bits + step, f"u{dtype.itemsize}").view(dtype))) for step in (-1, 0, 1)]


@pytest.mark.parametrize("rounding", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("op", ["add", "mul", "div", "fma", "sqrt"])
@pytest.mark.parametrize(("type_name", "letter"), [("f32", "r"), ("f64", "d")])
def test_every_rounding_mode_is_exact(type_name, letter, op, rounding):
    dtype, random = np.dtype(f"float{type_name[1:]}"), np.random.default_rng(0)
    values = (random.standard_normal((3, 32)) * 2.0 ** random.integers(-40, 40, (3, 32))).astype(dtype)
    values[0] = abs(values[0])
    operands = ", ".join(f"%{letter}{place}" for place in range({"sqrt": 2, "fma": 4}.get(op, 3)))
    bits = evaluate(f"{op}.{rounding}.{type_name} {operands}", values.view(f"u{dtype.itemsize}").astype(np.uint64))
    for result, row in zip(bits.astype(f"u{dtype.itemsize}").view(dtype), values.T.tolist(), strict=True):
        a, b, c = map(Fraction, row)
        root = Fraction(math.isqrt(int(a * 4**200)), 2**200)
        exact = {"add": a + b, "mul": a * b, "div": a / b, "fma": a * b + c, "sqrt": root}[op]
        allowed = {"rn": lambda x: True, "rz": lambda x: abs(x) <= abs(exact), "rm": exact.__ge__, "rp": exact.__le__}
        assert min(filter(allowed[rounding], neighbours(result, dtype)), key=lambda x: abs(x - exact)) == float(result)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_float8_rounding_agrees_with_ml_dtypes(name, dtype):
    halves = np.arange(0, 1 << 16, 64, np.uint16)  # every value, and every tie, of both formats
    values, largest = halves.view(np.float16).astype(np.float32), float(ml_dtypes.finfo(dtype).max)
    got = evaluate(f"cvt.rn.satfinite.{name}x2.f16x2 %h0, %r1", np.tile(halves.astype(np.uint64), (3, 1)))
    with np.errstate(invalid="ignore"):
        expected = values.clip(-largest, largest).astype(dtype)
    np.testing.assert_array_equal(got.astype(np.uint8).view(dtype).astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("shfl.sync.up.b32 %r0, %t, 2, 0, -1", lambda t: t - 2 if t >= 2 else t),
        ("shfl.sync.down.b32 %r0, %t, 3, 0x181f, -1", lambda t: t + 3 if t % 8 < 5 else t),
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
        ("not.b32 %r1, %t; shfl.sync.idx.b32 %r0, %t, %r1, 0x1c1f, -1", lambda t: t ^ 3),
        ("shfl.sync.up.b32 %r0|%p0, %t, 2, 0, -1; selp.b32 %r0, 1, 0, %p0", lambda t: t >= 2),
        ("vote.sync.ballot.b32 %r0, !%first, -1", lambda t: 0xFFFF_FFFE),
        ("vote.sync.all.pred %p0, %first, -1; selp.b32 %r0, 1, 0, %p0", lambda t: 0),
        ("and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; redux.sync.add.u32 %r0, %t, %r1",
         lambda t: 120 + t // 16 * 256),
        ("shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1", lambda t: 15 << t // 4 * 4),
        ("mov.b32 %r0, 0; @%first bra over; activemask.b32 %r0; over: mov.b32 %r0, %r0",
         lambda t: 0xFFFF_FFFE * (t > 0)),
        ("bar.red.popc.u32 %r0, 0, !%first", lambda t: 31),
        ("mov.u32 %r0, %lanemask_le", lambda t: (2 << t) - 1),
        ("mad.lo.u32 %r1, %t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1",
         lambda t: (t % 4 * 16 + t // 4) * 0x10001 + 0x80000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_lanes_exchange_values(statement, expected):
    out = run(f"{statement}; st.global.u32 [%slot], %r0;", block=32)
    assert out[:32].tolist() == [expected(t) for t in range(32)]


@pytest.mark.parametrize(
    ("statement", "dtype", "start", "expected"),
    [
        ("atom.global.inc.u32 %r0, [%out], 9", np.uint32, [0], [4]),
        ("red.global.min.s64 [%out], -5", np.int64, [3], [-5]),
        ("red.global.add.f64 [%out], 0.5", np.float64, [1], [33]),
        ("red.global.add.f32 [%out], 0f00000001", np.float32, [0], [0]),
        ("mov.b32 %r1, 0x3c004000; atom.global.add.noftz.f16x2 %r0, [%out], %r1", np.float16, [0, 2000], [128, 2048]),
        ("mov.b16 %h1, 0x3f80; red.add.noftz.bf16 [%out+2], %h1", ml_dtypes.bfloat16, [5, 0], [5, 64]),
        ("red.global.v2.f32.add [%out], {1.0, 2.0}", np.float32, [0, 1], [64, 129]),
        ("atom.global.cas.b16 %h0, [%out+2], 7, 9", np.uint16, [7, 7], [7, 9]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_atomics_apply_once_for_each_thread(statement, dtype, start, expected):
    assert run(statement + ";", out=np.array(start, dtype)).tolist() == expected


def test_each_thread_of_an_atomic_sees_its_own_old_value():
    body = "@%first st.shared.u32 [%s], 0; bar.sync 0; atom.shared.add.u32 %r0, [%s], 1; st.global.u32 [%slot], %r0;"
    assert sorted(run(body)[:64]) == list(range(64))
