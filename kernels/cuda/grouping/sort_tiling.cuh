/* The sizes of the sort's tiles and chunks, and of its grid. A sort's result depends on none of them. */
#pragma once

#include "kernels/cuda/launch.cuh"

namespace eb {

constexpr uint32_t SORT_THREADS = 512;
constexpr uint32_t SORT_ITEMS = 16; // per thread
constexpr uint32_t SORT_WARP_ITEMS = WARP * SORT_ITEMS;
constexpr uint32_t SORT_DIGIT_BITS = 11;
constexpr uint32_t SORT_BINS = 1U << SORT_DIGIT_BITS;

/* A tile is what a block orders in its shared memory at one time. A whole one takes 96 KB, which every card from
 * sm_80 on has. With the code for sm_75 it is half as large, on whichever card that code runs. */
inline uint32_t sort_tile_items(const eb_device &device) {
    return SORT_THREADS * (device.capability >= 80 ? SORT_ITEMS : SORT_ITEMS / 2);
}

/* One for each multiprocessor ends the sort soonest. But beside a long forward, both end sooner if the forward has some
 * multiprocessors to itself. */
inline uint32_t sort_blocks(const eb_device &device, uint32_t ids, bool beside_forward) {
    bool is_long = ids > device.processors * sort_tile_items(device);
    return beside_forward && is_long ? divide_up(5 * device.processors, 6) : device.processors;
}

/* A segment of more than one tile is cut into chunks, and a block takes one chunk at a time. Every chunk reads the
 * counts of all the others in its segment, which is why their number is limited. */
struct SortTiling {
    static constexpr uint32_t LEAST_CHUNK = 4096, USUAL_CHUNK = 16384, FEW_CHUNKS = 32;

    uint32_t tile_items, chunk_items, most_chunks;

    /* Small chunks occupy more blocks, and large ones have less to set up. */
    SortTiling(const eb_device &device, uint32_t ids, uint32_t blocks)
        : tile_items(sort_tile_items(device)),
          chunk_items(std::clamp(divide_up(ids, blocks), LEAST_CHUNK, USUAL_CHUNK)), most_chunks(device.processors) {}

    /* None for a segment that fits one tile. Chunks of one tile share out best among the blocks, while they are few. */
    __device__ uint32_t chunks_of(uint32_t count) const {
        uint32_t tiles = divide_up(count, tile_items);
        return tiles > 1 ? min(max(divide_up(count, chunk_items), min(tiles, FEW_CHUNKS)), most_chunks) : 0;
    }

    /* For any batch of up to `ids`. Only a segment's last chunk can be short. */
    static uint32_t most_chunks_in(const eb_device &device, uint32_t ids, uint32_t segments) {
        return ids / LEAST_CHUNK + std::min(segments, ids / sort_tile_items(device));
    }
};

} // namespace eb
