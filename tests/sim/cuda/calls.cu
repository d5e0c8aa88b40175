// Functions that stay calls: plain, divergent, recursive, indirect and those of the CUDA runtime.
#include <cassert>
#include <cstdio>

#define KERNEL extern "C" __global__ void

__device__ __noinline__ int collatz_steps(int n) {
    int steps = 0;
    for (; n > 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}

__device__ __noinline__ int twice_the_steps(int n) { return collatz_steps(n) + collatz_steps(n + 1); }

KERNEL divergent(int *out) {
    int t = threadIdx.x, value = -1;
    if (t % 3 == 0) value = collatz_steps(t);
    else if (t % 3 == 1) value = 1000 + twice_the_steps(t);
    out[t] = value + 10000 * __popc(__activemask());
}

struct Sample { double weight; short tag; char name[5]; float4 point; };

__device__ __noinline__ Sample scaled(Sample sample, signed char factor, int letter) {
    sample.weight *= factor;
    sample.tag += sample.name[letter];
    sample.point.w += sample.point.x;
    return sample;
}

KERNEL by_value(double *out) {
    int t = threadIdx.x;
    Sample sample = scaled({t * 0.5, short(-t), {1, 2, 3, 4, 5}, {1.f * t, 0, 0, 7}}, -3, t % 5);
    out[3 * t] = sample.weight;
    out[3 * t + 1] = sample.tag;
    out[3 * t + 2] = sample.point.w;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

// Each level keeps an array on the stack, and lends it to the next.
__device__ __noinline__ int nested_sum(const int *outer, int depth) {
    int own[4];
    for (int i = 0; i < 4; i++) own[i] = outer[(i + 1) % 4] + depth;
    return depth ? nested_sum(own, depth - 1) + own[depth % 4] : own[0];
}

KERNEL recursive(int *out) {
    int t = threadIdx.x, start[4] = {t, 2 * t, 3 * t, 4 * t};
    out[2 * t] = fibonacci(t % 9);
    out[2 * t + 1] = nested_sum(start, t % 6);
}

__device__ int negate(int x) { return -x; }
__device__ int square(int x) { return x * x; }
__device__ int halve(int x) { return x / 2; }
__device__ int (*operations[3])(int) = {negate, square, halve};

struct Shape { __device__ virtual int area() const = 0; };
struct Square : Shape { int side; __device__ int area() const override { return side * side; } };
struct Strip : Shape { int length; __device__ int area() const override { return 2 * length; } };

__device__ __noinline__ int area_of(const Shape &shape) { return shape.area(); }

KERNEL indirect(int *out) {
    int t = threadIdx.x;
    Square square;
    Strip strip;
    square.side = strip.length = t;
    out[2 * t] = operations[t % 3](t);
    out[2 * t + 1] = area_of(t % 2 ? static_cast<const Shape &>(square) : strip);
}

__device__ __noinline__ int from_neighbour(int *slots, int value, bool waits) {
    slots[threadIdx.x] = value;
    if (waits) __syncthreads();
    value = slots[(threadIdx.x + 32) % 64];
    __syncthreads();
    return value + __shfl_xor_sync(~0u, value, 1);
}

KERNEL barrier_in_callee(int *out, int waits) {
    __shared__ int slots[64];
    out[threadIdx.x] = from_neighbour(slots, from_neighbour(slots, threadIdx.x, waits), waits);
}

KERNEL checked(int *out, int limit) {
    assert(threadIdx.x < limit);
    out[threadIdx.x] = 1;
}

KERNEL printing(int *out) {
    int t = threadIdx.x;
    if (t == 0) printf("plain 100%%\n");
    __syncwarp();
    out[t] = printf("%d %5.2f %s %c %#06x %lld %u|%-4hd|%*d %e\n", -t, t + 0.5f, t ? "odd" : "even", 'a' + t, 255,
                    -(1ll << 40), -1, (short)t, 3, t, 1e10);
}

KERNEL on_the_heap(int *out, int frees_first) {
    int t = threadIdx.x, *own = (int *)malloc(4 * (t + 1));
    for (int i = 0; i <= t; i++) own[i] = i;
    if (frees_first) free(own);
    for (int i = 0; i <= t; i++) out[t] += own[i];
    if (!frees_first) free(own);
}
