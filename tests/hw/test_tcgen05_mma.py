"""hw.tcgen05_mma, in one block and in a pair."""

import re

import numpy as np
import pytest
from accuracy import assert_close, exact
from harness import assert_clean, normal, poisoned
from hw_matmul_blackwell import pair_matmul

import tmajit as tj
from tmajit import hw
from tmajit.ir.text.parser import parse_kernel
from tmajit.ir.text.printer import print_kernel

f16, bf16, e4m3, e5m2 = tj.float16, tj.bfloat16, tj.float8_e4m3fn, tj.float8_e5m2


def small(shape, dtype, seed):
    """Integers that every operand type holds, so that products are exact."""
    return np.random.default_rng(seed).integers(0 if dtype is tj.uint8 else -4, 5, shape).astype(dtype)


def staged(tile, swizzle, transposed):
    buffer = hw.shared(tile.shape[::-1] if transposed else tile.shape, tile.dtype, swizzle=swizzle)
    buffer.store(tile.T if transposed else tile)
    return buffer.T if transposed else buffer


@tj.kernel
def twice(a, b, c, *, a_from="k", b_from="k", swizzle=32, blocks=1):
    """c = 2 * a @ b. `a_from` and `b_from` name the contiguous axis. c has each block's accumulator, as it lies."""
    rank = hw.grid(blocks, cluster=blocks)
    m, k, n = tj.static(a.shape[0]) // blocks, tj.static(a.shape[1]), tj.static(b.shape[1]) // blocks
    acc, done = hw.TMemTile(c.dtype, tj.static(c.shape[0]) // blocks, tj.static(c.shape[1])), hw.barrier()
    rows = tj.load(a, (rank * m, 0), (m, k))
    if a_from == "tmem":
        left = hw.TMemTile(a.dtype, m, k)
        left.store_async(rows)
        hw.tmem_wait_store()
    else:
        left = staged(rows, swizzle, a_from != "k")
    right = staged(tj.load(b, (0, rank * n), (k, n)), swizzle, b_from == "k")
    hw.fence_proxy()
    hw.tcgen05_fence("before")
    hw.sync("cluster")
    if rank == 0:
        with hw.elected():
            hw.tcgen05_fence("after")
            for step in range(2):
                hw.tcgen05_mma(left, right, acc, accumulate=step > 0, cta_group=blocks, precision="tf32")
            hw.tcgen05_commit(done, multicast=3 if blocks == 2 else None)
    done.wait(0)
    hw.tcgen05_fence("after")
    tj.store(c, (rank * acc.shape[0], 0), acc.load_async_with_st_matrix_layout())
    hw.tmem_wait_load()


@pytest.mark.parametrize(
    ("kind", "a_dtype", "b_dtype", "m", "n", "options"),
    [
        ("f16", f16, f16, 64, 8, {}),
        ("f16", bf16, bf16, 128, 64, {"a_from": "m", "b_from": "n", "swizzle": 128}),
        ("f16", f16, f16, 192, 24, {"a_from": "tmem"}),
        ("f16", f16, f16, 192, 32, {"a_from": "m", "swizzle": 64}),
        ("f16", bf16, bf16, 256, 16, {"a_from": "tmem", "b_from": "n"}),
        ("tf32", tj.float32, tj.float32, 128, 16, {"a_from": "tmem", "swizzle": 128}),
        ("f8f6f4", e5m2, e4m3, 128, 16, {"a_from": "tmem"}),
        ("f8f6f4", e4m3, e5m2, 128, 64, {"a_from": "m", "b_from": "n", "swizzle": 64}),
        ("i8", tj.int8, tj.int8, 64, 32, {"b_from": "n"}),
        ("i8", tj.uint8, tj.uint8, 128, 16, {}),
        ("f16", f16, f16, 256, 48, {"blocks": 2}),
        ("f16", bf16, bf16, 512, 32, {"blocks": 2, "a_from": "tmem", "b_from": "n"}),
    ],
)
def test_products(blackwell, kind, a_dtype, b_dtype, m, n, options):
    if kind == "i8" and blackwell.target != "sm_100a":
        pytest.skip("only sm_100a multiplies integers")
    a, b = small((m, 64), a_dtype, 1), small((64, n), b_dtype, 2)
    c = np.zeros((m, n), np.int32 if kind == "i8" else np.float32)
    blackwell(twice, a, b, c, **options)
    np.testing.assert_array_equal(c, 2 * a.astype(np.float64) @ b.astype(np.float64))
    assert blackwell.ran(f"tcgen05.mma.cta_group::{options.get('blocks', 1)}.kind::{kind}")


def test_a_pair_with_64_rows_each_folds_the_result(blackwell):
    """The ISA's layout B: the right half of a block's 64 rows lies in lanes 64 to 127."""
    a, b, c = small((128, 32), f16, 1), small((32, 32), f16, 2), poisoned((256, 16))
    blackwell(twice, a, b, c, blocks=2)
    product = 2 * a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(
        c, np.vstack([product[:64, :16], product[:64, 16:], product[64:, :16], product[64:, 16:]])
    )


@tj.kernel
def two_kinds(a, b, c, *, waits):
    hw.grid(1)
    acc, first_done, done = hw.TMemTile(tj.float32, 128, 32), hw.barrier(), hw.barrier()
    left, right = tj.load(a, (0, 0), (128, 32)), tj.load(b, (0, 0), (32, 32))
    halves = staged(left, 32, False), staged(right, 32, True)
    bytes_ = staged(left.astype(e4m3), 32, False), staged(right.astype(e4m3), 32, True)
    hw.fence_proxy()
    hw.sync()
    with hw.elected():
        hw.tcgen05_mma(*halves, acc, accumulate=False)
        if waits:
            hw.tcgen05_commit(first_done)
            first_done.wait(0)
            hw.tcgen05_fence("after")
        hw.tcgen05_mma(*bytes_, acc)
        hw.tcgen05_commit(done)
    done.wait(0)
    hw.tcgen05_fence("after")
    tj.store(c, (0, 0), acc.load_async())
    hw.tmem_wait_load()


def test_mmas_of_two_kinds_need_a_wait_between_them(blackwell):
    a, b, c = small((128, 32), f16, 1), small((32, 32), f16, 2), poisoned((128, 32))
    blackwell(two_kinds, a, b, c, waits=True)
    np.testing.assert_array_equal(c, 2 * a.astype(np.float32) @ b.astype(np.float32))
    with tj.simulate("sm_100a"), pytest.raises(tj.RaceError, match=r"(?s)not pipelined.*\*halves.*\*bytes_"):
        two_kinds(a, b, c, waits=False)


@tj.kernel
def one_mma(*, dtype, blocks, swizzle=128, b_from="k"):
    hw.grid(blocks, cluster=blocks)
    n = 256 // blocks
    a, b = (
        hw.shared((128, 64), dtype, swizzle=swizzle),
        hw.shared((n, 64) if b_from == "k" else (64, n), dtype, swizzle=swizzle),
    )
    acc = hw.TMemTile(tj.float32, 128, 256)
    with hw.elected():
        hw.tcgen05_mma(a, b.T if b_from == "k" else b, acc, cta_group=blocks)


def constants_in(ptx):
    return {int(number) % 2**64 for number in re.findall(r"[ ,](-?\d+);", ptx)}


# The fields of CUTLASS's UMMA::InstrDescriptor and UMMA::SmemDescriptor (mma_sm100_desc.hpp), less the address.
@pytest.mark.parametrize(
    ("options", "instruction", "matrix"),
    [
        ({"dtype": f16, "blocks": 1}, 0x08400010, 0x4000404000010000),
        ({"dtype": bf16, "blocks": 2}, 0x10400490, 0x4000404000010000),
        ({"dtype": f16, "blocks": 1, "b_from": "n"}, 0x08410010, 0x4000404002000000),
        ({"dtype": e5m2, "blocks": 1, "swizzle": 64}, 0x08400490, 0x8000402000010000),
        ({"dtype": e4m3, "blocks": 1, "swizzle": 32}, 0x08400010, 0xC000401000010000),
    ],
)
def test_descriptors_match_cutlass(options, instruction, matrix):
    constants = constants_in(one_mma.compile(target="sm_100a", **options).ptx)
    assert instruction in constants
    fields = {constant & ~0x3FFF for constant in constants}
    assert matrix in fields or {matrix >> 32 << 32, matrix % 2**32} <= fields


def test_a_commit_frees_a_multicast_ring_and_signals_another_block(blackwell):
    @tj.kernel
    def shared_weights(a, w, c):
        rank = hw.grid(2, cluster=2)
        a_map, w_map = hw.tensor_map(a, (128, 16), swizzle=32), hw.tensor_map(w, (16, 16), swizzle=32)
        ring, results, other_done = hw.channel(2, cluster=True), hw.channel(1), hw.barrier()
        lefts, rights = ring.shared((128, 16), f16, swizzle=32), ring.shared((32, 16), f16, swizzle=32)
        sums = results.tmem(tj.float32, 128, 32)
        with hw.role(4):
            other_done.wait(0)
            slot = results.wait()
            hw.tcgen05_fence("after")
            tj.store(c, (128 * rank, 0), sums[slot].load_async())
            hw.tmem_wait_load()
        with hw.role(1), hw.elected():
            for k in range(0, a.shape[1], 16):
                slot = ring.acquire()
                hw.tma_load(a_map, lefts[slot], ring.barrier(slot), (128 * rank, k))
                hw.tma_load(w_map, rights[slot].split(2)[rank], ring.barrier(slot), (16 * rank, k), multicast=3)
                ring.publish(slot, lefts[slot].nbytes + rights[slot].nbytes)
        with hw.role(1):
            result = results.acquire()
            for k in range(0, a.shape[1], 16):
                slot = ring.wait()
                with hw.elected():
                    hw.tcgen05_mma(lefts[slot], rights[slot].T, sums[result], accumulate=k > 0)
                ring.release(slot, by="commit")
            results.publish(result, by="commit")
            with hw.elected():
                hw.tcgen05_commit(other_done.remote(1 - rank))

    a, w, c = small((256, 80), f16, 1), small((32, 80), f16, 2), poisoned((256, 32))
    blackwell(shared_weights, a, w, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ w.astype(np.float32).T)
    assert blackwell.ran("tcgen05.commit.cta_group::1", "multicast")


@pytest.mark.parametrize(("m", "n", "k", "options"), [(300, 264, 72, {}), (600, 136, 200, {"BN": 64, "STAGES": 2})])
def test_the_hand_written_pair_matmul(blackwell, m, n, k, options):
    a, w, c = normal((m, k)), normal((n, k)), poisoned((m, n), bf16)
    blackwell(pair_matmul, a, w, c, sms=2, **options)
    assert_close(c, exact(a) @ w.T)
    assert blackwell.ran("tcgen05.mma.cta_group::2") and blackwell.ran("cp.async.bulk.tensor", "cta_group::2")
    assert_clean(blackwell.built)


def test_the_ir_of_a_pair_parses_back():
    """The cache is keyed on this text, so it must hold the group too."""
    specs = [tj.TensorSpec((256, 256), bf16)] * 3
    text = pair_matmul.compile(*specs, BN=64, target="sm_100a").ir(after="trace")
    parsed = parse_kernel(text)
    assert parsed.attrs["cta_group"] == 2 and print_kernel(parsed) == text
