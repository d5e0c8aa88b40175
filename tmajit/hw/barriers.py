"""mbarriers, and channels: rings whose counts and phases the compiler derives."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, overload

from tmajit.hw.buffers import MAX_SLOTS, SharedTile, Slots, declare_buffer, slots_of
from tmajit.hw.scope import (
    at_top_level,
    choice,
    cluster_size,
    collective,
    constant_within,
    declared_name,
    flag,
    operand_within,
)
from tmajit.hw.tmem import TMemTile
from tmajit.ir.core import Value
from tmajit.ir.dtypes import int32
from tmajit.ir.errors import CompileError
from tmajit.ir.types import BARRIER, CHANNEL, scalar
from tmajit.language.core.context import Tracer, tracer
from tmajit.language.core.promotion import DTypeLike
from tmajit.language.core.tile import Index, Scalar, ShapeLike, Tile

MAX_COUNT = 2**20 - 1  # of arrivals, and of bytes (PTX ISA, "Contents of the mbarrier object")

# For each kind of channel, the values of `by` with which it can be published and released.
_PUBLISHERS = {None: ("thread", "warp", "threads", "commit"), "operands": ("thread",), "results": ("commit",)}
_RELEASERS = {None: ("warp", "thread", "warpgroup", "threads", "commit"), "operands": ("commit",), "results": ("warp",)}


def _byte_count(nbytes: object) -> Value:
    return operand_within(nbytes, "the bytes that a barrier expects", 0, MAX_COUNT)


@dataclass(frozen=True, eq=False, repr=False)
class Barrier:
    """An mbarrier. A phase ends once all its arrivals have come and all expected bytes have landed."""

    _value: Value
    name: str
    _rank: Value | None = None  # of the block that holds it, if that may be another

    def remote(self, rank: Index) -> Barrier:
        """The same barrier in the block of that rank in the cluster."""
        return replace(self, _rank=operand_within(rank, "a rank in this cluster", 0, cluster_size() - 1))

    def arrive(self, *, cluster: bool = False) -> None:
        """Each thread that runs this arrives once. With `cluster`, it hands its ordinary writes to the other block."""
        tracer().op("barrier_arrive", [self._value, *self._ranks], cluster=flag(cluster, "cluster") or None)

    def expect(self, nbytes: Index, *, arrive: bool = True) -> None:
        """Each thread that runs this adds to the bytes that the phase waits for, and then arrives."""
        operands = [self._value, _byte_count(nbytes), *self._ranks]
        tracer().op("barrier_expect", operands, arrive=flag(arrive, "arrive"))

    def wait(self, parity: Index, *, cluster: bool = False) -> None:
        """Waits for the end of phase n, given n % 2. With `cluster`, other blocks' ordinary writes become visible."""
        if self._rank is not None:
            raise CompileError(
                f"a block can wait only on its own barriers, and this is a remote `{self.name}`",
                fix="have the other block arrive on this block's barrier",
            )
        phase = operand_within(parity, "a barrier's parity", 0, 1)
        tracer().op("barrier_wait", [self._value, phase], cluster=flag(cluster, "cluster") or None)

    @property
    def _ranks(self) -> list[Value]:
        return [] if self._rank is None else [self._rank]

    def __repr__(self) -> str:
        return f"barrier `{self.name}`"


@overload
def barrier(count: int = 1, *, slots: None = None, name: str | None = None) -> Barrier: ...
@overload
def barrier(count: int = 1, *, slots: int, name: str | None = None) -> Slots[Barrier]: ...
def barrier(count: int = 1, *, slots: int | None = None, name: str | None = None) -> Barrier | Slots[Barrier]:
    """Declares an mbarrier whose phases take `count` arrivals, or with `slots` that many, to be indexed."""
    b, label = at_top_level("hw.barrier"), declared_name(name, "barrier")
    count = constant_within(count, "a barrier's count of arrivals", 1, MAX_COUNT)
    slots = None if slots is None else constant_within(slots, "the number of slots", 1, MAX_SLOTS)
    first = b.value("barrier", [], BARRIER, name=label, count=count, slots=slots)
    if slots is None:
        return Barrier(first, label)
    return Slots(label, slots, lambda index: Barrier(tracer().value("slot", [first, index], BARRIER), label))


