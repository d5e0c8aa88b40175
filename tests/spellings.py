"""Writes one kernel in many ways: statements in any order, helpers, other loops, operands split or transposed."""

import linecache
import math
import random
import re
from typing import NamedTuple

import tmajit as tj


class Family(NamedTuple):
    """A loop over `i`, from 0 to `stop` by `step`. A statement is a name and the expressions that could define it.

    In the body, `x_next` is what the carried `x` becomes, and `DOT(a, b, acc)` is any spelling of that dot.
    """

    parameters: str
    tiles: str
    before: tuple[str, ...]
    stop: str
    step: int
    body: dict[str, tuple[str, ...]]
    after: str


class Speller:
    """Seed 0 is the first choice everywhere: the spelling that the manual shows."""

    def __init__(self, family, seed):
        self.family, self.rng, self.is_plain = family, random.Random(seed), not seed
        self.helpers = []

    def pick(self, *choices):
        return choices[0] if self.is_plain else self.rng.choice(choices)

    def dot(self, found):
        a, b, *acc = found[1].split(", ")
        product = self.pick(f"tj.dot({a}, {b})", f"{a} @ {b}", f"({b}.T @ {a}.T).T")
        if not acc:
            return f"({product})"
        half = f"{a}.shape[1] // 2"
        first, second = f"{a}[:, :{half}] @ {b}[:{half}]", f"{a}[:, {half}:] @ {b}[{half}:]"
        fused = f"tj.dot({a}, {b}, {acc[0]})"
        return self.pick(fused, f"{acc[0]} + {product}", f"{product} + {acc[0]}", f"{acc[0]} + {first} + {second}")

    def load(self, found):
        view, row, column, rows, columns = found[1].split(", ")
        upper = f"tj.load({view}, ({row}, {column}), ({rows} // 2, {columns}))"
        lower = f"tj.load({view}, ({row} + {rows} // 2, {column}), ({rows} // 2, {columns}))"
        whole = f"tj.load({view}, ({row}, {column}), ({rows}, {columns}))"
        turned = f"tj.load({view}.T, ({column}, {row}), ({columns}, {rows})).T"
        return self.pick(whole, whole, turned, f"tj.concatenate([{upper}, {lower}])")

    def expression(self, forms):
        text = re.sub(r"DOT\((.*)\)", self.dot, self.pick(*forms))
        text = re.sub(r"LOAD\((.*)\)", self.load, text)
        if not self.pick(False, False, False, True):
            return text
        names = ", ".join(sorted(set(re.findall(r"(?<![.\w])[a-z]\w*(?![\w=])", text)) - {"tj", "math"}))
        self.helpers += [f"def helper{len(self.helpers)}({names}): return {text}"]
        return f"helper{len(self.helpers) - 1}({names})"

    def statements(self):
        pending = {name: self.expression(forms) for name, forms in self.family.body.items()}
        while pending:
            ready = [name for name, text in pending.items() if not pending.keys() & set(re.findall(r"\w+", text))]
            name = self.pick(*ready)
            yield f"{name} = {pending.pop(name)}"
        for name in self.family.body:
            if name.endswith("_next"):
                yield f"{name.removesuffix('_next')} = {name}"

    def loop(self):
        """The lines before the loop, its header, and the first and last lines of its body."""
        stop, step = self.family.stop, self.family.step
        return self.pick(
            ([], f"for i in range(0, {stop}, {step}):", [], []),
            ([], f"for trip in range(tj.cdiv({stop}, {step})):", [f"i = trip * {step}"], []),
            (["i = 0"], f"while i < {stop}:", [], [f"i += {step}"]),
            (["i = 0"], f"for _ in range(tj.cdiv({stop}, {step})):", [], [f"i = i + {step}"]),
            ([], f"for i in range(0, 4 * ({stop}), {step}):", [f"if i >= {stop}: break"], []),
            ([], f"for i in range(-{step}, {stop} + 999, {step}):", [f"if i < 0 or i >= {stop}: continue"], []),
        )

    def source(self):
        family = self.family
        before, header, first, last = self.loop()
        extra, update, check = self.pick(
            ([], [], ""),
            (["unused = tj.zeros((128, 128))"], ["unused = unused * 2 + i"], ""),
            (["trips = 0"], ["trips += 1"], "if trips >= 0: "),
        )
        body = [*first, *self.statements(), *update, *last]
        tile = [*family.before, *before, *extra, header, *(f"    {line}" for line in body), check + family.after]
        lines = [f"def spelled({family.parameters}):", f"    {family.tiles}", *(f"        {line}" for line in tile)]
        return "\n".join([*self.helpers, *lines, ""])


def function_from(source):
    """The function called `spelled` in a text."""
    name = f"<spelling {hash(source):x}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"tj": tj, "math": math}
    exec(compile(source, name, "exec"), namespace)
    return namespace["spelled"]


def spelled(family, seed):
    """A kernel, and its source."""
    source = Speller(family, seed).source()
    return tj.kernel(function_from(source)), source
