import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
LESSONS = [
    "attention_backward",
    "chunked_scan",
    "cross_entropy",
    "fp8_block_scales",
    "gated_linear_attention",
    "histogram",
    "int4_matmul",
    "latent_decoding",
    "layer_norm",
    "linear_cross_entropy",
    "mixture_of_experts",
    "paged_attention",
    "rotary",
    "top_k_routing",
    "top_p_sampling",
    "two_layer_mlp",
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LESSONS)
def test_lesson_checks_itself_as_a_script(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert " plan\n" in capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.parametrize("name", LESSONS)
def test_lesson_fits_the_least_shared_memory(name, capsys, monkeypatch):
    monkeypatch.setenv("TMAJIT_TARGET", "sm_86")
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "for sm_86" in capsys.readouterr().out
