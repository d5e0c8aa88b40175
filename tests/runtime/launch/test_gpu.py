"""The driver path: on a stub driver with two GPUs, and where a test needs nothing of the stub, on a real GPU too."""

import gc
import os
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime import programs, stub_driver
from runtime.programs import OnlyDLPack

import tmajit as tj
from tmajit import ops
from tmajit.backends import cuda
from tmajit.backends.cuda import driver
from tmajit.cli import demo_kernels


def floats(size, device=None):
    return tj.to_device(np.arange(size, dtype=np.float32), device)


@pytest.mark.parametrize("schedule", [None, tj.Schedule(cluster=(2, 1))])
def test_matmul_moves_on_to_new_arrays(any_gpu, schedule):
    matmul, kept = tj.kernel(programs.matmul), []
    for seed in range(2):
        a, b, c = programs.matmul_operands(seed=seed)
        kept.append([tj.to_device(each) for each in (a, b, c)])
        matmul(*kept[-1], schedule=schedule)
        np.testing.assert_array_equal(kept[-1][2].to_host(), programs.product(a, b))


def test_im2col_maps_move_on_to_new_arrays(any_gpu):
    conv, kept, generator = tj.kernel(demo_kernels.conv.fn), [], np.random.default_rng(0)
    constants = {"window": (1, 2), "padding": ((0, 0), (1, 0)), "BM": 64, "BN": 64}
    for _ in range(2):
        x, w = (generator.integers(-2, 3, shape).astype(np.float16) for shape in ((2, 3, 5, 64), (64, 2, 64)))
        y = np.zeros((30, 64), np.float16)
        kept.append([tj.to_device(each) for each in (x, w, y)])
        conv(*kept[-1], **constants)
        conv.reference(x, w, y, **constants)
        np.testing.assert_array_equal(kept[-1][2].to_host(), y)


def test_alignment_is_checked_on_every_call(any_gpu):
    add_one, x, y = tj.kernel(programs.add_one), floats(2049), floats(2048)
    for start in (0, 1, 0):
        add_one(x[start : start + 2048], y)
        np.testing.assert_array_equal(y.to_host(), np.arange(2048) + start + 1)


def test_overlap_is_checked_on_every_call(stub, monkeypatch):
    stub.state.executes = False
    add_one, x, groups = tj.kernel(programs.add_one), floats(128), []
    select = add_one._select
    monkeypatch.setattr(
        add_one, "_select", lambda call, *rest: groups.append(call.classes[1].group) or select(call, *rest)
    )
    for start in (64, 32, 28, 32, 4):
        add_one(x[:32], x[start : start + 32])
    assert groups == [1, 0]


def test_scalars_are_passed_by_type_and_bits(any_gpu):
    affine, x, y = tj.kernel(programs.affine), floats(8), floats(8)
    for scale, shift, negate in [(2.0, 1, False), (0.5, 1, False), (0.5, 3, True), (0.5, 2**40, True)]:
        affine(x, y, scale, shift, negate)
        expected = np.arange(8, dtype=np.float32) * scale + np.float32(shift)
        np.testing.assert_array_equal(y.to_host(), -expected if negate else expected)
    for scale in (0.0, -0.0, np.float32(3), 1e300, np.float32(3), 0.0):  # one launcher serves them all
        affine(x[1:2], y[:1], scale, -0.0)
        assert y.to_host()[0].tobytes() == np.float32(np.inf if float(scale) > 3 else scale).tobytes()


def test_a_warm_launch_passes_a_float_in_both_widths(any_gpu):
    both, y = tj.kernel(programs.in_both_widths), tj.to_device(np.zeros(2))
    for number in (0.1, 0.1 + 1e-12, 1e-60):
        both(y, number)
        assert y.to_host().tolist() == [number, np.float32(number)]


