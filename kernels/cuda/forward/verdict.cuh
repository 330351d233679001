/* Checks a batch's offsets, and ends a forward without a second kernel.
 *
 * A good batch waits for nothing: one spare warp marks the batch as good, and the last warp to leave each block counts
 * the block as finished. The first block to end with a fault does not count itself. Its last warp waits for all the
 * other blocks, which need nothing from it, and then marks the batch as bad and reports its first fault.
 *
 * The host hears of a bad batch only at a later call, and a script that scores one batch may make none. So a lookup
 * that takes no gradient spoils its output: a bad id reads a row of NaN (stage.cuh), and after a bad offset the
 * reporting warp makes every bag NaN. A lookup that trains keeps its output finite, as NaN would spread to the dense
 * model before the error arrives. */
#pragma once

#include "kernels/cuda/forward/tile.cuh"

namespace eb {

/* A thread's share of the offsets. Its first loads go out beside the tile's, and bring the offsets to L2 for all. */
class OffsetCheck {
    uint32_t bag = blockIdx.x * FORWARD_WARPS * WARP + threadIdx.x;
    uint32_t start = 0, end = 0, start_high = 0, end_high = 0;

    __device__ void load(const ForwardJob &forward) {
        if (bag >= forward.job.bags)
            return;
        const uint32_t *words = forward.offset_words(bag);
        start = words[0];
        end = *forward.offset_words(bag + 1);
        if (forward.offset_bytes == 8) {
            start_high = words[1];
            end_high = words[3];
        }
    }

  public:
    __device__ explicit OffsetCheck(const ForwardJob &forward) {
        load(forward);
    }

    /* A whole warp. */
    __device__ bool finds_fault(const ForwardJob &forward) {
#pragma unroll 1
        while (true) {
            bool is_bad = start_high | end_high || start > end || end > forward.job.batch.index_count;
            if (__any_sync(ALL_LANES, is_bad)) {
                if (is_bad)
                    note_fault(forward.space, EB_FAULT_OFFSET, bag);
                return true;
            }
            bag += gridDim.x * FORWARD_WARPS * WARP;
            if (__all_sync(ALL_LANES, bag >= forward.job.bags))
                return false;
            load(forward);
        }
    }
};

/* Counts up to `last` and then starts again at zero, so that the counter is ready for the next batch. Whoever sees the
 * count, and then passes a fence, sees what this thread wrote or saw written. Unlike a fence here, it keeps L1. */
__device__ __forceinline__ uint32_t arrive(uint32_t *counter, uint32_t last) {
    uint32_t before;
    asm volatile("atom.release.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
    return before;
}

/* A whole warp. */
__device__ inline void spoil_every_bag(const ForwardJob &forward) {
    const Job &job = forward.job;
    auto spoil = [&](uint32_t rows, uint32_t first_column, uint32_t columns) {
#pragma unroll 1
        for (uint32_t row = 0; row < rows; row++)
#pragma unroll 1
            for (uint32_t column = lane_id(); column < columns; column += WARP)
                eb_store_f32(forward.output_at(row, first_column), forward.output.dtype, column, NAN);
    };
    if (!job.pooled)
        return spoil(job.batch.index_count, 0, job.width);
    for (uint32_t feature = 0; feature < job.feature_count; feature++)
        spoil(job.batch.size, job.features[feature].column, job.tables[job.features[feature].table].dim);
}

/* The last warp of a block that noted a fault. */
__device__ __noinline__ inline void report_bad_batch(const ForwardJob &forward) {
    const ForwardSpace &space = forward.space;
    uint32_t others = gridDim.x * gridDim.y - 1;
    bool reports = false;
    if (lane_id() == 0) {
        reports = atomicExch(space.has_reporter, 1) == 0;
        if (!reports)
            arrive(space.finished_blocks, others);
        while (reports && *static_cast<volatile uint32_t *>(space.finished_blocks) != others)
            __nanosleep(1000);
        __threadfence();
    }
    __syncwarp();
    if (!__any_sync(ALL_LANES, reports))
        return;
    if (lane_id() == 0)
        *space.finished_blocks = *space.has_reporter = 0;
    if (kind_of_fault(*space.first_fault) == EB_FAULT_OFFSET) {
        uint32_t slots = forward.job.pooled ? piece_slots(forward.job.batch.index_count) : 0;
        for (uint32_t slot = lane_id(); slot < slots; slot += WARP)
            space.arrivals[slot] = 0; // a long bag may have lost a piece
        if (forward.spoils_bad_bags)
            spoil_every_bag(forward);
    }
    pass_verdict(forward.job, space, forward.reporter);
}

/* How many of a block's warps have left, and from bit 16 up how many with a fault. A barrier would keep their registers
 * from the next block. */
__device__ __forceinline__ uint32_t &departures() {
    __shared__ uint32_t count;
    return count;
}

/* The whole block, at its start. */
__device__ __forceinline__ void begin_block() {
    if (threadIdx.x == 0)
        departures() = 0;
    __syncthreads();
}

/* A whole warp, at its end. */
__device__ __forceinline__ void leave_block(const ForwardJob &forward, bool has_fault) {
    uint32_t count = 0;
    __syncwarp();
    if (own_lane() == 0) {
        bool is_spare = blockIdx.x * FORWARD_WARPS + threadIdx.x / WARP == forward.warps;
        if (is_spare)
            *forward.job.faulted = forward.job.is_vetoed();
        if (is_spare || has_fault)
            __threadfence();
        else if (forward.spoils_bad_bags)
            __threadfence_block();
        uint32_t own = 1 + (has_fault << 16);
        count = atomicAdd(&departures(), own) + own;
        if (count == FORWARD_WARPS && forward.spoils_bad_bags) {
            __threadfence_block();
            arrive(forward.space.finished_blocks, gridDim.x * gridDim.y - 1);
        } else if (count == FORWARD_WARPS) {
            atomicInc(forward.space.finished_blocks, gridDim.x * gridDim.y - 1);
        }
    }
    if (__any_sync(ALL_LANES, count > FORWARD_WARPS && (count & 0xffffU) == FORWARD_WARPS))
        report_bad_batch(forward);
}

} // namespace eb
