"""Calls, returns and the stack.

As on the hardware, each lane has a stack of its own. So lanes that came from different calls run a function together,
and part again when it returns.
"""

from dataclasses import dataclass

import numpy as np

from tmajit.ir.errors import KernelFault

from ..accesses import local_memory
from ..decode import Form, decodes
from ..formats import STORAGE
from ..instruction import Registers
from ..lanes import WARP_SIZE, Lanes, lanes_of
from ..machine import EXIT, Run, Warp
from ..program import Parcel, Routine
from ..syntax import Group, Name, Operand, Variable
from .device_runtime import call_external

MAX_DEPTH = 1024
FRAME_ALIGNMENT = 16


@dataclass(eq=False)
class Call:
    """What the lanes that made one call together need in order to return."""

    return_to: int
    results: list[Parcel]
    stack_tops: np.ndarray
    saved: Registers  # the callee's, which an outer call of the same function may be using


def _open_calls(warp: Warp) -> list[list[Call]]:
    return [[] for _ in range(WARP_SIZE)]


def _set(warp: Warp, lanes: Lanes, slot: int, value: np.ndarray) -> None:
    old = warp.registers[slot]
    if value is not old:
        warp.registers[slot] = value if lanes.bits == warp.live else np.where(lanes.mask, value, old.view(value.dtype))


def _read(warp: Warp, lanes: Lanes, parcel: Parcel) -> np.ndarray:
    """A row of bytes for each of `lanes`."""
    held = warp.registers[parcel.slot][lanes.ids]
    if parcel.is_variable:
        return warp.state(local_memory).rows[lanes.ids[:, None], held[:, None] + np.arange(parcel.size)]
    return held.view(np.uint8).reshape(-1, parcel.size)


def _write(warp: Warp, lanes: Lanes, parcels: list[Parcel], values: list[np.ndarray]) -> None:
    given, taken = [value.shape[1] for value in values], [parcel.size for parcel in parcels]
    if given != taken:
        raise KernelFault(f"a call and its function disagree: values of {given} bytes are passed as {taken} bytes")
    for parcel, value in zip(parcels, values, strict=True):
        held = warp.registers[parcel.slot]
        if parcel.is_variable:
            warp.state(local_memory).rows[lanes.ids[:, None], held[lanes.ids, None] + np.arange(parcel.size)] = value
        else:
            held = warp.registers[parcel.slot] = held.copy()
            held.view(np.uint8).reshape(WARP_SIZE, -1)[lanes.ids] = value


def _enter(warp: Warp, lanes: Lanes, callee: Routine, return_to: int, results: list[Parcel]) -> None:
    memory, open_calls = warp.state(local_memory), warp.state(_open_calls)
    call = Call(return_to, results, memory.tops, warp.registers[callee.slots.start : callee.slots.stop])
    for lane in lanes.members:
        open_calls[lane].append(call)
        warp.call_depths[lane] += 1
    if max(warp.call_depths) > MAX_DEPTH:
        raise KernelFault(f"calls are nested more than {MAX_DEPTH} deep", fix="make the recursion end sooner")
    alignment = max([FRAME_ALIGNMENT, *(variable.align for variable in callee.frame)])
    base = memory.push(lanes, callee.frame_bytes, alignment)
    for slot, variable, offset, dtype in callee.presets:
        assert isinstance(variable, Variable)
        _set(warp, lanes, slot, (base + (callee.frame[variable] + offset)).astype(dtype))


def _parcels(form: Form, operands: list[Operand], formals: list[Variable]) -> list[Parcel]:
    """Takes the list in parentheses, if there is one, off the front of `operands`."""
    listed = operands[0] if operands else None
    if not isinstance(listed, Group):
        return []
    del operands[0]
    parcels = []
    for place, item in enumerate(listed.items):
        if isinstance(item, Name):
            parcel = form.program.parcel(item, form.statement.scope, form.routine)
        elif place < len(formals) and (type_name := formals[place].type) in STORAGE:
            parcel = Parcel(form.register(item, type_name), STORAGE[type_name].itemsize, False)
        else:
            parcel = None
        if parcel is None:
            raise form.error("a call passes registers, .param variables and, to a named function, literals")
        parcels.append(parcel)
    return parcels


@decodes("call")
def _call(form: Form) -> Run:
    form.flag("uni")
    operands = list(form.statement.operands)
    results = _parcels(form, operands, [])
    if not operands or not isinstance(target := operands.pop(0), Name):
        raise form.error("a call needs a function, or a register that holds one's address")
    named, read_target = form.program.module.functions.get(target.text), form.reader(target, "u64")
    arguments = _parcels(form, operands, named.parameters if named else [])
    if len(operands) > (named is None):  # an indirect call ends with a prototype or a list of targets
        raise form.error("expected `call (results), function, (arguments)`")
    return_to = form.routine.start + form.index + 1

    def run(warp: Warp, lanes: Lanes) -> list[tuple[int, Lanes]]:
        addresses, jumps = read_target(warp.registers), []
        for address in sorted(set(addresses[lanes.index].tolist())):
            callers, callee = lanes.where(addresses == address), form.program.routine_at(address)
            if callee is None:
                raise KernelFault("a call through a pointer that does not point to a function")
            values = [_read(warp, callers, argument) for argument in arguments]
            if callee.function.is_defined:
                _enter(warp, callers, callee, return_to, results)
                _write(warp, callers, callee.parameters, values)
            else:
                _write(warp, callers, results, call_external(warp, callers, callee.function.name, values))
            jumps.append((callee.start if callee.function.is_defined else return_to, callers))
        return jumps

    return run


@decodes("ret")
def _return(form: Form) -> Run:
    form.flag("uni")
    form.operands(0)
    form.instruction.falls_through = False
    routine = form.routine
    if routine is form.program.kernel:
        return lambda warp, lanes: EXIT

    def run(warp: Warp, lanes: Lanes) -> list[tuple[int, Lanes]]:
        memory, open_calls = warp.state(local_memory), warp.state(_open_calls)
        returning: dict[Call, int] = {}
        for lane in lanes.members:
            call = open_calls[lane].pop()
            returning[call] = returning.get(call, 0) | 1 << lane
            warp.call_depths[lane] -= 1
        for call, bits in returning.items():
            callers = lanes_of(bits)
            values = [_read(warp, callers, result) for result in routine.results]
            for slot, value in zip(routine.slots, call.saved, strict=True):
                _set(warp, callers, slot, value)
            memory.pop(callers, call.stack_tops)
            _write(warp, callers, call.results, values)
        return [(call.return_to, lanes_of(bits)) for call, bits in returning.items()]

    return run


@decodes("alloca")
def _allocate(form: Form) -> Run:
    type_name = form.need("u32", "u64")
    pointer, size, *stated = form.operands(2, 3)
    write, read = form.writer(pointer, type_name), form.reader(size, type_name)
    alignment = max([FRAME_ALIGNMENT, *map(form.count, stated)])
    return lambda warp, lanes: write(
        warp, lanes, warp.state(local_memory).push(lanes, read(warp.registers), alignment).astype(STORAGE[type_name])
    )


@decodes("stacksave")
def _save_stack(form: Form) -> Run:
    type_name = form.need("u32", "u64")
    write = form.writer(form.operands(1)[0], type_name)
    return lambda warp, lanes: write(warp, lanes, warp.state(local_memory).tops.astype(STORAGE[type_name]))


@decodes("stackrestore")
def _restore_stack(form: Form) -> Run:
    read = form.reader(form.operands(1)[0], form.need("u32", "u64"))
    return lambda warp, lanes: warp.state(local_memory).pop(lanes, read(warp.registers))
