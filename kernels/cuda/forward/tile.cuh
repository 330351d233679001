/* A warp finds its tile, which is a part of one feature. Bag b starts at cost offsets[b] + b * bag_cost. Each feature
 * gets tiles in proportion to its cost, and cuts that cost evenly among them.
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

struct Tile {
    uint32_t feature;
    uint32_t from, to; // costs
    float place;       // of `from` in the feature, from 0 to 1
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
    if (forward.first_feature > 0) {
        warp += first_warp_of(forward.first_feature);
        warp = min(warp, warp - forward.warps);
    }
    uint32_t guess = (uint32_t)((float)warp * forward.features_per_warp);
    uint32_t first = min(guess - min(guess, WARP / 2), features - min(features, WARP - 1));
    uint32_t probe = min(first + lane_id(), features), cost = forward.cost_before(probe * size);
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
    float share = rough_reciprocal(end - begin), step = (float)(high - low) * share;
    auto cost_at = [&](uint32_t of) { return low + min(__float2uint_rz((float)(of - begin) * step), high - low); };
    return {feature, cost_at(warp), warp + 1 == end ? high : cost_at(warp + 1), (float)(warp - begin) * share};
}

} // namespace eb
