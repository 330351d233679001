/* How a forward's work is cut. Only CHUNK, PIECE and JOIN_WIDTH shape the order of a sum (see pool.cu). */
#pragma once

#include "kernels/cuda/tuning.cuh"

namespace eb {

constexpr uint32_t CHUNK = 8;        // ids whose rows a team loads at once
constexpr uint32_t PIECE = 256;      // the most ids of one bag that one warp adds
constexpr uint32_t JOIN_WIDTH = 32;  // the most partial results that one warp adds
constexpr uint32_t STAGED_IDS = 256; // the most that a warp has in hand
constexpr uint32_t FORWARD_WARPS = 2, FORWARD_BLOCKS_PER_SM = 32 / FORWARD_WARPS;

/* For the partial results of a batch of up to this many ids: see slot_of_piece. */
__host__ __device__ inline uint32_t piece_slots(uint32_t ids) {
    return 2 * divide_up(ids, PIECE);
}

struct ForwardTiling {
    static constexpr uint32_t FEW_WAVES = 4, WIDE_TILE_ROUNDS = 10;

    uint32_t tiles;    // each feature has one more than its share of these
    uint32_t bag_cost; // an id costs 1
    uint32_t slabs;    // warps that share a tile's columns

    /* A small batch gets tiles of one round of loads, which end soonest. A large one gets tiles that about fill the
     * stage, as each costs some hundred instructions to find. In between, a few waves of warps are filled evenly,
     * since a last wave that is nearly empty takes as long as a full one. */
    ForwardTiling(const eb_lookup &lookup, const eb_batch &batch, bool beside_sort) {
        const eb_device &device = lookup.model->device;
        uint32_t features = lookup.feature_count, ids = batch.index_count, bags = features * batch.size;
        Widths widths(lookup);
        bag_cost = lookup.pooled ? std::clamp((UINT32_MAX - PIECE - ids) / std::max(bags, 1U), 1U, CHUNK) : 0;
        Costs costs =
            lookup.pooled ? pooled_costs(widths.mean, divide_up(ids, std::max(bags, 1U))) : unpooled_costs(widths.mean);
        uint32_t cost = ids + bags * bag_cost, fewest = cost / costs.most + 1;
        uint32_t wave = device.processors * device.pool_blocks * FORWARD_WARPS;
        uint32_t waves = divide_up(fewest + features + 1, wave);
        if (beside_sort && fewest > wave / 2) // half of a single wave would start late, and end as much later
            waves = std::max(waves, 2U);
        /* Tiles have about the same number of ids whatever their rows' width, so those of the widest rows would end
         * long after the rest. More waves make the tiles smaller. `rounds` counts a widest tile's loads in one wave. */
        if (lookup.pooled && widths.most / 2 > widths.least) {
            uint64_t rounds = (uint64_t)cost * widths.most / (CHUNK * WARP) / wave;
            waves = std::max(waves, (uint32_t)std::min<uint64_t>(rounds / WIDE_TILE_ROUNDS, FEW_WAVES));
        }
        tiles = std::min(waves <= FEW_WAVES ? waves * wave - features - 1 : fewest, cost / costs.least);
        if (lookup.pooled)
            tiles = std::min(tiles, bags + ids / PIECE);
        slabs = lookup.pooled ? std::clamp(wave / (tiles + 1), 1U, divide_up(widths.most, WARP)) : 1;
    }

  private:
    /* Of the features' rows, in what one lane loads. */
    struct Widths {
        uint32_t mean, least = UINT32_MAX, most = 1;

        explicit Widths(const eb_lookup &lookup) {
            uint64_t total = 0;
            for (uint32_t i = 0; i < lookup.feature_count; i++) {
                const eb_table &table = lookup.model->host_tables[lookup.host_features[i].table];
                uint32_t lanes = divide_up(table.dim, lookup.pooled ? 16 / eb_dtype_size(table.dtype) : 4);
                total += lanes;
                least = std::min(least, lanes);
                most = std::max(most, lanes);
            }
            mean = std::max<uint32_t>(total / std::max(lookup.feature_count, 1U), 1);
        }
    };

    /* Of one tile. */
    struct Costs {
        uint32_t least, most;
    };

    /* Short bags of narrow rows go many to a round of loads, so a tile takes as many as the stage holds. */
    static Costs pooled_costs(uint32_t width, uint32_t mean_length) {
        constexpr uint32_t ROUNDS = 16, IDS = STAGED_IDS - 2 * CHUNK;
        uint32_t teams = std::max(WARP / width, 1U), slabs = divide_up(width, WARP),
                 length = std::clamp(mean_length, 1U, PIECE);
        if (2 * length > IDS)
            return {teams * CHUNK, length + CHUNK};
        uint32_t bags = std::min(IDS / length, ROUNDS * teams / slabs / divide_up(length, CHUNK));
        return {teams * CHUNK, std::max(std::max(bags, 1U) * (length + CHUNK), STAGED_IDS / slabs)};
    }

    static Costs unpooled_costs(uint32_t width) {
        return {std::max(4 * WARP / width, 1U), std::clamp(12 * WARP / width, 1U, STAGED_IDS)};
    }
};

} // namespace eb
