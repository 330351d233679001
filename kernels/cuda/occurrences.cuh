/* For work that treats each id on its own. A warp owns a few consecutive positions: a lane resolves one of them, and
 * then teams of lanes go through their rows. */
#pragma once

#include "kernels/cuda/fault.cuh"
#include "kernels/cuda/table.cuh"

namespace eb {

struct Occurrence {
    uint32_t position, bag;
    uint32_t row; // EB_NO_ROW if the id is bad
};

/* The lanes [first, end) of a warp, whose occurrences are of one feature. */
struct Run {
    uint32_t first, end;
    uint32_t feature_index;
    eb_feature feature;

    __device__ bool has(uint32_t lane) const {
        return lane >= first && lane < end;
    }

    /* Calls body(lane, real) in step across the warp, giving each of the run's lanes to one team. */
    template <class Body>
    __device__ void share_out(uint32_t lanes, Body body) const {
        for (uint32_t round = first; round < end; round += WARP / lanes) {
            uint32_t lane = round + lane_id() / lanes;
            body(min(lane, end - 1), lane < end);
        }
    }
};

inline Grid occurrence_grid(const eb_lookup &lookup, uint32_t ids, uint32_t per_warp) {
    return early_grid(lookup.model->device, divide_up(ids, per_warp * (BLOCK / WARP)));
}

/* Calls visit(run, occurrence) on the whole warp for each run.
 * Without `find_bags`, an occurrence's bag is just its feature's first. Safe under any offsets. */
template <class Visit>
__device__ __forceinline__ void visit_occurrences(const Job &job, uint32_t per_warp, bool find_bags, Visit visit) {
    uint32_t first = warp_in_grid() * per_warp, position = first + lane_id();
    if (job.bags == 0)
        return;
    uint32_t end_of_ids = job.offset(job.bags);
    bool in_bag = lane_id() < per_warp && position >= job.offset(0) && position < end_of_ids;
    uint32_t todo = __ballot_sync(ALL_LANES, in_bag);
    if (todo == 0)
        return;
    uint64_t id = in_bag ? job.id(position) : 0;
    uint32_t unit = find_bags ? 1 : job.batch.size, units = find_bags ? job.bags : job.feature_count;
    uint32_t guess = (uint32_t)((float)first * ((float)units / (float)end_of_ids));
    uint32_t low = find_last_near(guess, units, [&](uint32_t probe) { return job.offset(probe * unit) <= first; });
    if (in_bag) { // gallops from the warp's first bag, then bisects
        uint32_t step = 1;
        for (; low + step < units && job.offset((low + step) * unit) <= position; step *= 2)
            low += step;
        for (step /= 2; step > 0; step /= 2)
            if (low + step < units && job.offset((low + step) * unit) <= position)
                low += step;
    }
    uint32_t feature = find_bags ? low / job.batch.size : low;
    while (todo) {
        Run run;
        run.first = __ffs(todo) - 1;
        run.feature_index = __shfl_sync(ALL_LANES, feature, run.first);
        run.feature = job.features[run.feature_index];
        uint32_t others = ~(__ballot_sync(ALL_LANES, feature == run.feature_index) & todo) >> run.first;
        run.end = others ? run.first + __ffs(others) - 1 : WARP;
        bool good = run.has(lane_id()) && id < eb_index_limit(&job.tables[run.feature.table]);
        visit(run, Occurrence{position, low * unit, good ? (uint32_t)id : EB_NO_ROW});
        todo = run.end < WARP ? todo >> run.end << run.end : 0;
    }
}

} // namespace eb
