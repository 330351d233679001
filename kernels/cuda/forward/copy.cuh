/* A warp copies its staged rows to neighbouring rows of the output. It numbers all their quads in one sequence, and a
 * lane takes every 32nd, so that no lane idles whatever the dim. */
#pragma once

#include "kernels/cuda/forward/stage.cuh"
#include "kernels/cuda/single_use.cuh"

namespace eb {

struct Copy {
    char *to;
    uint32_t rows;
    uint32_t dim, width; // zeros fill the columns between them
};

/* `Out` is the output's type if the rows and the output are whole, aligned quads of one width, and else void. As a sum
 * of one row, a copy turns -0 into 0. */
template <class T, class Out, bool AsSum>
__device__ __forceinline__ void copy_quads(const ForwardJob &forward, const Stage &stage, const Copy &copy,
                                           bool whole_rows = true) {
    constexpr bool PLAIN = !std::is_void_v<Out>;
    constexpr int IN_FLIGHT = sizeof(T) == 8 ? 2 : PLAIN && sizeof(T) == 2 ? 8 : 4;
    uint32_t lane = own_lane();
    uint32_t quads = divide_up(copy.width, 4);
    uint32_t row = small_quotient(lane, quads), quad = lane - row * quads;
    uint32_t row_step = small_quotient(WARP, quads), quad_step = WARP - row_step * quads;
    int64_t pitch = forward.output_pitch;
    bool whole_output = PLAIN || is_aligned(forward.output, 0, copy.width, 4);
#pragma unroll 1
    while (row < copy.rows) {
        Packed<T, 4> values[IN_FLIGHT] = {};
        uint32_t rows[IN_FLIGHT], columns[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            rows[i] = row;
            uint32_t column = columns[i] = 4 * quad;
            if (row < copy.rows && (PLAIN || column < copy.dim))
                values[i] =
                    load_packed<T, 4>(reinterpret_cast<const T *>(stage.rows[row]) + column, copy.dim - column,
                                      PLAIN || (whole_rows && (column + 4 <= copy.dim || copy.dim == copy.width)));
            quad += quad_step;
            row += row_step + (quad >= quads);
            quad -= quad >= quads ? quads : 0;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (rows[i] >= copy.rows)
                break;
            auto wide = widen<T, 4>(values[i]);
#pragma unroll
            for (auto &value : wide.at)
                value = AsSum ? value + 0 : value;
            char *to = copy.to + rows[i] * pitch;
            if constexpr (!PLAIN)
                store_vector({to, 0, forward.output.dtype}, columns[i], wide, copy.width - columns[i], whole_output);
            else if (!AsSum && forward.outgrows_l2)
                store_once(reinterpret_cast<Out *>(to) + columns[i], narrow<Out>(wide));
            else
                store_output<Out, 4>(to + columns[i] * sizeof(Out), narrow<Out>(wide));
        }
    }
}

/* Neither the table nor the output is f64. */
template <bool AsSum>
__device__ __forceinline__ void copy_plainly(const ForwardJob &forward, const Stage &stage, eb_dtype dtype,
                                             const Copy &copy) {
    with_narrow_type(dtype, [&](auto in) {
        with_narrow_type(forward.output.dtype,
                         [&](auto out) { copy_quads<decltype(in), decltype(out), AsSum>(forward, stage, copy); });
    });
}

} // namespace eb
