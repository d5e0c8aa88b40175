"""The functions that CUDA's driver supplies to a kernel: those behind `assert`, `printf`, `malloc` and `free`."""

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import load, resolve
from ..formats import UNSIGNED
from ..lanes import Lanes
from ..machine import Launch, Warp

HEAP_BYTES = 8 << 20  # CUDA's default
_STRING_STEP = 16
_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_INTEGER_BITS = {"hh": 8, "h": 16, None: 32}  # every other length has 64


def _fetch(warp: Warp, lane: int, address: int, size: int, count: int = 1) -> bytes:
    """`count` pieces of `size` bytes at a generic address."""
    addresses = np.array([address], np.uint64).view(np.int64) + size * np.arange(count)
    target = resolve(warp, None, addresses)[0]
    return load(warp, target, np.full(len(target[1]), lane), size, kind=None).tobytes()


def _string(warp: Warp, lane: int, address: int) -> str:
    text = piece = b""
    while b"\0" not in piece:
        try:
            piece = _fetch(warp, lane, address + len(text), 1, _STRING_STEP)
        except KernelFault:  # the string may end just before its memory does
            piece = _fetch(warp, lane, address + len(text), 1)
        text += piece
    return text.partition(b"\0")[0].decode(errors="replace")


def _assert_fail(warp: Warp, lane: int, condition: int, file: int, line: int, function: int, _: int) -> None:
    text, path, name = (_string(warp, lane, address) for address in (condition, file, function))
    raise KernelFault(f"the assertion `{text}` failed in lane {lane}, at {path}:{line} in `{name}`")


def _print(warp: Warp, lane: int, template: int, arguments: int) -> int:
    """The arguments lie side by side, each on its own alignment. Returns their number, as CUDA's printf does."""
    count = 0

    def take(code: str) -> int:
        nonlocal arguments, count
        size = struct.calcsize(code)
        start = -(-arguments // size) * size
        arguments, count = start + size, count + 1
        return struct.unpack(code, _fetch(warp, lane, start, size))[0]

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, letter = match.groups()
        if letter == "%":
            return "%"
        layout = f"%{flags}{take('i') if width == '*' else width}"
        if precision is not None and (digits := take("i") if precision == "*" else int(precision or 0)) >= 0:
            layout += f".{digits}"
        if letter == "s":
            return f"{layout}s" % (_string(warp, lane, address) if (address := take("Q")) else "(null)")
        if letter in "aAp":
            text = hex(take("Q")) if letter == "p" else re.sub(r"\.?0*p", "p", float(take("d")).hex())
            return f"{layout.partition('.')[0]}s" % (text.upper() if letter == "A" else text)
        if letter in "fFeEgG":
            return (layout + letter) % take("d")
        bits = 8 if letter == "c" else _INTEGER_BITS.get(length, 64)
        value = take("Q" if bits == 64 else "I") % (1 << bits)
        return (layout + letter) % (value - (value >> bits - 1 << bits) if letter in "di" else value)

    if not template:
        return -1
    sys.stdout.write(_CONVERSION.sub(convert, _string(warp, lane, template)))
    return count


class Heap:
    def __init__(self, launch: Launch) -> None:
        self.sizes: dict[int, int] = {}  # by address
        self.used = 0


def _malloc(warp: Warp, lane: int, size: int) -> int:
    heap = warp.launch.state(Heap)
    if not 0 < size <= HEAP_BYTES - heap.used:
        return 0
    address = warp.launch.memory.allocate("a block from malloc", size).ctypes.data
    heap.sizes[address] = size
    heap.used += size
    return address


def _free(warp: Warp, lane: int, address: int) -> None:
    heap = warp.launch.state(Heap)
    if address in heap.sizes:
        heap.used -= heap.sizes.pop(address)
        warp.launch.memory.release(address)
    elif address:
        raise KernelFault("free was given a pointer that malloc did not return, or that was freed already")


# Each function for one lane, with the sizes of its parameters and of its result.
_FUNCTIONS: dict[str, tuple[Callable[..., int | None], list[int], int]] = {
    "__assertfail": (_assert_fail, [8, 8, 4, 8, 8], 0),
    "vprintf": (_print, [8, 8], 4),
    "malloc": (_malloc, [8], 8),
    "free": (_free, [8], 0),
}


def call_external(warp: Warp, lanes: Lanes, name: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    """Each argument and result has a row of bytes for each of `lanes`."""
    if name not in _FUNCTIONS:
        raise KernelFault(
            f"the kernel calls `{name}`, which its PTX declares and does not define",
            fix=f"compile the definition into the same module; the simulator supplies only {', '.join(_FUNCTIONS)}",
        )
    function, sizes, result_size = _FUNCTIONS[name]
    if [argument.shape[1] for argument in arguments] != sizes:
        raise KernelFault(f"`{name}` takes arguments of {sizes} bytes")
    columns = [argument.view(UNSIGNED[argument.shape[1]]).ravel().tolist() for argument in arguments]
    results = [function(warp, *values) for values in zip(lanes.members, *columns, strict=True)]
    return [np.array(results, f"i{result_size}").view(np.uint8).reshape(-1, result_size)] if result_size else []
