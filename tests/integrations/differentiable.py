"""Small kernels with backward functions, for the tests of every framework."""

import tmajit as tj

BLOCK = 32


@tj.kernel
def product(a, b, *, dtype=None):
    y = tj.allocate(a.shape, dtype or a.dtype)
    for i, j in tj.tiles(a.shape, (1, BLOCK)):
        tj.store(y[i], j, tj.load(a[i], j, BLOCK) * tj.load(b[i], j, BLOCK))
    return y


@product.gradient
def _product_gradient(dy, y, a, b, *, wanted):
    others = {"a": b, "b": a}
    return {name: product(dy, other, dtype=tj.float32) for name, other in others.items() if name in wanted}


@tj.kernel
def mapped(x, scale=1.0, out=None, *, function=tj.exp):
    y = tj.allocate(x.shape, x.dtype) if out is None else out
    for i in tj.tiles(x.shape[0], BLOCK):
        tj.store(y, i, function(tj.load(x, i, BLOCK) * scale))
    return y


@mapped.gradient
def _mapped_gradient(dy, y, x, scale, *, function):
    if function is not tj.exp:
        raise tj.GradientError("only exp has a derivative here")
    dx = tj.allocate(x.shape, x.dtype, fill=0)
    if scale != 0:
        for i in tj.tiles(x.shape[0], BLOCK):
            tj.store(dx, i, tj.load(dy, i, BLOCK) * tj.load(y, i, BLOCK) * scale)
    return {"x": dx}


linear = tj.kernel(mapped.fn)  # for a linear function, which is its own gradient
linear.gradient(lambda dy, y, *, function: {"x": mapped(dy, function=function)})


@tj.kernel
def several(x):
    """x.T doubled, as a view; three times x; and the signs, as integers."""
    doubled, tripled, signs = (tj.allocate(x.shape, dtype) for dtype in (x.dtype, x.dtype, tj.int32))
    for i, j in tj.tiles(x.shape, (1, BLOCK)):
        row = tj.load(x[i], j, BLOCK)
        tj.store(doubled[i], j, 2 * row)
        tj.store(tripled[i], j, 3 * row)
        tj.store(signs[i], j, tj.where(row < 0, -1, 1))
    return doubled.T, tripled, signs


@several.gradient
def _several_gradient(dy, y, x):
    assert dy[2] is None
    dx = tj.allocate(x.shape, x.dtype)
    for i, j in tj.tiles(x.shape, (1, BLOCK)):
        total = tj.zeros(BLOCK)
        if dy[0] is not None:
            total += 2 * tj.load(dy[0].T[i], j, BLOCK)
        if dy[1] is not None:
            total += 3 * tj.load(dy[1][i], j, BLOCK)
        tj.store(dx[i], j, total)
    return {"x": dx}
