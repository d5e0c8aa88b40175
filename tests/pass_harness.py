"""Runs single passes on IR text, as `tmajit opt` does, and looks at what they leave."""

import operator
from collections import Counter
from dataclasses import replace
from functools import cache

import tmajit as tj
from tmajit.ir.core import Kernel
from tmajit.ir.text.parser import parse_kernel
from tmajit.passes.pipeline import optimize_text

MATRIX = tj.TensorSpec((4096, 4096), tj.bfloat16)

_ON_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "select": lambda condition, x, y: x if condition else y,
    "neg": operator.neg,
    "not": operator.not_,
    "cast": int,
    "assume": int,
}


def optimized(body, *passes, target="sm_90a"):
    """The kernel with these lines of IR text, after the passes."""
    return parse_kernel(optimize_text(f'tmajit-ir 1\nkernel "test"\n{body}\nend\n', passes, target))


@cache
def _built(kernel, args, options):
    return kernel.compile(*args, **dict(options))


def around(name, kernel, *args, target="sm_90a", **options):
    """A traced kernel's IR just before a pass, and what that pass alone makes of the text."""
    schedule = replace(options.pop("schedule", tj.Schedule()), split=1)
    built = _built(kernel, args, (("target", target), ("schedule", schedule), *options.items()))
    text = built.ir(after=built.stages[built.stages.index(name) - 1])
    return parse_kernel(text), parse_kernel(optimize_text(text, [name]))


def counts(owner):
    return Counter(op.name for op in owner.walk())


def find(owner, *names):
    return [op for op in owner.walk() if op.name in names]


def only(owner, name):
    (op,) = find(owner, name)
    return op


def sequence(owner, *names):
    """The ops of these names, in program order."""
    return [op.name for op in find(owner, *names)]


def role(kernel, name):
    return next(op for op in kernel.find("role") if op["name"] == name)


def inner_loop(owner):
    """The one loop that does not walk over tiles."""
    (loop,) = [op for op in find(owner, "for") if not op.get("parallel")]
    return loop


def notes(kernel):
    return "\n".join(kernel.attrs.get("notes", ()))


def observe(kernel, watched, source):
    """Runs the integer scalars and control flow of a kernel or block, and lists those operands of each `watched` op.

    `source(op)` gives the value of an op that has no operands, such as `arg` or `block_index`.
    """
    values, seen = {}, []

    def run_block(block, args=()):
        values.update(zip(block.args, args, strict=True))
        for op in block.ops:
            operands = [values.get(value) for value in op.operands]
            if op.name == watched:
                seen.append(tuple(x for x in operands if x is not None))
            values.update(zip(op.results, results_of(op, operands), strict=False))
        return operands

    def results_of(op, operands):
        if op.name == "for":
            start, stop, step, *state = operands
            for index in range(start, stop, step):
                state = run_block(op.blocks[0], [index, *state])
            return state
        if op.name == "while":
            while operands[0]:
                operands = run_block(op.blocks[0], operands[1:])
            return operands[1:]
        if op.blocks:
            return run_block(op.blocks[op.name == "if" and not operands[0]])
        if op.name in _ON_INTEGERS and None not in operands:
            return [_ON_INTEGERS[op.name](*operands)]
        if op.name == "const":
            return [None if op.result.is_tile else op["value"]]
        return [source(op)] if op.name in ("arg", "block_index", "block_count", "resident_blocks") else []

    run_block(kernel.body if isinstance(kernel, Kernel) else kernel)
    return seen


@tj.kernel
def matmul(a, b, c, *, BM=128, BN=256, BK=64):
    for m, n in tj.tiles(c.shape, (BM, BN)):
        acc = tj.zeros((BM, BN))
        for k in range(0, a.shape[1], BK):
            acc += tj.load(a, (m, k), (BM, BK)) @ tj.load(b, (k, n), (BK, BN))
        tj.store(c, (m, n), acc)


@tj.kernel
def chain(x, first, second, y, *, BM=128, BN=128):
    """exp(x @ first.T) @ second: two dependent dots, with arithmetic between them."""
    for m in tj.tiles(y.shape[0], BM):
        rows, acc = tj.load(x, (m, 0), (BM, 128)), tj.zeros((BM, 128))
        for n in range(0, first.shape[0], BN):
            hidden = tj.exp(rows @ tj.load(first, (n, 0), (BN, 128)).T)
            acc += hidden.astype(x.dtype) @ tj.load(second, (n, 0), (BN, 128))
        tj.store(y, (m, 0), acc)


def _unclustered(target="sm_90a", schedule=None, **options):
    """On Hopper, whatever the model would choose."""
    schedule = schedule or tj.Schedule()
    if target == "sm_90a" and schedule.cluster is None and schedule.plan != "plain":
        schedule = replace(schedule, cluster=(1,))
    return {"target": target, "schedule": schedule, **options}


def around_matmul(name, **options):
    return around(name, matmul, MATRIX, MATRIX, MATRIX, **_unclustered(**options))


def around_chain(name, **options):
    return around(name, chain, MATRIX, MATRIX, MATRIX, MATRIX, **_unclustered(**options))
