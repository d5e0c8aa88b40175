"""Kernels compiled by Triton and Gluon, with no GPU: PTX that this project did not write."""

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from sim.cases import Case, equals, small_integers
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell, hopper

from tmajit import sim

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "i32": np.int32,
}
SWIZZLE_SPANS = (0, 32, 64, 128)


def compile_case(kernel, arch, signature, constants, grid, prepare, **options):
    """`prepare` gives the kernel's own arguments. Descriptors are expanded here as Triton's launcher does."""
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if kind[0] in "*i"}
    source_class = GluonASTSource if kernel.is_gluon() else ASTSource
    source = source_class(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": 4} | options)
    metadata = compiled.metadata

    def expanded():
        values, check = prepare()
        layouts, args = iter(metadata.tensordesc_meta or ()), []
        for kind, value in zip(signature.values(), values, strict=True):
            if kind.startswith("tensordesc"):
                layout = next(layouts)
                nibbles = "padded" if layout["fp4_padded"] else None
                args.append(
                    sim.tiled_map(value, layout["block_size"], SWIZZLE_SPANS[layout["swizzle"]], nibbles=nibbles)
                )
                args += [
                    *value.shape[:-1],
                    value.shape[-1] * (2 if nibbles else 1),
                    *(stride // value.itemsize for stride in value.strides),
                ]
            else:
                args.append(value)
        return [*args, 0, 0], check  # two scratch pointers that these kernels leave unused

    ctas = metadata.num_ctas
    launch = {"block": 32 * metadata.num_warps, "shared_bytes": metadata.shared, "cluster": ctas}
    return Case(compiled.asm["ptx"], expanded, launch | {"grid": (grid[0] * ctas, *grid[1:])})


def descriptor(dtype, *block):
    return f"tensordesc<{dtype}[{','.join(map(str, block))}]>"


@triton.jit
def _matmul(a, b, c, K, A_T: tl.constexpr, B_T: tl.constexpr, BK: tl.constexpr, SPECIALIZE: tl.constexpr):
    BM: tl.constexpr = c.block_shape[0]
    BN: tl.constexpr = c.block_shape[1]
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.int32 if a.dtype == tl.int8 else tl.float32)
    for k in tl.range(0, K, BK, warp_specialize=SPECIALIZE):
        left = a.load([k, m]).T if A_T else a.load([m, k])
        right = b.load([n, k]).T if B_T else b.load([k, n])
        acc = tl.dot(left, right, acc, out_dtype=acc.dtype)
    c.store([m, n], acc.to(c.dtype))


def matmul(arch, dtype, tile, a_t=False, b_t=True, specialize=False, blocks=(1, 1), **options):
    """`a_t` and `b_t` say which operands are stored transposed. No size is a multiple of the tile's."""
    bm, bn, bk = tile
    m, n, k = bm * blocks[0] - 16, bn * blocks[1] - 16, 5 * bk - 16
    out = {"i8": "i32", "fp32": "fp32"}.get(dtype, "fp16")
    a, b = small_integers((m, k), DTYPES[dtype], 1), small_integers((k, n), DTYPES[dtype], 2)
    expected = a.astype(np.float32) @ b.astype(np.float32)

    def prepare():
        c = np.zeros((m, n), DTYPES[out])
        return [a.T.copy() if a_t else a, b.T.copy() if b_t else b, c, k], equals(c, expected)

    signature = {
        "a": descriptor(dtype, *((bk, bm) if a_t else (bm, bk))),
        "b": descriptor(dtype, *((bn, bk) if b_t else (bk, bn))),
        "c": descriptor(out, bm, bn),
        "K": "i32",
    }
    constants = {"A_T": a_t, "B_T": b_t, "BK": bk, "SPECIALIZE": specialize}
    return compile_case(_matmul, arch, signature, constants, blocks, prepare, **{"num_stages": 3} | options)


@triton.jit
def _pointer_matmul(a, b, c, K, B_T: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns, depth = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :], tl.arange(0, BK)
    acc = tl.zeros((BM, BN), c.dtype.element_ty)
    for k in range(0, K, BK):
        left = tl.load(a + rows * K + (k + depth)[None, :], mask=(k + depth)[None, :] < K, other=0.0)
        places = columns * K + (k + depth)[:, None] if B_T else columns + (k + depth)[:, None] * BN
        right = tl.load(b + places, mask=(k + depth)[:, None] < K, other=0.0)
        acc = tl.dot(left, right, acc, out_dtype=acc.dtype)
    tl.store(c + rows * BN + columns, acc)


def pointer_matmul(arch, dtype, tile, out="fp32", b_t=True):
    """Fed by cp.async. Below 64 rows it runs on mma.sync."""
    bm, bn, bk = tile
    k = 5 * bk - 16
    a, b = small_integers((bm, k), DTYPES[dtype], 1), small_integers((bn, k), DTYPES[dtype], 2)

    def prepare():
        c = np.zeros((bm, bn), DTYPES[out])
        return [a, b if b_t else b.T.copy(), c, k], equals(c, a.astype(np.float32) @ b.astype(np.float32).T)

    signature = {"a": f"*{dtype}", "b": f"*{dtype}", "c": f"*{out}", "K": "i32"}
    return compile_case(
        _pointer_matmul, arch, signature, {"B_T": b_t, "BM": bm, "BN": bn, "BK": bk}, (1,), prepare, num_stages=3
    )


@triton.jit
def _attention(q, k, v, out, length, scale, CAUSAL: tl.constexpr, SPECIALIZE: tl.constexpr):
    BM: tl.constexpr = q.block_shape[0]
    BN: tl.constexpr = k.block_shape[0]
    first = tl.program_id(0) * BM
    queries = q.load([first, 0])
    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros(queries.shape, tl.float32)
    for n in tl.range(0, first + BM if CAUSAL else length, BN, warp_specialize=SPECIALIZE):
        scores = tl.dot(queries, k.load([n, 0]).T) * scale
        if CAUSAL:
            visible = (first + tl.arange(0, BM))[:, None] >= (n + tl.arange(0, BN))[None, :]
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v.load([n, 0]), acc * decay[:, None])
        top = new_top
    out.store([first, 0], (acc / total[:, None]).to(out.dtype))


