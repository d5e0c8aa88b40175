"""Attention's gradients. The weights are computed again, from each row's log-sum-exp.

An iteration owns a tile of keys, so their gradients stay in accumulators. It also adds to the gradients of the queries
that it meets, in whatever order the blocks come. Or else those get a pass of their own, where each sum has one order.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import tmajit as tj
from tmajit.language.core.host_values import host_values
from tmajit.language.launch_values import traced_target
from tmajit.ops._arguments import LibraryKernel
from tmajit.ops._attention_dropout import Dropout
from tmajit.ops._attention_scores import Band, Mask, Score, ScoreArgument, Sequences, Window, as_scores
from tmajit.ops._copy import _copy
from tmajit.ops._running_softmax import padded_width

_ROWS = 32  # of a tile in the passes without dots
_FEW_KEYS = 256  # with no more than these, two more dots cost less than clearing, summing and rounding in memory
_FULL_WAVES = 0.85  # the least share of the SMs' time that tiles of keys must fill, or each query head gets its own
_LARGE_SHARED_BYTES = 200_000
_HARMLESS = 2.0**-14  # a rounding error in a log-sum-exp

_Corner = tuple[tj.Scalar, tj.Scalar, tj.Index, tj.Index]  # a sequence, a head, and the first query and key


class _Tiles(NamedTuple):
    """Queries and keys, for the pass that owns keys and for the one that owns queries."""

    by_keys: tuple[int, int]
    by_queries: tuple[int, int]


def _tiles_for(dtype: tj.DType, widest: int, *, is_one_pass: bool, is_crowded: bool) -> _Tiles:
    """The largest whose loops do not spill. `is_crowded` says that options need registers of their own."""
    if dtype.bits > 16:
        return _Tiles((16, 32), (32, 16)) if widest <= 128 else _Tiles((16, 16), (16, 16))
    if traced_target().shared_bytes < _LARGE_SHARED_BYTES:
        return _Tiles((32, 64), (64, 32)) if widest <= 128 else _Tiles((16, 32), (32, 16))
    if widest > 128:
        return _Tiles((32 if is_crowded else 64, 64), (128, 32))
    if widest > 64 and is_crowded:
        return _Tiles((48 if is_one_pass else 32, 128), (128, 64))
    return _Tiles((64, 128), (128, 64))


@dataclass(frozen=True)
class _Rows:
    """Workspaces with a row for each query. Each sequence has whole tiles there, so none is cut at its end."""

    sequences: Sequences
    q: tj.Tensor
    step: int  # which every tile's height divides

    def allocate(self, *columns: tj.Index) -> tj.Tensor:
        batch, heads, length, _ = self.q.shape
        more = 0 if self.sequences.offsets is None else self.sequences.offsets.shape[0]
        return tj.allocate((batch, heads, (tj.cdiv(length, self.step) + more) * self.step, *columns), tj.float32)

    def at(self, workspace: tj.Tensor, b: tj.Scalar, h: tj.Index, m: tj.Index) -> tuple[tj.Tensor, tj.Index]:
        """The head's rows, and the one of this query."""
        if self.sequences.offsets is None:
            return workspace[b, h], m
        first = self.sequences.first_tile(b, self.q.shape[2], self.step) * self.step + m
        return workspace[0, h], tj.clip(first, 0, workspace.shape[2]) // 4 * 4  # changes nothing, but lets TMA serve


class _Block(NamedTuple):
    """For a tile of queries and one of keys."""

    weights: tj.Tile  # as they met the values, but for dropout's gain
    d_scores: tj.Tile  # the gradient of what the mask was added to
    d_products: tj.Tile  # that of the scaled products


