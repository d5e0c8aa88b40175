"""When TMA can serve an access, how a tile is cut into boxes, and the maps and coordinates for them."""

import itertools
import math
from dataclasses import dataclass

from tmajit.ir import dtypes as dt
from tmajit.ir.builder import Builder, Operand
from tmajit.ir.core import Value
from tmajit.ir.hardware import targets as hardware
from tmajit.ir.hardware.targets import TMA_ALIGN, TMA_MAX_BOX, TMA_MAX_SIZE, TMA_SHARED_ALIGN
from tmajit.ir.layouts import Index, Shape, SharedLayout, paneled, widest_swizzle
from tmajit.ir.types import Global, Shared
from tmajit.passes.analysis.access import Access, tensor_parts
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.rewriter import Rewriter

MAX_BOXES = 64  # past this, issuing the copies costs more than they save
DEFAULT_L2_PROMOTION = 128  # a wider one gains nothing, and costs up to a tenth where rows straddle lines


def why_not_tma(access: Access, facts: Facts, host: set[Value]) -> str | None:
    """The reason that no tile of this access can go by TMA."""
    _, _, sizes, _ = tensor_parts(access.tensor)
    itemsize = access.dtype.itemsize
    if access.tensor.result not in host:
        return "the tensor's shape or address is known only inside the kernel"
    if len(sizes) > hardware.TMA_MAX_RANK:
        return f"TMA takes at most {hardware.TMA_MAX_RANK} axes"
    if any(facts[size].lo < 1 for size in sizes):
        return "the tensor may be empty"
    if any(facts[size].hi > TMA_MAX_SIZE for size in sizes):
        return f"an axis may be longer than {TMA_MAX_SIZE}"
    if access.minor is None:
        return "no axis of the tile is contiguous in memory"
    if access.row_alignment(facts) * itemsize < TMA_ALIGN:
        return f"the tensor's address or pitch is not a multiple of {TMA_ALIGN} bytes"
    if not all(facts[s].lo > 0 and facts[s].hi * itemsize <= hardware.TMA_MAX_STRIDE for s in access.outer_strides()):
        return "a stride may be zero, negative or beyond 2**40 bytes"
    if access.tile.shape[access.minor] * itemsize % TMA_ALIGN:
        return f"a row of the tile is not a multiple of {TMA_ALIGN} bytes"
    start = access.at[access.unit_axis].constant
    if start is not None and start * itemsize % TMA_ALIGN:
        return f"the tile starts at column {start}, which is not on a multiple of {TMA_ALIGN} bytes"
    reduce = access.op.get("reduce")
    if reduce and access.dtype not in hardware.TMA_REDUCE_TYPES[reduce]:
        return f"TMA has no {reduce} on {access.dtype}"
    return _why_not_im2col(access) if access.im2col else None


def _why_not_im2col(access: Access) -> str | None:
    assert access.im2col
    if access.axes not in ((1, 2), (2, 1)) or access.op.name != "load":
        return "TMA loads im2col tiles of pixels by channels only"
    if not access.fills_zero:
        return "TMA pads with zeros only"
    if max(access.im2col["stride"]) > hardware.TMA_MAX_ELEMENT_STRIDE:
        return f"TMA takes convolution strides up to {hardware.TMA_MAX_ELEMENT_STRIDE}"
    lower, upper = _corners(access)
    bits = hardware.IM2COL_CORNER_BITS[len(lower) + 2]
    reaches = [(size - 1) * step for size, step in zip(access.im2col["window"], access.im2col["dilation"], strict=True)]
    if max(reaches) >= 2**bits or not all(-(2 ** (bits - 1)) <= corner < 2 ** (bits - 1) for corner in lower + upper):
        return f"at this rank, TMA holds the padding and the window's reach in {bits} bits"
    return None


def _corners(access: Access) -> tuple[tuple[int, ...], tuple[int, ...]]:
    assert access.im2col
    axes = list(zip(access.im2col["padding"], access.im2col["window"], access.im2col["dilation"], strict=True))
    lower = tuple(-before for (before, _), _, _ in axes)
    return lower, tuple(after - (size - 1) * dilation for (_, after), size, dilation in axes)


