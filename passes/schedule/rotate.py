"""Rotates a loop of two dependent dots, so that the arithmetic between them overlaps the tensor cores.

    before:  first(i); arithmetic(i); second(i)
    after:   issue first(i); issue second(i - 1); wait for the first; arithmetic(i); wait for the second

The first trip is peeled, since ptxas serialises wgmmas that are predicated. Warpgroups take turns to issue, so that
one's arithmetic also runs beside the others' dots.
"""

from dataclasses import dataclass

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.ir.ops import OPS
from tmajit.ir.types import BARRIER, Tile
from tmajit.passes.analysis.structure import GLOBAL_READS, Structure
from tmajit.passes.plan.choices import COMPUTE, note, plan_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.schedule.turns import finish_turns, start_turns

_MOVABLE_EFFECTS = ("wgmma", "wgmma_wait", "wait", "release", "fence_proxy")


def rotate(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    return _Rotator(kernel).run() if plan.producer and plan.overlap and not plan.pingpong else kernel


@dataclass
class _Stages:
    """A loop's body, cut at the points that rotation interleaves."""

    issue_first: list[Op]
    first_wait: Op
    arithmetic: list[Op]
    handover: list[Op]  # makes the second dot's register operand, which must not change while the last one reads it
    issue_second: list[Op]
    second_wait: Op
    release: Op
    accumulator: int  # the position of the second dot's tile among the carried values
    crossing: list[Value]  # what the second dot needs from its own trip


class _Rotator(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.warpgroups = 1
        self.takes_turns = False
        self.declare = Builder(Block())

    def run(self) -> Kernel:
        super().run()
        self.output.body.ops[:0] = self.declare.block.ops
        return self.output

    def visit_role(self, op: Op) -> Replacement:
        if op["name"] != COMPUTE:
            return self.copy(op)
        self.warpgroups = op["warps"] * WARP // WARPGROUP
        with self.b.region("role", **op.attrs):
            self.emit_all(op.blocks[0].ops[:-1])
            if self.takes_turns:
                prologue = Builder(Block())
                start_turns(prologue, self.warpgroups)
                self.b.block.ops[:0] = prologue.block.ops
                finish_turns(self.b, 0, self.warpgroups)
        return None

    def stages_of(self, loop: Op) -> _Stages | None:
        body, users = loop.blocks[0], self.structure.users
        effects = [op for op in body.walk() if not OPS[op.name].removable]
        products = [op for op in effects if op.name == "wgmma"]
        if len(products) != 2 or any(op.name not in _MOVABLE_EFFECTS or op not in body.ops for op in effects):
            return None
        first, second = products
        first_wait, second_wait = users[first.result][0], users[second.result][0]
        operand, buffer, _ = second.operands
        if not operand.is_tile or users[second_wait.result] != [body.ops[-1]]:
            return None
        slot = [op for op in self.structure.slice(values=[buffer]).ops if op.name == "wait" and op in body.ops]
        if len(slot) != 1 or body.yielded.count(second_wait.result) != 1:
            return None
        accumulator = body.yielded.index(second_wait.result)
        late = self.dependents(body, [slot[0].result, body.args[1 + accumulator]]) | {slot[0], second, second_wait}
        releases = [op for op in late if op.name == "release"]
        if first in late or len(releases) != 1 or any(op.blocks or op.name == "shared_load" for op in late):
            return None
        if any(value.op in late and value is not second_wait.result for value in body.yielded):
            return None
        if body.args[1 + accumulator] in body.yielded or operand.op in late:
            return None
        for op in reversed(body.ops):  # what is cheaper to redo than to carry
            follows_wait = op.name == "fence_proxy" and body.ops[body.ops.index(op) - 1] is slot[0]
            if follows_wait or (op.name in ("broadcast", "const") and set(users[op.result]) <= late):
                late.add(op)
        early = [op for op in body.ops[:-1] if op not in late]
        handover = [op for op in early if op is operand.op and op.name == "cast" and users[operand] == [second]]
        issue_second = [op for op in body.ops if op in late and op not in (second_wait, *releases)]
        own = {*body.args, *(result for op in early for result in op.results)} - {body.args[1 + accumulator]}
        crossing = list(dict.fromkeys(value for op in issue_second for value in op.operands if value in own))
        if issue_second[-1] is not second or not all(isinstance(value.type, Tile) for value in crossing):
            return None
        split = early.index(first_wait)
        arithmetic = [op for op in early[split + 1 :] if op not in handover]
        issue_first = [op for op in early[:split] if op not in handover]
        if operand.op not in early[split + 1 :]:
            return None  # the second dot does not wait for the first, so there is nothing to hide
        return _Stages(
            issue_first, first_wait, arithmetic, handover, issue_second, second_wait, releases[0], accumulator, crossing
        )

    def dependents(self, body: Block, seeds: list[Value]) -> set[Op]:
        found: set[Op] = set()
        while seeds:
            for user in self.structure.users[seeds.pop()]:
                op = self.structure.within(body, user)
                if op and op is not body.ops[-1] and op not in found:
                    found.add(op)
                    seeds += op.results
        return found

    def visit_for(self, op: Op) -> Replacement:
        stages = None if op.get("parallel") else self.stages_of(op)
        if stages is None:
            return self.copy(op)
        note(self.output, op, "the loop is rotated: each trip's second dot overlaps the next trip's arithmetic")
        self.takes_turns = self.warpgroups > 1
        b, (start, stop, _, *initial) = self.b, self.operands(op)
        with b.inside(Block()) as some_trips:
            b.op("yield", self.rotated(op, stages))
        with b.inside(Block()) as no_trips:
            b.op("yield", initial)
        types = [result.type for result in op.results]
        return b.op("if", [b.apply("lt", start, stop)], types, [some_trips, no_trips]).results

    def rotated(self, loop: Op, stages: _Stages) -> list[Value]:
        b, body = self.b, loop.blocks[0]
        start, stop, step, *initial = self.operands(loop)
        count = len(initial)

        def state(accumulator: Value) -> list[Value]:
            carried = [accumulator if at == stages.accumulator else self[old] for at, old in enumerate(body.yielded)]
            return carried + [self[old] for old in stages.crossing]

        def issue_second(state: list[Value]) -> None:
            """Runs on the values of the trip before, and leaves this trip's as they are."""
            current = {old: self[old] for old in stages.crossing}
            self.bind([body.args[1 + stages.accumulator]], [state[stages.accumulator]])
            self.bind(stages.crossing, state[count:])
            self.emit_all(stages.issue_second)
            self.values |= current

        self.bind(body.args, [start, *initial])
        self.emit_all([*stages.issue_first, stages.first_wait, *stages.arithmetic, *stages.handover])
        peeled = state(initial[stages.accumulator])

        with b.inside(Block([Value(value.type) for value in (start, *peeled)])) as trip:
            self.bind(body.args, trip.args[: 1 + count])
            self.emit_all(stages.issue_first[:-1])
            self.turn("take_turn")
            self.emit(stages.issue_first[-1])
            issue_second(trip.args[1:])
            self.turn("pass_turn")
            self.bind(stages.first_wait.results, self.copy(stages.first_wait, pending=1))
            self.emit_all(stages.arithmetic)
            self.hold_order()
            self.emit_all([stages.second_wait, stages.release, *stages.handover])
            b.op("yield", state(self[stages.second_wait.result]))
        types = [value.type for value in peeled]
        second = b.add(b.apply("min", start, b.sub(start.dtype.limits[1], step)), step)  # it must not wrap
        last = b.op("for", [second, stop, step, *peeled], types, [trip]).results

        issue_second(last)
        self.emit_all([stages.second_wait, stages.release])
        finished = self[stages.second_wait.result]
        return [finished if at == stages.accumulator else value for at, value in enumerate(last[:count])]

    def visit_wgmma_wait(self, op: Op) -> Replacement:
        """In a loop that is not rotated, a tile loaded ahead of the dot must not be waited for until that is done."""
        results, block = self.copy(op), self.structure.block[op]
        loop = self.structure.parent[op]
        is_used_here = any(user.name not in ("yield", "wgmma") for x in op.results for user in self.structure.users[x])
        earlier = block.ops[: block.ops.index(op)]
        has_load = any(other.name in GLOBAL_READS and other.result.is_tile for other in earlier)
        if loop and loop.name == "for" and not loop.get("parallel") and is_used_here and has_load:
            self.hold_order()
        return results

    def hold_order(self) -> None:
        """ptxas moves arithmetic across a wgmma wait, either way, unless a branch lies between them.

        A wait for parity 1 of a barrier that nothing arrives on is such a branch, and always passes at once.
        """
        if not self.declare.block.ops:
            self.declare.op("barrier", [], [BARRIER], name="open", count=1)
        self.b.op("barrier_wait", [self.declare.block.ops[0].result, 1])

    def turn(self, name: str) -> None:
        if self.takes_turns:
            self.b.op(name, warpgroups=self.warpgroups)
