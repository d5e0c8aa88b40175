"""`ops.attention`: its checks, its results, and the calls of its kernels."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.ops._arguments import (
    INDICES,
    REAL,
    Arguments,
    ArrayT,
    OpKernel,
    are_equal,
    hashable,
    runs,
    shown,
    with_number,
)
from tmajit.ops._attention_backward import attention_gradients
from tmajit.ops._attention_dropout import words_for
from tmajit.ops._attention_forward import attention_kernel, fill_outside, tiling
from tmajit.ops._attention_scores import Mask, Score, ScoreArgument, Sequences, Window, check_score, checked_window
from tmajit.ops._running_softmax import padded_width
from tmajit.ops._views import real
from tmajit.runtime.arrays import ArrayLike
from tmajit.runtime.arrays.frameworks import may_need_gradient, random_seed

_MOST_DIM = 256
_SCORE_ARGS = ("score_arg_0", "score_arg_1", "score_arg_2")
_AS_MODELS_KEEP_THEM = (0, 2, 1, 3)


def scale_for(arguments: Arguments, scale: object, dim: tj.Index) -> tj.Scalar:
    factor = 1 / tj.sqrt(real(tj.maximum(dim, 1))) if scale is None else arguments.number("scale", scale)
    if factor - factor != 0:
        raise arguments.refuse("`scale` must be a finite number", "pass one, or leave it out")
    return factor


def check_heads(arguments: Arguments, heads: tj.Index, key_heads: tj.Index, name: str) -> None:
    if (heads > 0) & ((key_heads == 0) | (heads % key_heads != 0)):
        rule = f"`q` has {tj.static(heads)} heads, which is no multiple of the {tj.static(key_heads)} of `{name}`"
        raise arguments.refuse(rule, "repeat the key heads")


def _check_operands(arguments: Arguments, q: tj.Tensor, k: tj.Tensor, v: tj.Tensor) -> None:
    batch, heads, _, dim = arguments.check("q", q, [4], REAL).shape
    arguments.check("k", k, [4], (q.dtype,))
    arguments.check("v", v, [4], (q.dtype,))
    if not are_equal((k.shape[0], k.shape[3], *v.shape[:3]), (batch, dim, *k.shape[:3])):
        raise arguments.refuse(
            f"`q` {shown(q)}, `k` {shown(k)} and `v` {shown(v)} do not agree",
            "pass each as [batch, heads, length, dim]",
        )
    check_heads(arguments, heads, k.shape[1], "k")
    if tj.maximum(dim, v.shape[3]) > _MOST_DIM:
        raise arguments.refuse(f"a head has at most {_MOST_DIM} elements, got {shown(q)} and {shown(v)}", "split it")


def _check_mask(arguments: Arguments, mask: tj.Tensor, shape: Sequence[tj.Index]) -> None:
    arguments.check("mask", mask, range(5), (dt.bool_, *REAL))
    if any((size != 1) & (size != full) for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        rule = f"`mask` {shown(mask)} does not broadcast to {tj.static(tuple(shape))}"
        raise arguments.refuse(rule, "make each axis 1 or that of [batch, heads, queries, keys]")


def _check_offsets(arguments: Arguments, q: tj.Tensor, q_offsets: object, k_offsets: object) -> None:
    offsets = arguments.check("offsets[0]", q_offsets, [1], INDICES)
    arguments.shaped("offsets[1]", k_offsets, offsets.shape, INDICES)
    if (q.shape[0] != 1) | (offsets.shape[0] == 0):
        rule = f"with `offsets`, G + 1 of them bound G sequences in a batch of one; got {shown(offsets)} for {shown(q)}"
        raise arguments.refuse(rule, "pack the sequences along the length, and start the offsets at 0")


def _rate_for(arguments: Arguments, dropout: object, seed: object) -> tj.Scalar | None:
    """None if nothing is dropped."""
    if dropout is None or (rate := arguments.number("dropout", dropout)) == 0:
        return None
    if not (rate > 0) & (rate.astype(tj.float32) < 1):
        raise arguments.refuse("`dropout` must be at least 0 and less than 1", "pass the share of weights to drop")
    if isinstance(seed, tj.Tensor):
        arguments.check("seed", seed, dtypes=dt.INTEGERS)
    if not isinstance(seed, tj.Tensor | tj.Tile) or not seed.dtype.is_integer or seed.size != 1:
        raise arguments.refuse("`dropout` needs a `seed`: an int, or an array of one", "pass a new one for each step")
    return rate


def _window_for(arguments: Arguments, window: object, q: tj.Tensor, *, causal: bool) -> Window:
    left, right = checked_window(arguments, window, (None, None))
    if (causal or right is not None) and q.shape[2] <= 1:  # it stands at the last key
        return left, None
    return left, 0 if causal else right


@OpKernel
def _attention(
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    scale: float | None = None,
    out: tj.Tensor | None = None,
    causal: bool = False,
    mask: tj.Tensor | None = None,
    dropout: float | None = None,
    seed: tj.Tensor | tj.Scalar | None = None,
    q_offsets: tj.Tensor | None = None,
    k_offsets: tj.Tensor | None = None,
    score_arg_0: ScoreArgument = None,
    score_arg_1: ScoreArgument = None,
    score_arg_2: ScoreArgument = None,
    *,
    window: object = None,
    score: Score | None = None,
    return_lse: bool = False,
    like_q: bool = False,
    for_gradient: bool = False,
) -> tj.Tensor | tuple[tj.Tensor, ...]:
    """With `for_gradient`, what the backward pass would otherwise compute again follows the results."""
    arguments, score_args = Arguments("attention"), (score_arg_0, score_arg_1, score_arg_2)
    _check_operands(arguments, q, k, v)
    batch, heads, length, dim = q.shape
    check_score(arguments, score)
    for name, each in zip(_SCORE_ARGS, score_args, strict=True):
        if isinstance(each, tj.Tensor):
            arguments.check(name, each)
    if mask is not None:
        _check_mask(arguments, mask, (batch, heads, length, k.shape[2]))
    if q_offsets is not None or k_offsets is not None:
        _check_offsets(arguments, q, q_offsets, k_offsets)
    factor, widths = scale_for(arguments, scale, dim), (padded_width(dim), padded_width(v.shape[3]))
    rate, band = _rate_for(arguments, dropout, seed), _window_for(arguments, window, q, causal=causal)
    shape = batch, heads, length, v.shape[3]
    o = _laid_out_like(q, shape) if like_q and out is None else arguments.output(out, shape, q.dtype)
    log_sums = tj.allocate(o.shape[:3], tj.float32) if return_lse or for_gradient else None
    remainders = tj.allocate(o.shape[:3], tj.float32) if for_gradient and _adds_to_scores(mask, score) else None
    if out is None:
        fill_outside(o, q_offsets, 0)
    fill_outside(log_sums, q_offsets, -math.inf)
    fill_outside(remainders, q_offsets, 0)
    cut = None if mask is None else Mask.of(mask).aligned(heads)
    can_pack_heads = rate is None and not (cut and any(cut.spans[1:3]))
    is_crowded = score is not None or rate is not None
    attention_kernel(
        *(q, k, v, o, factor, log_sums, remainders, cut.array if cut else None),
        *(words_for(q, k, q_offsets, None if rate is None else seed), rate, q_offsets, k_offsets, *score_args),
        window=band,
        score=score,
        mask_spans=cut.spans if cut else (),
        schedule=Sequences(q_offsets).schedule(k, is_backward=False),
        **tiling(q, k, q_offsets, widths, band, can_pack_heads=can_pack_heads, is_crowded=is_crowded),
    )
    return o if log_sums is None else tuple(each for each in (o, log_sums, remainders) if each is not None)


def _adds_to_scores(mask: tj.Tensor | None, score: Score | None) -> bool:
    return score is not None or (mask is not None and mask.dtype.is_float)


def _laid_out_like(operand: tj.Tensor, shape: Sequence[tj.Index]) -> tj.Tensor:
    """Its heads lie as the operand's do, so that it reaches a projection with no copy."""
    order = _AS_MODELS_KEEP_THEM if operand.strides[1] < operand.strides[2] else (0, 1, 2, 3)
    return tj.allocate([shape[axis] for axis in order], operand.dtype).transpose(order)


