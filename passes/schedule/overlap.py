"""The scheduler: orders the compute role so that its dots run while it computes, loads and stores.

Every block with a dot in it is list-scheduled, innermost first. An innermost loop may also be rotated. The end of a
rotated loop then takes part in the schedule of the block around it, whose work fills the wait for the last dot.
"""

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.passes.analysis.effects import touches
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.choices import COMPUTE, consumer_registers, note, plan_of, target_of
from tmajit.passes.layout.placement import Placement
from tmajit.passes.layout.registers import registers, warn_of_spill
from tmajit.passes.rewriter import Rewriter
from tmajit.passes.schedule.describe import describe_loop
from tmajit.passes.schedule.estimates import dot_cycles
from tmajit.passes.schedule.expander import Step, reorder, rotated, settle_chunks, settle_sums
from tmajit.passes.schedule.graph import Context, Graph
from tmajit.passes.schedule.listing import Machine, best_listing
from tmajit.passes.schedule.paired_trips import in_pairs, suits_pairs
from tmajit.passes.schedule.rotation import Choice, Rotator, problem_of
from tmajit.passes.schedule.tasks import COMPLETIONS, ISSUES, Kind, Task, Tasks, is_free, outer_operands
from tmajit.passes.schedule.turns import finish_turns, start_turns
from tmajit.passes.simplify.dead_code import remove_dead_code

SPARE_REGISTERS = 16  # addresses, cursors, loop counters and the temporaries of arithmetic
_DOUBTFUL = 8  # registers by which a peak may be too high, as ptxas interleaves tiles that are counted whole
_TURNS_FROM = 0.25  # the arithmetic, as a share of the dots' time, that is worth taking turns for
_CROWDED = 160  # registers in tiles, beside which ptxas is short of some for the arithmetic
_CROWDED_BETWEEN_LOOPS = 192  # as in an epilogue with a row of biases
_KEPT, _MOST_LENT = 48, 24  # registers of a thread beside its tiles, and of the rest those for a producer that copies
_LEAST_REGISTERS = 24
_NEED_REGISTERS = ("thread_copy", "tma_gather")
_RING_FILLS = ("tma_load", "tma_gather", "thread_copy")


def overlap(kernel: Kernel) -> Kernel:
    plan = plan_of(kernel)
    if plan.explicit or not kernel.find(*ISSUES):
        return kernel
    if not (plan.producer and plan.overlap):
        kernel = Rewriter(kernel).run()
        is_cramped = plan.producer and plan.stages is None
        reason = "overlapping them takes too much memory" if is_cramped else "no ring of two stages feeds it"
        note(kernel, kernel.find(*ISSUES)[0], f"each dot is waited for at once, as {reason}")
        if is_cramped:  # such tiles crowd the registers too
            scheduler = _Scheduler(kernel)
            scheduler.move_registers(scheduler.borrowable())
        return kernel
    return remove_dead_code(_Scheduler(Rewriter(kernel).run()).run())


def _has_dots(op: Op) -> bool:
    return any(inner.name in ISSUES for inner in op.walk())


def _needs_registers(role: Op) -> bool:
    """A lone thread that loads only between its loops of copies can afford to spill there."""
    loops = [op for op in role.walk() if op.name in ("for", "while") and not op.get("parallel")]
    busy = [role] if role["warps"] > 1 else [loop for loop in loops if any(op.name == "tma_load" for op in loop.walk())]
    loads = any(op.name == "load" for each in busy for op in each.walk())
    return loads or any(op.name in _NEED_REGISTERS for op in role.walk())


def _issues_outside_loops(block: Block) -> bool:
    arms = [arm for op in block.ops if op.name == "if" for arm in op.blocks]
    return any(op.name in ISSUES for op in block.ops) or any(map(_issues_outside_loops, arms))


