/* A warp goes through a tile of pooled bags in passes, each of as many bags as its stage holds. A bag of more than
 * PIECE ids is cut into pieces, which belong to the tiles that they start in, and each has a pass of its own.
 *
 * Within a pass, a team of lanes takes one chunk of a bag at a time. Usually each team has a bag of its own. Where
 * there are fewer bags than teams, neighbouring teams take a bag's chunks in turn. With two teams, and a letter for
 * each bag:
 *
 *     team 0    a0 a1   c0 c2
 *     team 1    b0      c1 c3
 */
#pragma once

#include "kernels/cuda/forward/stage.cuh"

namespace eb {

/* Where a piece leaves its result. In PIECE neighbouring positions, at most one long bag starts and one goes on. */
__device__ __forceinline__ uint32_t slot_of_piece(uint32_t bag_start, uint32_t piece) {
    return 2 * (bag_start / PIECE + piece) + (piece == 0);
}

/* One bag of a pass. */
struct StagedBag {
    static constexpr uint32_t BITS = 9, MASK = (1U << BITS) - 1;
    static_assert(STAGED_IDS <= MASK && PIECE <= STAGED_IDS);
    uint32_t word;

    static __device__ StagedBag of(uint32_t begin, uint32_t end, uint32_t sample) {
        return {begin + (end << BITS) + (sample << 2 * BITS)};
    }
    static __device__ StagedBag at(const Stage &stage, uint32_t index) {
        uint32_t step = stage.pass.step;
        return {step ? (step & MASK << BITS) + index * step : stage.list[index]};
    }
    /* Its entries of the stage. */
    __device__ uint32_t begin() const {
        return word & MASK;
    }
    __device__ uint32_t end() const {
        return word >> BITS & MASK;
    }
    /* From the pass's first. */
    __device__ uint32_t sample() const {
        return word >> 2 * BITS;
    }
};

/* A whole warp takes as many bags of the tile's length as the stage holds, or none if the offsets show another length.
 * They need no list, so short ones can be far more than 32. */
__device__ __forceinline__ PassBags take_even_bags(const ForwardJob &forward, Tile &tile) {
    uint32_t length = tile.length, per_bag = length + forward.tiling.bag_cost, lane = own_lane();
    uint32_t count = min(small_quotient(tile.to - tile.from, per_bag), small_quotient(STAGED_IDS, length));
    uint32_t position = tile.from - tile.bag * forward.tiling.bag_cost;
    const eb_batch &batch = forward.job.batch;
    if (CHUNK * lane < count * length)
        prefetch(advance(static_cast<const char *>(batch.indices), position + CHUNK * lane, forward.id_bytes));
    auto differs = [&](uint32_t index) {
        index = min(index, count);
        return forward.offset(tile.bag + index) != position + index * length;
    };
    bool is_uneven = count < WARP && differs(lane);
#pragma unroll 1
    for (uint32_t index = lane; count >= WARP && index - lane <= count; index += 3 * WARP)
        is_uneven |= differs(index) | differs(index + WARP) | differs(index + 2 * WARP);
    if (__any_sync(ALL_LANES, is_uneven)) {
        tile.length = 0;
        return {};
    }
    PassBags bags = {count,          0,          StagedBag::of(length, length, 1).word, EB_NO_ROW, tile.bag, position,
                     count * length, length == 1};
    tile.bag += count;
    tile.from += count * per_bag;
    return bags;
}

/* A whole warp lists the bags of the lanes from `first` on, whose ids are [begin, end). Those that are far longer than
 * the rest would leave the other teams idle, so they come first, and all teams share each. */
__device__ __forceinline__ PassBags list_bags(Stage &stage, uint32_t first_bag, uint32_t first, uint32_t count,
                                              uint32_t begin, uint32_t end, uint32_t slot) {
    uint32_t lane = own_lane(), index = lane - first, below = (1U << lane) - 1, length = end - begin;
    uint32_t position = __shfl_sync(ALL_LANES, begin, first);
    uint32_t ids = __shfl_sync(ALL_LANES, end, first + count - 1) - position;
    bool is_long = index < count && length > CHUNK && length * count > 2 * ids;
    uint32_t longs = __ballot_sync(ALL_LANES, is_long);
    if (index < count)
        stage.list[is_long ? __popc(longs & below) : index + __popc(longs & ~below)] =
            StagedBag::of(begin - position, end - position, index).word;
    return {count,     (uint32_t)__popc(longs),
            0,         __shfl_sync(ALL_LANES, slot, first),
            first_bag, position,
            ids,       __all_sync(ALL_LANES, index >= count || length == 1) != 0};
}

/* A whole warp reads 32 bags, one to a lane, and takes as many of them as the stage holds, or one piece. If the tile's
 * first bag is not among them, it takes none and searches for that. */
__device__ __forceinline__ PassBags take_any_bags(const ForwardJob &forward, Stage &stage, Tile &tile) {
    uint32_t size = forward.job.batch.size, feature_end = (tile.feature + 1) * size, bag_cost = forward.tiling.bag_cost;
    uint32_t first_bag = tile.bag, bag = min(first_bag + own_lane(), feature_end);
    uint32_t start = forward.offset(bag), end = forward.offset(min(bag + 1, feature_end)),
             cost = start + bag * bag_cost;
    if (__any_sync(ALL_LANES, end < start)) {
        tile.from = tile.to;
        return {};
    }
    uint32_t reached = __ballot_sync(ALL_LANES, cost < tile.from + (own_lane() == 0 ? bag_cost : 1));
    if (reached == 0 || reached == ALL_LANES) {
        tile.bag = find_last(feature_end - size, feature_end,
                             [&](uint32_t probe) { return forward.cost_before(probe) <= tile.from; });
        if (tile.bag == first_bag) // only bad offsets lead back here
            tile.from = tile.to;
        return {};
    }
    uint32_t passed = round_up(tile.from - min(tile.from, cost), PIECE); // the bag's ids in earlier tiles or passes
    bool is_long = end - start > PIECE;
    bool is_due = bag < feature_end && (passed == 0 || passed < end - start) && cost + passed < tile.to;
    uint32_t due = __ballot_sync(ALL_LANES, is_due), longs = __ballot_sync(ALL_LANES, is_due && is_long);
    uint32_t first = __ffs(due) - 1, position = __shfl_sync(ALL_LANES, start + passed, first);
    uint32_t fitting = __ballot_sync(ALL_LANES, is_due && end - position <= STAGED_IDS) & ((longs & -longs) - 1);
    if (due == 0) {
        tile.from = tile.to;
        return {};
    }
    uint32_t count = max(__popc(fitting), 1), last = first + count - 1;
    bool goes_on = end - start > passed + PIECE;
    tile.bag += last + !__shfl_sync(ALL_LANES, goes_on, last);
    tile.from = __shfl_sync(ALL_LANES, goes_on ? cost + passed + PIECE : end + (bag + 1) * bag_cost, last);
    return list_bags(stage, first_bag + first, first, count, start + passed, min(end, start + passed + PIECE),
                     is_long ? slot_of_piece(start, passed / PIECE) : EB_NO_ROW);
}

/* A whole warp calls body(feature, bags) for each pass, once the stage describes that. */
template <class Body>
__device__ __forceinline__ void for_each_pass(const ForwardJob &forward, Stage &stage, Tile tile, Body body) {
#pragma unroll 1
    while (tile.from < tile.to) {
        eb_feature feature = forward.job.features[tile.feature];
        PassBags bags = tile.length ? take_even_bags(forward, tile) : take_any_bags(forward, stage, tile);
        if (bags.count == 0)
            continue;
        if (own_lane() == 0) {
            stage.tile = tile; // the body needs every register
            stage.pass = bags;
        }
        __syncwarp();
        body(feature, bags);
        tile = stage.tile;
        __syncwarp();
    }
}

/* The feature's columns of the forward's output. */
__device__ __forceinline__ PassOutput output_of(const ForwardJob &forward, const Stage &stage,
                                                const eb_feature &feature, uint32_t dim) {
    return {forward.output_at(stage.pass.first_bag - stage.tile.feature * forward.job.batch.size, feature.column), dim,
            (uint16_t)forward.output.dtype, forward.has_aligned_rows && (feature.column | dim) % 4 == 0, NO_DIVISOR};
}

/* A team's part in the next few bags of a pass. */
struct Turn {
    StagedBag bag;
    uint32_t sharers, place; // how many teams share the bag, and which of them this is
    bool is_spare;           // a team that is left over repeats another's loads, which spares it any branch

    /* `done` counts the bags that have had their turn. */
    __device__ Turn(const Stage &stage, uint32_t teams, uint32_t team, uint32_t &done) : sharers(1), place(0) {
        uint32_t bags = done < stage.pass.long_count ? 1 : min(teams, stage.pass.count - done), mine = team;
        if (2 * bags <= teams) {
            sharers = small_quotient(teams, bags);
            mine = small_quotient(team, sharers);
            place = team - mine * sharers;
        }
        bag = StagedBag::at(stage, done + min(mine, bags - 1));
        is_spare = mine >= bags;
        done += bags;
    }

    __device__ uint32_t first_chunk() const {
        return bag.begin() + place * CHUNK;
    }
};

} // namespace eb
