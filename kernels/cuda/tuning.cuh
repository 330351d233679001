/* How many threads share a row. The size of each stage's tiles is in that stage's folder, in the files named *_tiling.
 * Whatever shapes the order of a sum depends only on the tables' dims, types and rules, the batch's contents and the
 * kind of device: never on a lookup's limits, the size of the id buffer or a placement. */
#pragma once

#include "kernels/cuda/launch.cuh"

#include <algorithm>

namespace eb {

/* The power of two of lanes that share a row, each holding `elements`, itself a power of two. */
__host__ __device__ inline uint32_t lanes_for(uint32_t dim, uint32_t elements) {
    return dim <= elements             ? 1
           : dim > elements * WARP / 2 ? WARP
                                       : 1U << (bit_width(dim - 1) + 1 - bit_width(elements));
}

/* ---- Summing by row ---- */

constexpr uint32_t SUM_BLOCKS_PER_SM = 4;
constexpr uint32_t SUM_ROWS_IN_FLIGHT = 4;
constexpr uint32_t SUM_MAX_TILE = 1024;
constexpr uint32_t SUM_MIN_STRETCH = 4;
constexpr uint32_t ONE_QUAD_MAX_DIM = 16; // past 64 bytes of gradient, two quads to a lane pay: half the work per row
constexpr uint32_t WARP_MAX_DIM = 8 * WARP, BLOCK_MAX_DIM = 8 * BLOCK;

/* Rows that no team can hold in its registers pass through memory, a warp to a row. */
__host__ __device__ inline bool is_streamed(const eb_table &table) {
    return table.dim > BLOCK_MAX_DIM || table.dtype == EB_F64;
}

/* The threads of the team that holds a row of this dim: a power of two, from 1 to BLOCK. */
__host__ __device__ inline uint32_t team_lanes(uint32_t dim) {
    return dim <= ONE_QUAD_MAX_DIM ? lanes_for(dim, 4) : 1U << (bit_width(dim - 1) - 3);
}

/* A block's tile gives each of its teams one stretch. A streamed tile is one stretch, as if its team were the block. */
__host__ __device__ inline uint32_t tile_lanes(const eb_table &table) {
    return is_streamed(table) ? BLOCK : team_lanes(table.dim);
}

inline uint32_t most_tile_lanes(const eb_lookup &lookup) {
    return lookup.has_f64 || lookup.max_dim > BLOCK_MAX_DIM ? BLOCK : team_lanes(lookup.max_dim);
}

/* ---- One occurrence at a time ---- */

/* Fewer than a warp's width when that is the only way to occupy the device. */
inline uint32_t occurrences_per_warp(const eb_lookup &lookup, uint32_t ids) {
    uint32_t count = WARP / lanes_for(lookup.max_dim, 4);
    while (count < WARP && ids / count > (uint32_t)lookup.model->device.processors * 32)
        count *= 2;
    return count;
}

} // namespace eb
