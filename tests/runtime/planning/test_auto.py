import numpy as np
import pytest

import tmajit as tj
from tmajit import ops
from tmajit.passes.model.cycles import time_of
from tmajit.passes.model.sizes import Sizes
from tmajit.runtime.kernel import request_of
from tmajit.runtime.planning.probing import values_of


def matmul(a, b, *, BM=tj.auto, BN=tj.auto, BK=tj.auto):
    c = tj.allocate((a.shape[0], b.shape[1]), tj.float32)
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += tj.load(a, (m, k), (BM, BK)) @ tj.load(b, (k, n), (BK, BN))
        tj.store(c, (m, n), acc)
    return c


def counting_tiles(a, b, *, BM=tj.auto, BN=tj.auto, BK=tj.auto):
    c = tj.allocate((a.shape[0], b.shape[1]), tj.float32)
    for i, j in tj.tiles((tj.cdiv(a.shape[0], BM), tj.cdiv(b.shape[1], BN)), (1, 1)):
        acc = tj.zeros((BM, BN))
        for k in range(tj.cdiv(a.shape[1], BK)):
            acc = tj.dot(tj.load(a, (i * BM, k * BK), (BM, BK)), tj.load(b, (k * BK, j * BN), (BK, BN)), acc)
        tj.store(c, (i * BM, j * BN), acc)
    return c


def call_of(kernel, m, n, k, **options):
    specs = tj.TensorSpec((m, k), tj.bfloat16), tj.TensorSpec((k, n), tj.bfloat16, (1, k))
    return kernel._compile_request(specs, options)[0]


def traced(kernel, *sizes, **options):
    """It compiles nothing."""
    return kernel._variant(call_of(kernel, *sizes, **options)).traced


def chosen(kernel, *sizes, **options):
    return dict(traced(kernel, *sizes, **options).chosen)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("shape", [(3, 72, 1000), (200, 136, 64)])
def test_the_product_is_right_whatever_is_chosen(target, shape):
    (m, n, k), rng, kernel = shape, np.random.default_rng(0), tj.kernel(matmul)
    a, b = (rng.integers(-2, 3, each).astype(tj.bfloat16) for each in ((m, k), (k, n)))
    with tj.simulate(target=target):
        np.testing.assert_array_equal([kernel(a, b), kernel.reference(a, b)], [a.astype(float) @ b.astype(float)] * 2)


@pytest.mark.parametrize("spelling", [matmul, counting_tiles])
def test_tiles_follow_the_sizes(spelling):
    kernel = tj.kernel(spelling)
    large, thin = chosen(kernel, 8192, 8192, 8192), chosen(kernel, 2, 8192, 8192)
    assert large["BM"] * large["BN"] >= 128 * 256
    assert thin["BM"] <= 64
    assert "the loop is split" in traced(kernel, 512, 512, 16384).kernels[0].kernel.attrs["notes"][0]


def test_a_choice_keeps_to_the_options_and_to_what_the_call_fixes():
    kernel = tj.kernel(matmul)
    assert chosen(kernel, 4096, 4096, 4096, BM=tj.auto(16, 64), BK=32).keys() == {"BM", "BN"}
    assert chosen(kernel, 4096, 4096, 4096, BM=tj.auto(16, 64), BK=32)["BM"] == 64


@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (14336, 4096)])
def test_a_stream_of_lengths_needs_at_most_eight_variants(n, k):
    kernel = tj.kernel(matmul)
    lengths = sorted({*range(1, 40), *np.geomspace(40, 4096, 150).astype(int).tolist()})
    assert 3 <= len({id(traced(kernel, m, n, k)) for m in lengths}) <= 8


def test_a_weights_gradient_gets_tiles_for_its_own_widths():
    kernel, shapes = tj.kernel(matmul), [(768, 3072), (2304, 768), (1280, 5120), (3584, 1024)]
    for m, n in shapes:
        specs = tj.TensorSpec((m, 8192), tj.bfloat16, (1, m)), tj.TensorSpec((8192, n), tj.bfloat16)
        contest = kernel._planner(request_of(kernel._compile_request(specs, {})[0])).contest(0)
        (time,) = values_of([contest.ranking[0].cycles], contest.source)
        assert time < 1.03 * contest.field.times(contest.numbers()).min()
        assert all(side % 32 == 0 for side in contest.ranking[0].candidate.constants.values())  # no narrow panels


