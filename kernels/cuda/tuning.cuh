/* How work is cut up. Whatever shapes the order of a sum depends only on the tables' dims and types, the batch's
 * contents and the kind of device: never on a lookup's limits, the size of the id buffer or a placement. */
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

/* ---- Pooling: tiles of equal cost, where an id costs 1 ---- */

constexpr uint32_t POOL_BLOCKS_PER_SM = 4;
constexpr uint32_t POOL_ROWS_IN_FLIGHT = 8;
constexpr uint32_t POOL_MIN_TILE = 128;
constexpr uint32_t POOL_MAX_TILE = 1024;
constexpr uint32_t POOL_UNCUT_BAG = 256; // a bag up to this long stays in the tile where it starts

/* A lane group's ids, in whole windows of loads. */
__device__ inline uint32_t pool_stretch(uint32_t ids, uint32_t lanes) {
    uint32_t even = divide_up(ids * lanes, BLOCK);
    return even <= POOL_ROWS_IN_FLIGHT / 2 ? POOL_ROWS_IN_FLIGHT / 2 : round_up(even, POOL_ROWS_IN_FLIGHT);
}

struct PoolTiling {
    uint32_t wave, max_tile, bag_cost;

    /* A tile takes its features one after another, so small batches make bags dear: a feature then fills a tile. */
    PoolTiling(const eb_lookup &lookup, uint32_t batch_size)
        : wave(lookup.model->device.processors * POOL_BLOCKS_PER_SM),
          max_tile(lookup.max_dim > 256 ? POOL_MAX_TILE / 4 : POOL_MAX_TILE),
          bag_cost(std::max(POOL_MIN_TILE / std::max(batch_size, 1U), 1U)) {
        /* A power of two of tiles to a feature, so that features of equal cost share none. */
        if (lookup.feature_count <= wave)
            wave = lookup.feature_count << (bit_width(wave / lookup.feature_count) - 1);
    }

    __device__ uint32_t tile_cost(uint32_t total_cost) const {
        return min(max(divide_up(total_cost, wave), POOL_MIN_TILE), max_tile);
    }

    uint32_t most_tiles(uint32_t total_cost) const {
        return std::max(std::min(wave, divide_up(total_cost, POOL_MIN_TILE)), divide_up(total_cost, max_tile));
    }
};

/* ---- Grouping ---- */

constexpr uint32_t SORT_THREADS = 512;
constexpr uint32_t SORT_MAX_ITEMS = 16; // per thread
constexpr uint32_t SORT_DIGIT_BITS = 10;
constexpr uint32_t SORT_BINS = 1U << SORT_DIGIT_BITS;
constexpr uint32_t SORT_MAX_PASSES = 4;

constexpr uint32_t SORT_MIN_TILE = 4 * SORT_THREADS;

/* Two blocks fill an SM. Beside a forward, one leaves it half: they are bound by different things. */
inline uint32_t sort_blocks(const eb_device &device, bool beside_forward) {
    return device.processors * (beside_forward ? 1 : 2);
}

/* A short forward holds every SM until it ends, so a sort beside it must start first. A long one soon makes room. */
inline bool sorts_first(const eb_device &device, uint32_t ids) {
    return ids <= device.processors * SORT_THREADS * SORT_MAX_ITEMS;
}

/* A sort's result does not depend on any of this. */
struct SortTiling {
    uint32_t lone_items; // the most in a tile: half as many where a block's shared memory is small, as on sm_75
    uint32_t most_blocks;

    explicit SortTiling(const eb_device &device)
        : lone_items(SORT_THREADS * (device.shared_bytes >= 80 * 1024 ? SORT_MAX_ITEMS : SORT_MAX_ITEMS / 2)),
          most_blocks(sort_blocks(device, false)) {}

    /* Of a segment with several: small enough to occupy the blocks, unless most segments are likely to fit one. */
    uint32_t tile_items(uint32_t ids, uint32_t segments, uint32_t blocks) const {
        if (ids / segments <= lone_items)
            return lone_items;
        return std::clamp(round_up(divide_up(ids, blocks), SORT_THREADS), SORT_MIN_TILE, lone_items);
    }

    /* For any batch of up to `ids`. Only a segment's last tile can be short. */
    uint32_t most_tiles(uint32_t ids) const {
        uint32_t full_tiles = divide_up(ids, lone_items);
        return std::max(std::min(divide_up(ids, SORT_MIN_TILE), most_blocks), full_tiles) + full_tiles;
    }
};

/* ---- Summing by row: a narrow row fits a lane group's registers, and a wide one passes through memory ---- */

constexpr uint32_t SUM_BLOCKS_PER_SM = 4, SEAM_BLOCKS_PER_SM = 3;
constexpr uint32_t SUM_ROWS_IN_FLIGHT = 4;
constexpr uint32_t SUM_MAX_TILE = 1024;
constexpr uint32_t SUM_MIN_STRETCH = 4;
constexpr uint32_t SUM_MIN_FIXED_DIM = 8;
constexpr uint32_t NARROW_MAX_DIM = 256;

enum RowKind { NARROW, WIDE, ROW_KINDS };

__host__ __device__ inline RowKind row_kind(const eb_table &table) {
    return table.dim > NARROW_MAX_DIM || table.dtype == EB_F64 ? WIDE : NARROW;
}

/* Two quads to a lane halve the work per row, which pays once a row is more than 64 bytes of gradient. */
__host__ __device__ constexpr uint32_t sum_quads(uint32_t dim) {
    return dim <= 16 ? 1 : 2;
}

__host__ __device__ inline uint32_t sum_lanes(uint32_t dim) {
    return lanes_for(dim, 4 * sum_quads(dim));
}

/* A block's share of narrow rows, or a warp's of wide ones, when a lane group takes `stretch` occurrences. */
__host__ __device__ inline uint32_t sum_tile(RowKind kind, uint32_t dim, uint32_t stretch) {
    uint32_t tile = kind == WIDE ? stretch : BLOCK / sum_lanes(dim) * stretch;
    return tile < SUM_MAX_TILE ? tile : SUM_MAX_TILE;
}

struct SumTiling {
    uint32_t wave, max_dim;

    explicit SumTiling(const eb_lookup &lookup)
        : wave(lookup.model->device.processors * SUM_BLOCKS_PER_SM), max_dim(lookup.max_dim) {}

    /* The shortest that gets a batch done in one wave of blocks, up to a warp's width. */
    __host__ __device__ uint32_t stretch(uint32_t ids) const {
        uint32_t length = SUM_MIN_STRETCH;
        while (length < WARP && ids > wave * sum_tile(NARROW, max_dim, length))
            length *= 2;
        return length;
    }

    /* For any batch of up to `ids`. Fewer ids can make more tiles, but only while they fit one wave. */
    uint32_t most_tiles(RowKind kind, uint32_t ids, uint32_t segments) const {
        uint32_t in_wave = kind == WIDE ? wave * (BLOCK / sum_lanes(max_dim)) : wave;
        return std::max(std::min(in_wave, ids / sum_tile(kind, max_dim, SUM_MIN_STRETCH)),
                        ids / sum_tile(kind, max_dim, stretch(ids))) +
               std::min(segments, ids);
    }
};

/* ---- One occurrence at a time ---- */

/* Fewer than a warp's width when that is the only way to occupy the device. */
inline uint32_t occurrences_per_warp(const eb_lookup &lookup, uint32_t ids) {
    uint32_t count = WARP / lanes_for(lookup.max_dim, 4);
    while (count < WARP && ids / count > (uint32_t)lookup.model->device.processors * 32)
        count *= 2;
    return count;
}

} // namespace eb
