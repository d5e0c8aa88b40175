"""`tmajit profile`: draws where the time goes inside a kernel, on the GPU."""

import argparse
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

import tmajit as tj
from tmajit.cli import requests
from tmajit.cli.check import random_inputs

_ALIGNMENT = 256


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("profile", help="draw each role's work and waits, as measured on the GPU")
    requests.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", default="profile", help="writes OUTPUT.svg and OUTPUT.json (default: profile)"
    )
    parser.set_defaults(run=_profile)


def _on_device(array: np.ndarray) -> tj.DeviceArray:
    """A copy with the same strides and alignment, since both decide how the kernel is compiled."""
    low, high = byte_bounds(array)
    start = low % _ALIGNMENT + array.ctypes.data - low
    memory = np.zeros(high - low + _ALIGNMENT, np.uint8)
    np.ndarray(array.shape, array.dtype, memory.data, start, array.strides)[...] = array
    copy, strides = tj.to_device(memory), [stride // array.itemsize for stride in array.strides]
    return tj.from_pointer(copy.address + start, array.shape, array.dtype, strides=strides, owner=copy)


def _profile(options: argparse.Namespace) -> int:
    from tmajit.cli import timeline
    from tmajit.runtime.profiling import profile

    request = requests.read(options)
    args = [_on_device(value) if isinstance(value, np.ndarray) else value for value in random_inputs(request, 0)]
    lanes = profile(request.kernel, *args, **request.options)
    print(timeline.summary(lanes) or "the kernel had no tiles to run")
    for suffix, text in ((".svg", timeline.picture(lanes, request.kernel.__name__)), (".json", timeline.trace(lanes))):
        try:
            Path(options.output + suffix).write_text(text, encoding="utf-8")
        except OSError as error:
            raise tj.ArgumentError(
                f"cannot write {error.filename}: {error.strerror}", fix="choose another -o"
            ) from None
    print(f"wrote {options.output}.svg, and {options.output}.json for Perfetto")
    return 0
