"""Marks the scaled dots that the target's block-scaled MMA takes, and gives them their operands as bytes.

A 4-bit operand becomes the bytes that it was unpacked from, so that it goes from memory to the tensor cores as it is.
One that was computed is packed again. The other scaled dots are left to `low_precision`.
"""

from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.dtypes import DType, float4_e2m1fn, float8_e4m3fn, uint8
from tmajit.ir.hardware.atoms import E2M1_PAIRS, Scaling, scaling_of
from tmajit.ir.layouts import Index, with_axis
from tmajit.ir.ops.tiles import block_scaled_types, scales_of
from tmajit.ir.types import Tile
from tmajit.passes.choices import note, target_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_FORMATS = (
    "it takes floats of 4 or 8 bits with a float8_e8m0fnu scale for each 32, or two float4_e2m1fn operands with a "
    "float8_e4m3fn scale for each 16"
)


def block_scale(kernel: Kernel) -> Kernel:
    has_work = target_of(kernel).scaled_mma and any(dot.get("scaled") for dot in kernel.find("dot"))
    return remove_dead_code(_Marker(kernel).run()) if has_work else kernel


def _halved(index: Index, axis: int) -> Index:
    return with_axis(index, axis, index[axis] // 2)


def _cuts_whole_bytes(cut: Op, axis: int) -> bool:
    return cut["step"][axis] == 1 and cut["start"][axis] % 2 == cut.operands[0].shape[axis] % 2 == 0


def _stored_types(dot: Op) -> list[DType]:
    """Of the two operands. Beside a float8, a 4-bit operand is widened to one, which is exact."""
    dtypes = [operand.dtype for operand in dot.operands[:2]]
    narrow = E2M1_PAIRS if dtypes == [float4_e2m1fn] * 2 else float8_e4m3fn
    return [narrow if dtype is float4_e2m1fn else dtype for dtype in dtypes]


def _scaling(dot: Op) -> Scaling | None:
    (a, b), given = _stored_types(dot), dot.operands[3:]
    scaling = scaling_of(a, b, given[0].dtype)
    if scaling is None:
        return None
    depth = dot.operands[0].shape[1]
    return scaling if all((x.dtype, x.shape[1] * scaling.block) == (scaling.scale, depth) for x in given) else None


class _Marker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.target = target_of(kernel)

    def visit_dot(self, op: Op) -> Replacement:
        if not op.get("scaled"):
            return self.copy(op)
        if reason := self.kernel.attrs.get("widens_scaled_dots"):
            note(self.output, op, f"no block-scaled MMA, because {reason}")
            return self.unmarked(op) if op.get("block_scaled") else self.copy(op)
        if op.get("block_scaled"):
            return self.copy(op)
        if (scaling := _scaling(op)) is None:
            note(self.output, op, f"no block-scaled MMA, because {_FORMATS}")
            return self.copy(op)
        operands = [self.stored(op, position, dtype) for position, dtype in enumerate(_stored_types(op))]
        count = op.operands[0].shape[1] // scaling.block
        scales = [
            self.without_bitcasts(given) if given else self.b.const(1, Tile((lines, count), scaling.scale))
            for given, lines in zip(scales_of(op), op.result.shape, strict=True)
        ]
        types = tuple(dtype.name for dtype in (*_stored_types(op), scaling.scale))
        return self.copy(op, [*operands, self[op.operands[2]], *scales], scaled="ab", block_scaled=types)

    def unmarked(self, dot: Op) -> Replacement:
        """The parts of a split loop are cut from a kernel whose dots are marked already."""
        (a, b, total, *scales), (*types, scale_type) = self.operands(dot), block_scaled_types(dot)
        operands = [self.b.bitcast(tile, dtype) for tile, dtype in zip((a, b), types, strict=True)]
        if E2M1_PAIRS in types:
            operands = [
                self.b.value("unpack", [x], Tile(with_axis(x.shape, axis, 2 * x.shape[axis]), float4_e2m1fn), axis=axis)
                for x, axis in zip(operands, (1, 0), strict=True)
            ]
        return self.copy(dot, [*operands, total, *(self.b.bitcast(x, scale_type) for x in scales)], block_scaled=None)

    def stored(self, dot: Op, position: int, dtype: DType) -> Value:
        operand = dot.operands[position]
        if dtype is E2M1_PAIRS:
            return self.as_bytes(operand, k_axis=1 - position)
        if operand.dtype is dtype:
            return self.without_bitcasts(operand)
        note(self.output, dot, f"beside a float8 operand, the 4-bit one is widened to {dtype} in registers")
        return self.b.cast(self[operand], dtype)

    def as_bytes(self, operand: Value, k_axis: int) -> Value:
        type_, op = Tile(_halved(operand.shape, k_axis), uint8), operand.op
        if op and op.name == "unpack" and op["axis"] == k_axis and op.operands[0].dtype is uint8:
            return self.without_bitcasts(op.operands[0])
        if op and op.name == "transpose":
            return self.moved(op, self.as_bytes(op.operands[0], op["axes"][k_axis]), type_.shape)
        if op and op.name == "slice" and _cuts_whole_bytes(op, k_axis):
            whole = self.as_bytes(op.operands[0], k_axis)
            return self.moved(op, whole, type_.shape, start=_halved(op["start"], k_axis))
        return self.b.value("pack", [self[operand]], type_, axis=k_axis)

    def without_bitcasts(self, tile: Value) -> Value:
        """The same bytes, as the type in which they were loaded."""
        op = tile.op
        if op and op.name == "bitcast":
            return self.without_bitcasts(op.operands[0])
        if op and op.name in ("transpose", "slice"):
            return self.moved(op, self.without_bitcasts(op.operands[0]), tile.shape)
        return self[tile]

    def moved(self, op: Op, source: Value, shape: Index, **attrs: object) -> Value:
        return self.b.value(op.name, [source], Tile(shape, source.dtype), **(op.attrs | attrs))
