"""Hardware facts. Passes ask about a capability, never about an architecture's name."""

from dataclasses import dataclass

from tmajit.ir import dtypes as dt
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.atoms import TCGEN05, TCGEN05_OF_FLOATS, WGMMA, Atom


@dataclass(frozen=True)
class Target:
    name: str
    ptx_version: int  # 83 is PTX 8.3
    mma: Atom | None  # None where dots run without tensor cores
    sms: int = 132  # of its usual card, for choices that are made without one
    shared_bytes: int = 232448  # per block
    tmem_columns: int = 0
    has_gather4: bool = False
    has_scatter4: bool = False
    has_multicast: bool = True
    # Without this, ptxas makes a function call of a TMA load that names `.shared::cluster`. The other spelling,
    # `.shared::cta`, cannot serve every target: it is newer than some drivers that run sm_90a.
    has_cluster_loads: bool = True
    has_dependent_launch: bool = True  # a kernel can start while the one before it ends

    @property
    def accumulates_in_registers(self) -> bool:
        return self.mma is not None and self.mma.home == "registers"


TARGETS = {
    target.name: target
    for target in (
        Target("sm_90a", 83, WGMMA),
        Target("sm_100a", 86, TCGEN05, sms=148, tmem_columns=512, has_gather4=True, has_scatter4=True),
        Target("sm_103a", 88, TCGEN05_OF_FLOATS, sms=148, tmem_columns=512, has_gather4=True, has_scatter4=True),
        Target(
            "sm_120a",
            87,
            None,
            sms=170,
            shared_bytes=101376,
            has_gather4=True,
            has_multicast=False,
            has_cluster_loads=False,
        ),
    )
}
DEFAULT_TARGET = "sm_90a"

REGISTERS_PER_SM = 65536
MAX_THREADS = 1024
MAX_CLUSTER = 8
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_TILES = 2**29  # in one call, so that tile numbers and their strides add up within 32 bits

TMA_ALIGN = 16  # bytes: a map's address and strides, a box's row, and the innermost coordinate
TMA_SHARED_ALIGN = 128
TMA_MAX_RANK = 5
TMA_MAX_BOX = 256
TMA_MAX_STRIDE = 2**40  # bytes, exclusive
TMA_MAX_ELEMENT_STRIDE = 8
IM2COL_MAX_PIXELS = 1024
IM2COL_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by rank; corners are signed and filter offsets unsigned

# The driver's CUtensorMapDataType. Types that it lacks travel as unsigned integers of their width.
_UNSIGNED_CODES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_CODES = {dt.int32: 3, dt.int64: 5, dt.float16: 6, dt.float32: 7, dt.float64: 8, dt.bfloat16: 9}

_ORDERED = (dt.uint32, dt.int32, dt.uint64, dt.int64, dt.float16, dt.bfloat16)
_BITS = (dt.uint32, dt.uint64, dt.int32, dt.int64)  # signed types go through an unsigned map
TMA_REDUCE_TYPES = {
    "add": (dt.uint32, dt.int32, dt.uint64, dt.float32, dt.float16, dt.bfloat16),
    "min": _ORDERED,
    "max": _ORDERED,
    "inc": (dt.uint32,),
    "dec": (dt.uint32,),
    "and": _BITS,
    "or": _BITS,
    "xor": _BITS,
}


def map_dtype_code(dtype: dt.DType) -> int:
    return _MAP_CODES.get(dtype, _UNSIGNED_CODES[dtype.itemsize])


def target_named(name: str) -> Target:
    """Takes "sm_90a" or "sm_90"."""
    target = (TARGETS.get(name) or TARGETS.get(name + "a")) if isinstance(name, str) else None
    if target is None:
        raise ArgumentError(f"there is no target {name!r}", fix=f"use one of {', '.join(TARGETS)}")
    return target
