"""The host's side of a trace: the scalars that the launcher can compute, and what has been decided from them.

A whole function is traced for one call. Where it needs a Python value of such a scalar it takes that call's, and the
trace then serves only the calls that give the same.
"""

from typing import Any

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Op, Value
from tmajit.ir.errors import ArgumentError, CompileError
from tmajit.ir.host_program import UNALLOCATED, Allocation, View
from tmajit.ir.steps import Step, Steps, Term, value_of
from tmajit.ir.types import Tile
from tmajit.language.core.argument_classes import Field, TensorClass, normalised_strides, tensor_class
from tmajit.language.core.class_steps import ArrayTerms
from tmajit.language.core.context import Tracer, active, tracer, unobserved

_DTYPES = (dt.int64, dt.bool_, dt.float32, dt.float64)
_SAME_ON_INTEGERS = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "eq", "ne", "lt", "le")


class TraceAsWhole(BaseException):
    """Starts the trace again, to decide the branches on sizes that it has so far left to the GPU."""


class HostValues:
    """Tensors that are not arguments are numbered on from the log, which comes after those."""

    def __init__(self) -> None:
        self._b = tracer()
        self.arity = len(self._b.classes)
        self.steps = Steps()
        self.allocations: list[Allocation] = []
        self.tensors: dict[int, ArrayTerms] = {}  # those that are not arguments
        self.names: dict[int, str] = {}  # of the same
        self.whole_allocations: set[Value] = set()  # the `tensor` ops that describe all of one
        self.lifted: set[Op] = set()  # the requirements that have become steps
        self.is_whole = False
        self.has_left_a_decision = False
        self.reads_target = False
        self._terms: dict[Value, Term | None] = {}
        self._classes: dict[View, TensorClass] = {}  # of those that have been classified and normalised
        self._values: list[Any] = []
        self._scanned = 0  # ops of the kernel's body

    def become_whole(self) -> None:
        if self.has_left_a_decision and not self.is_whole:
            raise TraceAsWhole
        self.is_whole = True

    def array(self, index: int) -> ArrayTerms:
        if index in self.tensors:
            return self.tensors[index]
        class_ = self._b.classes[index]
        assert isinstance(class_, TensorClass)
        return ArrayTerms.of_argument(self.steps, index, class_)

    def group_of(self, buffer: int) -> int:
        class_ = self._b.classes[buffer] if buffer < self.arity else None
        return class_.group if isinstance(class_, TensorClass) else buffer + 1

    def value(self, term: Term) -> Any:
        """In the call that is being traced."""
        self.lift_requirements()
        for step in self.steps.steps[len(self._values) :]:
            self._values.append(value_of(step, self._values, self._read))
            if step.op == "require" and not self._values[-1]:
                self._values.pop()
                raise ArgumentError(step.attrs["message"], fix=step.attrs.get("fix"))
        return self._values[term.position]

    def _read(self, step: Step) -> Any:
        if step.op == "pointer" and step.attrs["index"] >= self.arity:
            return UNALLOCATED
        return self._b.read_field(Field.of(step))

    def decide(self, term: Term, **attrs: object) -> int:
        number = self.value(term)
        self.steps.add("expect", term.equals(number), **attrs)
        return number

    def classify(self, array: ArrayTerms, group: int) -> tuple[TensorClass, ArrayTerms]:
        """Decides its class, and normalises it."""
        if known := self._known_class(array):
            return known._replace(group=group), array
        shape, strides = ([self.value(each) for each in terms] for terms in (array.sizes, array.strides))
        strides = normalised_strides(shape, strides, array.dtype.itemsize)
        class_ = tensor_class(array.dtype, 0 if 0 in shape else self.value(array.address), shape, strides, group)
        self.steps.add("expect", array.is_of(class_))
        array = array.normalised(class_)
        self._classes[array.view] = class_
        return class_, array

    def _known_class(self, array: ArrayTerms) -> TensorClass | None:
        is_argument = array.buffer < self.arity and array.view == self.array(array.buffer).view
        class_ = self._b.classes[array.buffer] if is_argument else self._classes.get(array.view)
        return class_ if isinstance(class_, TensorClass) else None

    def lift_requirements(self) -> None:
        """Makes steps of those traced so far, since what is decided next may rely on them."""
        ops, self._scanned = self._b.kernel.body.ops[self._scanned :], len(self._b.kernel.body.ops)
        for op in ops:
            if op.name == "require" and (condition := self.term(op.operands[0])) is not None:
                self.steps.add("require", condition, message=op["message"] + (f" ({op.loc})" if op.loc else ""))
                self.lifted.add(op)

    def needed(self, x: Value | int, what: str) -> Term:
        term = self.term(x) if isinstance(x, Value) else self.steps.term(x)
        if term is None:
            raise CompileError(
                f"the launcher computes {what}, so it can depend only on sizes and number arguments",
                fix="use a bound that does not come from memory, in int64 or float arithmetic",
            )
        return term

    def term(self, value: Value) -> Term | None:
        """None if the launcher cannot compute it."""
        waiting = [value]
        while waiting:  # chains can be longer than Python's stack is deep
            current = waiting[-1]
            op = current.op
            if current in self._terms:
                waiting.pop()
            elif op is None or op.blocks or not _is_host_scalar(current):
                self._terms[current] = None
            elif missing := [each for each in op.operands if each not in self._terms]:
                waiting += missing
            else:
                known = [term for each in op.operands if (term := self._terms[each]) is not None]
                self._terms[current] = self._translated(op, known) if len(known) == len(op.operands) else None
        return self._terms[value]

    def _translated(self, op: Op, operands: list[Term]) -> Term | None:
        if op.name == "assume":
            return operands[0]
        if op.name in ("select", "num_sms"):
            return self.steps.add(op.name, *operands)
        if op.name == "const":
            term: Term | None = self.steps.term(op["value"])
        elif op.name == "arg":
            term = self._argument(op)
        elif op.name == "cast":
            term = _cast(operands[0], op.operands[0].dtype, op.result.dtype)
        elif not operands:
            return None
        elif op.operands[0].dtype.is_float:
            term = _on_floats(op.name, *operands)
        else:
            term = _on_integers(op.name, op.result.dtype, *operands)
        return self.steps.add("to_single", term) if term is not None and op.result.dtype is dt.float32 else term

    def _argument(self, op: Op) -> Term:
        if op["field"] == "value":
            return self.steps.add("arg", index=op["index"], field="value")
        array = self.array(op["index"])
        return (array.sizes if op["field"] == "size" else array.strides)[op["axis"]]


