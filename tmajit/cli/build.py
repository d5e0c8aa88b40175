"""`tmajit build`: compiles a kernel into a bundle."""

import argparse

import tmajit as tj
from tmajit.backends.cuda import toolkit
from tmajit.cli import requests
from tmajit.ir.hardware.targets import DEFAULT_TARGET, target_named


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("build", help="compile a kernel ahead of time, for Python and C")
    requests.add_arguments(parser)
    parser.add_argument("--target", action="append", help=f"repeatable (default: {DEFAULT_TARGET})")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--name", help="the prefix of the C functions (default: the kernel's name)")
    parser.set_defaults(run=_build)


def _build(options: argparse.Namespace) -> int:
    targets = list(dict.fromkeys(target_named(name).name for name in options.target or [DEFAULT_TARGET]))
    request = requests.read(options)
    builds = tj.compile_many([(request.kernel, request.args, request.options | {"target": each}) for each in targets])
    tj.save_bundle(options.output, builds, name=options.name)
    print(f"Wrote {options.output} for {', '.join(targets)}.")
    if toolkit.find("ptxas") is None:
        print(f"It has no cubins, so the driver will compile its PTX at each load. For cubins, {toolkit.INSTALL_HINT}.")
    return 0
