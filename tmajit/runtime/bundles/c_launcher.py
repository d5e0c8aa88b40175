"""Generates a bundle's C header and source, from the same host programs as the native launcher."""

from tmajit.backends.cuda import tensor_maps
from tmajit.backends.host.c_source import CSource, joined, literal, variables
from tmajit.backends.host.linking import link
from tmajit.ir import dtypes as dt
from tmajit.ir.host_program import HostProgram, View
from tmajit.ir.program import Program
from tmajit.ir.steps import Step
from tmajit.language.core.argument_classes import ArgumentClass, ScalarClass, TensorClass
from tmajit.runtime.bundles import admission, c_templates
from tmajit.runtime.bundles.manifest import VERSION, Build, Manifest

_SCALAR_TYPES = {"int": "int64_t ", "float": "double ", "bool": "bool "}
_BYTES_PER_LINE = 32
_COMMON = "const tj_kernel *kernels, int64_t num_sms, const tj_argument *args"


def parameter_type(argument: ArgumentClass) -> str | None:
    """None for an argument that was None: the C function leaves it out."""
    if isinstance(argument, TensorClass):
        return "const tmajit_tensor *"
    return None if argument is None else _SCALAR_TYPES[argument.kind]


def header(manifest: Manifest) -> str:
    dtypes = ",\n".join(f"    TMAJIT_{name.upper()} = {number}" for name, number in c_templates.DTYPE_NUMBERS.items())
    fields = _shared_fields(manifest)
    sizing = c_templates.SIZES_DECLARATION.substitute(fields) if _allocates(manifest) else ""
    return c_templates.HEADER.substitute(fields, dtypes=dtypes, max_rank=c_templates.MAX_RANK, sizing=sizing)


def source(manifest: Manifest) -> str:
    builds, rows, kernels = [], [], 0
    images: dict[bytes, int] = {}  # builds often share a program
    for number, build in enumerate(manifest.builds):
        builds.append(_build_text(number, build, manifest.parameters, images))
        major, minor = divmod(int(build.target.removeprefix("sm_").removesuffix("a")), 10)
        serves_later = int(not build.target.endswith("a"))
        programs = f"tj_programs_{number}" if build.programs else "NULL"
        numbers = joined((major, minor, serves_later, kernels, len(build.programs)))
        rows.append(f"        {{{numbers}, {programs}, tj_check_{number}, tj_run_{number}}},")
        kernels += len(build.programs)
    fields = _shared_fields(manifest)
    return c_templates.SOURCE.substitute(
        fields,
        driver_api=c_templates.DRIVER_API,
        driver_functions=c_templates.DRIVER_FUNCTIONS,
        build_count=len(builds),
        kernel_count=max(kernels, 1),
        most_allocations=max(1, *(len(build.host.allocations) for build in manifest.builds)),
        most_results=max(1, len(manifest.builds[0].host.results)),
        memory="memory, workspace" if _allocates(manifest) else "NULL, 0",
        sizing=c_templates.SIZES_DEFINITION.substitute(fields) if _allocates(manifest) else "",
        builds="\n".join([*(_array(f"tj_image_{number}", data) for data, number in images.items()), *builds]),
        table="\n".join(rows),
        flag_byte=tensor_maps.LARGE_FLAG_BYTE,
        flag_mask=hex(tensor_maps.LARGE_FLAG_MASK),
    )


def _allocates(manifest: Manifest) -> bool:
    return any(build.host.allocations for build in manifest.builds)


def _shared_fields(manifest: Manifest) -> dict[str, object]:
    parameters, arguments = [], []
    for index, (name, argument) in enumerate(zip(manifest.parameters, manifest.builds[0].classes, strict=True)):
        # Prefixed, since a Python name may be a C keyword or macro.
        c_name = f"arg_{name}" if name.isascii() else f"arg{index}"
        arguments.append("{0}" if argument is None else f"{{.{_member(argument)} = {c_name}}}")
        parameters += [] if argument is None else [f",\n    {parameter_type(argument)}{c_name}"]
    return {
        "name": manifest.name,
        "version": VERSION,
        "targets": ", ".join(dict.fromkeys(build.target for build in manifest.builds)),
        "parameters": "".join(parameters),
        "memory_parameters": ",\n    const uint64_t *memory, uint64_t workspace" if _allocates(manifest) else "",
        "arguments": ", ".join(arguments) or "{0}",
        "results": len(manifest.builds[0].host.results),
    }


def _member(argument: ArgumentClass) -> str:
    if isinstance(argument, ScalarClass):
        return "real" if argument.kind == "float" else "integer"
    return "tensor"


