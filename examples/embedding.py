"""An embedding lookup and its gradient.

Rows outside the table read as zeros and are skipped on the way back, so loading the indices with `fill=-1` is all
that the last, partial tile needs. A token that appears twice adds to its row twice.
"""

import numpy as np

import tmajit as tj


@tj.kernel
def lookup(table, tokens, out, *, ROWS=16, WIDTH=128):
    for row, column in tj.tiles(out.shape, (ROWS, WIDTH)):
        rows = tj.load(tokens, row, ROWS, fill=-1)
        tj.store(out, (row, column), tj.gather(table, rows, column, WIDTH))


@tj.kernel
def lookup_gradient(table_gradient, tokens, out_gradient, *, ROWS=16, WIDTH=128):
    for row, column in tj.tiles(out_gradient.shape, (ROWS, WIDTH)):
        rows = tj.load(tokens, row, ROWS, fill=-1)
        tj.scatter(table_gradient, rows, column, tj.load(out_gradient, (row, column), (ROWS, WIDTH)), reduce="add")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    table, tokens = rng.standard_normal((50, 192)).astype(np.float32), rng.integers(0, 50, 70)
    out, gradient, expected = np.empty((70, 192), np.float32), np.zeros_like(table), np.zeros_like(table)
    lookup(table, tokens, out)
    np.testing.assert_array_equal(out, table[tokens])
    lookup_gradient(gradient, tokens, out)
    np.add.at(expected, tokens, out)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    print(lookup.compile(table, tokens, out).explain())
