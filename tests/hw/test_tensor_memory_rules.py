"""Each rule of tensor memory and tcgen05 gets an error with the user's line, while compiling or in the simulator."""

import inspect

import numpy as np
import pytest

import tmajit as tj
from tmajit import hw

f16, f32, fp8 = tj.float16, tj.float32, tj.float8_e4m3fn


@tj.kernel
def probe(*, body, cluster=2, warps=None):
    hw.grid(cluster, cluster=cluster, warps=warps)
    body()


def tile(rows=128, columns=32, dtype=f32, **options):
    return hw.TMemTile(dtype, rows, columns, **options)


def multiply(m=128, n=32, k=32, dtype=f16, a=None, b=None, acc=None, swizzle=32, **options):
    a = a or hw.shared((m, k), dtype, swizzle=swizzle)
    b = b or hw.shared((n, k), dtype, swizzle=swizzle).T
    acc = acc or tile(128, n * options.get("cta_group", 1), tj.int32 if dtype is tj.int8 else f32)
    with hw.elected():
        hw.tcgen05_mma(a, b, acc, **options)


def elected(call, *args, **options):
    with hw.elected():
        call(*args, **options)


def in_role(call, *sizes):
    for warps in sizes[:-1]:
        with hw.role(warps):
            pass
    with hw.role(sizes[-1]):
        call()


def dot():
    tj.dot(tj.zeros((128, 16), f16), tj.zeros((16, 16), f16))


def use_after_release():
    memory = tile()
    hw.tmem_release()
    memory.load_async()


def unpaired_load():
    ring = hw.channel(2, pair="operands")
    ring.barrier(0).wait(0)


