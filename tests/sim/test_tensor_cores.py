"""wgmma and tcgen05, with operands placed by hand and results read by the ISA's tables."""

import re

import ml_dtypes
import numpy as np
import pytest
from sim.cases import pair_gemm, small_integers
from sim.snippets import copy_in, init, run, vector, wait

from tmajit.backends.sim.instructions.instruction_descriptor import decode_shape
from tmajit.ir.errors import DeadlockError, KernelFault, RaceError

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "f32": np.float32,
    "s32": np.int32,
}
N = 16
IMAGE = ", .param .u64 image"


def operands(m, a_type, b_type):
    """A, B, and both in shared memory as core matrices of 8 rows by 16 bytes, with B from byte 4096 on."""
    depth = 32 // np.dtype(DTYPES[a_type]).itemsize
    a, b = small_integers((m, depth), DTYPES[a_type], 1), small_integers((N, depth), DTYPES[b_type], 2)
    image = np.zeros(4096 + N * 32, np.uint8)
    for start, matrix in ((0, a), (4096, b)):
        image[start:][: matrix.nbytes] = matrix.view(np.uint8).reshape(-1, 8, 2, 16).transpose(0, 2, 1, 3).ravel()
    return a.astype(np.float64), b.astype(np.float64), image


def descriptors(version):
    """%d1 and %d2: the halves of K are 128 bytes apart, and groups of 8 rows 256."""
    fields = version << 46 | 16 << 32 | 8 << 16
    return f"bfe.u32 %r99, %s, 4, 14; cvt.u64.u32 %d1, %r99; or.b64 %d1, %d1, {fields}; add.u64 %d2, %d1, 256;"


def save(count):
    stores = "".join(f"st.global.b32 [%d0+{4 * place}], %r{place};" for place in range(count))
    return f"mad.wide.u32 %d0, %t, {4 * count}, %out; {stores}"


def wgmma_program(d_type, a_type, b_type, from_registers=False, between=""):
    count, depth = N // (4 if d_type == "f16" else 2), 32 // np.dtype(DTYPES[a_type]).itemsize
    options = ", -1, 1" * (d_type != "s32") + ", 0" * (2 - from_registers) * (a_type in ("f16", "bf16"))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{N}k{depth}.{d_type}.{a_type}.{b_type}"
    start = f"{opcode} {vector(count)}, {vector(4, 20) if from_registers else '%d1'}, %d2"
    return f"""{copy_in("image", 4096 + N * 32)} {descriptors(0)} setp.eq.u32 %p0, 0, 1; not.pred %p1, %p0;
        and.b32 %r30, %t, 31; mad.lo.u32 %r30, %r30, 4, %s; mad.lo.u32 %r30, %warp, 512, %r30;
        ld.shared.b32 %r20, [%r30]; ld.shared.b32 %r21, [%r30+256];
        ld.shared.b32 %r22, [%r30+128]; ld.shared.b32 %r23, [%r30+384];
        wgmma.fence.sync.aligned; {start}, %p0{options}; {start}, %p1{options}; wgmma.commit_group.sync.aligned;
        {between} wgmma.wait_group.sync.aligned 0; {save(count)}"""


@pytest.mark.parametrize("from_registers", [False, True])
@pytest.mark.parametrize(
    "types", ["f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32", "f16.e4m3.e5m2", "s32.s8.u8"]
)
def test_wgmma_types(types, from_registers):
    d_type, a_type, b_type = types.split(".")
    a, b, image = operands(64, a_type, b_type)
    out = np.zeros((128, N // 2), DTYPES[d_type])
    run(wgmma_program(d_type, a_type, b_type, from_registers), image, out=out, parameters=IMAGE, block=128)
    expected = (2 if d_type == "s32" else -2) * a @ b.T
    for thread, x in np.ndindex(out.shape):
        row = thread // 32 * 16 + thread % 32 // 4 + 8 * (x >> 1 & 1)
        assert out[thread, x] == expected[row, 8 * (x >> 2) + 2 * (thread % 4) + (x & 1)]


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("add.u32 %r40, %r3, 1;", "register %r3, the accumulator"),
        ("mov.b32 %r3, 0;", "register %r3, the accumulator"),
        ("mov.b32 %r21, 0;", "register %r21, an input"),
        ("mov.b32 %r40, %r3; not.b32 %r41, %r40;", "register %r40, the accumulator"),
        ("wgmma.wait_group.sync.aligned 1; not.b32 %r41, %r0;", "register %r0"),
        ("bar.sync 0; @%first st.shared.u32 [%s+4096], 0;", "wgmma.wait_group"),
    ],
)
def test_an_unfinished_wgmma_owns_its_registers_and_operands(between, message):
    program, image = wgmma_program("f32", "f16", "f16", True, between), operands(64, "f16", "f16")[2]
    with pytest.raises(RaceError, match=message):
        run(program, image, out=np.zeros(1024, np.float32), parameters=IMAGE, block=128)


