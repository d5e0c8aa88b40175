"""The tiles that a loop computes, element by element, from a result of the tensor cores."""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import float32
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.choices import target_of, uses_tensor_cores

FORGIVING = ("exp", "exp2", "scaled_exp2", "tanh", "fast_tanh", "sigmoid", "erf")  # their own error covers an ulp
MODERATE = 2.0**60


def is_moderate(number: float | None) -> bool:
    """Whether a scale can be multiplied and inverted freely."""
    return number is not None and 1 / MODERATE < number < MODERATE


def loops_of_dots(kernel: Kernel) -> list[Op]:
    return [loop for loop in kernel.find("for", "while") if any(op.name == "dot" for op in loop.walk())]


def scores_of(kernel: Kernel, with_sums: bool = False) -> set[Value]:
    """Arithmetic on them competes with the dots for time, and their last bits are the hardware's choice.

    `with_sums` adds those that the loop carries to its next trip, and what that computes from them.
    """
    scores = {dot.result for dot in kernel.find("dot") if uses_tensor_cores(dot, target_of(kernel))}
    if not scores:
        return scores
    structure = Structure(kernel)
    for op in [*kernel.walk()] * (1 + with_sums):
        flows = carried(parent) if op.name == "yield" and (parent := structure.parent[op]) else []
        if OPS[op.name].elementwise or op.name == "transpose":
            flows = [(op.operands, op.results)]
        for sources, receivers in flows:
            if not scores.isdisjoint(sources):
                scores.update(receivers if with_sums else receivers[-1:])
    repeated = (x for x in scores if not x.op or any(loop.name != "tiles" for loop in structure.loops_around(x.op)))
    return {value for value in repeated if value.dtype is float32}


def scaling(value: Value) -> tuple[Op, Value, Value] | None:
    """If a tile is another times, or over, a broadcast or constant one: the op, that other tile and the scale."""
    op = value.made_by("mul", "div")
    for tile, scale in (op.operands, op.operands[::-1])[: 1 + (op.name == "mul")] if op else ():
        if op and scale.made_by("broadcast", "const") and not tile.made_by("broadcast", "const"):
            return op, tile, scale
    return None


def sharing_axes(scale: Value) -> set[int]:
    """Along which all elements of a broadcast or constant tile are the same."""
    source = scale.source.operands[0].shape if scale.source.operands else ()
    padded = (1,) * (len(scale.shape) - len(source)) + source
    return {axis for axis, (few, many) in enumerate(zip(padded, scale.shape, strict=True)) if few < many}
