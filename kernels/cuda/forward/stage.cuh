/* A warp checks some ids of one feature, and leaves the address of each one's row in shared memory. Padding and bad ids
 * get the address of a row of zeros. Whatever reads the stage need know nothing of ids, caches or guests. */
#pragma once

#include "kernels/cuda/forward/tile.cuh"

namespace eb {

/* The bags that are staged at one time: some whole ones, or one piece of a long one. See pass.cuh. */
struct alignas(16) PassBags {
    uint32_t count;
    uint32_t long_count; // of those that come first in the stage's list, for all teams to share
    uint32_t step;       // from one StagedBag to the next, if all are of one length; else 0, and they are listed
    uint32_t slot;       // of a piece; EB_NO_ROW for whole bags
    uint32_t first_bag, first_position, ids;
    uint32_t are_single_ids;
};

enum Divisor : uint8_t { NO_DIVISOR, BAG_LENGTH, BAG_COUNT };

/* Where a pass's results go. */
struct alignas(16) PassOutput {
    char *data; // the first sample's columns
    uint32_t dim;
    uint16_t dtype;
    bool has_aligned_quads;
    Divisor divisor;
};

/* One for each warp. What it takes is lost to L1, so a launch leaves off the arrays that it has no use for. */
struct alignas(16) Stage {
    static constexpr uint32_t NOTHING = STAGED_IDS; // a chunk of zeros, with weight 0, starts here

    const char *rows[STAGED_IDS + CHUNK];
    uint32_t list[WARP];   // see StagedBag
    alignas(16) Tile tile; // what is left of it
    PassBags pass;
    PassOutput output;
    bool has_fault;
    alignas(16) float weights[STAGED_IDS + CHUNK];

    __device__ void prepare(const ForwardJob &forward) {
        if (lane_id() >= CHUNK)
            return;
        rows[NOTHING + lane_id()] = forward.space.zeros;
        if (forward.job.batch.weights)
            weights[NOTHING + lane_id()] = 0;
    }
};

/* A whole warp. */
__device__ __forceinline__ Stage &warp_stage(const ForwardJob &forward) {
    extern __shared__ Stage stages[];
    return *reinterpret_cast<Stage *>(reinterpret_cast<char *>(stages) +
                                      uniform(threadIdx.x / WARP) * forward.stage_bytes);
}

/* The ids at the positions from `first` on. */
struct StagedIds {
    const eb_table &table;
    uint32_t padding, first, count;
};

/* For the usual ids, with all loads in flight at once. Lanes past the last id repeat it. Returns whether this lane met
 * something that only restage_rows can handle. */
template <class Id, int Rounds, bool Weighted>
__device__ __forceinline__ bool stage_plainly(const ForwardJob &forward, Stage &stage, const StagedIds &staged) {
    const eb_batch &batch = forward.job.batch;
    uint32_t lane = own_lane();
    Id ids[Rounds];
    float weights[Rounds];
#pragma unroll
    for (int round = 0; round < Rounds; round++) {
        uint32_t position = min(staged.first + lane + round * WARP, staged.first + staged.count - 1);
        ids[round] = *advance(static_cast<const Id *>(batch.indices), position, sizeof(Id));
        if constexpr (Weighted)
            weights[round] = *advance(static_cast<const float *>(batch.weights), position, sizeof(float));
    }
    const eb_table &table = staged.table;
    const char *base = static_cast<const char *>(table.weights);
    uint32_t pitch = (uint32_t)table.stride * eb_dtype_size(table.dtype), rows = table.rows;
    bool is_unusual = (table.map != nullptr) | ((uint64_t)table.stride >= 1 << 29);
    uint32_t limit = table.ids ? EB_FIRST_GUEST : rows;
#pragma unroll
    for (int round = 0; round < Rounds; round++) {
        uint32_t row = (uint32_t)ids[round];
        is_unusual |= ids[round] >= limit;
        stage.rows[round * WARP + lane] = row == staged.padding ? forward.space.zeros : advance(base, row, pitch);
        if constexpr (Weighted)
            stage.weights[round * WARP + lane] = row == staged.padding ? 0 : weights[round];
    }
    return is_unusual;
}

/* A whole warp, for any ids, table and weights. Returns whether it noted a fault. */
__device__ __forceinline__ bool restage_rows(const ForwardJob &forward, Stage &stage, const StagedIds &staged) {
    const Job &job = forward.job;
    const eb_table &table = staged.table;
    bool has_bad_id = false, spoils = forward.spoils_bad_bags && !job.skip_bad_indices;
#pragma unroll 1
    for (uint32_t at = own_lane(); at < staged.count; at += WARP) {
        uint64_t id = job.id(staged.first + at);
        const char *row = forward.space.zeros;
        float weight = 0;
        if (id >= eb_index_limit(&table)) {
            if (blockIdx.y == 0 && forward.notes_bad_ids)
                note_bad_id(job, forward.space, forward.reporter, staged.first + at);
            has_bad_id = true;
            row = spoils ? forward.space.nans : row;
        } else if (id != staged.padding) {
            uint32_t place = place_of(table, (uint32_t)id);
            row = eb_is_guest(&table, place) ? eb_guest_at(job.guests.data, job.guests.pitch, place)
                                             : static_cast<const char *>(table.weights) +
                                                   strides_to(table, place) * table.stride * eb_dtype_size(table.dtype);
            if (job.batch.weights)
                weight = eb_load_f32(job.batch.weights, job.batch.weight_dtype, staged.first + at);
        }
        stage.rows[at] = row;
        if (job.batch.weights)
            stage.weights[at] = weight;
    }
    if (!__any_sync(ALL_LANES, has_bad_id) || job.skip_bad_indices)
        return false;
        /* Ones in every bit are NaN in every type. */
#pragma unroll 1
    for (uint32_t at = own_lane(); spoils && at < round_up(table.dim, 8) * eb_dtype_size(table.dtype); at += WARP)
        forward.space.nans[at] = -1;
    return true;
}

struct StageReport {
    bool may_have_zeros, has_fault;
};

/* A whole warp. */
template <bool Pooled>
__device__ __forceinline__ StageReport stage_rows(const ForwardJob &forward, Stage &stage, const StagedIds &staged) {
    const eb_batch &batch = forward.job.batch;
    auto stage_as = [&](auto id, auto weighted) {
        using Id = decltype(id);
        constexpr bool WEIGHTED = decltype(weighted)::value;
        return staged.count <= 2 * WARP   ? stage_plainly<Id, 2, WEIGHTED>(forward, stage, staged)
               : staged.count <= 4 * WARP ? stage_plainly<Id, 4, WEIGHTED>(forward, stage, staged)
                                          : stage_plainly<Id, STAGED_IDS / WARP, WEIGHTED>(forward, stage, staged);
    };
    auto stage_ids = [&](auto weighted) {
        return batch.index_dtype == EB_I64 ? stage_as(uint64_t{}, weighted) : stage_as(uint32_t{}, weighted);
    };
    if (staged.count == 0)
        return {};
    bool is_unusual = !Pooled || !batch.weights      ? stage_ids(std::false_type{})
                      : batch.weight_dtype == EB_F32 ? stage_ids(std::bool_constant<Pooled>{})
                                                     : true;
    if (!__any_sync(ALL_LANES, is_unusual))
        return {staged.padding != EB_NO_ROW, false};
    return {true, restage_rows(forward, stage, staged)};
}

template <class Out, int N>
__device__ __forceinline__ void store_output(char *to, const Packed<Out, N> &packed) {
    store_packed<Out, N>(reinterpret_cast<Out *>(to), packed, N, true);
}

} // namespace eb
