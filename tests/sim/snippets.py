"""Wraps a few lines of PTX in a kernel."""

import numpy as np

from tmajit import sim

TEMPLATE = """.version 8.6
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry snippet(.param .u64 out{parameters})
{{
.reg .pred %first, %low, %p<4>;
.reg .b16 %h<4>;
.reg .b32 %t, %warp, %cta, %s, %mine, %bar, %r<160>;
.reg .b64 %out, %slot, %map, %d<8>;
mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; mov.u32 %cta, %ctaid.x;
setp.eq.u32 %first, %t, 0; setp.eq.u32 %low, %warp, 0;
mov.u32 %s, smem; mad.lo.u32 %mine, %t, 4, %s; add.u32 %bar, %s, {barrier};
ld.param.u64 %out, [out]; mad.wide.u32 %slot, %t, 4, %out;
{body}
}}
{trailer}
"""
BARRIER = 65536
FIRST_BODY_LINE = TEMPLATE.split("\n").index("{body}") + 1
MAP_PARAMETER = ", .param .align 64 .b8 map[128]"
USE_MAP = "mov.b64 %map, map; cvta.param.u64 %map, %map;"
LOAD = "mbarrier::complete_tx::bytes"


def kernel(body, parameters="", target="sm_90a", trailer=""):
    """In `body`: %t is the thread, %s shared memory, %mine and %slot the thread's word of it and of `out`."""
    return TEMPLATE.format(body=body, parameters=parameters, target=target, trailer=trailer, barrier=BARRIER)


def run(body, *args, out=None, parameters="", target="sm_90a", trailer="", **options):
    out = np.zeros(256, np.uint32) if out is None else out
    options = {"block": 64, "shared_bytes": BARRIER + 64, "strict": True} | options
    sim.run_ptx(kernel(body, parameters, target, trailer), [out, *args], **options)
    return out


def init(count, barrier="%bar"):
    return f"@%first mbarrier.init.shared::cta.b64 [{barrier}], {count}; bar.sync 0;"


def wait(parity=0, barrier="%bar"):
    poll = f"mbarrier.try_wait.parity.shared::cta.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; again: {poll} @!done bra again; }}"


def vector(count, first=0):
    return "{" + ", ".join(f"%r{first + place}" for place in range(count)) + "}"


def copy_in(source, size):
    """Fills the start of shared memory from the pointer parameter `source`, for everyone to read."""
    return f"""{init(1)} ld.param.u64 %d7, [{source}];
        @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], {size};
        @%first cp.async.bulk.shared::cluster.global.{LOAD} [%s], [%d7], {size}, [%bar]; {wait()}"""


def copy_out(size):
    return f"""@%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], {size};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
