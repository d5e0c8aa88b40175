"""PTX from other compilers gives the right answer, with no false report."""

import pytest
from sim.cases import cluster_conv, cluster_gemm

from tmajit.ir.errors import RaceError

pytest.importorskip("triton")
from sim import triton_cases as kernels

AMPERE, ADA, HOPPER, BLACKWELL, GEFORCE = 80, 89, 90, 100, 120
both_targets = pytest.mark.parametrize("arch", [HOPPER, BLACKWELL])


def ran(result, fragment):
    return any(fragment in opcode for opcode in result.counts)


@pytest.mark.parametrize("seed", range(3))
def test_cluster_gemm_on_ragged_sizes(seed):
    assert ran(cluster_gemm(m=300, n=264, k=200, ctas=2).run(seed=seed), "multicast::cluster")


def test_cluster_convolution():
    assert ran(cluster_conv().run(), "im2col")


@pytest.mark.sampled
@both_targets
@pytest.mark.parametrize(
    ("dtype", "tile", "options"),
    [
        ("fp16", (128, 128, 64), {"blocks": (2, 2)}),
        ("fp16", (64, 64, 32), {"b_t": False}),
        ("fp16", (64, 32, 16), {"a_t": True}),
        ("bf16", (128, 256, 64), {"num_warps": 8}),
        ("bf16", (128, 64, 128), {"a_t": True, "b_t": False}),
        ("fp8e4nv", (128, 128, 128), {}),
        ("fp8e4nv", (64, 64, 64), {"b_t": False}),
        ("fp8e5", (128, 64, 32), {}),
        ("fp32", (64, 64, 32), {}),
    ],
    ids=str,
)
def test_descriptor_matmul(arch, dtype, tile, options):
    result = kernels.matmul(arch, dtype, tile, **options).run()
    assert ran(result, "wgmma.mma_async") == (arch == HOPPER)
    assert ran(result, "tcgen05.mma") == (arch == BLACKWELL)


def test_a_real_race_in_tritons_code_is_reported():
    """Triton transposes B through one buffer, and refills it having waited only for the MMA before the last."""
    with pytest.raises(RaceError, match=r"(?s)MMA by warp 0.*reads it.*a store by.*writes it"):
        kernels.matmul(BLACKWELL, "fp32", (128, 64, 32), b_t=False).run()


@both_targets
def test_integer_matmul(arch):
    assert ran(kernels.matmul(arch, "i8", (128, 64, 64)).run(), "s32.s8.s8")


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp8e4nv"])
def test_warp_specialised_matmul(dtype):
    case = kernels.matmul(BLACKWELL, dtype, (128, 128, 64), specialize=True)
    for seed in range(3):
        assert ran(case.run(seed=seed), "setmaxnreg")


@both_targets
def test_matmul_fed_by_thread_copies(arch):
    assert ran(kernels.pointer_matmul(arch, "fp16", (64, 64, 32)).run(), "cp.async.cg")


@pytest.mark.parametrize(
    ("dtype", "out"), [("fp16", "fp32"), ("fp16", "fp16"), ("fp32", "fp32"), ("fp64", "fp64"), ("fp8e5", "fp32")]
)
def test_warp_level_mma(dtype, out):
    assert ran(kernels.pointer_matmul(HOPPER, dtype, (32, 32, 32), out).run(), "mma.sync")


@both_targets
@pytest.mark.parametrize(
    "options",
    [{}, {"tile": (128, 64), "queries": 256, "keys": 256, "causal": True, "num_warps": 8, "num_stages": 3}],
    ids=["plain", "causal"],
)
def test_flash_attention(arch, options):
    assert ran(kernels.attention(arch, **options).run(), "wgmma" if arch == HOPPER else "tcgen05.mma")


def test_warp_specialised_attention():
    assert ran(kernels.attention(BLACKWELL, (128, 64), queries=128, keys=256, specialize=True).run(), "setmaxnreg")


@both_targets
def test_softmax(arch):
    assert ran(kernels.softmax(arch).run(), "shfl")


def test_spin_lock():
    assert ran(kernels.locked_sum(HOPPER).run(), ".cas")


@pytest.mark.parametrize("width", [16, 64, 128])
def test_gather_and_scatter(width):
    result = kernels.gather_and_scatter(width).run()
    assert ran(result, "gather4")
    assert ran(result, "scatter4")


@pytest.mark.parametrize("m", [128, 256])
def test_cta_pair(m):
    assert ran(kernels.pair_mma(m).run(), "tcgen05.mma.cta_group::2")


@pytest.mark.parametrize("shape", ["16x64b", "16x128b", "16x256b"])
@pytest.mark.parametrize(("dtype", "stride"), [("fp32", 1), ("fp16", 2)], ids=["whole", "packing"])
def test_tensor_memory_shapes_agree_with_tritons_layouts(shape, dtype, stride):
    stored = kernels.through_tensor_memory(shape, "32x32b", dtype, stride).run()
    loaded = kernels.through_tensor_memory("32x32b", shape, dtype, stride).run()
    assert ran(stored, f"st.sync.aligned.{shape}")
    assert ran(loaded, f"ld.sync.aligned.{shape}")
    assert ran(stored, "unpack::16b") == ran(loaded, ".pack::16b") == (stride == 2)


def test_copy_into_tensor_memory():
    assert ran(kernels.through_tensor_memory("copy", "32x32b").run(), "tcgen05.cp")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("b_t", [False, True])
@pytest.mark.parametrize(
    ("arch", "dtype", "out"),
    [
        *((arch, dtype, "fp32") for arch in (AMPERE, GEFORCE) for dtype in ("fp16", "bf16", "fp32")),
        *((arch, "i8", "i32") for arch in (AMPERE, GEFORCE)),
        (AMPERE, "fp64", "fp64"),
        (ADA, "fp8e4nv", "fp32"),
        (GEFORCE, "fp8e5", "fp32"),
    ],
)
def test_matmul_on_mma_sync(arch, dtype, out, b_t):
    result = kernels.pointer_matmul(arch, dtype, (64, 64, 32), out, b_t=b_t).run()
    assert ran(result, "mma.sync") and ran(result, "cp.async.wait_group")


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "options"), [("fp16", {}), ("bf16", {"a_t": True, "b_t": False}), ("fp8e4nv", {})])
def test_mma_sync_fed_by_tma(dtype, options):
    result = kernels.matmul(GEFORCE, dtype, (64, 64, 64), **options).run()
    assert ran(result, "mma.sync") and ran(result, "ldmatrix") and ran(result, "cp.async.bulk.tensor")


@pytest.mark.thorough
def test_attention_on_mma_sync():
    assert ran(kernels.attention(GEFORCE, causal=True, queries=128).run(), "mma.sync")


@pytest.mark.thorough
@pytest.mark.parametrize("arch", [AMPERE, GEFORCE])
def test_softmax_and_spin_lock_on_other_targets(arch):
    assert ran(kernels.softmax(arch).run(), "shfl") and ran(kernels.locked_sum(arch).run(), ".cas")