def _gradient_like(operand: tj.Tensor, offsets: tj.Tensor | None) -> tj.Tensor:
    gradient = _laid_out_like(operand, operand.shape)
    fill_outside(gradient, offsets, 0)
    return gradient


def _mask_sums(mask: tj.Tensor, shape: Sequence[tj.Index], *, deterministic: bool) -> tj.Tensor:
    if deterministic and not are_equal((*[1] * (4 - mask.ndim), *mask.shape), shape):
        raise tj.GradientError(
            f"ops.attention: the gradient of `mask` {shown(mask)} is summed over the axes that it broadcasts, in no "
            "fixed order, and deterministic algorithms were asked for",
            fix="expand the mask to [batch, heads, queries, keys] first",
        )
    return tj.allocate(mask.shape, tj.float32, fill=0)


@_attention.gradient
def _attention_gradient(
    d_results: Any,
    results: Any,
    q: tj.Tensor,
    k: tj.Tensor,
    v: tj.Tensor,
    scale: float | None,
    causal: bool,
    mask: tj.Tensor | None,
    dropout: float | None,
    seed: tj.Tensor | tj.Scalar | None,
    q_offsets: tj.Tensor | None,
    k_offsets: tj.Tensor | None,
    score_arg_0: ScoreArgument,
    score_arg_1: ScoreArgument,
    score_arg_2: ScoreArgument,
    *,
    window: object,
    score: Score | None,
    for_gradient: bool,
    wanted: frozenset[str],
    deterministic: bool,
) -> dict[str, tj.Tensor | None]:
    arguments, last = Arguments("attention"), (q_offsets, k_offsets, score_arg_0, score_arg_1, score_arg_2)
    d_out, d_log_sums = d_results[:2] if isinstance(d_results, tuple) else (d_results, None)
    if not for_gradient:
        given = q, k, v, scale, None, causal, mask, dropout, seed, *last
        results = _attention(*given, window=window, score=score, for_gradient=True)
    out, log_sums, remainders = (*results, None)[:3]
    dq = _gradient_like(q, q_offsets) if "q" in wanted else None
    dk, dv = (_gradient_like(each, k_offsets) if wanted & {"k", "v", "mask"} else None for each in (k, v))
    d_mask = None
    if mask is not None and "mask" in wanted:
        d_mask = _mask_sums(mask, (*q.shape[:3], k.shape[2]), deterministic=deterministic)
    rate = _rate_for(arguments, dropout, seed)
    attention_gradients(
        *(q, k, v, out, scale_for(arguments, scale, q.shape[3]), log_sums, remainders, d_out, d_log_sums),
        *(dq, dk, dv, d_mask, None if mask is None else Mask.of(mask).aligned(q.shape[1]).array),
        *(words_for(q, k, q_offsets, None if rate is None else seed), rate, *last),
        window=_window_for(arguments, window, q, causal=causal),
        score=score,
        deterministic=deterministic,
        schedule=Sequences(q_offsets).schedule(k, is_backward=True),
    )
    return {"q": dq, "k": dk, "v": dv, "mask": d_mask}


