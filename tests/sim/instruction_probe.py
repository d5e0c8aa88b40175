"""A kernel that runs one statement on three operands for each thread."""

import re

import numpy as np
from sim.snippets import kernel

from tmajit import sim


def probe_ptx(statement, threads):
    """Operand n is in %hn, %rn and %dn alike, cut to each one's size. The result is %h0, %r0 or %d0."""
    loads = "".join(
        f"ld.global.u64 %d{n}, [%d7+{(n - 1) * threads * 8}]; cvt.u32.u64 %r{n}, %d{n}; cvt.u16.u64 %h{n}, %d{n};\n"
        for n in (1, 2, 3)
    )
    letter = re.search(r"%([hrd])0\b", statement)[1]
    body = f"""ld.param.u64 %d7, [inputs]; mad.wide.u32 %d7, %t, 8, %d7; {loads} {statement};
        mad.wide.u32 %out, %t, 8, %out; st.global.b{ {"h": 16, "r": 32, "d": 64}[letter] } [%out], %{letter}0;"""
    return kernel(body, ", .param .u64 inputs")


def evaluate(statement, inputs):
    threads = inputs.shape[1]
    out = np.zeros(threads, np.uint64)
    sim.run_ptx(probe_ptx(statement, threads), [out, np.ascontiguousarray(inputs)], block=threads)
    return out
