import os

import gpt2_mlp
import pytest


@pytest.fixture(scope="module")
def weights():
    try:
        return gpt2_mlp.load_weights(os.environ.get("TMAJIT_GPT2_WEIGHTS"))
    except OSError as error:
        pytest.skip(f"cannot get {gpt2_mlp.MODEL}; name its safetensors file in TMAJIT_GPT2_WEIGHTS ({error})")


@pytest.mark.thorough
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_gpt2_mlp_agrees_with_numpy(weights, on_gpu):
    assert gpt2_mlp.relative_error(weights, tokens=1000 if on_gpu else 40, on_gpu=on_gpu) < gpt2_mlp.MOST_ERROR
