"""Whether an accumulator can stay in one place in tensor memory, where each dot updates it."""

from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.passes.analysis.structure import Structure, carried


class _Overwritten(Exception):
    pass


def continues(user: Op, value: Value, web: set[Value], structure: Structure) -> bool:
    """Whether an op only accumulates into the value or carries it on, and so needs no registers for it."""
    if user.name == "dot":
        return user.result in web and value not in user.operands[:2]
    flow = structure.parent[user] if user.name == "yield" else user
    flows = [receivers for sources, receivers in carried(flow) if value in sources] if flow else []
    return bool(flows) and all(receivers[-1] in web for receivers in flows)


def stays_in_place(kernel: Kernel, web: set[Value]) -> bool:
    """It can unless an older value is carried on after a newer one has taken its place."""

    def use(value: Value, current: Value | None) -> None:
        if value in web and value is not current:
            raise _Overwritten

    def touches(op: Op) -> bool:
        return any(result in web for inner in op.walk() for result in inner.results)

    def follow(block: Block, current: Value | None) -> Value | None:
        for op in filter(touches, block.ops):
            flows = [flow for flow in carried(op) if flow[1][-1] in web]
            if len(flows) > 1:
                raise _Overwritten
            sources, receivers = flows[0] if flows else ([], [])
            if op.name == "dot":
                use(op.operands[2], current)
            elif op.name == "if":
                ends = [follow(inner, current) for inner in op.blocks]
                for source, end in zip(sources, ends, strict=False):
                    use(source, end)
            else:
                end = follow(op.blocks[0], receivers[0] if flows else None)
                for source, holder in zip(sources, (current, end), strict=False):
                    use(source, holder)
            current = next((result for result in op.results if result in web), None)
        return current

    try:
        follow(kernel.body, None)
    except _Overwritten:
        return False
    return True
