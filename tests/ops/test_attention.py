"""Attention's options and gradients, against the formula in float64 under PyTorch's autograd."""

import math
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import numpy as np
import pytest
from language.philox import philox

import tmajit as tj
from tmajit import ops

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore::tmajit.PerformanceWarning")  # see test_resources.py


@pytest.fixture
def device(run):
    if run.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    with nullcontext() if run.on_gpu else tj.simulate(target=run.target, sms=2):
        yield "cuda" if run.on_gpu else "cpu"


@contextmanager
def determinism(wanted=True):
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape)).to(dtype)


def operands(queries, keys, *, batch=1, heads=(1, 1), dims=(32, 32), dtype=torch.float16):
    """Stored as [batch, length, heads, dim], as models keep them."""
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [normal(batch, *shape, dtype=dtype, seed=seed).transpose(1, 2) for seed, shape in enumerate(shapes)]


def spared(seed, rate, heads, queries, keys):
    words = [np.uint64(each | 1) for each in philox(seed, np.arange(max(heads.stop, queries, keys)))]
    products = words[0][heads, None, None] * words[1][:queries, None] * words[2][:keys] % 2**32
    return torch.from_numpy(products >= int(np.float32(rate) * 2.0**32))


def one_sequence(b, q, k, v, mask, *, causal=False, scale=None, window=None, score=None, dropout=0.0, seed=None):
    (heads, queries, dim), keys = q.shape, k.shape[1]
    k, v = (each.repeat_interleave(heads // len(each), 0) for each in (k, v))
    h, i, j = torch.arange(heads)[:, None, None], torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    left, right = (10**9 if side is None else side for side in window or (None, None))
    visible = (i - left <= j) & (j <= i + (0 if causal else right)) & (mask if mask.dtype == torch.bool else True)
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    scores = (score(scores, b, h, i, j) if score else scores) + (0 if mask.dtype == torch.bool else mask)
    scores = scores.masked_fill(~visible, -math.inf)
    is_empty = (scores == -math.inf).all(2, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(2) * ~is_empty
    if dropout:
        weights = weights * spared(seed, dropout, slice(b * heads, (b + 1) * heads), queries, keys) / (1 - dropout)
    return weights @ v, scores.logsumexp(2).masked_fill(is_empty[..., 0], -math.inf)


def formula(q, k, v, mask=None, *, offsets=None, **options):
    mask = (torch.tensor(True) if mask is None else mask).expand(*q.shape[:3], k.shape[2])
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -math.inf)
    if offsets is None:
        places = [(b, slice(None), slice(None)) for b in range(len(q))]
    else:
        places = [(0, slice(*x), slice(*y)) for x, y in zip(*map(pairwise, offsets), strict=True)]
    out += 0 * q[:0].sum()  # so that an empty batch has gradients
    for number, (b, rows, columns) in enumerate(places):
        parts = q[b, :, rows], k[b, :, columns], v[b, :, columns], mask[b, :, rows, columns]
        out[b, :, rows], lse[b, :, rows] = one_sequence(number, *parts, **options)
    return out, lse


def assert_near(actual, expected, dtype, name):
    """Within a few roundings of the largest element, and of the whole in norm. What is exactly 0 or -inf must be."""
    actual, expected, unit = actual.detach().cpu().double(), expected.detach(), max(torch.finfo(dtype).eps, 2.0**-18)
    is_empty = expected == -math.inf
    assert torch.equal(actual == -math.inf, is_empty), name
    error, expected = (actual - expected)[~is_empty], expected[~is_empty]
    if expected.any():
        assert error.abs().max() <= 3 * unit * expected.abs().max(), name
        assert error.norm() <= 1.5 * unit * expected.norm(), name
    else:
        assert (error.abs() <= 8 * unit).all(), name


def check(device, inputs, *, wanted="qkv", uses=("out",), deterministic=False, theirs=None, **options):
    """`inputs` are q, k, v and perhaps a mask, which is `m` in `wanted`. `theirs` are options for the formula alone."""
    names = "qkvm"[: len(inputs)]
    ours = [x.to(device).detach().requires_grad_(name in wanted) for name, x in zip(names, inputs, strict=True)]
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    wide = [x.detach().requires_grad_(name in wanted) for name, x in zip(names, wide, strict=True)]
    shared = {name: value for name, value in options.items() if name not in ("schedule", "score_args")}
    expected = dict(zip(("out", "lse"), formula(*wide, **shared | (theirs or {})), strict=True))
    if "offsets" in options:
        options["offsets"] = [torch.tensor(each, dtype=torch.int32, device=device) for each in options["offsets"]]

    def gradients_of(results, leaves):
        used, leaves = [results[name] for name in uses], [x for x in leaves if x.requires_grad]
        upstream = [normal(*each.shape, dtype=torch.bfloat16, seed=9).half().to(each) for each in used]
        return torch.autograd.grad(used, leaves, upstream, materialize_grads=True) if wanted else ()

    with determinism(deterministic):
        results = ops.attention(*ours[:3], mask=(*ours, None)[3], return_lse="lse" in uses, **options)
        actual = dict(zip(expected, results if "lse" in uses else [results], strict=False))
        gradients = gradients_of(actual, ours)
    for name, result in actual.items():
        assert_near(result, expected[name], inputs[0].dtype, name)
    for name, gradient, exact in zip(wanted, gradients, gradients_of(expected, wide), strict=True):
        assert_near(gradient, exact, gradient.dtype, f"d{name}")
    return gradients


def capped_alibi(s, b, h, i, j):
    """Not symmetric in any two of its arguments."""
    tanh = tj.tanh if isinstance(s, tj.Tile) else torch.tanh
    return 3 * tanh(s / 2) - abs(i - j - 3) * (h + 2 * b + 1) / 128


def test_everything_at_once(hopper):
    """The quick test of the options. With over 256 keys, the gradients take one pass."""
    inputs = *operands(90, 330, heads=(2, 1), dims=(32, 16)), normal(1, 330)
    options = {"window": (100, 7), "score": capped_alibi, "dropout": 0.25, "seed": 5}
    offsets = [2, 70, 70, 88], [1, 290, 300, 310]
    check("cuda" if hopper.on_gpu else "cpu", inputs, wanted="qkvm", uses=("out", "lse"), offsets=offsets, **options)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("queries", "keys"), [(150, 70), (70, 300), (270, 270), (1, 260), (5, 1)])
def test_gradients(device, queries, keys, causal, deterministic):
    check(device, operands(queries, keys), causal=causal, deterministic=deterministic)


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((64, 64), torch.bfloat16),
        ((128, 128), torch.bfloat16),
        ((256, 256), torch.float16),
        ((192, 128), torch.float16),
        ((80, 96), torch.float16),
        ((20, 7), torch.float16),
        ((40, 24), torch.float32),
        ((144, 16), torch.float32),
    ],
)
def test_widths_and_types(device, dims, dtype, deterministic):
    queries = 20 if dtype == torch.float32 else 140
    check(device, operands(queries, 260, dims=dims, dtype=dtype), causal=True, deterministic=deterministic)


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("batch", "heads", "keys"), [(2, (6, 2), 100), (1, (3, 1), 300), (2, (4, 2), 260)])
def test_grouped_heads(device, batch, heads, keys, deterministic):
    inputs = operands(70, keys, batch=batch, heads=heads)
    gradients = check(device, inputs, causal=True, scale=-0.3, deterministic=deterministic)
    assert all(each.transpose(1, 2).is_contiguous() for each in gradients)


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("window", "causal"), [((63, 0), False), ((1, 64), False), ((None, 5), False), ((5, None), False), ((9, 9), True)]
)
def test_windows(device, window, causal, deterministic):
    for queries, keys in [(200, 330), (330, 260)]:
        check(device, operands(queries, keys), window=window, causal=causal, deterministic=deterministic)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 260), (70, 260), (2, 2, 70, 260), (2, 70, 1), (2, 1, 1, 1), ()])
