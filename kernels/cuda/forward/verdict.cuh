/* Checks a batch's offsets, and ends a forward without a second kernel.
 *
 * A good batch waits for nothing: one spare warp marks the batch as good, and each block counts itself as finished.
 * The first block to end with a fault does not count itself. One of its warps waits for all the other blocks, which
 * need nothing from it, and then marks the batch as bad and reports its first fault.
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

/* One warp of a block that noted a fault. */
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

/* The whole block, at its end. */
__device__ __forceinline__ void leave_block(const ForwardJob &forward, bool has_fault) {
    if (blockIdx.x * FORWARD_WARPS * WARP + threadIdx.x == forward.warps * WARP) {
        *forward.job.faulted = forward.job.is_vetoed();
        __threadfence();
    }
    if (__syncthreads_or(has_fault)) {
        if (threadIdx.x < WARP)
            report_bad_batch(forward);
    } else if (threadIdx.x == 0 && forward.spoils_bad_bags) {
        arrive(forward.space.finished_blocks, gridDim.x * gridDim.y - 1);
    } else if (threadIdx.x == 0) {
        atomicInc(forward.space.finished_blocks, gridDim.x * gridDim.y - 1);
    }
}

} // namespace eb
