#include "kernels/cuda/grouping/sum_tiling.cuh"

#include <criterion/criterion.h>
#include <random>

using namespace eb;

Test(cuda_tiling, the_host_allows_for_all_the_tiles_and_folds_of_any_batch) {
    constexpr uint32_t MOST_TABLES = 8, PROCESSORS[] = {1, 8, 40, 108, 132, 144};
    std::mt19937 random(1);
    for (int trial = 0; trial < 200000; trial++) {
        eb_model model = {};
        model.device.processors = PROCESSORS[random() % std::size(PROCESSORS)];
        model.device.sum_blocks = 1 + random() % 4;
        uint32_t tables = 1 + random() % MOST_TABLES, most_ids = 1U << (4 + random() % 20);
        eb_table table[MOST_TABLES] = {};
        eb_segment segments[MOST_TABLES] = {};
        uint32_t lanes[MOST_TABLES], counts[MOST_TABLES], ids = 0;
        SumLoad load = {};
        for (uint32_t i = 0; i < tables; i++) {
            table[i].optimizer.rule = random() % 2 ? EB_ADAM : EB_SGD;
            segments[i].table = i;
            lanes[i] = 1U << random() % bit_width(BLOCK);
            counts[i] = random() % most_ids;
            ids += counts[i];
            SumLoad own = SumLoad::of(counts[i], lanes[i], has_element_state(table[i]));
            load = {load.ids + own.ids, load.turns + own.turns};
        }
        model.host_tables = table;
        eb_lookup lookup = {};
        lookup.model = &model;
        lookup.host_segments = segments;
        lookup.segment_count = tables;
        lookup.pooled = random() % 2;
        uint32_t most_lanes = *std::max_element(lanes, lanes + tables);
        lookup.max_dim = 8 * most_lanes;

        SumTiling tiling(lookup);
        SumCut cut = tiling.cut(load);
        uint32_t tiles = 0;
        for (uint32_t i = 0; i < tables; i++)
            tiles += divide_up(counts[i], cut.tile(lanes[i], counts[i]));
        uint32_t bound = tiling.most_tiles(ids, most_lanes, tables);
        cr_assert(tiles <= bound, "trial %d makes %u tiles, with room for %u", trial, tiles, bound);
        cr_assert(!tiling.folds(load) || tiling.folds(tiling.most_load(ids, most_lanes, tables)), "trial %d", trial);
    }
}
