"""How an op is declared: its operands, results, attributes, blocks, effects and type rule, in one place.

The verifier rejects whatever a declaration does not allow. Sizes, strides, bounds and coordinates of tensors are int64,
count elements and come in array order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tmajit.ir.core import Op, Value
from tmajit.ir.ops.kinds import Invalid, Kind, expect
from tmajit.ir.types import Type

Rule = Callable[[Op], None]
Space = Literal["", "global", "shared", "tmem"]


@dataclass(frozen=True)
class Declaration:
    meaning: str
    operands: Sequence[Kind[Type]] = ()
    results: Sequence[Kind[Type]] = ()
    attrs: Mapping[str, Kind[object]] = field(default_factory=dict)
    blocks: int = 0
    reads: Space = ""
    writes: Space = ""
    proxy: Literal["generic", "async"] = "generic"
    pinned: bool = False  # synchronises, allocates or has state: never merged, moved or dropped
    elementwise: bool = False
    top_level: bool = False  # may not stand in a nested block
    rules: list[Rule] = field(default_factory=list)  # what the kinds cannot say

    def __call__(self, rule: Rule) -> Rule:
        self.rules.append(rule)
        return rule

    @property
    def pure(self) -> bool:
        return not (self.reads or self.writes or self.pinned)

    @property
    def removable(self) -> bool:
        """Whether it can go when nothing uses its results."""
        return not (self.writes or self.pinned)

    def check(self, op: Op) -> None:
        _check_values(op.operands, self.operands, "operands")
        _check_values(op.results, self.results, "results")
        for key, value in op.attrs.items():
            if key not in self.attrs:
                raise Invalid(f"there is no attribute {key!r}; the op takes {', '.join(self.attrs) or 'none'}")
            if not self.attrs[key].admits(value):
                raise Invalid(f"{key} is {self.attrs[key].description}, got {value!r}")
        for key, kind in self.attrs.items():
            if not kind.is_optional and key not in op.attrs:
                raise Invalid(f"the attribute {key!r} is missing")
        for rule in self.rules:
            rule(op)


OPS: dict[str, Declaration] = {}


def declare(names: str, meaning: str, *signature: Sequence[Kind[Type]], **traits: Any) -> Declaration:
    """`signature` is the operands, then the results. Used as a decorator, it adds the function as a rule."""
    declaration = Declaration(meaning, *signature, **traits)  # type: ignore[arg-type]
    OPS.update(dict.fromkeys(names.split(), declaration))
    return declaration


def _check_values(values: list[Value], kinds: Sequence[Kind[Type]], what: str) -> None:
    count, last = len(values), len(kinds) - 1
    too_few = count <= last and not kinds[count].is_optional
    if too_few or (count > len(kinds) and not (kinds and kinds[last].repeats)):
        least = sum(not kind.is_optional for kind in kinds)
        raise Invalid(f"expected {least}{' or more' * (least < len(kinds))} {what}, got {count}")
    for position, value in enumerate(values):
        expect(value, kinds[min(position, last)])
