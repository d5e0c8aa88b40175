"""The first blocks of the published models of benchmarks/models.py, on tiny inputs, in the simulator."""

import importlib
import os
from pathlib import Path

import pytest

import tmajit as tj

pytest.importorskip("torch")


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("models")


def first_blocks(published):
    kept = ("conv1.", "bn1.", "layer2.0.", "embeddings.", "encoder.layer.0.")
    weights = {name: tensor for name, tensor in published.items() if name.startswith(kept)}
    if "fc.weight" in published:  # the classifier shrinks to the channels that are left
        weights |= {"fc.weight": published["fc.weight"][:64, :128], "fc.bias": published["fc.bias"][:64]}
    return weights


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("name", "size"), [("resnet18", (1, 24)), ("minilm", (2, 12))])
def test_error_in_bfloat16_is_like_pytorchs(models, name, size):
    try:
        published = models.read_weights(name, os.environ.get("TMAJIT_MODEL_WEIGHTS"))
    except OSError as error:
        pytest.skip(f"cannot get {name}; name a folder with {name}.safetensors in TMAJIT_MODEL_WEIGHTS ({error})")
    expected, calls = models.forward_passes(models.MODELS[name], first_blocks(published), size, "cpu")
    with tj.simulate() as simulation:
        errors = {table: models.relative_error(call(), expected) for table, call in calls.items()}
    assert errors["tmajit"] <= models.MOST_ERROR * errors["PyTorch"] < 0.1
    assert any(opcode.startswith("wgmma.mma_async") for opcode in simulation.counts)
