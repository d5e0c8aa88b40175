"""`tmajit dump` and `tmajit explain`."""

import argparse

import tmajit as tj
from tmajit.cli import requests
from tmajit.ir.text.printer import print_kernel

_TEXT_STAGES = ("llvm", "ptx", "sass")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    dump = commands.add_parser("dump", help="print a kernel's IR, LLVM IR, PTX or SASS")
    requests.add_arguments(dump)
    requests.add_target(dump)
    requests.add_sms(dump)
    dump.add_argument("--stage", default="ptx", help="trace, a pass's name, llvm, ptx or sass (default: %(default)s)")
    dump.set_defaults(run=_dump)

    explain = commands.add_parser("explain", help="say what the compiler chose for a kernel, and why")
    requests.add_arguments(explain)
    requests.add_target(explain)
    requests.add_sms(explain)
    explain.set_defaults(run=_explain)


def _dump(options: argparse.Namespace) -> int:
    request = requests.read(options)
    keywords = {**request.options, "target": options.target}
    with requests.machine(options):
        if options.stage == "trace":  # worth having even for a kernel that the passes refuse
            call, _ = request.kernel._compile_request(tuple(request.args), keywords)
            text = "\n".join(print_kernel(each.kernel) for each in request.kernel._variant(call).traced.kernels)
        else:
            text = _stage(request.kernel.compile(*request.args, **keywords), options.stage)
    print(text.rstrip("\n"))
    return 0


def _stage(built: tj.Built, stage: str) -> str:
    if stage in _TEXT_STAGES:
        return getattr(built, stage)
    if stage not in built.stages:
        every = ", ".join((*built.stages, *_TEXT_STAGES))
        raise tj.ArgumentError(f"there is no stage {stage!r}", fix=f"use one of {every}")
    return built.ir(after=stage)


def _explain(options: argparse.Namespace) -> int:
    request = requests.read(options)
    with requests.machine(options):
        built = request.kernel.compile(*request.args, **request.options, target=options.target)
    print(built.explain().rstrip("\n"))
    return 0
