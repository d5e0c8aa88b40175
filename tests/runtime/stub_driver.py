"""A stand-in for libcuda.so.1, with two GPUs whose kernels run in the simulator.

It is a real shared library, so the installed cuda-bindings and a bundle's C launcher call it through the driver's ABI.
Each exported function jumps to the method of the same name, which refuses what the driver's documentation forbids.
It is the oldest driver that tmajit supports unless a test says otherwise, and lacks every newer function.
"""

import ctypes
import inspect
import itertools
import re
import subprocess
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tmajit.backends import sim

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 100, 201, 400
INVALID_IMAGE, INVALID_PTX, UNSUPPORTED_PTX_VERSION, NOT_FOUND, ILLEGAL_ADDRESS, UNKNOWN = 200, 218, 222, 500, 700, 999
CLUSTER_DIMENSION, DEPENDENT_LAUNCH = 4, 6
LARGE_FLAG = 1 << 21
OLDEST_VERSION = 12030
# The functions that came after that version. A lookup by name finds the newest form that its own version allows.
NEWER_FUNCTIONS = {
    "cuFuncGetParamInfo": 12040,
    "cuGreenCtxGetDevResource": 12040,
    "cuStreamGetGreenCtx": 12040,
    "cuEventElapsedTime_v2": 12080,
    "cuCtxGetDevice_v2": 13000,
    "cuCtxSynchronize_v2": 13000,
}
_WORDS = 15  # the most arguments of any function here
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_RELAXED = 2
_FIRST_CONTEXT = 0x1000
_WHEN_COUNTING = {
    "cuCtxGetCurrent": f"*(uint64_t *)a0 = {_FIRST_CONTEXT}",
    "cuTensorMapEncodeTiled": "memset((void *)a0, 0, 128)",
    "cuTensorMapEncodeIm2col": "memset((void *)a0, 0, 128)",
    "cuLaunchKernelEx": "stub_launches++",
}
_UNCHECKED_CONTEXT = (
    "cuInit cuDriverGetVersion cuGetErrorName cuDevice cuCtxPush cuCtxPop cuCtxGetCurrent cuCtxSetCurrent cuPointer"
)


class Refused(Exception):
    def __init__(self, code):
        self.code = code


def need(condition, code=INVALID_VALUE):
    if not condition:
        raise Refused(code)


def read(kind, address, count):
    return tuple((kind * count).from_address(address)) if count else ()


def write(kind, address, value):
    kind.from_address(address).value = value


def int32(word):
    """The upper half of a 32-bit argument's register is undefined."""
    return ctypes.c_int32(word).value


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_uint64),
        ("attribute_count", ctypes.c_uint),
    )

    def attribute_values(self):
        entries = (read(ctypes.c_uint, self.attributes + 72 * number, 5) for number in range(self.attribute_count))
        return {entry[0]: entry[2:] for entry in entries}


@dataclass
class Function:
    home: int  # the context that it was loaded in
    ptx: str
    shared_limit: int = 48 * 1024

    @property
    def cluster(self):
        found = re.search(r"\.reqnctapercluster (\d+)", self.ptx)
        return int(found[1]) if found else 1

    @property
    def params(self):
        """Each one's offset and size. As on an H100, they are aligned in a bank in which they start at 0x210."""
        header, placed, end = self.ptx.split(".entry")[1].split(")")[0], [], 0x210
        for bits, is_map in re.findall(r"\.param[^,)]*?\.[bsuf](\d+)\b[^,)\[]*(\[128\])?", header):
            size = 128 if is_map else int(bits) // 8
            start = end + -end % min(size, 64)
            placed.append((start - 0x210, size))
            end = start + size
        return placed


@dataclass
class Context:
    """One that a test has made: green if it has a number of SMs, and otherwise as from cuCtxCreate."""

    device: int
    sms: int | None


@dataclass
class Launch:
    device: int
    stream: object  # as `StubDriver.stream` gives it
    grid: tuple
    attributes: dict
    params: list  # the bytes of each
    ptx: str


