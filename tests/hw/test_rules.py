"""Each hardware rule that a `hw` call can break gets an error with the rule and the user's line."""

import numpy as np
import pytest

import tmajit as tj
from tmajit import hw

f16, f32 = tj.float16, tj.float32


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


MATRIX, IMAGE = zeros(64, 64), zeros(1, 8, 8, 64)


@tj.kernel
def probe(x, *, body, cluster=1):
    hw.grid(cluster, cluster=cluster)
    body(x)


def load(x, at=(0, 0), box=(8, 64), buffer=None, barrier=None, **options):
    hw.tma_load(hw.tensor_map(x, box), buffer or hw.shared(box, x.dtype), barrier or hw.barrier(), at, **options)


def reduce(x, op):
    hw.tma_reduce(hw.tensor_map(x, (32, 32)), hw.shared((32, 32), x.dtype), (0, 0), op)


def store(x, at=(0, 0)):
    hw.tma_store(hw.tensor_map(x, (16, 64)), hw.shared((16, 64), x.dtype), at)


def im2col(x, at, offsets):
    hw.tma_load_im2col(hw.tensor_map_im2col(x, 8, 64, lower=-1), hw.shared((8, 64), f16), hw.barrier(), at, offsets)


def gather(x, rows=(5, 0, 63, 5), width=64, **options):
    rows_map = hw.tensor_map_gather4(x, width, len(rows))
    hw.tma_gather4_tile(rows_map, hw.shared(rows_map.tile_shape, f16), hw.barrier(), rows, **options)


def scatter(x, rows=(7, 1, 62, 2)):
    hw.tma_scatter4(hw.tensor_map_gather4(x, 64), hw.shared((4, 64), f16), rows)


def operand(rows, columns, dtype=f16, swizzle=32):
    return hw.shared((rows, columns), dtype, swizzle=swizzle)


def multiply(m=64, n=64, k=32, dtype=f16, swizzle=32):
    return hw.wgmma(operand(m, k, dtype, swizzle), operand(n, k, dtype, swizzle).T)


