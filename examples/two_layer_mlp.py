"""Two linear layers with SiLU between them, whose hidden layer never reaches memory.

The first layer's accumulator holds whole rows of the hidden layer, which suits a narrow one, such as an adapter's.
Rounded, it is the left operand of every dot of the second layer.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def two_layer_mlp(x, down, up, y, *, TOKENS=128, INPUTS=64, OUTPUTS=128):
    """y = silu(x @ down.T) @ up.T. down: [hidden, inputs]; up: [outputs, hidden]."""
    hidden = tj.static(down.shape[0])
    for token in tj.tiles(x.shape[0], TOKENS):
        sums = tj.zeros((TOKENS, hidden), tj.float32)
        for i in range(0, x.shape[1], INPUTS):
            sums += tj.load(x, (token, i), (TOKENS, INPUTS)) @ tj.load(down, (0, i), (hidden, INPUTS)).T
        active = (sums * tj.sigmoid(sums)).astype(x.dtype)
        for j in range(0, y.shape[1], OUTPUTS):
            tj.store(y, (token, j), active @ tj.load(up, (j, 0), (OUTPUTS, hidden)).T)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, down, up = (rng.standard_normal(shape).astype(np.float16) / 4 for shape in [(50, 200), (64, 200), (200, 64)])
    y = np.empty(x.shape, np.float32)
    two_layer_mlp(x, down, up, y)
    sums = x.astype(np.float32) @ down.T
    np.testing.assert_allclose(y, sums / (1 + np.exp(-sums)) @ up.T, atol=5e-3)
    print(two_layer_mlp.compile(x, down, up, y).explain())
