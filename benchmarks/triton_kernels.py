"""Triton's side: a persistent matmul on tensor descriptors."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

MATMUL_CONFIGURATIONS = [(128, 256, 4, 8), (128, 128, 5, 4), (64, 128, 6, 4)]  # BM, BN, stages, warps
BK, BAND = 64, 8


@triton.jit
def _matmul(a, w, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BAND: tl.constexpr):
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        band, within = tile // (BAND * columns), tile % (BAND * columns)
        height = tl.minimum(rows - band * BAND, BAND)
        m, n = (band * BAND + within % height) * BM, within // height * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            acc = tl.dot(a.load([m, step * BK]), w.load([n, step * BK]).T, acc)
        # Storing in halves leaves shared memory for one more stage.
        halves = tl.split(acc.to(tl.bfloat16).reshape(BM, 2, BN // 2).permute(0, 2, 1))
        c.store([m, n], halves[0])
        c.store([m, n + BN // 2], halves[1])


def matmul(a, w, c, bm, bn, stages, warps):
    """c = a @ w.T"""
    tiles = triton.cdiv(len(a), bm) * triton.cdiv(len(w), bn)
    blocks = min(tiles, torch.cuda.get_device_properties(a.device).multi_processor_count)
    boxes = [bm, BK], [bn, BK], [bm, bn // 2]
    descriptors = [TensorDescriptor.from_tensor(tensor, box) for tensor, box in zip((a, w, c), boxes, strict=True)]
    _matmul[(blocks,)](*descriptors, *c.shape, a.shape[1], bm, bn, BK, BAND, num_stages=stages, num_warps=warps)
    return c
