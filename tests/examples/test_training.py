import copy
import runpy
from pathlib import Path

import pytest
from ops.against_torch import Trial, randn, torch

pytestmark = pytest.mark.thorough

EXAMPLES = Path(__file__).parents[2] / "examples"
F = torch.nn.functional


def gpt_in_pytorch(model, tokens, targets):
    x = model.words[tokens] + model.positions
    for block in model.blocks:
        q, k, v = block.qkv(block.first_norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + block.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + block.down(F.gelu(block.up(block.second_norm(x)), approximate="tanh"))
    return F.cross_entropy((model.last_norm(x) @ model.words.T).flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(
    ("device", "steps", "width", "layers", "batch", "length", "least_gain", "tolerance"),
    [
        ("cpu", 12, 64, 1, 2, 24, 0.5, 0.002),
        pytest.param("cuda", 200, 128, 2, 16, 128, 2.5, 0.02, marks=pytest.mark.gpu),
    ],
)
def test_a_gpts_loss_follows_pytorchs(device, steps, width, layers, batch, length, least_gain, tolerance):
    from train_gpt import GPT, train

    torch.manual_seed(0)
    model = GPT(width, layers, length).to(device)
    twin, course = copy.deepcopy(model), ((EXAMPLES.parent / "docs" / "language.md").read_bytes(), steps, batch, length)
    ours = list(train(model, model.parameters(), *course))
    theirs = list(train(lambda *batch: gpt_in_pytorch(twin, *batch), twin.parameters(), *course))
    assert ours[-1] < ours[0] - least_gain
    assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize(("tokens", "experts", "k"), [(70, 8, 2), (3, 16, 3)])
def test_an_expert_layer_and_its_gradients(run, tokens, experts, k):
    from expert_layer import expert_layer, in_pytorch

    shapes = {"x": (tokens, 32), "router": (32, experts), "up": (experts, 32, 48), "down": (experts, 48, 32)}
    Trial(run).check(
        lambda **given: expert_layer(**given, k=k),
        lambda **given: in_pytorch(**given, k=k),
        tolerance=2e-2,
        **{name: randn(*shape, dtype=torch.float16, scale=0.5) for name, shape in shapes.items()},
    )


@pytest.mark.parametrize(("name", "ending"), [("expert_layer", "are PyTorch's"), ("train_gpt", "step 1: loss 5.")])
def test_as_a_script(name, ending, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--steps", "2", "--width", "64", "--layers", "1"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert ending in capsys.readouterr().out
