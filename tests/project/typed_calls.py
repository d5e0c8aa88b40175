"""What a type checker makes of the public API. mypy checks this file, and nothing runs it.

Each `type: ignore` marks a mistake that must be reported, since mypy refuses one that hides nothing.
"""

from typing import assert_type

import numpy as np

import tmajit as tj
from tmajit import hw, ops


@tj.kernel
def views_and_sizes(t: tj.Tensor, offsets: tj.Tensor, *, BLOCK: int = 64) -> None:
    assert_type(t[0:4], tj.Tensor)
    assert_type(t[t.shape[0] - 1, :].T.reshape(-1, 8), tj.Tensor)
    assert_type(t.shape[0] * 2, tj.Scalar)
    assert_type(tj.static(t.shape[0]), int)
    assert_type(tj.cdiv(BLOCK, 8), int)
    assert_type(tj.cdiv(t.size, 8), tj.Scalar)
    for group, origin in tj.tiles(tj.ragged(offsets), BLOCK):
        tile = tj.load(t, (group, origin), (1, BLOCK), fill=0)
        assert_type(tile.shape[0], int)
        assert_type(tj.where(tile > 0, 1, tile).sum(1), tj.Tile)
        assert_type(tj.reduce(tile, 1, tj.maximum), tj.Tile)
        assert_type(tj.scan((tile, tile), 1, lambda p, q: (p[0] * q[0], p[1] + q[1])), tuple[tj.Tile, tj.Tile])
        assert_type(tj.topk(tj.random.uniform(origin, (tj.arange(8), group)), 2), tuple[tj.Tile, tj.Tile])
        for column in range(0, t.shape[1], BLOCK):
            tj.store(t, (0, column), tile.astype(np.float16), reduce="add")


@tj.kernel
def mistakes_in_a_kernel(t: tj.Tensor) -> None:
    tile = tj.load(t, 0, 8)
    tj.load(tile, 0, 8)  # type: ignore[arg-type]
    tj.load(t, 0, t.shape[0])  # type: ignore[arg-type]
    tj.load(t, 0.5, 8)  # type: ignore[arg-type]
    tj.store(t, 0, tile, reduce="sum")  # type: ignore[arg-type]
    tj.dot(t, tile)  # type: ignore[arg-type]
    tj.exp(t[0:4])  # type: ignore[arg-type]
    tj.reduce(t, 0, lambda left, _: left)  # type: ignore[type-var]
    tj.random.bits(0.5, tile)  # type: ignore[arg-type]
    tj.softmax(tile)  # type: ignore[attr-defined]
    tile[0] = 1  # type: ignore[index]
    hw.sync("grid")  # type: ignore[arg-type]
    hw.shared(8, tj.float32).store(t)  # type: ignore[arg-type]


def on_the_host(a: np.ndarray, on_gpu: tj.DeviceArray) -> None:
    assert_type(ops.matmul(a, a, activation="gelu", out_dtype=tj.float32), np.ndarray)
    assert_type(ops.attention(on_gpu, on_gpu, on_gpu, causal=True), tj.DeviceArray)
    assert_type(ops.attention(on_gpu, on_gpu, on_gpu, return_lse=True), tuple[tj.DeviceArray, tj.DeviceArray])
    assert_type(views_and_sizes.compile(tj.TensorSpec((8, 8), tj.float32), a, BLOCK=8), tj.Built)
    ops.matmul(a, a, activation="swish")  # type: ignore[arg-type]
    ops.softmax([1.0, 2.0])  # type: ignore[type-var]
    ops.attention(a, a, a, casual=True)  # type: ignore[call-overload]
    views_and_sizes([1, 2], a)  # type: ignore[arg-type]
    views_and_sizes(a, a, schedule="fast")  # type: ignore[arg-type]