@dataclass(frozen=True)
class _Problem:
    q: tj.Tensor
    k: tj.Tensor
    v: tj.Tensor
    d_out: tj.Tensor
    scale: tj.Scalar | float
    by_query: Sequences
    by_key: Sequences
    rows: _Rows
    log_sums: tj.Tensor  # in `rows`, as are the means
    means: tj.Tensor
    widths: tuple[int, int]
    window: Window
    score: Score | None
    score_args: list[ScoreArgument]
    mask: Mask | None
    words: tj.Tensor | None
    rate: tj.Scalar | None

    def band(self, b: tj.Scalar) -> Band:
        return Band(self.window, self.by_query.of(self.q, b).shape[1], self.by_key.of(self.k, b).shape[1])

    def of_queries(self, b: tj.Scalar, h: tj.Scalar, m: tj.Index, count: int) -> list[tj.Tile]:
        """The queries, their results' gradients, and as columns their log-sum-exps and means."""
        wide = zip((self.q, self.d_out), self.widths, strict=True)
        tiles = [self.by_query.load(each, b, h, m, (count, width)) for each, width in wide]
        return tiles + [tj.load(*self.rows.at(each, b, h, m), count)[:, None] for each in (self.log_sums, self.means)]

    def of_keys(self, b: tj.Scalar, shared: tj.Scalar, n: tj.Index, count: int) -> list[tj.Tile]:
        wide = zip((self.k, self.v), self.widths, strict=True)
        return [self.by_key.load(each, b, shared, n, (count, width)) for each, width in wide]

    def in_mask(self, b: tj.Scalar, h: tj.Scalar, m: tj.Index, n: tj.Index) -> tuple[tj.Index, ...]:
        return b, h, self.by_query.start(b, self.q.shape[2]) + m, self.by_key.start(b, self.k.shape[2]) + n

    def block(self, corner: _Corner, of_queries: list[tj.Tile], of_keys: list[tj.Tile]) -> _Block:
        (b, h, m, n), (queries, gradients, log_sum, mean), (keys, values) = corner, of_queries, of_keys
        scores, slopes, band = queries @ keys.T * self.scale, None, self.band(b)
        BM, BN = scores.shape
        numbers = m + tj.arange(BM)[:, None]
        visible = band.sees(numbers, n, BN)
        if score := self.score:
            indices = b, tj.broadcast_to(h, (1, 1)), band.earlier + numbers, (n + tj.arange(BN))[None, :]
            scores, slopes = tj.differentiate(
                lambda s: as_scores(score(s, *indices, *self.score_args), s.shape), scores
            )
        if self.mask:
            scores = self.mask.applied(scores, self.in_mask(*corner))
        if self.score or (self.mask and self.by_query.offsets is not None):  # past the last query, these may be NaN
            visible = visible & (numbers < band.queries)
        weights = kept = tj.exp(tj.where(visible, scores, -math.inf) - log_sum)
        d_weights = gradients @ values.T
        if self.words is not None and self.rate is not None:
            dropout = Dropout(self.words, self.rate, b * self.q.shape[1] + h)
            keeps = dropout.keeps(dropout.of_queries(m, BM) * (dropout.of_head() * dropout.of_keys(n, BN)))
            kept, d_weights = tj.where(keeps, weights, 0), tj.where(keeps, d_weights, 0) * dropout.gain
        d_scores = weights * (d_weights - mean)
        if slopes is None or slopes.value.constant == 1:
            return _Block(kept, d_scores, d_scores)
        # The slope may be anything where a key is hidden.
        return _Block(kept, d_scores, tj.where(weights == 0, 0, weights * slopes) * (d_weights - mean))


@tj.function
def _prepare(
    problem: _Problem,
    results: tuple[tj.Tensor, tj.Tensor, tj.Tensor | None],
    d_out: tj.Tensor | None,
    d_log_sums: tj.Tensor | None,
    sums: tj.Tensor | None,
) -> None:
    """Fills the problem's workspaces, and clears the sums. A query's mean is that of its weights' gradients."""
    (out, log_sums, remainders), part, rows = results, problem.by_query.of, problem.rows
    width = problem.widths[1]
    for origin in tj.tiles(problem.by_query.extents(out, rows.step), (1, 1, rows.step)):
        b, h, first, is_empty = problem.by_query.located(origin, out, rows.step)
        if is_empty:
            continue
        for m in range(first, first + rows.step, _ROWS):
            gradients = tj.zeros((_ROWS, width), out.dtype)
            if d_out is not None:
                gradients = tj.load(part(d_out, b)[h], (m, 0), (_ROWS, width))
            share: tj.TileLike = 1.0
            if remainders is not None:  # all of a row's weights will be too large by one factor
                remainder = tj.load(part(remainders, b)[h], m, _ROWS)
                share = tj.where(tj.abs(remainder) < _HARMLESS, 1, tj.exp(-remainder))
                gradients = (gradients * share[:, None]).astype(out.dtype)
            if problem.d_out is not d_out:
                tj.store(part(problem.d_out, b)[h], (m, 0), gradients)
            mean = (tj.load(part(out, b)[h], (m, 0), (_ROWS, width)).astype(tj.float32) * gradients).sum(1)
            if d_log_sums is not None:
                mean = mean - share * tj.load(part(d_log_sums, b)[h], m, _ROWS)
            log_sum = tj.load(part(log_sums, b)[h], m, _ROWS, fill=-math.inf)
            sees_none = log_sum == -math.inf
            tj.store(*rows.at(problem.log_sums, b, h, m), tj.where(sees_none, math.inf, log_sum))
            tj.store(*rows.at(problem.means, b, h, m), tj.where(sees_none, 0, mean))
            if sums is not None:
                own, row = rows.at(sums, b, h, m)
                tj.store(own, (row, 0), tj.zeros((_ROWS, problem.widths[0])))


