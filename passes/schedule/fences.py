"""Adds the barriers and fences that the compiler's own accesses to shared and tensor memory need, from their effects.

| After | Before | Comes |
| an access to a temporary | a conflicting one by other threads | a barrier of the role, as late as it can |
| the rings' last use | a write to a buffer that takes their bytes | a barrier of the role |
| a thread's write | an asynchronous read | a proxy fence: after the write, or for a ring after the wait |
| a thread's read of a ring | an asynchronous write | a proxy fence, before the release |
| a tcgen05 instruction | a signal to another thread, and the reverse | a tcgen05 fence |

What users declare in `hw` is theirs to order.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tmajit.ir.builder import Builder
from tmajit.ir.core import Block, Kernel, Op
from tmajit.ir.ops import OPS
from tmajit.passes.analysis.effects import Touch, touches
from tmajit.passes.analysis.structure import LOOPS
from tmajit.passes.choices import plan_of
from tmajit.passes.rewriter import Replacement, Rewriter


class _Pending(NamedTuple):
    """An access to a temporary since the role's last barrier. One that is `in_flight` ends at a later wait."""

    memory: Op
    writes: bool
    in_flight: bool = False


_State = frozenset[_Pending]


def fences(kernel: Kernel) -> Kernel:
    return _Fencer(kernel).run() if kernel.find("shared", "tmem") else kernel


def tensor_memory_barrier(b: Builder, scope: str, relaxed: bool | None = None) -> None:
    """A barrier that also orders tcgen05 instructions."""
    b.op("tcgen05_fence", when="before")
    b.op("sync", scope=scope, relaxed=relaxed)
    b.op("tcgen05_fence", when="after")


class _Fencer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.explicit = plan_of(kernel).explicit
        self.touches = {op: [touch for touch in touches(op) if self.is_ours(touch.memory)] for op in kernel.walk()}
        self.uses: dict[Op, set[str]] = defaultdict(set)  # of each declaration
        self.memories: dict[Op, set[Op]] = defaultdict(set)  # of each channel
        for touch in (touch for found in self.touches.values() for touch in found):
            self.uses[touch.memory].add(_use(touch))
            for channel in touch.memory.operands:
                self.memories[channel.source].add(touch.memory)
        self.barriers: dict[Op, bool] = {}  # before or in place of an op, and whether for tensor memory
        after_rings = (op for op, found in self.touches.items() for touch in found if touch.memory.get("after_rings"))
        if first := next(after_rings, None):
            self.barriers[first] = False
        self.leftovers: dict[Op, _State] = {}
        while True:  # what one round finds at the end of a loop, the next brings to its start
            before = dict(self.leftovers), dict(self.barriers)
            self.scan(kernel.body, frozenset())
            if before == (self.leftovers, self.barriers):
                break

    def is_ours(self, declaration: Op) -> bool:
        return not self.explicit or bool(declaration.get("temporary"))

    def temporaries(self, op: Op) -> Iterator[Touch]:
        return (touch for inner in op.walk() for touch in self.touches[inner] if touch.memory.get("temporary"))

    def scan(self, block: Block, state: _State) -> _State:
        for op in block.ops:
            is_barrier = op.name == "sync" and op["scope"] != "warp"
            if op.name == "any":  # it is a barrier too, but none for tensor memory
                state = frozenset(each for each in state if each.in_flight or each.memory.name == "tmem")
            if is_barrier or op in self.barriers or (state and self.must_wait(op, state)):
                self.barriers[op] = self.barriers.get(op) or any(each.memory.name == "tmem" for each in state)
                state = frozenset(each for each in state if each.in_flight)
            if op.name in LOOPS:
                self.leftovers[op] = self.scan(op.blocks[0], state | self.leftovers.get(op, frozenset()))
                state |= self.leftovers[op]
            elif op.name in ("if", "role"):
                state = frozenset().union(
                    *(self.scan(inner, state) for inner in op.blocks), state if op.name == "role" else ()
                )
            elif op.name == "wgmma_wait":
                landed = {each._replace(in_flight=False) for each in state}
                state = frozenset(landed) | (state if op["pending"] else frozenset())
            elif not op.blocks:  # an elected thread's tcgen05 MMA leaves nothing: every thread waits for it
                state |= {_Pending(touch.memory, touch.writes, touch.is_async) for touch in self.temporaries(op)}
        return state

    def must_wait(self, op: Op, state: _State) -> bool:
        if op.name in ("if", "role"):
            return False
        found = list(self.temporaries(op))
        if op.name in LOOPS:  # what the loop only reads is waited for once, ahead of it
            written = {touch.memory for touch in found if touch.writes}
            found = [touch for touch in found if touch.memory not in written]
        return any(_conflict(earlier, touch) for touch in found for earlier in state if not earlier.in_flight)

    def visit(self, op: Op) -> Replacement:
        b = self.b
        if op.name == "sync" and self.barriers.get(op):
            tensor_memory_barrier(b, **op.attrs)
            return None
        if self.barriers.get(op):
            tensor_memory_barrier(b, "role")
        elif op in self.barriers and op.name != "sync":
            b.op("sync", scope="role")
        channel = op.operands[0].source if op.name in ("wait", "release") and not op.get("skip") else None

        def has(*uses: str) -> bool:
            return any(self.uses[memory].issuperset(uses) for memory in self.memories[channel]) if channel else False

        if op.name == "release" and has("thread read", "async write"):
            b.op("fence_proxy", space="shared")
        if op.name == "release" and has("tmem"):
            b.op("tcgen05_fence", when="before")
        if op.name == "tcgen05_mma" and self.touches[op]:
            b.op("tcgen05_fence", when="after")
        results = self.copy(op)
        if op.name == "wait" and channel and (has("tmem") or channel.get("temporary")):
            b.op("tcgen05_fence", when="after")
        written = [touch.memory for touch in self.touches[op] if touch.writes and not touch.memory.operands]
        is_read_async = OPS[op.name].proxy == "generic" and any("async read" in self.uses[each] for each in written)
        if is_read_async or (op.name == "wait" and has("thread write", "async read")):
            b.op("fence_proxy", space="shared")
        if op.name == "bulk_wait" and not op["read"] and not self.explicit:  # the stores are to be read, or overwritten
            b.op("fence_proxy", space="global")
        return results


def _use(touch: Touch) -> str:
    if touch.memory.name == "tmem":
        return "tmem"
    return ("async " if touch.is_async else "thread ") + ("write" if touch.writes else "read")


def _extent(declaration: Op) -> range:
    size = declaration["columns"] if declaration.name == "tmem" else declaration.result.shared.nbytes
    return range(declaration["offset"], declaration["offset"] + size)


def _conflict(earlier: _Pending, touch: Touch) -> bool:
    if earlier.memory.name != touch.memory.name or not (earlier.writes or touch.writes):
        return False
    if earlier.memory is touch.memory and not touch.is_async:
        # A thread keeps to its own cells of an accumulator, and the parts of one buffer do not overlap.
        return touch.memory.name == "shared" and not (earlier.writes and touch.writes)
    first, second = _extent(earlier.memory), _extent(touch.memory)
    return first.start < second.stop and second.start < first.stop
