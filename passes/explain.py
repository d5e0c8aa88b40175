"""What the compiler chose, and why, in words."""

from tmajit.ir.core import Kernel
from tmajit.ir.layouts import WARP
from tmajit.passes.choices import plan_of, target_of


def explain(kernel: Kernel) -> str:
    target = target_of(kernel)
    plan, attrs = plan_of(kernel), kernel.attrs
    kind = "explicit" if plan.explicit else "tuned" if plan.is_tuned else "plain"
    launch = f"{attrs['warps'] * WARP} threads"
    if plan.is_tuned and not plan.prefetches:
        launch = f"{'a block for each tile' if attrs.get('block_per_tile') else 'persistent'}, {launch}"
    if plan.cluster_size > 1:
        launch += f", clusters of {'x'.join(map(str, plan.cluster))}"
    lines = [f"{kernel.name} for {target.name}: {kind} plan", launch]
    for role in kernel.find("role"):
        registers = f", {role['registers']} registers" if role.get("registers") else ""
        warps = role["warps"] * role.get("teams", 1)
        lines.append(f"role {role['name']}: {warps} warp{'s' * (warps > 1)}{registers}")
    return "\n  ".join([*lines, *attrs.get("notes", ())])
