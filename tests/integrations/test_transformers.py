"""`attn_implementation="tmajit"` against `eager`: tiny models with random weights, and small public checkpoints."""

import copy
import importlib
from contextlib import nullcontext
from pathlib import Path

import pytest

import tmajit as tj
from tmajit import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # so that the weights are far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": GROUPED | {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "gpt2": SIZES | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}


@pytest.fixture(autouse=True)
def registered():
    importlib.import_module("tmajit.integrations.transformers")  # too slow to do while tests are collected


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with tj.simulate(sms=2) if request.param == "cpu" else nullcontext():
        yield request.param


def pair(kind, settings, device, auto="AutoModelForCausalLM"):
    """Ours and the eager one, with the same weights."""
    models = []
    for name in ("tmajit", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **settings)
        models.append(getattr(transformers, auto).from_config(config, attn_implementation=name).to(device).eval())
    return models


def batch(device, padding="left", length=12):
    tokens = torch.randint(2, 64, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, {"left": slice(3), "right": slice(-3, None), None: slice(0)}[padding]] = 0
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * max(float(theirs.abs().max()), 1e-2))


def check_step(models, inputs, real):
    """The outputs at the real tokens, and every gradient."""
    outputs = [model(**inputs)[0][real.bool()] for model in models]
    assert_close(*(each.detach() for each in outputs))
    for output in outputs:
        output.sin().mean().backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad)


def test_a_padded_batch_reaches_the_op_as_a_window_and_one_row(device, monkeypatch):
    calls, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *args, **options: calls.append(options) or attention(*args, **options))
    inputs = batch(device)
    with torch.inference_mode():
        outputs = [model(**inputs).logits for model in pair("mistral", DECODERS["mistral"], device)]
    assert_close(*(each[inputs["attention_mask"].bool()] for each in outputs))
    assert [(each["window"], each["mask"].shape) for each in calls] == [((4, 0), (2, 1, 1, 12))] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_training_a_decoder(device, kind, padding):
    inputs = batch(device, padding)
    check_step([model.train() for model in pair(kind, DECODERS[kind], device)], inputs, inputs["attention_mask"])


@pytest.mark.thorough
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generating(device, kind, cache, padding):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    ours, theirs = (
        model.generate(**batch(device, padding, 7), **options) for model in pair(kind, DECODERS[kind], device)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.thorough
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_prompt_in_chunks(device, kind, is_static):
    (ours, theirs), inputs = pair(kind, DECODERS[kind], device), batch(device)
    cache = transformers.StaticCache(ours.config, 20) if is_static else transformers.DynamicCache(config=ours.config)
    with torch.no_grad():
        for start, stop in [(0, 4), (4, 8), (8, 12)]:
            logits = ours(inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop], None, cache).logits
        assert_close(logits, theirs(**inputs).logits[:, 8:])


@pytest.mark.thorough
@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder(device, kind, padding):
    inputs, settings = batch(device, padding), SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 1}
    check_step(pair(kind, settings, device, "AutoModel"), inputs, inputs["attention_mask"])


@pytest.mark.thorough
def test_cross_attention_and_a_learned_position_bias(device):
    settings = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    inputs = batch(device, "right") | {"decoder_input_ids": batch(device, length=5)["input_ids"]}
    check_step(pair("t5", settings, device, "AutoModel"), inputs, torch.ones(2, 5, device=device))


@pytest.mark.thorough
@pytest.mark.parametrize("with_offsets", [False, True])
def test_packed_documents(device, with_offsets):
    inputs = {
        "input_ids": batch(device)["input_ids"][:1],
        "position_ids": torch.tensor([[*range(5), *range(7)]], device=device),
        "use_cache": False,
    }
    if with_offsets:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    check_step(pair("llama", GROUPED, device), inputs, torch.ones(1, 12, device=device))


@pytest.mark.thorough
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3)])
def test_without_a_mask_causal_aligns_top_left(device, queries, keys):
    q, k, v = (torch.randn(1, 2, length, 16, device=device) for length in (queries, keys, keys))
    ours, _ = transformers.AttentionInterface()["tmajit"](torch.nn.Module(), q, k, v, None, is_causal=True)
    assert_close(ours, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2))


