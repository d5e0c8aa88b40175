"""PyTorch, CuPy and JAX. Each test is skipped where its framework is not installed."""

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit import ops


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64", "bool"])
def test_torch_tensors_are_used_in_place(torch, device, dtype):
    x = torch.arange(24, device=device).reshape(4, 6).to(getattr(torch, dtype))
    y = torch.zeros(6, 8, device=device).to(x.dtype)
    tj.kernel(programs.copy)(x.T, y[:, 2:6])
    assert torch.equal(y[:, 2:6].float(), x.T.float()) and not y[:, :2].float().any() and not y[:, 6:].float().any()


@pytest.mark.filterwarnings("ignore:.*(prototype|beta) sta")
def test_torch_tensors_that_cannot_be_used(torch, device):
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    add_one, x = tj.kernel(programs.add_one), torch.zeros(8, device=device)
    complex_numbers = torch.zeros(8, dtype=torch.complex64, device=device)
    freed, shrunk = torch.zeros(16, device=device), torch.zeros(16, device=device)
    views = freed[:8], freed[8:], shrunk[8:], shrunk[::2]
    for tensor in (complex_numbers.imag, torch.nn.Parameter(x.clone()), *views):  # so that each has a warm launch
        add_one(tensor, x.detach())
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(14 * 4)
    refused = {
        "its storage holds": views,
        "sparse or nested": [
            x.to_sparse(),
            x[None].to_sparse_csr(),
            torch.nested.nested_tensor([x, x[2:]]),
            torch.nested.nested_tensor([x, x[2:]], layout=torch.jagged),
        ],
        "meta": [x.to("meta"), x.to("meta")[2:]],
        "complex64": [complex_numbers, complex_numbers.conj()],
        "negated": [complex_numbers.conj().imag],
        "not initialised": [torch.nn.UninitializedParameter()],
        "no memory of its own": [
            FakeTensorMode().from_tensor(x[2:]),
            torch.Tensor._make_wrapper_subclass(Wrapper, (8,), (1,), storage_offset=4, device=device),
            torch._efficientzerotensor(8, device=device)[2:],
        ],
    }
    for message, tensors in refused.items():
        for tensor in tensors:
            for call in (add_one, add_one.reference, ops.copy):
                with pytest.raises(tj.ArgumentError, match=f"argument .(x|src).: .*{message}"):
                    call(tensor, x)


@pytest.mark.filterwarnings("ignore")
def test_torch_jit_trace_is_refused(torch):
    with pytest.raises(tj.ArgumentError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: ops.softmax(x), torch.ones(8))


@pytest.mark.gpu
def test_torch_streams_and_graphs(torch):
    add_one, x, y = tj.kernel(programs.add_one), torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda")
    add_one(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(2)
        add_one(x, y)
    torch.cuda.synchronize()
    assert (y == 3).all()

    matmul, graph = tj.kernel(programs.matmul), torch.cuda.CUDAGraph()
    captured, later = (
        [torch.from_numpy(each).cuda() for each in programs.matmul_operands(seed=seed)] for seed in (0, 1)
    )
    with torch.cuda.graph(graph):
        add_one(x, y)
        matmul(*captured)  # its first call: it is compiled and loaded during the capture
    matmul(*later)
    x.fill_(5)
    graph.replay()
    assert (y == 6).all()
    for a, b, c in (captured, later):
        assert torch.equal(c, a @ b)


def test_a_kernel_that_returns_nothing_breaks_torch_compiles_graph(torch, device):
    kernels = [tj.kernel(programs.add_one) for _ in range(10)]  # more than torch.compile's limit on recompiles

    @torch.compile(backend="aot_eager")
    def compiled(kernel, x):
        y = torch.empty_like(x)
        kernel(x * 2, y, BLOCK=128)
        return y + 1

    for number, kernel in enumerate(kernels * 2):
        assert (compiled(kernel, torch.full((8,), float(number), device=device)) == 2 * number + 2).all()


@pytest.mark.parametrize(
    "call", [tj.kernel(programs.add_one), lambda x, y: ops.softmax(x, out=y)], ids=["kernel", "op"]
)
def test_a_call_reads_each_array_once(torch, device, call):
    looks = []

    class Watched(torch.Tensor):
        def data_ptr(self):
            looks.append(id(self))
            return super().data_ptr()

    x, y = (torch.ones(8, device=device).as_subclass(Watched) for _ in range(2))
    for _ in range(2):
        looks.clear()
        call(x, y)
        assert looks == [id(x), id(y)]


@pytest.mark.gpu
def test_every_rank_of_a_torchrun_job_shares_one_cache(torch, cold_cache, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, torch, tmajit as tj\n"
        "from runtime import programs\n"
        "rank = int(os.environ['RANK'])\n"
        "a, b, c = (torch.from_numpy(each).cuda() for each in programs.matmul_operands(seed=rank))\n"
        "tj.autotune(tj.kernel(programs.matmul), BN=[64, 128])(a, b, c)\n"
        "print(f'rank {rank} {torch.equal(c, a @ b)}')\n"
    )
    local = ["--nproc-per-node=4", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = programs.output_of(programs.start_python("-m", "torch.distributed.run", *local, script))
    assert all(f"rank {rank} True" in output for rank in range(4))
    assert sorted(path.name.partition("-")[0] for path in cold_cache.iterdir() if "launcher" not in path.name) == [
        "program",
        "program",
        "tuning",
    ]


@pytest.mark.gpu
def test_device_arrays_export_themselves(torch):
    host = np.arange(12).reshape(3, 4).astype(tj.bfloat16.dtype)
    tensor = torch.from_dlpack(tj.to_device(host).T)
    assert tensor.dtype == torch.bfloat16 and tensor.tolist() == host.T.astype(float).tolist()


@pytest.mark.gpu
def test_cupy_arrays_run_on_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    add_one, x = tj.kernel(programs.add_one), cupy.zeros(4096, cupy.float32)
    y = ops.softmax(x)
    assert isinstance(y, cupy.ndarray)
    add_one(x, y)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        add_one(x, y)
        graph = stream.end_capture()
        x.fill(5)
        graph.launch(stream)
        assert (y.get() == 6).all()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax_arrays_are_read_but_never_written(platform, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    add_one = tj.kernel(programs.add_one)
    x = jax.device_put(np.arange(64).astype(tj.bfloat16.dtype), jax.devices(platform)[0]) * 2
    y = np.zeros(64, tj.bfloat16) if platform == "cpu" else tj.to_device(np.zeros(64, tj.bfloat16))
    for _ in range(2):
        x = x + 1
        add_one(x, y)
        assert (np.asarray(y) == x + 1).all()
    result = ops.softmax(x * 0)
    assert isinstance(result, jax.Array) and result.devices() == x.devices() and (result == 1 / 64).all()
    with pytest.raises(tj.ArgumentError, match="JAX arrays are immutable"):
        add_one(x, x + 1)
    for transform in (jax.jit, jax.grad, jax.jacfwd, jax.vmap, jax.checkpoint):
        for call in (lambda t: add_one(t.ravel(), x), lambda t: ops.rms_norm(x, x, t.sum())):
            with pytest.raises(tj.ArgumentError, match="being traced by JAX"):
                transform(call)(x)
    x.delete()
    with pytest.raises(tj.ArgumentError, match="deleted or donated"):
        add_one(x, y)