def _refusal(rule: str, fix: str) -> tj.ArgumentError:
    return tj.ArgumentError(f"ops.attention: {rule}", fix=fix)


def _dropout_and_seed(dropout: object, seed: object, q: object) -> tuple[object, object]:
    if dropout is None or (isinstance(dropout, int | float) and dropout == 0):
        return None, None
    if type(seed) is int and 2**63 <= seed < 2**64:  # the same bits, as a kernel takes them
        return dropout, seed - 2**64
    return dropout, random_seed(q) if seed is None else seed


def _pair(offsets: object) -> Sequence[object]:
    if offsets is None:
        return None, None
    if not isinstance(offsets, tuple | list) or len(offsets) != 2 or offsets[0] is None:
        raise _refusal("`offsets` is a pair of arrays, for the queries and the keys", "pass one twice if they agree")
    return offsets


def _slots(score_args: object, score: object) -> Sequence[object]:
    most = len(_SCORE_ARGS)
    if not isinstance(score_args, tuple | list) or len(score_args) > most or any(x is None for x in score_args):
        raise _refusal(f"`score_args` is a tuple of up to {most} arrays or numbers", "stack those of one type")
    if score_args and score is None:
        raise _refusal("`score_args` are for a `score`, and there is none", "pass the function too")
    return (*score_args, *[None] * (most - len(score_args)))