def test_lanes_that_wait_on_separate_paths_may_then_multiply_together():
    def attempt(first_lane_does):
        apart = f"@%first bra alone; {wait()} bra together; alone: {first_lane_does} together:"
        program = wgmma_program("f32", "f16", "f16").replace(wait(), apart)
        program = re.sub(r"ld\.shared[^;]*;", "", program)
        run(program, operands(64, "f16", "f16")[2], out=np.zeros(1024, np.float32), parameters=IMAGE, block=128)

    attempt(wait())
    with pytest.raises(RaceError, match="MMA"):
        attempt("")


ALLOCATE = """@%low tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%bar+16], 64; bar.sync 0;
    ld.shared.b32 %r100, [%bar+16]; mad.lo.u32 %r101, %warp, 0x200000, %r100;"""
RELEASE = "bar.sync 0; @%low tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r100, 64;"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
COMMIT = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bar];"


def load(shape, count, extra=""):
    repeats = count // {"16x128b": 2, "16x256b": 4}.get(shape, 1)
    start = f"tcgen05.ld.sync.aligned.{shape}.x{repeats}.b32 {vector(count)}, [%r101]{extra};"
    return start + "tcgen05.wait::ld.sync.aligned;"


def store(count, column=0):
    return (
        f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [%r101+{column}], {vector(count)}; tcgen05.wait::st.sync.aligned;"
    )


def on_blackwell(body, *args, **options):
    return run(ALLOCATE + body, *args, target="sm_100a", block=128, **options)


def loaded_cells(shape, count, extra=""):
    """The (lane, column) that each register of each thread gets."""
    numbered = "".join(f"mad.lo.u32 %r{column}, %t, 100, {column};" for column in range(16))
    body = numbered + store(16) + load(shape, count, extra) + save(count) + RELEASE
    return np.stack(divmod(on_blackwell(body, out=np.zeros((128, count), np.int32)), 100), axis=-1)


def offset_in(layout, index):
    """Evaluates a CuTe layout, given as (extent, stride) pairs with the fastest first."""
    extents, strides = zip(*layout, strict=True)
    return int(np.dot(np.unravel_index(index, extents, order="F"), strides))


