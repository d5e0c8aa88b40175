"""A matrix in a quantised format, and the ways to make one."""

from dataclasses import dataclass, replace
from typing import Any

import tmajit as tj
from tmajit.language.core.promotion import DTypeLike
from tmajit.ops._arguments import hashable, runs
from tmajit.ops._checkpoints import PER_WORD, _from_block_fp8, _from_int4, _from_mxfp4, int4_encoding, sorts_columns
from tmajit.ops._formats import FORMATS, FP8_BLOCK, Encoding, FormatName
from tmajit.ops._quantize import _dequantize, _quantize, encoding_of
from tmajit.runtime.arrays import ArrayLike, as_dtype
from tmajit.runtime.arrays.frameworks import on_host

_GPTQ_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Weights `[N, K]`, or `[groups, N, K]`, as codes with a scale for each few along K.

    `ops.quantize` and the `from_` methods make one. Its arrays are of its source's framework, in a layout of our own.
    """

    encoding: Encoding
    depth: int  # K
    codes: Any
    scales: Any
    zeros: Any = None
    order: Any = None  # the column that each code along K stands for
    matrix_scales: Any = None
    transposed: bool = False

    @property
    def format(self) -> FormatName:
        """Its name, as `ops.quantize` takes it."""
        return self.encoding.format

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values it stands for."""
        *batch, rows, _ = self.codes.shape
        return (*batch, self.depth, rows) if self.transposed else (*batch, rows, self.depth)

    @property
    def T(self) -> "Quantized":
        """With its last two axes exchanged, as a product takes its right operand."""
        return replace(self, transposed=not self.transposed)

    @property
    def parts(self) -> tuple[Any, ...]:
        """The run-time arguments by which a kernel takes it."""
        return self.codes, self.scales, self.zeros, self.order, self.matrix_scales, self.depth

    def dequantize(self, dtype: DTypeLike = tj.float32) -> Any:
        """An array of the values that the format defines, rounded to `dtype`."""
        return _dequantize(*self.parts, encoding=self.encoding, dtype=as_dtype(dtype), transposed=self.transposed)

    def __repr__(self) -> str:
        return (
            f"Quantized({self.format}, shape {self.shape}, a scale for each {self.encoding.rows}x{self.encoding.group})"
        )

    @staticmethod
    def from_gptq(
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        group: int | None = None,
        checkpoint_format: str = "gptq",
    ) -> "Quantized":
        """From int32 `[K / 8, N]` and `[groups, N / 8]`, floats `[groups, N]`, and each column's group.

        `"gptq"` stores each zero point less 1, and `"gptq_v2"` as it is. `g_idx` is read on the host, to check it.
        """
        op = "ops.Quantized.from_gptq"
        if checkpoint_format not in _GPTQ_ZERO_OFFSETS:
            raise tj.ArgumentError(
                f"{op}: the `checkpoint_format` {checkpoint_format!r} cannot be taken",
                fix=f"convert the checkpoint to {' or '.join(map(repr, _GPTQ_ZERO_OFFSETS))}",
            )
        depth = _rows_of(op, "qweight", qweight) * PER_WORD
        encoding = int4_encoding(op, depth, _rows_of(op, "scales", scales), group)
        if g_idx is not None and not sorts_columns(on_host(g_idx, f"{op}: `g_idx`"), depth, encoding.group):
            g_idx = None
        offset = _GPTQ_ZERO_OFFSETS[checkpoint_format]
        parts = _from_int4(qweight, qzeros, scales, g_idx, encoding=encoding, is_awq=False, offset=offset)
        return Quantized(encoding, depth, *parts)

    @staticmethod
    def from_awq(qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, *, group: int | None = None) -> "Quantized":
        """From the GEMM layout: int32 `[K, N / 8]` and `[groups, N / 8]`, and floats `[groups, N]`."""
        op = "ops.Quantized.from_awq"
        depth = _rows_of(op, "qweight", qweight)
        encoding = int4_encoding(op, depth, _rows_of(op, "scales", scales), group)
        parts = _from_int4(qweight, qzeros, scales, None, encoding=encoding, is_awq=True, offset=0)
        return Quantized(encoding, depth, *parts)

    @staticmethod
    def from_block_fp8(weight: Any, scales: ArrayLike) -> "Quantized":
        """From float8_e4m3fn `[N, K]`, which is kept and not copied, and the factor of each 128x128 block."""
        factors = _from_block_fp8(weight, scales)
        return Quantized(Encoding("fp8", FP8_BLOCK, FP8_BLOCK), weight.shape[-1], weight, factors)

    @staticmethod
    def from_mxfp4(blocks: ArrayLike, scales: ArrayLike) -> "Quantized":
        """From uint8 `[N, K / 32, 16]` or `[N, K / 2]`, the low nibble first, and exponents `[N, K / 32]`."""
        codes, exponents = _from_mxfp4(blocks, scales)
        return Quantized(Encoding("mxfp4", 1, FORMATS["mxfp4"].group), 2 * codes.shape[-1], codes, exponents)


def _rows_of(op: str, name: str, matrix: Any) -> int:
    if len(getattr(matrix, "shape", ())) != 2:
        raise tj.ArgumentError(f"{op}: `{name}` must be an array of rank 2", fix="pass the tensor of one layer")
    return int(matrix.shape[0])


@runs(_quantize)
def quantize(w: Any, format: FormatName, *, group: int | None = None, schedule: tj.Schedule | None = None) -> Quantized:
    """Rounds `[N, K]` or `[groups, N, K]` to `"int4"`, `"fp8"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"`.

    `group` elements along K share a scale. For `"fp8"`, 128x128 blocks do, unless `group=128` asks for 1x128.
    """
    size: Any = hashable(group)
    encoding = encoding_of(format, size)
    codes, scales, *others = _quantize(w, format=format, group=size, schedule=schedule)
    return Quantized(encoding, w.shape[-1], codes, scales, matrix_scales=others[0] if others else None)


def as_right_operand(op: str, name: str, w: Any, rank: int) -> Quantized:
    if not w.transposed or len(w.codes.shape) != rank:
        raise tj.ArgumentError(
            f"ops.{op}: `{name}` must be the transpose of quantised weights of rank {rank}, got {w!r}",
            fix=f"quantise them as [{'groups, ' * (rank - 2)}N, K], so that the scales lie along K, and pass its .T",
        )
    return w


def as_left_operand(op: str, name: str, x: Any, w: Any) -> tuple[Any, Any, Any, Encoding | None]:
    """Its array, its scales, that of the whole matrix, and its encoding. An array has only the first."""
    if not isinstance(x, Quantized):
        return x, None, None, None
    families = ({"fp8"}, {"mxfp8", "mxfp4"}, {"nvfp4"})
    if not isinstance(w, Quantized) or not any({x.format, w.format} <= family for family in families):
        other = w if isinstance(w, Quantized) else "an array"
        raise tj.ArgumentError(
            f"ops.{op}: `{name}` is {x!r}, which cannot be multiplied by {other}",
            fix="quantise both as fp8, both as mxfp8 or mxfp4, or both as nvfp4; or only the right operand",
        )
    if x.transposed or len(x.codes.shape) != 2 or x.depth != w.depth:
        raise tj.ArgumentError(
            f"ops.{op}: `{name}` must be an untransposed [M, K] with the K of {w!r}, got {x!r}",
            fix="reshape it to [M, K] before quantising it",
        )
    return x.codes, x.scales, x.matrix_scales, x.encoding
