/* Joins the pieces of a long bag. Each piece's warp leaves a partial result in the workspace, and counts itself in its
 * group of JOIN_WIDTH pieces. The last to arrive adds the group's results in order. If the bag has several groups, that
 * sum is in turn a partial result, one level up. No warp waits for another. */
#pragma once

#include "kernels/cuda/forward/pass.cuh"
#include "kernels/cuda/forward/pool_write.cuh"
#include "kernels/cuda/forward/pooled.cuh"
#include "kernels/cuda/forward/verdict.cuh"

namespace eb {

template <class T>
__device__ __forceinline__ T *in_slot(const Partials &partials, uint32_t slot) {
    return reinterpret_cast<T *>(partials.data + slot * partials.sum_bytes);
}

/* The pieces first, first + span, and so on. */
struct JoinGroup {
    uint32_t bag_start, first, span, members;
    bool is_whole_bag;

    __device__ uint32_t slot(uint32_t member) const {
        return slot_of_piece(bag_start, first + member * span);
    }
};

template <class Real, bool Max>
__device__ __forceinline__ void join_group(const ForwardJob &forward, const JoinGroup &group, uint32_t column,
                                           uint32_t dim, uint32_t sample, uint32_t divisor) {
    constexpr uint32_t IN_FLIGHT = sizeof(Real) == 8 || Max ? 2 : 8;
    const ForwardSpace &space = forward.space;
#pragma unroll 1
    for (uint32_t at = 4 * lane_id(); at < dim; at += 4 * WARP) {
        Pooled<Real, 4, Max> sum;
#pragma unroll 1
        for (uint32_t member = 0; member < group.members; member += IN_FLIGHT) {
            Pooled<Real, 4, Max> parts[IN_FLIGHT];
#pragma unroll
            for (uint32_t i = 0; i < IN_FLIGHT; i++) {
                if (member + i >= group.members)
                    continue;
                parts[i].values = load_whole<Real, 4>(in_slot<Real>(space.values, group.slot(member + i)) + at);
                if constexpr (Max)
                    parts[i].positions =
                        load_whole<uint32_t, 4>(in_slot<uint32_t>(space.positions, group.slot(member + i)) + at);
            }
#pragma unroll
            for (const auto &part : parts)
                sum.append(part);
        }
        if (group.is_whole_bag) {
            sum.divide(divisor);
            store_any_quad(forward.output_at(sample, column), forward.output.dtype, at, sum.values, dim - at,
                           is_aligned(forward.output, column, dim, 4));
        } else {
            store_packed<Real, 4>(in_slot<Real>(space.values, group.slot(0)) + at, sum.values, 4, true);
        }
        if constexpr (Max)
            store_packed<uint32_t, 4>(group.is_whole_bag
                                          ? space.winners + (size_t)sample * forward.job.width + column + at
                                          : in_slot<uint32_t>(space.positions, group.slot(0)) + at,
                                      sum.positions, dim - at, false);
    }
}

/* A whole warp, once it has written its columns of the piece that starts at `position`. */
__device__ __noinline__ inline void join_pieces(const ForwardJob &forward, uint32_t feature_index, uint32_t bag,
                                                uint32_t position) {
    const Job &job = forward.job;
    const eb_feature &feature = job.features[feature_index];
    const eb_table &table = job.tables[feature.table];
    uint32_t start = forward.offset(bag), pieces = divide_up(forward.offset(bag + 1) - start, PIECE);
    uint32_t sample = bag - feature_index * job.batch.size;
    JoinGroup group = {start, (position - start) / PIECE, 1};
#pragma unroll 1
    for (uint32_t level = 0; !group.is_whole_bag; level++, group.span *= JOIN_WIDTH) {
        group.first &= ~(group.span * JOIN_WIDTH - 1);
        group.members = min(divide_up(pieces - group.first, group.span), JOIN_WIDTH);
        group.is_whole_bag = pieces <= group.span * JOIN_WIDTH;
        uint32_t others = group.members * (level == 0 ? gridDim.y : 1) - 1;
        if (others == 0)
            continue;
        uint32_t *arrivals = &forward.space.arrivals[slot_of_piece(start, group.first + level)];
        __syncwarp();
        if (!__any_sync(ALL_LANES, lane_id() == 0 && arrive(arrivals, others) == others))
            return;
        __threadfence();
        uint32_t count = 0;
        if (feature.pooling == EB_MEAN) {
            count = team_sum(lane_id() < group.members ? forward.space.piece_counts[group.slot(lane_id())] : 0, WARP);
            if (lane_id() == 0)
                (group.is_whole_bag ? forward.space.bag_counts[bag] : forward.space.piece_counts[group.slot(0)]) =
                    count;
        }
        with_sum_type(table.dtype, [&](auto real) {
            if (feature.pooling == EB_MAX)
                join_group<decltype(real), true>(forward, group, feature.column, table.dim, sample, count);
            else
                join_group<decltype(real), false>(forward, group, feature.column, table.dim, sample, count);
        });
    }
}

} // namespace eb
