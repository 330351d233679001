/* Reads a tile of a segment's occurrences from the batch: each one's row, and its bag or position as its source. */
#pragma once

#include "kernels/cuda/grouping/packed_source.cuh"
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

/* The length that a segment's bags have if they are all alike, ready to divide by. */
struct BagLength {
    static constexpr uint32_t LONGEST = 1U << 20; // for which a division of doubles finds the reciprocal

    uint32_t length; // 0 if they cannot be alike
    uint32_t reciprocal, shift;

    static __device__ BagLength of(const Job &job, const SortSegment &segment) {
        uint32_t length = segment.count / job.batch.size;
        if (!job.pooled || segment.member_count > 1 || length * job.batch.size != segment.count || length > LONGEST)
            return {};
        uint32_t shift = 32 - __clz(length - 1);
        return {length, (uint32_t)((double)(1ULL << (31 + shift)) / length) + 1, shift};
    }

    /* item / length. The reciprocal is too large by at most 2^-31 of itself, so this is exact below 2^31. */
    __device__ uint32_t bag_of(uint32_t item) const {
        return __umulhi(2 * item, reciprocal) >> shift;
    }
};

/* The items of a segment from `skipped` on. */
struct TileInput {
    const GroupJob &group;
    const SortSegment &segment;
    uint32_t skipped;
    BagLength bags;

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

    /* If all the tile's bags have their feature's mean length, an item's bag follows from its position. The offsets
     * that tell are loaded beside the ids. */
    struct EvenBags {
        static constexpr uint32_t LOADS = SORT_ITEMS + 1;

        uint32_t length = 0;       // 0 if they cannot be even
        uint32_t first_offset = 0; // what this thread's first should be
        uint32_t own = 0;          // a bit for each that this thread loads
        bool has_several = false;  // for any thread
        uint32_t offsets[LOADS] = {};

        template <class Body>
        __device__ __forceinline__ void each_own(Body body) const {
            if (own & 1)
                body(0);
            if (has_several)
#pragma unroll
                for (uint32_t i = 1; i < LOADS; i++)
                    if (own >> i & 1)
                        body(i);
        }

        /* The whole block. It is a barrier. */
        __device__ bool hold() const {
            bool differs = length == 0;
            each_own([&](uint32_t i) { differs |= offsets[i] != first_offset + i * SORT_THREADS * length; });
            return !__syncthreads_or(differs);
        }
    };

    __device__ __forceinline__ void load_even_bags(EvenBags &even, uint32_t count) const {
        const eb_batch &batch = group.job.batch;
        uint32_t length = uniform(bags.length);
        if (length == 0 || count == 0)
            return;
        uint32_t first = bags.bag_of(skipped), checked = bags.bag_of(skipped + count - 1) + 2 - first;
        even.length = length;
        even.has_several = uniform(checked) > SORT_THREADS;
        even.first_offset = segment.first_position + (first + threadIdx.x) * length;
        even.own = (1U << divide_up(checked - min(checked, threadIdx.x), SORT_THREADS)) - 1;
        const uint32_t *from =
            low_half(batch.offsets, batch.offset_dtype, segment.feature * batch.size + first + threadIdx.x);
        uint32_t apart = SORT_THREADS * eb_dtype_size(batch.offset_dtype);
        even.each_own([&](uint32_t i) { even.offsets[i] = *advance(from, i, apart); });
    }

    __device__ __forceinline__ void read_even_bags(SortTile &tile) const {
        uint32_t first_bag = segment.feature * group.job.batch.size;
        each_item([&](uint32_t i) { tile.sources[i] = first_bag + bags.bag_of(skipped + tile.item(i)); });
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

    /* The whole block. It begins with a barrier. */
    __device__ __forceinline__ void read_sources(SortMemory &memory, SortTile &tile, const EvenBags &even) const {
        bool pooled = group.job.pooled;
        if (even.hold())
            read_even_bags(tile);
        else if (pooled)
            read_any_bags(memory, tile);
        if (!uniform(segment.by_position) || !tile.has_warp())
            return;
        PackedSource packed = PackedSource::of(group.job, segment.member_count == 1, segment.count);
        if (uniform(pooled && packed.fits())) {
            uint32_t first_bag = segment.feature * group.job.batch.size;
            return each_item([&](uint32_t i) {
                tile.sources[i] = packed.pack(tile.sources[i] - first_bag, skipped + tile.item(i));
            });
        }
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
