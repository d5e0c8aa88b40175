"""The library. Each op is a kernel, its `.kernel`: a short tile program with its checks and its choice of tiles.

An op takes `out=`, and otherwise returns an array of its first argument's framework.
"""

from tmajit.ops._attention import attention
from tmajit.ops._conv import conv, conv_transpose
from tmajit.ops._copy import copy
from tmajit.ops._cross_entropy import linear_cross_entropy
from tmajit.ops._grouped import grouped_matmul
from tmajit.ops._indexing import gather_rows, scatter_rows
from tmajit.ops._matmul import matmul
from tmajit.ops._norms import layer_norm, rms_norm
from tmajit.ops._paged_attention import paged_attention
from tmajit.ops._quantized import Quantized, quantize
from tmajit.ops._softmax import softmax

__all__ = [
    "Quantized",
    "attention",
    "conv",
    "conv_transpose",
    "copy",
    "gather_rows",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "matmul",
    "paged_attention",
    "quantize",
    "rms_norm",
    "scatter_rows",
    "softmax",
]
