"""`tmajit opt`: runs passes on IR text."""

import argparse
from pathlib import Path
from typing import Any

import tmajit as tj
from tmajit.ir.hardware.targets import DEFAULT_TARGET, TARGETS


def register(commands: Any) -> None:
    parser = commands.add_parser("opt", help="run passes on IR text, and print the result")
    parser.add_argument("file", metavar="FILE", type=Path, help="IR text, as `tmajit dump` prints it")
    parser.add_argument("--passes", default="", metavar="A,B", help="in this order; with none, the text is verified")
    parser.add_argument("--target", help=f"one of {', '.join(TARGETS)} (default: the text's, or {DEFAULT_TARGET})")
    parser.set_defaults(run=_opt)


def _opt(options: argparse.Namespace) -> int:
    from tmajit.passes.pipeline import optimize_text  # other commands start without loading the passes

    try:
        text = options.file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise tj.ArgumentError(f"cannot read {options.file}: {error}", fix="name a file of IR text in UTF-8") from None
    names = options.passes.lower().replace(",", " ").split()
    print(optimize_text(text, names, options.target, source=str(options.file)), end="")
    return 0