def test_masks(device, shape, kind):
    mask = normal(*shape, dtype=torch.float32 if len(shape) % 2 else torch.float16)
    inputs = operands(70, 260, batch=2, heads=(2, 1))
    if kind == "bool":
        check(device, (*inputs, mask > -0.5), causal=True)
    else:  # unless it varies along the keys, its gradient is only that of the log-sum-exp
        mask = mask.masked_fill(mask < -0.5, -math.inf)
        check(device, (*inputs, mask.float()), wanted="qkv", uses=("out", "lse"))
        check(device, (*inputs, mask.half()), wanted="m", uses=("out", "lse"))


@pytest.mark.thorough
def test_a_shared_mask_with_unaligned_rows_is_copied_for_tma(hopper):
    inputs, mask = operands(130, 505, heads=(4, 1)), normal(130, 505) > -0.5
    check("cuda" if hopper.on_gpu else "cpu", (*inputs, mask))
    built = ops.attention.kernel.compile(*inputs, mask=mask, target="sm_90a")
    assert "load of mask: TMA" in built.explain()


@pytest.mark.thorough
def test_an_expanded_mask_has_a_deterministic_gradient(device):
    inputs, mask = operands(40, 50, heads=(2, 2)), normal(50)
    check(device, (*inputs, mask.expand(1, 2, 40, 50)), wanted="qm", deterministic=True)
    with pytest.raises(tj.GradientError, match="expand the mask"):
        check(device, (*inputs, mask), wanted="m", deterministic=True)