CALLS = [
    # Tensor maps
    (zeros(1, 1, 1, 1, 1, 8), lambda x: hw.tensor_map(x, (1, 1, 1, 1, 1, 8)), "rank 1 to 5"),
    (MATRIX, lambda x: hw.tensor_map(x, (8,)), "given for 1 axes, and there are 2"),
    (zeros(72)[1:], lambda x: hw.tensor_map(x, 8), "address of `x` to be a multiple of 16 bytes"),
    (MATRIX, lambda x: hw.tensor_map(x[:, 3:], (8, 8)), "address of `x` to be a multiple of 16 bytes"),
    (zeros(96, 60), lambda x: hw.tensor_map(x, (8, 8)), "pitch of `x` along axis 0 .* multiple of 16 bytes, got 120"),
    (MATRIX[::-1], lambda x: hw.tensor_map(x, (8, 8)), "positive and below .* got -128"),
    (MATRIX.T, lambda x: hw.tensor_map(x, (8, 8)), "last axis of `x` to be contiguous.* got 64"),
    (zeros(64, 0), lambda x: hw.tensor_map(x, (8, 8)), "cannot be empty, so axis 1 of `x`"),
    (tj.TensorSpec((2**31,), tj.int8), lambda x: hw.tensor_map(x, 16), "32 bits.* got 2147483648"),
    (MATRIX, lambda x: hw.tensor_map(x[hw.block_index() :], (8, 8)), "depends on a value that the kernel computes"),
    (MATRIX, lambda x: hw.tensor_map(x, (257, 8)), "box's extent must be from 1 to 256, got 257"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 4)), "multiple of 16 bytes, got 8"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 64), swizzle=64), "swizzle's 64 bytes, got 128"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 16), swizzle=64), "swizzle's 64 bytes, got 32"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 8), swizzle=16), "swizzle cannot be 16"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 8), l2_promotion=32), "l2_promotion cannot be 32"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 8), element_strides=(9, 1)), "from 1 to 8, got 9"),
    (MATRIX, lambda x: hw.tensor_map(x, (8, 8), element_strides=(1, 2)), "cannot skip along the last axis"),
    (zeros(8, dtype=np.int32), lambda x: hw.tensor_map(x, 8, fill_nan=True), "only floats"),
    (MATRIX, lambda x: hw.tensor_map_im2col(x, 8, 8), "rank 3 to 5"),
    (IMAGE, lambda x: hw.tensor_map_im2col(x, 1025, 8), "pixels must be from 1 to 1024"),
    (IMAGE, lambda x: hw.tensor_map_im2col(x, 8, 264), "channels must be from 1 to 256"),
    (zeros(1, 8, 8, 128), lambda x: hw.tensor_map_im2col(x, 64, 128, swizzle=128), r"128 bytes, got 256 \(128 el"),
    (zeros(1, 8, 8), lambda x: hw.tensor_map_im2col(x, 8, 8, upper=32768), "upper corner .* -32768 to 32767"),
    (IMAGE, lambda x: hw.tensor_map_im2col(x, 8, 8, lower=(0, -129)), "lower corner .* -128 to 127"),
    (IMAGE[None], lambda x: hw.tensor_map_im2col(x, 8, 8, lower=-17), "lower corner .* -16 to 15"),
    (IMAGE, lambda x: hw.tensor_map_im2col(x, 8, 8, upper=-8), "position for the window.* above 8, got 8"),
    (IMAGE, lambda x: hw.tensor_map_im2col(x, 8, 8, stride=9), "stride must be from 1 to 8"),
    (IMAGE, lambda x: hw.tensor_map_gather4(x, 64), "has rank 2"),
    (MATRIX, lambda x: hw.tensor_map_gather4(x, 64, 6), "multiple of 4, got 6"),
    (MATRIX, lambda x: hw.tensor_map_gather4(x, 264), "without a swizzle, tile_width .* 256"),
    (MATRIX, lambda x: hw.tensor_map_gather4(x, 64, tile_stride=32), "tile_stride must be at least 64"),
    (MATRIX, lambda x: hw.tensor_map_gather4(x, 32, tile_stride=48), "row stride of `x`, got 64"),
    (zeros(640), lambda x: hw.tensor_map_gather4(x, 64, rows=11), "must hold all its rows"),
    # Copies
    (MATRIX, lambda x: load(x, (0,)), "rank 2, got 1 coordinates"),
    (MATRIX, lambda x: load(x, (0, 66)), "innermost coordinate on a multiple of 16 bytes, got 66"),
    (zeros(64, 64, dtype=np.int32), lambda x: store(x, (0, 3)), "innermost coordinate .* got 3"),
    (MATRIX, lambda x: load(x, (2**31, 0)), "coordinate must be from -2147483648 to 2147483647"),
    (MATRIX, lambda x: store(x, (-1, 0)), "negative coordinate"),
    (zeros(16, 256, dtype=np.int8)[:, :201], lambda x: store(x), "clips in units of 16 bytes.* got 201"),
    (zeros(16, 256)[:, :203], lambda x: store(x), "clips in units of 16 bytes.* got 406"),
    (zeros(16, 256, dtype=np.float32), lambda x: store(x[:, :202]), "clips in units of 16 bytes.* got 808"),
    (MATRIX, lambda x: load(x, buffer=hw.shared((4, 64), f16)), r"boxes of shape \(8, 64\), which do not fit"),
    (MATRIX, lambda x: load(x, buffer=hw.shared((8, 64), f32)), "has dtype float16 and swizzle 0, but"),
    (MATRIX, lambda x: load(x, buffer=operand(8, 64)), "has float16 and 32"),
    (MATRIX, lambda x: load(x, buffer=hw.shared((64, 8), f16).T), "cannot transpose"),
    (MATRIX, lambda x: load(x, box=(1, 32), buffer=hw.shared((2, 32), f16)[1]), "multiple of 128 bytes.* only 64"),
    (MATRIX, lambda x: gather(x, rows=[0] * 8, width=8), "multiple of 128 bytes.* only 64"),
    (MATRIX, lambda x: load(x, buffer=hw.shared((8, 64), f16, slots=2)), "must be a SharedTile"),
    (MATRIX, lambda x: load(x, multicast=0b100), "in a cluster of 2, a multicast mask must be from 1 to 3, got 4"),
    (MATRIX, lambda x: load(x, multicast=0), "multicast mask must be from 1 to 3, got 0"),
    (MATRIX, lambda x: load(x, cta_group=3), "cta_group cannot be 3"),
    (MATRIX, lambda x: load(x, barrier=hw.barrier().remote(0)), "barrier in the block that receives"),
    (MATRIX, lambda x: load(x, evict="never"), "evict cannot be 'never'"),
    (IMAGE, lambda x: im2col(x, (0, 0, 0, 0), (0,)), "takes 2 filter offsets, got 1"),
    (IMAGE, lambda x: im2col(x, (0, 0, 0, 0), (0, 256)), "filter offset must be from 0 to 255"),
    (IMAGE[None], lambda x: im2col(x, (0,) * 5, (32, 0, 0)), "filter offset must be from 0 to 31"),
    (IMAGE, lambda x: im2col(x, (0, -2, 0, 0), (0, 0)), "starts between the corners.* axis 1, got -2"),
    (IMAGE, lambda x: im2col(x, (0, 0, 8, 0), (0, 0)), "starts between the corners.* axis 2, got 8"),
    (zeros(32, 32, dtype=np.int8), lambda x: reduce(x, "add"), "no add on int8, only on uint32, int32, uint64, fl"),
    (zeros(32, 32, dtype=np.int16), lambda x: reduce(x, "add"), "no add on int16"),
    (zeros(32, 32, dtype=np.float32), lambda x: reduce(x, "max"), "no max on float32"),
    (zeros(32, 32, dtype=np.int32), lambda x: reduce(x, "inc"), "no inc on int32, only on uint32"),
    (MATRIX, lambda x: reduce(x, "mul"), "op cannot be 'mul'"),
    (MATRIX, lambda x: scatter(x, (0, 1, 2, -1)), "negative coordinate"),
    (MATRIX, lambda x: scatter(x, (0, 1, 2)), "list of 4 integer scalars"),
    # Storage
    (None, lambda _: operand(8, 48, swizzle=128), "multiple of the swizzle's 128 bytes, got 96"),
    (None, lambda _: hw.shared(8, f32, slots=2)[2], "from 0 to 1, got 2"),
    (None, lambda _: operand(16, 64)[:, 8:24], "whole panels of 16"),
    (None, lambda _: hw.shared((2, 8, 64), f16)[:, :4], "not contiguous"),
    (None, lambda _: operand(16, 64).split(3), "does not split into 3"),
    (None, lambda _: operand(16, 64, swizzle=128)[4:].load(), "multiple of 1024 bytes.* only 512"),
    (None, lambda _: hw.shared(8, f32).store(tj.zeros(4, f32), 5), r"at \(5,\) does not lie inside"),
    (None, lambda _: hw.shared(8, f32).store(tj.zeros(4, f32)), "is not the whole of"),
    (None, lambda _: hw.barrier(0), "count of arrivals must be from 1 to 1048575"),
    (None, lambda _: hw.barrier(2**20), "count of arrivals must be from 1 to 1048575"),
    (None, lambda _: hw.barrier().expect(2**20), "bytes that a barrier expects must be from 0 to 1048575"),
    (None, lambda _: hw.barrier().wait(2), "parity must be from 0 to 1"),
    (None, lambda _: hw.barrier().remote(2), "rank in this cluster must be from 0 to 1"),
    (None, lambda _: hw.barrier().remote(1).wait(0), "only on its own barriers"),
    (None, lambda _: hw.channel(0), "stages must be from 1"),
    (None, lambda _: hw.channel(2).release(2), "slot of `channel` must be from 0 to 1"),
    # Tensor cores
    (None, lambda _: multiply(m=32), "M is a multiple of 64"),
    (None, lambda _: multiply(n=264), "multiple of 8 up to 256, got 264"),
    (None, lambda _: multiply(n=40, dtype=tj.int8), "multiple of 16 up to 256, got 40"),
    (None, lambda _: hw.wgmma(tj.zeros((64, 8), f16), operand(8, 16)), "multiple of 32 bytes, got 16"),
    (None, lambda _: multiply(dtype=tj.int16), "takes two operands of one of"),
    (None, lambda _: multiply(dtype=f32), "10 bits of mantissa"),
    (None, lambda _: multiply(swizzle=0), "plain rows"),
    (None, lambda _: hw.wgmma(operand(64, 32, tj.int8), operand(32, 32, tj.int8)), "only 16-bit types"),
    (None, lambda _: hw.wgmma(operand(64, 32), operand(16, 32)), r"\(M, K\) and \(K, N\)"),
    (None, lambda _: hw.wgmma(operand(64, 16), operand(16, 16), tj.zeros((64, 16), f16)), "into a float32 tile"),
    (None, lambda _: hw.wgmma(operand(72, 16)[4:68], operand(16, 16)), "multiple of 256 bytes"),
    (None, lambda _: multiply() + 1, "may still be in flight"),
    # Structure
    (None, lambda _: hw.grid(1), "one hw.grid"),
    (None, lambda _: hw.sync("grid"), "cannot be 'grid'"),
    (None, lambda _: hw.asm("mov.b32 $0, $1;", returns=tj.int32), r"mentions \$1"),
    (None, lambda _: hw.asm("", tj.arange(4)), "takes scalars"),
    (None, lambda _: tj.arange(4) + hw.warp_index(), "cannot depend on a thread's or a warp's index"),
    (zeros(128), lambda x: tj.put(x, hw.thread_index(), 1), "cannot depend on a thread's or a warp's index"),
]


