"""Kernels under JAX's transformations, through its foreign function interface."""

import os

import numpy as np
import pytest
from integrations.differentiable import linear, mapped, product, several
from runtime import programs, whole_programs

import tmajit as tj

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def array(request):
    """Makes small whole numbers on that platform."""
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("needs a JAX with CUDA")

    def made(*shape, dtype=np.float32):
        return jax.device_put((np.arange(np.prod(shape)).reshape(shape) % 5 - 2).astype(dtype), device)

    return made


def assert_equal(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found, expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_values_and_gradients(array, jit):
    def loss(multiply):
        return jit(jax.value_and_grad(lambda a, b: (multiply(a + 1, b) ** 2).sum(), (0, 1)))

    a, b = array(4, 8, dtype=jnp.bfloat16), array(4, 8, dtype=jnp.bfloat16)
    assert_equal(loss(product)(a, b), loss(jnp.multiply)(a, b))


def test_only_what_the_backward_function_reads_is_saved(array):
    a, b = array(4, 8), array(4, 8) + 10
    _, pull_back = jax.vjp(lambda a: product(a, b), a)
    assert_equal(jax.tree.leaves(pull_back), [b])
    assert_equal(pull_back(a), (a * b,))


def test_results_of_every_form_and_a_workspace(array):
    halves, x = tj.kernel(whole_programs.halves), array(8)

    @tj.kernel
    def reversed_sums(x):
        wide, y = tj.allocate(1, tj.float64, fill=1), tj.allocate(x.shape, x.dtype)
        tj.store(y, 0, tj.load(x, 0, 8) + wide[0])
        return y[::-2]

    assert_equal(jax.jit(halves)(x), (-x[1:], jnp.stack([x, -x], 1), x))
    assert_equal(jax.jit(reversed_sums)(x), x[::-2] + 1)


def test_the_gradient_of_an_unused_result_is_none(array):
    x = array(4, 8)
    for index, slope in enumerate((2, 3)):
        assert_equal(jax.jit(jax.grad(lambda x: several(x)[index].sum()))(x), jnp.full_like(x, slope))


@pytest.mark.thorough
def test_vmap_scan_and_checkpoint(array):
    def loss(exp):
        def step(carried, row):
            return carried + jax.checkpoint(exp)(row), None

        return jax.jit(jax.grad(lambda x: jax.lax.scan(step, x[0], x)[0].sum() + jax.vmap(exp)(x).sum()))

    x = array(3, 8)
    np.testing.assert_allclose(loss(lambda x: mapped(x, 0.5))(x), loss(lambda x: jnp.exp(0.5 * x))(x), rtol=1e-5)


def test_numbers_and_changed_state_get_their_own_call(array):
    state, x = {}, array(8)

    def shifted(tile):
        return tile + state["shift"]

    for scale, state["shift"] in [(1.0, 1), (2.0, 1), (2.0, 5)]:
        assert_equal(jax.jit(lambda x: mapped(x, scale, function=shifted))(x), scale * x + state["shift"])


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_state_that_both_passes_read_may_not_change_between_them(array, jit):
    def loss(x):
        for factor in (2.0, 3.0):
            x = linear(x, function=lambda tile: tile * factor)
        return x.sum()

    with pytest.raises(tj.GradientError, match="has changed since the call"):
        jax.grad(jit(loss))(array(8))


def test_symbolic_shapes_are_refused():
    with pytest.raises(tj.ArgumentError, match="symbolic shape"):
        jax.eval_shape(mapped, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))


def test_what_has_no_derivative_raises(array):
    x, centred = array(8), tj.kernel(whole_programs.centred)
    second = jax.grad(lambda x: mapped(x).sum())
    for function in (lambda x: centred(x)[0], lambda x: mapped(x, function=abs), second):
        with pytest.raises(tj.GradientError, match="derivative"):
            jax.grad(lambda x: function(x).sum())(x)
    assert_equal(jax.grad(lambda x: (x * jax.lax.stop_gradient(centred(x)[1])).sum())(x), jnp.full_like(x, x.sum()))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(mapped, (x,), (x,))


def test_calls_that_jax_cannot_hold_are_refused(array):
    x = array(8)
    refused = {
        "writes 'y'": lambda x: tj.kernel(programs.add_one)(x, x + 1),
        "writes 'out'": lambda x: mapped(x, out=x + 1),
        "jax_enable_x64": lambda x: product(x[None], x[None], dtype=tj.float64),
        "one array is a TensorSpec": lambda x: product(x, tj.TensorSpec(8, tj.float32)),
    }
    for message, call in refused.items():
        with pytest.raises(tj.ArgumentError, match=message):
            jax.jit(call)(x)


def test_a_fault_reaches_the_caller(array):
    @tj.kernel
    def positive(x):
        assert x[0] > 0, "the first is not positive"
        return tj.allocate(1, x.dtype, fill=1)

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"KernelFault.*the first is not positive"):
        jax.jit(positive)(array(8)).block_until_ready()


def test_the_simulation_is_that_of_the_trace():
    x = jax.device_put(np.ones(8, np.float32), jax.devices("cpu")[0])
    with tj.simulate() as run:
        jax.jit(lambda x: mapped(x))(x).block_until_ready()
    assert any(opcode.startswith("ex2") for opcode in run.counts)


def test_a_call_on_a_gpu_is_queued_on_xlas_stream(stub):
    from tmajit.integrations.jax import sites
    from tmajit.runtime.arrays import stand_in, xla_ffi

    stub.state.reaches_the_host = True
    site = sites.Site(tj.kernel(whole_programs.centred), [stand_in([8], [1], tj.float32, 0, 0)], {}, [0])
    x, made = np.arange(8, dtype=np.float32), [np.zeros(each.shape, np.float32) for each in site.allocations]
    for _ in range(2):
        site._run(xla_ffi.Buffers([x.ctypes.data], [each.ctypes.data for each in made], 0, 0x90))
    assert any(np.array_equal(each, x - 3.5) for each in made)
    assert {launch.stream for launch in stub.state.launches} == {0x90}
    assert not {"cuStreamSynchronize", "cuCtxSynchronize"} & set(stub.state.calls)


_ON_TWO_DEVICES = """
import jax, jax.numpy as jnp
from integrations.differentiable import product

jax.config.update("jax_num_cpu_devices", 2)
mesh, P = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,)), jax.sharding.PartitionSpec
a, shared = jnp.arange(32.0).reshape(4, 8), jnp.arange(16.0).reshape(2, 8)
for multiply in (product, jnp.multiply):
    sharded = jax.shard_map(multiply, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    gradients = jax.jit(jax.grad(lambda a, b: (sharded(a, b) ** 2).sum(), (0, 1)))(a, shared)
    print([each.tolist() for each in gradients])
"""


@pytest.mark.thorough
def test_shard_map(tmp_path):
    (tmp_path / "sharded.py").write_text(_ON_TWO_DEVICES)
    ours, theirs = programs.output_of(programs.start_python(tmp_path / "sharded.py", JAX_PLATFORMS="cpu")).splitlines()
    assert ours == theirs
