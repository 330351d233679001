/* Reads a tile of a segment's occurrences from the batch: each one's row, and its bag or position as its source. */
#pragma once

#include "kernels/cuda/grouping/sort_plan.cuh"
#include "kernels/cuda/grouping/sort_tile.cuh"

namespace eb {

/* An id or offset that needs its high half makes the batch bad, and then any grouping will do. */
__device__ __forceinline__ const uint32_t *low_half(const void *array, eb_dtype dtype, uint32_t at) {
    return static_cast<const uint32_t *>(array) + (at << (dtype == EB_I64));
}

/* One feature's items in a tile. */
struct FeatureItems {
    uint32_t feature, padding;
    uint32_t first, end;
    uint32_t to_position; // what to add to an item's place in the tile

    /* A bit for each of this thread's items that is among them. */
    __device__ uint32_t own() const {
        return SortTile::items_before(end) & ~SortTile::items_before(first);
    }
};

/* The items of a segment from `skipped` on. */
struct TileInput {
    const GroupJob &group;
    const SortSegment &segment;
    uint32_t skipped;

    /* Whole warps: calls body(items) for each feature that has some of the tile's items from `first` to `end`. */
    template <class Body>
    __device__ __forceinline__ void each_feature(uint32_t first, uint32_t end, Body body) const {
        const Job &job = group.job;
        const uint32_t *starts = group.space.member_starts;
        uint32_t start = segment.start + skipped, members = uniform(segment.member_count),
                 member = segment.first_member;
        member += range_of(starts + member, members, start + first);
        FeatureItems items = {segment.feature, segment.padding, first, end, segment.first_position + skipped};
#pragma unroll 1
        for (; items.first < end; items.first = items.end, member++) {
            if (members > 1) {
                items.feature = job.members[member];
                items.padding = job.features[items.feature].padding;
                items.end = uniform(min(starts[member + 1] - start, end));
                items.to_position = job.offset(items.feature * job.batch.size) + start - starts[member];
            }
            body(items);
            __syncwarp();
        }
    }

    template <class Body>
    __device__ __forceinline__ void each_feature_of_warp(const SortTile &tile, Body body) const {
        uint32_t first = tile.warp_start();
        each_feature(first, min(first + SORT_WARP_ITEMS, tile.count), body);
    }

    /* An id takes `Words` words of 32 bits. */
    template <uint32_t Words>
    __device__ __forceinline__ void read_rows_as(SortTile &tile, const FeatureItems &items) const {
        const uint32_t *from = static_cast<const uint32_t *>(group.job.batch.indices) +
                               (int64_t)(int32_t)(items.to_position + tile.item(0)) * Words;
        uint32_t own = items.own(), rows = segment.rows;
        if (Words == 2 && group.job.skip_bad_indices) {
#pragma unroll 4
            for (uint32_t i = 0; i < SORT_ITEMS; i++)
                own &= ~((own >> i & 1 && from[i * WARP * Words + 1] != 0) << i);
        }
        Items ids;
        each_item([&](uint32_t i) { ids[i] = own >> i & 1 ? from[i * WARP * Words] : EB_NO_ROW; });
        each_item([&](uint32_t i) { tile.rows[i] = ids[i] < rows && ids[i] != items.padding ? ids[i] : tile.rows[i]; });
    }

    /* Each warp that has items. */
    __device__ __forceinline__ void read_rows(SortTile &tile) const {
        each_item([&](uint32_t i) { tile.rows[i] = EB_NO_ROW; });
        each_feature_of_warp(tile, [&](const FeatureItems &items) {
            if (group.job.batch.index_dtype == EB_I64)
                read_rows_as<2>(tile, items);
            else
                read_rows_as<1>(tile, items);
        });
    }

    /* Asks L2 for the ids of a segment of one feature, a sector at a time. */
    __device__ __forceinline__ void prefetch_ids(uint32_t count) const {
        const eb_batch &batch = group.job.batch;
#pragma unroll 1
        for (uint32_t item = 4 * threadIdx.x; item < count && segment.member_count == 1; item += 4 * SORT_THREADS)
            prefetch(low_half(batch.indices, batch.index_dtype, segment.first_position + skipped + item));
    }

