"""The 32 bits that say what a tcgen05.mma multiplies (PTX ISA, "Instruction descriptor")."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tmajit.ir.errors import KernelFault

from ..mma_operands import PACKED_E2M1, PADDED_E2M1, size_of
from .block_scales import PACKING_KINDS, SCALED_KINDS

_NARROW_FLOATS = {0: "e4m3", 1: "e5m2", 5: PADDED_E2M1}
# For each kind, the input types and the accumulator types by their codes. A scaled kind has no code for the latter.
KINDS: dict[str, tuple[dict[int, str], dict[int, str]]] = {
    "kind::f16": ({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "kind::tf32": ({2: "tf32"}, {1: "f32"}),
    "kind::f8f6f4": (_NARROW_FLOATS, {0: "f16", 1: "f32"}),
    "kind::i8": ({0: "u8", 1: "s8"}, {2: "s32"}),
    "kind::mxf8f6f4": (_NARROW_FLOATS, {1: "f32"}),
    **dict.fromkeys(PACKING_KINDS, ({1: PACKED_E2M1}, {1: "f32"})),
}
_UNMODELLED_BITS = 0xE080_0047  # sparsity, the .ws shift and the reserved bits
_UNMODELLED_WITH_SCALES = 0x8700_004F  # sparsity, a K of 96 and the reserved bits


class Scaling(NamedTuple):
    type_name: str
    per_row: int
    first_bytes: tuple[int, int]  # in the words of A's scales, and of B's


@dataclass(frozen=True)
class Shape:
    """M and N are those of the whole pair."""

    m: int
    n: int
    a_type: str
    b_type: str
    d_type: str
    a_transposed: bool
    b_transposed: bool
    negates: bool
    saturates: bool
    scaling: Scaling | None


@lru_cache(maxsize=256)
def decode_shape(descriptor: int, kind: str, is_paired: bool, scale_count: int = 0) -> Shape:
    def field(low: int, width: int = 1) -> int:
        return descriptor >> low & (1 << width) - 1

    def fault(problem: str) -> KernelFault:
        return KernelFault(f"the instruction descriptor {descriptor:#010x} of a .{kind} MMA {problem}")

    (inputs, outputs), output, scaling = KINDS[kind], field(4, 2), None
    if descriptor & (_UNMODELLED_WITH_SCALES if scale_count else _UNMODELLED_BITS):
        raise fault("sets bits that are reserved, or that ask for sparsity, which is not modelled")
    if scale_count:
        output, scaling = 1, Scaling("ue8m0" if field(23) else "ue4m3", scale_count, (field(29, 2), field(4, 2)))
        if scaling.type_name not in SCALED_KINDS[kind][scale_count]:
            raise fault(f"cannot have {scaling.type_name} scales, {scale_count} to a row")
        if any(byte % scale_count for byte in scaling.first_bytes):
            raise fault(f"needs scale ids that are multiples of {scale_count}, got {scaling.first_bytes}")
    if field(7, 3) not in inputs or field(10, 3) not in inputs or output not in outputs:
        raise fault(f"must multiply {' or '.join(inputs.values())} into {' or '.join(outputs.values())}")
    shape = Shape(
        m=field(24, 5) << 4,
        n=field(17, 6) << 3,
        a_type=inputs[field(7, 3)],
        b_type=inputs[field(10, 3)],
        d_type=outputs[output],
        a_transposed=bool(field(15)),
        b_transposed=bool(field(16)),
        negates=field(13) != field(14),
        saturates=bool(field(3)),
        scaling=scaling,
    )
    if "bf16" in (shape.a_type, shape.b_type) and (shape.a_type != shape.b_type or shape.d_type != "f32"):
        raise fault("can multiply bf16 only with bf16, into f32")
    if field(13, 2) if kind == "kind::i8" else shape.saturates:
        raise fault("can negate only floats, and saturate only integers")
    orders = (shape.a_type, shape.a_transposed), (shape.b_type, shape.b_transposed)
    if any(transposed and type_name in (PACKED_E2M1, PADDED_E2M1) for type_name, transposed in orders):
        raise fault("can take e2m1 only K-major")
    ctas = 1 + is_paired
    if scaling and shape.m != 128 * ctas:
        raise fault(f"needs M of {128 * ctas}, got {shape.m}: scales are modelled only for 128 rows in each CTA")
    is_coarse = kind == "kind::i8" and (is_paired or shape.n > 24)
    step = (16 if is_coarse or (shape.b_transposed and size_of(shape.b_type) == 1) else 8) * ctas
    if shape.m not in (64 * ctas, 128 * ctas) or shape.n not in range(step, 257, step):
        raise fault(
            f"needs M of {64 * ctas} or {128 * ctas} and N up to 256 in steps of {step}, got {shape.m} by {shape.n}"
        )
    return shape
