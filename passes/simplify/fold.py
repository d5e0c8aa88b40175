"""Folding, common subexpressions, hoisting and dead code."""

import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tmajit.ir.builder import with_dtype
from tmajit.ir.core import Block, Kernel, Op, Value
from tmajit.ir.dtypes import DType, bool_, float32, int32, int64
from tmajit.ir.ops import OPS
from tmajit.ir.types import Tile, Type
from tmajit.passes.analysis.facts import Fact, Facts, is_integral
from tmajit.passes.analysis.structure import Structure, carried
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "eq", "ne", "lt", "le")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")
_REARRANGEMENTS = ("broadcast", "reshape", "transpose", "slice")


def simplify(kernel: Kernel) -> Kernel:
    return remove_dead_code(_Simplifier(kernel).run())


def _wrapped(number: int, dtype: DType) -> int:
    lo, hi = dtype.limits
    return (int(number) - lo) % (hi - lo + 1) + lo


def _before_rounding(halves: Sequence[Value]) -> list[Value] | None:
    """The float32 tiles from which these are all cast. Choosing among those spares a cast, and unpacking the pairs."""
    wide = [x.source.operands[0] for x in halves if x.is_tile and x.dtype.bits == 16 and x.made_by("cast")]
    return wide if len(wide) == len(halves) and all(x.dtype is float32 for x in wide) else None


