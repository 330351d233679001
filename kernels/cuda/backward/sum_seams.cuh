/* Finishes the rows that cross tiles, after all the tiles are summed.
 *
 * Such a row left a tail in the tile where it starts, and a head in each later tile that it reaches. A crew (team.cuh)
 * owns the seam of one tile at a time: it adds those heads to the tile's tail and hands the row to the ending. Where
 * the row needs less than a warp, the warp's teams take turns at the heads. Which team adds which head depends only on
 * the row's tiles, so the result repeats. In a large batch, sum_folds.cu has shortened the long chains of heads. */
#pragma once

#include "kernels/cuda/backward/sum_chain.cuh"
#include "kernels/cuda/backward/sum_job.cuh"

namespace eb {

template <class Ending, bool Streamed>
constexpr uint32_t SEAM_BLOCKS_PER_SM = Streamed || Ending::HOLDS_STATE ? 2 : 3;

struct SeamLaunch {
    Crew crew;
    bool closes; // exactly one of a backward's launches does
};

template <class Ending>
__device__ __forceinline__ void finish_seam(const SumJob &sum, const Ending &ending, const Team &team,
                                            const SumSeam &seam, uint32_t index, Chain chain, uint32_t count) {
    constexpr int IN_FLIGHT = Ending::HOLDS_STATE ? 4 : 3; // as many as the registers hold
    const Partials &partials = sum.space.partials;
    uint32_t shift = __ffs(team.lanes) - 1, turn = lane_id() >> shift, turns = max(WARP >> shift, 1U);
    auto load = [&](const float *partial, int quad, bool wanted) {
        return wanted && team.has(quad) ? load_whole<float, 4>(partial + team.column(quad)) : Quad<float>{};
    };
    Quad<float> sums[2] = {load(partials.tail<float>(index), 0, turn == 0),
                           load(partials.tail<float>(index), 1, turn == 0)};
    auto rows = ending.template open<float>(sum, seam.segment, seam.table, seam.step);
    typename decltype(rows)::template Held<2> held = {};
    if (turn == 0)
        rows.fetch(held, seam.tail, team);
#pragma unroll 1
    for (uint32_t first = turn; first < count; first += IN_FLIGHT * turns) {
        Quad<float> heads[2 * IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < 2 * IN_FLIGHT; i++)
            heads[i] =
                load(partials.head<float>(chain.tile(first + i / 2 * turns)), i % 2, first + i / 2 * turns < count);
        float one = after_loads(1, heads, sum.job.zero);
#pragma unroll
        for (int i = 0; i < 2 * IN_FLIGHT; i++)
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i % 2].at[j] = fmaf(one, heads[i].at[j], sums[i % 2].at[j]);
    }
    for (uint32_t distance = team.lanes; distance < WARP; distance *= 2)
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i / 4].at[i % 4] += __shfl_xor_sync(ALL_LANES, sums[i / 4].at[i % 4], distance);
    rows.finish(held, seam.tail, team, sums, turn == 0);
}

/* A whole warp. A lane reads back only the quads that it wrote. */
template <class Real, class Ending>
__device__ void finish_streamed_seam(const SumJob &sum, const Ending &ending, const SumSeam &seam, uint32_t index,
                                     Chain chain, uint32_t count) {
    Quad<Real> *sums = sum.space.partials.tail<Quad<Real>>(index);
    for (uint32_t quad = lane_id(); 4 * quad < seam.dim; quad += WARP) {
        Quad<Real> total = sums[quad];
        chain.add_heads<32 / sizeof(Real)>(total, sum.space.partials, quad, count, sum.job.zero);
        sums[quad] = total;
    }
    ending.template open<Real>(sum, seam.segment, seam.table, seam.step)
        .stream(seam.tail, WARP, true, [&](uint32_t column) { return sums[column / 4]; });
}

template <bool Streamed>
__device__ __forceinline__ bool takes_seam(const SumJob &sum, const SeamLaunch &call, const SumSeam &seam) {
    return seam.tail.row != EB_NO_ROW && seam.table_class == sum.table_class && (Streamed || call.crew.takes(seam.dim));
}

template <bool Streamed, class Ending>
__device__ __forceinline__ void visit_seam(const SumJob &sum, const Ending &ending, const SeamLaunch &call,
                                           uint32_t index, SumTotals totals) {
    SumSeam seam = sum.space.seams[index];
    Chain chain = {index + 1};
    uint32_t count = 0, going_on = chain.going_on(sum.space, 0, totals.tiles);
    if (!takes_seam<Streamed>(sum, call, seam))
        return;
    if (totals.folds && going_on & 1) {
        chain.single = WINDOW - 1 - seam.place;
        going_on = chain.going_on(sum.space, 0, totals.tiles);
    }
    for (; going_on & 1; going_on = chain.going_on(sum.space, count += WARP, totals.tiles)) {
        uint32_t columns = lane_id() <= __ffs(~going_on) - 1U ? min(seam.dim, BLOCK_MAX_DIM) : 0;
        for (uint32_t column = 0; column < columns; column += 16) // a long chain has left L2
            prefetch(sum.space.partials.head<float>(chain.tile(count + lane_id())) + column);
        if (going_on != ALL_LANES)
            break;
    }
    count += __ffs(~going_on);
    if constexpr (Streamed)
        with_sum_type(sum.job.tables[seam.table].dtype,
                      [&](auto real) { finish_streamed_seam<decltype(real)>(sum, ending, seam, index, chain, count); });
    else
        finish_seam(sum, ending, call.crew.team(seam.dim), seam, index, chain, count);
}

/* Step counts come from the seams and not from the tables, so this is free to raise them. */
template <class Ending>
__device__ __forceinline__ void close_backward(const SumJob &sum, const Ending &ending) {
    const Job &job = sum.job;
    uint32_t threads = gridDim.x * BLOCK, from_last = threads - 1 - (blockIdx.x * BLOCK + threadIdx.x);
    if (from_last < TABLE_CLASSES)
        sum.space.drawn_tiles[from_last] = 0;
    for (uint32_t segment = from_last; segment < job.segment_count; segment += threads)
        if (eb_table &table = job.tables[job.segments[segment].table]; !table.frozen && !*job.faulted)
            ending.close(table);
}

/* One wave of blocks. */
template <class Ending, bool Streamed>
__global__ void __launch_bounds__(BLOCK, SEAM_BLOCKS_PER_SM<Ending, Streamed>)
    sum_seams_kernel(const __grid_constant__ SumJob sum, const __grid_constant__ Ending ending, SeamLaunch call) {
    ending.begin_block();
    SumTotals totals = sum.totals();
    sum.job.sibling.begin();
    uint32_t crews = call.crew.count();
    for (uint32_t first = call.crew.number(); first < totals.tiles; first += WARP * crews) {
        uint32_t mine = first + lane_id() * crews, todo = 1;
        if (totals.tiles > crews)
            todo =
                __ballot_sync(ALL_LANES, mine < totals.tiles && takes_seam<Streamed>(sum, call, sum.space.seams[mine]));
#pragma unroll 1
        for (; todo; todo &= todo - 1)
            visit_seam<Streamed>(sum, ending, call, first + (__ffs(todo) - 1) * crews, totals);
    }
    if (call.closes)
        close_backward(sum, ending);
    ending.end_block();
    sum.job.sibling.end();
}

} // namespace eb
