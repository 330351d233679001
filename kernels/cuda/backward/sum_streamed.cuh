/* Sums the rows that no team can hold in its registers: those of f64 tables, and those wider than 2,048.
 *
 * A warp owns a tile of at most 32 sorted occurrences, and takes its rows one after another. It adds a row's
 * occurrences in order, 512 columns at a time, into the tile's partial sum in memory, and the ending reads that.
 * The sort fixes that order, so the result repeats. */
#pragma once

#include "kernels/cuda/backward/sum_job.cuh"

namespace eb {

constexpr uint32_t STREAMED_BLOCKS_PER_SM = 2;

/* Sums the sources of lanes [first, end), in order, into `partial`. */
template <class Real, class T>
__device__ void sum_sources(const SumJob &sum, const Source<Real> &mine, uint32_t first, uint32_t end, uint32_t dim,
                            bool whole, Quad<Real> *partial) {
    constexpr int QUADS = 4;
    const T *gradient = static_cast<const T *>(sum.incoming.gradient.data);
    for (uint32_t band = 0; band < dim; band += 4 * QUADS * WARP) {
        Quad<Real> sums[QUADS] = {};
        for (uint32_t lane = first; lane < end; lane++) {
            Source<Real> source = source_from_lane(mine, lane);
            Packed<T, 4> loaded[QUADS] = {};
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++)
                if (uint32_t column = band + 4 * (quad * WARP + lane_id()); column < dim)
                    loaded[quad] = load_packed<T, 4>(gradient + source.at + column, dim - column, whole);
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++)
                add_source(
                    sums[quad], widen<T, 4, Real>(loaded[quad]),
                    load_winners(sum.job, sum.incoming, source, band + 4 * (quad * WARP + lane_id()), dim, whole),
                    sum.incoming, source);
        }
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++)
            if (uint32_t column = band + 4 * (quad * WARP + lane_id()); column < dim)
                partial[column / 4] = sums[quad];
    }
}

/* A lane owns one entry of the tile, and the same quads of every row, so it reads back only what it wrote. */
template <class Real, class Ending>
__device__ void sum_streamed_tile(const SumJob &sum, const Ending &ending, const SumTile &tile, const eb_table &table,
                                  SumSeam &seam) {
    auto rows = ending.template open<Real>(sum, tile.segment, tile.table, seam.step);
    uint32_t at = tile.first + lane_id();
    Entry entry = Entry::of(Neighbourhood::at(sum.group.sorted[0] + at), tile, lane_id());
    bool real = entry.row != EB_NO_ROW;
    Source<Real> source =
        real ? source_of<Real>(sum, tile, entry.row, entry.source, table.scale_grad_by_freq) : Source<Real>{};
    Destination mine = real && !entry.follows_same ? rows.claim(entry.row, at) : Destination{};
    bool whole = __all_sync(ALL_LANES, is_aligned(sum.incoming.gradient, (uint32_t)source.at, table.dim, 4));
    uint32_t follows = __ballot_sync(ALL_LANES, entry.follows_same);
    uint32_t precedes = __ballot_sync(ALL_LANES, entry.precedes_same);
    uint32_t count = __popc(__ballot_sync(ALL_LANES, real));
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        for (end = first + 1; end < count && follows >> end & 1;)
            end++;
        bool is_head = follows >> first & 1, goes_on = precedes >> (end - 1) & 1;
        Destination to = {__shfl_sync(ALL_LANES, mine.row, first), __shfl_sync(ALL_LANES, mine.detail, first)};
        Quad<Real> *partial =
            is_head ? sum.space.partials.head<Quad<Real>>(tile.index) : sum.space.partials.tail<Quad<Real>>(tile.index);
        with_type(sum.incoming.gradient.dtype, [&](auto type) {
            sum_sources<Real, decltype(type)>(sum, source, first, end, table.dim, whole, partial);
        });
        if (is_head)
            seam.head_goes_on = goes_on;
        else if (goes_on)
            seam.tail = to;
        else
            rows.stream(to, WARP, true, [&](uint32_t column) { return partial[column / 4]; });
    }
}

template <class Ending>
__global__ void __launch_bounds__(BLOCK, STREAMED_BLOCKS_PER_SM)
    sum_streamed_kernel(const __grid_constant__ SumJob sum, const __grid_constant__ Ending ending) {
    ending.begin_block();
    sum.job.sibling.begin();
    for (uint32_t number = warp_in_grid();; number += gridDim.x * (BLOCK / WARP)) {
        SumTile tile = find_tile(sum, number);
        if (tile.count == 0)
            break;
        const eb_table &table = sum.job.tables[tile.table];
        SumSeam seam = tile.empty_seam(STREAMED, table.steps + 1);
        if (!table.frozen)
            with_sum_type(table.dtype,
                          [&](auto real) { sum_streamed_tile<decltype(real)>(sum, ending, tile, table, seam); });
        if (lane_id() == 0)
            sum.space.seams[tile.index] = seam;
    }
    ending.end_block();
    sum.job.sibling.end();
}

} // namespace eb