class _Scheduler:
    """Works in place, on its own copy of the kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.plan, self.facts = kernel, plan_of(kernel), Facts(kernel)
        self.role = next(op for op in kernel.find("role") if op["name"] == COMPUTE)
        atom, placement, structure = target_of(kernel).mma, Placement(kernel), Structure(kernel)
        self.others = [role for role in kernel.find("role") if role is not self.role]
        budget = (self.role.get("registers") or consumer_registers(self.plan.consumers)) + self.borrowable()
        self.machine = Machine(atom, self.role["warps"] * WARP // WARPGROUP, budget - SPARE_REGISTERS)
        depths = placement.depths() or placement.least_depths()
        is_ahead = not all(structure.is_read_only(op) for op in kernel.find(*_RING_FILLS))
        self.context = Context(depths, structure.written_groups, is_ahead)
        self.slot_bytes = dict.fromkeys(depths, 0)
        for op in kernel.find("shared"):
            for channel in op.operands:
                self.slot_bytes[channel.source] += op.result.shared.nbytes
        self.halfway: dict[Op, list[Value]] = {}  # by loop of paired trips
        self.takes_turns = self.is_crowded = self.is_thrifty = False

    def run(self) -> Kernel:
        body, warpgroups = self.role.blocks[0], self.machine.warpgroups
        peak = self.schedule(body, self.machine)
        if self.is_thrifty:
            settle_sums(body)
        if peak >= _CROWDED_BETWEEN_LOOPS and not self.is_crowded:
            settle_chunks(body)
        if self.is_crowded or peak >= _CROWDED_BETWEEN_LOOPS:
            self.move_registers(self.borrowable())
        elif self.role.get("registers") and self.others_need_registers() and self.others[0]["warps"] > 1:
            self.move_registers(-min(max(self.role["registers"] - _KEPT - peak, 0) // 8 * 8, _MOST_LENT))
        if self.takes_turns:
            prologue, epilogue = Builder(Block()), Builder(Block())
            start_turns(prologue, warpgroups)
            finish_turns(epilogue, 0, warpgroups)
            body.ops = prologue.block.ops + body.ops[:-1] + epilogue.block.ops + body.ops[-1:]
        return self.kernel

    def others_need_registers(self) -> bool:
        return any(map(_needs_registers, self.others))

    def borrowable(self) -> int:
        """Registers for each thread. A producer that only counts and issues copies can do with the least."""
        if not self.role.get("registers") or self.others_need_registers():
            return 0
        return (self.others[0]["registers"] - _LEAST_REGISTERS) // self.plan.consumers // 8 * 8

    def move_registers(self, each: int) -> None:
        """To each thread that computes, from the other roles."""
        if each:
            self.role.attrs["registers"] += each
            for role in self.others:
                role.attrs["registers"] -= each * self.plan.consumers

    def schedule(self, block: Block, machine: Machine) -> int:
        """Returns the registers that the block's own tiles take."""
        tasks = Tasks(block, self.schedule_nested(block, machine))
        graph = Graph(tasks, self.context)
        problem = problem_of(graph, graph.nodes.values(), 0)
        listing = best_listing(problem, machine)
        if listing.peak > machine.registers and sum(task.kind is Kind.ISSUE for task in tasks.all) > 1:
            listing = min(listing, best_listing(problem, machine, thrifty=True), key=lambda each: each.peak)
        self.is_thrifty |= listing.is_thrifty
        self.claim_stages([(node.task, 0) for node in listing.order])
        reorder(tasks, [node.task for node in listing.order])
        return listing.peak

    def schedule_nested(self, block: Block, machine: Machine) -> dict[Op, Task]:
        """Returns the tasks that the nested loops and branches have become."""
        groups: dict[Op, Task] = {}
        held = self.pair_trips(block, machine)
        ops, block.ops = block.ops, []
        replaced: dict[Value, Value] = {}
        for op in ops:
            for inner in op.walk() if replaced else ():
                inner.operands = [replaced.get(value, value) for value in inner.operands]
            if not op.blocks or not _has_dots(op):
                block.ops.append(op)
                continue
            inner_machine = machine._replace(registers=machine.registers - held[op])
            b = Builder(Block(), op.loc)
            if op.name in ("for", "while") and not op.get("parallel") and not self.has_nested_dots(op):
                results, peak = self.schedule_loop(b, op, inner_machine)
                replaced.update(zip(op.results, results, strict=True))
            else:
                self.note_branches(op)
                peak = max(self.schedule(inner, inner_machine) for inner in op.blocks)
                b.block.ops.append(op)
            block.ops += b.block.ops
            groups |= {task.ops[0]: task for task in _as_tasks(b.block.ops, peak)}
        return groups

    def pair_trips(self, block: Block, machine: Machine) -> dict[Op, int]:
        """Returns `_held_across` of the block that it leaves."""
        held = _held_across(block)
        for loop, taken in list(held.items()):
            room = machine._replace(registers=machine.registers - taken)
            if suits_pairs(loop, room, self.context.depths, self.facts):
                note(self.kernel, loop, "two trips are made one, so that a warpgroup issues two dots at once")
                position, pairs = block.ops.index(loop), in_pairs(loop)
                block.ops[position : position + 1] = pairs.ops
                held |= dict.fromkeys(pairs.ops, taken)
                self.halfway[pairs.loop] = pairs.halfway
        return held

    def note_branches(self, loop: Op) -> None:
        if loop.name not in ("for", "while") or loop.get("parallel"):
            return
        for op in loop.blocks[0].ops:
            is_written = op.name == "if" and not op.operands[0].made_by("any")
            if is_written and any(map(_issues_outside_loops, op.blocks)):
                text = "no dot overlaps the next trip, because of this branch; loop over just the trips that take it"
                note(self.kernel, op, text)

    @staticmethod
    def has_nested_dots(loop: Op) -> bool:
        return any(op.blocks and _has_dots(op) for op in loop.blocks[0].ops)

    def choose(self, loop: Op, machine: Machine, ends: list[Value]) -> tuple[Tasks, Choice]:
        tasks = Tasks(loop.blocks[0], {}, ends)
        rotator = Rotator(Graph(tasks, self.context, trips=2), machine, loop, self.slot_bytes)
        if loop in self.halfway:  # a rotation would part the two dots of a pair
            return tasks, Choice(rotator.evaluate(frozenset()), None)
        return tasks, rotator.choose()

    def order_of(self, loop: Op, machine: Machine) -> tuple[Tasks, Choice]:
        """A chain of sums is one task, which needs all its products at once. If that spills, each sum ends a task."""
        tasks, choice = self.choose(loop, machine, self.halfway.get(loop, []))
        if not _spills(choice, machine):
            return tasks, choice
        sums = [op.result for op in loop.blocks[0].ops if op.name in ("add", "sub") and op.result.is_tile]
        return min((tasks, choice), self.choose(loop, machine, sums), key=lambda each: each[1].rotation.listing.peak)

    def schedule_loop(self, b: Builder, loop: Op, machine: Machine) -> tuple[list[Value], int]:
        tasks, choice = self.order_of(loop, machine)
        late, listing, _ = choice.rotation
        steady = [(node.task, node.trip) for node in listing.order]
        turns = machine.warpgroups if self.suits_turns(steady) else 0
        self.takes_turns |= bool(turns)
        self.claim_stages(steady)
        for line in describe_loop(choice, machine, self.slot_bytes, self.context.depths, turns):
            note(self.kernel, loop, line)
        held = self.machine.registers - machine.registers
        self.is_thrifty |= listing.is_thrifty
        self.is_crowded |= held + listing.peak >= _CROWDED
        if _spills(choice, machine):
            warn_of_spill(self.kernel, loop, held + listing.peak, self.machine.registers + SPARE_REGISTERS)
        attrs = {"spare": machine.registers - self.borrowable() - listing.peak} if loop.name == "for" else {}
        if not late:
            reorder(tasks, [task for task, _ in steady], turns)
            loop.attrs |= attrs
            b.block.ops.append(loop)
            return loop.results, listing.peak
        start, stop = loop.operands[0], loop.operands[loop.name == "for"]
        if start.constant is True or (loop.name == "for" and self.facts[start].hi < self.facts[stop].lo):
            return rotated(b, loop, tasks, steady, turns, **attrs), listing.peak
        with b.inside(Block()) as some_trips:
            b.op("yield", rotated(b, loop, tasks, steady, turns, **attrs))
        with b.inside(Block()) as no_trips:
            b.op("yield", loop.operands[len(loop.operands) - len(loop.results) :])
        is_entered = b.apply("lt", start, stop) if loop.name == "for" else start
        return b.op(
            "if", [is_entered], [value.type for value in loop.results], [some_trips, no_trips]
        ).results, listing.peak

    def claim_stages(self, steps: list[Step]) -> None:
        """The graph lets a role hold two slots of a ring, where there seemed to be room for two."""
        for task, _ in steps:
            if task.kind is Kind.WAIT and self.context.depths[channel := task.op.operands[0].source] > 1:
                channel.attrs["least_stages"] = 2

    def suits_turns(self, steady: list[Step]) -> bool:
        """One warpgroup's arithmetic can run beside another's dots if they issue in one burst, and share no barrier."""
        machine, tasks = self.machine, [task for task, _ in steady]
        issues = [position for position, task in enumerate(tasks) if task.kind is Kind.ISSUE]
        if machine.warpgroups == 1 or machine.atom.scope != "warpgroup" or not issues or _has_barrier(tasks):
            return False
        if len(issues) == 1:  # left alone, warpgroups with an operand in registers stay in step, and idle together
            return tasks[issues[0]].op.operands[0].is_tile
        is_burst = not any(task.kind is Kind.COMPLETION for task in tasks[issues[0] : issues[-1]])
        dots = sum(dot_cycles(tasks[position].op, machine.atom) for position in issues)
        arithmetic = machine.warpgroups * sum(task.work.cycles for task in tasks)
        return is_burst and arithmetic >= _TURNS_FROM * dots


