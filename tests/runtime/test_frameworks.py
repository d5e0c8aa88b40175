"""PyTorch, CuPy and JAX. Each test is skipped where its framework is not installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from runtime import programs

import tmajit as tj
from tmajit.runtime import frameworks

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def test_torch_tensors_that_cannot_be_used(torch, device):
    add_one, x = tj.kernel(programs.add_one), torch.zeros(8, device=device)
    complex_numbers = torch.zeros(8, dtype=torch.complex64, device=device)
    add_one(complex_numbers.imag, x)
    add_one(torch.nn.Parameter(x.clone()), x)
    freed = x.clone()
    add_one(freed, x)
    freed.untyped_storage().resize_(0)
    bad = [x.to_sparse(), x.to("meta"), complex_numbers, complex_numbers.conj().imag, freed]
    for tensor, message in zip(bad, ["sparse", "meta", "complex64", "negated", "no memory"], strict=True):
        with pytest.raises(tj.ArgumentError, match=message):
            add_one(tensor, x)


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


def test_the_custom_op_example(torch, capsys):
    runpy.run_path(str(EXAMPLES / "torch_custom_op.py"), run_name="__main__")
    assert "gradients match" in capsys.readouterr().out


def test_a_plain_call_under_torch_compile_breaks_the_graph(torch, device):
    kernels = [tj.kernel(programs.add_one) for _ in range(10)]  # more than torch.compile's limit on recompiles

    @torch.compile(backend="aot_eager")
    def compiled(kernel, x):
        y = torch.empty_like(x)
        kernel(x * 2, y, BLOCK=128)
        return y + 1

    for number, kernel in enumerate(kernels * 2):
        assert (compiled(kernel, torch.full((8,), float(number), device=device)) == 2 * number + 2).all()


def test_operators_with_scalars_and_mutation(torch, device):
    affine = tj.kernel(programs.affine)
    functional = tj.torch_op(f"test_{device}::affine", affine, outputs={"y": lambda x, *scalars: torch.empty_like(x)})
    in_place = tj.torch_op(f"test_{device}::affine_", affine, mutates=["y"])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x):
        y = torch.zeros_like(x)
        in_place(x, y, 2.0, negate=True)
        return y + functional(x, shift=3)

    x = torch.arange(8.0, device=device)
    assert torch.equal(compiled(x), 3 - x)
    torch.library.opcheck(functional, (x, 0.5, 2))
    with pytest.raises(tj.ArgumentError, match="writes 'y', which its PyTorch operator does not declare"):
        tj.torch_op(f"test_{device}::undeclared", affine, mutates=["x"])(x, x.clone())
    for name, settings in [("plain", {"mutates": ["y"]}), ("a::b", {}), ("a::b", {"mutates": ["z"]})]:
        with pytest.raises(tj.ArgumentError):
            tj.torch_op(name, affine, **settings)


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
    assert sorted(path.name.partition("-")[0] for path in cold_cache.iterdir()) == ["program", "program", "tuning"]


@pytest.mark.gpu
def test_device_arrays_export_themselves(torch):
    host = np.arange(12).reshape(3, 4).astype(tj.bfloat16.dtype)
    tensor = torch.from_dlpack(tj.to_device(host).T)
    assert tensor.dtype == torch.bfloat16 and tensor.tolist() == host.T.astype(float).tolist()


@pytest.mark.gpu
def test_cupy_arrays_run_on_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    add_one, x = tj.kernel(programs.add_one), cupy.zeros(4096, cupy.float32)
    y = frameworks.empty_like(x, x.shape, tj.float32)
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
    y = frameworks.empty_like(x, x.shape, tj.bfloat16)
    add_one(x, y)
    result = frameworks.as_result(y, x)
    assert isinstance(result, jax.Array) and result.devices() == x.devices() and (result == x + 1).all()
    with pytest.raises(tj.ArgumentError, match="JAX arrays are immutable"):
        add_one(x, x + 1)
    with pytest.raises(tj.ArgumentError, match="being traced by JAX"):
        jax.jit(lambda traced: add_one(traced, y))(x)
