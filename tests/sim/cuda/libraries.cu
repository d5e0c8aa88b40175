// Cooperative groups, libcu++'s barriers and pipelines, and CUB.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda/pipeline>

#define KERNEL extern "C" __global__ void
#pragma nv_diag_suppress static_var_with_dynamic_init
namespace cg = cooperative_groups;

KERNEL tiles(const int *in, int *out) {
    auto block = cg::this_thread_block();
    int t = block.thread_rank(), value = in[t];
    out[4 * t] = cg::reduce(cg::tiled_partition<8>(block), value, cg::plus<int>());
    out[4 * t + 1] = cg::inclusive_scan(cg::tiled_partition<32>(block), value);
    out[4 * t + 2] = cg::reduce(cg::tiled_partition<64>(block), value, cg::greater<int>());  // in reserved shared memory
    if (t % 3 == 0) {
        auto active = cg::coalesced_threads();
        out[4 * t + 3] = active.shfl(value, active.size() - 1);
    }
}

KERNEL whole_grid(int *slots, int *out) {
    auto grid = cg::this_grid();
    int t = grid.thread_rank();
    slots[t] = t * t;
    grid.sync();
    out[t] = slots[grid.size() - 1 - t];
}

KERNEL __cluster_dims__(2) neighbours(int *out) {
    __shared__ int slots[32];
    auto cluster = cg::this_cluster();
    slots[threadIdx.x] = cluster.thread_rank();
    cluster.sync();
    out[cg::this_grid().thread_rank()] = cluster.map_shared_rank(slots, cluster.block_rank() ^ 1)[threadIdx.x];
    cluster.sync();
}

KERNEL group_copy(const int *in, int *out) {
    __shared__ alignas(16) int slots[64];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, slots, in, cuda::aligned_size_t<16>(sizeof slots));
    cg::wait(block);
    out[threadIdx.x] = slots[63 - threadIdx.x];
}

KERNEL barrier_copy(const int *in, int *out, int waits) {
    __shared__ alignas(16) int slots[128];
    __shared__ cuda::barrier<cuda::thread_scope_block> landed;
    auto block = cg::this_thread_block();
    if (threadIdx.x == 0) init(&landed, block.size());
    block.sync();
    cuda::memcpy_async(block, slots, in, cuda::aligned_size_t<16>(256), landed);          // a bulk copy
    cuda::memcpy_async(block, slots + 64, in + 64, cuda::aligned_size_t<4>(256), landed);  // cp.async
    auto token = landed.arrive();
    if (waits) landed.wait(std::move(token));
    out[threadIdx.x] = slots[63 - threadIdx.x] + slots[127 - threadIdx.x];
}

KERNEL pipelined(const int *in, int *out, int steps) {
    __shared__ int slots[2][64];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    auto block = cg::this_thread_block();
    auto pipeline = cuda::make_pipeline(block, &state);
    int sum = 0;
    for (int step = 0, fetched = 0; step < steps; step++) {
        for (; fetched < min(steps, step + 2); fetched++) {
            pipeline.producer_acquire();
            cuda::memcpy_async(block, slots[fetched % 2], in + 64 * fetched, cuda::aligned_size_t<4>(256), pipeline);
            pipeline.producer_commit();
        }
        pipeline.consumer_wait();
        sum += slots[step % 2][63 - threadIdx.x];
        pipeline.consumer_release();
    }
    out[threadIdx.x] = sum;
}

KERNEL block_sums(const float *in, float *total, float *running) {
    __shared__ union {
        cub::BlockReduce<float, 128>::TempStorage reduce;
        cub::BlockScan<float, 128>::TempStorage scan;
    } storage;
    float value = in[threadIdx.x], sum = cub::BlockReduce<float, 128>(storage.reduce).Sum(value);
    if (threadIdx.x == 0) *total = sum;
    __syncthreads();
    cub::BlockScan<float, 128>(storage.scan).InclusiveSum(value, running[threadIdx.x]);
}

KERNEL block_sort(unsigned char *keys) {
    __shared__ cub::BlockRadixSort<unsigned char, 64, 2>::TempStorage storage;
    unsigned char own[2] = {keys[2 * threadIdx.x], keys[2 * threadIdx.x + 1]};
    cub::BlockRadixSort<unsigned char, 64, 2>(storage).Sort(own);
    keys[2 * threadIdx.x] = own[0];
    keys[2 * threadIdx.x + 1] = own[1];
}
