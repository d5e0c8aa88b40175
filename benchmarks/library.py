"""Suites for tmajit.ops. The contender "tmajit" is the public call with its defaults."""

from functools import partial

import torch
import torch.nn.functional as F
from cases import Case, normal
from programs import AUTO, CONV_SHAPES, EXAMPLE, MATMUL_SHAPES, ROW_WIDTHS, TUNED, Convolution, Product, Rows
from torch.nn.attention import SDPBackend, sdpa_kernel

import tmajit as tj
from tmajit import ops

ATTENTION_SHAPES = [(4, 16, 4096, 128), (1, 16, 16384, 128), (4, 32, 4096, 64)]
GROUPED_SHAPES = [(8, 4096, 4096), (64, 1536, 2048)]
GROUPED_ROWS = 32768
# These have no target. They show how the choice of tiles carries over.
OTHER_MATMUL_SHAPES = [
    *((m, n, k) for m in (1, 48, 200, 1000) for n, k in ((6144, 4096), (4096, 14336))),  # Llama 3 8B's layers
    *((m, 1280, 8192) for m in (8, 128, 600)),  # and a shard of 70B's
    (768, 3072, 1024),
    (2500, 2504, 1200),
    (512, 512, 16384),
    (1050, 4096, 14336),  # 144 tiles of 128x256, for 132 SMs
]
OTHER_CONV_SHAPES = [
    (128, 56, 256, 1, 1, 64),
    (128, 14, 256, 1, 1, 1024),
    (32, 28, 128, 1, 7, 128),
    (32, 224, 8, 2, 7, 64),
    (32, 224, 3, 2, 7, 64),
]
OTHER_ATTENTION_SHAPES = [
    (8, 16, 1000, 128),
    (16, 12, 577, 64),
    (2, 8, 5000, 256),
    (32, 12, 256, 32),
    (1, 5, 4096, 128),
]
SIDE = 16384


def _matmul(product, i, **options):
    a, w, c = product.data[i]
    return ops.matmul(a, w.T, out=c, **options)


def matmul():
    """The example is the README's program: with no options, and with its tile left to the compiler."""
    for shape in MATMUL_SHAPES:
        product = Product(*shape)
        peers = {"cuBLAS": product.cublas, "Triton": product.triton()}
        examples = {
            EXAMPLE: product.tile_program,
            AUTO: partial(product.tile_program, BM=tj.auto, BN=tj.auto, BK=tj.auto),
        }
        yield product.case(peers | examples | {"tmajit": partial(_matmul, product)})


def other_matmuls():
    for shape in OTHER_MATMUL_SHAPES:
        product = Product(*shape)
        yield product.case({"cuBLAS": product.cublas, "tmajit": partial(_matmul, product)})


def bias_gelu():
    """PyTorch's fastest form is cuBLASLt's epilogue, which has the tanh form of GELU."""
    for shape in MATMUL_SHAPES:
        product, bias = Product(*shape), normal(shape[1])
        a, w, _ = product.data[0]

        def fused(i):
            a, w, c = product.data[i]
            return torch._addmm_activation(bias, a, w.T, use_gelu=True, out=c)

        ours = partial(_matmul, product, bias=bias, activation="gelu_tanh")
        yield product.case(
            {"PyTorch": fused, "tmajit": ours},
            lambda: F.gelu(a.float() @ w.float().T + bias.float(), approximate="tanh"),
        )


def float8():
    one = torch.ones((), device="cuda")
    for size in (4096, 8192):
        product = Product(size, size, size)
        product.data = [(a.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), c) for a, w, c in product.data * 2]

        def scaled_mm(i):
            a, w, c = product.data[i]
            return torch._scaled_mm(a, w.T, one, one, out_dtype=c.dtype, use_fast_accum=False, out=c)

        yield product.case({"PyTorch": scaled_mm, "tmajit": partial(_matmul, product, scale_a=one, scale_b=one)})


def _conv(convolution, i):
    return ops.conv(convolution.xs[i], convolution.w, **convolution.settings, out=convolution.ys[i])


def conv():
    for shape in CONV_SHAPES:
        convolution = Convolution(*shape)
        yield convolution.case({TUNED: convolution.tuned_tile_program(), "tmajit": partial(_conv, convolution)})


