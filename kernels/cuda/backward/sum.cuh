/* The backward's one pipeline, after grouping. It launches the tiles of each class of tables side by side, and then
 * the rows that cross tiles. A large batch may get sum_order.cu before the tiles, and sum_folds.cu after them. */
#pragma once

#include "kernels/cuda/backward/sum_plan.cuh"
#include "kernels/cuda/backward/sum_seams.cuh"
#include "kernels/cuda/backward/sum_streamed.cuh"
#include "kernels/cuda/backward/sum_tile.cuh"

namespace eb {

/* The launches of one class, in one of the two rounds. */
struct ClassLaunch {
    enum Round { TILES, SEAMS };

    Round round;
    SumJob &sum; // each launch marks the next as not the first of its siblings
    const ClassPlan &plan;
    const eb_lookup &lookup;
    void *stream;

    /* The host does not know how many of the batch's ids are in the class, so a grid is one wave at most. */
    template <class Kernel, class... Arguments>
    eb_error launch_wave(Kernel kernel, uint32_t blocks, uint32_t blocks_per_sm, const Arguments &...arguments) const {
        const eb_device &device = lookup.model->device;
        uint32_t wave = device.processors * std::min(blocks_per_sm, (uint32_t)device.sum_blocks);
        EB_CUDA_TRY(launch(kernel, early_grid(device, std::clamp(blocks, 1U, wave)), stream, sum, arguments...));
        sum.job.sibling.is_first = false;
        return nullptr;
    }

    uint32_t most_tiles() const {
        return most_sum_tiles(lookup, sum.job.batch.index_count, plan.max_lanes, plan.features);
    }

    template <bool Streamed, class Ending>
    eb_error launch_crews(const Ending &ending, uint32_t warps) const {
        uint32_t tiles = most_sum_tiles(lookup, sum.job.batch.index_count);
        return launch_wave(sum_seams_kernel<Ending, Streamed>, divide_up(tiles, BLOCK / WARP / warps),
                           SEAM_BLOCKS_PER_SM<Ending, Streamed>, ending, SeamLaunch{{warps}, sum.job.sibling.is_first});
    }
};

template <class Ending>
eb_error launch_streamed(const ClassLaunch &call, const Ending &ending) {
    if (call.round == ClassLaunch::SEAMS)
        return call.launch_crews<true>(ending, 1);
    return call.launch_wave(sum_streamed_kernel<Ending>, divide_up(call.most_tiles(), BLOCK / WARP),
                            STREAMED_BLOCKS_PER_SM, ending);
}

template <class Ending>
eb_error launch_seams(const ClassLaunch &call, const Ending &ending) {
    if (call.plan.max_lanes > WARP)
        EB_CUDA_TRY(call.launch_crews<false>(ending, call.plan.max_lanes / WARP));
    return call.plan.has_narrow ? call.launch_crews<false>(ending, 1) : nullptr;
}

template <class G, class Ending>
eb_error launch_class(const ClassLaunch &call, const Ending &ending) {
    if (call.round == ClassLaunch::SEAMS)
        return launch_seams(call, ending);
    call.sum.unit_bytes = UNIT_COLUMNS<G> * eb_dtype_size(call.sum.incoming.gradient.dtype);
    return call.launch_wave(sum_tile_kernel<Ending, G>, call.most_tiles(), TILE_BLOCKS_PER_SM<Ending, G>, ending);
}

template <class Ending>
eb_error launch_aligned(const ClassLaunch &call, const Ending &ending) {
    eb_dtype dtype = call.sum.incoming.gradient.dtype;
    return dtype == EB_F32   ? launch_class<float>(call, ending)
           : dtype == EB_F16 ? launch_class<F16>(call, ending)
                             : launch_class<BF16>(call, ending);
}

template <class Ending>
eb_error launch_plain(const ClassLaunch &call, const Ending &ending) {
    return call.plan.aligned ? launch_aligned(call, ending) : launch_class<void>(call, ending);
}

/* `plain` launches a class whose gradient is plain. It may choose a quicker form of the ending. */
template <class Ending>
eb_error sum_rows(const eb_lookup &lookup, const Workspace &space, const eb_batch &batch, const eb_matrix &gradient,
                  const Ending &ending, void *stream, eb_error (*plain)(const ClassLaunch &, const Ending &)) {
    SumPlan plan(lookup, space, batch, gradient, stream);
    EB_CUDA_TRY(order_tiles(lookup, plan.sum, stream));
    for (ClassLaunch::Round round : {ClassLaunch::TILES, ClassLaunch::SEAMS}) {
        if (round == ClassLaunch::SEAMS)
            EB_CUDA_TRY(fold_windows(lookup, plan.sum, stream));
        SumJob sum = plan.sum;
        for (const ClassPlan &own : plan.classes) {
            if (own.features == 0)
                continue;
            sum.table_class = own.table_class;
            sum.incoming = own.table_class >= FULL ? plan.for_plain : plan.sum.incoming;
            sum.aligned = own.aligned;
            ClassLaunch call = {round, sum, own, lookup, stream};
            EB_CUDA_TRY(own.table_class == STREAMED ? launch_streamed(call, ending)
                        : own.plain_gradient        ? plain(call, ending)
                                                    : launch_class<void>(call, ending));
        }
    }
    return nullptr;
}

} // namespace eb
