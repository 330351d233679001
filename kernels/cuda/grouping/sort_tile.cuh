/* One stable counting pass over a tile of occurrences, by a whole block. A warp owns 512 consecutive items, a lane
 * every 32nd of them, and a thread four neighbouring bins. A small tile leaves the later warps without items, so every
 * warp that has any runs the same straight code: a jump to code that has not run lately costs as much as a load.
 *
 * The warps take turns at one table of counts. Each item adds one to its digit's bin, and the count that it found
 * there is its rank in the bin. So the ranks follow the order of the items, whatever the timing. */
#pragma once

#include "kernels/cuda/grouping/sort_tiling.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/cuda/workspace.cuh"

namespace eb {

using Items = uint32_t[SORT_ITEMS];
using BinQuad = Quad<uint32_t>;
static_assert(SORT_BINS == 4 * SORT_THREADS);

struct Bins {
    BinQuad quads[SORT_THREADS];

    __device__ uint32_t &operator[](uint32_t bin) {
        return quads[0].at[bin];
    }
    __device__ BinQuad &own() {
        return quads[threadIdx.x];
    }
};

struct SortMemory {
    Bins in_tile;                            // each bin's count, and then its start; zero between passes
    Bins next;                               // where in the segment each bin's next item goes
    Bins shifts;                             // how far each bin's items move, from the tile to the segment
    uint32_t of_warps[SORT_THREADS / WARP];  // for starts_of
    Sorted items[SORT_THREADS * SORT_ITEMS]; // last: a smaller tile allocates less of it
};

struct Digit {
    uint32_t shift, bits;

    __device__ uint32_t of(uint32_t row) const {
        return row >> shift & ((1U << bits) - 1);
    }
    __device__ uint32_t bin_quads() const {
        return divide_up(1U << bits, 4);
    }
};

/* A tile in the block's registers. A warp's items past the count have the row EB_NO_ROW, which is last under every
 * digit. */
struct SortTile {
    uint32_t count;
    Items rows, sources;

