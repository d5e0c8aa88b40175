"""The library. Each op is a kernel, its `.kernel`: a short tile program with its checks and its choice of tiles.

An op takes `out=`, and otherwise returns an array of its first argument's framework.
"""

from tmajit.ops._attention import attention
from tmajit.ops._conv import conv
from tmajit.ops._copy import copy, gather_rows, scatter_rows
from tmajit.ops._matmul import grouped_matmul, matmul
from tmajit.ops._paged_attention import paged_attention
from tmajit.ops._rows import rms_norm, softmax

__all__ = [
    "attention",
    "conv",
    "copy",
    "gather_rows",
    "grouped_matmul",
    "matmul",
    "paged_attention",
    "rms_norm",
    "scatter_rows",
    "softmax",
]
