/* Multiplies two float16 matrices through a bundle named matmul, and checks the product. It needs only libcuda. */
#include <stdio.h>
#include <string.h>

#include "matmul.h"

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemcpyHtoD_v2(uint64_t destination, const void *source, size_t bytes);
int cuMemcpyDtoHAsync_v2(void *destination, uint64_t source, size_t bytes, void *stream);
int cuStreamSynchronize(void *stream);

#define CHECK(condition) \
    if (!(condition)) return fprintf(stderr, "line %d failed: %s\n", __LINE__, matmul_last_error()), 1

enum { M = 72, N = 64, K = 80 };

/* The float16 bits of an integer from 0 to 2047. */
static uint16_t half(int value) {
    int exponent = 0;
    while (value >> (exponent + 1)) exponent++;
    return value ? (uint16_t)((exponent + 15) << 10 | ((value << (10 - exponent)) & 0x3ff)) : 0;
}

static int left(int m, int k) { return (m + 2 * k) % 5; }
static int right(int k, int n) { return (3 * k + n) % 4; }

int main(void) {
    static uint16_t a[M][K], b[K][N], c[M][N];
    tmajit_tensor ta = {0, TMAJIT_FLOAT16, 2, {M, K}, {K, 1}};
    tmajit_tensor tb = {0, TMAJIT_FLOAT16, 2, {K, N}, {N, 1}};
    tmajit_tensor tc = {0, TMAJIT_FLOAT16, 2, {M, N}, {N, 1}};
    matmul_module *module = NULL;
    void *context = NULL;
    for (int k = 0; k < K; k++) {
        for (int m = 0; m < M; m++) a[m][k] = half(left(m, k));
        for (int n = 0; n < N; n++) b[k][n] = half(right(k, n));
    }
    CHECK(cuInit(0) == 0);
    CHECK(matmul_load(&module) == TMAJIT_ERROR_CONTEXT && !module);
    CHECK(cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxPushCurrent_v2(context) == 0);
    CHECK(cuMemAlloc_v2(&ta.address, sizeof a) == 0 && cuMemcpyHtoD_v2(ta.address, a, sizeof a) == 0);
    CHECK(cuMemAlloc_v2(&tb.address, sizeof b) == 0 && cuMemcpyHtoD_v2(tb.address, b, sizeof b) == 0);
    CHECK(cuMemAlloc_v2(&tc.address, sizeof c) == 0);

    CHECK(matmul_load(&module) == TMAJIT_OK);
    CHECK(matmul_launch(module, NULL, &ta, &tb, NULL) == TMAJIT_ERROR_ARGUMENT);
    CHECK(matmul_launch(module, NULL, &ta, &ta, &tc) == TMAJIT_ERROR_ARGUMENT);
    CHECK(strstr(matmul_last_error(), "the inner sizes must agree"));
    CHECK(matmul_launch(module, NULL, &ta, &tb, &tc) == TMAJIT_OK);
    CHECK(cuMemcpyDtoHAsync_v2(c, tc.address, sizeof c, NULL) == 0 && cuStreamSynchronize(NULL) == 0);
    matmul_unload(module);

    for (int m = 0; m < M; m++)
        for (int n = 0; n < N; n++) {
            int sum = 0;
            for (int k = 0; k < K; k++) sum += left(m, k) * right(k, n);
            CHECK(c[m][n] == half(sum));
        }
    return 0;
}
