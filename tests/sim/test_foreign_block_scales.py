"""Block-scaled MMAs in Triton's code give the right answer, with no false report."""

import pytest

pytest.importorskip("triton")
from sim.triton_scaled_cases import matmul


def ran(result, fragment):
    return any(fragment in opcode for opcode in result.counts)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "tile", "by_tma", "instruction"),
    [
        ("mxfp8", (128, 128, 128), True, "mxf8f6f4.block_scale.scale_vec::1X"),
        ("mxfp8 e5m2", (128, 64, 128), False, "mxf8f6f4.block_scale.scale_vec::1X"),
        ("mxfp4", (128, 256, 256), True, "mxf4.block_scale.scale_vec::2X"),
        ("mxfp4", (128, 32, 128), False, "mxf4.block_scale.scale_vec::2X"),
        ("nvfp4", (128, 128, 128), False, "mxf4nvf4.block_scale.scale_vec::4X"),
        ("nvfp4", (128, 256, 128), True, "mxf4nvf4.block_scale.scale_vec::4X"),
        ("mxfp8 by mxfp4", (128, 128, 128), True, "mxf8f6f4"),
        ("mxfp4 by mxfp8", (128, 128, 256), True, "mxf8f6f4"),
    ],
    ids=str,
)
def test_tritons_scaled_tcgen05(name, tile, by_tma, instruction):
    result = matmul(100, name, tile, by_tma).run()
    assert ran(result, instruction)
    assert ran(result, "tcgen05.cp") == by_tma


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "instruction"), [("mxfp8", "::1X"), ("mxfp8 e5m2", "e5m2.e4m3"), ("mxfp4", "::2X"), ("nvfp4", "::4X")]
)
def test_tritons_scaled_mma_sync(name, instruction):
    assert ran(matmul(120, name, (64, 32, 128)).run(), instruction)