def test_a_rebound_global_is_noticed_by_a_warm_launch(any_gpu):
    value = 3

    @tj.kernel
    def fill(x):
        for i in tj.tiles(x.shape[0], 128):
            tj.store(x, i, tj.full((128,), value, tj.float32))

    x = floats(4)
    for value in (3, 3, 5):
        fill(x)
        assert (x.to_host() == value).all()


def test_prints_and_asserts(any_gpu, capsys):
    noisy = tj.kernel(programs.noisy)
    for value in (7, 8):
        noisy(tj.to_device(np.array([value], np.int32)))
        assert capsys.readouterr().out == f"element 0 is {value}\n"
    with pytest.raises(tj.KernelFault, match="no element is negative"):
        noisy(tj.to_device(np.array([-1], np.int32)))


def test_threads_share_a_kernel_and_need_no_context(any_gpu):
    add_one = tj.kernel(programs.add_one)
    pairs = [(tj.to_device(np.full(size, i, np.float32)), floats(size)) for i, size in enumerate([1024, 4096] * 3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add_one, *zip(*pairs, strict=True)))
    for number, (_, y) in enumerate(pairs):
        assert (y.to_host() == number + 1).all()


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize(
    "wrap", [OnlyInterface, OnlyDLPack, lambda x: tj.from_pointer(x.address, 4, "f32", strides=[2])]
)
def test_foreign_arrays_are_used_in_place(any_gpu, wrap):
    x, y = floats(8), floats(8)
    tj.kernel(programs.add_one)(wrap(x[1::2]), wrap(y[::2]))
    assert y.to_host().tolist() == [2, 1, 4, 3, 6, 5, 8, 7]


def test_pointers_are_checked(any_gpu):
    x = floats(8)
    with pytest.raises(tj.ArgumentError, match="not GPU memory"):
        tj.from_pointer(np.zeros(8).ctypes.data, 8, tj.float64)
    with pytest.raises(tj.ArgumentError, match="read-only"):
        tj.kernel(programs.double)(tj.from_pointer(x.address, 8, np.float32, read_only=True))
    with pytest.raises(tj.ArgumentError, match="'x' is on GPU 0 and 'y' is on the host"):
        tj.kernel(programs.add_one)(x, np.zeros(8, np.float32))