def _softmax_of(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def attention(arch, tile=(64, 32), queries=64, keys=128, causal=False, specialize=False, **options):
    random, dim = np.random.default_rng(0), 64
    q, k, v = (random.standard_normal((length, dim)).astype(np.float16) for length in (queries, keys, keys))
    scores = q.astype(np.float64) @ k.astype(np.float64).T / 8
    if causal:
        scores[np.triu_indices(queries, 1, keys)] = -np.inf
    expected = _softmax_of(scores) @ v.astype(np.float64)

    def prepare():
        out = np.zeros_like(q)
        args = [q, k, v, out, keys, np.float32(np.log2(np.e) / 8)]
        return args, lambda: np.testing.assert_allclose(out, expected, atol=2e-3)

    rows, columns = descriptor("fp16", tile[0], dim), descriptor("fp16", tile[1], dim)
    signature = {"q": rows, "k": columns, "v": columns, "out": rows, "length": "i32", "scale": "fp32"}
    constants, grid = {"CAUSAL": causal, "SPECIALIZE": specialize}, (queries // tile[0],)
    return compile_case(_attention, arch, signature, constants, grid, prepare, **{"num_stages": 2} | options)


@triton.jit
def _softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, mask=columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), mask=columns < width)


def softmax(arch):
    x = np.random.default_rng(0).standard_normal((3, 912)).astype(np.float32)

    def prepare():
        y = np.zeros_like(x)
        return [x, y, x.shape[1]], lambda: np.testing.assert_allclose(y, _softmax_of(x.astype(np.float64)), rtol=1e-5)

    return compile_case(_softmax, arch, {"x": "*fp32", "y": "*fp32", "width": "i32"}, {"BLOCK": 1024}, (3,), prepare)


@triton.jit
def _locked_sum(x, total, lock, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * BLOCK + columns)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + columns, tl.load(total + columns) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def locked_sum(arch):
    """CTAs add their rows to one total under a spin lock, so only atomics order their ordinary accesses."""
    x = small_integers((4, 512), np.float32)

    def prepare():
        total = np.zeros(512, np.float32)
        return [x, total, np.zeros(4, np.int32)], equals(total, x.sum(axis=0))

    signature = {"x": "*fp32", "total": "*fp32", "lock": "*i32"}
    return compile_case(_locked_sum, arch, signature, {"BLOCK": 512}, (4,), prepare)


@triton.jit
def _move_rows(table, sources, targets, out):
    places = tl.program_id(0) * 32 + tl.arange(0, 32)
    out.scatter(table.gather(tl.load(sources + places), 0), tl.load(targets + places), 0)


