"""Block-scaled matmuls compiled by Triton, with no GPU."""

import numpy as np
import triton
import triton.language as tl
from block_scaled import Operand, arranged, operands
from sim.cases import Case, equals
from sim.triton_cases import compile_case, descriptor

_ELEMENTS = {"e4m3": "fp8e4nv", "e5m2": "fp8e5", "e2m1": "u8"}
_SCALES = {"e8m0": "u8", "e4m3": "fp8e4nv"}


@triton.jit
def _scales_at(scales, k, K, ROWS: tl.constexpr, BK: tl.constexpr, BLOCK: tl.constexpr, ARRANGED: tl.constexpr):
    if ARRANGED:
        tile = scales.load([0, 0, k // BLOCK // 4, 0, 0]).reshape(ROWS // 128, BK // BLOCK // 4, 32, 4, 4)
        return tile.trans(0, 3, 2, 1, 4).reshape(ROWS, BK // BLOCK)
    else:
        return tl.load(scales + tl.arange(0, ROWS)[:, None] * (K // BLOCK) + k // BLOCK + tl.arange(0, BK // BLOCK))


@triton.jit
def _matmul(
    a,
    b,
    a_scales,
    b_scales,
    c,
    K,
    A: tl.constexpr,
    B: tl.constexpr,
    BK: tl.constexpr,
    BLOCK: tl.constexpr,
    ARRANGED: tl.constexpr,
):
    BM: tl.constexpr = a.block_shape[0]
    BN: tl.constexpr = b.block_shape[0]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        left, right = a.load([0, k // (BK // a.block_shape[1])]), b.load([0, k // (BK // b.block_shape[1])])
        left_scales = _scales_at(a_scales, k, K, BM, BK, BLOCK, ARRANGED)
        right_scales = _scales_at(b_scales, k, K, BN, BK, BLOCK, ARRANGED)
        acc = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, acc)
    tl.store(c + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN), acc)


def matmul(arch: int, name: str, tile: tuple[int, int, int], by_tma: bool = False, trips: int = 3, **options) -> Case:
    """Scales come arranged, by TMA and tcgen05.cp, or else plain and through registers."""
    m, n, bk = tile
    a, b = operands(name, m, n, trips * bk)

    def prepare():
        c = np.zeros((m, n), np.float32)
        scales = [arranged(each.scales)[None] if by_tma else each.scales.copy() for each in (a, b)]
        return [a.stored, b.stored, *scales, c, trips * bk], equals(c, a.values @ b.values.T)

    def scales_of(operand: Operand, rows: int) -> str:
        kind = _SCALES[operand.scale]
        return descriptor(kind, 1, rows // 128, bk // operand.block // 4, 2, 256) if by_tma else f"*{kind}"

    signature = {
        "a": descriptor(_ELEMENTS[a.element], m, a.stored.shape[1] // trips),
        "b": descriptor(_ELEMENTS[b.element], n, b.stored.shape[1] // trips),
        "a_scales": scales_of(a, m),
        "b_scales": scales_of(b, n),
        "c": "*fp32",
        "K": "i32",
    }
    constants = {"A": a.element, "B": b.element, "BK": bk, "BLOCK": a.block, "ARRANGED": by_tma}
    return compile_case(_matmul, arch, signature, constants, (1,), prepare, **{"num_stages": 2} | options)
