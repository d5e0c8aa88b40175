// A tiled product with nvcuda::wmma. tests/sim/test_wmma.py has every shape, type and layout.
#include <mma.h>

using namespace nvcuda::wmma;

// c = 2 * a @ b.T + c, for a of 32 x 32 and b of 16 x 32. Each of two warps takes 16 rows, with b in shared memory.
extern "C" __global__ void product(const half *a, const half *b, float *c, int waits) {
    __shared__ alignas(32) half staged[16][40];
    for (int i = threadIdx.x; i < 16 * 32; i += 64) staged[i / 32][i % 32] = b[i];
    if (waits) __syncthreads();
    int row = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum, old;
    fill_fragment(sum, 0);
    for (int k = 0; k < 32; k += 16) {
        load_matrix_sync(left, a + 32 * row + k, 32);
        load_matrix_sync(right, &staged[0][k], 40);
        mma_sync(sum, left, right, sum);
    }
    load_matrix_sync(old, c + 16 * row, 16, mem_row_major);
    for (int i = 0; i < sum.num_elements; i++) sum.x[i] = 2 * sum.x[i] + old.x[i];
    store_matrix_sync(c + 16 * row, sum, 16, mem_row_major);
}