    /* The whole block. If the bags of the next `count` items all have their feature's mean length, an item's bag
     * follows from its position. Returns that length, or else 0. */
    __device__ __forceinline__ uint32_t even_bag_length(uint32_t count) const {
        constexpr uint32_t IN_FLIGHT = 8, LONGEST = 1U << 15;
        const eb_batch &batch = group.job.batch;
        uint32_t length = uniform(segment.count / batch.size), differences = 0;
        if (uniform(segment.member_count > 1 || length * batch.size != segment.count || length > LONGEST))
            return 0;
        uint32_t last = (skipped + count - 1) / length + 1, first_bag = segment.feature * batch.size;
#pragma unroll 1
        for (uint32_t first = skipped / length + threadIdx.x; first <= last; first += IN_FLIGHT * SORT_THREADS) {
            uint32_t samples[IN_FLIGHT], offsets[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                samples[i] = min(first + i * SORT_THREADS, last);
                offsets[i] = *low_half(batch.offsets, batch.offset_dtype, first_bag + samples[i]);
            }
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++)
                differences |= offsets[i] ^ (segment.first_position + samples[i] * length);
        }
        return __syncthreads_or(differences != 0) ? 0 : length;
    }

    __device__ __forceinline__ void read_even_bags(SortTile &tile, uint32_t length) const {
        uint32_t sample = skipped / length, lead = skipped - sample * length;
        uint32_t bag = segment.feature * group.job.batch.size + sample;
        uint32_t reciprocal = (1U << 31) / length + 1; // exact while length times the dividend is below 2^31
        each_item([&](uint32_t i) { tile.sources[i] = bag + __umulhi(2 * (lead + tile.item(i)), reciprocal); });
    }

    /* The whole block. Marks each bag's first item in the tile, and the first of each warp's items that it covers, with
     * 1 + the bag. Under bad offsets several bags may claim an item, so the marks are atomic. */
    __device__ __forceinline__ void mark_bags(uint32_t *marks, const FeatureItems &items) const {
        constexpr uint32_t IN_FLIGHT = 4;
        const eb_batch &batch = group.job.batch;
        uint32_t size = batch.size, first_bag = items.feature * size, step = divide_up(size, SORT_THREADS);
        uint32_t first = items.first + items.to_position, end = items.end + items.to_position;
        auto offset = [&](uint32_t sample) { return *low_half(batch.offsets, batch.offset_dtype, first_bag + sample); };
        uint32_t probed = threadIdx.x * step < size ? offset(threadIdx.x * step) : UINT32_MAX;
        uint32_t low = (max(__syncthreads_count(probed <= first), 1) - 1) * step;
        uint32_t high = min(__syncthreads_count(probed < end) * step, size);
#pragma unroll 1
        for (uint32_t sample = low + threadIdx.x; sample < high; sample += IN_FLIGHT * SORT_THREADS) {
            uint32_t starts[IN_FLIGHT], ends[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                starts[i] = offset(min(sample + i * SORT_THREADS, high));
                ends[i] = offset(min(sample + i * SORT_THREADS + 1, high));
            }
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                uint32_t from = max(starts[i], first), to = min(ends[i], end);
                if (from >= to)
                    continue;
#pragma unroll 1
                for (uint32_t at = from - items.to_position; at < to - items.to_position;
                     at = (at | (SORT_WARP_ITEMS - 1)) + 1)
                    atomicMax(&marks[at], first_bag + sample + i * SORT_THREADS + 1);
            }
        }
    }

    /* The whole block. An item's bag is that of the nearest mark at or before it. */
    __device__ __forceinline__ void read_any_bags(SortMemory &memory, SortTile &tile) const {
        uint32_t *marks = &memory.items[0].row;
        bool has_items = tile.has_warp();
        __syncthreads();
        if (has_items)
            each_item([&](uint32_t i) { marks[tile.item(i)] = 0; });
        each_feature(0, tile.count, [&](const FeatureItems &items) { mark_bags(marks, items); });
        __syncthreads();
        if (!has_items)
            return;
        uint32_t carried = 1;
        each_item([&](uint32_t i) {
            uint32_t mark = marks[tile.item(i)], marked = __ballot_sync(ALL_LANES, mark != 0) & (2 * lanes_below() + 1);
            mark = __shfl_sync(ALL_LANES, mark, 31 - __clz(marked));
            mark = marked ? mark : carried;
            carried = __shfl_sync(ALL_LANES, mark, WARP - 1);
            tile.sources[i] = mark - 1;
        });
    }

    /* The whole block. */
    __device__ __forceinline__ void read_sources(SortMemory &memory, SortTile &tile, uint32_t bag_length) const {
        bool pooled = group.job.pooled;
        if (bag_length)
            read_even_bags(tile, bag_length);
        else if (pooled)
            read_any_bags(memory, tile);
        if (!uniform(segment.by_position) || !tile.has_warp())
            return;
        each_feature_of_warp(tile, [&](const FeatureItems &items) {
            uint32_t own = items.own(), position = tile.item(0) + items.to_position;
            uint32_t *bags = group.space.bag_of + (int32_t)position;
            each_item([&](uint32_t i) {
                if (pooled && own >> i & 1)
                    bags[i * WARP] = tile.sources[i];
                tile.sources[i] = own >> i & 1 ? position + i * WARP : tile.sources[i];
            });
        });
    }
};

} // namespace eb
