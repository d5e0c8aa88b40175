"""Consumer warpgroups that use the tensor cores in turn. With ping-pong, each takes every other tile."""

from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import int64
from tmajit.ir.types import scalar
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.choices import COMPUTE, TEAMS, DoesNotFit, note, plan_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import Pruner

_INDEX = scalar(int64)


def start_turns(b: Builder, warpgroups: int) -> None:
    """The last warpgroup gives the first its first turn."""
    with b.when(b.apply("eq", b.value("turn_index", [], _INDEX), warpgroups - 1)):
        b.op("pass_turn", warpgroups=warpgroups)


def finish_turns(b: Builder, following: Operand, warpgroups: int) -> None:
    """Takes the turn that was passed last, so that no arrival is left on a barrier."""
    with b.when(b.apply("eq", b.value("turn_index", [], _INDEX), following)):
        b.op("take_turn", warpgroups=warpgroups)


def pingpong(kernel: Kernel) -> Kernel:
    """The compute role becomes two teams, so that one's epilogue overlaps the other's dots."""
    plan = plan_of(kernel)
    if plan.pingpong and not any(op.get("parallel") for op in kernel.find("for")):
        raise DoesNotFit("ping-pong needs a `tiles` loop", fix="leave out `pingpong`")
    return _PingPong(kernel).run() if plan.pingpong and plan.producer else kernel


class _PingPong(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.private = [op for op in kernel.find("shared") if not op.operands]
        self.in_compute = self.in_tile = False

    def visit_shared(self, op: Op) -> Replacement:
        return self.copy(op, slots=op.get("slots", 1) * TEAMS) if op in self.private else self.copy(op)

    def visit_role(self, op: Op) -> Replacement:
        if op["name"] != COMPUTE:
            return self.copy(op)
        note(self.output, None, "ping-pong: two warpgroups take tiles in turn")
        b, self.in_compute = self.b, True
        with b.region("role", **op.attrs, teams=TEAMS):
            for buffer in self.private:
                first = b.mul(b.value("turn_index", [], _INDEX), buffer.get("slots", 1))
                self.values[buffer.result] = b.value("slot", [self[buffer.result], first], buffer.result.type)
            self.emit_all(op.blocks[0].ops[:-1])
        return None

    def visit_release(self, op: Op) -> Replacement:
        return self.copy(op, teams=None if self.in_tile else TEAMS)

    def visit_for(self, op: Op) -> Replacement:
        if not (self.in_compute and op.get("parallel")):
            return self.copy(op)
        b, body = self.b, op.blocks[0]
        start_turns(b, TEAMS)
        with b.inside(Block([Value(body.args[0].type), Value(_INDEX)])) as trip:
            number, owner = trip.args
            self.bind(body.args, [number])
            with b.inside(Block()) as mine:
                self.own_tile(body)
            with b.inside(Block()) as theirs:
                self.other_tile(body)
            b.op("if", [b.apply("eq", b.value("turn_index", [], _INDEX), owner)], [], [mine, theirs])
            b.op("yield", [b.apply("xor", owner, 1)])
        following = b.op("for", [*self.operands(op), 0], [_INDEX], [trip], **op.attrs).result
        finish_turns(b, following, TEAMS)
        return None

    def own_tile(self, body: Block) -> None:
        """A wait by parity is right only near the ring's current phase, so a team's waits all lie within its turn."""
        waiting = [op for op in body.ops if any(inner.name == "wait" for inner in op.walk())] or body.ops[:1]
        issuing = [op for op in body.ops if op.name == "wgmma"]
        last = max([waiting[-1], *issuing], key=body.ops.index)
        self.in_tile = True
        for op in body.ops:
            if op is waiting[0]:
                self.b.op("take_turn", warpgroups=TEAMS)
            self.emit(op)
            if op is last:
                self.b.op("pass_turn", warpgroups=TEAMS)
        self.in_tile = False

    def other_tile(self, body: Block) -> None:
        """Steps this team's cursors past the slots that the other team takes."""
        live = self.structure.slice(op for op in body.walk() if op.name == "wait")
        # A condition may depend on a reduction, which passes through shared memory.
        stores = {op for op in body.walk() if op.name in ("shared_store", "shared_count")}
        while needed := [op for op in stores - live.ops if op.operands[0] in live.values]:
            live = self.structure.slice([*live.ops, *needed], live.values)
        skipper = _Skipper(self.kernel, live)
        skipper.b, skipper.values = self.b, dict(self.values)
        skipper.emit_all(body.ops[:-1])
        self.b.op("yield")


class _Skipper(Pruner):
    def visit(self, op: Op) -> Replacement:
        return self.copy(op, skip=True) if op.name == "wait" else super().visit(op)
