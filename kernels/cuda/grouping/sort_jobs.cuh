/* The sort's jobs (see group.cu): how a block draws one, waits for those that it needs, and says that it is done. */
#pragma once

#include "kernels/cuda/grouping/sort_input.cuh"

#include <cuda/atomic>

namespace eb {

struct SortJob {
    enum Kind { LONE, COUNT, MOVE, NONE };

    Kind kind;
    SortSegment segment;
    uint32_t index;          // of the segment
    uint32_t stage, chunk;   // 0 for a lone segment
    uint32_t skipped, count; // the segment's items before the job's own, and its own
    BagLength bags;
    uint32_t finished_warps; // counted by announce_finished, so it must be 0 in a new job

    __device__ Digit digit(uint32_t pass) const {
        return {pass * segment.digit_bits, segment.digit_bits};
    }
    __device__ BinQuad *chunk_counts(const GroupSpace &space) const {
        return reinterpret_cast<BinQuad *>(space.chunk_counts) + (size_t)segment.first_chunk * (SORT_BINS / 4);
    }
    /* The buffers alternate so that the last pass writes buffer 0. */
    __device__ Sorted *written_by(const GroupSpace &space, uint32_t pass) const {
        return space.sorted[(segment.passes - 1 - pass) % 2] + segment.start;
    }
};

using SharedCount = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

/* The whole block. It reads without acquiring until the end, as each acquiring read would empty the L1 cache. */
__device__ __forceinline__ void await_count(uint32_t &count, uint32_t least) {
    if (threadIdx.x == SORT_THREADS - 1 && least > 0) {
        while (SharedCount(count).load(cuda::memory_order_relaxed) < least)
            ;
        SharedCount(count).load(cuda::memory_order_acquire);
    }
    __syncwarp(); // or the compiler no longer sees that what follows is the same for every lane
    __syncthreads();
}

/* ---- Drawing jobs ---- */

/* What a block needs to turn a job's number into the job. */
struct SortPlan {
    static constexpr uint32_t FEW_SEGMENTS = 128;

    SortTotals totals;
    SortSegment few_segments[FEW_SEGMENTS]; // a copy, which saves each job three loads one after another

    /* The whole block. */
    __device__ void read(const GroupJob &group) {
        await_count(group.space.progress->is_planned, 1);
        if (threadIdx.x == SORT_THREADS - 1)
            totals = group.space.progress->totals;
        if (threadIdx.x < min(group.job.segment_count, FEW_SEGMENTS))
            few_segments[threadIdx.x] = group.space.sort_segments[threadIdx.x];
        __syncthreads();
    }

    __device__ const SortSegment *segments(const GroupJob &group) const {
        return group.job.segment_count <= FEW_SEGMENTS ? few_segments : group.space.sort_segments;
    }
};

__device__ inline uint32_t draw_number(const GroupSpace &space) {
    return lane_id() == 0 ? atomicInc(&space.progress->next_job, INT32_MAX) : 0;
}

/* A whole warp. Returns false if the job's segment needs fewer passes than that. */
__device__ __forceinline__ bool find_job(const GroupJob &group, const SortPlan &plan, uint32_t number, SortJob &job) {
    bool is_lone = number < plan.totals.lone_segments;
    uint32_t stage = is_lone ? 0 : (number - plan.totals.lone_segments) / plan.totals.chunks;
    uint32_t sought = is_lone ? number : number - plan.totals.lone_segments - stage * plan.totals.chunks;
    const SortSegment *segments = plan.segments(group);
    uint32_t index = find_last(0, group.job.segment_count, [&](uint32_t probe) {
        return (is_lone ? segments[probe].first_lone : segments[probe].first_chunk) <= sought;
    });
    SortSegment segment = segments[index];
    uint32_t chunk = is_lone ? 0 : sought - segment.first_chunk;
    uint32_t per_chunk = round_up(divide_up(segment.count, max(segment.chunks, 1U)), SORT_WARP_ITEMS);
    uint32_t skipped = min(chunk * per_chunk, segment.count);
    SortJob::Kind kind = is_lone ? SortJob::LONE : stage % 2 ? SortJob::MOVE : SortJob::COUNT;
    if (lane_id() == 0)
        job = {kind,
               segment,
               index,
               stage,
               chunk,
               skipped,
               min(per_chunk, segment.count - skipped),
               stage <= 1 && kind != SortJob::COUNT ? BagLength::of(group.job, segment) : BagLength{}};
    return uniform(stage / 2 < segment.passes);
}

/* A whole warp takes the first job that has work in it, beginning with the number that it has `drawn`. The last block
 * to find none clears the counters for the next sort. */
__device__ __forceinline__ void take_job(const GroupJob &group, const SortPlan &plan, uint32_t drawn, SortJob &job) {
    uint32_t jobs = plan.totals.lone_segments + 2 * group.most_passes * plan.totals.chunks, number = uniform(drawn);
#pragma unroll 1
    for (; uniform(number < jobs); number = uniform(draw_number(group.space)))
        if (find_job(group, plan, number, job))
            return;
    if (lane_id() == 0)
        job.kind = SortJob::NONE;
    if (lane_id() == 0 && atomicAdd(&group.space.progress->done_blocks, 1U) == gridDim.x - 1)
        *group.space.progress = {};
}

/* ---- Waiting for other jobs ---- */

/* A segment's stages end in order, so one count of its finished jobs tells how far it has come. The whole block. */
__device__ __forceinline__ void await_stages(const GroupSpace &space, const SortJob &job, uint32_t stages) {
    await_count(space.finished_jobs[job.index], stages * job.segment.chunks);
}

/* The warps after the first hand a job's result on, while that one draws the next job. */
constexpr uint32_t WRITERS = SORT_THREADS - WARP;

/* The writers, once they have written: the last of their warps speaks for all. The segment's last job takes the count
 * back to zero. */
__device__ __forceinline__ void announce_finished(const GroupSpace &space, SortJob &job) {
    __syncwarp();
    cuda::atomic_ref<uint32_t, cuda::thread_scope_block> finished_warps(job.finished_warps);
    if (lane_id() != 0 || finished_warps.fetch_add(1, cuda::memory_order_acq_rel) + 1 < WRITERS / WARP)
        return;
    if (job.stage + 1 < 2 * job.segment.passes)
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
    atomicInc(space.finished_jobs + job.index, 2 * job.segment.passes * job.segment.chunks - 1);
}

} // namespace eb
