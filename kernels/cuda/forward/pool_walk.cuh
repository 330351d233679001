/* A warp pools the bags whose rows it has staged.
 *
 * A team is as many lanes as a row has 16-byte vectors. It loads a chunk's rows at once and adds them. Where teams
 * share a bag (pass.cuh), the first of them adds up their chunks' sums, so the additions are the same either way. */
#pragma once

#include "kernels/cuda/forward/pass.cuh"
#include "kernels/cuda/forward/pool_write.cuh"
#include "kernels/cuda/forward/pooled.cuh"

namespace eb {

/* What only the slow walks need. */
struct PassDetail {
    uint32_t *winners; // of the first sample, as PassOutput::data
    bool has_whole_quads;
};

/* The first two are for aligned rows that are not f64. ANY_SUM adds in the same order as they do. */
enum Walk { UNWEIGHTED, WEIGHTED, ANY_SUM, MAXIMUM };

template <class T, Walk Kind>
struct Walker {
    static constexpr bool Plain = Kind == UNWEIGHTED || Kind == WEIGHTED, Max = Kind == MAXIMUM;
    static constexpr int N = Plain ? 16 / sizeof(T) : 4;
    using Real = SumOf<T>;
    using Sum = Pooled<Real, N, Max>;

    const ForwardJob &forward;
    Stage &stage;
    const PassOutput &output;
    const PassDetail &detail;
    uint32_t lanes; // of a team
    uint32_t column;

    /* The sum of the ids from `at` on, of which there are `left`. It takes at most Count. */
    template <int Count>
    __device__ Sum plain_chunk(uint32_t at, int32_t left) const {
        Packed<T, N> rows[Count];
        float weights[Count];
#pragma unroll
        for (int i = 0; i < Count; i++) {
            bool real = i < left;
            const char *row = (real ? &stage.rows[at] : &stage.rows[Stage::NOTHING])[i];
            rows[i] = load_whole<T, N>(advance(reinterpret_cast<const T *>(row), column, sizeof(T)));
            weights[i] = Kind == WEIGHTED ? (real ? &stage.weights[at] : &stage.weights[Stage::NOTHING])[i] : 1;
        }
        weights[0] = after_loads(weights[0], rows, forward.job.zero);
        Sum sum;
        Vector<float, N> first = widen<T, N>(rows[0]);
#pragma unroll
        for (int i = 1; i < Count; i++) {
            Vector<float, N> row = widen<T, N>(rows[i]);
#pragma unroll
            for (int j = 0; j < N; j++) {
                float &value = sum.values.at[j];
                if constexpr (Kind == WEIGHTED)
                    value = fmaf(weights[i], row.at[j], i == 1 ? __fmul_rn(weights[0], first.at[j]) : value);
                else
                    value = i == 1 ? fmaf(weights[0], first.at[j], row.at[j]) : value + row.at[j];
            }
        }
        return sum;
    }

    __device__ Sum any_chunk(uint32_t at, uint32_t end) const {
        constexpr int IN_FLIGHT = sizeof(T) == 8 ? 2 : 4;
        const eb_batch &batch = forward.job.batch;
        Sum sum;
#pragma unroll 1
        for (; at < end; at += IN_FLIGHT) {
            Packed<T, N> rows[IN_FLIGHT];
            bool real[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                const char *row = stage.rows[at + i < end ? at + i : Stage::NOTHING];
                real[i] = row != forward.space.zeros;
                rows[i] = load_packed<T, N>(reinterpret_cast<const T *>(row) + column, output.dim - column,
                                            detail.has_whole_quads);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                uint32_t position = real[i] ? stage.pass.first_position + at + i : EB_NO_ROW;
                Real weight = 1;
                if (!Max && batch.weights && real[i]) // the staged weights are f32
                    weight = sizeof(Real) == 8 ? load_real<Real>(batch.weights, batch.weight_dtype, position)
                                               : stage.weights[at + i];
                Vector<Real, N> row = widen<T, N>(rows[i]);
#pragma unroll
                for (int j = 0; j < N; j++) {
                    if constexpr (Max)
                        sum.append(j, row.at[j], position);
                    else
                        sum.values.at[j] = fma(weight, row.at[j], sum.values.at[j]);
                }
            }
        }
        return sum;
    }

    /* A whole warp, so that its teams take the same branch. */
    __device__ Sum chunk(uint32_t at, uint32_t end) const {
        int32_t left = (int32_t)end - (int32_t)at;
        if constexpr (!Plain)
            return any_chunk(at, min(end, at + CHUNK));
        else if (__any_sync(ALL_LANES, left > 4))
            return plain_chunk<CHUNK>(at, left);
        else if (__any_sync(ALL_LANES, left > 2))
            return plain_chunk<4>(at, left);
        else
            return plain_chunk<2>(at, left);
    }

    /* A whole warp. */
    __device__ void write(const Sum &sum, uint32_t sample, bool writes) const {
        char *row = output.data + sample * forward.output_pitch;
        uint32_t column = this->column;
        asm volatile("" : "+r"(column)); // as in own_lane
        if constexpr (Plain) {
            write_row(forward, stage, {row, column, output.dim, lanes, writes}, sum.values);
        } else if (writes) {
            store_any_quad(row, (eb_dtype)output.dtype, column, sum.values, output.dim - column,
                           output.has_aligned_quads);
            if constexpr (Max)
                store_packed<uint32_t, N>(detail.winners + (size_t)sample * forward.job.width + column, sum.positions,
                                          output.dim - column, false);
        }
    }

    /* Up to 32 vectors of each row, from this column on. */
    __device__ void walk_slab(uint32_t first_column) {
        lanes = min(divide_up(output.dim - first_column, N), WARP);
        uint32_t lane = own_lane(), teams = small_quotient(WARP, lanes), team = small_quotient(lane, lanes);
        column = first_column + (lane - team * lanes) * N;
#pragma unroll 1
        for (uint32_t done = 0; done < stage.pass.count;) {
            Turn turn(stage, teams, team, done);
            uint32_t end = turn.bag.end(), sharers = turn.sharers;
            Sum sum;
#pragma unroll 1
            for (uint32_t at = turn.first_chunk(); __any_sync(ALL_LANES, at < end); at += sharers * CHUNK) {
                Sum part = chunk(at, end);
                sum.append(part);
#pragma unroll 1
                for (uint32_t next = 1; next < sharers && __any_sync(ALL_LANES, at + next * CHUNK < end); next++)
                    sum.append_from_above(part, next * lanes);
            }
            if (output.divisor != NO_DIVISOR)
                sum.divide(output.divisor == BAG_LENGTH
                               ? end - turn.bag.begin()
                               : forward.space.bag_counts[stage.pass.first_bag + turn.bag.sample()]);
            write(sum, turn.bag.sample(), !turn.is_spare && turn.place == 0);
        }
    }
};

template <class T, Walk Kind>
__device__ __forceinline__ void walk(const ForwardJob &forward, Stage &stage, const PassDetail &detail = {}) {
    Walker<T, Kind> walker = {forward, stage, stage.output, detail};
#pragma unroll 1
    for (uint32_t column = blockIdx.y * WARP * walker.N; column < stage.output.dim;
         column += gridDim.y * WARP * walker.N)
        walker.walk_slab(column);
}

} // namespace eb