@dataclass
class State:
    """What a test may set and inspect."""

    capabilities: list = field(default_factory=lambda: [(9, 0), (9, 0)])
    version: int = OLDEST_VERSION
    sms: int = 4
    blocks_per_sm: int = 1
    registers: int = 32
    local_bytes: int = 0
    memory_limit: int = 2**28
    executes: bool = True
    reaches_the_host: bool = False  # whether the first GPU takes all the process's memory for its own
    capturing: set = field(default_factory=set)  # streams
    capture_mode: int = 0
    failures: dict = field(default_factory=dict)  # the code that a function returns, by name
    duration: object = lambda launch: 1.0  # in milliseconds
    launches: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    waits: list = field(default_factory=list)  # (the stream that waits, the stream that it waits for)
    in_stream_order: list = field(default_factory=list)  # ("allocate" or "free", the stream)
    crashes: list = field(default_factory=list)


class StubDriver:
    def __init__(self, folder: Path):
        self.state = None  # with none, it is a driver that sees no GPU
        self.allocations = {}
        self._objects = {}
        self._handles = itertools.count(0x10000, 0x10)
        self._event_homes = {}
        self._maps = []
        self._clock = 0.0
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._names = [name for name in dir(self) if name.startswith("cu") and name[2].isupper()]
        self._arities = [len(inspect.signature(getattr(self, name)).parameters) for name in self._names]
        self.path = self._build(folder)
        self.library = ctypes.CDLL(str(self.path), ctypes.RTLD_GLOBAL)
        self._callback = _CALLBACK(self._dispatch)
        self.library.stub_connect(self._callback)

    def _build(self, folder):
        parameters = ", ".join(f"uint64_t a{number}" for number in range(_WORDS))
        lines = [
            "#include <stdint.h>\n#include <string.h>",
            "static int (*python)(int, uint64_t *);",
            "void stub_connect(int (*callback)(int, uint64_t *)) { python = callback; }",
            "uint64_t stub_only_counts, stub_launches;",
        ]
        for number, (name, arity) in enumerate(zip(self._names, self._arities, strict=True)):
            words = ", ".join(f"a{each}" for each in range(arity)) or "0"
            in_c = f"if (stub_only_counts) {{ {_WHEN_COUNTING[name]}; return 0; }}" if name in _WHEN_COUNTING else ""
            lines.append(f"int {name}({parameters}) {{ {in_c} return python({number}, (uint64_t[]){{{words}}}); }}")
        lines.append("int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *s) {")
        lines.append("*found = 0;")
        for name in self._names:  # sorted, so a newer form comes after the older
            since = NEWER_FUNCTIONS.get(name, 0)
            lines.append(f'if (!strcmp(name, "{name.removesuffix("_v2")}") && version >= {since}) *found = {name};')
        lines.append('if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;')
        lines.append("if (s) *s = !*found; return 0; }")
        (folder / "stub.c").write_text("\n".join(lines))
        path = folder / "libcuda.so.1"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, folder / "stub.c"], check=True
        )
        return path

    def _dispatch(self, number, words):
        name, state = self._names[number], self.state
        if state is None:
            return NO_DEVICE
        with self._lock:
            try:
                state.calls.append(name)
                # cuda-bindings looks functions up once in a process, so one that is missing shows only here.
                assert NEWER_FUNCTIONS.get(name, 0) <= state.version, f"a driver for {state.version} lacks {name}"
                need(name not in state.failures, state.failures.get(name))
                need(self.contexts or name.startswith(tuple(_UNCHECKED_CONTEXT.split())), INVALID_CONTEXT)
                getattr(self, name)(*words[: self._arities[number]])
            except Refused as refusal:
                return refusal.code
            except Exception:
                state.crashes.append(traceback.format_exc())
                return UNKNOWN
        return 0

    @contextmanager
    def only_counting(self):
        """A launch on the first GPU then stays in C, and does nothing. Yields the count."""
        switch, launches = (
            ctypes.c_uint64.in_dll(self.library, name) for name in ("stub_only_counts", "stub_launches")
        )
        switch.value, launches.value = 1, 0
        try:
            yield launches
        finally:
            switch.value = 0

    @property
    def contexts(self):
        """The calling thread's stack of contexts, each primary one as its GPU's ordinal."""
        return self._thread.__dict__.setdefault("stack", [])

    def new_context(self, device, sms=None):
        """The handle of a `Context`."""
        handle = next(self._handles)
        self._objects[handle - _FIRST_CONTEXT] = Context(device, sms)
        return handle

    @property
    def _context(self):
        """The current one, or None if that is primary."""
        return None if self.contexts[-1] < len(self.state.capabilities) else self._objects[self.contexts[-1]]

    @property
    def _device(self):
        return self._context.device if self._context else self.contexts[-1]

    @property
    def _home(self):
        """The context whose modules are in use: a green one has those of the primary one."""
        return self._device if self._context and self._context.sms else self.contexts[-1]

    def stream(self, handle):
        """Each context has a default stream. That of one that is not primary is (its handle, 0)."""
        return (_FIRST_CONTEXT + self.contexts[-1], 0) if self._context and not handle else handle

    def _new(self, address, value):
        handle = next(self._handles)
        self._objects[handle] = value
        write(ctypes.c_uint64, address, handle)

    def _owner(self, address):
        for start, (device, data) in list(self.allocations.items()):
            if start <= address < start + data.size:
                return device, data
        for line in Path("/proc/self/maps").read_text().splitlines() if self.state.reaches_the_host else ():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end and "rw" in line.split()[1] and address > 2**24:
                return 0, np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))
        raise Refused(INVALID_VALUE)

    def memory(self, address, size=None):
        """The bytes at a device address, by default up to the end of their allocation."""
        data = self._owner(address)[1]
        rest = data[address - data.ctypes.data :]
        need(size is None or size <= rest.size)
        return rest[:size]

    # Devices and contexts

    def cuInit(self, flags):
        need(self.state.capabilities, NO_DEVICE)

    def cuDriverGetVersion(self, out):
        write(ctypes.c_int, out, self.state.version)

    def cuGetErrorName(self, code, out):
        self._error_name = ctypes.create_string_buffer(b"CUDA_ERROR_%d" % int32(code))
        write(ctypes.c_uint64, out, ctypes.addressof(self._error_name))

    def cuDeviceGetCount(self, out):
        write(ctypes.c_int, out, len(self.state.capabilities))

    def cuDeviceGet(self, out, ordinal):
        write(ctypes.c_int, out, int32(ordinal))

    def cuDeviceGetName(self, out, length, device):
        ctypes.memmove(out, b"Stub GPU\0junk", 13)

    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = self.state.capabilities[int32(device)]
        write(ctypes.c_int, out, {16: self.state.sms, 38: 4096, 75: major, 76: minor}[int32(attribute)])

    def cuDevicePrimaryCtxRetain(self, out, device):
        write(ctypes.c_uint64, out, _FIRST_CONTEXT + int32(device))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context - _FIRST_CONTEXT)

    def cuCtxPopCurrent(self, out):
        write(ctypes.c_uint64, out, _FIRST_CONTEXT + self.contexts.pop())

    def cuCtxGetCurrent(self, out):
        write(ctypes.c_uint64, out, _FIRST_CONTEXT + self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, out):
        write(ctypes.c_int, out, self._device)

    def cuCtxGetDevice_v2(self, out, context):
        need(not context)
        self.cuCtxGetDevice(out)

    def cuCtxSynchronize(self):
        need(not self.state.capturing)

    def cuCtxSynchronize_v2(self, context):
        self.cuCtxSynchronize()

    def cuStreamGetGreenCtx(self, stream, out):
        is_green = not stream and self._context and self._context.sms
        write(ctypes.c_uint64, out, self.contexts[-1] if is_green else 0)

    def cuGreenCtxGetDevResource(self, green, out, kind):
        need(int32(kind) == 1)
        write(ctypes.c_int, out, 1)
        write(ctypes.c_uint, out + 96, self._objects[green].sms)

    # Memory

    def cuMemAlloc(self, out, size):
        need(size > 0)
        need(size <= self.state.memory_limit, OUT_OF_MEMORY)
        storage = np.full(size + 256, 0xCD, np.uint8)
        data = storage[-storage.ctypes.data % 256 :][:size]
        self.allocations[data.ctypes.data] = self._device, data
        write(ctypes.c_uint64, out, data.ctypes.data)

    def cuMemFree(self, address):
        need(not self.state.capturing or self.state.capture_mode == _RELAXED)
        need(self.allocations.pop(address, None))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.state.capture_mode = self.state.capture_mode, read(ctypes.c_int, mode, 1)[0]
        write(ctypes.c_int, mode, before)

    def cuMemPoolCreate(self, out, properties):
        kind, _, location, device = read(ctypes.c_int, properties, 4)
        need((kind, location) == (1, 1))
        self._new(out, device)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        need(pool in self._objects and int32(attribute) == 4)

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        need(self._objects[pool] == self._device)
        self.cuMemAlloc(out, size)
        self.state.in_stream_order.append(("allocate", self.stream(stream)))

    def cuMemFreeAsync(self, address, stream):
        self.cuMemFree(address)
        self.state.in_stream_order.append(("free", self.stream(stream)))

    def cuPointerGetAttribute(self, out, attribute, address):
        need(int32(attribute) == 9)
        write(ctypes.c_int, out, self._owner(address)[0])

    def cuMemcpyHtoD(self, destination, source, size):
        ctypes.memmove(self.memory(destination, size).ctypes.data, source, size)

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, self.memory(source, size).ctypes.data, size)

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.memory(destination, size)[:] = self.memory(source, size)

    def cuMemsetD8Async(self, address, value, size, stream):
        self.memory(address, size)[:] = value & 0xFF

    # Streams and events. Work is done at once, so they only keep records.

    def cuStreamSynchronize(self, stream):
        need(stream not in self.state.capturing)

    def cuStreamIsCapturing(self, stream, out):
        write(ctypes.c_int, out, stream in self.state.capturing)

    def cuStreamWaitEvent(self, stream, event, flags):
        self.state.waits.append((self.stream(stream), self._objects[event][0]))

    def cuEventCreate(self, out, flags):
        self._new(out, None)
        self._event_homes[ctypes.c_uint64.from_address(out).value] = self._home

    def cuEventRecord(self, event, stream):
        need(self._event_homes[event] == self._home, INVALID_HANDLE)
        self._objects[event] = self.stream(stream), self._clock

    def cuEventSynchronize(self, event):
        need(self._objects[event])

    def cuEventElapsedTime(self, out, start, end):
        write(ctypes.c_float, out, self._objects[end][1] - self._objects[start][1])

    def cuEventElapsedTime_v2(self, out, start, end):
        self.cuEventElapsedTime(out, start, end)

    def cuEventDestroy(self, event):
        del self._objects[event], self._event_homes[event]

    # Kernels

    def cuModuleLoadData(self, out, image):
        need(ctypes.string_at(image, 4) != b"\x7fELF", INVALID_IMAGE)  # the simulator runs only PTX
        ptx = ctypes.string_at(image).decode()
        major, minor = map(int, re.search(r"\.version (\d+)\.(\d)", ptx).groups())
        need((major + 4) * 1000 + minor * 10 <= self.state.version, UNSUPPORTED_PTX_VERSION)
        number, is_exact = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
        wanted, own = divmod(int(number), 10), tuple(self.state.capabilities[self._device])
        need(own == wanted if is_exact else own >= wanted, INVALID_PTX)
        self._new(out, Function(self._home, ptx))

    def cuModuleLoadDataEx(self, out, image, count, options, values):
        given = dict(zip(read(ctypes.c_int, options, int32(count)), read(ctypes.c_uint64, values, 2), strict=True))
        message = b"line 7: the stub's complaint\0"
        need(int32(given[6]) >= len(message))
        ctypes.memmove(given[5], message, len(message))
        raise Refused(INVALID_PTX)

    def cuModuleUnload(self, module):
        del self._objects[module]

    def cuModuleGetFunction(self, out, module, name):
        entry = re.escape(ctypes.string_at(name).decode())
        need(re.search(rf"\.entry {entry}\s*\(", self._objects[module].ptx), NOT_FOUND)
        write(ctypes.c_uint64, out, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        need(int32(attribute) == 8 and int32(value) <= 232448)
        self._objects[function].shared_limit = int32(value)

    def cuFuncGetAttribute(self, out, attribute, function):
        need(function in self._objects)
        write(ctypes.c_int, out, {3: self.state.local_bytes, 4: self.state.registers}[int32(attribute)])

    def cuFuncGetParamInfo(self, function, number, offset, size):
        for out, value in zip((offset, size), self._objects[function].params[number], strict=True):
            write(ctypes.c_size_t, out, value)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared_bytes):
        write(ctypes.c_int, out, self.state.blocks_per_sm * (shared_bytes <= self._objects[function].shared_limit))

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        cluster = self._objects[function].cluster
        need(Config.from_address(config).attribute_values().get(CLUSTER_DIMENSION) in (None, (cluster, 1, 1)))
        write(ctypes.c_int, out, self.state.blocks_per_sm * self.state.sms // cluster)

    def _encode(self, out, dtype, rank, address, dims, strides, element_strides, swizzle, fill, **geometry):
        need(out % 64 == 0 and address % 16 == 0 and 1 <= rank <= 5 and strides)
        description = dict(
            dtype_code=int32(dtype),
            dims=read(ctypes.c_uint64, dims, rank),
            strides=read(ctypes.c_uint64, strides, rank - 1),
            element_strides=read(ctypes.c_uint32, element_strides, rank),
            swizzle=(0, 32, 64, 128)[int32(swizzle)],
            fill_nan=bool(int32(fill)),
            **geometry,
        )
        need(all(description["dims"]) and not any(stride % 16 for stride in description["strides"]))
        self._maps.append(description)
        # Like the faulty drivers, it sets the flag whatever the tensor's size.
        (ctypes.c_uint64 * 16).from_address(out)[:] = [address, 2**64 - 1, len(self._maps) - 1, *[0] * 13]

    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, dims, strides, box, steps, _, swizzle, l2, fill):
        box = read(ctypes.c_uint32, box, int32(rank))
        self._encode(out, dtype, int32(rank), address, dims, strides, steps, swizzle, fill, box=box)

    def cuTensorMapEncodeIm2col(
        self, out, dtype, rank, address, dims, strides, lower, upper, channels, pixels, steps, _, swizzle, l2, fill
    ):
        lower, upper = (read(ctypes.c_int, corner, int32(rank) - 2) for corner in (lower, upper))
        box = int32(channels), int32(pixels)
        self._encode(
            out, dtype, int32(rank), address, dims, strides, steps, swizzle, fill, box=box, lower=lower, upper=upper
        )

    def map_description(self, param):
        address, _, number = np.frombuffer(param, np.uint64)[:3].tolist()
        return dict(self._maps[number], address=address)

    def cuLaunchKernelEx(self, config, function, params, extra):
        config, function = Config.from_address(config), self._objects[function]
        need(function.home == self._home, INVALID_HANDLE)
        need(not (extra and params) and all(config.grid) and config.shared_bytes <= function.shared_limit)
        need(config.grid[0] % function.cluster == 0)
        if extra:
            pointer_key, buffer, size_key, size, end = read(ctypes.c_uint64, extra, 5)
            need((pointer_key, size_key, end) == (1, 2, 0))
            need(read(ctypes.c_size_t, size, 1) == (sum(function.params[-1]),))
            addresses = [buffer + offset for offset, _ in function.params]
        else:
            addresses = read(ctypes.c_uint64, params, len(function.params))
        values = list(map(ctypes.string_at, addresses, (size for _, size in function.params)))
        stream = self.stream(config.stream)
        launch = Launch(self._device, stream, tuple(config.grid), config.attribute_values(), values, function.ptx)
        self.state.launches.append(launch)
        self._clock += self.state.duration(launch)
        if self.state.executes and config.stream not in self.state.capturing:
            args = [self._simulated(value, self._device) for value in values]
            sim.run_ptx(function.ptx, args, launch.grid, tuple(config.block), config.shared_bytes, strict=True)

    def _simulated(self, param, device):
        if len(param) == 128:
            description = self.map_description(param)
            owner, data = self._owner(description["address"])
            need(owner == device, ILLEGAL_ADDRESS)
            return sim.TensorMap(data, **description)
        number = np.frombuffer(param, f"u{len(param)}")[0]
        try:
            owner = self._owner(int(number))[0]
        except Refused:
            return number
        need(owner == device, ILLEGAL_ADDRESS)
        return self.memory(int(number))
