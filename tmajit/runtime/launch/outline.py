"""What a call would do, for the frameworks that must know before it runs."""

from typing import NamedTuple

from tmajit.ir.host_program import HostProgram, View
from tmajit.ir.steps import needed_by
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arrays import Array, stand_in
from tmajit.runtime.launch.evaluation import values_of, viewed
from tmajit.runtime.launch.executable import Executable
from tmajit.tracing.traced import Traced


class Outline(NamedTuple):
    call: Call
    traced: Traced | Executable

    @property
    def host(self) -> HostProgram:
        return self.traced.host

    def results(self) -> list[Array]:
        """Stand-ins for them. It raises for a call that the kernel refuses."""
        host, call = self.host, self.call
        values, buffers = values_of(host.steps, call), list(call.arguments)
        for _, view in host.allocations:
            made = viewed(view, (), values)
            buffers.append(stand_in(made.shape, made.strides, made.dtype, call.device(), len(buffers)))
        listed = [viewed(each, buffers, values) if isinstance(each, View) else buffers[each] for each in host.results]
        return [each for each in listed if isinstance(each, Array)]

    def deciding_numbers(self) -> set[int]:
        """The number arguments on whose values the kernel's own code has branched."""
        steps = self.host.steps
        branches = [position for position, step in enumerate(steps) if step.attrs.get("is_branch")]
        sources = (steps[position] for position in needed_by(steps, branches))
        branched = {step.attrs["index"] for step in sources if step.op == "arg" and step.attrs["field"] == "value"}
        statics = self.traced.statics if isinstance(self.traced, Traced) else ()
        return branched | {field.argument for field, _ in statics if field.field == "value"}
