"""At the sizes of real models, the library's kernels neither spill nor warn. They are compiled here, and not run."""

import itertools

import numpy as np
import pytest
from harness import BY_WARPS, FEW_SPILLS, ptxas_logs

import tmajit as tj
from tmajit import ops
from tmajit.ops._attention_backward import attention_gradients

pytestmark = [pytest.mark.sampled, pytest.mark.filterwarnings("error::tmajit.PerformanceWarning")]


def array(*shape, dtype=tj.bfloat16):
    return np.empty(shape, dtype)  # its pages are never touched


def product(m, n, k, dtype=tj.bfloat16, **options):
    return lambda: ops.matmul(array(m, k, dtype=dtype), array(n, k, dtype=dtype).T, **options)


def attention(dim, dtype=tj.bfloat16, **options):
    return lambda: ops.attention(*(array(4, 16, 4096, dim, dtype=dtype) for _ in "qkv"), **options)


CALLS = {
    "matmul": product(4096, 4096, 4096),
    "matmul with gelu": product(4096, 4096, 4096, bias=array(4096), activation="gelu"),
    "matmul of one row": product(1, 8192, 8192),
    "matmul in float8": product(4096, 4096, 4096, tj.float8_e4m3fn),
    "matmul in int8": product(4096, 4096, 4096, tj.int8),
    "matmul in float32": product(2048, 2048, 2048, tj.float32),
    "matmul in float64": product(2048, 2048, 2048, tj.float64),
    "grouped": lambda: ops.grouped_matmul(array(8192, 2048), array(8, 2048, 2048), np.arange(9) * 1024),
    "conv": lambda: ops.conv(array(32, 28, 28, 128), array(128, 3, 3, 128), padding=1),
    "stem": lambda: ops.conv(array(32, 224, 224, 3), array(64, 7, 7, 3), stride=2, padding=3),
    **{f"attention {dim}": attention(dim) for dim in (64, 128, 256)},
    **{f"causal attention {dim}": attention(dim, causal=True) for dim in (64, 128, 256)},
    "attention in float32": attention(128, tj.float32),
    "softmax": lambda: ops.softmax(array(1024, 16384)),
    "rms_norm": lambda: ops.rms_norm(array(1024, 8192), array(8192)),
}


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    "target", ["sm_90a", "sm_100a", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("sm_80", "sm_120a"))]
)
@pytest.mark.parametrize("name", CALLS)
def test_an_op_keeps_to_its_registers(name, target, builds):
    with tj.simulate(target=target, sms=132):
        CALLS[name]()
    assert builds and max(built.resources.spill_bytes for built in builds) <= (FEW_SPILLS if target in BY_WARPS else 64)


def soft_cap(s, *_):
    return 30 * tj.tanh(s / 30, approximate=True)


VARIANTS = {
    "plain": {},
    "causal": {"window": (None, 0)},
    "window": {"window": (1023, 0)},
    "score": {"window": (None, 0), "score": soft_cap},
    "dropout": {"window": (None, 0), "dropout": 0.1, "seed": 0},
}
FILLS_TENSOR_MEMORY = ("plain", 256, "sm_100a")
TRAINING = [
    pytest.param(*case, marks=() if case == FILLS_TENSOR_MEMORY else pytest.mark.thorough)
    for case in itertools.product(VARIANTS, [64, 128, 256], ["sm_90a", "sm_100a"])
]


@pytest.mark.parametrize(("name", "dim", "target"), TRAINING)
def test_attentions_training_kernels_stay_on_the_fast_path(name, dim, target):
    options, x = VARIANTS[name], tj.TensorSpec((4, 16, 4096, dim), tj.bfloat16)
    rows, words = tj.TensorSpec(x.shape[:3], tj.float32), tj.TensorSpec((3, 4096), tj.uint32)
    arguments = x, x, x, x, dim**-0.5, rows, None, x, None, x, x, x, None, None, words if "seed" in options else None
    arguments += options.get("dropout"), None, None, None, None, None
    constants = {"window": options.get("window", (None, None)), "score": options.get("score"), "target": target}
    builds = [attention_gradients.compile(*arguments, deterministic=each, **constants) for each in (False, True)]
    for built in (*builds, ops.attention.kernel.compile(x, x, x, for_gradient=True, target=target, **options)):
        assert not any("Performance Loss" in log or "injected" in log for log in ptxas_logs(built))
        for launch in (each for each in built.launches if ": dot " in each.explain()):
            assert "tuned plan" in launch.explain() and "by threads, because" not in launch.explain()
            assert launch.resources.spill_bytes <= 96
