/* The review of a keyed batch before its backward, and the edits between steps. In the review a thread takes one
 * position at a time, and a warp a range of them. */
#include "kernels/cuda/keys/keys.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/keys/find.h"
#include "kernels/keys/rows.h"

#include <algorithm>

namespace eb::keys {
namespace {

constexpr uint32_t BLOCKS_PER_SM = 4;
constexpr uint32_t MOST_POSITIONS_PER_LANE = 8;

/* Calls visit(feature, begin, end) for each feature's part of this warp's positions, with EB_NO_ROW for those in no
 * bag. Even under bad offsets, each position is visited exactly once. */
template <class Visit>
__device__ __forceinline__ void each_feature(const eb_key_job &job, uint32_t per_warp, Visit visit) {
    uint32_t first = min(warp_in_grid() * per_warp, job.batch.index_count);
    uint32_t last = min(first + per_warp, job.batch.index_count);
    for (uint32_t begin = first, end; begin < last; begin = end) {
        /* Place 0 is before the first feature, and place feature_count + 1 after the last. */
        uint32_t place = find_last(0, job.feature_count + 2,
                                   [&](uint32_t probe) { return eb_feature_begin(&job, probe - 1) <= begin; });
        end = place > job.feature_count ? last : min(max(eb_feature_begin(&job, place), begin + 1), last);
        visit(place > job.feature_count ? EB_NO_ROW : place - 1, begin, end);
    }
}

__global__ void begin_holding_kernel(const __grid_constant__ eb_key_job job) {
    await_previous_kernel();
    uint32_t segment = blockIdx.x * BLOCK + threadIdx.x;
    if (segment < job.segment_count)
        eb_begin_holding(&job, segment);
}

__global__ void __launch_bounds__(BLOCK)
    review_kernel(const __grid_constant__ eb_key_job job, eb_key_review how, uint32_t per_warp) {
    await_previous_kernel();
    each_feature(job, per_warp, [&](uint32_t feature, uint32_t begin, uint32_t end) {
        for (uint32_t position = begin + lane_id(); feature != EB_NO_ROW && position < end; position += WARP)
            eb_review_position(&job, how, feature, position);
    });
}

__global__ void __launch_bounds__(BLOCK) edit_kernel(const __grid_constant__ eb_key_edit change, uint32_t lanes) {
    uint32_t item = blockIdx.x * (BLOCK / lanes) + threadIdx.x / lanes;
    if (item < change.count)
        eb_edit_item(&change, item, {threadIdx.x % lanes, lanes});
}

/* As few as let the whole batch run at once, up to a limit that keeps the last warps of a large batch short. */
uint32_t positions_per_warp(const eb_device &device, uint32_t positions) {
    uint32_t threads = device.processors * BLOCKS_PER_SM * BLOCK;
    return WARP * std::clamp(divide_up(positions, threads), 1U, MOST_POSITIONS_PER_LANE);
}

uint32_t blocks_for(uint32_t positions, uint32_t per_warp) {
    return divide_up(positions, per_warp * (BLOCK / WARP));
}

} // namespace

eb_error review(const eb_lookup *rows, const eb_key_job *job, eb_key_review how, void *stream) {
    const eb_device &device = rows->model->device;
    if (how.holds)
        EB_CUDA_TRY(
            launch(begin_holding_kernel, early_grid(device, divide_up(job->segment_count, BLOCK)), stream, *job));
    uint32_t per_warp = positions_per_warp(device, job->batch.index_count);
    return launch(review_kernel, early_grid(device, blocks_for(job->batch.index_count, per_warp)), stream, *job, how,
                  per_warp);
}

eb_error edit(const eb_model *model, const eb_key_edit *change) {
    uint32_t lanes = eb_edits_whole_rows(change->kind) ? WARP : 1;
    return launch(edit_kernel, {divide_up(change->count, BLOCK / lanes)}, model->device.own_stream, *change, lanes);
}

} // namespace eb::keys
