"""Drivers of every supported age, and contexts other than the primary one."""

import importlib.util
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from runtime import programs, stub_driver

import tmajit as tj
from tmajit.backends.cuda import driver


def count_sms(y):
    y[0] = tj.num_sms()


@contextmanager
def pushed(context):
    cu = driver.started()
    driver.checked(cu.cuCtxPushCurrent(context), "pushing")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@pytest.mark.parametrize("version", [stub_driver.OLDEST_VERSION, 12070, 13000])
def test_tuning_and_printing_on_drivers_of_each_age(stub, cold_cache, version, capsys):
    stub.state.version = version
    x = tj.to_device(np.ones(1, np.int32))
    with pushed(stub.new_context(0)):
        tj.kernel(programs.noisy)(x)
    tj.autotune(tj.kernel(programs.double), BLOCK=[128, 256])(x)
    assert x.to_host()[0] == 2 and capsys.readouterr().out == "element 0 is 1\n"


def test_the_stub_knows_when_each_of_its_functions_came():
    roots = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
    headers = [path for root in roots for path in Path(root).glob("*/include/cudaTypedefs.h")]
    if not headers:
        pytest.skip("needs cudaTypedefs.h")
    forms = re.findall(r"PFN_(cu\w+?)_v(\d+)\)", headers[0].read_text())
    newer = {(name, int(since)) for name, since in forms if int(since) > stub_driver.OLDEST_VERSION}
    expected = {(name, since) for name, since in newer if hasattr(stub_driver.StubDriver, name)}
    assert {(name.removesuffix("_v2"), since) for name, since in stub_driver.NEWER_FUNCTIONS.items()} == expected


def test_a_green_context_gets_the_launch_and_sizes_its_grid(stub):
    stub.state.version, stub.state.sms = 12040, 8
    green, count, y = stub.new_context(0, sms=2), tj.kernel(count_sms), tj.to_device(np.zeros(1, np.int32))
    for context, stream, sms in [(driver.device(0).context, 0, 8), (green, (green, 0), 2)] * 2:
        with pushed(context):
            for _ in range(2):
                count(y)
                assert stub.state.launches[-1].stream == stream and y.to_host()[0] == sms
    assert stub.state.calls.count("cuModuleLoadData") == 1 and not stub.state.waits

    stub.state.executes = False
    arrays = [tj.to_device(x) for x in programs.matmul_operands(512, 512, 64)]
    with pushed(green):
        tj.kernel(programs.matmul)(*arrays, schedule=tj.Schedule(plan="tuned", cluster=(2, 1)))
    assert stub.state.launches[-1].grid == (2, 1, 1)


def test_all_that_a_call_queues_stays_in_a_green_context(stub, cold_cache):
    stub.state.version = 12040
    green, x = stub.new_context(0, sms=2), tj.to_device(np.ones(1, np.int32))
    with pushed(green):
        tj.autotune(tj.kernel(programs.double), BLOCK=[128, 256])(x)
        tj.kernel(programs.add_one)(*(tj.from_pointer(x.address, 1, tj.int32, stream=each) for each in (0, 0x70)))
        assert {launch.stream for launch in stub.state.launches} == {(green, 0)}
        assert stub.state.waits == [((green, 0), 0x70), (0x70, (green, 0))]
        tj.kernel(programs.double)(tj.to_device(np.ones(1, np.int32), 1))
        assert (stub.state.launches[-1].device, stub.state.launches[-1].stream) == (1, 0)
    assert x.to_host()[0] == 3


def test_the_default_stream_of_any_other_context_is_ordered_with_the_launch(stub):
    other, x = stub.new_context(0), tj.to_device(np.ones(1, np.int32))
    with pushed(other):
        tj.kernel(programs.double)(x)
    assert stub.state.waits == [(0, (other, 0)), ((other, 0), 0)] and x.to_host()[0] == 2


@pytest.mark.gpu
def test_a_real_green_context():
    torch = pytest.importorskip("torch")
    cu, add_one, count = driver.started(), tj.kernel(programs.add_one), tj.kernel(count_sms)
    x, y, sms = torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda"), torch.zeros(1, device="cuda")
    a, b, c = (torch.from_numpy(each).cuda() for each in programs.matmul_operands(1024, 1024, 64))
    expected = a @ b
    add_one(x, y)
    torch.cuda.synchronize()

    device = driver.checked(cu.cuDeviceGet(0), "opening the GPU")
    whole = driver.checked(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM), "asking")
    part = driver.checked(cu.cuDevSmResourceSplitByCount(1, whole, 0, 16), "splitting")[0]
    description = driver.checked(cu.cuDevResourceGenerateDesc([part], 1), "describing")
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = driver.checked(cu.cuGreenCtxCreate(description, device, flags), "creating")
    with pushed(driver.checked(cu.cuCtxFromGreenCtx(green), "converting")):
        for value in (2, 5):  # the second launch is warm, so it would overtake the sleep
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            add_one(x, y)
            assert y.tolist() == [value + 1] * 4096
        count(sms)
        tj.kernel(programs.matmul)(a, b, c, schedule=tj.Schedule(cluster=(2, 1)))
        assert sms.item() == part.sm.smCount < whole.sm.smCount and torch.equal(c, expected)
    driver.checked(cu.cuGreenCtxDestroy(green), "destroying")
    count(sms)
    assert sms.item() == whole.sm.smCount
