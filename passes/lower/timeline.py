"""For `tmajit profile`: one thread of each warpgroup of block 0 records when each of its waits begins and ends.

Every warp of the block has room for RECORDS records of four 32-bit words: site + 1, begin, end and 0, in SM cycles.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import int32, int64
from tmajit.ir.layouts import WARP, WARPGROUP
from tmajit.ir.types import VARIABLE, scalar
from tmajit.passes.rewriter import Replacement, Rewriter

RECORDS = 16384
RECORD_BYTES = 16

_I32, _I64 = scalar(int32), scalar(int64)
_WAITS = {"take_turn": "its turn", "wgmma_wait": "tensor cores", "bulk_wait": "TMA stores", "copies_wait": "cp.async"}
_CLOCK = "mov.u32 $0, %clock;"
_RECORD = "{\n.reg .b32 now;\nmov.u32 now, %clock;\n@$0 st.global.v4.b32 [$1], {$2, $3, now, 0};\n}"


def timeline(kernel: Kernel) -> Kernel:
    """Records at the address in the kernel's `timeline` attribute, if it has one.

    Its `sites` attribute then lists each site's role, what it waits for (None at a role's ends) and line.
    """
    return _Recorder(kernel, kernel.attrs["timeline"]).run() if "timeline" in kernel.attrs else kernel


class _Recorder(Rewriter):
    def __init__(self, kernel: Kernel, address: int) -> None:
        super().__init__(kernel)
        self.address = address
        self.sites: list[tuple[str, str | None, int | None]] = []
        self.role = "kernel"
        self.elected = False
        self.count: Value | None = None

    def run(self) -> Kernel:
        ops = self.kernel.body.ops
        if self.kernel.find("role"):
            self.emit_all(ops)
        else:
            self.emit_recorded(ops)
        self.output.attrs["sites"] = tuple(self.sites)
        return self.output

    def emit_recorded(self, ops: list[Op]) -> None:
        self.count = self.b.value("variable", [self.b.const(0)], VARIABLE)
        self.record(None, self.now())
        self.emit_all(ops)
        self.record(None, self.now())
        self.count = None

    def visit_role(self, op: Op) -> Replacement:
        ops, self.role = op.blocks[0].ops[:-1], op["name"]
        if not ops:
            return self.copy(op)
        with self.b.region("role", **op.attrs):
            if len(ops) == 1 and ops[0].name == "elected":
                with self.b.region("elected"):
                    self.elected = True
                    self.emit_recorded(ops[0].blocks[0].ops[:-1])
                    self.elected = False
            else:
                self.emit_recorded(ops)
        return None

    def visit_elected(self, op: Op) -> Replacement:
        outer, self.elected = self.elected, True
        self.copy(op)
        self.elected = outer
        return None

    def visit(self, op: Op) -> Replacement:
        awaited = _barrier_name(op.operands[0]) if op.name == "barrier_wait" else _WAITS.get(op.name)
        if awaited is None or self.count is None:
            return super().visit(op)
        begin = self.now()
        results = self.copy(op)
        self.record(awaited, begin)
        return results

    def now(self) -> Value:
        return self.b.value("asm", [], _I32, text=_CLOCK)

    def record(self, awaited: str | None, begin: Value) -> None:
        b = self.b
        assert self.count
        self.sites.append((self.role, awaited, b.loc.line if b.loc else None))
        count = b.value("get", [self.count], _I64)
        thread = b.cast(b.value("asm", [], _I32, text="mov.u32 $0, %tid.x;"), int64)
        block = b.value("block_index", [], _I64, axis=0)
        conditions = [b.apply("eq", block, 0), b.apply("lt", count, RECORDS)]
        if not self.elected:
            conditions.append(b.apply("eq", b.apply("mod", b.value("thread_index", [], _I64), WARPGROUP), 0))
        place = b.add(b.mul(b.apply("floordiv", thread, WARP), RECORDS), count)
        address = b.add(b.mul(place, RECORD_BYTES), self.address)
        b.op("asm", [b.all(conditions), address, b.const(len(self.sites), int32), begin], text=_RECORD)
        b.op("set", [self.count, b.add(count, 1)])


def _barrier_name(barrier: Value) -> str:
    while barrier.op and barrier.op.name == "slot":
        barrier = barrier.op.operands[0]
    return barrier.op["name"] if barrier.op and barrier.op.name == "barrier" else "a barrier"