# The DstLayout of CUTLASS's Copy_Traits<SM100_TMEM_LOAD_16dp{64,128,256}b2x>, for the thread and for its bits, and
# the number of bits that the load takes from each lane.
@pytest.mark.parametrize(
    ("shape", "count", "threads", "bits", "lane_bits"),
    [
        ("16x64b", 2, [(2, 1024), (2, 32), (8, 128)], [(32, 1), (2, 64)], 128),
        ("16x128b", 4, [(4, 32), (8, 256)], [(32, 1), (2, 2048), (2, 128)], 256),
        ("16x256b", 8, [(4, 64), (8, 512)], [(64, 1), (2, 4096), (2, 256)], 512),
    ],
)
def test_load_shapes_match_cutlass(shape, count, threads, bits, lane_bits):
    cells = loaded_cells(shape, count)
    for thread, register in np.ndindex(128, count):
        lane, bit = divmod(offset_in(threads, thread % 32) + offset_in(bits, 32 * register), lane_bits)
        assert cells[thread, register].tolist() == [thread // 32 * 32 + lane, bit // 32]


def test_the_upper_threads_of_16x32bx2_read_at_the_offset():
    cells = loaded_cells("16x32bx2", 2, ", 8")
    assert cells[[3, 19, 51]].tolist() == [[[3, 0], [3, 1]], [[3, 8], [3, 9]], [[35, 8], [35, 9]]]


def test_instruction_descriptors():
    single, pair = decode_shape(0x0840_0010, "kind::f16", False), decode_shape(0x1040_0490, "kind::f16", True)
    assert (single.m, single.n, single.a_type, single.b_type, single.d_type) == (128, 256, "f16", "f16", "f32")
    assert (pair.m, pair.n, pair.a_type, pair.b_type, pair.d_type) == (256, 256, "bf16", "bf16", "f32")
    with pytest.raises(KernelFault, match="M of 64 or 128"):
        decode_shape(0x1040_0490, "kind::f16", False)


def mma_program(kind, codes, m=128, a="%d1", prologue="", scale=""):
    start = f"@%first tcgen05.mma.cta_group::1.kind::{kind} [%r100], {a}, %d2, {m >> 4 << 24 | N >> 3 << 17 | codes}"
    return f"""{copy_in("image", 4096 + N * 32)} {descriptors(1)} {prologue} bar.sync 0; {AFTER} not.pred %p0, %first;
        {start}, %p0; {start}, %first{scale}; {COMMIT} {wait(1)} {AFTER} {load("32x32b", N)} {save(N)} {RELEASE}"""


@pytest.mark.parametrize("m", [64, 128])
@pytest.mark.parametrize(
    ("kind", "types", "codes", "factor"),
    [
        ("f16", "f16.f16.f16", 0, 2),
        ("f16", "f32.bf16.bf16", 1 << 4 | 1 << 7 | 1 << 10 | 1 << 13, -2),
        ("tf32", "f32.tf32.tf32", 1 << 4 | 2 << 7 | 2 << 10, 1.25),
        ("f8f6f4", "f32.e5m2.e4m3", 1 << 4 | 1 << 7, 2),
        ("i8", "s32.u8.s8", 2 << 4 | 1 << 10, 2),
    ],
)
def test_mma_kinds(kind, types, codes, factor, m):
    d_type, a_type, b_type = types.split(".")
    a, b, image = operands(m, a_type, b_type)
    program = mma_program(kind, codes, m, scale=", 2" * (kind == "tf32"))
    out = on_blackwell(program, image, out=np.zeros((128, N), np.uint32), parameters=IMAGE)
    rows = out if m == 128 else out.reshape(4, 32, N)[:, :16].reshape(64, N)
    values = rows.astype(np.uint16).view(np.float16) if d_type == "f16" else rows.view(DTYPES[d_type])
    np.testing.assert_array_equal(values, factor * a @ b.T)


ROW_OF_A = """shr.u32 %r30, %t, 3; mad.lo.u32 %r30, %r30, 8, %t; mad.lo.u32 %r30, %r30, 16, %s;
    ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%r30]; ld.shared.v4.b32 {%r4, %r5, %r6, %r7}, [%r30+128];"""
FROM_TENSOR_MEMORY = mma_program("f16", 1 << 4, a="[%r100+32]", prologue=ROW_OF_A + store(8, 32) + BEFORE)


def test_a_from_tensor_memory():
    a, b, image = operands(128, "f16", "f16")
    out = on_blackwell(FROM_TENSOR_MEMORY, image, out=np.zeros((128, N), np.float32), parameters=IMAGE)
    np.testing.assert_array_equal(out, 2 * a @ b.T)


@pytest.mark.parametrize(
    ("piece", "instead", "error", "message"),
    [
        (wait(1), "", RaceError, "tensor memory allocated"),
        (COMMIT, "@%first mbarrier.arrive.shared.b64 _, [%bar];", RaceError, "run tcgen05.commit"),
        (COMMIT, "", DeadlockError, "1 of 1 arrivals"),
        (BEFORE, "", RaceError, "a tcgen05 fence is missing"),
        (f"{wait(1)} {AFTER}", wait(1), RaceError, "a tcgen05 fence is missing"),
        ("tcgen05.wait::st.sync.aligned;", "", RaceError, "run tcgen05.wait::st"),
        ("tcgen05.wait::ld.sync.aligned;", "", RaceError, "run tcgen05.wait::ld"),
        ("%warp, 0x200000", "%warp, 0", KernelFault, "wrong quadrant: warp [123]"),
        (RELEASE, "", KernelFault, "exits with 64 columns of tensor memory still allocated"),
        ("[%bar+16], 64", "[%bar+16], 1024", KernelFault, "from 32 to 512 columns, got 1024"),
        ("[%bar+16], 64", "[%bar+16], 32", KernelFault, "not all allocated"),
        ("%r100, 64;", "%r100, 32;", KernelFault, "no allocation of 32 columns"),
        ("not.pred %p0, %first", "mov.pred %p0, %first", KernelFault, "read of unwritten memory: lanes 0 to 127"),
        (str(1 << 46 | 16 << 32 | 8 << 16), str(16 << 32 | 8 << 16), KernelFault, "bits 46-48"),
    ],
    ids=range(14),
)
def test_tensor_memory_mistakes(piece, instead, error, message):
    program = ALLOCATE + FROM_TENSOR_MEMORY
    assert piece in program
    options = {"out": np.zeros((128, N), np.float32), "parameters": IMAGE, "target": "sm_100a", "block": 128}
    with pytest.raises(error, match=message):
        run(program.replace(piece, instead), operands(128, "f16", "f16")[2], **options)
    if "fence" in message:
        run(program.replace(piece, instead), operands(128, "f16", "f16")[2], strict=False, **options)


def one_mma(kind="f16", m=128, n=N, column=0, a="%d1", by="%first", bf16=False):
    codes = {"f16": bf16 << 7 | bf16 << 10, "tf32": 2 << 7 | 2 << 10, "f8f6f4": 0, "i8": 0}[kind]
    fields = m >> 4 << 24 | n >> 3 << 17 | codes | (2 if kind == "i8" else 1) << 4
    return f"@{by} tcgen05.mma.cta_group::1.kind::{kind} [%r100+{column}], {a}, %d2, {fields}, %p0;"


COPY = "@%first tcgen05.cp.cta_group::1.128x256b [%r100], %d1;"
HAND_OVER = f"{BEFORE} bar.sync 0; {AFTER}"


def in_turn(first, between, second):
    """`between` may hold one commit and its wait. Thread 32, which %p1 picks, commits to a barrier of its own."""
    commits = COMMIT.replace("%bar", "%bar+8") + COMMIT.replace("%bar", "%bar+8").replace("%first", "%p1")
    body = f"""{init(2, "%bar+8")} {copy_in("image", 4096 + N * 32)} {descriptors(1)} {AFTER}
        setp.eq.u32 %p0, 0, 1; setp.eq.u32 %p1, %t, 32; bar.sync 0;
        {first} {between} {second} {commits} {wait(0, "%bar+8")} {RELEASE}"""
    on_blackwell(body, operands(128, "f16", "f16")[2], parameters=IMAGE)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (one_mma(), one_mma("tf32")),
        (one_mma("f8f6f4"), one_mma("i8")),
        (one_mma(), one_mma(n=8)),
        (one_mma(), one_mma(m=64)),
        (one_mma(), one_mma(column=8)),
        (one_mma(), one_mma(column=32, a="[%r100]")),
        (one_mma(), one_mma("tf32", by="%p1")),
        (one_mma(), COPY),
        (COPY, COPY),
    ],
    ids=["kind", "kind alone", "N", "M", "address", "result as A", "another thread", "MMA, copy", "copy, copy"],
)
def test_operations_that_are_not_pipelined_need_a_commit_a_wait_and_a_fence(first, second):
    with pytest.raises(RaceError, match=r"(?s)not pipelined.*run tcgen05.commit"):
        in_turn(first, HAND_OVER, second)
    with pytest.raises(RaceError, match=r"(?s)not pipelined.*run tcgen05.fence"):
        in_turn(first, COMMIT + wait(1), second)
    in_turn(first, COMMIT + wait(1) + AFTER, second)


def test_pipelined_operations_need_no_wait():
    in_turn(one_mma(), "", one_mma(bf16=True))
    in_turn(one_mma(), "", one_mma("tf32", column=N))
    in_turn(COPY, "", one_mma(column=32, a="[%r100]") + one_mma("tf32"))
    in_turn(one_mma(), HAND_OVER, one_mma(by="%p1"))
    with pytest.raises(RaceError):
        in_turn(one_mma(), "bar.sync 0;", one_mma(by="%p1"))


def test_allocations_beyond_the_sms_columns_block():
    again = "@%low tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%bar+16], 256;"
    with pytest.raises(DeadlockError, match="256 columns of tensor memory, of which 0 are free"):
        run(again * 3, target="sm_100a")


@pytest.mark.parametrize("seed", range(4))
def test_cta_pair_gemm_under_the_strict_checks(seed):
    assert pair_gemm().run(seed=seed).counts["tcgen05.mma.cta_group::2.kind::f16"] == 36
