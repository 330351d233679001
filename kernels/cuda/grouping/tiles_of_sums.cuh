/* Cuts each segment into the tiles of the sums. One block of the sort does this, while the others sort. */
#pragma once

#include "kernels/cuda/grouping/sort_plan.cuh"

namespace eb {

/* Frozen tables count, so that freezing one changes no other's bits. It also finds the turns before each segment. */
__device__ __forceinline__ SumLoad load_of_batch(const Job &job, uint32_t *turns_before) {
    auto member_load = [&](uint32_t member) {
        uint32_t feature = job.members[member], size = job.batch.size;
        uint32_t start = size ? job.offset(feature * size) : 0, end = size ? job.offset((feature + 1) * size) : 0;
        const eb_table &table = job.tables[job.features[feature].table];
        SumLoad load = SumLoad::of(end - min(start, end), tile_lanes(table), has_element_state(table));
        return Counts<2>{{load.ids, load.turns}};
    };
    Counts<2> total = write_starts<2>(job.feature_count, member_load, [&](uint32_t member, Counts<2> before) {
        uint32_t segment = job.features[job.members[member]].segment;
        if (job.segments[segment].first_member == member)
            turns_before[segment] = before.at[1];
    });
    return {total.at[0], total.at[1]};
}

/* `ids` is what the sort takes in all: 0 if the features' bounds are bad. */
__device__ __forceinline__ void plan_sums(const GroupJob &group, uint32_t ids) {
    const Job &job = group.job;
    const GroupSpace &space = group.space;
    uint32_t *turns_before = space.starts; // until each segment's start takes its place
    SumLoad load = load_of_batch(job, turns_before);
    SumCut of_batch = group.summing.cut(load);
    SummedSegment summed = {};
    auto segment_tiles = [&](uint32_t index) {
        const eb_segment &segment = job.segments[index];
        const eb_table &table = job.tables[segment.table];
        const SortSegment &sorted = space.sort_segments[index];
        uint32_t start = ids ? sorted.start : 0, count = ids ? sorted.count : 0, lanes = tile_lanes(table);
        SumCut cut = of_batch.with_left(load.turns - turns_before[index]);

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
        *space.sum_tile_count = write_classes(job.segment_count, total);
        space.starts[job.segment_count] = ids;
    }
}

} // namespace eb
