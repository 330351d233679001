/* A warp pools the bags whose rows it has staged.
 *
 * A team is as many lanes as a row has 16-byte vectors, and takes one chunk of a bag at a time. Usually each team has a
 * bag of its own. Where there are fewer bags than teams, neighbouring teams take a bag's chunks in turn, and the first
 * of them adds up the chunks' sums. The additions are the same either way. With two teams, and a letter for each bag:
 *
 *     team 0    a0 a1   c0 c2
 *     team 1    b0      c1 c3
 */
#pragma once

#include "kernels/cuda/forward/pool_write.cuh"
#include "kernels/cuda/forward/pooled.cuh"

namespace eb {

struct StagedBag {
    static constexpr uint32_t BITS = 9, MASK = (1U << BITS) - 1;
    static_assert(STAGED_IDS <= MASK);
    uint32_t word;

    static __device__ StagedBag of(uint32_t begin, uint32_t end, uint32_t divisor, uint32_t sample) {
        return {begin + (end << BITS) + (divisor << 2 * BITS) + (sample << 3 * BITS)};
    }
    /* Its entries of the stage. */
    __device__ uint32_t begin() const {
        return word & MASK;
    }
    __device__ uint32_t end() const {
        return word >> BITS & MASK;
    }
    __device__ uint32_t divisor() const {
        return word >> 2 * BITS & MASK;
    }
    /* From the pass's first. */
    __device__ uint32_t sample() const {
        return word >> 3 * BITS;
    }
};

/* What only the slow walks need. */
struct PassDetail {
    uint32_t *winners; // as Pass::to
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
    const Pass &pass;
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
                rows[i] = load_packed<T, N>(reinterpret_cast<const T *>(row) + column, pass.dim - column,
                                            detail.has_whole_quads);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                uint32_t position = real[i] ? pass.first_position + at + i : EB_NO_ROW;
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
        char *row = pass.to + sample * forward.output_pitch;
        uint32_t column = this->column;
        asm volatile("" : "+r"(column)); // as in own_lane
        if constexpr (Plain) {
            write_row(forward, stage, {row, column, pass.dim, lanes, writes}, sum.values);
        } else if (writes) {
            store_any_quad(row, pass.to_dtype, column, sum.values, pass.dim - column, pass.has_aligned_quads);
            if constexpr (Max)
                store_packed<uint32_t, N>(detail.winners + (size_t)sample * forward.job.width + column, sum.positions,
                                          pass.dim - column, false);
        }
    }

    /* Up to 32 vectors of each row, from this column on. */
    __device__ void walk_slab(uint32_t first_column) {
        lanes = min(divide_up(pass.dim - first_column, N), WARP);
        uint32_t lane = own_lane(), teams = small_quotient(WARP, lanes), team = small_quotient(lane, lanes);
        column = first_column + (lane - team * lanes) * N;
#pragma unroll 1
        for (uint32_t done = 0; done < pass.bags;) {
            uint32_t bags = done < pass.long_bags ? 1 : min(teams, pass.bags - done);
            uint32_t sharers = 1, mine = team, turn = 0;
            if (2 * bags <= teams) {
                sharers = small_quotient(teams, bags);
                mine = small_quotient(team, sharers);
                turn = team - mine * sharers;
            }
            StagedBag bag = {stage.bags[done + min(mine, bags - 1)]}; // idle lanes repeat loads, which is free
            done += bags;
            Sum sum;
#pragma unroll 1
            for (uint32_t at = bag.begin() + turn * CHUNK; __any_sync(ALL_LANES, at < bag.end());
                 at += sharers * CHUNK) {
                Sum part = chunk(at, bag.end());
                sum.append(part);
#pragma unroll 1
                for (uint32_t next = 1; next < sharers && __any_sync(ALL_LANES, at + next * CHUNK < bag.end()); next++)
                    sum.append_from_above(part, next * lanes);
            }
            sum.divide(bag.divisor());
            write(sum, bag.sample(), mine < bags && turn == 0);
        }
    }
};

template <class T, Walk Kind>
__device__ __forceinline__ void walk(const ForwardJob &forward, Stage &stage, const PassDetail &detail = {}) {
    const Pass &pass = stage.pass;
    Walker<T, Kind> walker = {forward, stage, pass, detail};
#pragma unroll 1
    for (uint32_t column = blockIdx.y * WARP * walker.N; column < pass.dim; column += gridDim.y * WARP * walker.N)
        walker.walk_slab(column);
}

} // namespace eb