def test_running_out_of_memory(any_gpu):
    from tmajit.runtime.arrays.device_array import empty_on_device

    with pytest.raises(tj.DriverError, match=r"out of memory \(while allocating 1,099,511,627,776 bytes"):
        empty_on_device((2**40,), tj.int8, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_has_no_gpu(any_gpu):
    floats(8)
    child = os.fork()
    if child == 0:
        try:
            floats(8)
        except tj.DriverError as error:
            os._exit(0 if "forked after CUDA had started" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_each_call_runs_on_its_arrays_gpu(stub):
    add_one = tj.kernel(programs.add_one)
    with driver.device(0).current():
        for device in (0, 1, 0, 1):
            x, y = floats(256, device), floats(256, device)
            add_one(x, y)
            np.testing.assert_array_equal(y.to_host(), np.arange(256) + 1)
            assert stub.state.launches[-1].device == device and stub.contexts == [0]
        with pytest.raises(tj.ArgumentError, match="'x' is on GPU 0 and 'y' is on GPU 1"):
            add_one(floats(256), y)
    assert stub.contexts == []


def test_the_large_tensor_flag_is_cleared_for_small_tensors_only(stub):
    stub.state.executes = False
    matmul, kept = tj.kernel(programs.matmul), []
    for _ in range(2):  # the second launch is warm
        small, large = tj.to_device(np.zeros((32, 128), np.float16)), tj.to_device(np.zeros((64, 1024), np.float16))
        kept.append([small[:, :64], large, tj.to_device(np.zeros((32, 1024), np.float16))])
        matmul(*kept[-1])
        maps = [
            np.frombuffer(each, np.uint64)[:2].tolist() for each in stub.state.launches[-1].params if len(each) == 128
        ]
        assert dict(maps)[small.address] == 2**64 - 1 - stub_driver.LARGE_FLAG
        assert dict(maps)[large.address] == 2**64 - 1


@pytest.mark.parametrize("version", [stub_driver.OLDEST_VERSION, 12040])
def test_parameters_go_in_one_buffer_if_the_driver_tells_its_layout(stub, version):
    stub.state.version = version
    a, b, c = map(tj.to_device, programs.matmul_operands())
    tj.kernel(programs.matmul)(a, b, c)
    assert (c.to_host() == a.to_host().astype(np.float32) @ b.to_host()).all()
    y = tj.to_device(np.zeros(2))
    tj.kernel(programs.in_both_widths)(y, 0.1)
    assert y.to_host().tolist() == [0.1, np.float32(0.1)]
    assert ("cuFuncGetParamInfo" in stub.state.calls) == (version == 12040)


def test_a_persistent_grid_follows_the_occupancy(stub):
    stub.state.executes, stub.state.sms = False, 7
    matmul, arrays = tj.kernel(programs.matmul), [tj.to_device(x) for x in programs.matmul_operands(512, 512, 64)]
    for cluster, blocks in (((1, 1), 7), ((2, 1), 6)):
        schedule = tj.Schedule(plan="tuned", cluster=cluster)
        matmul(*arrays, schedule=schedule)
        launch = stub.state.launches[-1]
        assert launch.grid == (blocks, 1, 1)
        is_dependent = matmul.compile(*arrays, schedule=schedule).program.dependent_launch
        assert launch.attributes == ({stub_driver.DEPENDENT_LAUNCH: (1, 0, 0)} if is_dependent else {})
    stub.state.blocks_per_sm = 0
    with pytest.raises(tj.DriverError, match="no room"):
        matmul(*arrays, schedule=tj.Schedule(plan="tuned"), BN=128)


def test_an_empty_grid_is_not_launched(stub):
    add_one = tj.kernel(programs.add_one)
    for _ in range(2):
        add_one(floats(0), floats(0))
    assert not stub.state.launches


def test_streams(stub):
    add_one, x, y = tj.kernel(programs.add_one), floats(8), floats(8)

    def on(stream, array):
        return tj.from_pointer(array.address, 8, tj.float32, stream=stream)

    for stream in (0x70, 0, 0x80, 0x70):
        add_one(on(stream, x), y)
        assert stub.state.launches[-1].stream == stream and not stub.state.waits
    add_one(on(0x70, x), OnlyInterface(y, stream=0x80))
    assert stub.state.launches[-1].stream == 0x70 and stub.state.waits == [(0x70, 0x80), (0x80, 0x70)]


def test_an_ops_temporaries_stay_on_the_callers_stream(stub):
    image, w = tj.to_device(np.ones((1, 8, 8, 3), np.float16)), tj.to_device(np.ones((32, 3, 3, 3), np.float16))
    y = ops.conv(tj.from_pointer(image.address, image.shape, image.dtype, stream=0x70), w)
    assert [launch.stream for launch in stub.state.launches] == [0x70] * 3
    assert (y.to_host() == 27).all()


def test_an_array_may_be_freed_while_a_graph_is_captured(stub):
    x = tj.to_device(np.zeros(1, np.int32))
    address = x.address
    stub.state.capturing.add(0x70)
    del x
    assert address not in stub.allocations and stub.state.capture_mode == 0


def test_calls_that_must_wait_cannot_be_captured(stub):
    x = tj.to_device(np.zeros(1, np.int32))
    stub.state.capturing.add(0x70)
    with pytest.raises(tj.ArgumentError, match="cannot be captured in a CUDA graph: it has a print"):
        tj.kernel(programs.noisy)(tj.from_pointer(x.address, 1, tj.int32, stream=0x70))
    assert not stub.state.launches


def test_a_warm_launch_asks_the_driver_for_little(stub):
    stub.state.executes = False
    matmul, arrays = tj.kernel(programs.matmul), [tj.to_device(x) for x in programs.matmul_operands()]
    with driver.device(0).current():
        matmul(*arrays)
        gc.collect()
        stub.state.calls.clear()
        matmul(*arrays)
        maps = 4  # one for each tensor, and one for the last rows of `a`
        assert stub.state.calls == ["cuCtxGetCurrent", *["cuTensorMapEncodeTiled"] * maps, "cuLaunchKernelEx"]


def test_launches_keep_no_array_and_leave_memory_flat(stub):
    stub.state.executes = False
    double, x = tj.kernel(programs.double), floats(4096)

    def memory_after(rounds):
        for step in range(rounds):
            double(x[4 * step :][:64])
            double(x[: 4 * step + 4])
            double(x[: 4 * step + 2048])
        stub.state.launches.clear()
        stub.state.calls.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(1)
    tracemalloc.start()
    try:
        before = memory_after(150)
        assert memory_after(500) - before < 50_000
    finally:
        tracemalloc.stop()
    allocation, address = weakref.ref(x._array.owner), x.address
    x = None
    assert allocation() is None and address not in stub.allocations


def test_no_device(stub):
    stub.state.capabilities = []
    assert not cuda.available()
    with pytest.raises(tj.DriverError, match="sees no GPU"):
        floats(8)


def test_an_unsupported_gpu(stub):
    stub.state.capabilities = [(7, 5)]
    assert not cuda.available()
    with pytest.raises(tj.DriverError, match=r"compute capability 7\.5, and tmajit needs 8\.0 or more"):
        tj.kernel(programs.double)(floats(8))


@pytest.mark.parametrize(
    ("capability", "forced", "target"),
    [
        ((8, 0), "", "sm_80"),
        ((8, 7), "", "sm_86"),
        ((8, 9), "", "sm_89"),
        ((11, 0), "", "sm_89"),
        ((12, 1), "", "sm_121a"),
        ((9, 0), "sm_80", "sm_80"),
    ],
)
def test_a_card_is_recognised(stub, monkeypatch, capability, forced, target):
    monkeypatch.setenv("TMAJIT_TARGET", forced)
    stub.state.capabilities = [capability]
    assert tj.kernel(programs.double).compile(floats(8)).target == target


@pytest.mark.parametrize(("forced", "message"), [("sm_120a", "cannot run code for"), ("a100", "no such target")])
def test_a_forced_target_that_will_not_do(stub, monkeypatch, forced, message):
    monkeypatch.setenv("TMAJIT_TARGET", forced)
    with pytest.raises(tj.Error, match=f"(?s){message}.*Fix"):
        tj.kernel(programs.double)(floats(8))


def test_a_target_other_than_the_gpus(stub):
    with pytest.raises(tj.ArgumentError, match="target='sm_100a', but the arrays are on GPU 0"):
        tj.kernel(programs.double)(floats(8), target="sm_100a")


def test_a_driver_too_old_for_the_ptx(stub):
    stub.state.version = 12000
    with pytest.raises(tj.DriverError, match=r"(?s)supports CUDA 12\.0, which is too old.*CUDA 12\.\d or newer"):
        tj.kernel(programs.double)(floats(8))


def test_driver_failures_are_explained(stub):
    double, x = tj.kernel(programs.double), floats(8)
    stub.state.failures = {"cuModuleLoadData": stub_driver.INVALID_PTX}
    with pytest.raises(tj.DriverError, match="the stub's complaint"):
        double(x)
    stub.state.failures = {"cuLaunchKernelEx": stub_driver.ILLEGAL_ADDRESS}
    with pytest.raises(tj.KernelFault, match="used an illegal address"):
        double(x)


def test_a_failed_launch_does_not_leave_stale_addresses(stub):
    double, x, y = tj.kernel(programs.double), floats(8), floats(8)
    double(x)
    stub.state.failures = {"cuLaunchKernelEx": stub_driver.UNKNOWN}
    with pytest.raises(tj.DriverError):
        double(y)
    stub.state.failures = {}
    double(x)
    assert x.to_host()[1] == 4 and y.to_host()[1] == 1
