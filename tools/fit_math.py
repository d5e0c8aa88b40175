"""Fits the polynomials that `expand_math` uses. It needs mpmath.

python tools/fit_math.py > passes/lower/math_coefficients.py
"""

import struct
import sys
import textwrap
from collections.abc import Callable

import mpmath as mp

mp.mp.prec = 200
Function = Callable[[mp.mpf], mp.mpf]

POINTS = 120
ROUNDS = 12
TANH_SPLIT = 0.625


def fit(target: Function, weight: Function, lo: float, hi: float, terms: int) -> tuple[list[mp.mpf], mp.mpf]:
    """Lawson's algorithm: least squares, reweighted until the largest weighted error is near its least."""
    points = [(lo + hi) / 2 + (hi - lo) / 2 * mp.cospi((index + mp.mpf(0.5)) / POINTS) for index in range(POINTS)]
    rows = [[weight(x) * x**power for power in range(terms)] for x in points]
    values = [weight(x) * target(x) for x in points]
    emphasis = [mp.mpf(1)] * POINTS
    for _ in range(ROUNDS):
        stressed = mp.matrix([[item * stress for item in row] for row, stress in zip(rows, emphasis, strict=True)]).T
        coefficients = list(mp.lu_solve(stressed * mp.matrix(rows), stressed * mp.matrix(values)))
        errors = [abs(mp.fdot(row, coefficients) - value) for row, value in zip(rows, values, strict=True)]
        emphasis = [stress * error / max(errors) for stress, error in zip(emphasis, errors, strict=True)]
    return coefficients, max(errors)


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def emit(name: str, meaning: str, target: Function, weight: Function, ranges: dict[int, tuple]) -> None:
    print(f"\n# {meaning}\n{name} = {{")
    for bits, (lo, hi, terms) in ranges.items():
        coefficients, error = fit(target, weight, lo, hi, terms)
        print(f"{name} float{bits}: error 2^{float(mp.log(error, 2)):.1f}", file=sys.stderr)
        code = "f" if bits == 32 else "d"
        rounded = [struct.unpack(code, struct.pack(code, float(item)))[0] for item in coefficients]
        words = " ".join(f"{item:.9g}," if bits == 32 else f"{item!r}," for item in rounded)
        print(f"    {bits}: (\n{textwrap.indent(textwrap.fill(words, 110, break_on_hyphens=False), ' ' * 8)}\n    ),")
    print("}")


def main() -> None:
    print('"""Polynomials P for `expand_math`, by float width, lowest power first. Written by tools/fit_math.py."""')
    print(f"\n# fmt: off\nTANH_SPLIT = {TANH_SPLIT}")
    emit(
        "EXP",
        "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2",
        lambda r: (mp.exp(r) - 1 - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        {64: (-0.3467, 0.3467, 10)},
    )
    emit(
        "LOG",
        "log(1 + f) = f + f^2 P(f), for 1 + f between sqrt(1/2) and sqrt(2)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: abs(f**2 / mp.log1p(f)),
        {32: (-0.293, 0.4143, 9)},
    )
    emit(
        "ATANH",
        "2 atanh(s) = 2 s + s^3 P(s^2), for |s| <= 0.1716",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        {64: (0, 0.02945, 7)},
    )
    emit(
        "SIN",
        "sin(r) = r + r^3 P(r^2), for |r| <= 1",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        of_square(lambda r: r**3 / mp.sin(r)),
        {32: (0, 1, 4), 64: (0, 1, 7)},
    )
    emit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2), for |r| <= 1",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        of_square(lambda r: r**2 / mp.cos(r)),
        {32: (0, 1, 4), 64: (0, 1, 8)},
    )
    emit(
        "TANH",
        "tanh(x) = x + x^3 P(x^2), for |x| <= TANH_SPLIT",
        of_square(lambda x: (mp.tanh(x) - x) / x**3),
        of_square(lambda x: x**3 / mp.tanh(x)),
        {32: (0, TANH_SPLIT**2, 4), 64: (0, TANH_SPLIT**2, 11)},
    )
    emit(
        "ERF",
        "erf(x) = x + x P(x^2), for |x| <= 1",
        of_square(lambda x: mp.erf(x) / x - 1),
        of_square(lambda x: x / mp.erf(x)),
        {32: (0, 1, 7), 64: (0, 1, 12)},
    )
    print("\nERF_SATURATION = {32: 4.0, 64: 6.0}")
    emit(
        "ERFC",
        "erf(1 + t) = 1 - 2^P(t), for 1 + t between 1 and ERF_SATURATION, where erf rounds to 1",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: mp.erfc(1 + t) ** 0.75,  # flatter than the true sensitivity, so that the far end stays tame
        {32: (0, 3, 7), 64: (0, 5, 18)},
    )
    with mp.workprec(1400):
        digits = textwrap.wrap(f"{int(mp.ldexp(1 / (2 * mp.pi), 1280)):0320x}", 80)
    print("\n# The first bits of 1 / (2 pi).\nTURNS_PER_RADIAN_BITS = 1280\nTURNS_PER_RADIAN = int(")
    print("\n".join(f'    "{line}"' for line in digits) + ",\n    16,\n)")


if __name__ == "__main__":
    main()