def lines_of(*functions):
    return {line for function in functions for *_, line in function.__code__.co_lines()}


@pytest.mark.parametrize(("x", "body", "message"), CALLS, ids=[message for *_, message in CALLS])
def test_a_call_that_breaks_a_rule(x, body, message):
    with pytest.raises(tj.CompileError, match=message) as caught:
        probe.compile(x, body=body, cluster=2)
    assert caught.value.loc.file == __file__
    assert caught.value.loc.line in lines_of(body, load, reduce, store, im2col, gather, scatter, operand, multiply)
    assert caught.value.fix


@pytest.mark.parametrize(
    ("target", "body", "feature"),
    [
        ("sm_90a", gather, "TMA gather4"),
        ("sm_90a", lambda x: gather(x, tj.arange(4)), "TMA gather4"),
        ("sm_90a", scatter, "TMA scatter4"),
        ("sm_120a", scatter, "TMA scatter4"),
        ("sm_120a", lambda x: hw.tma_prefetch(hw.tensor_map_gather4(x, 64), [0] * 5), "prefetch for gather4"),
        ("sm_90a", lambda x: load(x, cta_group=2), "cta_group=2"),
        ("sm_120a", lambda x: load(x, multicast=3), "TMA multicast"),
        ("sm_100a", lambda _: multiply(), "wgmma"),
    ],
)
def test_a_feature_that_the_target_lacks(target, body, feature):
    with pytest.raises(tj.CompileError, match=rf"test_rules.py:\d+: {target} has no {feature}\n.*hw\."):
        probe.compile(MATRIX, body=body, cluster=2, target=target)


