"""The 4-bit types and float8_e8m0fnu: casts, arithmetic, and views of bytes."""

import ml_dtypes
import numpy as np
import pytest
from harness import BY_WARPS, SIMULATED, Runner
from numpy.testing import assert_array_equal

import tmajit as tj
from tmajit.ir import dtypes

E2M1, E8M0 = tj.float4_e2m1fn, tj.float8_e8m0fnu
BYTES = np.arange(256, dtype=np.uint8)
PLACES = ["reference", *SIMULATED[:1], *(pytest.param(x, marks=pytest.mark.thorough) for x in SIMULATED[1:] + BY_WARPS)]


@pytest.fixture(params=PLACES)
def launch(request):
    if request.param == "reference":
        return lambda kernel, *args, **constants: kernel.reference(*args, **constants)
    return Runner(request.param)


def decoded(raw, dtype):
    if dtype.bits == 4:
        raw = np.stack([raw & 15, raw >> 4], -1).reshape(*raw.shape[:-1], -1)
    return raw.view(dtype.dtype)


def assert_same_floats(got, wanted):
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    assert_array_equal(got, wanted)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[wanted == 0]))


@tj.kernel
def widen(raw, brain, half, single, double, whole, *, dtype):
    values = tj.load(raw.view(dtype), 0, 256 * 8 // dtype.bits)
    for output in (brain, half, single, double, whole):
        tj.store(output, 0, values)


@pytest.mark.parametrize("dtype", dtypes.CODES, ids=str)
def test_every_code_widens_as_in_ml_dtypes(launch, dtype):
    values = decoded(BYTES, dtype).astype(np.float64)
    outputs = [np.ones(len(values), each) for each in (tj.bfloat16, tj.float16, tj.float32, tj.float64, tj.int32)]
    launch(widen, BYTES, *outputs, dtype=dtype)
    with np.errstate(over="ignore"):
        for output in outputs[:-1]:
            assert_same_floats(output, values.astype(output.dtype))
    assert_array_equal(outputs[-1], np.trunc(np.nan_to_num(values).clip(max=2**31 - 1)))


@tj.kernel
def narrow(x, raw, *, dtype):
    for i in tj.tiles(x.shape[0], 1024):
        tj.store(raw.view(dtype), i, tj.load(x, i, 1024))


def near_every_code(dtype):
    """Each value and each tie, their neighbours in float32, and what lies beyond them all."""
    values = np.unique(decoded(BYTES, dtype).astype(np.float64))
    extremes = [0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-44, -1e-44, 100, -100]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, extremes]).astype(np.float32)
    return np.resize(
        np.concatenate([points, *(np.nextafter(points, np.float32(to)) for to in (-np.inf, np.inf))]), 2048
    )


