/* Cuts each segment into the tiles of the sums. One block of the sort does this, while the others sort. */
#pragma once

#include "kernels/cuda/grouping/sort_plan.cuh"

namespace eb {

/* Frozen tables count, so that freezing one changes no other's bits. */
__device__ __forceinline__ SumLoad load_of_batch(const Job &job) {
    auto feature_load = [&](uint32_t feature) {
        uint32_t size = job.batch.size;
        uint32_t start = size ? job.offset(feature * size) : 0, end = size ? job.offset((feature + 1) * size) : 0;
        const eb_table &table = job.tables[job.features[feature].table];
        SumLoad load = SumLoad::of(end - min(start, end), tile_lanes(table), has_element_state(table));
        return Counts<2>{{load.ids, load.turns}};
    };
    Counts<2> total = write_starts<2>(job.feature_count, feature_load, [](uint32_t, Counts<2>) {});
    return {total.at[0], total.at[1]};
}

/* `ids` is what the sort takes in all: 0 if the features' bounds are bad. */
__device__ __forceinline__ void plan_sums(const GroupJob &group, uint32_t ids) {
    const Job &job = group.job;
    const GroupSpace &space = group.space;
    SumLoad load = load_of_batch(job);
    SumCut cut = group.summing.cut(load);
    SummedSegment summed = {};
    auto segment_tiles = [&](uint32_t index) {
        const eb_segment &segment = job.segments[index];
        const eb_table &table = job.tables[segment.table];
        const SortSegment &sorted = space.sort_segments[index];
        uint32_t start = ids ? sorted.start : 0, count = ids ? sorted.count : 0, lanes = tile_lanes(table);
        summed = {
            segment.table, table.dim,    cut.tile(lanes, count), sorted.member_count == 1 ? sorted.feature : EB_NO_ROW,
            start,         start + count};
        summed.by_position = sorted.by_position;
        summed.stretch_shift = __ffs(cut.stretch(lanes)) - 1;
        TableClass own_class = class_of(table, job.takes_max(segment));
        uint32_t own_tiles = divide_up(count, summed.tile_size);
        Counts<8> tiles;
#pragma unroll
        for (int kind = 0; kind < 8; kind++)
            tiles.at[kind] = kind == own_class ? own_tiles : 0;
        return tiles;
    };
    /* Returns the tiles of all classes. */
    auto write_classes = [&](uint32_t index, const Counts<8> &before) {
        uint32_t tiles = 0;
#pragma unroll
        for (int kind = 0; kind < TABLE_CLASSES; kind++) {
            space.class_tiles[kind * (job.segment_count + 1) + index] = before.at[kind];
            tiles += before.at[kind];
        }
        return tiles;
    };
    static_assert(TABLE_CLASSES <= 8);
    Counts<8> total = write_starts<8>(job.segment_count, segment_tiles, [&](uint32_t index, const Counts<8> &before) {
        summed.first_tile = write_classes(index, before);
        space.summed[index] = summed;
        space.starts[index] = summed.start;
    });
    if (threadIdx.x == 0) {
        *space.sum_totals = {write_classes(job.segment_count, total), group.summing.folds(load)};
        space.starts[job.segment_count] = ids;
    }
}

} // namespace eb