def test_pairs_need_an_even_cluster():
    with pytest.raises(tj.CompileError, match="pairs of blocks, and the cluster has 3"):
        probe.compile(MATRIX, body=lambda x: load(x, cta_group=2), cluster=3, target="sm_100a")


KERNELS = []


def refused(message):
    """Registers a kernel that must be refused at its line marked `# here`."""
    return lambda function: KERNELS.append(pytest.param(function, message, id=function.__name__))


@refused("needs a launch shape")
def no_grid(x):
    hw.shared(8, f32)  # here


@refused("with hw.grid has no tj.tiles")
def grid_and_tiles(x):
    hw.grid(1)
    for i in tj.tiles(8, 8):  # here
        x[i] = 1


@refused("cluster must be from 1 to 8, got 16")
def large_cluster(x):
    hw.grid(16, cluster=16)  # here


@refused("multiple of the cluster's 2 blocks, got 9")
def odd_grid(x):
    hw.grid(9, cluster=2)  # here


@refused("may depend only on the arguments")
def grid_from_memory(x):
    hw.grid(x[0])  # here


@refused("stands at the top level")
def declaration_in_a_role(x):
    hw.grid(1)
    with hw.role():
        hw.barrier()  # here


@refused("the roles take 8 warps, and the block has 4")
def roles_beyond_the_block(x):
    hw.grid(1, warps=4)
    with hw.role(8):  # here
        pass


@refused("at most 15 roles")
def too_many_roles(x):
    hw.grid(1)
    for _ in tj.unroll(16):
        with hw.role(1):  # here
            pass


@refused("multiple of 8, got 100")
def uneven_registers(x):
    hw.grid(1)
    with hw.role(registers=100):  # here
        pass


@refused("registers must be from 24 to 256")
def few_registers(x):
    hw.grid(1)
    with hw.role(registers=16):  # here
        pass


@refused("set for a whole warpgroup")
def registers_of_one_warp(x):
    hw.grid(1, warps=8)
    with hw.role(1, registers=40):  # here
        x[0] = 1


@refused("need 65536 registers, and a block of 384 threads has 64512")
def register_budget(x):
    hw.grid(1)
    with hw.role(4, registers=48):
        x[0] = 1
    with hw.role(8, registers=232):  # here
        x[1] = 1


@refused("whole warpgroups .* runs in warps 1 to 4")
def misaligned_warpgroup(x):
    hw.grid(1)
    a = operand(64, 64)
    with hw.role(1):
        pass
    with hw.role(4):
        hw.wgmma(a, a)  # here


@refused("may still be in flight")
def accumulator_used_after_its_loop(x):
    hw.grid(1)
    a, acc = operand(64, 64), tj.zeros((64, 64), f32)
    for _ in range(x.shape[0]):
        acc = hw.wgmma(a, a, acc)
    hw.wgmma_wait()
    x[0] = acc.sum()  # here


