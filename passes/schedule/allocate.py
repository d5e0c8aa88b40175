"""Stage counts, and a place in shared memory for every buffer and barrier."""

from collections import defaultdict

from tmajit.ir.core import Kernel, Op
from tmajit.ir.hardware.targets import Target
from tmajit.ir.layouts import round_up
from tmajit.passes.analysis.structure import Structure
from tmajit.passes.plan.choices import DoesNotFit, note, plan_of, target_of
from tmajit.passes.rewriter import Rewriter

BARRIER_BYTES = 8
_MOST_STAGES = 8
_TMEM_ADDRESS_BYTES = 16
_LEAST_COLUMNS = 32  # an allocation of tensor memory is a power of two, from this one up


def allocate(kernel: Kernel) -> Kernel:
    target = target_of(kernel)
    kernel = Rewriter(kernel).run()
    _place_tensor_memory(kernel, target)
    placer = _Placer(kernel)
    free = [channel for channel in kernel.find("channel") if "stages" not in channel.attrs]
    asked = plan_of(kernel).stages
    for channel in free:
        least = channel.get("least_stages", 1)
        channel.attrs["stages"] = (asked or max(least, 2)) if channel["streaming"] else least
    if (needed := placer.place()) > target.shared_bytes:
        largest = max(kernel.find("shared"), key=lambda op: op.result.shared.nbytes * _slots(op))
        raise DoesNotFit(
            f"the kernel needs {needed} bytes of shared memory, and {target.name} has {target.shared_bytes}",
            fix="use smaller tiles" + (" or fewer stages" if asked and asked > 1 else ""),
            loc=largest.loc,
        )

    def deepen(channels: list[Op], most: int) -> None:
        while channels and channels[0]["stages"] < most:
            for channel in channels:
                channel.attrs["stages"] += 1
            if placer.place() > target.shared_bytes:
                for channel in channels:
                    channel.attrs["stages"] -= 1
                return

    streaming = [channel for channel in free if channel["streaming"]]
    deepen(streaming, asked or _MOST_STAGES)
    for channel in free:
        deepen([channel], 1 if channel["streaming"] else min(2, asked or 2))
    kernel.attrs["shared_bytes"] = placer.place()
    for channel in kernel.find("channel"):
        note(kernel, None, f"channel {channel['name']}: {channel['stages']} stage{'s' * (channel['stages'] > 1)}")
    return kernel


def _place_tensor_memory(kernel: Kernel, target: Target) -> None:
    """Accumulators are double-buffered, in program order, for as long as there is room."""
    declarations = kernel.find("tmem")
    if not declarations:
        return
    spare = target.tmem_columns - sum(op["columns"] for op in declarations)
    if spare < 0:
        raise DoesNotFit(
            f"the kernel needs {target.tmem_columns - spare} columns of tensor memory, "
            f"and {target.name} has {target.tmem_columns}",
            fix="use smaller tiles",
            loc=declarations[-1].loc,
        )
    end = 0
    for op in declarations:
        if op.operands and "stages" not in op.operands[0].source.attrs:
            doubled = op["columns"] <= spare
            op.operands[0].source.attrs["stages"] = 1 + doubled
            spare -= op["columns"] * doubled
        op.attrs["offset"] = end
        end += op["columns"] * _slots(op)
    kernel.attrs["tmem_columns"] = max(_LEAST_COLUMNS, 1 << (end - 1).bit_length())


def _slots(op: Op) -> int:
    return op.operands[0].source["stages"] if op.operands else op.get("slots", 1)


class _Placer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.structure = Structure(kernel)
        buffers = kernel.find("shared")
        self.lasting = sorted((op for op in buffers if not op.get("temporary")), key=_alignment, reverse=True)
        self.temporary: dict[Op | None, list[tuple[Op, int, int]]] = defaultdict(list)  # by role
        for op in buffers:
            if op.get("temporary") and (users := self.users(op)):
                self.temporary[self.structure.role_of(users[0])].append((op, *self.lifetime(users)))

    def users(self, op: Op) -> list[Op]:
        direct = self.structure.users[op.result]
        return direct + [user for view in direct if view.name == "advance" for user in self.users(view)]

    def lifetime(self, users: list[Op]) -> tuple[int, int]:
        """From the first access to the last, which stands for the whole of any loop that repeats it."""
        position = self.structure.position
        first = min(users, key=position.__getitem__)
        outermost = (self.structure.within(self.structure.block[first], user) or user for user in users)
        return position[first], max(position[inner] for op in outermost for inner in op.walk())

    def place(self) -> int:
        """Sets every offset, and returns the total."""
        end = 0
        for op in self.lasting:
            op.attrs |= {"offset": round_up(end, _alignment(op)), "slots": _slots(op)}
            end = op["offset"] + op["slots"] * op.result.shared.nbytes
        for temporaries in self.temporary.values():
            end = self.place_temporaries(temporaries, end)
        for op in self.kernel.find("barrier", "channel"):
            op.attrs["offset"] = end
            end += BARRIER_BYTES * (2 * op["stages"] if op.name == "channel" else op.get("slots", 1))
        if self.kernel.find("tmem"):
            self.kernel.attrs["tmem_address_offset"] = end
            end += _TMEM_ADDRESS_BYTES
        return end

    @staticmethod
    def place_temporaries(temporaries: list[tuple[Op, int, int]], base: int) -> int:
        live: list[tuple[int, int, int]] = []  # start, end, last use
        top = base
        for op, first, last in sorted(temporaries, key=lambda entry: entry[1]):
            live = sorted(entry for entry in live if entry[2] >= first)
            offset, nbytes = round_up(base, _alignment(op)), op.result.shared.nbytes
            for start, end, _ in live:
                if offset + nbytes > start:
                    offset = max(offset, round_up(end, _alignment(op)))
            op.attrs["offset"] = offset
            live.append((offset, offset + nbytes, last))
            top = max(top, offset + nbytes)
        return top


def _alignment(op: Op) -> int:
    return op.result.shared.layout.alignment
