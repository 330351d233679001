/* A team is the 1 to 256 neighbouring threads that hold one row in their registers. Each of them, a lane of the team,
 * holds one or two quads, and a quad is four neighbouring columns.
 *
 * Eight lanes share 64 columns: lane 0 has columns 0-3 and 32-35, lane 1 has 4-7 and 36-39, and lane 8 starts again at
 * 64. So each load of the eight covers 32 whole columns, and a lane's second quad lies at a fixed distance from its
 * first, which costs no register. A team of fewer than eight lanes spaces its quads by its own width. */
#pragma once

#include "kernels/cuda/tuning.cuh"
#include "kernels/cuda/warp.cuh"

namespace eb {

struct Team {
    static constexpr uint32_t FULL_SPACING = 32;

    uint32_t lanes, dim;
    uint32_t first_column; // of this lane
    uint32_t spacing;      // columns from a lane's first quad to its second
    bool full;             // the row is known to fill both quads of every lane, and the spacing is a constant

    static __device__ Team of(uint32_t lanes, uint32_t dim) {
        uint32_t lane = threadIdx.x & (lanes - 1);
        return {lanes, dim, 4 * (lane + (lane & ~7U)), min(4 * lanes, FULL_SPACING), false};
    }

    /* For a row that fills both quads of every lane. */
    static __device__ Team of_full_row(uint32_t lanes) {
        Team team = of(lanes, 8 * lanes);
        team.spacing = lanes >= 8 ? FULL_SPACING : 4 * lanes;
        team.full = true;
        return team;
    }

    __device__ uint32_t lane() const {
        return threadIdx.x & (lanes - 1);
    }
    /* Within the block. */
    __device__ uint32_t number() const {
        return threadIdx.x >> (__ffs(lanes) - 1);
    }
    __device__ uint32_t column(int quad) const {
        return first_column + quad * spacing;
    }
    __device__ bool has(int quad) const {
        return full || column(quad) < dim;
    }

    /* The calls below are made by whole warps, and by all the warps of a team that has several. */

    __device__ bool all(bool vote) const {
        if (lanes > WARP)
            return meet(vote);
        return (__ballot_sync(ALL_LANES, !vote) >> (lane_id() - lane()) & ALL_LANES >> (WARP - lanes)) == 0;
    }

    /* Quicker, as the other teams of the warp vote too. */
    __device__ bool all_nearby(bool vote) const {
        return lanes > WARP ? meet(vote) : __all_sync(ALL_LANES, vote);
    }

    /* Added in a fixed order. A vote must stand between two sums: its barrier frees the shared words. */
    __device__ float sum(float value) const {
        __shared__ float of_warps[BLOCK / WARP];
        value = team_sum(value, lanes);
        if (lanes <= WARP)
            return value;
        if (lane_id() == 0)
            of_warps[threadIdx.x / WARP] = value;
        meet(true);
        const float *own = of_warps + (threadIdx.x - lane()) / WARP;
        value = own[0];
#pragma unroll 1
        for (uint32_t warp = 1; warp < lanes / WARP; warp++)
            value += own[warp];
        return value;
    }

  private:
    template <int Barrier>
    __device__ bool meet_at(bool vote) const {
        uint32_t agreed = 0;
#ifdef __CUDA_ARCH__
        asm volatile("{ .reg .pred vote; setp.ne.u32 vote, %1, 0; bar.red.and.pred vote, %2, %3, vote;"
                     "selp.u32 %0, 1, 0, vote; }"
                     : "=r"(agreed)
                     : "r"((uint32_t)vote), "n"(Barrier), "r"(lanes)
                     : "memory");
#endif
        return agreed;
    }

    /* A barrier for this team alone, which also says whether all its lanes voted yes. With the barrier's number in a
     * register, a block would reserve all 16 barriers, and some cards would then hold fewer blocks. */
    __device__ bool meet(bool vote) const {
        uint32_t team = number();
        return team == 0   ? meet_at<1>(vote)
               : team == 1 ? meet_at<2>(vote)
               : team == 2 ? meet_at<3>(vote)
                           : meet_at<4>(vote);
    }
};

/* For kernels whose warps each find their own rows. A launch takes either the rows that fit one warp, or the wider
 * ones: then `warps` neighbours find the same rows, and are one team. Idle lanes add zeros, which changes no bit. */
struct Crew {
    uint32_t warps;

    __device__ uint32_t number() const {
        return warp_in_grid() / warps;
    }
    __device__ uint32_t count() const {
        return gridDim.x * (BLOCK / WARP) / warps;
    }
    __device__ bool takes(uint32_t dim) const {
        return (dim > WARP_MAX_DIM) == (warps > 1);
    }
    __device__ Team team(uint32_t dim) const {
        return Team::of(warps > 1 ? warps * WARP : team_lanes(dim), dim);
    }
};

} // namespace eb
