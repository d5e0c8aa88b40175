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

    def allocations(self) -> list[Array]:
        """Stand-ins for them, as for the results. It raises for a call that the kernel refuses."""
        values, device = values_of(self.host.steps, self.call), self.call.device()
        made = enumerate((viewed(view, (), values) for _, view in self.host.allocations), self.host.arity)
        return [stand_in(each.shape, each.strides, each.dtype, device, position) for position, each in made]

    def results(self) -> list[Array]:
        host, buffers = self.host, [*self.call.arguments, *self.allocations()]
        values = values_of(host.steps, self.call)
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
