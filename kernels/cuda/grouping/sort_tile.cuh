/* One stable counting pass over a tile of occurrences, by a whole block. A warp owns 512 consecutive items, a lane
 * every 32nd of them, and a thread four neighbouring bins. A small tile leaves the later warps without items, so every
 * warp that has any runs the same straight code: a jump to code that has not run lately costs as much as a load.
 *
 * Four neighbouring warps are a party, and take turns at one table of counts. Each item adds one to its digit's bin,
 * and the count that it found there is its rank among the party's items of that bin. So the ranks follow the order of
 * the items, whatever the timing. A table for each warp would take too long to add up, and one for the whole block
 * would be slow where many items have one digit. */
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

constexpr uint32_t PARTY_WARPS = 4;
static_assert(SORT_THREADS / WARP == 4 * PARTY_WARPS, "two tables of counts, with a party in each half of a word");

struct SortMemory {
    Bins tables[2]; // the parties' counts of each bin, and then where their items start in the ordered tile
    Bins next;      // where in the segment each bin's next item goes
    uint32_t of_warps[SORT_THREADS / WARP];  // for starts_of
    Sorted items[SORT_THREADS * SORT_ITEMS]; // last: a smaller tile allocates less of it

    /* Once a tile is ordered. */
    __device__ uint32_t start_of(uint32_t bin) {
        return tables[0][bin] & 0xffffU;
    }
    /* Takes the second table's place once a tile is ordered: how far each bin's items move, from there to the segment.
     */
    __device__ Bins &shifts() {
        return tables[1];
    }
};

/* This warp's table of counts. */
struct PartyCounts {
    Bins &words;
    uint32_t shift; // of the party's half of each word

    explicit __device__ PartyCounts(SortMemory &memory)
        : words(memory.tables[threadIdx.x / WARP / PARTY_WARPS / 2]), shift(threadIdx.x / WARP / PARTY_WARPS % 2 * 16) {
    }

    __device__ uint32_t own_half(uint32_t word) const {
        return word >> shift & 0xffffU;
    }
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

/* The whole block: runs `body` in each warp that has items, one warp of a party after another. Barriers for just two
 * warps are no quicker, and compute-sanitizer then reports races across the block's own barriers. */
template <class Body>
__device__ __forceinline__ void in_turn(const SortTile &tile, Body body) {
    uint32_t own = tile.has_warp() ? tile.warp_start() / SORT_WARP_ITEMS % PARTY_WARPS : PARTY_WARPS;
#pragma unroll
    for (uint32_t turn = 0; turn < PARTY_WARPS && turn * SORT_WARP_ITEMS < tile.count; turn++) {
        if (turn == own)
            body();
        __syncthreads();
    }
}

/* Both forms of rank_items are for the whole block. They leave each rank in the party's half of its word. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
/* These cards serve the lanes that add to one word of shared memory in the order of the lanes. That makes ranking
 * several times cheaper than the votes below. CUDA does not promise that order, so the sums check the sort's result. */
__device__ __forceinline__ void rank_items(PartyCounts counts, const SortTile &tile, Digit digit, Items &ranks) {
    if (tile.has_warp())
        each_item([&](uint32_t i) {
            ranks[i] = (uint32_t)__cvta_generic_to_shared(&counts.words[digit.of(tile.rows[i])]);
            asm volatile("" : "+r"(ranks[i])); // worked out before the turn, which the other warps wait for
        });
    in_turn(tile, [&] {
        each_item([&](uint32_t i) {
            asm volatile("atom.shared.add.u32 %0, [%0], %1;" : "+r"(ranks[i]) : "r"(1U << counts.shift) : "memory");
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
__device__ __forceinline__ void rank_items(PartyCounts counts, const SortTile &tile, Digit digit, Items &ranks) {
    if (tile.has_warp())
        each_item([&](uint32_t i) {
            uint32_t same = lanes_with_same(digit.of(tile.rows[i]));
            ranks[i] = __popc(same) | (__ffs(same) - 1) << 8 | __popc(same & lanes_below()) << 16;
        });
    in_turn(tile, [&] {
        each_item([&](uint32_t i) {
            if (ranks[i] >> 16 == 0)
                ranks[i] |= counts.own_half(
                                atomicAdd(&counts.words[digit.of(tile.rows[i])], (ranks[i] & 0xffU) << counts.shift))
                            << 16;
            __syncwarp();
        });
    });
    if (tile.has_warp())
        each_item([&](uint32_t i) {
            uint32_t lowest = ranks[i] >> 8 & 0xffU, before = __shfl_sync(ALL_LANES, ranks[i] >> 16, lowest);
            ranks[i] = (before + (lowest == lane_id() ? 0 : ranks[i] >> 16)) << counts.shift;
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

/* The whole block: turns the parties' counts into the places where their items start. No half of a word overflows. */
__device__ __forceinline__ void place_parties(SortMemory &memory) {
    BinQuad first = memory.tables[0].own(), second = memory.tables[1].own(), counts;
#pragma unroll
    for (int i = 0; i < 4; i++)
        counts.at[i] = (first.at[i] + second.at[i]) * 0x10001U >> 16;
    BinQuad starts = starts_of(memory, counts);
    first = memory.tables[0].own(); // again, as the tile leaves no registers to keep them in
    second = memory.tables[1].own();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t halfway = starts.at[i] + (first.at[i] * 0x10001U >> 16);
        first.at[i] = starts.at[i] * 0x10001U + (first.at[i] << 16);
        second.at[i] = halfway * 0x10001U + (second.at[i] << 16);
    }
    memory.tables[0].own() = first;
    memory.tables[1].own() = second;
}

/* Puts the tile into `memory.items`, in the order of `digit`. No thread may still be using the tables. It ends with a
 * barrier. */
__device__ __forceinline__ void order_tile(SortMemory &memory, const SortTile &tile, Digit digit) {
    memory.tables[0].own() = memory.tables[1].own() = {};
    __syncthreads();
    Items ranks = {};
    PartyCounts counts(memory);
    rank_items(counts, tile, digit, ranks);
    uint32_t pairs[SORT_ITEMS / 2]; // two 16-bit ranks to a word, which frees registers for place_parties
#pragma unroll
    for (uint32_t i = 0; i < SORT_ITEMS; i += 2)
        pairs[i / 2] = __byte_perm(ranks[i], ranks[i + 1], counts.shift ? 0x7632 : 0x5410);
    place_parties(memory);
    __syncthreads();
    if (tile.has_warp()) {
        PartyCounts starts(memory);
        each_item([&](uint32_t i) {
            ranks[i] = starts.own_half(starts.words[digit.of(tile.rows[i])]) + (pairs[i / 2] >> i % 2 * 16 & 0xffffU);
        });
        each_item([&](uint32_t i) { memory.items[ranks[i]] = {tile.rows[i], tile.sources[i]}; });
    }
    __syncthreads();
}

} // namespace eb