def _spills(choice: Choice, machine: Machine) -> bool:
    return choice.rotation.listing.peak > machine.registers + SPARE_REGISTERS + _DOUBTFUL


def _has_barrier(tasks: list[Task]) -> bool:
    ops = [op for task in tasks for op in task.walk()]
    writes_temporary = any(touch.writes and touch.memory.get("temporary") for op in ops for touch in touches(op))
    return writes_temporary or any(op.name in ("sync", "any", "acquire") or op.get("by") == "role" for op in ops)


def _as_tasks(ops: list[Op], peak: int) -> list[Task]:
    """Scheduled ops as one task, or as two if they end by waiting for a dot."""
    last = max((position for position, op in enumerate(ops) if op.name in COMPLETIONS), default=len(ops))
    nested = Task(ops[:last], Kind.NESTED, inner_registers=peak)
    if last == len(ops):
        return [nested]
    nested.partner = Task(ops[last:], Kind.DRAIN, partner=nested)
    return [nested, nested.partner]


def _held_across(block: Block) -> dict[Op, int]:
    """For each op with blocks, the registers of the earlier tiles that it, or a later op, needs."""
    roots: dict[Value, set[Value]] = {}
    for op in filter(is_free, block.ops):
        roots[op.result] = {root for value in op.operands for root in roots.get(value, {value})}
    own = {*block.args, *(result for op in block.ops for result in op.results)}
    held, live = {}, set[Value]()

    def tiles(values: list[Value]) -> set[Value]:
        return {root for value in values for root in roots.get(value, {value}) if root in own and root.is_tile}

    for op in reversed(block.ops):
        live.difference_update(op.results)
        if op.blocks:
            live |= tiles([value for inner in op.blocks for value in outer_operands(inner.ops)])
            held[op] = sum(map(registers, live))
        live |= set() if is_free(op) else tiles(op.operands)
    return held
