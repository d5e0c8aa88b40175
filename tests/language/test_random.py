"""`tj.random` against Random123's known answers, and against Philox written again in numpy."""

import math

import numpy as np
import pytest
from language.philox import philox
from language.support import refused

import tmajit as tj

# The lines for philox4x32 with 10 rounds in Random123's `kat_vectors`: the counter, the key, the result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def of_counters(seed, counters):
    wide = counters.astype(np.uint64)
    return philox(seed, wide % 2**32, wide >> 32)


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_known_answers(run, line):
    @tj.kernel
    def kernel(counter, seed, y):
        tj.store(y, 0, tj.stack(tj.random.words(seed[0], [counter[word] for word in tj.unroll(4)])))

    numbers = np.array([int(word, 16) for word in line.split()], np.uint32)
    counter, seed, expected = numbers[:4], numbers[4:6].view(np.uint64), numbers[6:]
    np.testing.assert_array_equal(philox(int(seed[0]), *counter), expected)
    for call in (lambda *args: run(kernel, *args), kernel.reference):
        y = np.zeros(4, np.uint32)
        call(counter, seed, y)
        np.testing.assert_array_equal(y, expected)


@tj.kernel
def fill(y, seed, first, *, draw, BLOCK=256):
    for i in tj.tiles(y.shape[0], BLOCK):
        tj.store(y, i, draw(seed, first + i + tj.arange(BLOCK)))


@pytest.mark.parametrize(("seed", "first", "block"), [(0, 0, 32), (-5, 2**32 - 100, 100), (2**62 + 3, -7, 1024)])
def test_bits_depend_on_seed_and_counter_alone(run, seed, first, block):
    for call in (lambda *args, **more: run(fill, *args, **more), fill.reference):
        y = np.zeros(300, np.uint32)
        call(y, seed, first, draw=tj.random.bits, BLOCK=block)
        np.testing.assert_array_equal(y, of_counters(seed, first + np.arange(300))[0])


def test_a_counter_counts_by_its_value_and_not_its_type(run):
    @tj.kernel
    def kernel(x, y):
        counters = tj.load(x, 0, 8)
        tj.store(y[0], 0, tj.random.bits(2**64 - 1, counters))
        tj.store(y[1], 0, tj.random.bits(-1, counters.astype(tj.int8)))
        tj.store(y[2], 0, tj.random.bits(-1, counters * 2**30))

    x, y = np.arange(-3, 5, dtype=np.int32), np.zeros((3, 8), np.uint32)
    run(kernel, x, y)
    np.testing.assert_array_equal(y, of_counters(-1, np.outer([1, 1, 2**30], x))[0])


def test_seeds_and_words_broadcast(run):
    @tj.kernel
    def kernel(seeds, y):
        rows = tj.arange(5)[:, None]
        tj.store(y, (0, 0), tj.random.bits(tj.load(seeds, 0, 5)[:, None], (tj.arange(40), rows, 9)))

    seeds, y = np.array([1, 2, 2**40, -1, 1]), np.zeros((5, 40), np.uint32)
    run(kernel, seeds, y)
    np.testing.assert_array_equal(y, [philox(int(seed), np.arange(40), row, 9)[0] for row, seed in enumerate(seeds)])


def distance_from(cdf, samples):
    """Kolmogorov and Smirnov's, scaled so that one true sample in a thousand exceeds 1.95."""
    levels = np.array([cdf(x) for x in np.sort(samples)])
    return np.abs(levels - np.arange(len(samples)) / len(samples)).max() * math.sqrt(len(samples))


def test_uniform(run):
    y = np.zeros(4096, np.float32)
    run(fill, y, 7, 0, draw=tj.random.uniform, BLOCK=2048)
    np.testing.assert_array_equal(y, (of_counters(7, np.arange(4096))[0] >> 8) / 2**24)
    assert distance_from(lambda x: x, y) < 1.95


def test_normal(run):
    y = np.zeros(4096, np.float32)
    run(fill, y, 7, 0, draw=tj.random.normal, BLOCK=1024)
    first, second, _, _ = of_counters(7, np.arange(4096))
    radius = np.sqrt(-2 * np.log((first + 0.5) / 2**32))
    np.testing.assert_allclose(y, radius * np.cos(2 * np.pi * (second >> 8) / 2**24), atol=1e-5)
    assert distance_from(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2, y) < 1.95


def test_the_four_words_share_their_rounds(hopper):
    @tj.kernel
    def kernel(y, seed):
        for position, word in enumerate(tj.random.words(seed, tj.arange(32))):
            tj.store(y[position], 0, word)

    y = np.zeros((4, 32), np.uint32)
    hopper(kernel, y, 3)
    np.testing.assert_array_equal(y, philox(3, np.arange(32)))
    assert hopper.built.ptx.count("mul.wide.u32 wide") <= 20


def test_dropout_beside_dots_takes_one_block_for_eight_elements(run):
    @tj.kernel
    def kernel(q, k, v, y, seed):
        scores = tj.load(q, (0, 0), (64, 32)) @ tj.load(k, (0, 0), (32, 64))
        words = tj.random.words(seed, (tj.arange(8), tj.arange(64)[:, None]))
        draws = tj.concatenate([half for word in words for half in (word >> 16, word & 0xFFFF)], 1)
        tj.store(y, (0, 0), tj.where(draws >= 2**14, scores, 0).astype(v.dtype) @ tj.load(v, (0, 0), (64, 32)))

    rng, y = np.random.default_rng(0), np.zeros((64, 32), np.float32)
    q, k, v = (rng.integers(-2, 3, shape) for shape in [(64, 32), (32, 64), (64, 32)])
    run(kernel, *(x.astype(np.float16) for x in (q, k, v)), y, 5)
    words = philox(5, np.arange(8), np.arange(64)[:, None])
    draws = np.concatenate([half for word in words for half in (word >> 16, word & 0xFFFF)], 1)
    np.testing.assert_array_equal(y, np.where(draws >= 2**14, q @ k, 0) @ v)
    blocks = 64 * 64 // 128 // 8
    assert 0 < run.built.ptx.count("mul.wide.u32 wide") <= 20 * blocks


MISUSES = {
    "a seed must be an integer, got 1.5": lambda t: tj.random.bits(1.5, tj.arange(4)),
    "a seed must be an integer, got <": lambda t: tj.random.uniform(t, tj.arange(4)),
    "a seed has at most 64 bits": lambda t: tj.random.bits(2**64, 0),
    "a counter must be an integer, got float32 tile": lambda t: tj.random.normal(1, tj.zeros(4)),
    "a counter has 1 to 4 words": lambda t: tj.random.bits(1, (0, 1, 2, 3, 4)),
    "do not broadcast": lambda t: tj.random.bits(1, (tj.arange(4), tj.arange(5))),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    def kernel(t):
        MISUSES[message](t)

    refused(kernel, np.zeros(8, np.int32), match=message, line="lambda t:")