@pytest.mark.parametrize("index", [None, tj.TensorSpec(32768, tj.int32)], ids=["in order", "gathered"])
def test_large_products_get_large_tiles_where_the_model_cannot_see_what_they_share(index):
    x, w = tj.TensorSpec((32768, 4096), tj.bfloat16), tj.TensorSpec((8, 4096, 4096), tj.bfloat16)
    built = ops.grouped_matmul.kernel.compile(x, w, tj.TensorSpec(9, tj.int32), index, x)
    assert "dot 128x256x64" in built.explain()


def test_the_choice_does_not_depend_on_earlier_calls():
    lengths, first, second = [1, 130, 700, 3000], tj.kernel(matmul), tj.kernel(matmul)
    forward = [chosen(first, m, 2048, 4096) for m in lengths]
    assert forward == [chosen(second, m, 2048, 4096) for m in lengths[::-1]][::-1]


def test_the_launcher_computes_the_times_that_ranked_the_candidates():
    kernel = tj.kernel(matmul)
    call = call_of(kernel, 600, 1280, 8192)
    contest = kernel._planner(request_of(call)).contest(0)
    sizes = Sizes([600, 1280], [8192], *values_of([contest.sizes.kibibytes, contest.sizes.sms], contest.source))
    for candidate, cycles, *_ in contest.ranking:
        time = time_of(candidate.workload, candidate.costs, sizes, candidate.style).cycles
        assert values_of([cycles], contest.source) == [pytest.approx(time, rel=0.01)]


def test_no_cluster_is_chosen_that_has_more_blocks_than_there_are_sms():
    a, b = np.zeros((256, 192), tj.bfloat16), np.zeros((192, 256), tj.bfloat16)
    with tj.simulate(sms=2):
        explanation = tj.kernel(matmul).compile(a, b, BM=128, BN=64, BK=64, target="sm_90a").explain()
    assert not any(f"clusters of {cluster}" in explanation for cluster in ("2x2", "4x1", "1x4", "2x4"))


def test_a_value_that_the_kernel_refuses_is_passed_over():
    @tj.kernel
    def kernel(a, b, *, BM=tj.auto(64, 128, 256)):
        assert BM != 256, "too high"
        return tj.function(matmul)(a, b, BM=BM, BN=128, BK=64)

    assert chosen(kernel, 8192, 8192, 8192) == {"BM": 128}


def test_options_that_are_no_sizes_are_traced_one_by_one():
    @tj.kernel
    def kernel(a, b, *, tile=tj.auto((16, 64), (128, 256))):
        return tj.function(matmul)(a, b, BM=tile[0], BN=tile[1], BK=64)

    assert [chosen(kernel, m, 8192, 4096)["tile"] for m in (4096, 4)] == [(128, 256), (16, 64)]


def test_a_kernel_without_dots_gets_tiles_that_keep_the_memory_busy():
    @tj.kernel
    def double(x, *, BLOCK=tj.auto):
        for i in tj.tiles(x.shape[0], BLOCK):
            tj.store(x, i, 2 * tj.load(x, i, BLOCK))

    assert 1024 <= double.compile(tj.TensorSpec((2**26,), tj.float32)).constants["BLOCK"] <= 16384
    x = np.arange(3000, dtype=np.float32)
    with tj.simulate():
        double(x)
    np.testing.assert_array_equal(x, 2 * np.arange(3000))


def test_explain_shows_the_choice_and_its_rivals():
    specs = tj.TensorSpec((512, 16384), tj.bfloat16), tj.TensorSpec((16384, 512), tj.bfloat16)
    built = tj.kernel(matmul).compile(*specs)
    assert f"Chosen: BM={built.constants['BM']}, BN={built.constants['BN']}" in built.explain()
    assert " parts\n" in built.explain()


@pytest.mark.parametrize("options", [(), ([64, 128],), (None,)])
def test_wrong_options_are_refused(options):
    with pytest.raises(tj.ArgumentError, match="to choose among"):
        tj.auto(*options)


def test_autotuning_times_the_models_best_few(any_gpu):
    a, b = (tj.to_device(np.ones(shape, tj.bfloat16)) for shape in ((24, 128), (128, 64)))
    tuned = tj.autotune(tj.kernel(matmul))
    trials = tuned.tune(a, b, BK=64)
    assert len({repr(trial.options) for trial in trials}) == 8
    assert all(trial.seconds and trial.options["BK"] == 64 for trial in trials)
    np.testing.assert_array_equal(tuned(a, b, BK=64).to_host(), np.full((24, 64), 128))
