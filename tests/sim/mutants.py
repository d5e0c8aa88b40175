"""Breaks the synchronisation of any correct kernel, one change at a time, and asks the simulator about each."""

import re
from collections import Counter
from dataclasses import dataclass

from tmajit.ir.errors import DeadlockError, KernelFault, RaceError

_WAIT = r"(mbarrier\.(?:try|test)_wait\.parity\S*)\s+([^,]+),\s*(\[[^]]*\]),\s*([^,;]+)[^;]*;"
_EXPECT = r"(mbarrier\.(?:arrive\.)?expect_tx[^;]*\]),\s*([^;]+);"
_INIT = r"(mbarrier\.init[^;]*\]),\s*([^;]+);"
_SYNCHRONISING = r"\b(?:mbarrier|wgmma|tcgen05|fence|bar|barrier|cp)\.[\w:]+"
_GUARD = r"(?P<guard>@!?[%\w]+\s+)?"


def _with_last_operand(operation, amount):
    """Rewrites `instruction ..., x;` to pass `operation(x, amount)`."""

    def rewrite(match):
        guard, instruction, operand = match["guard"] or "", match[2], match[3]
        return f"{{ .reg .b32 changed; {operation} changed, {operand}, {amount}; {guard}{instruction}, changed; }}"

    return rewrite


def _flip_phase(match):
    guard, opcode, outcome, barrier, parity = (group or "" for group in match.groups())
    return f"{{ .reg .b32 flipped; xor.b32 flipped, {parity}, 1; {guard}{opcode} {outcome}, {barrier}, flipped; }}"


def _leave_one_more_pending(match):
    return f"{match['guard'] or ''}{match[2]} {int(match[3]) + 1};"


def _drop(match):
    return "\n" * match[0].count("\n")


# The name of each change, the statement that it applies to, and what that becomes.
CHANGES = [
    ("drop mbarrier wait", _WAIT, r"\g<guard>setp.eq.u32 \3, 0, 0;"),
    ("flip phase", _WAIT, _flip_phase),
    ("expect more bytes", _EXPECT, _with_last_operand("add.s32", 16)),
    ("expect half the bytes", _EXPECT, _with_last_operand("shr.u32", 1)),
    ("raise arrival count", _INIT, _with_last_operand("add.s32", 1)),
    ("lower arrival count", r"(mbarrier\.init[^;]*\]),\s*(?![\s1]+;)([^;]+);", _with_last_operand("add.s32", -1)),
    ("drop arrival", r"(cp\.async\.)?mbarrier\.arrive[^;]*;", _drop),
    ("drop wgmma wait", r"wgmma\.wait_group[^;]*;", _drop),
    # The arrival that follows the wait then frees a slot whose MMAs have not finished.
    ("release slot early", r"(wgmma\.wait_group\S*)\s+(\d+);", _leave_one_more_pending),
    ("drop wgmma commit", r"wgmma\.commit_group[^;]*;", _drop),
    ("drop bulk wait", r"cp\.async\.bulk\.wait_group[^;]*;", _drop),
    ("loosen bulk wait", r"(cp\.async\.bulk\.wait_group\S*)\s+(\d+);", _leave_one_more_pending),
    ("drop bulk commit", r"cp\.async\.bulk\.commit_group;", _drop),
    ("drop copy wait", r"cp\.async\.wait_(group|all)[^;]*;", _drop),
    ("drop proxy fence", r"fence\.proxy\.async[^;]*;", _drop),
    ("drop barrier", r"\b(bar|barrier)(\.cta)?\.sync[^;]*;", _drop),
    ("drop warp barrier", r"bar\.warp\.sync[^;]*;", _drop),
    ("drop cluster barrier", r"barrier\.cluster\.arrive[^;]*;[^;]*?barrier\.cluster\.wait[^;]*;", _drop),
    ("drop tcgen05 wait", r"tcgen05\.wait::[^;]*;", _drop),
    ("drop tcgen05 fence", r"tcgen05\.fence::[^;]*;", _drop),
    ("drop tcgen05 commit", r"tcgen05\.commit[^;]*;", _drop),
    (
        "arrive without commit",
        r"tcgen05\.commit(?!\S*multicast)\S*\s+(\[[^]]*\]);",
        r"\g<guard>mbarrier.arrive.shared::cta.b64 _, \2;",
    ),
    ("leak tensor memory", r"tcgen05\.dealloc[^;]*;", _drop),
]


@dataclass(frozen=True)
class Mutant:
    change: str
    ordinal: int  # among the places, in the order of the text, where this change applies
    line: int
    ptx: str

    @property
    def name(self):
        return f"{self.change} {self.ordinal}"

    def neighbours(self, original):
        """The changed instruction, in angle brackets, among the synchronising ones around it in the text."""
        lines = [line.split("//")[0] for line in original.split("\n")]
        parts = lines[: self.line - 1], lines[self.line - 1 : self.line], lines[self.line :]
        before, changed, after = (re.findall(_SYNCHRONISING, "\n".join(part)) for part in parts)
        return " ".join([*before[-4:], f"<{changed[0]}>", *after[:4]])


def mutants_of(case):
    """Every mutant that changes an instruction which the case runs. The case itself must run right."""
    ptx, reached = case.ptx, case.run().lines
    found, ordinals = [], Counter()
    for change, pattern, replacement in CHANGES:
        for match in re.finditer(_GUARD + pattern, ptx):
            line = ptx.count("\n", 0, match.start()) + 1
            if line in reached:
                text = match.expand(replacement) if isinstance(replacement, str) else replacement(match)
                found.append(Mutant(change, ordinals[change], line, ptx[: match.start()] + text + ptx[match.end() :]))
                ordinals[change] += 1
    return found


def report_on(case, mutant, seed):
    """The simulator's report, or None if it finds nothing. Then the result must be right: `run` asserts that."""
    try:
        case.run(mutant.ptx, seed=seed)
    except (RaceError, DeadlockError, KernelFault) as error:
        return error
    return None
