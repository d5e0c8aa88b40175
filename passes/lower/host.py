"""Splits off the host part: scalars that depend only on arguments, tensor maps and the grid."""

from typing import Any

from tmajit.ir import dtypes as dt
from tmajit.ir.core import Kernel, Op, Value
from tmajit.ir.errors import CompileError
from tmajit.ir.hardware.targets import map_dtype_code
from tmajit.ir.program import Param
from tmajit.ir.steps import Step
from tmajit.ir.types import Global, Tile, scalar
from tmajit.passes.analysis.facts import Facts
from tmajit.passes.analysis.launch_values import host_values
from tmajit.passes.analysis.structure import pointer_of
from tmajit.passes.rewriter import Replacement, Rewriter
from tmajit.passes.simplify.dead_code import remove_dead_code

_PARAMETER_SPACE = 32764  # bytes, from PTX 8.1 on
_MAP_PARAMETER = (128, 64)  # its size and its alignment


def host(kernel: Kernel) -> Kernel:
    """Replaces host values by `param` ops, and records the launcher's steps in the kernel's attributes."""
    splitter = _Splitter(kernel)
    device = remove_dead_code(splitter.run())
    params: list[Param] = []
    for op in device.find("param"):
        source = splitter.passed[op["index"]]
        kind = op.result.type.kind if isinstance(op.result.type, Global) else op.result.dtype.short
        op.attrs["index"] = len(params)
        params.append(Param(splitter.table.step(source), "i64" if kind == "pointer" else kind))
    _check_parameter_space(kernel, params)
    device.attrs |= {"steps": tuple(splitter.table.steps), "params": tuple(params)}
    return device


def _check_parameter_space(kernel: Kernel, params: list[Param]) -> None:
    used = 0
    for param in params:
        size, alignment = _MAP_PARAMETER if param.kind == "map" else (dt.BY_NAME[param.kind].itemsize,) * 2
        used += -used % alignment + size
    if used > _PARAMETER_SPACE:
        raise CompileError(
            f"the kernel uses too many arguments: their addresses, sizes, strides, values and tensor maps take {used} "
            f"bytes, and a launch carries at most {_PARAMETER_SPACE}",
            fix="pass many numbers as one array and many arrays as one with another axis, or split the kernel",
            loc=next((op.loc for op in kernel.find("pointer", "arg")), None),
        )


class _Splitter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.host = host_values(kernel)
        self.facts = Facts(kernel)
        self.passed: list[Value] = []
        self.table = _Steps()

    def run(self) -> Kernel:
        # Parameters come first, so that each is defined wherever it is used.
        params: dict[object, Value] = {}
        numbering = _Steps()  # finds equal values; the launcher's table gets only those that stay in use
        for op in self.kernel.walk():
            if op.results and self.is_passed(op.results[0]):
                key = numbering.step(op.result), op.result.type, self.facts.known.get(op.result)
                if key not in params:
                    params[key] = self.param(op.result)
                self.values[op.result] = params[key]
        return super().run()

    def is_passed(self, value: Value) -> bool:
        return value in self.host and not value.made_by("const", "tensor")

    def param(self, value: Value) -> Value:
        index = len(self.passed)
        self.passed.append(value)
        if not isinstance(value.type, Tile) or value.dtype.is_float:
            return self.b.value("param", [], value.type, index=index)
        fact = self.facts[value]
        width = scalar(dt.int32 if fact.fits() else dt.int64)
        return self.b.cast(self.b.value("param", [], width, index=index, **fact._asdict()), value.dtype)

    def visit(self, op: Op) -> Replacement:
        if op.results and self.is_passed(op.results[0]):
            return None
        if op.name not in ("grid", "require", "tensor_map"):
            return self.copy(op)
        if not all(operand in self.host for operand in op.operands):
            raise CompileError(
                f"the launcher computes this {op.name.replace('_', ' ')}, so it may depend only on the arguments",
                fix="take its sizes from shapes and int arguments, not from memory or a block index",
                loc=op.loc,
            )
        positions = tuple(self.table.step(operand) for operand in op.operands)
        if op.name == "grid":
            self.output.attrs |= {"grid": positions, "warps": op["warps"], "cluster": op.get("cluster", 1)}
        else:
            self.table.add("require", *positions, message=op["message"] + (f" ({op.loc})" if op.loc else ""))
        return None


class _Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.positions: dict[Value | str, int] = {}

    def add(self, name: str, *operands: int, **attrs: Any) -> int:
        step = Step(name, operands, attrs)
        if repr(step) not in self.positions:
            self.positions[repr(step)] = len(self.steps)
            self.steps.append(step)
        return self.positions[repr(step)]

    def step(self, value: Value) -> int:
        pending = [value]
        while pending:  # chains can be longer than Python's stack is deep
            op = pending[-1].source
            operands = [*op.operands[0].source.operands, *op.operands[1:]] if op.name == "tensor_map" else op.operands
            missing = [operand for operand in operands if operand not in self.positions]
            if missing:
                pending += missing
            else:
                self.positions[pending.pop()] = self.translate(op, [self.positions[operand] for operand in operands])
        return self.positions[value]

    def translate(self, op: Op, operands: list[int]) -> int:
        if op.name == "const":
            return self.number(op["value"])
        if op.name == "tensor_map":
            return self.tensor_map(op, operands)
        if op.name in ("neg", "not"):
            return self.add("sub" if op.name == "neg" else "eq", self.number(0), *operands)
        if op.name == "cast" and op.result.dtype is dt.bool_:
            return self.add("ne", self.number(0), *operands)
        if op.name in ("address", "assume", "cast"):
            return operands[0]
        return self.add(op.name, *operands, **{key: op[key] for key in ("index", "field", "axis") if key in op.attrs})

    def number(self, value: int) -> int:
        return self.add("const", value=int(value))

    def tensor_map(self, op: Op, operands: list[int]) -> int:
        """Turns array order and elements into the driver's order and bytes."""
        assert isinstance(op.result.type, Global)
        rank, dtype = op.result.type.rank, op.result.dtype
        tensor, sides = operands[: 2 + 2 * rank], operands[2 + 2 * rank :]
        itemsize = self.number(dtype.itemsize)
        address = self.add("add", tensor[0], self.add("mul", tensor[1], itemsize))
        sizes, strides = tensor[2 : 2 + rank], [self.add("mul", stride, itemsize) for stride in tensor[2 + rank : -1]]
        if op.get("early"):
            address = self.add("sub", address, self.add("mul", strides[0], self.number(op["early"])))
        if dtype.bits == 4:  # the tensor is one of bytes, and the map counts values
            sizes[-1] = self.add("mul", sizes[-1], self.number(2))
        corners = {key: tuple(op[key][::-1]) for key in ("lower", "upper") if key in op.attrs}
        cut = {"cut": len(op["box"]) - 1 - op["cut"]} if sides else {}
        return self.add(
            "tensor_map",
            address,
            *sizes[::-1],
            *strides[::-1],
            *sides,
            index=pointer_of(op.result)["index"],
            dtype_code=map_dtype_code(dtype),
            box=tuple(op["box"][::-1]),
            element_strides=tuple(op.get("element_strides", (1,) * rank)[::-1]),
            swizzle=op["swizzle"],
            l2_promotion=op.get("l2_promotion", 0),
            fill_nan=op.get("fill_nan", False),
            **({"loose": True} if op.get("loose") else {}),
            **corners,
            **cut,
        )
