"""Refuses what the target lacks or the hardware forbids, before LLVM or ptxas could fail on it."""

from collections.abc import Callable

from tmajit.ir.core import Kernel, Op
from tmajit.ir.dtypes import int8
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.atoms import FLOAT8
from tmajit.ir.hardware.targets import TARGETS, Target
from tmajit.passes.choices import target_of
from tmajit.passes.plan.explicit_rules import check_explicit_rules

Capability = Callable[[Target], bool]


def check_target(kernel: Kernel) -> Kernel:
    target = target_of(kernel)
    for op in kernel.walk():
        for feature, has, alternative in _features(op):
            if not has(target):
                able = ", ".join(name for name, other in TARGETS.items() if has(other))
                raise CompileError(
                    f"{target.name} has no {feature}", fix=f"compile for {able}, or {alternative}", loc=op.loc
                )
    check_explicit_rules(kernel, target)
    return kernel


def _has_integer_tcgen05(target: Target) -> bool:
    return _has_tensor_memory(target) and int8 in target.mma.dtypes


def _has_scaled_warp_mma(target: Target) -> bool:
    return target.scaled_mma is not None and target.scaled_mma.scope == "warp"


def _has_tensor_memory(target: Target) -> bool:
    return target.tmem_columns > 0


def _has_pairs(target: Target) -> bool:
    return target.mma.has_pairs


def _since_hopper(op: Op) -> tuple[str, str] | None:
    if op.name.startswith(("tma_", "bulk_")) or op.name in ("tensor_map", "map_prefetch"):
        return "TMA", "use hw.cp_async, tj.load and tj.store"
    if op.name in ("barrier", "channel"):
        return "mbarriers that count bytes, as hw.barrier and hw.channel do", "use hw.cp_async_wait and hw.sync"
    if op.name == "fence_proxy":
        return "proxy fence", "leave it out"
    if op.name == "grid" and op.get("cluster", 1) > 1:
        return "clusters", "leave `cluster` out"
    return ("setmaxnreg", "leave the role's `registers` out") if op.name == "role" and op.get("registers") else None


def _features(op: Op) -> list[tuple[str, Capability, str]]:
    """Each optional feature that the op uses, how to tell whether a target has it, and what to do without it."""
    features: list[tuple[str, Capability, str]] = []
    if op.name == "mma" and op.operands[3:]:
        features.append(("block-scaled mma.sync", _has_scaled_warp_mma, "use tj.dot"))
    elif op.name == "mma":
        dtype = op.operands[0].dtype
        features.append(
            (f"mma.sync on {dtype}", lambda target: dtype not in FLOAT8 or target.has_float8_casts, "use tj.dot")
        )
    if op.name in ("wgmma", "wgmma_wait"):
        features.append(("wgmma", lambda target: target.has_wgmma, "use tj.dot"))
    if op.name.startswith(("tmem", "tcgen05")) or op.get("by") == "commit":
        features.append(("tensor memory or tcgen05", _has_tensor_memory, "use tj.dot"))
    if op.name == "tcgen05_mma" and op.operands[2].dtype.is_integer and "scale_dtype" not in op.attrs:
        features.append(("tcgen05_mma on integers", _has_integer_tcgen05, "use tj.dot"))
    if op.name == "tensor_map" and op.result.dtype.bits == 4:
        features.append(("tensor maps that pad 4-bit values", lambda target: bool(target.scaled_mma), "map the bytes"))
    if lacking := _since_hopper(op):
        features.append((lacking[0], lambda target: target.has_tma, lacking[1]))
    if not op.name.startswith("tma_"):
        return features
    if op.get("mode") == "gather4" or op.name == "tma_gather":
        features.append(("TMA gather4", lambda target: target.has_gather4, "use tj.gather or a tma_load per row"))
    if op.get("mode") == "gather4" and op.name == "tma_prefetch":  # it came with scatter4, not with gather4
        features.append(("prefetch for gather4", lambda target: target.has_scatter4, "leave the prefetch out"))
    if op.get("mode") == "scatter4":
        features.append(("TMA scatter4", lambda target: target.has_scatter4, "use tj.scatter or a tma_store per row"))
    if op.get("multicast"):
        features.append(("TMA multicast", lambda target: target.has_multicast, "let each block load its own copy"))
    if op.get("cta_group") == 2:
        features.append(("cta_group=2", _has_pairs, "signal each block's own barrier"))
    return features
