"""`tj.load_bundle`."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import TARGETS, Target, default_target
from tmajit.ir.steps import CONDITIONS, Step, Steps, Term
from tmajit.language.core.argument_classes import ArgumentClass, TensorClass
from tmajit.runtime.arguments.call import DEFAULT_SCHEDULE, Call
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.bundles import admission, manifest
from tmajit.runtime.bundles.manifest import Build, BundleError, Manifest
from tmajit.runtime.cache import program_json
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.evaluation import first_unmet, values_of
from tmajit.runtime.launch.executable import Executable
from tmajit.tracing.traced import always


class _LoadedBuild:
    def __init__(self, build: Build, names: tuple[str, ...]) -> None:
        self.build = build
        self.host = admission.admitted(build, names)
        self.kinds = list(map(_kind, build.classes))
        self._preferences = [step for step in self.host.steps if step.op == "prefer"]
        self._executables: dict[tuple[int, ...], Executable] = {}

    def objection(self, call: Call, *, is_choosy: bool) -> ArgumentError | None:
        """Why another build should be tried. A choosy one also objects if it is right but not the fastest."""
        for name, built, given in zip(call.names, self.kinds, map(_kind, call.classes), strict=True):
            if built != given:
                return ArgumentError(
                    f"{name!r} must be {built}, got {given}",
                    fix="pass that, or build the bundle for these arguments too",
                )
        unmet = first_unmet(self.host, call.field, CONDITIONS if is_choosy else ("require", "expect"))
        if unmet is None or unmet.op == "require":
            return None
        return ArgumentError(f"{admission.reason_of(unmet)}\n    in the call {call}", fix=admission.FIX)

    def executable(self, call: Call, earlier: Sequence["_LoadedBuild"]) -> Executable:
        """It admits only the calls that would come to this build for the same reasons."""
        values = values_of(self.host.steps, call)
        verdicts = tuple(values[step.operands[0]] for step in self._preferences)
        if verdicts not in self._executables:
            steps, remaining = Steps(), iter(verdicts)

            def with_this_verdict(step: Step, operands: list[Term]) -> Term | None:
                return steps.add("prefer", operands[0].equals(next(remaining))) if step.op == "prefer" else None

            terms = steps.include(self.host.steps, with_this_verdict)
            for other in earlier:
                if (other.kinds, other.build.target) == (self.kinds, self.build.target) and not other._preferences:
                    steps.add("expect", ~other._accepts(steps))
            build, logs = self.build, (None,) * len(self.build.programs)
            host = self.host.over(steps, terms)
            self._executables[verdicts] = Executable(
                host, build.programs, logs, build.written, always, (), build.cubins
            )
        return self._executables[verdicts]

    def _accepts(self, steps: Steps) -> Term:
        """Its allocations have other numbers than the host's, but in a check each has the same address."""
        terms = steps.include(self.host.steps, lambda step, operands: operands[0] if step.op in CONDITIONS else None)
        return steps.all(term for step, term in zip(self.host.steps, terms, strict=True) if step.op == "expect")


def _kind(argument: ArgumentClass) -> str:
    if isinstance(argument, TensorClass):
        return f"an array of {argument.dtype} with rank {argument.rank}"
    return "None" if argument is None else f"a Python {argument.kind}"


def _annotation(argument: ArgumentClass) -> object:
    if isinstance(argument, TensorClass):
        return inspect.Parameter.empty
    return argument and {"int": int, "float": float, "bool": bool}[argument.kind]


class Bundle(Dispatcher):
    """A kernel from a bundle. It is called like the kernel, without constants. A `None` at the end may be left out."""

    def __init__(self, contents: Manifest) -> None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = zip(contents.parameters, map(_annotation, contents.builds[0].classes), strict=True)
        listed = [inspect.Parameter(name, kind, annotation=hint) for name, hint in parameters]
        for index in reversed(range(len(listed))):
            if any(build.classes[index] is not None for build in contents.builds):
                break
            listed[index] = listed[index].replace(default=None)
        super().__init__(Parameters(contents.name, inspect.Signature(listed)))
        self.name = contents.name
        self._result_count = len(contents.builds[0].host.results)
        self._builds = [_LoadedBuild(build, contents.parameters) for build in contents.builds]

    def __repr__(self) -> str:
        return f"<tmajit bundle {self.name}{self._parameters.signature} for {', '.join(self.targets)}>"

    @property
    def targets(self) -> tuple[str, ...]:
        """Those that it was built for."""
        return tuple(dict.fromkeys(each.build.target for each in self._builds if each.build.target in TARGETS))

    def _default_target(self) -> str:
        usual = default_target().name
        return usual if usual in self.targets else self.targets[0]

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        if call.schedule is not DEFAULT_SCHEDULE:
            raise ArgumentError(f"the bundle {self.name} has a fixed schedule", fix="give it to `tmajit build`")
        refusals: list[ArgumentError] = []
        for is_choosy in (True, False):
            refusals = []
            for number, each in enumerate(self._builds):
                if each.build.target == target.name:
                    if (objection := each.objection(call, is_choosy=is_choosy)) is None:
                        return each.executable(call, self._builds[:number])
                    refusals.append(objection)
        if not refusals:
            raise ArgumentError(
                f"the bundle {self.name} was built for {', '.join(self.targets)}, not for {target.name}",
                fix=f"build it with --target {target.name}",
            )
        reasons = "\n  or ".join(dict.fromkeys(error.rule for error in refusals))
        raise ArgumentError(f"the bundle {self.name} was not built for these arguments: {reasons}", fix=refusals[0].fix)


def load_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Opens what `tmajit build` wrote. It needs no source, and compiles nothing for the GPU."""
    contents = manifest.read(Path(folder))
    try:
        return Bundle(contents)
    except (*program_json.MALFORMED, AssertionError):
        raise BundleError(f"the bundle {folder} describes its arguments wrongly", fix="build it again") from None
