"""Block-scaled MMAs by hand: tcgen05 in one block and in a pair, and mma.sync."""

import re

import numpy as np
import pytest
from block_scaled import aligned, arranged, operands
from harness import Runner, poisoned

import tmajit as tj
from tmajit import hw

e8m0 = tj.float8_e8m0fnu


@tj.kernel
def in_tensor_memory(a, b, a_blocks, b_blocks, c, *, span, blocks=1, a_from="shared", mistake=None):
    """c = 2 * a @ b.T. The second round copies its scales over those that the first one's MMAs read."""
    rank = hw.grid(blocks, cluster=blocks)
    m, n, k = tj.static(a.shape[0]) // blocks, tj.static(b.shape[0]), tj.static(b.shape[1])
    acc, done = hw.TMemTile(tj.float32, m, n), hw.barrier()
    scales = [hw.TMemScales(a_blocks.dtype, rows, k // span) for rows in (m, n)]
    sources = [hw.shared((each.columns, 128), each.dtype) for each in scales]
    sources[0].store(tj.load(a_blocks, (rank * scales[0].columns, 0), sources[0].shape))
    sources[1].store(tj.load(b_blocks, (0, 0), sources[1].shape))
    right = hw.shared((n // blocks, k), b.dtype, swizzle=32)
    right.store(tj.load(b, (rank * n // blocks, 0), right.shape))
    if a_from == "tmem":
        left = hw.TMemTile(a.dtype, m, k)
        left.store_async(tj.load(a, (rank * m, 0), (m, k)))
        hw.tmem_wait_store()
    else:
        left = hw.shared((m, k), a.dtype, swizzle=32)
        left.store(tj.load(a, (rank * m, 0), (m, k)))
    hw.fence_proxy()
    if mistake == "no proxy fence":
        sources[1].store(tj.load(b_blocks, (1, 0), sources[1].shape))
    hw.tcgen05_fence("before")
    hw.sync("cluster")
    if rank == 0:
        with hw.elected():
            hw.tcgen05_fence("after")
            for step in range(2):
                hw.tcgen05_cp(sources[0], scales[0])
                if mistake == "copied twice":
                    hw.tcgen05_cp(sources[0], scales[0])
                if mistake != "not copied":
                    hw.tcgen05_cp(sources[1], scales[1])
                hw.tcgen05_mma(
                    left, right.T, acc, accumulate=step > 0, cta_group=blocks, scale_a=scales[0], scale_b=scales[1]
                )
            if mistake == "copied over an operand":
                hw.tcgen05_cp(sources[0], hw.TMemScales(a_blocks.dtype, m, k // span, left.tmem_addr))
            hw.tcgen05_commit(done, multicast=3 if blocks == 2 else None)
    if mistake == "source overwritten":
        sources[0].store(2)
    if mistake == "scales overwritten":
        hw.TMemTile(tj.int32, 128, 8, scales[0].tmem_addr).store_async(0)
        hw.tmem_wait_store()
    done.wait(0)
    hw.tcgen05_fence("after")
    tj.store(c, (rank * m, 0), acc.load_async_with_st_matrix_layout())
    hw.tmem_wait_load()


def run_in_tensor_memory(name, m, n, k, target="sm_100a", **options):
    a, b = operands(name, m, n, k)
    c, span = poisoned((m, n)), a.stored.shape[1] // a.scales.shape[1]
    blocks = [arranged(each.scales).reshape(-1, 128) for each in (a, b)]
    run = Runner(target)(in_tensor_memory, a.stored, b.stored, *blocks, c, span=span, **options)
    np.testing.assert_array_equal(c, 2 * a.values @ b.values.T)
    return run


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "kind", "m", "n", "k", "options"),
    [
        ("mxfp8 e5m2", "mxf8f6f4", 128, 24, 160, {}),
        ("nvfp4", "mxf4nvf4", 256, 192, 128, {"blocks": 2}),
        ("mxfp4", "mxf4", 256, 16, 192, {"a_from": "tmem"}),
        ("mxfp8", "mxf8f6f4", 256, 256, 128, {"blocks": 2}),
        ("mxfp8", "mxf8f6f4", 128, 16, 512, {}),
        ("mxfp8", "mxf8f6f4", 128, 16, 320, {}),
        ("nvfp4", "mxf4nvf4", 128, 136, 768, {"target": "sm_103a"}),
    ],
    ids=str,
)
def test_scaled_tcgen05_mma(name, kind, m, n, k, options):
    run = run_in_tensor_memory(name, m, n, k, **options)
    group = f"cta_group::{options.get('blocks', 1)}"
    assert run.ran(f"tcgen05.mma.{group}.kind::{kind}.block_scale") and run.ran(f"tcgen05.cp.{group}")


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ("source overwritten", tj.RaceError, "tcgen05.cp"),
        ("scales overwritten", tj.RaceError, "tensor memory"),
        ("copied over an operand", tj.RaceError, "tensor memory"),
        ("copied twice", tj.RaceError, "not pipelined"),
        ("no proxy fence", tj.RaceError, "fence.proxy.async"),
        ("not copied", tj.KernelFault, "nothing has written|never written|unwritten"),
    ],
)
def test_mistakes_with_scales_are_reported(mistake, error, message):
    with pytest.raises(error, match=message):
        run_in_tensor_memory("mxfp8", 128, 16, 32, a_from="tmem", mistake=mistake)


def test_descriptors_have_cutlasss_bits():
    """Worked out from InstrDescriptorBlockScaled in mma_sm100_desc.hpp, for M = 128 and N = 16."""
    ptx = run_in_tensor_memory("mxfp4", 128, 16, 128).built.ptx
    numbers = {int(number, 0) for number in re.findall(r"\b(?:0x[0-9a-fA-F]+|[1-9]\d*)\b", ptx)}
    assert {0x0884_0480, 0x4884_04A0} <= numbers


@tj.kernel
def by_tma(a, b, a_blocks, b_blocks, c, *, row=128, column=0, reads=False):
    """A 4-bit operand beside an 8-bit one. Everything comes by TMA, the scales arranged beforehand."""
    hw.grid(1)
    acc, landed, done = hw.TMemTile(tj.float32, 128, 16), hw.barrier(), hw.barrier()
    tensors = [each.view(tj.float4_e2m1fn) if each.dtype is tj.uint8 else each for each in (a, b)]
    tensors += [a_blocks, b_blocks]
    shapes, swizzles = [(128, 256), (16, 256), (8, 128), (8, 128)], [128, 128, 0, 0]
    parts = list(zip(tensors, shapes, swizzles, strict=True))
    maps = [hw.tensor_map(tensor, (shape[0], row), swizzle=swizzle) for tensor, shape, swizzle in parts]
    buffers = [hw.shared(shape, tensor.dtype, swizzle=swizzle) for tensor, shape, swizzle in parts]
    scale_a, scale_b = hw.TMemScales(e8m0, 128, 8), hw.TMemScales(e8m0, 16, 8)
    if reads:
        buffers[0].load()
    with hw.elected():
        landed.expect(sum(buffer.nbytes for buffer in buffers))
        for tensor_map, buffer in zip(maps, buffers, strict=True):
            hw.tma_load(tensor_map, buffer, landed, (0, column))
        landed.wait(0)
        hw.tcgen05_cp(buffers[2], scale_a)
        hw.tcgen05_cp(buffers[3], scale_b)
        hw.tcgen05_mma(buffers[0], buffers[1].T, acc, accumulate=False, scale_a=scale_a, scale_b=scale_b)
        hw.tcgen05_commit(done)
    done.wait(0)
    hw.tcgen05_fence("after")
    tj.store(c, (0, 0), acc.load_async_with_st_matrix_layout())
    hw.tmem_wait_load()


def run_by_tma(name, k=256, offset=0, target="sm_100a", **options):
    (a, b), c = operands(name, 128, 16, k), poisoned((128, 16))
    left = aligned(np.pad(a.stored, ((0, 0), (offset, offset))))[:, offset:][:, : a.stored.shape[1]]
    Runner(target)(by_tma, left, b.stored, *(arranged(x.scales).reshape(-1, 128) for x in (a, b)), c, **options)
    np.testing.assert_array_equal(c, a.values @ b.values.T)


@pytest.mark.parametrize(("name", "k"), [("mxfp4 by mxfp8", 256), ("mxfp8 by mxfp4", 128)])
def test_tma_pads_a_4_bit_operand_for_an_mma_of_bytes(name, k):
    run_by_tma(name, k)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 192}, "multiple of 128 in each row of `a`"),
        ({"offset": 16}, "address.* 32 bytes"),
        ({"row": 64}, "box rows of 128"),
        ({"column": 64}, "starts on a multiple of 128"),
        ({"reads": True}, "only TMA writes it"),
        ({"target": "sm_90a"}, "sm_90a has no"),
    ],
    ids=str,
)
def test_the_rules_of_a_map_that_pads(options, message):
    with pytest.raises(tj.Error, match=message):
        run_by_tma("mxfp4 by mxfp8", **options)


@tj.kernel
def in_registers(a, b, a_scales, b_scales, c, *, across):
    hw.grid(1, warps=4)
    buffers = []
    for tensor, swizzle in (a, 32), (b, 32), (a_scales, 0), (b_scales, 0):
        buffers.append(hw.shared(tuple(map(tj.static, tensor.shape)), tensor.dtype, swizzle=swizzle))
        buffers[-1].store(tj.load(tensor, (0, 0), buffers[-1].shape))
    hw.sync()
    tj.store(c, (0, 0), hw.mma_sync(buffers[0], buffers[1].T, across=across, scale_a=buffers[2], scale_b=buffers[3]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "k", "across"), [("mxfp8 e5m2", 224, 2), ("nvfp4", 128, 4), ("mxfp4", 192, 1), ("mxfp8", 32, 2)]
)
def test_scaled_mma_sync(name, k, across):
    (a, b), c = operands(name, 64, 32, k), poisoned((64, 32))
    run = Runner("sm_120a")(in_registers, a.stored, b.stored, a.scales, b.scales, c, across=across)
    np.testing.assert_array_equal(c, a.values @ b.values.T)
    assert run.ran("mma.sync", "block_scale")


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_100a"])
def test_targets_without_scaled_mma_sync(target):
    a, b = operands("mxfp8", 64, 32, 32)
    with pytest.raises(tj.CompileError, match=f"(?s){target} has no block-scaled mma.sync.*sm_120a"):
        in_registers.compile(a.stored, b.stored, a.scales, b.scales, poisoned((64, 32)), across=1, target=target)


def test_a_target_without_tensor_memory():
    with pytest.raises(tj.CompileError, match="sm_120a has no tensor memory"):
        run_in_tensor_memory("mxfp8", 128, 16, 32, target="sm_120a")


@tj.kernel
def misused(c, *, m=128, dtype=tj.uint8, scale=e8m0, count=2, along_k=True, source=4, both=True):
    hw.grid(1)
    left, right = hw.shared((m, 32), dtype, swizzle=32), hw.shared((32, 32), dtype, swizzle=32)
    scale_a, scale_b = hw.TMemScales(scale, m, count), hw.TMemScales(scale, 32, count)
    acc, buffer = hw.TMemTile(tj.float32, m, 32), hw.shared((source, 128), scale)
    with hw.elected():
        hw.tcgen05_cp(buffer, scale_a)
        hw.tcgen05_mma(left, right.T if along_k else right, acc, scale_a=scale_a, scale_b=scale_b if both else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 64}, "M is a multiple of 128"),
        ({"dtype": tj.int8}, "cannot multiply int8 by int8"),
        ({"dtype": tj.float8_e5m2, "scale": tj.float8_e4m3fn}, "cannot multiply"),
        ({"scale": tj.float32}, "scales are float8_e8m0fnu or float8_e4m3fn"),
        ({"count": 4}, r"scales of shapes \(128, 2\) and \(32, 2\)"),
        ({"along_k": False}, "contiguous along K"),
        ({"source": 8}, "copied from 512 bytes"),
        ({"both": False}, "scale_b"),
    ],
    ids=str,
)
def test_refusals_name_the_rule(options, message):
    with pytest.raises(tj.CompileError, match=message) as caught:
        misused.compile(poisoned((4,)), target="sm_100a", **options)
    assert "test_block_scales.py" in str(caught.value)
