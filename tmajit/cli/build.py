"""`tmajit build`: compiles a kernel into a bundle."""

import argparse
import re
from collections.abc import Sequence

import tmajit as tj
from tmajit.backends.cuda import toolkit
from tmajit.cli import requests, values
from tmajit.ir.hardware.targets import DEFAULT_TARGET, default_target, target_named

_RANGE = re.compile(r"([^\W\d]\w*)=(\d+)\.\.(\d+)")
_SAMPLES_PER_DOUBLING = 16


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("build", help="compile a kernel ahead of time, for Python and C")
    requests.add_arguments(parser)
    parser.add_argument("--target", action="append", help=f"repeatable (default: {DEFAULT_TARGET})")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--name", help="the prefix of the C functions (default: the kernel's name)")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="NAME=LOW..HIGH",
        help="builds the variants that these sizes call for, where NAME stands in a shape; repeatable",
    )
    requests.add_sms(parser)
    parser.set_defaults(run=_build)


def _build(options: argparse.Namespace) -> int:
    targets = list(dict.fromkeys(target_named(name).name for name in options.target or [default_target().name]))
    every = requests.read_each(options, _with_sizes(options.arguments, options.vary))
    with requests.machine(options):
        builds = tj.compile_many(each for target in targets for each in _one_for_each_variant(every, target))
    tj.save_bundle(options.output, builds, name=options.name)
    variants = f", with {len(builds)} builds" if options.vary else ""
    print(f"Wrote {options.output} for {', '.join(targets)}{variants}.")
    if toolkit.find("ptxas") is None:
        print(f"It has no cubins, so the driver will compile its PTX at each load. For cubins, {toolkit.INSTALL_HINT}.")
    return 0


def _one_for_each_variant(
    every: Sequence[requests.Request], target: str
) -> list[tuple[tj.Kernel, list[values.Value], dict[str, object]]]:
    """Those of the largest sizes come first, and so serve the calls whose own variant is missing."""
    found: dict[object, tuple[tj.Kernel, list[values.Value], dict[str, object]]] = {}
    for request in reversed(every):
        options = request.options | {"target": target}
        call, _ = request.kernel._compile_request(tuple(request.args), options)
        found.setdefault(request.kernel._variant(call), (request.kernel, request.args, options))
    return list(found.values())


def _with_sizes(words: Sequence[str], ranges: Sequence[str]) -> list[list[str]]:
    """The arguments, once for each combination of sizes."""
    lists = [list(words)]
    for text in ranges:
        given = _RANGE.fullmatch(text)
        if given is None or int(given[2]) > int(given[3]):
            raise tj.ArgumentError(f"--vary takes NAME=LOW..HIGH, got {text!r}", fix="write it like M=1..4096")
        name = re.compile(rf"(?<=[\[,])\s*{given[1]}\s*(?=[,\]])")
        if not any(map(name.search, words)):
            raise tj.ArgumentError(f"no shape has the size {given[1]}", fix=f"write one like 'bf16[{given[1]},1024]'")
        sizes = _samples(int(given[2]), int(given[3]), _SAMPLES_PER_DOUBLING if len(ranges) == 1 else 2)
        lists = [[name.sub(str(size), word) for word in each] for each in lists for size in sizes]
    return lists


def _samples(low: int, high: int, per_doubling: int) -> list[int]:
    """Round sizes and the next after each, since alignment and the count of tiles both change there."""
    sizes, size = {low, high}, 1
    while size < high:
        sizes |= {size, size + 1}
        size += max(1, 2 ** (size.bit_length() - 1) // per_doubling)
    return sorted(size for size in sizes if low <= size <= high)
