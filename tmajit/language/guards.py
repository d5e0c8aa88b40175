"""The check, made on every call, that what tracing read from Python has not changed."""

from collections.abc import Callable
from typing import Any

from tmajit.language.reach import ABSENT, Reach, still_holds


def make_guards(before: Reach, after: Reach) -> Callable[[], bool]:
    """One generated expression of identity checks, which costs a fraction of what a loop over them would."""
    namespace: dict[str, Any] = {"still_holds": still_holds, "ABSENT": ABSENT}

    def named(thing: Any) -> str:
        name = f"v{len(namespace)}"
        namespace[name] = thing
        return name

    checks = ["True"]
    for variables, name, value in after.globals.values():
        holder = named(variables)
        checks.append(f"{name!r} not in {holder}" if value is ABSENT else f"{holder}[{name!r}] is {named(value)}")
    for cell, _, value in after.cells.values():
        if value is not ABSENT:
            checks.append(f"{named(cell)}.cell_contents is {named(value)}")
    for owner, name, value in after.attributes.values():
        checks.append(f"getattr({named(owner)}, {name!r}, ABSENT) is {named(value)}")
    for key, (container, _, contents) in after.containers.items():
        # One that tracing itself fills, such as a memo, would make each trace invalidate all the others.
        if key not in before.containers or still_holds(container, before.containers[key][2]):
            checks.append(f"still_holds({named(container)}, {named(contents)})")
    exec(
        "def guards():\n"
        "    try:\n"
        f"        return {' and '.join(checks)}\n"
        "    except (KeyError, ValueError):  # a variable was deleted\n"
        "        return False\n",
        namespace,
    )
    return namespace["guards"]
