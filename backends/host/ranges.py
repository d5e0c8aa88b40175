"""What each integer step's value lies between, whatever the call. A division of known signs costs half as much."""

from collections.abc import Sequence

from tmajit.ir.steps import Step

Range = tuple[int, int]

ANY: Range = (-(2**63), 2**63 - 1)


def ranges_of(steps: Sequence[Step]) -> list[Range]:
    ranges: list[Range] = []
    for step in steps:
        least, most = _derived(step, [ranges[operand] for operand in step.operands])
        ranges.append((least, most) if ANY[0] <= least and most <= ANY[1] else ANY)  # or else it may have wrapped
    return ranges


def _derived(step: Step, operands: list[Range]) -> Range:
    match step.op, operands:
        case "const", _ if isinstance(step.attrs["value"], int):
            return step.attrs["value"], step.attrs["value"]
        case "num_sms", _:
            return 0, 2**20
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "mul", [(a, b), (c, d)]:
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "select", [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
        case "floordiv", [(a, b), (c, d)] if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "mod", [_, (c, d)] if c > 0:
            return 0, d - 1
    return ANY
