"""Runs a kernel's function three ways: the reference, its traced IR on numpy, and the compiled kernel."""

import re

import numpy as np
import pytest

import tmajit as tj
from tmajit import tracing
from tmajit.backends.reference import Concrete, Evaluator
from tmajit.ir.verifier import verify
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.arguments.parameters import Parameters


def traced(fn, *args, **constants):
    call = Call.of(Parameters.of(fn), args, constants)
    result = tracing.trace(fn, call.classes, call.constants, call.field)
    verify(result.kernel, "trace")
    return result


def ops_of(fn, *args, **constants):
    return [op.name for op in traced(fn, *args, **constants).kernel.walk()]


class Interpreter:
    """Walks traced IR, so that a fault of the tracer shows without the passes."""

    def __init__(self, arguments):
        self.evaluator = Evaluator(arguments, sms=4)
        self.values = {}

    def block(self, block, arguments=()):
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            if op.name == "yield":
                return operands
            self.values.update(zip(op.results, self.op(op, operands), strict=True))
        return []

    def op(self, op, operands):
        if op.name == "if":
            return self.block(op.blocks[0 if operands[0].data else 1])
        if op.name == "for":
            carried = operands[3:]
            for index in range(*(bound.data for bound in operands[:3])):
                carried = self.block(op.blocks[0], [self.evaluator.const(index), *carried])
            return carried
        if op.name == "while":
            while operands[0].data:
                operands = self.block(op.blocks[0], operands[1:])
            return operands[1:]
        if op.name == "tiles":
            counts = [max(0, tj.cdiv(int(each.data), step)) for each, step in zip(operands, op["steps"], strict=True)]
            for tile in reversed(list(np.ndindex(*counts))):
                origins = np.multiply(tile, op["steps"])
                self.block(op.blocks[0], [self.evaluator.const(origin) for origin in origins])
            return []
        if op.name == "block_index":
            return [Concrete(op.result.type, None, np.int64(0))]
        results = self.evaluator.op(op.name, operands, [result.type for result in op.results], **op.attrs).results
        if op.name == "assume":
            assert op.get("lo", -(2**63)) <= results[0].data <= op.get("hi", 2**63), op
        return results


def interpret(trace, *args):
    log = np.zeros(trace.kernels[0].log.words if trace.kernels[0].log else 0, np.int64)
    Interpreter([*args, log]).block(trace.kernel.body)
    if trace.kernels[0].log:
        trace.kernels[0].log.report(log[: trace.kernels[0].log.used_words(log)])


def run_traced(fn, *args, **constants):
    interpret(traced(fn, *args, **constants), *args)


def run_reference(fn, *args, **constants):
    tj.kernel(fn).reference(*args, **constants)


def refused(fn, *args, match, line=None, **constants):
    """Tracing must fail with this message, at the line that holds that text."""
    with pytest.raises(tj.CompileError) as caught:
        traced(fn, *args, **constants)
    assert re.search(match, str(caught.value), re.DOTALL), str(caught.value)
    if line:
        assert line in caught.value.loc.source(), str(caught.value)
    return caught.value


def ints(*shape, dtype=np.int32):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)
