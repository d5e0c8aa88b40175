"""`tj.load_bundle`."""

import inspect
import os
from pathlib import Path

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import DEFAULT_TARGET, TARGETS, Target
from tmajit.language.core.argument_classes import ArgumentClass, TensorClass
from tmajit.runtime.arguments.call import DEFAULT_SCHEDULE, Call
from tmajit.runtime.arguments.parameters import Parameters
from tmajit.runtime.bundles import admission, manifest
from tmajit.runtime.bundles.manifest import Build, BundleError, Manifest
from tmajit.runtime.cache import program_json
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.executable import Executable
from tmajit.runtime.launch.host_program import Evaluator, HostProgram


class _LoadedBuild:
    def __init__(self, build: Build, names: tuple[str, ...]) -> None:
        self.target = build.program.target
        self.classes = build.classes
        self._checks = Evaluator(admission.checks(build, names))
        host = HostProgram(admission.with_normalised_strides(build))
        self.executable = Executable(host, build.written, lambda: True, None, build.cubin)

    def check(self, call: Call) -> None:
        for name, built, given in zip(call.names, self.classes, call.classes, strict=True):
            if _kind(built) != _kind(given):
                raise ArgumentError(
                    f"{name!r} must be {_kind(built)}, got {_kind(given)}",
                    fix="pass that, or build the bundle for these arguments too",
                )
        self._checks.values(call)


def _kind(argument: ArgumentClass) -> str:
    if isinstance(argument, TensorClass):
        return f"an array of {argument.dtype} with rank {argument.rank}"
    return "None" if argument is None else f"a Python {argument.kind}"


def _annotation(argument: ArgumentClass) -> object:
    if isinstance(argument, TensorClass):
        return inspect.Parameter.empty
    return argument and {"int": int, "float": float, "bool": bool}[argument.kind]


class Bundle(Dispatcher):
    """A kernel from a bundle. It is called like the kernel, without constants."""

    def __init__(self, contents: Manifest) -> None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = zip(contents.parameters, map(_annotation, contents.builds[0].classes), strict=True)
        signature = inspect.Signature([inspect.Parameter(name, kind, annotation=hint) for name, hint in parameters])
        super().__init__(Parameters(contents.name, signature))
        self.name = contents.name
        self._builds = [_LoadedBuild(build, contents.parameters) for build in contents.builds]

    def __repr__(self) -> str:
        return f"<tmajit bundle {self.name}{self._parameters.signature} for {', '.join(self.targets)}>"

    @property
    def targets(self) -> tuple[str, ...]:
        """Those that it was built for."""
        return tuple(dict.fromkeys(build.target for build in self._builds if build.target in TARGETS))

    def _default_target(self) -> str:
        return DEFAULT_TARGET if DEFAULT_TARGET in self.targets else self.targets[0]

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        if call.schedule is not DEFAULT_SCHEDULE:
            raise ArgumentError(f"the bundle {self.name} has a fixed schedule", fix="give it to `tmajit build`")
        refusals = []
        for build in self._builds:
            if build.target == target.name:
                try:
                    build.check(call)
                    return build.executable
                except ArgumentError as error:
                    refusals.append(error)
        if not refusals:
            raise ArgumentError(
                f"the bundle {self.name} was built for {', '.join(self.targets)}, not for {target.name}",
                fix=f"build it with --target {target.name}",
            )
        reasons = "\n  or ".join(dict.fromkeys(error.rule for error in refusals))
        raise ArgumentError(f"the bundle {self.name} was not built for these arguments: {reasons}", fix=refusals[0].fix)


def load_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Opens what `tmajit build` wrote. It needs neither the kernel's source nor LLVM."""
    contents = manifest.read(Path(folder))
    try:
        return Bundle(contents)
    except (*program_json.MALFORMED, AssertionError):
        raise BundleError(f"the bundle {folder} describes its arguments wrongly", fix="build it again") from None