def _with_scale(scale: object, before: Sequence[Any], after: Sequence[Any], options: dict[str, Any]) -> Any:
    def run(number: Any) -> Any:
        return _attention(*before, number, *after, **options)

    return run(scale) if scale is None or type(scale) is float else with_number("attention", "scale", scale, run)


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    window: Window | None
    mask: ArrayLike | None
    score: Score | None
    score_args: Sequence[ArrayLike | float]
    dropout: float
    seed: ArrayLike | int | None
    offsets: tuple[ArrayLike, ArrayLike] | None
    like_q: bool
    schedule: tj.Schedule | None


@overload
def attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
    **options: Unpack[_Options],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    out: ArrayT | None = None,
    **options: Unpack[_Options],
) -> tuple[ArrayT, ArrayT]: ...
@runs(_attention, autocast=("q", "k", "v"))
def attention(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: ArrayLike | None = None,
    score: Score | None = None,
    score_args: Sequence[ArrayLike | float] = (),
    dropout: float = 0.0,
    seed: ArrayLike | int | None = None,
    offsets: tuple[ArrayLike, ArrayLike] | None = None,
    return_lse: bool = False,
    like_q: bool = False,
    out: ArrayT | None = None,
    schedule: tj.Schedule | None = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` on [batch, heads, length, dim]; `scale` is 1 / sqrt(dim) by default.

    `k` and `v` may have fewer heads than `q`. The causal mask aligns bottom right, and a row with no keys gives 0.
    `window` is how many keys a query sees to its left and to its right. `score(s, b, h, i, j, *score_args)` changes a
    tile of scaled scores. `mask` is then added to them or, if it is bool, says which keys are seen. `offsets` bounds
    the queries and keys of sequences that are packed into a batch of one. `return_lse` adds each row's log-sum-exp.
    With `like_q`, the result's heads and queries lie in memory in the order of `q`'s.
    """
    causal = bool(causal)
    is_plain = window is None and mask is None and score is None and offsets is None and not (return_lse or like_q)
    is_plain = is_plain and type(dropout) is float and dropout == 0 and type(score_args) is tuple and not score_args
    if is_plain and (scale is None or type(scale) is float) and not may_need_gradient(q, k, v):
        return _attention(  # the quickest call has no constants, and unpacks nothing
            q, k, v, scale, out, causal, None, None, None, None, None, None, None, None, schedule=schedule
        )
    rest = causal, mask, *_dropout_and_seed(dropout, seed, q), *_pair(offsets), *_slots(score_args, score)
    options: dict[str, Any] = {"window": hashable(window), "score": score, "like_q": bool(like_q), "schedule": schedule}
    options |= {"return_lse": bool(return_lse), "for_gradient": out is None and may_need_gradient(q, k, v, mask)}
    results = _with_scale(scale, (q, k, v), (out, *rest), options)
    return results if type(results) is not tuple else results[:2] if return_lse else results[0]
