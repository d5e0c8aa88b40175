"""Rotary position embedding, in place, in both of its conventions.

Llama pairs each element of a head's first half with one of its second. GPT-J pairs neighbours, which slices with a step
take apart and `tj.stack` puts together again. `interleaved` is a constant, so only one branch is compiled. The heads
can be a slice of a fused QKV projection: the kernel takes any view.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def rotary(x, positions, cos, sin, *, interleaved=False, HEADS=32):
    """x: [tokens, heads, dim]; cos, sin: [positions, dim / 2]."""
    half = tj.static(cos.shape[1])
    tj.require(x.shape[2] >= 2 * half, "the tables are wider than half a head")
    for token, head in tj.tiles(x.shape[:2], (1, HEADS)):
        heads, position = x[token], positions[token]
        c, s = (tj.load(table[position], 0, half).astype(tj.float32) for table in (cos, sin))
        if interleaved:
            pairs = tj.load(heads, (head, 0), (HEADS, 2 * half))
            a, b = pairs[:, 0::2], pairs[:, 1::2]
            tj.store(heads, (head, 0), tj.stack([a * c - b * s, b * c + a * s], axis=2).reshape(pairs.shape))
        else:
            a, b = tj.load(heads, (head, 0), (HEADS, half)), tj.load(heads, (head, half), (HEADS, half))
            tj.store(heads, (head, 0), a * c - b * s)
            tj.store(heads, (head, half), b * c + a * s)


def angles(length, dim, base=10000):
    return np.arange(length)[:, None] * base ** (-np.arange(0, dim, 2) / dim)


if __name__ == "__main__":
    x, positions = np.random.default_rng(0).standard_normal((3, 8, 64), np.float32), np.array([0, 7, 99])
    cos, sin = (function(angles(100, 64)).astype(np.float32) for function in (np.cos, np.sin))
    turned = (x[..., :32] + 1j * x[..., 32:]) * np.exp(1j * angles(100, 64)[positions, None])
    rotary(x, positions, cos, sin)
    np.testing.assert_allclose(x, np.concatenate([turned.real, turned.imag], axis=2), atol=1e-5)
    print(rotary.compile(x, positions, cos, sin).explain())
