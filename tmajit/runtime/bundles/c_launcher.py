"""Generates a bundle's C header and source, from the same host steps that Python evaluates."""

from collections.abc import Iterable, Sequence

from tmajit.backends.cuda import tensor_maps
from tmajit.backends.cuda.tensor_maps import MapFormat
from tmajit.ir.hardware import targets
from tmajit.ir.program import Program, Step
from tmajit.language.core.argument_classes import ArgumentClass, ScalarClass, TensorClass
from tmajit.runtime.bundles import admission, c_templates
from tmajit.runtime.bundles.manifest import VERSION, Build, Manifest
from tmajit.runtime.launch.host_program import map_rank

_EXPRESSIONS = {
    **{name: f"tj_{name}({{0}}, {{1}})" for name in ("add", "sub", "mul", "floordiv", "mod")},
    "num_sms": "kernel->num_sms",
    "resident_blocks": "kernel->resident_blocks",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "select": "{0} ? {1} : {2}",
}
_SCALAR_TYPES = {"int": "int64_t ", "float": "double ", "bool": "bool "}
_PARAM_TYPES = {"i32": "int32_t", "i64": "int64_t", "f32": "float", "f64": "double"}
_TENSOR_FIELDS = {"size": "shape", "stride": "strides"}
_BYTES_PER_LINE = 32


def parameter_type(argument: ArgumentClass) -> str | None:
    """None for an argument that was None: the C function leaves it out."""
    if isinstance(argument, TensorClass):
        return "const tmajit_tensor *"
    return None if argument is None else _SCALAR_TYPES[argument.kind]


def header(manifest: Manifest) -> str:
    dtypes = ",\n".join(f"    TMAJIT_{name.upper()} = {number}" for name, number in c_templates.DTYPE_NUMBERS.items())
    return c_templates.HEADER.substitute(_shared_fields(manifest), dtypes=dtypes, max_rank=c_templates.MAX_RANK)


def source(manifest: Manifest) -> str:
    builds = list(enumerate(manifest.builds))
    arguments = [
        "{0}" if argument is None else f"{{.{_member(argument)} = {_parameter_name(index, name)}}}"
        for index, (name, argument) in enumerate(zip(manifest.parameters, manifest.builds[0].classes, strict=True))
    ]
    return c_templates.SOURCE.substitute(
        _shared_fields(manifest),
        driver_api=c_templates.DRIVER_API,
        driver_functions=c_templates.DRIVER_FUNCTIONS,
        build_count=len(builds),
        arguments=", ".join(arguments) or "{0}",
        builds="\n".join(_build_text(number, build, manifest.parameters) for number, build in builds),
        table="\n".join(_table_row(number, build) for number, build in builds),
        map_alignment=targets.TMA_ALIGN,
        max_dim=tensor_maps.MAX_DIM,
        max_stride=targets.TMA_MAX_STRIDE,
        max_grid=_joined(targets.MAX_GRID),
        small_span=tensor_maps.SMALL_SPAN,
        flag_byte=tensor_maps.LARGE_FLAG_BYTE,
        flag_mask=hex(tensor_maps.LARGE_FLAG_MASK),
    )


def _shared_fields(manifest: Manifest) -> dict[str, object]:
    parameters = [
        f",\n    {parameter_type(argument)}{_parameter_name(index, name)}"
        for index, (name, argument) in enumerate(zip(manifest.parameters, manifest.builds[0].classes, strict=True))
        if argument is not None
    ]
    return {
        "name": manifest.name,
        "version": VERSION,
        "targets": ", ".join(dict.fromkeys(build.program.target for build in manifest.builds)),
        "parameters": "".join(parameters),
    }


def _parameter_name(index: int, name: str) -> str:
    """Prefixed, since a Python name may be a C keyword or macro."""
    return f"arg_{name}" if name.isascii() else f"arg{index}"


def _member(argument: ArgumentClass) -> str:
    if isinstance(argument, ScalarClass):
        return "real" if argument.kind == "float" else "integer"
    return "tensor"


def _string(text: str) -> str:
    """A C literal. Question marks are escaped too, since they can form trigraphs."""
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in _utf8(text))
    return f'"{"".join(plain)}"'


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _joined(numbers: Iterable[int]) -> str:
    return ", ".join(str(int(number)) for number in numbers)


def _array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[start : start + _BYTES_PER_LINE])) for start in range(0, len(data), _BYTES_PER_LINE))
    return f"static _Alignas(16) const unsigned char {name}[] = {{\n" + ",\n".join(rows) + "\n};\n"


def _table_row(number: int, build: Build) -> str:
    program = build.program
    major, minor = divmod(int(program.target.removeprefix("sm_").removesuffix("a")), 10)
    cubin = "NULL" if build.cubin is None else f"tj_cubin_{number}"
    shape = _joined((program.threads, program.cluster, program.shared_bytes, program.dependent_launch))
    return (
        f"        {{{major}, {minor}, {_string(program.entry)}, {cubin}, tj_ptx_{number}, {shape}, "
        f"tj_check_{number}, tj_run_{number}}},"
    )


