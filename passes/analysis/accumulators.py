"""The values that one accumulator flows through."""

from collections import defaultdict
from collections.abc import Iterable

from tmajit.ir.core import Op, Value
from tmajit.passes.analysis.structure import carried


def webs(ops: Iterable[Op], seeds: Iterable[Value]) -> list[list[Value]]:
    """For the seeds, which are results of dots: each accumulator's results of dots, and the carried values between."""
    seeds = list(seeds)
    results = set(seeds)
    onward: dict[Value, list[Value]] = defaultdict(list)
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for op in ops:
        for sources, receivers in carried(op):
            for source in sources:
                onward[source] += receivers
        if op.name == "dot" and op.result in results:
            onward[op.operands[2]].append(op.result)
    for value in _reached(seeds, onward):
        for receiver in onward[value]:
            neighbours[value].append(receiver)
            neighbours[receiver].append(value)
    found: list[list[Value]] = []
    seen: set[Value] = set()
    for seed in seeds:
        if seed not in seen:
            found.append(_reached([seed], neighbours))
            seen.update(found[-1])
    return found


def without_final_edits(ops: Iterable[Op], seeds: Iterable[Value]) -> list[Op]:
    """Leaves out each branch with no dot, such as a guarded mask, from whose tiles no dot goes on accumulating."""
    ops = list(ops)
    backward: dict[Value, list[Value]] = defaultdict(list)
    for op in ops:
        for sources, receivers in carried(op):
            for receiver in receivers:
                backward[receiver] += sources
    continued = set(_reached([seed.source.operands[2] for seed in seeds], backward))

    def is_final(op: Op) -> bool:
        return op.name == "if" and continued.isdisjoint(op.results) and all(x.name != "dot" for x in op.walk())

    return [op for op in ops if not is_final(op)]


def _reached(seeds: list[Value], edges: dict[Value, list[Value]]) -> list[Value]:
    reached, pending = dict.fromkeys(seeds), list(seeds)
    while pending:
        for value in edges[pending.pop()]:
            if value not in reached:
                reached[value] = None
                pending.append(value)
    return list(reached)


def first_addend(total: Value) -> Value:
    """What a run of wgmmas in one accumulator starts from."""
    while op := total.made_by("wgmma", "wgmma_wait"):
        total = op.operands[2 if op.name == "wgmma" else op.results.index(total)]
    return total