def doubts(access: Access, facts: Facts) -> list[tuple[str, int]]:
    """Rule 5: what may keep some tiles from TMA. Each is an axis's "alignment", "start" or "end"."""
    is_store, unit = not access.op.results, TMA_ALIGN // access.dtype.itemsize
    found = [] if facts[access.at[access.unit_axis]].divisible(unit) else [("alignment", access.unit_axis)]
    for axis, (at, lo, hi, extent) in enumerate(zip(access.at, access.lo, access.hi, access.extents, strict=True)):
        if at.is_tile:
            continue  # rows are clipped one by one
        clips_start, clips_end = access.clips_like_tensor(axis)
        if not access.fills_zero or (access.im2col and axis == 0):
            clips_start = clips_end = False
        if is_store or (access.im2col and axis == 1):
            clips_start = False
        if is_store and axis == access.unit_axis and not facts[hi].divisible(unit):
            clips_end = False  # a store clips in units of 16 bytes
        if not clips_start and facts[at].lo < facts[lo].hi:
            found.append(("start", axis))
        if not clips_end and facts[at].hi + extent > facts[hi].lo:
            found.append(("end", axis))
    return found


def buffer_for(shape: Shape, dtype: dt.DType, minor: int) -> Shared:
    """A shared tile that TMA can fill or drain. Its rows are a multiple of 16 bytes."""
    layout = widest_swizzle(shape, dtype.itemsize, minor)
    if math.prod(shape) == shape[minor] or not layout.swizzle:
        return unswizzled(shape, dtype, minor, TMA_ALIGN)
    return Shared(shape, dtype, layout)


def unswizzled(shape: Shape, dtype: dt.DType, minor: int, row_multiple: int) -> Shared:
    """The widest panels that one box can cover, with rows of a multiple of this many bytes."""
    unit = row_multiple // dtype.itemsize
    width = max(width for width in range(unit, TMA_MAX_BOX + 1, unit) if shape[minor] % width == 0)
    return Shared(shape, dtype, paneled(shape, dtype.itemsize, minor, width))


@dataclass(frozen=True)
class Boxes:
    """A region of a buffer as TMA boxes. With several `parts`, part i starts at `i * part_extent` on `part_axis`."""

    shape: Shape
    starts: tuple[Index, ...]
    parts: int = 1
    part_axis: int = 0
    part_extent: int = 0


def _row_axes(buffer: Shared) -> list[int]:
    return [axis for axis, extent in enumerate(buffer.shape) if axis != buffer.layout.minor and extent > 1]


def outermost_row_axis(buffer: Shared) -> int | None:
    return next(iter(_row_axes(buffer)), None)


def boxes_of(buffer: Shared, region: Shape | None = None, parts: int = 1) -> Boxes | None:
    """Cuts a region that starts at the buffer's origin into boxes that each are contiguous in shared memory."""
    layout, extents = buffer.layout, list(region or buffer.shape)
    strides = layout.row_strides(buffer.shape, buffer.dtype.itemsize)
    outer = outermost_row_axis(buffer)
    if any(extents[axis] != buffer.shape[axis] or extents[axis] > TMA_MAX_BOX for axis in _row_axes(buffer)[1:]):
        return None
    part_axis = layout.minor
    if extents[layout.minor] % (layout.width * parts):
        if outer is None or extents[outer] % parts or extents[outer] // parts * strides[outer] % layout.alignment:
            return None
        part_axis = outer
    extents[part_axis] //= parts
    box = [layout.width if axis == layout.minor else extent for axis, extent in enumerate(extents)]
    if outer is not None and box[outer] > TMA_MAX_BOX:
        heights = [h for h in range(1, TMA_MAX_BOX + 1) if box[outer] % h == 0]
        box[outer] = max((h for h in heights if h * strides[outer] % TMA_SHARED_ALIGN == 0), default=0)
        if not box[outer]:
            return None
    starts = tuple(itertools.product(*(range(0, extent, size) for extent, size in zip(extents, box, strict=True))))
    return Boxes(tuple(box), starts, parts, part_axis, extents[part_axis]) if len(starts) <= MAX_BOXES else None


def byte_offset(buffer: Shared, index: Index) -> int:
    return buffer.layout.linear(index, buffer.shape, buffer.dtype.itemsize)


