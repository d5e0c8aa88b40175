"""Attention without a score matrix: a running softmax over tiles of keys."""

import math
from typing import Any

import tmajit as tj
from tmajit.language.launch_values import traced_target
from tmajit.language.memory import Eviction
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._attention_dropout import Dropout
from tmajit.ops._attention_scores import Band, Mask, Score, ScoreArgument, Sequences, Window, as_scores
from tmajit.ops._running_softmax import MOST_PACKED_QUERIES, Rows, attend, in_whole_lines, key_head, packed

_FEW_KEYS = 384  # with no more than these, it matters how full the last tile is
_LONG_WINDOW = 2048  # in a shorter one, too much of a tall tile's first and last trips is hidden


@LibraryKernel
def attention_kernel(
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    o: tj.Tensor,
    scale: tj.Scalar,
    log_sums: tj.Tensor | None,
    remainders: tj.Tensor | None,
    mask: tj.Tensor | None,
    words: tj.Tensor | None,
    rate: tj.Scalar | None,
    q_offsets: tj.Tensor | None,
    k_offsets: tj.Tensor | None,
    score_arg_0: ScoreArgument,
    score_arg_1: ScoreArgument,
    score_arg_2: ScoreArgument,
    *,
    window: Window,
    score: Score | None,
    mask_spans: tuple[bool, ...],
    widths: tuple[int, int],
    evict: Eviction | None = None,
    BH: int = 1,
    BM: int,
    BN: int,
) -> None:
    D, DV = widths
    by_query, by_key = Sequences(q_offsets), Sequences(k_offsets)
    score_args = [each for each in (score_arg_0, score_arg_1, score_arg_2) if each is not None]
    for origin in tj.tiles(by_query.extents(o, BM), (1, BH, BM)):
        b, h, m, is_empty = by_query.located(origin, o, BM, from_end=True)  # under a causal mask, the longest first
        if is_empty:
            continue
        rows, shared = Rows(h, m, BH, BM), key_head(h, q, k)
        (own_q, first), (own_o, _) = (by_query.rows(each, b, m, BM) for each in (q, o))
        in_view = Rows(h, first, BH, BM)
        queries, band = in_view.load(own_q, D), Band(window, by_query.of(q, b).shape[1], by_key.of(k, b).shape[1])

        def block(n: tj.Scalar) -> tuple[tj.Tile, tj.Tile]:
            scores = tj.dot(queries, by_key.load(k, b, shared, n, (BN, D), evict).T) * scale
            heads, numbers = rows.indices()
            if score:
                i, j = band.earlier + numbers, (n + tj.arange(BN))[None, :]
                scores = as_scores(score(scores, b, heads, i, j, *score_args), scores.shape)
            if mask is not None:
                corner = b, h, by_query.start(b, q.shape[2]) + m, by_key.start(b, k.shape[2]) + n
                scores = Mask(mask, mask_spans).applied(scores, corner)
            return tj.where(band.sees(numbers, n, BN), scores, -math.inf), by_key.load(v, b, shared, n, (BN, DV), evict)

        if words is None or rate is None:
            seen = attend(block, (rows.count, DV), *band.keys_seen(m, BM, BN), BN)
            in_view.store(own_o, seen.result())
        else:
            dropout = Dropout(words, rate, b * q.shape[1] + h)
            own = dropout.of_head() * dropout.of_queries(m, BM)
            seen = attend(
                block, (BM, DV), *band.keys_seen(m, BM, BN), BN, lambda n: dropout.keeps(own * dropout.of_keys(n, BN))
            )
            in_view.store(own_o, seen.result() * dropout.gain)
        if log_sums is not None:
            rows.store_column(by_query.of(log_sums, b), seen.log_sum())
        if remainders is not None:
            rows.store_column(by_query.of(remainders, b), seen.lost_in_log_sum())


@LibraryKernel
def _fill_outside(tensor: tj.Tensor, offsets: tj.Tensor, *, value: float, tile: tuple[int, ...]) -> None:
    before, after = tensor[0, :, : offsets[0]], tensor[0, :, offsets[offsets.shape[0] - 1] :]
    longest = tj.maximum(before.shape[1], after.shape[1])
    for h, *at in tj.tiles((tensor.shape[1], longest, *tensor.shape[3:]), (1, *tile)):
        for part in (before, after):
            tj.store(part[h], at, tj.full(tile, value, tensor.dtype))


def fill_outside(tensor: tj.Tensor | None, offsets: tj.Tensor | None, value: float) -> None:
    """The rows of `[1, heads, length, ...]` that no packed sequence covers."""
    if tensor is not None and offsets is not None:
        _fill_outside(tensor, offsets, value=value, tile=(64, 64)[: tensor.ndim - 2], schedule=tj.Schedule())


def tiling(
    q: tj.Tensor,
    k: tj.Tensor,
    offsets: tj.Tensor | None,
    widths: tuple[int, int],
    window: Window,
    *,
    can_pack_heads: bool,
    is_crowded: bool,
) -> dict[str, Any]:
    """The tiles to choose among. `is_crowded` says that options need more registers than three warpgroups have."""
    if q.dtype.bits > 16:
        return {"widths": widths, "BM": 32, "BN": 32}
    if offsets is not None:  # the model cannot know the sequences' lengths
        # Two stages of keys and values take two thirds of shared memory, and the queries the rest.
        rows = traced_target().shared_bytes // (6 * max(widths))
        are_long = rows >= 128 and q.shape[2] > 64 * (offsets.shape[0] - 1)
        return {"widths": widths, "BM": 128 if are_long else 64, "BN": min(rows // 64 * 32, 128)}
    if q.shape[2] <= MOST_PACKED_QUERIES:
        heads, queries = packed(q.shape[1] // tj.maximum(k.shape[1], 1) if can_pack_heads else 1, q.shape[2])
        widths = in_whole_lines(widths) if heads * queries <= MOST_PACKED_QUERIES else widths
        return {"widths": widths, "BH": heads, "BM": queries, "BN": tj.auto(128, 64, 32), "evict": "first"}
    has_few_keys = bool(k.shape[2] <= _FEW_KEYS)
    # With narrow heads, two warpgroups leave the tensor cores waiting.
    is_narrow = max(widths) <= (96 if has_few_keys else 64) and not is_crowded
    is_short = window[0] is not None and window[0] < _LONG_WINDOW
    return {
        "widths": widths,
        "BM": tj.auto(128, 64, 192) if is_narrow and not is_short else tj.auto(128, 64),
        "BN": tj.auto(*dict.fromkeys((_even_tile(k.shape[2]) if has_few_keys else 128, 64, 32))),
    }


def _even_tile(keys: tj.Index) -> int:
    """The narrowest that takes no more trips than the widest, and is worth its dots."""
    keys = tj.maximum(keys, 64)
    return tj.static(tj.cdiv(keys, 16 * tj.cdiv(keys, 128)) * 16)