@refused("only one runs inside hw.elected")
def tile_in_elected(x):
    hw.grid(1)
    with hw.elected():
        tj.load(x, 0, 8)  # here


@refused("only one runs inside hw.elected")
def sync_in_elected(x):
    hw.grid(1)
    with hw.elected():
        hw.sync()  # here


@refused("only one runs inside hw.elected")
def atomic_in_elected(x):
    hw.grid(1)
    with hw.elected():
        tj.atomic(x, 0, "add", 1)  # here


@refused("cannot stand inside")
def one_thread_among_those_of_each_warp(x):
    hw.grid(1)
    with hw.elected(per_warp=True), hw.elected():  # here
        pass


@refused("cannot depend on a thread's or a warp's index")
def tile_in_some_warps(x):
    hw.grid(1)
    if hw.warp_index() == 1:
        tj.load(x, 0, 8)  # here


@refused("the same threads must run every acquire of `ring`")
def cursor_left_behind(x):
    hw.grid(1)
    ring = hw.channel(2)
    with hw.elected():
        ring.acquire()
    ring.acquire()  # here


@refused("cannot leave hw.role")
def return_from_a_role(x):
    hw.grid(1)
    with hw.role():  # here
        return
    with hw.role():
        x[0] = 1


@refused("cannot leave hw.elected")
def break_out_of_elected(x):
    hw.grid(1)
    for i in range(x.shape[0]):
        with hw.elected():  # here
            break
        x[i] = 1


@refused("needs 262144 bytes of shared memory")
def too_much_shared_memory(x):
    hw.grid(1)
    hw.shared((256, 256), f32).store(0)  # here


@pytest.mark.parametrize(("function", "message"), KERNELS)
def test_a_kernel_that_breaks_a_rule(function, message):
    with pytest.raises(tj.CompileError, match=message) as caught:
        tj.kernel(function).compile(zeros(8, dtype=np.int32))
    assert caught.value.loc.source().endswith("# here")


def test_rules_on_arguments_are_checked_again_on_every_call():
    @tj.kernel
    def launch(x, start, width, blocks):
        hw.grid(blocks, cluster=2)
        buffer = hw.shared((1, 64), f16)
        buffer.store(1)
        hw.fence_proxy()
        hw.sync()
        with hw.elected():
            hw.tma_store(hw.tensor_map(x[:, start : start + width], (1, 64)), buffer, (hw.block_index(), 0))
            hw.tma_commit()
            hw.tma_wait()

    x = zeros(2, 64)
    launch(x, 8, 24, 2)
    for arguments, message in [
        ((9, 24, 2), "address of `x`"),
        ((8, 25, 2), "clips in units of 16 bytes"),
        ((72, 24, 2), "cannot be empty"),
        ((8, 24, 9), "multiple of the cluster's 2 blocks"),
    ]:
        with pytest.raises(tj.ArgumentError, match=rf"{message}.*test_rules.py:\d+"):
            launch(x, *arguments)
    np.testing.assert_array_equal(x, np.tile((np.arange(64) >= 8) & (np.arange(64) < 32), (2, 1)))


def test_a_batch_beyond_the_grid_limit():
    @tj.kernel
    def batched(x):
        _, batch = hw.grid((1, x.shape[0]))
        tj.store(x[batch], 0, tj.zeros(4, f32))

    assert "ctaid.y" in batched.compile(tj.TensorSpec((65535, 4), f32)).ptx
    with pytest.raises(tj.Error, match=r"65535 blocks along its y axis"):
        batched(zeros(65536, 4, dtype=np.float32))


@pytest.mark.parametrize(
    ("x", "body", "message"),
    [
        (MATRIX, lambda x, one: store(x, (-one, 0)), "negative|>= 0"),
        (MATRIX, lambda x, one: load(x, multicast=one << 2), "mask"),
        (IMAGE, lambda x, one: im2col(x, (0, -2 * one, 0, 0), (0, 0)), "starts at -2"),
        (IMAGE, lambda x, one: im2col(x, (0, 0, 0, 0), (256 * one, 0)), "offset"),
        (MATRIX, lambda x, one: hw.barrier().remote(2 * one).arrive(), "rank"),
    ],
)
def test_the_simulator_checks_run_time_values(x, body, message):
    @tj.kernel
    def computed(x, one):
        hw.grid(2, cluster=2, warps=1)
        body(x, one)

    with tj.simulate(), pytest.raises(tj.KernelFault, match=rf"test_rules.py:\d+: .*({message})"):
        computed(x, 1)


def test_reference_points_to_the_simulator():
    with pytest.raises(tj.CompileError, match="runs it in the simulator"):
        probe.reference(MATRIX, body=load)