class TmaAccess:
    """Emits, in a rewriter's output, what TMA needs for an access of its input."""

    early: int | None = None  # as for its map

    def __init__(self, rewriter: Rewriter, access: Access, facts: Facts) -> None:
        self.new = rewriter
        self.b: Builder = rewriter.b
        self.access = access
        self.facts = facts
        outer = [axis for axis in access.axes if axis != access.unit_axis]
        thin = [axis for axis in range(len(access.at)) if axis not in access.axes]
        self.order = [*thin, *outer, access.unit_axis]  # the map's axes follow the buffer's

    def doubts(self) -> list[tuple[str, int]]:
        return doubts(self.access, self.facts)

    def conditions(self) -> list[Value]:
        """What one tile must meet for TMA to serve it."""
        access, b, new = self.access, self.b, self.new
        conditions = []
        for doubt, axis in self.doubts():
            at = new[access.at[axis]]
            if doubt == "alignment":
                conditions.append(b.apply("eq", b.apply("mod", at, TMA_ALIGN // access.dtype.itemsize), 0))
            elif doubt == "start":
                conditions.append(b.apply("le", new[access.lo[axis]], at))
            else:
                conditions.append(b.apply("le", at, b.sub(new[access.hi[axis]], access.extents[axis])))
        return conditions

    def tensor_map(self, box: Shape, layout: SharedLayout, cut: tuple[int, Value] | None = None) -> Value:
        """`cut` is an axis of the tile, and the launcher's value for the box's extent along it."""
        access, dtype = self.access, self.access.dtype
        promotion = access.op.get("l2_promotion", DEFAULT_L2_PROMOTION)
        extents, sides = dict(zip(access.axes, box, strict=True)), [cut[1]] if cut else []
        if access.im2col:
            image = self.new[access.tensor.result]
            assert isinstance(image.type, Global)
            lower, upper = _corners(access)
            return self.b.value(
                "tensor_map",
                [image, *sides],
                Global("map", dtype, image.type.rank),
                box=(extents[1], extents[2]),
                swizzle=layout.swizzle,
                l2_promotion=promotion,
                element_strides=(1, *access.im2col["stride"], 1),
                lower=lower,
                upper=upper,
                cut=access.axes[cut[0]] - 1 if cut else None,
            )
        tensor, whole_box = self.ordered_tensor(), self.in_map_order(list(box), others=1)
        if access.op.get("reduce") in ("and", "or", "xor"):
            dtype = dt.dtype_named(f"u{dtype.bits}")
        return self.b.value(
            "tensor_map",
            [tensor, *sides],
            Global("map", dtype, len(whole_box)),
            box=tuple(whole_box),
            swizzle=layout.swizzle,
            l2_promotion=promotion,
            early=self.early,
            cut=self.order.index(access.axes[cut[0]]) if cut else None,
        )

    def ordered_tensor(self) -> Value:
        pointer, offset, sizes, strides = tensor_parts(self.access.tensor)
        ordered = [values[axis] for values in (sizes, strides) for axis in self.order]
        operands = [self.new[value] for value in (pointer, offset, *ordered)]
        return self.b.value("tensor", operands, self.access.tensor.result.type)

    def coordinate(self, axis: int, offset: Operand = 0) -> Value:
        at = self.access.at[axis]
        value = self.new[at]
        if self.facts[at].lo < -TMA_MAX_SIZE or self.facts[at].hi > TMA_MAX_SIZE:
            value = self.b.apply("max", self.b.apply("min", value, TMA_MAX_SIZE), -TMA_MAX_SIZE)
        return self.b.add(value, offset)

    def coordinates(self, start: list[Operand]) -> list[Value]:
        """For the box at `start` within the tile."""
        offsets = dict(zip(self.access.axes, start, strict=True))
        at = [self.coordinate(axis, offsets.get(axis, 0)) for axis in range(len(self.order))]
        return self.im2col_coordinates(*at) if self.access.im2col else [at[axis] for axis in self.order]

    def in_map_order(self, index: list[int], others: int = 0) -> list[int]:
        """Numbers for the tile's axes, with `others` for the rest."""
        numbers = dict(zip(self.access.axes, index, strict=True))
        return [numbers.get(axis, others) for axis in self.order]

    def im2col_coordinates(self, tap: Value, pixel: Value, channel: Value) -> list[Value]:
        im2col, b = self.access.im2col, self.b
        assert im2col
        pixel, tap = b.apply("max", pixel, 0), b.apply("max", tap, 0)
        corner: list[Value] = []
        offsets: list[Value] = []
        for axis in reversed(range(len(im2col["window"]))):
            pixel, position = b.divmod(pixel, b.apply("max", self.new[im2col.operands[1 + axis]], 1))
            tap, cell = b.divmod(tap, im2col["window"][axis])
            corner.insert(0, b.sub(b.mul(position, im2col["stride"][axis]), im2col["padding"][axis][0]))
            offsets.insert(0, b.mul(cell, im2col["dilation"][axis]))
        return [pixel, *corner, channel, *offsets]

    def rows(self, layout: SharedLayout) -> list[Value]:
        """The map, the rows and the column of a gather4 or scatter4."""
        access, b = self.access, self.b
        axis = access.axes[0]
        rows = self.new[access.at[axis]]
        lo, hi = (b.value("broadcast", [self.new[bound[axis]]], rows.type) for bound in (access.lo, access.hi))
        inside = b.apply("and", b.apply("le", lo, rows), b.apply("lt", rows, hi))
        rows = b.cast(b.select(inside, rows, TMA_MAX_SIZE), dt.int32)  # a negative row would fault in scatter4
        return [self.tensor_map((1, layout.width), layout), rows, self.coordinate(access.unit_axis)]
