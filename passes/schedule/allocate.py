"""Stage counts, and a place for every buffer and barrier."""

from tmajit.ir.core import Kernel, Op
from tmajit.passes.choices import DoesNotFit, note, target_of
from tmajit.passes.layout.placement import Depths, Placement, tensor_memory_address_offset
from tmajit.passes.rewriter import Rewriter

_LEAST_COLUMNS = 32  # an allocation of tensor memory is a power of two, from this one up


def allocate(kernel: Kernel) -> Kernel:
    kernel = Rewriter(kernel).run()
    placement = Placement(kernel)
    _place_tensor_memory(kernel, placement)
    depths = placement.depths()
    if depths is None:
        raise _too_large(kernel, placement, placement.least_depths())
    starved = [op for op, depth in depths.items() if depth == 1 and op.get("streaming") and not op.get("optional")]
    if starved and any(op.get("optional") for op in depths) and not placement.plan.stages:
        raise DoesNotFit(f"with a ring for every load, that of {starved[0]['name']} has one stage")
    if starved and placement.plan.parks_operands and not placement.plan.stages:
        raise DoesNotFit(f"with a computed operand in shared memory, the ring of {starved[0]['name']} has one stage")
    offsets, total = placement.offsets(depths, spread=True)
    if total > placement.capacity:
        offsets, total = placement.offsets(depths)
    for op, offset in offsets.items():
        op.attrs["offset"] = offset
        if op.name == "shared":
            op.attrs["slots"] = placement.slots(op, depths)
    for op, depth in depths.items():
        op.attrs["stages"] = depth
        if not op.get("temporary"):
            advice = "; loads cannot run ahead, so use smaller tiles" if op in starved else ""
            note(kernel, None, f"channel {op['name']}: {depth} stage{'s' * (depth > 1)}{advice}")
    kernel.attrs["shared_bytes"] = total
    if placement.has_tmem:
        kernel.attrs["tmem_address_offset"] = tensor_memory_address_offset(total)
    return kernel


def _too_large(kernel: Kernel, placement: Placement, depths: Depths) -> DoesNotFit:
    target, asked = target_of(kernel), placement.plan.stages
    largest = max(kernel.find("shared"), key=lambda op: op.result.shared.nbytes * placement.slots(op, depths))
    return DoesNotFit(
        f"the kernel needs {placement.offsets(depths)[1]} bytes of shared memory, "
        f"and {target.name} has {target.shared_bytes}",
        fix="use smaller tiles" + (" or fewer stages" if asked and asked > 1 else ""),
        loc=largest.loc,
    )


def _place_tensor_memory(kernel: Kernel, placement: Placement) -> None:
    """Accumulators that pass through channels are double-buffered, in program order, for as long as there is room."""
    target, declarations = target_of(kernel), kernel.find("tmem")
    if not declarations:
        return
    lasting = [op for op in declarations if not op.get("temporary")]
    packed, columns = placement.pack([op for op in declarations if op not in lasting], _columns, lambda _: 1)
    spare = target.tmem_columns - columns - sum(map(_columns, lasting))
    if spare < 0:
        raise DoesNotFit(
            f"the kernel needs {target.tmem_columns - spare} columns of tensor memory, "
            f"and {target.name} has {target.tmem_columns}",
            fix="use smaller tiles",
            loc=declarations[-1].loc,
        )
    end = 0
    for op in lasting:
        slots = 1
        if op.operands:
            channel = op.operands[0].source
            slots = channel.attrs.setdefault("stages", 1 + (op["columns"] <= spare))
            spare -= op["columns"] * (slots - 1)
        op.attrs["offset"] = end
        end += op["columns"] * slots
    for op, offset in packed.items():
        op.attrs["offset"] = end + offset
    kernel.attrs["tmem_columns"] = max(_LEAST_COLUMNS, 1 << (end + columns - 1).bit_length())


def _columns(op: Op) -> int:
    return op["columns"]
