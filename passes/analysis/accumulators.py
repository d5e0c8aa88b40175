"""The values that one accumulator flows through."""

from collections.abc import Iterable

from tmajit.ir.core import Op, Value
from tmajit.passes.analysis.structure import Structure, carried


def flow_groups(ops: Iterable[Op]) -> list[list[Value]]:
    """Each group is one tile, before and after a dot, a wait, a loop or a branch."""
    groups = []
    for op in ops:
        groups += [sources + receivers for sources, receivers in carried(op)]
        if op.name in ("dot", "wgmma", "wgmma_wait") and len(op.results) == 1:
            groups.append([op.operands[-1], op.result])
    return groups


def web_of(seeds: Iterable[Value], groups: list[list[Value]]) -> set[Value]:
    web = set(seeds)
    while touching := [group for group in groups if web.intersection(group) and not web.issuperset(group)]:
        web.update(*touching)
    return web


def has_one_user(value: Value, users: list[Op], structure: Structure) -> bool:
    """Whether a tile that is updated in place is used at most once on every path."""
    home = structure.block[value.op] if value.op else structure.owner[value].blocks[0]
    paths = []
    for user in users:
        branches = {}
        while structure.block[user] is not home:
            parent = structure.parent[user]
            if parent is None or parent.name != "if":
                return False  # a loop would use it again
            branches[parent], user = structure.block[user], parent
        paths.append(branches)
    return all(
        any(other.get(branch, block) is not block for branch, block in path.items())
        for position, path in enumerate(paths)
        for other in paths[:position]
    )