def _build_text(number: int, build: Build, names: tuple[str, ...]) -> str:
    parts = [
        _function(f"tj_check_{number}(const tj_argument *args)", _check_body(build, names)),
        _function(
            f"tj_run_{number}(const tj_kernel *kernel, struct CUstream_st *stream, const tj_argument *args)",
            _run_body(number, build, names),
        ),
        _array(f"tj_ptx_{number}", build.program.ptx.encode() + b"\0"),
    ]
    if build.cubin is not None:
        parts.append(_array(f"tj_cubin_{number}", build.cubin))
    return "\n".join(parts)


def _function(declarator: str, body: list[str]) -> str:
    return "\n    ".join([f"static tmajit_status {declarator} {{", "(void)args;", *body]) + "\n}\n"


def _check_body(build: Build, names: tuple[str, ...]) -> list[str]:
    lines = []
    for index, tensor in enumerate(build.classes):
        if isinstance(tensor, TensorClass):
            rule = _string(f"{names[index]!r} must be an array of {tensor.dtype} with rank {tensor.rank}")
            dtype = f"TMAJIT_{tensor.dtype.name.upper()}"
            lines.append(f"TJ_TRY(tj_check_tensor(args[{index}].tensor, {dtype}, {tensor.rank}, {rule}));")
    return [*lines, *statements(admission.checks(build, names), build.classes), "return TMAJIT_OK;"]


def _run_body(number: int, build: Build, names: tuple[str, ...]) -> list[str]:
    program = admission.with_normalised_strides(build)
    lines = [
        *statements(program.steps, build.classes),
        f"const int64_t grid[3] = {{{_values(program.grid)}}};",
        "if (grid[0] <= 0 || grid[1] <= 0 || grid[2] <= 0) return TMAJIT_OK;",
        f"TJ_TRY(tj_check_grid(tj_build_at({number}), grid));",
    ]
    for slot, param in enumerate(program.params):
        if param.kind == "map":
            lines += _encoding(f"p{slot}", program, param.step, names)
        else:
            lines.append(f"{_PARAM_TYPES[param.kind]} p{slot} = ({_PARAM_TYPES[param.kind]})v{param.step};")
    pointers = ", ".join(f"&p{slot}" for slot in range(len(program.params)))
    return [
        *lines,
        f"void *params[] = {{{pointers or 'NULL'}}};",
        f"return tj_send(tj_build_at({number}), kernel, stream, grid, params);",
    ]


def _encoding(variable: str, program: Program, position: int, names: tuple[str, ...]) -> list[str]:
    step = program.steps[position]
    form = MapFormat.of(step.attrs, map_rank(step))
    swizzle, promotion = tensor_maps.SWIZZLE_CODES[form.swizzle], tensor_maps.L2_PROMOTION_CODES[form.l2_promotion]
    fields = [
        _string(repr(names[step.attrs["index"]])),
        _joined((form.dtype_code, form.element_bytes, map_rank(step), swizzle, promotion, form.fill_nan)),
        f"{{{_joined(form.box)}}}, {{{_joined(form.element_strides)}}}",
        _joined([form.lower is not None]),
        f"{{{_joined(form.lower or [0])}}}, {{{_joined(form.upper or [0])}}}",
    ]
    return [
        f"static const tj_map_format {variable}_format = {{{', '.join(fields)}}};",
        f"tj_CUtensorMap {variable};",
        f"TJ_TRY(tj_encode(&{variable}, &{variable}_format, (const int64_t[]){{{_values(step.operands)}}}));",
    ]


def _values(positions: Iterable[int]) -> str:
    return ", ".join(f"v{position}" for position in positions)


def statements(steps: Sequence[Step], classes: Sequence[ArgumentClass]) -> list[str]:
    """One C statement per step. Maps are encoded later, once the grid is known not to be empty."""
    lines = []
    for position, step in enumerate(steps):
        if step.op == "require":
            refusal = f'tj_fail(TMAJIT_ERROR_ARGUMENT, "%s", {_string(step.attrs["message"])})'
            lines.append(f"if (!v{step.operands[0]}) return {refusal};")
        elif step.op == "arg" and step.attrs["field"] == "value":
            member = _member(classes[step.attrs["index"]])
            kind = "double" if member == "real" else "int64_t"
            lines.append(f"const {kind} v{position} = args[{step.attrs['index']}].{member};")
        elif step.op != "tensor_map":
            lines.append(f"const int64_t v{position} = {_expression(step)};")
    return lines


def _expression(step: Step) -> str:
    if step.op == "const":
        value = int(step.attrs["value"])
        return "INT64_MIN" if value == -(2**63) else str(value)
    if step.op == "pointer":
        return f"(int64_t)args[{step.attrs['index']}].tensor->address"
    if step.op == "arg":
        return f"args[{step.attrs['index']}].tensor->{_TENSOR_FIELDS[step.attrs['field']]}[{step.attrs['axis']}]"
    return _EXPRESSIONS[step.op].format(*(f"v{operand}" for operand in step.operands))
