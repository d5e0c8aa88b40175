"""What has been settled for a whole kernel, and the notes that `explain()` prints."""

import math
from dataclasses import asdict, dataclass

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import Atom
from tmajit.ir.hardware.targets import TARGETS, Target
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.passes.analysis.structure import Structure

LOAD, MMA, COMPUTE = "load", "mma", "compute"  # the roles, which are also the values of an op's `side`

PEER = "peer"  # the `side` of what the MMA role does in the second block of a pair

TEAMS = 2  # in ping-pong
BAND = 16  # rows of tiles that go column by column, to share the L2

_CONSUMER_REGISTERS = {1: 248, 2: 232, 3: 160, 4: 112}


class DoesNotFit(CompileError):
    """The next plan is tried; the user sees this only if none is left."""


@dataclass(frozen=True)
class Plan:
    threads: int  # that compute
    producer: bool = False  # whether another role loads ahead of them
    prefetches: bool = False  # whether they load ahead themselves, by cp.async
    tma_stores: str = "none"  # "none", "reduce" or "all"
    cluster: tuple[int, ...] = ()  # blocks along each axis of `tiles`
    group: int = 1
    stages: int | None = None  # None: as many as fit
    overlap: bool = True  # dots may stay in flight, which costs registers and a second stage
    feeds_all: bool = False  # the producer loads every tile of a loop of dots, and not only what their operands need
    parks_operands: bool = False  # a computed operand that a loop holds throughout waits in shared memory
    loads_parked: bool = False  # the threads load what it is computed from, which saves that a ring
    pingpong: bool = False  # two teams of `threads` take tiles in turn
    block_per_tile: bool = False  # even with a producer
    must_pair: bool = False  # the cluster is there only for MMAs that span two blocks
    recasts: bool = False  # dots of a type that the tensor cores lack are computed from dots of another
    skews: bool = False  # TMA brings unaligned operands as they lie, and threads shift their rows
    strict: bool = False
    explicit: bool = False  # the user wrote the schedule, in `hw`

    @property
    def is_tuned(self) -> bool:
        return self.tma_stores == "all" or self.has_rings

    @property
    def has_rings(self) -> bool:
        return self.producer or self.prefetches

    @property
    def consumers(self) -> int:
        return self.threads // WARPGROUP * (TEAMS if self.pingpong else 1)

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)


def plan_of(kernel: Kernel) -> Plan:
    return Plan(**kernel.attrs["plan"])


def target_of(kernel: Kernel) -> Target:
    return TARGETS[kernel.attrs["target"]]


def with_attrs(kernel: Kernel, **attrs: object) -> Kernel:
    return Kernel(kernel.name, kernel.body, kernel.attrs | attrs)


def with_plan(kernel: Kernel, plan: Plan) -> Kernel:
    return with_attrs(kernel, plan=asdict(plan))


def note(kernel: Kernel, op: Op | None, text: str) -> None:
    """Adds a line to `explain()`."""
    line = f"line {op.loc.line}: {text}" if op and op.loc else text
    if line not in kernel.attrs.get("notes", ()):
        kernel.attrs["notes"] = (*kernel.attrs.get("notes", ()), line)


def warn(kernel: Kernel, op: Op, text: str) -> None:
    """A note that the user is shown without asking."""
    note(kernel, op, text)
    message = f"{op.loc or kernel.name}: {text}"
    kernel.attrs["warnings"] = tuple(dict.fromkeys((*kernel.attrs.get("warnings", ()), message)))


def why_no_tensor_cores(dot: Op, target: Target) -> str | None:
    dtype = dot.operands[0].dtype
    if dot.get("block_scaled"):
        return None
    if target.atom_for(dtype) is None:
        return f"{target.name} has none for {dtype}"
    if dtype is dt.float32 and dot.get("precision") != "tf32":
        return 'they keep 10 bits of a float32; accept that with precision="tf32"'
    return None


def uses_tensor_cores(dot: Op, target: Target) -> bool:
    return why_no_tensor_cores(dot, target) is None


def atom_of(dot: Op, target: Target) -> Atom:
    """For a dot that uses the tensor cores."""
    atom = target.scaled_mma if dot.get("block_scaled") else target.atom_for(dot.operands[0].dtype)
    assert atom
    return atom


def is_asynchronous(dot: Op) -> bool:
    """Whether the tensor cores read a shaped dot's operands themselves."""
    return bool(dot.get("tensor_cores")) and not dot.get("by_warps")


def consumer_registers(warpgroups: int) -> int:
    return _CONSUMER_REGISTERS[warpgroups]


def compute_threads(kernel: Kernel, structure: Structure, op: Op) -> int:
    """How many threads run an op together."""
    role = structure.role_of(op)
    return role["warps"] * WARP if role else plan_of(kernel).threads
