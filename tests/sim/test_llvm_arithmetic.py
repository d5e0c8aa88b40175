"""One piece of LLVM IR, compiled for this CPU and for the simulator, gives the same bits on both."""

import ctypes
import itertools
import re

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from tmajit import sim

THREADS = 128
INTEGERS = ("i8", "i16", "i32", "i64")
FLOATS = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}
COMPARISONS = ("oeq", "one", "olt", "ole", "ogt", "oge", "ueq", "une", "ult", "ule", "ugt", "uge", "ord", "uno")


def element_of(type_name):
    return type_name.strip("<>").split()[-1]


def dtype_of(type_name):
    return np.dtype(FLOATS.get(element_of(type_name)) or f"u{int(element_of(type_name)[1:]) // 8}")


def like(type_name, element):
    return type_name.replace(element_of(type_name), element)


def splat(type_name, value):
    return f"splat ({element_of(type_name)} {value})" if type_name.startswith("<") else value


def operands(type_name):
    """Three arrays of 8 bytes a thread: every pair of a few edge values, and then random ones."""
    dtype, random = dtype_of(type_name), np.random.default_rng(0)
    if element_of(type_name) in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = np.array([0.0, -0.0, 1.0, -2.5, np.inf, np.nan, info.max, -info.smallest_subnormal], dtype)
        values = (random.standard_normal((3, THREADS * 8)) * 4.0 ** random.integers(-4, 8, (3, THREADS * 8))).astype(
            dtype
        )
    else:
        top = np.iinfo(dtype).max
        edges = np.array([0, 1, 2, 7, top, top // 2, top // 2 + 1, top - 2], dtype)
        values = random.integers(0, top, (3, THREADS * 8), dtype, endpoint=True)
        values >>= random.integers(0, 2, values.shape).astype(dtype) * (4 * dtype.itemsize)
    values = values[:, : THREADS * 8 // dtype.itemsize].reshape(3, THREADS, -1).copy()
    values[0, :64, 0], values[1, :64, 0] = edges.repeat(8), np.tile(edges, 8)
    return values


def body(source, expressions):
    """Each expression is its result type and lines over %a, %b and %c that end in %r."""
    lines = []
    for place, name in enumerate("abc"):
        lines += [
            f"%{name}.row = getelementptr [{THREADS} x i64], ptr %in, i32 {place}, i32 %thread",
            f"%{name} = load {source}, ptr %{name}.row, align 8",
        ]
    for place, (result, text) in enumerate(expressions):
        text += f"; %o = getelementptr [{THREADS} x i64], ptr %out, i32 {place}, i32 %thread; store {result} %r, ptr %o"
        lines += re.sub(r"%([d-z])\b", rf"%\1.{place}", text).split("; ")
    return "\n".join(lines)


def optimised(text, machine):
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return module


def on_host(code, inputs, out):
    machine = llvm.Target.from_default_triple().create_target_machine()
    module = llvm.parse_assembly(f"define void @f(ptr %in, ptr %out, i32 %thread) {{\n{code}\nret void\n}}")
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        function = signature(engine.get_function_address("f"))
        for thread in range(THREADS):
            function(inputs.ctypes.data, out.ctypes.data, thread)


def ptx_of(code, cpu):
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=cpu, features="+ptx86", opt=2)
    thread = "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    kernel = f"define ptx_kernel void @f(ptr %in, ptr %out) {{\n{thread}\n{code}\nret void\n}}"
    return machine.emit_assembly(optimised(kernel, machine))


def compare(source, expressions, cpu="sm_90a", expected=None):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    code, inputs = body(source, expressions), operands(source)
    got, wanted = np.zeros((2, len(expressions), THREADS), np.uint64)
    sim.run_ptx(ptx_of(code, cpu), [inputs, got], block=THREADS)
    if expected is None:
        on_host(code, inputs, wanted)
    for place, (result, text) in enumerate(expressions):
        dtype = dtype_of(result)
        count = int(result[1]) if result.startswith("<") else 1
        simulated, host = (rows[place].view(dtype).reshape(THREADS, -1)[:, :count] for rows in (got, wanted))
        if expected:
            host = expected[place](*inputs[:, :, :count]).astype(dtype)
        bits = f"u{dtype.itemsize}"
        differs = (simulated.view(bits) != host.view(bits)) & ~((simulated != simulated) & (host != host))
        rows = differs.any(axis=1)
        assert not rows.any(), f"{text}\ninputs {inputs[:, rows, :count]}\ngot {simulated[rows]}\nwanted {host[rows]}"


def integer_expressions(t):
    width, mask = 8 * dtype_of(t).itemsize, like(t, "i1")
    found = [f"%r = {op} {t} %a, %b" for op in ("add", "sub", "mul", "and", "or", "xor")]
    found += [f"%s = and {t} %b, {splat(t, width - 1)}; %r = {op} {t} %a, %s" for op in ("shl", "lshr", "ashr")]
    divisor = f"%p = and {t} %b, {splat(t, -4)}; %q = or {t} %p, {splat(t, 2)}"  # never 0 or -1
    for op in ("udiv", "sdiv", "urem", "srem"):
        found += [f"{divisor}; %r = {op} {t} %a, %q", f"%r = {op} {t} %a, {splat(t, 7)}"]
    for name in ("smin", "smax", "umin", "umax", "sadd.sat", "usub.sat"):
        found.append(f"%r = call {t} @llvm.{name}({t} %a, {t} %b)")
    found += [f"%r = call {t} @llvm.{name}({t} %a, i1 false)" for name in ("abs", "ctlz", "cttz")]
    found += [f"%r = call {t} @llvm.{name}({t} %a)" for name in ("ctpop", "bitreverse", *["bswap"] * (width > 8))]
    found += [f"%r = call {t} @llvm.{name}({t} %a, {t} %b, {t} %c)" for name in ("fshl", "fshr")]
    for test in ("eq", "ne", "slt", "sge", "ult", "ugt"):
        found.append(f"%p = icmp {test} {t} %a, %b; %r = select {mask} %p, {t} %c, {t} %a")
    found += [
        f"%p = mul {t} %a, %b; %r = add {t} %p, %c",
        f"%p = lshr {t} %a, {splat(t, 3)}; %r = and {t} %p, {splat(t, 7)}",
        f"%p = shl {t} %a, {splat(t, 2)}; %r = ashr {t} %p, {splat(t, 5)}",
        f"%p = icmp slt {t} %a, %b; %q = icmp ult {t} %b, %c; %s = xor {mask} %p, %q; %r = sext {mask} %s to {t}",
    ]
    wide = like(t, f"i{2 * width}")
    for extend in ("zext", "sext"):
        product = f"%p = {extend} {t} %a to {wide}; %q = {extend} {t} %b to {wide}; %s = mul {wide} %p, %q"
        found.append(f"{product}; %u = lshr {wide} %s, {splat(wide, width)}; %r = trunc {wide} %u to {t}")
    return [(t, text) for text in found]


@pytest.mark.parametrize("type_name", [*INTEGERS, "<2 x i16>", "<4 x i8>", "<2 x i32>"])
def test_integer_arithmetic(type_name):
    compare(type_name, integer_expressions(type_name))


@pytest.mark.parametrize(("t", "cpu"), [("float", "sm_90a"), ("double", "sm_90a"), ("<2 x float>", "sm_100a")])
def test_wide_float_arithmetic(t, cpu):
    found = [f"%r = {op} {t} %a, %b" for op in ("fadd", "fsub", "fmul", "fdiv")] + [f"%r = fneg {t} %a"]
    found += [
        f"%r = call {t} @llvm.{name}({t} %a)" for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "round")
    ]
    found += [
        f"%r = call {t} @llvm.{name}({t} %a, {t} %b)" for name in ("minimum", "maximum", "minimumnum", "maximumnum")
    ]
    found += [f"%r = call {t} @llvm.copysign({t} %c, {t} %a)", f"%r = call {t} @llvm.fma({t} %a, {t} %b, {t} %c)"]
    found += [f"%p = fcmp {test} {t} %a, %b; %r = select {like(t, 'i1')} %p, {t} %c, {t} %a" for test in COMPARISONS]
    compare(t, [(t, text) for text in found], cpu)


@pytest.mark.parametrize("t", ["half", "bfloat", "<2 x half>", "<2 x bfloat>"])
def test_narrow_float_arithmetic(t):
    """Against numpy, since the host's LLVM would need a runtime library for these types."""
    table = {
        f"%r = fadd {t} %a, %b": lambda a, b, c: a + b,
        f"%r = fsub {t} %a, %b": lambda a, b, c: a - b,
        f"%r = fmul {t} %a, %b": lambda a, b, c: a * b,
        f"%r = fdiv {t} %a, %b": lambda a, b, c: a / b,
        f"%r = fneg {t} %a": lambda a, b, c: -a,
        f"%r = call {t} @llvm.fabs({t} %a)": lambda a, b, c: abs(a),
        f"%r = call {t} @llvm.floor({t} %a)": lambda a, b, c: np.floor(a),
        f"%r = call {t} @llvm.rint({t} %a)": lambda a, b, c: np.rint(a),
        f"%r = call {t} @llvm.maxnum({t} %a, {t} %c)": lambda a, b, c: np.fmax(a, c),
        f"%r = call {t} @llvm.minimum({t} %a, {t} %c)": lambda a, b, c: np.minimum(a, c),
        f"%p = fcmp ult {t} %a, %b; %r = select {like(t, 'i1')} %p, {t} %c, {t} %a": (
            lambda a, b, c: np.where(a >= b, a, c)
        ),
    }
    expressions, expected = [(t, text) for text in table], list(table.values())
    expressions.append((like(t, "float"), f"%r = fpext {t} %a to {like(t, 'float')}"))
    with np.errstate(all="ignore"):
        compare(t, expressions, expected=[*expected, lambda a, b, c: a])


@pytest.mark.parametrize("source", INTEGERS)
def test_conversions_from_integers(source):
    found = [(t, f"%r = {op} {source} %a to {t}") for t in ("float", "double") for op in ("sitofp", "uitofp")]
    for t in INTEGERS:
        order = INTEGERS.index(t) - INTEGERS.index(source)
        found += [
            (t, f"%r = {op} {source} %a to {t}") for op in ["zext", "sext"] * (order > 0) + ["trunc"] * (order < 0)
        ]
    compare(source, found)


@pytest.mark.parametrize("source", ["float", "double"])
def test_conversions_from_floats(source):
    saturating = itertools.product(INTEGERS, ("fptosi", "fptoui"))
    found = [(t, f"%r = call {t} @llvm.{op}.sat({source} %a)") for t, op in saturating]
    other, op = ("double", "fpext") if source == "float" else ("float", "fptrunc")
    compare(source, [*found, (other, f"%r = {op} {source} %a to {other}")])


def test_local_arrays_and_divergent_loops():
    text = (
        "%v = alloca [8 x i32]; br label %h; h.0:; "
        "%i = phi i32 [0, %0], [%j, %h]; %p = getelementptr i32, ptr %v, i32 %i; %w = mul i32 %i, %b; "
        "store volatile i32 %w, ptr %p; %j = add i32 %i, 1; %k = and i32 %a, 7; %m = icmp ugt i32 %j, %k; "
        "br i1 %m, label %e, label %h; e.0:; "
        "%n = lshr i32 %k, 1; %q = getelementptr i32, ptr %v, i32 %n; %r = load volatile i32, ptr %q"
    )
    compare("i32", [("i32", text)])