@pytest.mark.thorough
def test_dropout_follows_the_seed_and_survives_checkpointing_under_autocast(device):
    model = pair("llama", GROUPED | {"attention_dropout": 0.5}, device)[0].train()
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable()

    def gradient(model, seed):
        torch.manual_seed(seed)
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch(device, "right"), use_cache=False).logits.float().sin().mean()
        model.zero_grad()
        loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad.clone()

    first = gradient(model, 0)
    assert (gradient(checkpointed, 0) - first).norm() < 0.01 * first.norm() < 0.1 * (gradient(model, 1) - first).norm()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_compiled_model_is_one_graph(device, kind):
    torch.compiler.reset()
    (ours, theirs), inputs = pair(kind, DECODERS[kind], device), batch(device)
    ours.compile(fullgraph=True, backend="aot_eager")
    check_step([ours, theirs], inputs | {"use_cache": False}, inputs["attention_mask"])


@pytest.mark.thorough
def test_what_the_op_cannot_do_is_refused():
    with pytest.raises(tj.ArgumentError, match="returning the weights"):
        pair("llama", GROUPED, "cpu")[0](**batch("cpu"), output_attentions=True)
    for kind in ("bloom", "gpt_neo"):
        with pytest.raises(tj.ArgumentError, match="attention of its own"):
            pair(kind, SIZES | {"attention_types": [[["global"], 2]]}, "cpu")
    with pytest.raises(tj.ArgumentError, match="attention of its own"):  # with no mask, its decoder is not causal
        pair("pegasus_x", {"vocab_size": 64, "d_model": 32}, "cpu", "AutoModel")


def rewriting_backend(module, inputs):
    """The backend "tmajit" without Inductor, which takes long on the CPU."""
    importlib.import_module("tmajit.integrations.inductor.backend").rewrite(module, simulates=True)
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
@pytest.mark.parametrize("through", ["attention", "backend"])
def test_a_checkpoint_is_as_close_to_float32_as_with_pytorchs_bfloat16(device, name, auto, through):
    def load(implementation, dtype):
        return getattr(transformers, auto).from_pretrained(name, attn_implementation=implementation, dtype=dtype)

    try:
        tokenizer, exact = transformers.AutoTokenizer.from_pretrained(name), load("sdpa", torch.float32)
    except OSError as error:
        pytest.skip(f"cannot get {name} ({error})")
    if (through, device, auto) == ("backend", "cpu", "AutoModelForCausalLM"):
        pytest.skip("all its products take many minutes to simulate")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [
        "The river froze early that year, and the ferry stayed tied up until March.",
        "Tea is ready.",
    ]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)

    @torch.no_grad()
    def outputs(model):
        """Less their mean, which no softmax sees."""
        found = model.to(device)(**inputs)[0][inputs["attention_mask"].bool()].float()
        return found - found.mean(1, keepdim=True)

    expected = outputs(exact)
    models = [load(each, torch.bfloat16) for each in ("tmajit" if through == "attention" else "sdpa", "sdpa")]
    if through == "backend":
        torch.compiler.reset()
        models[0].compile(backend=rewriting_backend, dynamic=False)
    ours, theirs = ((outputs(model) - expected).norm() for model in models)
    print(f"{name}: relative errors {ours / expected.norm():.4f}, and {theirs / expected.norm():.4f} with sdpa")
    assert ours < 1.25 * theirs


def fine_tuning_losses(device, layers, steps, batch, length):
    """MiniLM learns to fill gaps in the manual under autocast: through the backend, and in PyTorch alone."""
    name, settings = "sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": layers, "add_pooling_layer": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        models = [transformers.AutoModel.from_pretrained(name, **settings).to(device) for _ in range(2)]
    except OSError as error:
        pytest.skip(f"cannot get {name} ({error})")
    text = torch.tensor(tokenizer((Path(__file__).parents[2] / "docs" / "tutorial.md").read_text())["input_ids"])
    words, numbers = text.to(device).unique(return_inverse=True)
    torch.compiler.reset()
    models[0].compile(backend=rewriting_backend, dynamic=False)

    def losses(model):
        table, generator = model.get_input_embeddings().requires_grad_(False).weight, torch.Generator().manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for _ in range(steps):
            targets = numbers[torch.randint(len(text) - length, (batch, 1), generator=generator) + torch.arange(length)]
            tokens = words[targets].index_fill(1, torch.arange(1, length, 4, device=device), tokenizer.mask_token_id)
            with torch.autocast(device, torch.bfloat16):
                hidden = model(tokens).last_hidden_state
            loss = torch.nn.functional.cross_entropy((hidden.float() @ table[words].T).mT, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return [list(losses(model)) for model in models]


@pytest.mark.thorough
def test_fine_tuning_a_checkpoint_follows_pytorchs_loss(device):
    ours, theirs = fine_tuning_losses(device, *((6, 200, 16, 128) if device == "cuda" else (1, 4, 1, 32)))
    assert ours == pytest.approx(theirs, rel=0.02)