class _Simplifier(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.structure = Structure(kernel)
        self.facts = Facts()
        self.seen: ChainMap[Any, Value] = ChainMap()
        self.open_blocks = [self.output.body]
        self.floor = 0  # the outermost of `open_blocks` that an op may be hoisted to
        self.depth: dict[Value, int] = {}
        self.truths: dict[Value, bool] = {}  # of the enclosing branches' conditions, which `continue` tests again
        self.own_loads: set[Value] = set()  # old values that stand for a load which nothing else uses

    def visit(self, op: Op) -> Replacement:
        if op.blocks:
            return self.control(op)
        operands = self.operands(op)
        if len(op.results) == 1 and OPS[op.name].pure:
            return self.absorb_into_load(op) or self.make(op.name, operands, op.result.type, **op.attrs)
        if op.name == "require" and operands[0].constant:
            return None
        small_load = op.name == "load" and len(op.result.shape) < 2 and self.structure.is_read_only(op)
        if small_load:
            return self.make(op.name, operands, op.result.type, **op.attrs)
        if op.name == "load" and "vector" not in op.attrs:  # after `select`, its vectors and layout follow its axes
            self.own_loads.add(op.result)
        return self.placed(self.copy(op))

    def placed(self, values: list[Value]) -> list[Value]:
        self.depth.update(dict.fromkeys(values, len(self.open_blocks) - 1))
        return values

    def make(self, name: str, operands: Sequence[Value], type_: Type, /, **attrs: Any) -> Value:
        """The simplest value for an op without effects."""
        if name in _COMMUTATIVE and operands[0].constant is not None:
            operands = operands[::-1]
        if isinstance(type_, Tile) and (folded := self.fold(name, operands, type_, attrs)):
            return folded
        key = (name, *operands, type_, repr(attrs))
        if known := self.seen.get(key):
            return known
        depth = len(self.open_blocks) - 1
        if not isinstance(type_, Tile) or len(type_.shape) < 2:  # larger tiles would crowd the registers
            depth = max([self.floor, *(self.depth[operand] for operand in operands)])
        with self.b.inside(self.open_blocks[depth]):
            value = self.b.value(name, operands, type_, **attrs)
        self.depth[value] = depth
        self.facts.learn(value.source)
        if name != "const" and is_integral(value) and self.facts[value].lo == self.facts[value].hi:
            value = self.const(self.facts[value].lo, value.type)
        self.seen.maps[len(self.open_blocks) - 1 - depth][key] = value
        return value

    def const(self, number: float, type_: Type) -> Value:
        assert isinstance(type_, Tile)
        if type_.dtype is bool_:
            number = bool(number)
        return self.make("const", [], type_, value=number)

    def fold(self, name: str, operands: Sequence[Value], type_: Tile, attrs: dict[str, Any]) -> Value | None:
        if name in _REARRANGEMENTS or name == "pad":
            return self.fold_rearrangement(name, operands[0], type_, attrs)
        if name == "relayed" and operands[0] is operands[1]:
            return operands[0]
        if name in ("reduce", "scan") and type_.dtype is int64:
            return self.fold_wide_reduction(name, operands[0], type_, attrs)
        if not OPS[name].elementwise:
            return None
        x = operands[0]
        if name == "select" and (x.constant is not None or operands[1] is operands[2]):
            return operands[1] if x.constant else operands[2]
        if name == "select" and (wide := _before_rounding(operands[1:])):
            return self.make("cast", [self.make(name, [x, *wide], wide[0].type)], type_)
        if name in ("cast", "bitcast") and x.type == type_:
            return x
        if all(map(is_integral, operands)) and (folded := self.fold_integers(name, operands, type_)):
            return folded
        return self.fold_broadcasts(name, operands, type_, attrs)

    def fold_rearrangement(self, name: str, x: Value, type_: Tile, attrs: dict[str, Any]) -> Value | None:
        if x.constant is not None and (name != "pad" or repr(x.constant) in ("0", "0.0")):
            return self.const(x.constant, type_)
        if name == "transpose":
            if inner := x.made_by("transpose"):
                return self.make(name, inner.operands, type_, axes=tuple(inner["axes"][i] for i in attrs["axes"]))
            return x if list(attrs["axes"]) == sorted(attrs["axes"]) else None
        if x.type == type_ and all(step > 0 for step in attrs.get("step", ())):
            return x
        inner = x.made_by(name) if name in ("reshape", "broadcast") else None
        return self.make(name, inner.operands, type_) if inner and type_.layout is None else None

    def fold_wide_reduction(self, name: str, x: Value, type_: Tile, attrs: dict[str, Any]) -> Value | None:
        """Threads exchange 32 bits at a time, so this cannot wait for `narrow`."""
        fact, count = self.facts[x], x.shape[attrs["axis"]]
        if not Fact(fact.lo * count, fact.hi * count).fits():
            return None
        short = self.make("cast", [x], with_dtype(x, int32))
        return self.make("cast", [self.make(name, [short], replace(type_, dtype=int32), **attrs)], type_)

    def fold_broadcasts(self, name: str, operands: Sequence[Value], type_: Tile, attrs: dict[str, Any]) -> Value | None:
        """Computes before broadcasting, where all operands are broadcast alike."""
        sources = [x.source.operands[0] if x.made_by("broadcast") else x for x in operands]
        shapes = {source.shape for source in sources if source.constant is None}
        if type_.layout or len(shapes) != 1 or type_.shape in shapes:
            return None
        (shape,) = shapes
        small = [x if x.constant is None else self.const(x.constant, Tile(shape, x.dtype)) for x in sources]
        return self.make("broadcast", [self.make(name, small, Tile(shape, type_.dtype), **attrs)], type_)

    def fold_integers(self, name: str, operands: Sequence[Value], type_: Tile) -> Value | None:
        numbers = [operand.constant for operand in operands]
        x, dtype = operands[0], type_.dtype
        if name == "cast":
            inner = x.made_by("cast")
            lossless = inner and is_integral(inner.operands[0]) and self.facts[inner.operands[0]].fits(x.dtype)
            return self.make(name, inner.operands, type_) if inner and lossless else None
        if name == "not" and dtype is bool_ and numbers[0] is not None:
            return self.const(not numbers[0], type_)
        if name in _ON_INTEGERS and None not in numbers:
            return self.const(_wrapped(_ON_INTEGERS[name](*numbers), dtype), type_)
        if len(operands) != 2:
            return None
        y, (fx, fy) = operands[1], (self.facts[operand] for operand in operands)
        if name in _RIGHT_IDENTITIES and numbers[1] == _RIGHT_IDENTITIES[name]:
            return x
        if dtype is bool_ and name in ("and", "or") and numbers[1] is not None:
            return x if numbers[1] == (name == "and") else y
        if name in ("min", "max") and (x is y or fx.hi <= fy.lo or fy.hi <= fx.lo):
            return x if (fx.hi <= fy.lo) == (name == "min") else y
        if name == "mod" and numbers[1] and fx.divisible(numbers[1]):
            return self.const(0, type_)
        if name == "mod" and fx.lo >= 0 and fx.hi < fy.lo:
            return x
        if name == "sub" and x is y:
            return self.const(0, type_)
        decided = {
            "lt": (fx.hi < fy.lo, fx.lo >= fy.hi or x is y),
            "le": (fx.hi <= fy.lo or x is y, fx.lo > fy.hi),
            "eq": (x is y, fx.hi < fy.lo or fy.hi < fx.lo),
            "ne": (fx.hi < fy.lo or fy.hi < fx.lo, x is y),
        }
        always, never = decided.get(name, (False, False))
        return self.const(always, type_) if always or never else None

    def absorb_into_load(self, op: Op) -> Value | None:
        """A load can transpose its tile, and drop axes of extent 1, for nothing."""
        if op.name not in ("transpose", "reshape"):
            return None
        (source,) = op.operands
        if source not in self.own_loads or len(self.structure.users[source]) != 1:
            return None
        kept = op.get("axes") or [axis for axis, extent in enumerate(source.shape) if extent > 1]
        if tuple(source.shape[axis] for axis in kept) != op.result.shape:
            return None
        loaded = self[source]
        assert isinstance(loaded.type, Tile)
        loaded.source.attrs["axes"] = tuple(loaded.source["axes"][axis] for axis in kept)
        loaded.type = replace(loaded.type, shape=op.result.shape)
        self.own_loads.add(op.result)
        return loaded

    def control(self, op: Op) -> list[Value]:
        operands = self.operands(op)
        if op.name == "if" and (truth := self.truths.get(operands[0], operands[0].constant)) is not None:
            return self.inline(op.blocks[0 if truth else 1])
        if op.name == "while" and operands[0].constant is False:
            return operands[1:]
        if op.name == "for" and not op.get("parallel"):
            start, stop, step = (self.facts[value] for value in operands[:3])
            if start.lo >= stop.hi:
                return operands[3:]
            if start.hi < stop.lo and start.lo + step.lo >= stop.hi:
                return self.inline(op.blocks[0], [operands[0], *operands[3:]])
        blocks = [self.nested(op, operands, block) for block in op.blocks]
        new = self.b.op(op.name, operands, [result.type for result in op.results], blocks, **op.attrs)
        self.facts.learn(new)
        self.placed(new.results)
        runs = op.name == "for" and self.facts[operands[0]].hi < self.facts[operands[1]].lo
        results = []
        for (first, second), receivers in carried(new):
            if second in (first, *receivers):
                results.append(first)
            elif runs and second.constant is not None:
                results.append(self.const(second.constant, second.type))
            else:
                results.append(receivers[-1])
        return results

    def nested(self, op: Op, operands: list[Value], block: Block) -> Block:
        new = Block([Value(arg.type) for arg in block.args])
        outer = self.seen, self.floor, self.truths
        self.open_blocks.append(new)
        # A role shares no values but those that it names: the same op means something else among its threads.
        self.seen = ChainMap({}, *({} for _ in self.seen.maps)) if op.name == "role" else self.seen.new_child()
        if op.name != "for" or op.get("parallel"):
            self.floor = len(self.open_blocks) - 1
        if op.name == "if":
            self.truths = self.truths | {operands[0]: block is op.blocks[0]}
        self.bind(block.args, self.placed(new.args))
        for (initial, yielded), (arg, *_) in carried(op):
            if yielded is arg:
                self.values[arg] = self[initial]
        self.facts.enter(op, operands, new)
        with self.b.inside(new):
            self.emit_all(block.ops)
        self.open_blocks.pop()
        self.seen, self.floor, self.truths = outer
        return new