def other_convs():
    for shape in OTHER_CONV_SHAPES:
        convolution = Convolution(*shape)
        yield convolution.case({"tmajit": partial(_conv, convolution)})


def attention_case(shape, causal):
    batch, heads, length, dim = shape
    data, out = [[normal(*shape) for _ in "qkv"] for _ in range(2)], normal(*shape)

    def pytorch(backend, i):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*data[i], is_causal=causal)

    contenders = {
        "cuDNN": partial(pytorch, SDPBackend.CUDNN_ATTENTION),
        "tmajit": lambda i: ops.attention(*data[i], causal=causal, out=out),
    }
    label, work = ", ".join(map(str, shape)), 4 * batch * heads * length**2 * dim // (1 + causal)
    expected = partial(pytorch, SDPBackend.FLASH_ATTENTION, 0)
    return Case(label, work, "TFLOP/s", 2, lambda: expected().float(), contenders, partial(out.fill_, float("nan")))


def attention():
    return (attention_case(shape, False) for shape in ATTENTION_SHAPES)


def other_attention():
    return (attention_case(shape, False) for shape in OTHER_ATTENTION_SHAPES)


def causal_attention():
    return (attention_case(shape, True) for shape in ATTENTION_SHAPES)


def grouped_case(shape, gathered):
    groups, n, k = shape
    shares = torch.rand(groups, generator=torch.Generator().manual_seed(0)) + 0.25
    offsets = F.pad(shares.cumsum(0) / shares.sum() * GROUPED_ROWS, (1, 0)).round().int().cuda()
    x, w, out = normal(GROUPED_ROWS, k), normal(groups, n, k).transpose(1, 2), normal(GROUPED_ROWS, n)
    index = torch.randint(GROUPED_ROWS // 4, (GROUPED_ROWS,), device="cuda") if gathered else None
    ends = offsets[1:].clone()

    def pytorch(i):
        return torch._grouped_mm(x[index] if gathered else x, w, ends)

    contenders = {"PyTorch": pytorch, "tmajit": lambda i: ops.grouped_matmul(x, w, offsets, index=index, out=out)}
    work, poison = 2 * GROUPED_ROWS * n * k, partial(out.fill_, float("nan"))
    return Case(f"{groups}, {n} x {k}", work, "TFLOP/s", 1, lambda: pytorch(0).float(), contenders, poison)


def grouped():
    return (grouped_case(shape, False) for shape in GROUPED_SHAPES)


def grouped_with_index():
    return (grouped_case(shape, True) for shape in GROUPED_SHAPES)


def square_case(label, pytorch, ours):
    """Both are functions of (x, out)."""
    x, out = normal(SIDE, SIDE), normal(SIDE, SIDE)
    addend, total = (normal(SIDE * SIDE * 2 // 3 // 4096 * 4096) for _ in range(2))
    contenders = {
        "ceiling": lambda i: total.add_(addend),
        "PyTorch": lambda i: pytorch(x, out),
        "tmajit": lambda i: ours(x, out),
    }
    expected, poison = lambda: pytorch(x, out).float(), partial(out.fill_, float("nan"))
    work = 2 * x.nbytes
    return Case(label, work, "TB/s", 1, expected, contenders, poison, terms_cancel=False, unchecked=("ceiling",))


def rows_by_index():
    for width in ROW_WIDTHS:
        rows = Rows(width)
        yield rows.gather(lambda i: ops.gather_rows(rows.table, rows.index, out=rows.rows))
        yield rows.scatter_add(lambda i: ops.scatter_rows(rows.table, rows.index, rows.rows, reduce="add"))


def square():
    weight = normal(SIDE)
    yield square_case("transposing copy", lambda x, out: out.copy_(x.T), lambda x, out: ops.copy(x.T, out))
    yield square_case("softmax", lambda x, out: torch.softmax(x, 1), lambda x, out: ops.softmax(x, out=out))
    yield square_case(
        "rms_norm", lambda x, out: F.rms_norm(x, (SIDE,), weight, 1e-6), lambda x, out: ops.rms_norm(x, weight, out=out)
    )


SUITES = [
    matmul,
    bias_gelu,
    float8,
    conv,
    attention,
    causal_attention,
    grouped,
    grouped_with_index,
    rows_by_index,
    square,
]
OTHER_SUITES = [other_matmuls, other_convs, other_attention]
