/* A warp finds its tile, which is a part of one feature. Bag b starts at cost offsets[b] + b * bag_cost. Each feature
 * gets tiles in proportion to its cost, and cuts that cost evenly among them. If the cost is that of bags of one
 * length, as it often is, each tile gets the same number of them.
 *
 * Every offset is checked apart from this (verdict.cuh), so here a bad one need only do no harm. */
#pragma once

#include "kernels/cuda/forward/job.cuh"

namespace eb {

/* The lane's number, read anew. The compiler would otherwise work out all that follows from it ahead of the loops, and
 * spill that. */
__device__ __forceinline__ uint32_t own_lane() {
    uint32_t lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

/* 1 / count, to about the last bit, in two instructions. */
__device__ __forceinline__ float rough_reciprocal(uint32_t count) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"((float)count));
    return reciprocal;
}

/* count / unit, for a count of up to a few hundred. */
__device__ __forceinline__ uint32_t small_quotient(uint32_t count, uint32_t unit) {
    return __float2uint_rz(((float)count + 0.5F) * rough_reciprocal(unit));
}

/* The pieces of bags that start at a cost in [from, to). */
struct Tile {
    uint32_t feature;
    uint32_t bag; // a guess at the first
    uint32_t from, to;
    uint32_t length; // of every bag, if it looks as if they have the same; else 0
};

/* A whole warp. One with nothing to do gets an empty tile. Each lane reads where one feature starts, which settles the
 * matter at once unless there are over 31 features of unequal cost. */
__device__ __forceinline__ Tile find_tile(const ForwardJob &forward, uint32_t warp) {
    uint32_t size = forward.job.batch.size, features = forward.job.feature_count, tiles = forward.tiling.tiles;
    if (warp >= forward.warps)
        return {};
    uint32_t total = forward.cost_before(forward.job.bags);
    auto first_warp = [&](uint32_t feature, uint32_t cost) {
        return min(__float2uint_rz((float)cost * ((float)tiles * rough_reciprocal(total))), tiles) + feature;
    };
    auto first_warp_of = [&](uint32_t feature) { return first_warp(feature, forward.cost_before(feature * size)); };
    uint32_t guess = (uint32_t)((float)warp * forward.features_per_warp);
    uint32_t first = min(guess - min(guess, WARP / 2), features - min(features, WARP - 1));
    uint32_t probe = min(first + lane_id(), features), cost = forward.cost_before(probe * size);
    if (forward.first_feature > 0) {
        warp += first_warp_of(forward.first_feature);
        warp = min(warp, warp - forward.warps);
    }
    uint32_t start = first_warp(probe, cost), held = __popc(__ballot_sync(ALL_LANES, start <= warp));
    if (held % WARP == 0) {
        first = find_last(0, features, [&](uint32_t feature) { return first_warp_of(feature) <= warp; });
        probe = first + lane_id() % 2;
        cost = forward.cost_before(probe * size);
        start = first_warp(probe, cost);
        held = 1;
    }
    uint32_t feature = first + held - 1;
    uint32_t low = __shfl_sync(ALL_LANES, cost, held - 1), high = __shfl_sync(ALL_LANES, cost, held);
    uint32_t begin = __shfl_sync(ALL_LANES, start, held - 1), end = __shfl_sync(ALL_LANES, start, held);
    if (warp < begin || warp >= end || high < low || feature >= features)
        return {};
    uint32_t index = warp - begin, count = end - begin, span = high - low;
    float share = rough_reciprocal(count);
    uint32_t per_bag = __float2uint_rn((float)span * forward.per_sample), length = per_bag - forward.tiling.bag_cost;
    if (forward.job.pooled && (uint64_t)per_bag * size == span && length - 1 < PIECE) {
        uint32_t bags = __float2uint_rn((float)size * share);
        bags += bags * count < size;
        uint32_t sample = min(index * bags, size), next = index + 1 == count ? size : min(sample + bags, size);
        return {feature, feature * size + sample, low + sample * per_bag, low + next * per_bag, length};
    }
    auto cost_at = [&](uint32_t tile) { return low + min(__float2uint_rz((float)tile * ((float)span * share)), span); };
    uint32_t sample = min(__float2uint_rz((float)index * share * (float)size - 1), size);
    return {feature, feature * size + sample, cost_at(index), index + 1 == count ? high : cost_at(index + 1), 0};
}

} // namespace eb
