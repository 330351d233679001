/* The size of the sums' tiles, which the plan works out for each batch from the counts of its ids. */
#pragma once

#include "kernels/cuda/classes.cuh"

namespace eb {

constexpr uint32_t LEAST_SHARE = 2; // of a tile, for each team

/* What some occurrences ask of the device. Where the update holds state for each element, a multiprocessor has room
 * for three blocks in place of four, and each occurrence counts for that much more. */
struct SumLoad {
    uint32_t ids;
    uint32_t turns; // the tiles that they would fill with one occurrence to a team

    static __host__ __device__ SumLoad of(uint32_t count, uint32_t lanes, bool holds_state) {
        uint32_t ids = holds_state ? count + count / 3 : count;
        return {ids, (uint32_t)divide_up((uint64_t)ids * lanes, BLOCK)};
    }
};

/* How a batch is cut: each team of a block gets about `share` occurrences of a tile, counted in sixteenths. */
struct SumCut {
    uint32_t share;

    /* A power of two, and no longer than a full tile allows. */
    __host__ __device__ uint32_t stretch(uint32_t lanes) const {
        uint32_t length = share <= 16 * SUM_MIN_STRETCH ? SUM_MIN_STRETCH : 1U << (bit_width(share - 1) - 4);
        return length < SUM_MAX_TILE / BLOCK * lanes ? length : SUM_MAX_TILE / BLOCK * lanes;
    }

    /* Whole stretches, at most one for each team. */
    __host__ __device__ uint32_t largest_tile(uint32_t lanes) const {
        uint32_t size = round_up(divide_up(BLOCK / lanes * share, 16), stretch(lanes));
        return size < SUM_MAX_TILE ? size : SUM_MAX_TILE;
    }

    /* A segment's tiles are of one size, as nearly as whole stretches allow. */
    __host__ __device__ uint32_t tile(uint32_t lanes, uint32_t count) const {
        uint32_t largest = largest_tile(lanes);
        return count ? round_up(divide_up(count, divide_up(count, largest)), stretch(lanes)) : largest;
    }
};

struct SumTiling {
    /* A team's share of a tile. A longer one spreads the cost of staging, and a shorter one leaves less of the device
     * idle while the last tiles end, which counts for more when there are few waves. Pooled lookups get less than the
     * full share: a wave then covers fewer tables, so a bag's gradient stays in L2 until all its ids read it. That
     * gains nothing where a few wide tables fill many waves, as a wave then lies within one table anyway. */
    static constexpr uint32_t SHORT_SHARE = 16, POOLED_SHARE = 24, FULL_SHARE = 32, FEW_WAVES = 4, FEW_SEGMENTS = 16;
    /* Folding (backward/sum_folds.cu) costs a launch. That pays if the average table has half a wave of tiles. A batch
     * of many waves hardly feels the cost, and is folded too, as one table may have most of its tiles. */
    static constexpr uint32_t MANY_WAVES = 6;

    uint32_t usual_share, long_share; // the second is for more than a few waves
    uint32_t room;                    // whole tiles in one wave of blocks, as each segment's last tile may be short
    uint32_t folded_turns;            // the least load that is folded
    bool holds_state = false;         // for any of the lookup's tables

    explicit SumTiling(const eb_lookup &lookup) : usual_share(lookup.pooled ? POOLED_SHARE : FULL_SHARE) {
        uint32_t segments = lookup.segment_count;
        long_share = segments <= FEW_SEGMENTS && lookup.max_dim > WARP_MAX_DIM / 2 ? FULL_SHARE : usual_share;
        uint32_t wave = lookup.model->device.processors * lookup.model->device.sum_blocks;
        room = wave - std::min(segments, wave / 2);
        uint32_t wave_turns = room * usual_share;
        folded_turns = wave_turns / 2 * std::min(segments, 2 * MANY_WAVES);
        for (uint32_t i = 0; i < segments; i++)
            holds_state |= has_element_state(lookup.model->host_tables[lookup.host_segments[i].table]);
    }

    __host__ __device__ uint32_t waves_at(SumLoad load, uint32_t share) const {
        uint32_t by_turns = divide_up(load.turns, room * share), by_ids = divide_up(load.ids, room * SUM_MAX_TILE);
        return by_turns > by_ids ? by_turns : by_ids;
    }

    /* The tiles fill their waves evenly, as a last wave that is nearly empty takes as long as a full one. */
    __host__ __device__ SumCut cut(SumLoad load) const {
        uint32_t waves = waves_at(load, usual_share);
        if (waves > 1)
            waves = waves_at(load, waves <= FEW_WAVES ? SHORT_SHARE : long_share);
        uint32_t share = divide_up(16 * divide_up(load.turns, waves ? waves : 1), room);
        return {share > 16 * LEAST_SHARE ? share : 16 * LEAST_SHARE};
    }

    __host__ __device__ bool folds(SumLoad load) const {
        return load.turns >= folded_turns;
    }

    /* These two hold for any batch of up to `ids` in this many features, whose teams have up to `lanes`. */
    SumLoad most_load(uint32_t ids, uint32_t lanes, uint32_t features) const {
        SumLoad most = SumLoad::of(ids, lanes, holds_state);
        return {most.ids, most.turns + features};
    }

    uint32_t most_tiles(uint32_t ids, uint32_t lanes, uint32_t features) const {
        SumLoad most = most_load(ids, lanes, features);
        uint32_t few = std::min(waves_at(most, SHORT_SHARE), divide_up(FEW_WAVES * usual_share, SHORT_SHARE));
        uint32_t waves = std::max(waves_at(most, usual_share), few);
        uint32_t in_waves = room * waves + ids / SUM_MAX_TILE;
        return std::min(in_waves, ids / SumCut{16 * LEAST_SHARE}.largest_tile(lanes)) + std::min(features, ids);
    }
};

} // namespace eb
