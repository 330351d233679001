/* A row that crosses tiles leaves a partial sum, called a head, in each tile after its first. Those are its chain. */
#pragma once

#include "kernels/cuda/warp.cuh"
#include "kernels/cuda/workspace.cuh"

namespace eb {

/* The heads lie in neighbouring tiles, from `first` on. Once sum_folds.cu has folded the windows, only the first
 * `single` heads do, and each later one lies in the first tile of a window. */
struct Chain {
    uint32_t first, single = UINT32_MAX;

    __device__ uint32_t tile(uint32_t head) const {
        return first + head + (head - min(head, single)) * (WINDOW - 1);
    }

    /* A whole warp: which of the 32 heads from `head` on go on to the next. */
    __device__ uint32_t going_on(const SumSpace &space, uint32_t head, uint32_t tiles) const {
        uint32_t own = tile(head + lane_id());
        return __ballot_sync(ALL_LANES, own < tiles && space.seams[own].head_goes_on);
    }

    /* Adds one quad of the first `count` heads, in order. */
    template <int InFlight, class Real>
    __device__ void add_heads(Quad<Real> &sum, const Partials &partials, uint32_t quad, uint32_t count,
                              uint32_t zero) const {
#pragma unroll 1
        for (uint32_t head = 0; head < count; head += InFlight) {
            Quad<Real> heads[InFlight] = {};
#pragma unroll
            for (int i = 0; i < InFlight; i++)
                if (head + i < count)
                    heads[i] = load_whole<Real, 4>(partials.head<Real>(tile(head + i)) + 4 * quad);
            Real one = after_loads(1, heads, zero);
#pragma unroll
            for (int i = 0; i < InFlight; i++)
#pragma unroll
                for (int j = 0; j < 4; j++)
                    sum.at[j] = fma(one, heads[i].at[j], sum.at[j]);
        }
    }
};

} // namespace eb