CALLS = [
    (lambda: tile(96), "BM is a multiple of 64, got 96"),
    (lambda: tile(128, 12), "BN is a multiple of 8, got 12"),
    (lambda: tile(dtype=tj.float64), "8, 16 or 32 bits, got float64"),
    (lambda: tile(dtype=tj.bool_), "8, 16 or 32 bits, got bool"),
    (lambda: tile(256, 264), "takes 528 columns, and tensor memory has 512"),
    (lambda: tile(128, 256, slots=3), "takes 768 columns"),
    (lambda: (tile(128, 256), tile(128, 256), tile()), "needs 544 columns of tensor memory"),
    (lambda: hw.tmem_allocate(1024), "from 1 to 512, got 1024"),
    (lambda: in_role(tile, 4), "allocation of tensor memory stands at the top level"),
    (lambda: in_role(hw.tmem_release, 4), "tmem_release stands at the top level"),
    (lambda: tile(tmem_addr=0).load_async(), "the kernel allocates none"),
    (lambda: tile(tmem_addr=1.5), "address must be an integer"),
    (use_after_release, "after hw.tmem_release"),
    (lambda: (tile(), hw.tmem_release(), hw.tmem_release()), "after hw.tmem_release"),
    (lambda: tile()[1], "with 1 slots, an index into tensor memory must be from 0 to 0, got 1"),
    (lambda: tile(slots=3)[2][1], "must be from 0 to 0, got 1"),
    (lambda: tile().offset(2), "m-tile's number must be from 0 to 1, got 2"),
    # Loads and stores
    (lambda: tile().load_async(256), "num_threads is 256, and 128 threads run this"),
    (lambda: in_role(tile().load_async, 2), "by 128 or 256 threads, and 64 run this"),
    (lambda: in_role(tile().load_async, 1, 4), "access to tensor memory needs whole warpgroups.* warps 1 to 4"),
    (lambda: (tile().store_async(0), in_role(lambda: None, 4, 4)), "later roles bring the block to 256"),
    (lambda: elected(tile().store_async, 0), "takes several threads"),
    (lambda: elected(hw.tmem_wait_load), "takes several threads"),
    (lambda: tile().store_async(tj.zeros((128, 40), f32)), "does not fill"),
    (lambda: tile().store_async(tj.zeros((128, 40), f32), src_offset=9), "from 0 to 8, got 9"),
    (lambda: tile().store_async(0, src_offset=0), "picks 32 columns of a 2-D tile"),
    (lambda: tile().store_async([0] * 33), "each thread writes 32 values.* got 33"),
    (lambda: tile().store_async([0] * 33, src_offset=2), "each thread writes 32 values"),
    (lambda: tile().store_async([tj.arange(4)] * 32), "holds scalars"),
    (lambda: tile().store_async([0] * 32, layout="stmatrix"), "layout of a store cannot be"),
    (lambda: tile().store_async(tj.zeros((128, 32), f32) + hw.thread_index()), "cannot depend on a thread's"),
    (lambda: tile().load_st_matrix_chunk(tj.zeros((128, 32), f16)), "a tile of that dtype and shape"),
    (lambda: tile().load_st_matrix_chunk(tj.zeros((128, 32), f32), 128, 2, 3), "from 1 to 2, got 3"),
    (lambda: tile().load_st_matrix_chunk(tj.zeros((128, 32), f32)), "returns the new one, and nothing uses it"),
    # MMAs
    (lambda: hw.tcgen05_mma(None, None, None), "one thread issues hw.tcgen05_mma"),
    (lambda: hw.tcgen05_commit(hw.barrier()), "one thread issues hw.tcgen05_commit"),
    (lambda: multiply(acc=hw.shared((128, 32), f32)), "acc must be a TMemTile"),
    (lambda: multiply(b=tile(dtype=f16)), "b must be a SharedTile"),
    (lambda: multiply(a=tile(128, 64, f16)), r"shapes \(M, K\) and \(K, N\)"),
    (lambda: multiply(a=tile(dtype=tj.bfloat16)), "got bfloat16 and float16"),
    (lambda: multiply(dtype=f32), "10 bits of mantissa"),
    (lambda: multiply(k=8, swizzle=0), "K spans a multiple of 32 bytes, got 16"),
    (lambda: multiply(swizzle=0), "cannot read the plain rows"),
    (lambda: multiply(dtype=f32, b=hw.shared((32, 32), f32, swizzle=32), precision="tf32"), "only 8-bit and 16-bit"),
    (lambda: multiply(m=32), "M is a multiple of 64, got 32"),
    (lambda: multiply(m=192, cta_group=2), "each block's M is a multiple of 128"),
    (lambda: multiply(n=264), "N is a multiple of 8 up to 256, got 264"),
    (lambda: multiply(n=136, cta_group=2), "multiple of 16 up to 256, got 272 over both blocks"),
    (lambda: multiply(n=24, dtype=tj.int8), "N on integers is a multiple of 16"),
    (lambda: multiply(n=24, a=tile(dtype=f16), cta_group=2), "N with a in tensor memory is a multiple of 32"),
    (lambda: multiply(acc=tile(dtype=f16)), r"into a float32 tile of shape \(128, 32\)"),
    (lambda: multiply(accumulate=1), "accumulate is a bool"),
    (lambda: multiply(cta_group=3), "cta_group cannot be"),
    (lambda: (multiply(), multiply(cta_group=2)), "one cta_group, and an earlier one has 1"),
    (lambda: (multiply(cta_group=2), dot()), "tj.dot's is 1"),
    (lambda: in_role(dot, 1, 4), "this dot needs whole warpgroups"),
    (lambda: elected(hw.tcgen05_commit, hw.barrier(), multicast=4), "from 1 to 3, got 4"),
    (lambda: elected(hw.tcgen05_commit, hw.barrier().remote(1), multicast=3), "names its blocks by the mask"),
    (lambda: hw.tcgen05_fence("between"), "fence's place cannot be"),
    # Channels
    (lambda: hw.channel(2, pair="both"), "pair cannot be"),
    (lambda: hw.channel(2, pair="results", cluster=True), "no cluster=True"),
    (lambda: hw.channel(2).publish(0, 16, by="commit"), "a commit brings no bytes"),
    (lambda: hw.channel(2, pair="results").release(0, by="thread"), "release of a pair's results, by cannot be"),
    (lambda: hw.channel(2, pair="operands").publish(0, by="threads"), "publish of a pair's operands, by cannot be"),
    (unpaired_load, "only on its own barriers"),
]