def gather_and_scatter(width=64):
    random = np.random.default_rng(0)
    table = random.standard_normal((50, width)).astype(np.float16)
    sources, targets = random.integers(-3, 55, 64).astype(np.int32), random.permutation(70)[:64].astype(np.int32)
    expected = np.zeros((70, width), np.float16)
    expected[targets] = np.where(((sources >= 0) & (sources < 50))[:, None], table[sources.clip(0, 49)], 0)

    def prepare():
        out = np.zeros((60, width), np.float16)
        return [table, sources, targets, out], equals(out, expected[:60])

    row = descriptor("fp16", 1, width)
    signature = {"table": row, "sources": "*i32", "targets": "*i32", "out": row}
    return compile_case(_move_rows, 100, signature, {}, (2,), prepare)


@gluon.jit
def _cluster_barrier():
    dummy = gl.full([1], 0, gl.int32, gl.BlockedLayout([1], [32], [4], [0], cga_layout=[[0]]))
    text: gl.constexpr = "barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;\nmov.b32 $0, $1;"
    gl.inline_asm_elementwise(text, "=r,r", [dummy], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _tile_at(pointer, ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return pointer + rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def _staged(pointer, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPLIT: gl.constexpr):
    tile = gl.load(_tile_at(pointer, ROWS, COLUMNS, gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], cga_layout=SPLIT)))
    layout: gl.constexpr = gl.NVMMASharedLayout(64, 16, cga_layout=SPLIT)
    return gl.allocate_shared_memory(gl.float16, [ROWS, COLUMNS], layout, tile)


@gluon.jit
def _pair_mma(a, b, c, M: gl.constexpr, N: gl.constexpr, K: gl.constexpr):
    left, right = _staged(a, M, K, [[1, 0]]), _staged(b, K, N, [[0, 1]])
    done = gl.allocate_shared_memory(gl.int64, [1], gl.SwizzledSharedLayout(1, 1, 1, [0], cga_layout=[[0]]))
    hopper.mbarrier.init(done, count=1)
    layout: gl.constexpr = blackwell.TensorMemoryLayout((M // 2, N), 1, cta_split_num=(2, 1), two_ctas=True)
    acc = blackwell.allocate_tensor_memory(gl.float32, [M, N], layout)
    hopper.fence_async_shared(cluster=True)
    _cluster_barrier()
    blackwell.tcgen05_mma(left, right, acc, use_acc=False, mbarriers=[done])
    hopper.mbarrier.wait(done, phase=0, deps=[left, right])
    registers: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (M, N), layout, 4, cga_layout=[[1, 0]])
    gl.store(_tile_at(c, M, N, registers), acc.load(registers))
    _cluster_barrier()


def pair_mma(m, n=64, k=32):
    a, b = small_integers((m, k), np.float16, 1), small_integers((k, n), np.float16, 2)

    def prepare():
        c = np.zeros((m, n), np.float32)
        return [a, b, c], equals(c, a.astype(np.float32) @ b.astype(np.float32))

    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp32"}
    return compile_case(_pair_mma, 100, signature, {"M": m, "N": n, "K": k}, (1,), prepare, num_ctas=2)


@gluon.jit
def _through_tensor_memory(x, y, N: gl.constexpr, STORE: gl.constexpr, LOAD: gl.constexpr, STRIDE: gl.constexpr):
    dtype: gl.constexpr = x.dtype.element_ty
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, N), STRIDE)
    memory = blackwell.allocate_tensor_memory(dtype, [128, N], layout)
    if STORE == "copy":
        tile = gl.load(_tile_at(x, 128, N, gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])))
        staged = gl.allocate_shared_memory(dtype, [128, N], gl.NVMMASharedLayout(128, 32), tile)
        done = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
        hopper.mbarrier.init(done, count=1)
        hopper.fence_async_shared()
        blackwell.tcgen05_copy(staged, memory)
        blackwell.tcgen05_commit(done)
        hopper.mbarrier.wait(done, phase=0, deps=[staged])
    else:
        memory.store(gl.load(_tile_at(x, 128, N, blackwell.get_tmem_reg_layout(dtype, (128, N), layout, 4, STORE))))
    registers: gl.constexpr = blackwell.get_tmem_reg_layout(dtype, (128, N), layout, 4, LOAD)
    gl.store(_tile_at(y, 128, N, registers), memory.load(registers))


def through_tensor_memory(store, load, dtype="fp32", stride=1):
    """Stores a tile with one shape and loads it with another, so that Triton's layouts check the simulator's."""
    x = np.random.default_rng(0).standard_normal((128, 32)).astype(DTYPES[dtype])

    def prepare():
        y = np.zeros_like(x)
        return [x, y], equals(y, x)

    constants = {"N": 32, "STORE": store, "LOAD": load, "STRIDE": stride}
    return compile_case(_through_tensor_memory, 100, {"x": f"*{dtype}", "y": f"*{dtype}"}, constants, (1,), prepare)
