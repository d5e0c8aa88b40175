"""Loads a program on a GPU and launches it."""

import ctypes
import dataclasses
import re
import struct
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tmajit.backends.cuda import driver, streams
from tmajit.backends.cuda.driver import Device, DriverError, Partition, checked, failure
from tmajit.backends.cuda.tensor_maps import LARGE_FLAG_BYTE, LARGE_FLAG_MASK, MAP_BYTES, TensorMap
from tmajit.ir.program import Program

_ERROR_LOG_BYTES = 16384
_LOCAL_ARRAY = re.compile(r"^\s*\.local .*\[(\d+)\];", re.MULTILINE)
_ADDRESS = struct.Struct("<Q")


class Function:
    """A program loaded on one GPU. It is never unloaded, since a CUDA graph may still hold it."""

    def __init__(self, device: Device, program: Program, cubin: bytes | None = None) -> None:
        self.device = device
        self.program = dataclasses.replace(program, ptx="", steps=(), explanation="")  # as this is kept for ever
        self._resident_blocks: dict[int, int] = {}  # by the number of SMs
        with device.primary() as cu:
            module = self._load(cu, program.ptx, cubin)
            self.handle = checked(cu.cuModuleGetFunction(module, program.entry.encode()), "finding the kernel")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            reserving = f"reserving {program.shared_bytes} bytes of shared memory"
            checked(cu.cuFuncSetAttribute(self.handle, limit, program.shared_bytes), reserving)
            asked = (
                cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
                cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
            )
            self.registers, local_bytes = (
                checked(cu.cuFuncGetAttribute(each, self.handle), "asking about the kernel") for each in asked
            )
        self.spill_bytes = max(0, local_bytes - sum(map(int, _LOCAL_ARRAY.findall(program.ptx))))

    def _load(self, cu: ModuleType, ptx: str, cubin: bytes | None) -> object:
        if cubin is not None:
            status, module = cu.cuModuleLoadData(cubin)
            if not status:
                return module
            # A cubin from a newer toolkit than the driver is refused, while its PTX may still load.
        image = ptx.encode() + b"\0"
        status, module = cu.cuModuleLoadData(image)
        if not status:
            return module
        self._check_driver_version(ptx)
        if status == cu.CUresult.CUDA_ERROR_INVALID_PTX:
            log = bytearray(_ERROR_LOG_BYTES)
            options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
            cu.cuModuleLoadDataEx(image, len(options), options, [log, len(log)])
            text = log.split(b"\0")[0].decode(errors="replace")
            raise DriverError(
                f"the driver rejected the PTX of {self.program.entry}:\n{text}",
                fix="check any inline PTX; otherwise this is a fault in tmajit, so please report it",
            )
        raise failure(status, f"loading {self.program.entry}")

    def _check_driver_version(self, ptx: str) -> None:
        found = re.search(r"^\s*\.version (\d+)\.(\d)", ptx, re.MULTILINE)
        if found is None:
            return
        needed, installed = driver.cuda_release_for(int(found[1] + found[2])), driver.version()
        if installed < needed:
            raise DriverError(
                f"the NVIDIA driver supports CUDA {installed[0]}.{installed[1]}, which is too old for "
                f"PTX {found[1]}.{found[2]}",
                fix=f"install a driver for CUDA {needed[0]}.{needed[1]} or newer",
            )

    def resident_blocks(self, partition: Partition) -> int:
        """How many blocks run at once on the calling thread's partition, in whole clusters."""
        if partition.sms not in self._resident_blocks:
            with self.device.current() as cu:
                self._resident_blocks[partition.sms] = self._ask_what_fits(cu, partition.sms)
        return self._resident_blocks[partition.sms]

    def _ask_what_fits(self, cu: ModuleType, sms: int) -> int:
        program = self.program
        per_sm = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self.handle, program.threads, program.shared_bytes)
        blocks = checked(per_sm, "asking how many blocks fit") * sms
        if program.cluster > 1:
            shape = cu.CUlaunchAttribute()
            shape.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape.value.clusterDim.x = program.cluster
            shape.value.clusterDim.y = 1
            shape.value.clusterDim.z = 1
            config = self.config(cu, (program.cluster * sms, 1, 1), [shape])
            clusters = checked(cu.cuOccupancyMaxActiveClusters(self.handle, config), "asking how many clusters fit")
            blocks = min(clusters, blocks // program.cluster) * program.cluster  # the driver may count the whole GPU
        if blocks < 1:
            # A persistent grid of no blocks would return without computing anything.
            raise DriverError(
                f"{self.device.name} has no room for {program.entry}: clusters of {program.cluster} blocks, each "
                f"with {program.threads} threads and {program.shared_bytes} bytes of shared memory",
                fix="use smaller tiles or a smaller cluster",
            )
        return blocks

    def config(self, cu: ModuleType, grid: tuple[int, int, int], attributes: list[object]) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.program.threads, 1, 1
        config.sharedMemBytes = self.program.shared_bytes
        if attributes:
            config.attrs = attributes
        config.numAttrs = len(attributes)
        return config


class Packet:
    """A launch with its parameters packed, to be sent any number of times. One thread may use it at a time.

    The driver copies the parameters at each launch, into a graph too, so they can be changed straight afterwards.
    """

    def __init__(
        self, function: Function, partition: Partition, grid: tuple[int, int, int], params: Sequence[bytes | TensorMap]
    ) -> None:
        self._function = function
        self._context = partition.context
        self._stream = 0
        # Every parameter gets a slot that is large and aligned enough for a tensor map.
        self._storage = ctypes.create_string_buffer(MAP_BYTES * (len(params) + 1))
        padding = -ctypes.addressof(self._storage) % MAP_BYTES
        self._slots = memoryview(self._storage).cast("B")[padding:]
        addresses = [ctypes.addressof(self._storage) + padding + MAP_BYTES * slot for slot in range(len(params))]
        self._pointers = (ctypes.c_void_p * len(params))(*addresses)
        self._pointers_address = ctypes.addressof(self._pointers) if params else 0
        self._maps: dict[int, tuple[object, bool]] = {}
        with function.device.current() as cu:
            for slot, param in enumerate(params):
                if isinstance(param, TensorMap):
                    param.encode(addresses[slot])
                    is_small = param.is_small
                    self._maps[slot] = cu.CUtensorMap(_ptr=addresses[slot]), is_small
                    if is_small:
                        self._slots[MAP_BYTES * slot + LARGE_FLAG_BYTE] &= ~LARGE_FLAG_MASK
                else:
                    self.write(slot, param)
        attributes = []
        if function.program.dependent_launch:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        self._config = function.config(cu, grid, attributes)
        self._cu = cu

    def write(self, slot: int, value: bytes) -> None:
        self._slots[MAP_BYTES * slot : MAP_BYTES * slot + len(value)] = value

    def send(self, stream: int, moves: Sequence[tuple[int, int]] = ()) -> bool:
        """Launches, after pointing each (slot, address) of `moves` at its new address.

        Returns False, and launches nothing, if the calling thread is on another partition than the grid was made for.
        """
        status, context = self._cu.cuCtxGetCurrent()
        if not status and int(context) == self._context:
            self._send_in_context(stream, moves)
            return True
        device = self._function.device
        is_on_device = not status and int(context) != 0 and device.is_current()
        if (device.partition().context if is_on_device else device.context) != self._context:
            return False
        with streams.in_primary_context(device, stream) if is_on_device else device.primary():
            self._send_in_context(stream, moves)
        return True

    def _send_in_context(self, stream: int, moves: Sequence[tuple[int, int]]) -> None:
        cu = self._cu
        for slot, address in moves:
            if slot in self._maps:
                encoded, is_small = self._maps[slot]
                (status,) = cu.cuTensorMapReplaceAddress(encoded, address)
                if status:
                    raise failure(status, f"pointing a tensor map at {address:#x}")
                if is_small:
                    self._slots[MAP_BYTES * slot + LARGE_FLAG_BYTE] &= ~LARGE_FLAG_MASK
            else:
                _ADDRESS.pack_into(self._slots, MAP_BYTES * slot, address)
        if stream != self._stream:
            self._config.hStream = stream
            self._stream = stream
        (status,) = cu.cuLaunchKernelEx(self._config, self._function.handle, self._pointers_address, 0)
        if status:
            raise failure(status, f"launching {self._function.program.entry}")
