"""The launch, the roles, where a thread stands, and barriers among threads.

Roles take consecutive warps in the order in which they appear. Code outside roles runs in every warp.
"""

from tmajit.ir.core import Op
from tmajit.ir.ops.control import check_branches
from tmajit.ir.ops.declaration import declare
from tmajit.ir.ops.kinds import (
    ANY,
    CONDITION,
    COUNT,
    FACTS,
    FLAG,
    INTEGER,
    NUMBER,
    SCALAR,
    SIDE,
    TEXT,
    TILE,
    many,
    need,
    one_of,
    optional,
)

declare(
    "grid",
    "the blocks along x, y and z; `cluster` counts blocks along x",
    [INTEGER, INTEGER, INTEGER],
    attrs={"cluster": optional(COUNT), "warps": COUNT},
    pinned=True,
    top_level=True,
)


@declare(
    "role",
    "the block that some warps run; each of several `teams` has that many warps, and runs it alone",
    attrs={"name": TEXT, "warps": COUNT, "registers": optional(COUNT), "teams": optional(COUNT)},
    blocks=1,
    top_level=True,
)
def _role(op: Op) -> None:
    check_branches(op)
    need(op["warps"] > 0, "a role has at least one warp")


declare("elected", "a block run by one fixed thread of the role, or of each warp", attrs={"per_warp": FLAG}, blocks=1)(
    check_branches
)
declare("block_index block_count", "along an axis of the grid", [], [INTEGER], attrs={"axis": one_of(0, 1, 2), **FACTS})
declare(
    "cluster_rank",
    "with `size`, the digit rank // stride % size",
    [],
    [INTEGER],
    attrs={"size": optional(COUNT), "stride": optional(COUNT)},
)
declare("warp_index thread_index", "counted within the role", [], [INTEGER])
declare("turn_index", "the number of this warpgroup within its role, over all teams", [], [INTEGER])
declare("num_sms", "of the GPU", [], [INTEGER])
declare("resident_blocks", "how many blocks of this kernel the GPU holds at once, in whole clusters", [], [INTEGER])
declare(
    "sync",
    "a barrier",
    attrs={"scope": one_of("warp", "role", "block", "cluster"), "relaxed": FLAG},
    pinned=True,
)
declare(
    "any",
    "whether any element of these bool tiles is true; the role meets at a barrier",
    [many(TILE)],
    [CONDITION],
    pinned=True,
)
declare(
    "small_in_warp",
    "true only if all that this warp holds of a float32 tile are nearer to 0 than `bound`",
    [TILE],
    [CONDITION],
    attrs={"bound": NUMBER},
    pinned=True,
)
declare(
    "take_turn pass_turn",
    "waits until the warpgroup before this one passes the turn; passes it to the next",
    attrs={"warpgroups": COUNT},
    pinned=True,
)
declare(
    "fence_proxy",
    "orders this thread's ordinary and asynchronous accesses",
    attrs={"space": optional(one_of("shared", "global", "all")), "side": SIDE},
    pinned=True,
)
declare(
    "asm",
    "inline PTX; $0, $1, ... are the results, then the operands",
    [many(ANY)],
    [many(SCALAR)],
    attrs={"text": TEXT},
    pinned=True,
)
declare("marker", "a comment for the simulator", [optional(INTEGER)], attrs={"text": TEXT}, pinned=True)
