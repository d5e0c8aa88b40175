"""Keeps the tensor cores busy across a loop's back edge.

Where a loop only accumulates, each step waits for the wgmma before its own, and releases that one's slots. The last
step's are released after the loop. The first wgmma overwrites an accumulator that would have to be zeroed.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import bool_, int32
from tmajit.ir.types import VARIABLE, scalar
from tmajit.passes.analysis.accumulators import flow_groups, has_one_user, web_of
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.plan.choices import plan_of
from tmajit.passes.rewriter import Replacement, Rewriter

_NOTHING_HELD = -1
_PASS_ON = ("wgmma", "wgmma_wait", "for", "if", "yield")


def overlap(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    return _Overlapper(kernel).run() if plan.producer and plan.overlap else kernel


class _Overlapper(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure, self.facts = Structure(kernel), Facts(kernel)
        self.started: Value | None = None  # a variable: whether the loop's accumulator holds a sum yet
        self.held: dict[Value, Value] | None = None  # by channel, the variable with its unreleased slot
        self.deferred: set[Op] = set()
        self.double_buffered: set[Value] = set()

    def run(self) -> Kernel:
        super().run()
        for channel in self.double_buffered:
            channel.source.attrs["least_stages"] = 2
        return self.output

    def accumulators(self, loop: Op) -> set[Value] | None:
        """The values that wgmma results flow through, if nothing else in the loop looks at them."""
        inside = list(loop.walk())
        products = [op for op in inside if op.name == "wgmma"]
        if not products or any(op.operands[0].is_tile for op in products):
            return None
        if any(op.name == "shared_store" or op.name == "while" for op in inside):
            return None
        members = set(inside)
        web = web_of((op.result for op in products), flow_groups(inside))
        moves = [[value for value in group if value.constant is None] for group in flow_groups(inside)]
        for flow in inside:  # a tile in flight cannot move to another's registers
            webs = [frozenset(web_of([result], moves)) for result in flow.results if result in web]
            if len(set(webs)) < len(webs):
                return None
        for value in web:
            maker = value.op or self.structure.owner[value]
            users = [user for user in self.structure.users[value] if user in members]
            if maker not in members:
                only_passed_on = all(user is loop for user in users)
            else:  # a tile in flight cannot be copied
                only_passed_on = all(op.name in _PASS_ON for op in (maker, *users))
                only_passed_on &= has_one_user(value, users, self.structure)
            if not only_passed_on:
                return None
        return web

    def visit_for(self, op: Op) -> Replacement:
        web = None if self.held is not None or op.get("parallel") else self.accumulators(op)
        if web is None:
            return self.copy(op)
        b = self.b
        self.deferred = {release for release in op.walk() if self.follows_wgmma(release)}
        channels = [release.operands[0] for release in op.walk() if release in self.deferred]
        self.held = {channel: b.value("variable", [b.const(_NOTHING_HELD, int32)], VARIABLE) for channel in channels}
        self.double_buffered.update(self[channel] for channel in channels)
        operands = self.operands(op)
        if (position := self.zeroed_for_nothing(op, web)) is not None:
            self.started = b.value("variable", [b.const(False, bool_)], VARIABLE)
            operands[position] = b.value("undefined", [], operands[position].type)
        results = self.copy(op, operands)
        flying = [new for old, new in zip(op.results, results, strict=True) if old in web]
        landed = dict(zip(flying, b.op("wgmma_wait", flying, [v.type for v in flying], pending=0).results, strict=True))
        self.release_held()
        self.held = self.started = None
        return [landed.get(result, result) for result in results]

    def zeroed_for_nothing(self, loop: Op, web: set[Value]) -> int | None:
        """The position of an accumulator of zeros that one wgmma is sure to reach, and so can overwrite."""
        products = [op for op in loop.walk() if op.name == "wgmma"]
        positions = [position for position, value in enumerate(loop.operands) if value in web]
        if len(products) != 1 or len(positions) != 1 or loop.operands[positions[0]].constant != 0:
            return None
        nest = self.structure.ancestors(products[0])
        for op in nest[: nest.index(loop) + 1]:
            if op.name != "for" or self.facts[op.operands[0]].hi >= self.facts[op.operands[1]].lo:
                return None
        # Each loop must hand on the wgmma's own tile, and not one that passed it by.
        flow = [loop.operands[positions[0]], products[0].result, *self.structure.users[products[0].result][0].results]
        return positions[0] if len(web) == len(flow) + 2 * (nest.index(loop) + 1) else None

    def visit_wgmma(self, op: Op) -> Replacement:
        if self.started is None:
            return self.copy(op)
        accumulate = self.b.value("get", [self.started], scalar(bool_))
        self.b.op("set", [self.started, self.b.const(True, bool_)])
        return self.copy(op, [*self.operands(op), accumulate])

    def follows_wgmma(self, op: Op) -> bool:
        if op.name != "release" or op["by"] != "warpgroup":
            return False
        ops = self.structure.block[op].ops
        return next(other for other in reversed(ops[: ops.index(op)]) if other.name != "release").name == "wgmma_wait"

    def visit_wgmma_wait(self, op: Op) -> Replacement:
        if self.held is None:
            return self.copy(op)
        self.b.op("wgmma_wait", pending=1)
        self.release_held()
        return self.operands(op)

    def visit_release(self, op: Op) -> Replacement:
        if self.held is not None and op in self.deferred:
            return self.b.op("set", [self.held[op.operands[0]], self[op.operands[1]]]).results
        if self.held is not None:  # a wgmma that is still in flight may be reading this slot
            self.b.op("wgmma_wait", pending=0)
        return self.copy(op)

    def release_held(self) -> None:
        b = self.b
        for channel, variable in (self.held or {}).items():
            slot = b.value("get", [variable], scalar(int32))
            with b.when(b.apply("ne", slot, _NOTHING_HELD)):
                b.op("release", [self[channel], slot], by="warpgroup")
            b.op("set", [variable, b.const(_NOTHING_HELD, int32)])