@dataclass(frozen=True, eq=False, repr=False)
class Channel:
    """A ring of slots. The producer acquires and publishes them in turn; each consumer waits for and releases them."""

    _value: Value
    name: str
    stages: int
    pair: str | None = None

    def shared(
        self, shape: ShapeLike, dtype: DTypeLike, *, swizzle: int = 0, name: str | None = None
    ) -> Slots[SharedTile]:
        """Declares a buffer with one slot per stage."""
        return slots_of(declare_buffer(shape, dtype, swizzle, name, self._value), self.stages)

    def tmem(self, dtype: DTypeLike, BM: int, BN: int, *, name: str | None = None) -> TMemTile:
        """Declares a tile in tensor memory for each stage, and returns the first, to be indexed by a slot."""
        return TMemTile(dtype, BM, BN, slots=self.stages, name=name)

    def acquire(self) -> Scalar:
        """Waits until the next slot is free, and returns its number."""
        return Tile(tracer().value("acquire", [self._value], scalar(int32)))

    def barrier(self, slot: Index) -> Barrier:
        """The barrier that copies into this slot signal."""
        full = Barrier(tracer().value("channel_barrier", [self._value, self._slot(slot)], BARRIER), self.name)
        return full.remote(0) if self.pair == "operands" else full

    def publish(
        self,
        slot: Index,
        nbytes: Index | None = None,
        *,
        by: Literal["thread", "warp", "threads", "commit"] | None = None,
    ) -> None:
        """The slot is full once `nbytes` of TMA copies have landed, and each signaller has come here.

        `by` is one "thread" (the default with `nbytes`), each "warp", all "threads" (the default without), or a
        "commit" of the elected thread's tcgen05 MMAs.
        """
        allowed = _PUBLISHERS[self.pair]
        usual = allowed[0] if self.pair or nbytes is not None else "threads"
        signaller = choice(usual if by is None else by, self._signal_name("publish"), allowed)
        if signaller == "commit" and nbytes is not None:
            raise CompileError("a commit brings no bytes", fix="give the copies a channel of their own")
        expected = [] if nbytes is None else [_byte_count(nbytes)]
        _signalling(signaller, "publish").op("publish", [self._value, self._slot(slot), *expected], by=signaller)

    def wait(self) -> Scalar:
        """Waits until the next slot is full, and returns its number."""
        return Tile(tracer().value("wait", [self._value], scalar(int32)))

    def release(
        self, slot: Index, *, by: Literal["warp", "thread", "warpgroup", "threads", "commit"] | None = None
    ) -> None:
        """Hands the slot back.

        `by` is each "warp" (the default), one "thread", each "warpgroup" (after wgmma), all "threads", or a "commit".
        """
        allowed = _RELEASERS[self.pair]
        signaller = choice(allowed[0] if by is None else by, self._signal_name("release"), allowed)
        _signalling(signaller, "release").op("release", [self._value, self._slot(slot)], by=signaller)

    def _signal_name(self, end: str) -> str:
        return f"in a {end} of a pair's {self.pair}, by" if self.pair else "by"

    def _slot(self, slot: object) -> Value:
        return operand_within(slot, f"a slot of `{self.name}`", 0, self.stages - 1)

    def __repr__(self) -> str:
        return f"channel `{self.name}`"


def _signalling(by: str, what: str) -> Tracer:
    return tracer() if by in ("thread", "commit") else collective(f"a {what} with by={by!r}")


def channel(
    stages: int, *, cluster: bool = False, pair: Literal["operands", "results"] | None = None, name: str | None = None
) -> Channel:
    """Declares a ring. With `cluster`, a slot is free only once every block has released it, as multicast needs.

    For MMAs that block 0 issues for a pair: with `pair="operands"` both blocks fill a slot and block 0 consumes it;
    with `pair="results"` block 0 fills it and both consume it.
    """
    b, label = at_top_level("hw.channel"), declared_name(name, "channel")
    stages = constant_within(stages, "a channel's stages", 1, MAX_SLOTS)
    attrs: dict[str, object] = {"cluster": flag(cluster, "cluster")}
    if choice(pair, "pair", tuple(_PUBLISHERS)):
        if cluster or cluster_size() != 2:
            raise CompileError(
                f"a pair's channel needs a cluster of 2 blocks, got {cluster_size()}, and no cluster=True",
                fix="use hw.grid(..., cluster=2); in a larger cluster, build the ring from hw.barrier",
            )
        attrs = {"paired": True, "peers": (0, 1)} if pair == "operands" else {"gathered": True}
    return Channel(b.value("channel", [], CHANNEL, name=label, stages=stages, **attrs), label, stages, pair)
