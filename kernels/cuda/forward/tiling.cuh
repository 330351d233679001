/* How a forward's work is cut. Only CHUNK, PIECE and JOIN_WIDTH shape the order of a sum (see pool.cu). */
#pragma once

#include "kernels/cuda/tuning.cuh"

namespace eb {

constexpr uint32_t CHUNK = 8;        // ids whose rows a team loads at once
constexpr uint32_t PIECE = 256;      // the most ids of one bag that one warp adds
constexpr uint32_t JOIN_WIDTH = 32;  // the most partial results that one warp adds
constexpr uint32_t STAGED_IDS = 256; // the most that a warp has in hand
constexpr uint32_t FORWARD_WARPS = 4, FORWARD_BLOCKS_PER_SM = 8;

/* For the partial results of a batch of up to this many ids: see slot_of_piece. */
__host__ __device__ inline uint32_t piece_slots(uint32_t ids) {
    return 2 * divide_up(ids, PIECE);
}

struct ForwardTiling {
    static constexpr uint32_t FEW_WAVES = 4;

    uint32_t tiles;    // each feature has one more than its share of these
    uint32_t bag_cost; // an id costs 1
    uint32_t slabs;    // warps that share a tile's columns

    /* A small batch gets tiles of one round of loads, which end soonest. A large one gets tiles that about fill the
     * stage, as each costs some hundred instructions to find. In between, a few waves of warps are filled evenly,
     * since a last wave that is nearly empty takes as long as a full one. */
    ForwardTiling(const eb_lookup &lookup, const eb_batch &batch) {
        const eb_device &device = lookup.model->device;
        uint32_t features = lookup.feature_count, ids = batch.index_count, bags = features * batch.size;
        uint64_t all_vectors = 0;
        uint32_t widest = 1;
        for (uint32_t i = 0; i < features; i++) {
            const eb_table &table = lookup.model->host_tables[lookup.host_features[i].table];
            uint32_t vectors = divide_up(table.dim, lookup.pooled ? 16 / eb_dtype_size(table.dtype) : 4);
            all_vectors += vectors;
            widest = std::max(widest, vectors);
        }
        uint32_t vectors = std::max<uint32_t>(all_vectors / std::max(features, 1U), 1);
        uint32_t least = lookup.pooled ? std::max(WARP / vectors, 1U) * CHUNK : std::max(4 * WARP / vectors, 1U);
        uint32_t most = lookup.pooled ? STAGED_IDS / std::min(divide_up(vectors, WARP), WARP)
                                      : std::clamp(24 * WARP / vectors, 1U, STAGED_IDS);

        bag_cost = lookup.pooled ? std::min(CHUNK, (UINT32_MAX - ids) / std::max(bags, 1U)) : 0;
        uint32_t cost = ids + bags * bag_cost, wave = device.processors * device.pool_blocks * FORWARD_WARPS;
        uint32_t fewest = cost / most + 1, waves = divide_up(fewest + features + 1, wave);
        tiles = std::min(waves <= FEW_WAVES ? waves * wave - features - 1 : fewest, cost / least);
        if (lookup.pooled)
            tiles = std::min(tiles, bags + ids / PIECE);
        slabs = lookup.pooled ? std::clamp(wave / (tiles + 1), 1U, divide_up(widest, WARP)) : 1;
    }
};

} // namespace eb