def _is_host_scalar(value: Value) -> bool:
    return isinstance(value.type, Tile) and not value.shape and value.dtype in _DTYPES


def _cast(x: Term, old: dt.DType, new: dt.DType) -> Term | None:
    if new is dt.bool_:
        return x.steps.add("fne", x, 0.0) if old.is_float else x.steps.add("ne", x, 0)
    if old.is_float:
        return x if new.is_float else None
    return x.steps.add("to_float", x) if new.is_float else x


def _on_integers(name: str, dtype: dt.DType, x: Term, *others: Term) -> Term | None:
    if name in _SAME_ON_INTEGERS:
        return x.steps.add(name, x, *others)
    match name, others:
        case "neg", []:
            return -x
        case "abs", []:
            return abs(x)
        case "not", []:
            return ~x if dtype is dt.bool_ else -x - 1
        case "xor", [y]:
            return (x | y) - (x & y)
        case (("shl" | "shr"), [y]) if isinstance(y.constant, int) and 0 <= y.constant < 63:
            return x.steps.add("mul" if name == "shl" else "floordiv", x, 2**y.constant)
    return None


def _on_floats(name: str, x: Term, *others: Term) -> Term | None:
    steps = x.steps
    if name in ("add", "sub", "mul", "div", "sqrt", "eq", "ne", "lt", "le"):
        return steps.add(f"f{name}", x, *others)
    match name, others:
        case "neg", []:
            return steps.add("fmul", x, -1.0)
        case "abs", []:
            return steps.add("fle", x, 0.0).select(steps.add("fsub", 0.0, x), x)
        case (("min" | "max"), [y]):
            is_first = steps.add("flt", x, y) if name == "min" else steps.add("flt", y, x)
            return (is_first | steps.add("fne", x, x)).select(x, y)
    return None


def host_values() -> HostValues:
    return tracer().part(HostValues)


@unobserved
def decided(value: Value) -> int | None:
    """In a whole function and outside its loops, the value of an integer or bool that the launcher can compute."""
    b = active()
    if not isinstance(b, Tracer) or not b.at_top_level or not b.is_visible(value):
        return None
    host = b.part(HostValues)
    if not _is_host_scalar(value) or value.dtype.is_float or (term := host.term(value)) is None:
        return None
    host.has_left_a_decision |= not host.is_whole
    return host.decide(term, is_branch=True) if host.is_whole else None


def check_at_top_level(what: str) -> HostValues:
    """For what only a whole function does."""
    host = host_values()
    host.become_whole()
    if not tracer().at_top_level:
        raise CompileError(
            f"{what} cannot stand in a loop, or under a condition that the GPU computes",
            fix="move it out of the loop, or loop over tj.unroll(...); an `if` on sizes and numbers is allowed",
        )
    return host