@pytest.mark.thorough
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_that_a_finite_mask_hides_whole_weighs_its_keys_alike(device, lowest):
    """Its log-sum-exp rounds to the mask's value, from which each weight would be 1."""
    q, k, v = (each.to(device).requires_grad_() for each in operands(8, 16))
    ops.attention(q, k, v, mask=torch.full((8, 16), lowest, device=device)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 8 / 16))


@pytest.mark.thorough
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("queries", [1, 5, 70])
@pytest.mark.parametrize("options", [{"score": capped_alibi, "window": (200, 0)}, {"dropout": 0.5, "seed": 1}])
def test_few_queries_and_a_split_context(device, options, queries, parts):
    inputs = *operands(queries, 300, batch=2, heads=(4, 2)), normal(2, 1, 1, 300) > -1
    check(device, inputs, wanted="", uses=("out", "lse"), schedule=tj.Schedule(split=parts), **options)


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"dropout": 0.1, "seed": 2**64 - 1, "window": (20, 3)}])
def test_packed_sequences_keep_to_themselves(device, options, deterministic):
    offsets = [3, 140, 140, 141, 150, 290], [1, 130, 135, 200, 200, 285]
    inputs = operands(300, 290, heads=(2, 1))
    for x, own in zip(inputs, (offsets[0], offsets[1], offsets[1]), strict=True):
        x[:, :, : own[0]] = x[:, :, own[-1] :] = math.nan
    check(device, inputs, offsets=offsets, uses=("out", "lse"), deterministic=deterministic, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("offsets", [[0, 128, 128, 128, 129, 256, 257, 300], [5, 640, 1600], [300]], ids=str)
def test_every_packed_tile_finds_its_sequence(device, offsets):
    """They end on a tile's edge or just past it, are long enough for a block a tile, or there are none."""
    check(device, operands(offsets[-1], offsets[-1], heads=(1, 1)), offsets=[offsets] * 2, causal=True)


@pytest.mark.thorough
def test_offsets_past_either_end_are_clipped(device):
    inputs, clipped = operands(100, 100), [[0, 40, 100, 100]] * 2
    check(device, inputs, offsets=[[-200, 40, 300, 500]] * 2, theirs={"offsets": clipped}, causal=True)


@pytest.mark.thorough
@pytest.mark.parametrize(("wanted", "uses"), [("q", ["out"]), ("v", ["out"]), ("qk", ["lse"])])
def test_some_of_the_gradients(device, wanted, uses):
    check(device, operands(70, 260), wanted=wanted, uses=uses, causal=True)


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_nothing_to_attend_to(device, batch, queries, keys):
    check(device, operands(queries, keys, batch=batch), causal=True, dropout=0.5, seed=0)


@tj.function
def by_documents(s, b, h, i, j, documents, slopes, gain):
    if b == 1:
        s = s * s * gain
    return tj.where(
        tj.take(documents, i) == tj.take(documents, j), s - tj.take(slopes, h) * tj.log(i - j + 1), -math.inf
    )


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_score_with_arrays_a_branch_and_nan_where_it_is_hidden(device, deterministic):
    documents, slopes = torch.arange(260) // 90, torch.tensor([0.5, 0.125])

    def theirs(s, b, h, i, j):
        s = (s * s * 0.25 if b == 1 else s) - slopes[h] * (i - j + 1).clamp(min=1).log()
        return s.masked_fill(documents[i] != documents[j], -math.inf)

    options = {"score": by_documents, "score_args": (documents.to(device), slopes.to(device), 0.25), "causal": True}
    inputs = operands(260, 260, batch=2, heads=(2, 2))
    check(device, inputs, theirs={"score": theirs}, deterministic=deterministic, **options)


def test_what_a_score_reads_has_no_gradient():
    (q, k, v), slopes = operands(8, 8), torch.ones(1, requires_grad=True)
    with pytest.raises(tj.GradientError, match="score_arg_0"):
        ops.attention(q, k, v, score=lambda s, b, h, i, j, x: s * x[0], score_args=[slopes]).sum().backward()
    for captures in (lambda s, *_: s * slopes, lambda s, b, h, i, j: s * slopes[h], lambda s, *_: s * slopes[0]):
        with pytest.raises(tj.CompileError):
            ops.attention(q, k, v, score=captures)


@pytest.mark.thorough
def test_the_kernel_by_itself_has_a_gradient_and_a_scale_may_be_a_tensor():
    inputs = [each.requires_grad_() for each in operands(20, 30)]
    calls = [
        ops.attention(*inputs, scale=0.5),
        ops.attention.kernel(*inputs, 0.5),
        ops.attention(*inputs, scale=torch.tensor(0.5)),
    ]
    first, *others = (torch.autograd.grad(out.sum(), inputs) for out in calls)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.thorough
def test_deterministic_gradients_use_no_reducing_store_and_repeat(device):
    inputs = [each.to(device).requires_grad_() for each in operands(70, 520, heads=(2, 1))]

    def gradients():
        with nullcontext() if device == "cuda" else tj.simulate(sms=2) as simulation:
            found = torch.autograd.grad(ops.attention(*inputs).sum(), inputs)
        return found, simulation and any(opcode.startswith(("red.", "cp.reduce.")) for opcode in simulation.counts)

    with determinism():
        (first, reduces), (second, _) = gradients(), gradients()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert device == "cuda" or (not reduces and gradients()[1])


@pytest.mark.thorough
def test_hidden_blocks_are_not_computed():
    def dots(**options):
        inputs = [each.requires_grad_() for each in operands(1024, 1024, dims=(16, 16))]
        with tj.simulate(sms=2) as forward:
            out = ops.attention(*inputs, **options)
        with tj.simulate(sms=2) as backward:
            out.sum().backward()
        return np.array([sum(n for name, n in x.counts.items() if "mma_async" in name) for x in (forward, backward)])

    whole = dots()
    assert (dots(causal=True) < 0.7 * whole).all() and (dots(window=(64, 0)) < 0.4 * whole).all()
    assert (dots(offsets=[torch.arange(5) * 256] * 2) < 0.4 * whole).all()


def dropped(rate, seed, device="cpu"):
    q, identity = torch.zeros(2, 2, 128, 16, device=device).half(), torch.eye(128, device=device).half()
    return ops.attention(q, q, identity.expand(2, 2, -1, -1).clone(), dropout=rate, seed=seed).cpu().numpy() == 0


@pytest.mark.thorough
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_as_good_as_independent(rate):
    masks = np.stack([dropped(rate, seed) for seed in (0, 1)]).reshape(8, 128, 128)
    z = (masks - rate) / math.sqrt(rate * (1 - rate))
    rectangles = z[:, ::2, ::2] * z[:, 1::2, ::2] * z[:, ::2, 1::2] * z[:, 1::2, 1::2]
    for terms in (z, z[1:] * z[:-1], z[4:] * z[:4], z[:, 1:] * z[:, :-1], z[..., 1:] * z[..., :-1], rectangles):
        assert abs(terms.mean()) < 4 / math.sqrt(terms.size)
    for lines in (z.reshape(-1, 128), z.mT.reshape(-1, 128)):  # all pairs of rows, and of columns
        correlations = (lines @ lines.T)[np.triu_indices(len(lines), 1)] / math.sqrt(128)
        assert abs(correlations.std() - 1) < 0.03


@pytest.mark.thorough
def test_a_seed_may_be_an_array_or_come_from_pytorch(device):
    assert (dropped(0.5, torch.tensor(2**40 + 1, device=device), device) == dropped(0.5, 2**40 + 1, device)).all()
    masks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        masks.append(dropped(0.5, None, device))
    assert (masks[0] == masks[1]).all() and (masks[0] != masks[2]).any()


Q, OFFSETS = np.zeros((1, 2, 8, 16), np.float16), np.array([0, 8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4}, "`window` is"),
        ({"window": (-1, 0)}, "`window` is"),
        ({"mask": np.ones((3, 8), bool)}, "does not broadcast"),
        ({"mask": np.ones((8, 8), np.int64)}, "`mask` must be bool"),
        ({"score": 1}, "must be a function"),
        ({"score": lambda s, *_: s > 0}, "must return a float tile"),
        ({"score_args": (1.0,)}, "there is none"),
        ({"score": max, "score_args": Q}, "is a tuple of up to 3"),
        ({"dropout": 1.0, "seed": 0}, "less than 1"),
        ({"dropout": math.nan, "seed": 0}, "less than 1"),
        ({"dropout": 0.5}, "needs a `seed`"),
        ({"dropout": 0.5, "seed": OFFSETS}, "needs a `seed`"),
        ({"offsets": OFFSETS}, "is a pair"),
        ({"offsets": (OFFSETS, OFFSETS[:1])}, "must have shape"),
        ({"offsets": (OFFSETS[:0], OFFSETS[:0])}, "G . 1 of them"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(tj.Error, match=message):
        ops.attention(Q, Q, Q, **options)
