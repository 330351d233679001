/* A team writes its pooled row. */
#pragma once

#include "kernels/cuda/forward/stage.cuh"

namespace eb {

/* Room for rows on their way to columns that are not aligned. It lies at the end of the warp's stage. */
using Outgoing = Vector<uint32_t, 8>[WARP];

/* Where a lane's N columns go. */
struct Target {
    char *row;
    uint32_t column, dim;
    uint32_t lanes; // of the team
    bool writes;    // if not, the lane only keeps the warp company
};

template <class Out, int N>
__device__ __forceinline__ void write_quads(const Target &target, const Packed<Out, N> &packed) {
    char *to = advance(target.row, target.column, sizeof(Out));
    bool is_full = N == 4 || target.column + 4 < target.dim;
    if (N == 4 || (sizeof packed == 16 && is_full && (uintptr_t)to % 16 == 0))
        return store_output<Out, N>(to, packed);
    Packed<Out, 4> quads[N / 4];
    memcpy(quads, &packed, sizeof packed);
    store_output<Out, 4>(to, quads[0]);
    if (is_full)
        store_output<Out, 4>(to + sizeof *quads, quads[N / 4 - 1]);
}

/* A whole warp. A store that fills only part of a sector costs L2 far more than its bytes. So a team puts its row in
 * shared memory and cuts it anew, into the 16-byte vectors of the output. Only the few elements at each end are stored
 * one by one. */
template <class Out, int N>
__device__ __forceinline__ void write_unaligned(Outgoing &outgoing, const Target &target,
                                                const Packed<Out, N> &packed) {
    uint32_t lane = target.column / N % WARP, first_column = target.column - lane * N;
    uint32_t bytes = target.writes ? min(target.dim - first_column, WARP * N) * (uint32_t)sizeof(Out) : 0;
    auto *own = reinterpret_cast<Packed<Out, N> *>(outgoing) + own_lane();
    const char *row = reinterpret_cast<const char *>(own - lane);
    char *to = advance(target.row, first_column, sizeof(Out));
    uint32_t lead = min(-(uint32_t)(uintptr_t)to % 16, bytes), body = (bytes - lead) & ~15U;
    *own = packed;
    __syncwarp();
#pragma unroll
    for (uint32_t turn = 0; turn < divide_up(sizeof packed, 16); turn++) {
        uint32_t at = 16 * (lane + turn * target.lanes);
        if (at >= body)
            break;
        const uint32_t *words = reinterpret_cast<const uint32_t *>(row + at + (lead & ~3U));
        Quad<uint32_t> vector;
#pragma unroll
        for (int i = 0; i < 4; i++) // the fifth word lies in `outgoing`, whose lanes are twice as wide as these
            vector.at[i] = sizeof(Out) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * lead);
        store_output<uint32_t, 4>(to + (lead + at), vector);
    }
#pragma unroll 1
    for (uint32_t edge = lane * sizeof(Out); edge < bytes - body; edge += target.lanes * sizeof(Out)) {
        uint32_t at = edge < lead ? edge : edge + body;
        *reinterpret_cast<Out *>(to + at) = *reinterpret_cast<const Out *>(row + at);
    }
    __syncwarp();
}

/* A whole warp, into an output that is not f64. */
template <int N>
__device__ __forceinline__ void write_row(const ForwardJob &forward, Stage &stage, const Target &target,
                                          const Vector<float, N> &values) {
    auto write = [&](auto type, const auto &packed) {
        using Out = decltype(type);
        char *end_of_stage = reinterpret_cast<char *>(&stage) + forward.stage_bytes;
        if (!stage.output.has_aligned_quads)
            write_unaligned<Out, N>(reinterpret_cast<Outgoing *>(end_of_stage)[-1], target, packed);
        else if (target.writes)
            write_quads<Out, N>(target, packed);
    };
    if (stage.output.dtype == EB_F32)
        write(float{}, values);
    else // once rounded, the two 16-bit types are stored alike
        write(F16{}, stage.output.dtype == EB_F16 ? narrow<F16>(values) : narrow<BF16>(values));
}

/* For the rare paths. A call, as it is long and they are many. */
template <class Real>
__device__ __noinline__ void store_any_quad(char *row, eb_dtype dtype, uint32_t column, Quad<Real> values,
                                            uint32_t count, bool whole) {
    store_vector({row, 0, dtype}, column, values, count, whole);
}

} // namespace eb