def _array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[start : start + _BYTES_PER_LINE])) for start in range(0, len(data), _BYTES_PER_LINE))
    return f"static _Alignas(16) const unsigned char {name}[] = {{\n" + ",\n".join(rows) + "\n};\n"


def _program_row(program: Program, cubin: bytes | None, images: dict[bytes, int]) -> str:
    def image(data: bytes | None) -> str:
        return "NULL" if data is None else f"tj_image_{images.setdefault(data, len(images))}"

    ptx = image(program.ptx.encode() + b"\0")
    shape = joined((program.threads, program.cluster, program.shared_bytes, program.dependent_launch))
    return f"    {{{literal(program.entry)}, {image(cubin)}, {ptx}, {shape}}},"


def _build_text(number: int, build: Build, names: tuple[str, ...], images: dict[bytes, int]) -> str:
    linked = link(admission.admitted(build, names), build.programs)
    floats = [index for index, each in enumerate(build.classes) if each is not None and _member(each) == "real"]
    code, (outputs, planning) = CSource(linked, floats), _planning(linked.host)
    checking = [*_kind_checks(build, names), *code.checking(outputs, _refusal), *planning, "return TJ_ACCEPTED;"]
    parts = [
        _function(f"tj_verdict tj_check_{number}({_COMMON}, bool choosy, tj_plan *plan)", "choosy plan", checking),
        _function(
            f"tmajit_status tj_run_{number}({_COMMON}, const uint64_t *addresses, struct CUstream_st *stream)",
            "addresses stream",
            [*code.launching(), "return TMAJIT_OK;"],
        ),
    ]
    if rows := [_program_row(each, build.cubins.get(index), images) for index, each in enumerate(build.programs)]:
        parts.append("\n".join([f"static const tj_program tj_programs_{number}[] = {{", *rows, "};\n"]))
    return "\n".join(parts)


def _function(declarator: str, parameters: str, body: list[str]) -> str:
    unused = " ".join(f"(void){name};" for name in ("kernels", "num_sms", "args", *parameters.split()))
    return "\n    ".join([f"static {declarator} {{", unused, *body]) + "\n}\n"


def _kind_checks(build: Build, names: tuple[str, ...]) -> list[str]:
    lines = []
    for index, tensor in enumerate(build.classes):
        if isinstance(tensor, TensorClass):
            rule = literal(f"{names[index]!r} must be an array of {tensor.dtype} with rank {tensor.rank}")
            is_right = f"tj_is_tensor(args[{index}].tensor, TMAJIT_{tensor.dtype.name.upper()}, {tensor.rank})"
            lines.append(f"if (!{is_right}) return tj_because(TJ_PASSED_OVER, {rule});")
    return lines


def _refusal(step: Step) -> str:
    if step.op == "prefer":
        return "{ if (choosy) return TJ_PASSED_OVER; }"
    verdict = "TJ_REFUSED" if step.op == "require" else "TJ_PASSED_OVER"
    return f"return tj_because({verdict}, {literal(admission.reason_of(step))});"


def _planning(host: HostProgram) -> tuple[list[int], list[str]]:
    """The steps that describe the allocations and the results, and the statements that put them in `plan`."""
    outputs: list[int] = []
    lines = [f"plan->count = {len(host.allocations)};"]
    buffers = [each if isinstance(each, int) else each.buffer for each in host.results]
    for number, (_, view) in enumerate(host.allocations):
        outputs += view.sizes
        factors = "".join(f" * (uint64_t)v{size}" for size in view.sizes)
        lines.append(f"plan->bytes[{number}] = {dt.BY_NAME[view.dtype].itemsize}{factors};")
        lines.append(f"plan->memory[{number}] = {buffers.index(view.buffer) if view.buffer in buffers else -1};")
    for number, (result, buffer) in enumerate(zip(host.results, buffers, strict=True)):
        if buffer < host.arity:
            lines.append(f"plan->results[{number}] = (tmajit_result){{*args[{buffer}].tensor, -1, 0}};")
            continue
        view = result if isinstance(result, View) else host.allocations[buffer - host.arity].view
        outputs += [view.offset, *view.sizes, *view.strides]
        offset = f"(uint64_t)v{view.offset} * {dt.BY_NAME[view.dtype].itemsize}"
        layout = f"{len(view.sizes)}, {{{variables(view.sizes) or 0}}}, {{{variables(view.strides) or 0}}}"
        owner = buffers.index(buffer)
        nbytes = f"plan->bytes[{buffer - host.arity}]" if owner == number else "0"
        tensor = f"{{{offset}, TMAJIT_{view.dtype.upper()}, {layout}}}"
        lines.append(f"plan->results[{number}] = (tmajit_result){{{tensor}, {owner}, {nbytes}}};")
    return outputs, lines
