"""Block-scaled MMAs and 4-bit tensor maps, in the forms that Triton's code does not reach."""

import numpy as np
import pytest
from block_scaled import aligned, operands
from sim.snippets import LOAD, MAP_PARAMETER, USE_MAP, copy_out, init, run, vector, wait

from tmajit import sim
from tmajit.backends.sim.instructions.instruction_descriptor import decode_shape
from tmajit.ir.errors import ArgumentError, CompileError, KernelFault

GROUP, MEMBER = np.divmod(np.arange(32), 4)
BYTES = aligned(np.random.default_rng(0).integers(0, 256, (8, 128), np.uint8))


def load_nibbles(nibbles, width, origin):
    tensor_map = sim.tiled_map(BYTES, (8, width), nibbles=nibbles)
    out = np.zeros((8, width if nibbles == "padded" else width // 2), np.uint8)
    body = f"""{USE_MAP} {init(1)} @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], {8 * width // 2};
        @%first cp.async.bulk.tensor.2d.shared::cluster.global.tile.{LOAD} [%s], [%map, {{{origin}, 0}}], [%bar];
        {wait()} {copy_out(out.nbytes)}"""
    return run(body, tensor_map, out=out, parameters=MAP_PARAMETER, block=32, target="sm_100a")


def test_a_packed_map_counts_values_and_clips_at_the_last():
    np.testing.assert_array_equal(load_nibbles("packed", 64, 224), np.pad(BYTES[:, 112:], ((0, 0), (0, 16))))


def test_a_padded_map_leaves_a_gap_after_each_eight_bytes():
    cells = load_nibbles("padded", 128, 128).reshape(8, 8, 16)
    np.testing.assert_array_equal(cells[..., :8].reshape(8, 64), BYTES[:, 64:])
    with pytest.raises(KernelFault, match="multiple of 128"):
        load_nibbles("padded", 128, 64)


@pytest.mark.parametrize(
    ("array", "box", "swizzle", "rule"),
    [
        (BYTES, (8, 64), 0, "box rows of 128 values"),
        (BYTES[:, :96], (8, 128), 0, "multiples of 128 values"),
        (BYTES[:, 16:80], (8, 128), 0, "on 32 bytes"),
        (BYTES, (8, 128), 64, "swizzle of 0 or 128"),
        (BYTES.view(np.uint16), (8, 128), 0, "array of bytes"),
    ],
)
def test_the_rules_of_a_padded_map(array, box, swizzle, rule):
    with pytest.raises(ArgumentError, match=rule):
        sim.tiled_map(array, box, swizzle, nibbles="padded")


def warp_product(name, opcode, selectors, target="sm_120a"):
    """Lanes and bytes that the selectors do not pick hold NaN."""
    is_packed = "k64" in opcode
    a, b = operands(name, 16, 8, 64 if is_packed else 32)

    def words(operand):
        is_widened = operand.element == "e2m1" and not is_packed
        return (operand.elements.view(np.uint8) << 2 if is_widened else operand.stored).view(np.uint32)

    registers = [words(a)[GROUP + down, MEMBER + half] for half in (0, 4) for down in (0, 8)]
    registers += [words(b)[GROUP, MEMBER + half] for half in (0, 4)]
    for operand, (byte, thread), holders in zip((a, b), selectors, (2, 1), strict=True):
        scales, chosen = np.full((32, 8), 0xFF, np.uint8), MEMBER // holders == thread
        rows = (GROUP + MEMBER % holders * 8)[chosen]
        scales[chosen, byte : byte + operand.scales.shape[1]] = operand.scales.view(np.uint8)[rows]
        registers.append(scales.view(np.uint32)[:, 0])
    (a_byte, a_thread), (b_byte, b_thread) = selectors
    loads = "".join(f"ld.global.b32 %r{place}, [%slot+{128 * place}];" for place in range(8))
    stores = "".join(f"st.global.b32 [%slot+{128 * place}], %r{10 + place};" for place in range(4))
    body = f"""{loads} mov.b32 %r9, 0; mma.sync.aligned.row.col.block_scale.{opcode} {vector(4, 10)}, {vector(4)},
        {vector(2, 4)}, {{%r9, %r9, %r9, %r9}}, %r6, {{{a_byte}, {a_thread}}}, %r7, {{{b_byte}, {b_thread}}};
        {stores}"""
    found = run(body, out=np.array(registers), block=32, target=target).view(np.float32)[:4]
    expected = a.values @ b.values.T
    np.testing.assert_array_equal(found, [expected[GROUP + x // 2 * 8, 2 * MEMBER + x % 2] for x in range(4)])


MXFP4 = "m16n8k64.kind::mxf4.f32.e2m1.e2m1.f32.ue8m0"


@pytest.mark.parametrize(
    ("name", "opcode", "selectors"),
    [
        ("mxfp8 e5m2", "m16n8k32.kind::mxf8f6f4.f32.e5m2.e4m3.f32.ue8m0", ((3, 1), (1, 2))),
        ("mxfp8 by mxfp4", "m16n8k32.kind::mxf8f6f4.scale_vec::1X.f32.e4m3.e2m1.f32.ue8m0", ((1, 0), (2, 3))),
        ("mxfp4", MXFP4, ((2, 1), (0, 1))),
        ("nvfp4", "m16n8k64.kind::mxf4nvf4.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", ((0, 1), (0, 3))),
    ],
)
def test_selectors_pick_a_warps_scales(name, opcode, selectors):
    warp_product(name, opcode, selectors)


def test_what_a_scaled_warp_mma_refuses():
    with pytest.raises(KernelFault, match=r"selector \{1, 0\}"):
        warp_product("mxfp4", MXFP4, ((1, 0), (0, 0)))
    with pytest.raises(CompileError, match="does not exist on sm_100a"):
        warp_product("mxfp4", MXFP4, ((0, 0), (0, 0)), target="sm_100a")
    with pytest.raises(CompileError, match="ue8m0"):
        warp_product("mxfp4", MXFP4.replace("ue8m0", "ue4m3"), ((0, 0), (0, 0)))


@pytest.mark.parametrize(
    ("descriptor", "problem"),
    [
        (0x0820_0480, "cannot have ue4m3 scales"),
        (0x28A0_0480, "scale ids that are multiples of 2"),
        (0x08A0_1680, "must multiply e2m1"),  # with the code that it has in the other kinds
        (0x08A0_8480, "only K-major"),
        (0x04A0_0480, "reserved"),
        (0x10A0_0480, "needs M of 128"),
    ],
)
def test_bad_scaled_descriptors(descriptor, problem):
    with pytest.raises(KernelFault, match=problem):
        decode_shape(descriptor, "kind::mxf4", False, 2)