@pytest.mark.sampled
@pytest.mark.parametrize("source", [tj.float32, tj.bfloat16, tj.float64], ids=str)
@pytest.mark.parametrize("dtype", dtypes.CODES, ids=str)
def test_a_cast_rounds_as_in_ml_dtypes_and_saturates(launch, dtype, source):
    x, raw = near_every_code(dtype).astype(source), np.zeros(2048 * dtype.bits // 8, np.uint8)
    launch(narrow, x, raw, dtype=dtype)
    if dtype.is_integer:
        inside = np.nan_to_num(x.astype(np.float32)).clip(*dtype.limits)
    else:
        largest = float(ml_dtypes.finfo(dtype.dtype).max)
        inside = x.astype(np.float32).clip(-largest, largest)
    assert_array_equal(decoded(raw, dtype).view(np.uint8), inside.astype(dtype.dtype).view(np.uint8))


@pytest.mark.parametrize("dtype", [tj.int4, tj.uint4], ids=str)
def test_an_integer_wraps(launch, dtype):
    x, raw = np.arange(-512, 512) * 7, np.zeros(512, np.uint8)
    launch(narrow, x, raw, dtype=dtype)
    assert_array_equal(decoded(raw, dtype).astype(int), x.astype(dtype.dtype).astype(int))


def test_arithmetic_is_in_a_type_that_holds_the_values(launch):
    @tj.kernel
    def compute(raw, y):
        signed, unsigned, floats = (tj.load(raw.view(each), 0, 512) for each in dtypes.NIBBLES)
        powers = (tj.arange(512) % 8 + 124).astype(tj.uint8).view(E8M0)
        assert (unsigned - 8).dtype is tj.int8 and (floats * powers).dtype is tj.bfloat16
        assert tj.where(signed < 0, signed, 7).dtype is tj.int4
        rows = [unsigned - 8, signed * unsigned, -signed, ~unsigned, signed < unsigned, floats * powers, floats + 0.25]
        rows += [tj.where(signed < 0, signed, -1), tj.sort(floats), signed.cumsum(), unsigned.astype(E2M1)]
        rows += [(unsigned - signed).astype(tj.bfloat16), (signed - 100).astype(tj.float16), signed.view(tj.uint4)]
        for row, values in enumerate(rows):
            tj.store(y[row], 0, values)

    y = np.zeros((14, 512), np.float32)
    launch(compute, BYTES, y)
    s, u, f = (decoded(BYTES, each).astype(np.float32) for each in dtypes.NIBBLES)
    wanted = [u - 8, s * u, -s, -1 - u, s < u, f * 2.0 ** (np.arange(512) % 8 - 3), f + 0.25, np.minimum(s, -1)]
    assert_array_equal(y, [*wanted, np.sort(f), s.cumsum(), u.astype(E2M1.dtype).astype(float), u - s, s - 100, u])


def test_views_clip_transpose_and_pick(launch):
    @tj.kernel
    def access(raw, rows, tile, transposed, gathered, picked, copy):
        t = raw.view(tj.int4)[1]
        tj.store(tile, (0, 0), tj.load(t, (-1, -2), (8, 16), fill=-3))
        tj.store(transposed, (0, 0), tj.load(t.T, (2, 1), (6, 3)))
        indices = tj.load(rows, 0, 4)
        tj.store(gathered, (0, 0), tj.gather(t, indices, 4, 8))
        tj.store(picked, 0, tj.take(t, (indices, 3 * tj.arange(4) + 1), fill=rows[0]))
        for k in range(0, t.shape[1], 4):
            tj.scatter(copy.view(tj.int4), indices, k, tj.load(t, (0, k), (4, 4)))

    raw = np.random.default_rng(0).integers(0, 256, (2, 5, 5), np.uint8)
    rows, values = np.array([3, 0, 4, 1]), decoded(raw, tj.int4)[1].astype(int)
    tile, transposed, gathered, picked = (np.zeros(shape, int) for shape in ((8, 16), (6, 3), (4, 8), 4))
    copy = np.zeros((5, 5), np.int8)
    launch(access, raw, rows, tile, transposed, gathered, picked, copy)
    assert_array_equal(tile, np.pad(values, ((1, 2), (2, 4)), constant_values=-3))
    assert_array_equal(transposed, values.T[2:8, 1:4])
    assert_array_equal(gathered, np.pad(values[rows, 4:], ((0, 0), (0, 2))))
    assert_array_equal(picked, [*values[rows[:3], [1, 4, 7]], 3])
    assert_array_equal(copy.view(np.uint8)[rows], raw[1, :4])


def test_a_tile_of_words_is_viewed_as_nibbles_and_back(launch):
    @tj.kernel
    def reverse(words, y):
        tj.store(y, (0, 0), tj.load(words, (0, 0), (16, 4)).view(tj.uint4)[:, ::-1].view(tj.int32))

    words = np.random.default_rng(0).integers(-(2**31), 2**31, (16, 4), np.int32)
    y = np.zeros_like(words)
    launch(reverse, words, y)
    assert_array_equal(
        *(decoded(x.view(np.uint8), tj.uint4).view(np.uint8)[:, ::step] for x, step in ((y, 1), (words, -1)))
    )


def test_an_array_of_exponents_reads_no_nan_outside(launch):
    @tj.kernel
    def copy(scales, y):
        tj.store(y, 0, tj.load(scales, 0, 4))

    y = np.zeros(4, np.float32)
    launch(copy, np.array([0.5, 8], E8M0.dtype), y)
    assert_array_equal(y, [0.5, 8, 2.0**-127, 2.0**-127])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda raw, at: tj.load(raw.view(tj.int4), 1, 8), "position along them must be even"),
        (lambda raw, at: tj.load(raw.view(tj.int4), at, 8), "must start on a byte"),
        (lambda raw, at: tj.load(raw.view(tj.int4), 0, 7), "extent along them must be even"),
        (lambda raw, at: raw.view(tj.int4)[2:], "cannot be indexed or sliced"),
        (lambda raw, at: raw.view(tj.float16), "4 or 8 bits"),
        (lambda raw, at: tj.store(raw.view(tj.int4), 0, tj.zeros(8), reduce="add"), "no reducing writes"),
        (lambda raw, at: tj.put(raw.view(tj.int4), tj.arange(8), 1), "put takes a tensor, got int4 view"),
        (lambda raw, at: tj.full(8, 8, tj.int4), "does not fit int4"),
        (lambda raw, at: tj.allocate(8, tj.int4), "allocate uint8"),
    ],
)
def test_refusals(use, message):
    @tj.kernel
    def misuse(raw, at):
        tj.store(raw, 0, use(raw, at))

    with pytest.raises(tj.CompileError, match=message):
        misuse.compile(BYTES.copy(), 3)


