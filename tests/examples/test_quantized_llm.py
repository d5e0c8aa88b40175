"""The example's parts, on a tiny model with random weights."""

import copy

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_the_quantised_model_is_the_one_with_dequantised_weights(format):
    from quantized_llm import QuantizedLinear, perplexity, quantize_blocks

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(3, 50, (1, 12))
    rounded, before = copy.deepcopy(model), perplexity(model, tokens)
    quantize_blocks(model.model.layers, format)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    for name, layer in layers.items():
        rounded.get_submodule(name).weight.data = layer.weights.T.dequantize(torch.bfloat16)
    assert len(layers) == 7
    after = perplexity(model, tokens)
    assert after != before and after == pytest.approx(perplexity(rounded, tokens), rel=0.01)
    written = [each.generate(tokens[:, :4], max_new_tokens=2, do_sample=False) for each in (model, rounded)]
    assert torch.equal(*written)
