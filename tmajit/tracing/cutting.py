"""Cuts a whole function's trace into one device kernel for each launch.

A `tiles` loop is a launch, and so is each stretch between loops and calls that has an effect. Every launch computes
again the values that it takes from outside.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tmajit.ir.core import Block, Kernel, Op
from tmajit.ir.errors import CompileError
from tmajit.ir.host_program import LOG, Launch
from tmajit.ir.ops import OPS
from tmajit.ir.schedule import Schedule
from tmajit.language.allocation import Fills
from tmajit.language.core.class_steps import passed_on
from tmajit.language.core.context import Tracer
from tmajit.language.core.host_values import HostValues
from tmajit.tracing.kernel_calls import KernelCall, KernelCalls
from tmajit.tracing.traced import DeviceKernel, Log


def accessed(ops: Iterable[Op], how: str) -> Iterator[tuple[Op, int]]:
    """Each op within these that "reads" or "writes" global memory, with the number of its tensor."""
    for op in (inner for each in ops for inner in each.walk()):
        if getattr(OPS[op.name], how) == "global":
            # The first operand leads to its view or map, and on to the tensor and the pointer.
            value = op.operands[0]
            while value.source.name != "pointer":
                value = value.source.operands[0]
            yield op, value.source["index"]


class Cutter:
    def __init__(self, b: Tracer, names: Sequence[str], log: Log | None) -> None:
        self._b, self._names, self._log = b, names, log
        self._host = b.part(HostValues)
        self._calls = b.part(KernelCalls).by_marker
        self._places = {op: place for place, op in enumerate(b.kernel.body.ops)}
        self._writes: list[tuple[int, set[int]]] = []  # where each launch so far ends, and the groups that it writes

    def cut(self) -> list[KernelCall]:
        """Also takes the marks of calls out of the trace."""
        body = self._b.kernel.body
        parts = []
        for is_boundary, run in groupby(filter(self._has_effect, body.ops), self._is_boundary):
            for roots in [[op] for op in run] if is_boundary else [list(run)]:
                part = self._calls.get(roots[0]) or self._own_launch(roots)
                self._writes.append((self._places[roots[-1]], set(map(self._host.group_of, part.written))))
                parts.append(part)
        body.ops = [op for op in body.ops if op not in self._calls]
        return parts

    def _is_boundary(self, op: Op) -> bool:
        return op in self._calls or op.name == "tiles"

    def _has_effect(self, op: Op) -> bool:
        if self._is_boundary(op):
            return True
        return op not in self._host.lifted and any(not OPS[inner.name].removable for inner in op.walk())

    def _own_launch(self, roots: list[Op]) -> KernelCall:
        host, ops = self._host, self._with_inputs(roots)
        used = {op["index"] for op in ops if op.name in ("pointer", "arg")}
        arguments = [*passed_on(host.steps, self._b.classes), LOG if host.arity in used else None]
        arguments += [array.view if index in used else None for index, array in host.tensors.items()]
        kernel = DeviceKernel(
            Kernel(self._b.kernel.name, Block([], ops)),
            Schedule() if roots[0] in self._b.part(Fills) else None,
            self._log if host.arity in used else None,
        )
        launch = Launch((*self._names, LOG, *host.names.values()), tuple(arguments))
        return KernelCall([kernel], [launch], self._buffers(roots, "writes"))

    def _buffers(self, ops: Sequence[Op], how: str) -> set[int]:
        return {self._host.array(index).buffer for _, index in accessed(ops, how) if index != self._host.arity}

    def _with_inputs(self, roots: list[Op]) -> list[Op]:
        found, waiting = set(roots), list(roots)
        while waiting:
            for operand in (operand for inner in waiting.pop().walk() for operand in inner.operands):
                if operand.op in self._places and operand.op not in found:
                    self._check_can_repeat(operand.source)
                    found.add(operand.source)
                    waiting.append(operand.source)
        return sorted(found, key=self._places.__getitem__)

    def _check_can_repeat(self, op: Op) -> None:
        if self._has_effect(op):
            raise CompileError(
                "a later launch uses this value, and computing it again would repeat its effect",
                fix="store it in a tensor from tj.allocate, and load it where it is needed",
                loc=op.loc,
            )
        read = set(map(self._host.group_of, self._buffers([op], "reads")))
        if any(place > self._places[op] and read & written for place, written in self._writes):
            raise CompileError(
                "this reads memory that is then written, and a later launch uses the old value",
                fix="read it after that write, or keep it in a tensor from tj.allocate",
                loc=op.loc,
            )
