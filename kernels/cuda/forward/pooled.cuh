/* One lane's columns of a bag's result, or of a part of it. */
#pragma once

#include "kernels/cuda/vector.cuh"

namespace eb {

template <class Real, int N, bool Max>
struct Pooled {
    Vector<Real, N> values = {};
    Vector<uint32_t, Max ? N : 1> positions; // under max, where each value came from

    __device__ Pooled() {
#pragma unroll
        for (uint32_t &position : positions.at)
            position = EB_NO_ROW;
    }

    /* Under max the first NaN wins, and else the first of equals. */
    __device__ void append(int i, Real later, uint32_t position) {
        Real &value = values.at[i];
        if constexpr (!Max) {
            value += later;
        } else if (position != EB_NO_ROW && (positions.at[i] == EB_NO_ROW || (!(later <= value) && value == value))) {
            value = later;
            positions.at[i] = position;
        }
    }

    __device__ void append(const Pooled &later) {
#pragma unroll
        for (int i = 0; i < N; i++)
            append(i, later.values.at[i], later.positions.at[Max ? i : 0]);
    }

    /* A whole warp: each lane appends what the lane `distance` above it offers. */
    __device__ void append_from_above(const Pooled &offered, uint32_t distance) {
#pragma unroll
        for (int i = 0; i < N; i++)
            append(i, __shfl_down_sync(ALL_LANES, offered.values.at[i], distance),
                   Max ? __shfl_down_sync(ALL_LANES, offered.positions.at[Max ? i : 0], distance) : 0);
    }

    /* For a mean over `count` rows. In f32 one reciprocal serves all the columns, and a correction by the remainder
     * then gives what a division would, in half the instructions. */
    __device__ void divide(uint32_t count) {
        if (Max || count <= 1)
            return;
        Real divisor = (Real)count, reciprocal = 1 / divisor;
#pragma unroll
        for (Real &sum : values.at) {
            if constexpr (std::is_same_v<Real, double>) {
                sum /= divisor;
            } else {
                float guess = __fmul_rn(sum, reciprocal), remainder = fmaf(-guess, divisor, sum);
                sum = isnan(remainder) ? guess : fmaf(remainder, reciprocal, guess);
            }
        }
    }
};

} // namespace eb
