"""Tells whether a launch needs the planner, without the passes, which are slow to import."""

from tmajit.tracing.traced import DeviceKernel


def is_open(each: DeviceKernel, has_autos: bool) -> bool:
    """Whether there may be something to choose. A called kernel's launches have been planned already."""
    kernel = each.kernel
    if each.schedule is not None or "planned" in kernel.attrs or kernel.find("role") or not kernel.find("tiles"):
        return False
    return has_autos or any(value.is_tile for loop in kernel.find("for", "while") for value in loop.results)
