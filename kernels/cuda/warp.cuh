/* What the lanes of a warp do together. All 32 lanes must make each call. */
#pragma once

#include "kernels/cuda/launch.cuh"

namespace eb {

__device__ __forceinline__ unsigned lane_id() {
    return threadIdx.x % WARP;
}

__device__ __forceinline__ unsigned lanes_below() {
    return (1U << lane_id()) - 1;
}

__device__ __forceinline__ uint32_t warp_in_grid() {
    return blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
}

/* A value that all lanes share, in a form that the compiler can see to be shared. It then knows that a branch on the
 * value keeps the warp together, and leaves out the check that it would put before each shuffle and vote. */
__device__ __forceinline__ uint32_t uniform(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* Every lane of a team of `lanes` neighbours gets the team's sum, added in a fixed order. */
template <class T>
__device__ __forceinline__ T team_sum(T value, unsigned lanes) {
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2)
        if (distance < lanes)
            value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

__device__ __forceinline__ uint32_t sum_of_lanes_below(uint32_t value) {
    uint32_t sum = value;
#pragma unroll
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane_id() >= distance ? earlier : 0;
    }
    return sum - value;
}

/* The last index in [low, high) that `holds`, taking for granted that `low` does. In range whatever `holds` says. */
template <class Holds>
__device__ __forceinline__ uint32_t find_last(uint32_t low, uint32_t high, Holds holds) {
    while (high - low > 1) {
        uint32_t step = divide_up(high - low, WARP), probe = low + step * (lane_id() + 1);
        low += step * __popc(__ballot_sync(ALL_LANES, probe < high && holds(probe)));
        high = min(high, low + step);
    }
    return low;
}

/* find_last in [0, count), in a single round of loads when the guess is close. */
template <class Holds>
__device__ __forceinline__ uint32_t find_last_near(uint32_t guess, uint32_t count, Holds holds) {
    uint32_t first = min(guess - min(guess, WARP / 2), count - 1), probe = first + lane_id();
    uint32_t held = __popc(__ballot_sync(ALL_LANES, probe < count && holds(probe)));
    if (held == 0)
        return find_last(0, max(first, 1U), holds);
    return held < WARP ? first + held - 1 : find_last(first + WARP - 1, count, holds);
}

/* Which of `count` ranges, given by their ascending starts, holds `item`. */
__device__ __forceinline__ uint32_t range_of(const uint32_t *starts, uint32_t count, uint32_t item) {
    return find_last(0, count, [&](uint32_t range) { return starts[range] <= item; });
}

} // namespace eb
