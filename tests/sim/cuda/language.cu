// Everyday CUDA C++: arrays, switches, variables, the math library, intrinsics and atomics.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/atomic>

#define KERNEL extern "C" __global__ void

KERNEL sort_rows(int *rows, int length) {
    int own[16], *row = rows + 16 * threadIdx.x;
#pragma unroll 1
    for (int i = 0; i < length; i++) {
        int place = i, value = row[i];
        for (; place && own[place - 1] > value; place--) own[place] = own[place - 1];
        own[place] = value;
    }
#pragma unroll 1
    for (int i = 0; i < length; i++) row[i] = own[i];
}

KERNEL switched(int *out) {
    int t = threadIdx.x, value = out[t];
    switch (t % 12) {
        case 0: value += 5; break;
        case 1: value *= 7;  // falls through
        case 2: value ^= 9; break;
        case 3: return;
        case 4: value = __popc(value); break;
        case 5: value /= 3; break;
        case 6: value %= 5; break;
        case 7: value <<= 4; break;
        case 8: value = __clz(value); break;
        case 9: value = -value; break;
        default: value = 0;
    }
    out[t] = value;
}

__constant__ float weights[2][3] = {{0.5f, 1.5f, -2}, {4, 8, 16}};
__device__ short offsets[4] = {-1, 2, -3, 4};
__device__ short *last_offset = &offsets[3];
__device__ const char *words[2] = {"ab", "cd"};
__device__ struct __attribute__((packed)) { char tag; const short *first; } packed = {7, offsets};
__device__ unsigned visitors;

KERNEL variables(float *out) {
    int t = threadIdx.x;
    out[t] = weights[t % 2][t % 3] + offsets[t % 4] + *last_offset + words[t % 2][1] + packed.first[1];
    atomicAdd(&visitors, 1);
    __syncthreads();
    if (t == 0) out[blockDim.x] = visitors;
}

struct Affine { int scale[4]; double shift; };

KERNEL structure(double *out, Affine affine, const __grid_constant__ Affine fixed) {
    out[threadIdx.x] = affine.scale[threadIdx.x % 4] * fixed.scale[threadIdx.x % 3] + affine.shift;
}

template <class T> __device__ void apply_math(const T *in, T *out) {
    T x = in[threadIdx.x], size = fabs(x);
    T results[] = {sin(x), exp(-size), log(size), pow(size, T(0.3)), atan2(x, T(2)), erf(x), fmod(x, T(3)), cbrt(x)};
    for (int i = 0; i < 8; i++) out[8 * threadIdx.x + i] = results[i];
}

KERNEL math_float(const float *in, float *out) { apply_math(in, out); }
KERNEL math_double(const double *in, double *out) { apply_math(in, out); }

KERNEL intrinsics(const int *in, int *out) {
    int a = in[2 * threadIdx.x], b = in[2 * threadIdx.x + 1];
    int results[] = {
        __mul24(a, b), (int)__umul24(a, b), __mulhi(a, b), __dp2a_lo(a, b, 1), __dp2a_hi(a, b, 1),
        (int)__fns(a, threadIdx.x % 32, 2), (int)__vaddus4(a, b), (int)__vabsdiffs2(a, b), __ffs(a),
        (int)(((__int128)a << 70) / (b | 1) >> 50),
    };
    for (int i = 0; i < 10; i++) out[10 * threadIdx.x + i] = results[i];
}

KERNEL narrow_floats(const float *in, float *out) {
    float x = in[threadIdx.x];
    __half2 pair = __hfma2(__float2half2_rn(x), __floats2half2_rn(2, 3), __float2half2_rn(1));
    out[4 * threadIdx.x] = __low2float(pair) + __high2float(pair);
    out[4 * threadIdx.x + 1] = __float2bfloat16(x) * __float2bfloat16(x);
    out[4 * threadIdx.x + 2] = float(__nv_fp8_e4m3(x));
    out[4 * threadIdx.x + 3] = hexp(__float2half(x));
}

// The last block to finish adds up what the others left.
KERNEL last_block_sums(const int *in, int *partial, unsigned *finished, int *total) {
    __shared__ int sum;
    __shared__ bool is_last;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    atomicAdd(&sum, in[blockIdx.x * blockDim.x + threadIdx.x]);
    __syncthreads();
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = sum;
        __threadfence();
        is_last = atomicInc(finished, gridDim.x) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (is_last && threadIdx.x < gridDim.x)
        cuda::atomic_ref<int, cuda::thread_scope_device>(*total).fetch_add(partial[threadIdx.x]);
}

KERNEL timed(long long *out) {
    long long start = clock64();
    unsigned short_start = clock(), sm, sms;
    while (clock64() - start < 1000000) __nanosleep(100);
    asm("mov.u32 %0, %%smid; mov.u32 %1, %%nsmid;" : "=r"(sm), "=r"(sms));
    out[0] = clock64() - start;
    out[1] = (unsigned)clock() - short_start;
    out[2] = sm < sms;
}