def test_an_array_of_unpacked_nibbles_is_refused():
    with pytest.raises(tj.ArgumentError, match="pack two to a byte"):
        narrow(np.zeros(8, ml_dtypes.int4), np.zeros(4, np.uint8), dtype=tj.int4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (3, 1, 2, 0)])
@pytest.mark.parametrize("word", [np.uint8, np.int16, np.uint32, np.int64])
@pytest.mark.parametrize(
    ("dtype", "half"),
    [(tj.int4, tj.float16), (tj.uint4, tj.bfloat16), (E2M1, tj.float16), (E2M1, tj.bfloat16)],
    ids=str,
)
def test_any_two_nibbles_widen_as_a_pair(hopper, dtype, half, word, order):
    @tj.kernel
    def shuffled(words, y):
        nibbles = tj.load(words, (0, 0), (128, 16 // words.dtype.itemsize)).view(dtype)
        tj.store(y, (0, 0), nibbles.reshape(128, 4, 2, 4).transpose(order).reshape(-1, 32).astype(half))

    raw, y = np.random.default_rng(0).integers(0, 256, (128, 16), np.uint8), np.zeros((128, 32), half)
    hopper(shuffled, raw.view(word), y)
    assert_same_floats(y, decoded(raw, dtype).reshape(128, 4, 2, 4).transpose(order).reshape(-1, 32))


def test_nibbles_pass_through_loops_and_tables(launch, capsys):
    @tj.kernel
    def walk(raw, y, steps):
        table, position = tj.load(raw.view(tj.uint4), 0, 16), tj.arange(16, dtype=tj.uint4)
        for _ in range(steps):
            position = tj.take(table, position)
        tj.store(y, 0, position)
        print(position[:2].view(tj.int4), position.max().view(E2M1))

    table, y = (np.arange(16, dtype=np.uint8) + 5) % 16, np.zeros(16, int)
    launch(walk, table[::2] | table[1::2] << 4, y, 2)
    assert_array_equal(y, table[table])
    assert capsys.readouterr().out == "[-6 -5] -6.0\n"