    static __device__ uint32_t warp_start() {
        return uniform(threadIdx.x / WARP) * SORT_WARP_ITEMS;
    }
    /* Where this thread's item i stands in the tile. */
    static __device__ uint32_t item(uint32_t i) {
        return threadIdx.x / WARP * SORT_WARP_ITEMS + i * WARP + lane_id();
    }
    /* A bit for each of this thread's items that stands before `end`. */
    static __device__ uint32_t items_before(uint32_t end) {
        return (1U << min(divide_up(end - min(end, item(0)), WARP), SORT_ITEMS)) - 1;
    }
    __device__ bool has_warp() const {
        return warp_start() < count;
    }
};

template <class Body>
__device__ __forceinline__ void each_item(Body body) {
#pragma unroll
    for (uint32_t i = 0; i < SORT_ITEMS; i++)
        body(i);
}

/* A barrier for just so many threads. Barrier 0 is the whole block's. */
__device__ __forceinline__ void meet_at([[maybe_unused]] uint32_t barrier, [[maybe_unused]] uint32_t threads) {
#ifdef __CUDA_ARCH__
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
#endif
}

/* Runs `body` in each warp that has items, one warp after another. */
template <class Body>
__device__ __forceinline__ void in_turn(uint32_t count, Body body) {
    uint32_t warp = SortTile::warp_start() / SORT_WARP_ITEMS;
    if (warp > 0)
        meet_at(warp, 2 * WARP);
    body();
    if ((warp + 1) * SORT_WARP_ITEMS < count)
        meet_at(warp + 1, 2 * WARP);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
/* These cards serve the lanes that add to one word of shared memory in the order of the lanes. That makes ranking
 * several times cheaper than the votes below. CUDA does not promise that order, so the sums check the sort's result. */
__device__ __forceinline__ void rank_items(Bins &counts, const SortTile &tile, Digit digit, Items &ranks) {
    each_item([&](uint32_t i) {
        ranks[i] = (uint32_t)__cvta_generic_to_shared(&counts[digit.of(tile.rows[i])]);
        asm volatile("" : "+r"(ranks[i])); // worked out before the turn, which the other warps wait for
    });
    in_turn(tile.count, [&] {
        each_item([&](uint32_t i) {
            asm volatile("atom.shared.add.u32 %0, [%0], %1;" : "+r"(ranks[i]) : "r"(blockDim.y) : "memory");
        });
    });
}
#else
/* A vote for each bit is faster than __match_any_sync, which takes a turn for each distinct value. */
__device__ __forceinline__ uint32_t lanes_with_same(uint32_t digit) {
    uint32_t same = ALL_LANES;
#pragma unroll
    for (uint32_t bit = 0; bit < SORT_DIGIT_BITS; bit++) {
        bool is_set = digit >> bit & 1;
        uint32_t set = __ballot_sync(ALL_LANES, is_set);
        same &= is_set ? set : ~set;
    }
    return same;
}

/* The lowest of the lanes that share a digit adds for them all. Until then a rank's word holds, from its lowest byte
 * up, how many they are, the lowest one's lane, and how many come before this lane. */
__device__ __forceinline__ void rank_items(Bins &counts, const SortTile &tile, Digit digit, Items &ranks) {
    each_item([&](uint32_t i) {
        uint32_t same = lanes_with_same(digit.of(tile.rows[i]));
        ranks[i] = __popc(same) | (__ffs(same) - 1) << 8 | __popc(same & lanes_below()) << 16;
    });
    in_turn(tile.count, [&] {
        each_item([&](uint32_t i) {
            if (ranks[i] >> 16 == 0)
                ranks[i] |= atomicAdd(&counts[digit.of(tile.rows[i])], ranks[i] & 0xffU) << 16;
            __syncwarp();
        });
    });
    each_item([&](uint32_t i) {
        uint32_t lowest = ranks[i] >> 8 & 0xffU, before = __shfl_sync(ALL_LANES, ranks[i] >> 16, lowest);
        ranks[i] = before + (lowest == lane_id() ? 0 : ranks[i] >> 16);
    });
}
#endif

/* The whole block: where each of this thread's bins starts, given their counts. */
__device__ __forceinline__ BinQuad starts_of(SortMemory &memory, BinQuad counts) {
    uint32_t own = counts.at[0] + counts.at[1] + counts.at[2] + counts.at[3], before = sum_of_lanes_below(own);
    if (lane_id() == WARP - 1)
        memory.of_warps[threadIdx.x / WARP] = before + own;
    __syncthreads();
    uint32_t other = threadIdx.x % (SORT_THREADS / WARP);
    BinQuad starts = {before + team_sum(other < threadIdx.x / WARP ? memory.of_warps[other] : 0, SORT_THREADS / WARP)};
#pragma unroll
    for (int i = 1; i < 4; i++)
        starts.at[i] = starts.at[i - 1] + counts.at[i - 1];
    return starts;
}

/* Puts the tile into `memory.items` in the order of `digit`, and leaves each bin's start in `memory.in_tile`. It ends
 * with a barrier. */
__device__ __forceinline__ void order_tile(SortMemory &memory, const SortTile &tile, Digit digit) {
    Items ranks = {};
    bool has_items = tile.has_warp();
    if (has_items)
        rank_items(memory.in_tile, tile, digit, ranks);
    __syncthreads();
    memory.in_tile.own() = starts_of(memory, memory.in_tile.own());
    __syncthreads();
    if (has_items) {
        each_item([&](uint32_t i) { ranks[i] += memory.in_tile[digit.of(tile.rows[i])]; });
        each_item([&](uint32_t i) { memory.items[ranks[i]] = {tile.rows[i], tile.sources[i]}; });
    }
    __syncthreads();
}

} // namespace eb
