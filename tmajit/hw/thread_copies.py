"""cp.async: asynchronous copies that the threads make themselves, on every target."""

from tmajit.hw.buffers import SharedTile
from tmajit.hw.scope import collective, constant_within, instance
from tmajit.ir.errors import CompileError
from tmajit.language.core.operands import as_index, as_tuple, index_value
from tmajit.language.core.tile import Position
from tmajit.language.tensor import Tensor, as_tensor

MAX_PENDING_GROUPS = 63


def cp_async(tensor: Tensor, buffer: SharedTile, at: Position) -> None:
    """Starts filling the buffer with the tile at `at`, with all threads of the role. Outside the view it reads 0."""
    tracer, tensor = collective("hw.cp_async"), as_tensor(tensor, "hw.cp_async")
    instance(buffer, SharedTile, "cp_async's buffer", "hw.shared")
    origin = [as_index(coordinate, "a coordinate") for coordinate in as_tuple(at)]
    if tensor.dtype is not buffer.dtype or not len(origin) == tensor.ndim == len(buffer.shape):
        raise CompileError(
            f"cp_async takes a tensor, a buffer and a position of one rank, and one dtype, got {tensor!r}, "
            f"{buffer!r} and {len(origin)} coordinates",
            fix="index the tensor down to the buffer's axes",
        )
    buffer._check_aligned(buffer._layout.alignment, "the buffer of cp_async")
    coordinates = map(index_value, tensor.coordinates(origin))
    tracer.op("thread_copy", [tensor.ir_view(), buffer._value, *coordinates], axes=tensor.axes, fill=0)


def cp_async_commit() -> None:
    """Closes the group of the copies that each thread has started since the last."""
    collective("hw.cp_async_commit").op("copies_commit")


def cp_async_wait(pending: int = 0) -> None:
    """Waits until at most `pending` of each thread's groups are in flight. Other threads' copies need a `sync` too."""
    pending = constant_within(pending, "the number of pending groups", 0, MAX_PENDING_GROUPS)
    collective("hw.cp_async_wait").op("copies_wait", pending=pending)