@tj.function
def _by_keys(
    problem: _Problem,
    tile: tuple[int, int],
    dk: tj.Tensor,
    dv: tj.Tensor,
    sums: tj.Tensor | None,
    d_mask: Mask | None,
    *,
    group: int,
    heads: int,
) -> None:
    """An iteration takes `heads` of the `group` that share its keys. Unless that is all, it adds to `dk` and `dv`."""
    (BM, BN), (D, DV), by_key, dtype = tile, problem.widths, problem.by_key, problem.q.dtype
    batch, key_heads, length = by_key.extents(problem.k, BN)
    for origin in tj.tiles((batch, key_heads * (group // heads), length), (1, 1, BN)):
        b, part, n, is_empty = by_key.located(origin, problem.k, BN)
        if is_empty:
            continue
        shared = part // (group // heads)
        of_keys, (start, stop) = problem.of_keys(b, shared, n, BN), problem.band(b).queries_seeing(n, BN, BM)
        d_keys, d_values = tj.zeros((BN, D)), tj.zeros((BN, DV))

        def with_head(h: tj.Scalar, d_keys: tj.Tile, d_values: tj.Tile) -> tuple[tj.Tile, tj.Tile]:
            for m in range(start, stop, BM):
                of_queries = problem.of_queries(b, h, m, BM)
                block = problem.block((b, h, m, n), of_queries, of_keys)
                d_values += block.weights.astype(dtype).T @ of_queries[1]
                d_products = block.d_products.astype(dtype)
                if sums is not None:
                    own, first = problem.rows.at(sums, b, h, m)
                    tj.store(own, (first, 0), d_products @ of_keys[0], reduce="add")
                d_keys += d_products.T @ of_queries[0]
                if d_mask:
                    d_mask.add(block.d_scores, problem.in_mask(b, h, m, n))
            return d_keys, d_values

        if heads == 1:
            d_keys, d_values = with_head(part, d_keys, d_values)
        else:
            for index in range(heads):
                d_keys, d_values = with_head(part * heads + index, d_keys, d_values)
        if problem.rate is not None:
            d_values = d_values / (1 - problem.rate)
        reduce: tj.Reduction | None = None if heads == group else "add"
        by_key.store(dk, b, shared, n, d_keys * problem.scale, reduce)
        by_key.store(dv, b, shared, n, d_values, reduce)


@tj.function
def _by_queries(problem: _Problem, tile: tuple[int, int], dq: tj.Tensor, *, group: int) -> None:
    BM, BN = tile
    for origin in tj.tiles(problem.by_query.extents(dq, BM), (1, 1, BM)):
        b, h, m, is_empty = problem.by_query.located(origin, dq, BM, from_end=True)
        if is_empty:
            continue
        of_queries, (start, stop) = problem.of_queries(b, h, m, BM), problem.band(b).keys_seen(m, BM, BN)
        d_queries = tj.zeros((BM, problem.widths[0]))
        for n in range(start, stop, BN):
            of_keys = problem.of_keys(b, h // group, n, BN)
            d_queries += problem.block((b, h, m, n), of_queries, of_keys).d_products.astype(dq.dtype) @ of_keys[0]
        problem.by_query.store(dq, b, h, m, d_queries * problem.scale)


@tj.function
def _round_sums(problem: _Problem, sums: tj.Tensor, dq: tj.Tensor) -> None:
    for origin in tj.tiles(problem.by_query.extents(dq, _ROWS), (1, 1, _ROWS)):
        b, h, m, is_empty = problem.by_query.located(origin, dq, _ROWS)
        if is_empty:
            continue
        own, first = problem.rows.at(sums, b, h, m)
        tile = tj.load(own, (first, 0), (_ROWS, problem.widths[0]))
        tj.store(problem.by_query.of(dq, b)[h], (m, 0), tile * problem.scale)


def _fills_waves(k: tj.Tensor, keys_at_once: int) -> bool:
    """A block takes tiles in twos, a long and a short one."""
    tiles, wave = k.shape[0] * k.shape[1] * tj.cdiv(k.shape[2], keys_at_once), 2 * tj.num_sms()
    return bool(tiles >= _FULL_WAVES * tj.cdiv(tiles, wave) * wave)


@LibraryKernel
def attention_gradients(
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    out: tj.Tensor,
    scale: tj.Scalar,
    log_sums: tj.Tensor,
    remainders: tj.Tensor | None,
    d_out: tj.Tensor | None,
    d_log_sums: tj.Tensor | None,
    dq: tj.Tensor | None,
    dk: tj.Tensor | None,
    dv: tj.Tensor | None,
    d_mask: tj.Tensor | None,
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
    deterministic: bool,
) -> None:
    """Writes `dq`, `dk` and `dv`, and adds to `d_mask`. That needs `dk` and `dv`, which come together."""
    host_values().become_whole()
    widths, group = (padded_width(q.shape[3]), padded_width(v.shape[3])), max(tj.static(q.shape[1] // k.shape[1]), 1)
    is_one_pass = dq is not None and dk is not None and not deterministic and bool(k.shape[2] > _FEW_KEYS)
    is_crowded = max(widths) <= 128 and any(x is not None for x in (score, words, d_mask))
    tiles = _tiles_for(q.dtype, max(widths), is_one_pass=is_one_pass, is_crowded=is_crowded)
    by_query = Sequences(q_offsets)
    usual_scale = max(tj.static(q.shape[3]), 1) ** -0.5
    is_usual = bool(scale.astype(tj.float32) == usual_scale)  # as a constant, it spares the loop a register
    rows = _Rows(by_query, q, math.lcm(_ROWS, tiles.by_keys[0], 1 if is_one_pass else tiles.by_queries[0]))
    problem = _Problem(
        q,
        k,
        v,
        d_out=d_out if d_out is not None and remainders is None else tj.allocate(out.shape, out.dtype),
        scale=usual_scale if is_usual else scale,
        by_query=by_query,
        by_key=Sequences(k_offsets),
        rows=rows,
        log_sums=rows.allocate(),
        means=rows.allocate(),
        widths=widths,
        window=window,
        score=score,
        score_args=[each for each in (score_arg_0, score_arg_1, score_arg_2) if each is not None],
        mask=None if mask is None else Mask.of(mask),
        words=words,
        rate=rate,
    )
    sums = rows.allocate(widths[0]) if is_one_pass else None
    _prepare(problem, (out, log_sums, remainders), d_out, d_log_sums, sums)
    if dk is not None and dv is not None:
        summed_mask = None if d_mask is None else Mask.of(d_mask)
        if group == 1 or deterministic or _fills_waves(k, tiles.by_keys[1]):
            _by_keys(problem, tiles.by_keys, dk, dv, sums, summed_mask, group=group, heads=group)
        else:
            key_sums, value_sums = (tj.allocate(each.shape, tj.float32, fill=0) for each in (dk, dv))
            _by_keys(problem, tiles.by_keys, key_sums, value_sums, sums, summed_mask, group=group, heads=1)
            _copy(key_sums, dk)
            _copy(value_sums, dv)
    if dq is not None and sums is not None:
        _round_sums(problem, sums, dq)
    elif dq is not None:
        _by_queries(problem, tiles.by_queries, dq, group=group)