def lines_of(*functions):
    sources = map(inspect.getsourcelines, functions)
    return {first + offset for lines, first in sources for offset in range(len(lines))}


@pytest.mark.parametrize(("body", "message"), CALLS, ids=[message for _, message in CALLS])
def test_a_call_that_breaks_a_rule(body, message):
    with pytest.raises(tj.CompileError, match=message) as caught:
        probe.compile(body=body, target="sm_100a")
    assert caught.value.loc.file == __file__ and caught.value.fix
    assert caught.value.loc.line in lines_of(body, tile, multiply, elected, in_role, dot)


@pytest.mark.parametrize("body", [lambda: multiply(cta_group=2), lambda: hw.channel(2, pair="results")])
def test_pairs_need_a_cluster(body):
    with pytest.raises(tj.CompileError, match="cluster"):
        probe.compile(body=body, cluster=1, target="sm_100a")


@pytest.mark.parametrize("target", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize(
    "body",
    [
        tile,
        multiply,
        hw.tmem_wait_load,
        hw.tmem_wait_store,
        hw.tmem_release,
        lambda: hw.tmem_allocate(32),
        lambda: tile(tmem_addr=0).store_async(0),
        lambda: tile(tmem_addr=0).load_async_with_st_matrix_layout(),
        lambda: hw.tcgen05_fence("before"),
        lambda: elected(hw.tcgen05_commit, hw.barrier()),
        lambda: hw.channel(1).release(0, by="commit"),
    ],
)
def test_a_target_without_tensor_memory(target, body):
    message = rf"_rules.py:\d+: {target} has no tensor memory or tcgen05[\s\S]*compile for sm_100a, sm_103a"
    with pytest.raises(tj.CompileError, match=message):
        probe.compile(body=body, target=target)


def test_sm_103a_multiplies_no_integers():
    with pytest.raises(tj.CompileError, match=r"sm_103a has no tcgen05_mma on integers[\s\S]*compile for sm_100a, or"):
        probe.compile(body=lambda: multiply(dtype=tj.int8), target="sm_103a")


@tj.kernel
def with_step_left_out(y, *, mistake=None):
    hw.grid(1)
    left, acc, right, done = tile(128, 16, f16), tile(128, 16), hw.shared((16, 16), f16, swizzle=32), hw.barrier()
    left.store_async(1)
    right.store(2)
    hw.fence_proxy()
    if mistake != "wait for the store":
        hw.tmem_wait_store()
    if mistake != "fence before":
        hw.tcgen05_fence("before")
    hw.sync()
    with hw.elected():
        hw.tcgen05_fence("after")
        hw.tcgen05_mma(left, right, acc, accumulate=False)
        hw.tcgen05_commit(done)
    if mistake != "wait for the commit":
        done.wait(0)
    if mistake != "fence after":
        hw.tcgen05_fence("after")
    shift = {"quadrant": 32 << 16, "columns": 16}.get(mistake, 0)
    tj.store(y, (0, 0), tile(128, 16, tmem_addr=acc.tmem_addr + shift).load_async())
    if mistake != "wait for the load":
        hw.tmem_wait_load()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ("wait for the store", tj.RaceError, "tcgen05.st"),
        ("fence before", tj.RaceError, "fence"),
        ("wait for the commit", tj.RaceError, "tcgen05.mma"),
        ("fence after", tj.RaceError, "fence"),
        ("wait for the load", tj.RaceError, "tcgen05.ld"),
        ("quadrant", tj.KernelFault, "wrong quadrant"),
        ("columns", tj.KernelFault, "not all allocated"),
    ],
)
def test_the_simulator_reports(mistake, error, message):
    with tj.simulate(target="sm_100a"), pytest.raises(error, match=message) as caught:
        with_step_left_out(np.zeros((128, 16), np.float32), mistake=mistake)
    assert "test_tensor_memory_rules.py" in str(caught.value)


def test_with_every_step_it_runs(blackwell):
    y = np.zeros((128, 16), np.float32)
    blackwell(with_step_left_out, y)
    assert (y == 32).all()
