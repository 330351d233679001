/* Lays out a batch's segments and numbers the sort's jobs. It is all prefix sums, in which a thread owns a feature or a
 * segment. The sort's first block does this, and the others wait for it. */
#pragma once

#include "kernels/cuda/grouping/sort_tiling.cuh"
#include "kernels/cuda/grouping/sum_tiling.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/cuda/workspace.cuh"

namespace eb {

struct GroupJob {
    Job job;
    GroupSpace space;
    SortTiling sorting;
    SumTiling summing;
    uint32_t most_passes;
};

template <int N>
using Counts = Vector<uint32_t, N>;

struct AddEach {
    template <int N>
    __device__ Counts<N> operator()(Counts<N> sum, const Counts<N> &term) const {
#pragma unroll
        for (int i = 0; i < N; i++)
            sum.at[i] += term.at[i];
        return sum;
    }
};

/* The whole block: calls write(i, the sum of size(j) for j < i) for each i below `count`, and returns the sum of all.
 * It ends with a barrier. */
template <int N, class Size, class Write>
__device__ __forceinline__ Counts<N> write_starts(uint32_t count, Size size, Write write) {
    constexpr uint32_t WARPS = SORT_THREADS / WARP;
    __shared__ Counts<N> of_warps[WARPS];
    Counts<N> total = {};
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += SORT_THREADS) {
        uint32_t i = first + threadIdx.x, warp = uniform(threadIdx.x / WARP), warps = divide_up(count - first, WARP);
        Counts<N> own = {}, before = {};
        if (warp < warps) {
            own = i < count ? size(i) : own;
#pragma unroll
            for (int field = 0; field < N; field++)
                before.at[field] = sum_of_lanes_below(own.at[field]);
            if (lane_id() == WARP - 1)
                of_warps[warp] = AddEach{}(before, own);
        }
        __syncthreads();
#pragma unroll 1
        for (uint32_t other = 0; other < min(warps, WARPS); other++) {
            if (other == warp)
                before = AddEach{}(before, total);
            total = AddEach{}(total, of_warps[other]);
        }
        if (i < count)
            write(i, before);
        __syncthreads();
    }
    return total;
}

/* Padding, skipped ids and guests get the row EB_NO_ROW, and must come last. Where there are none, the largest row may
 * need a bit less. */
__host__ __device__ inline uint32_t bits_to_sort(const eb_table &table, const eb_segment &segment, bool skip) {
    return bit_width(segment.has_padding || skip || table.rows == 0 ? table.rows : table.rows - 1);
}

/* Of one feature's ids. */
struct FeatureBounds {
    uint32_t start, count;
    bool is_bad;

    static __device__ FeatureBounds of(const Job &job, uint32_t feature) {
        uint32_t size = job.batch.size;
        int64_t start = size ? job.raw_offset(feature * size) : 0;
        int64_t end = size ? job.raw_offset((feature + 1) * size) : 0;
        return {(uint32_t)start, (uint32_t)end - (uint32_t)start, !job.is_bag(start, end)};
    }
};

/* The whole block. Returns whether any member's bounds are bad. */
__device__ __forceinline__ bool place_members(const Job &job, uint32_t *starts) {
    auto member_size = [&](uint32_t member) {
        uint32_t feature = job.members[member];
        FeatureBounds bounds = FeatureBounds::of(job, feature);
        return Counts<2>{{job.tables[job.features[feature].table].frozen ? 0 : bounds.count, bounds.is_bad}};
    };
    auto write = [&](uint32_t member, Counts<2> before) { starts[member] = before.at[0]; };
    Counts<2> total = write_starts<2>(job.feature_count, member_size, write);
    if (threadIdx.x == 0)
        starts[job.feature_count] = total.at[0];
    __syncthreads();
    return total.at[1];
}

/* The whole block fills in the list of segments, and ends with a barrier. */
__device__ __forceinline__ SortTotals plan_sort(const GroupJob &group) {
    enum { IDS, LONE, CHUNKS, BAD_BOUNDS, FIELDS };
    const Job &job = group.job;
    uint32_t *member_starts = group.space.member_starts;
    bool shares_tables = job.feature_count > job.segment_count; // else each member is a segment
    bool has_bad_bounds = shares_tables && place_members(job, member_starts);
    SortSegment own;
    auto describe = [&](uint32_t index) {
        eb_segment segment = job.segments[index];
        const eb_table &table = job.tables[segment.table];
        uint32_t first = segment.first_member, feature = job.members[shares_tables ? first : index];
        FeatureBounds bounds = FeatureBounds::of(job, feature);
        own.count = shares_tables  ? member_starts[first + segment.member_count] - member_starts[first]
                    : table.frozen ? 0
                                   : bounds.count;
        own.chunks = group.sorting.chunks_of(own.count);
        own.first_member = first;
        own.member_count = segment.member_count;
        own.feature = feature;
        own.first_position = bounds.start;
        own.padding = job.features[feature].padding;
        own.rows = table.rows;
        uint32_t bits = bits_to_sort(table, segment, job.skip_bad_indices), passes = divide_up(bits, SORT_DIGIT_BITS);
        own.passes = passes;
        own.digit_bits = passes == 1 ? bits : passes == 2 ? divide_up(bits, 2) : divide_up(bits, 3);
        own.by_position = job.by_position(segment);
        return Counts<FIELDS>{{own.count, own.count > 0 && own.chunks == 0, own.chunks, bounds.is_bad}};
    };
    Counts<FIELDS> total = write_starts<FIELDS>(job.segment_count, describe, [&](uint32_t index, auto before) {
        own.start = before.at[IDS];
        own.first_lone = before.at[LONE];
        own.first_chunk = before.at[CHUNKS];
        group.space.sort_segments[index] = own;
    });
    if (has_bad_bounds || total.at[BAD_BOUNDS])
        return {};
    return {total.at[IDS], total.at[LONE], total.at[CHUNKS]};
}

} // namespace eb
