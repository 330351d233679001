/* Summing by row: what its kernels share. Each is a template over an ending, which takes a row's summed gradient:
 *
 *   Ending::Rows<Real> rows = ending.open<Real>(sum, segment, table, step)     once for each tile
 *   Destination to = rows.claim(row, entry)          one thread, once for each row
 *   rows.fetch(held, to, team)                       loads that need not wait for the sum
 *   rows.prefetch_row(to, team)                      only if IS_LEAN: a hint, some time before a fetch
 *   rows.finish(held, to, team, sum, real)           whole warps, with the sum in registers
 *   rows.stream(to, lanes, real, gradient)           a whole warp, with the sum in memory
 *   ending.close(table)                              once for each table that is not frozen, if the batch is good
 *   ending.begin_block(), ending.end_block()         the whole block, around all of the above
 *   Ending::IS_LEAN                                  it is the usual one, and worth compiling for more shapes of row
 *   Ending::HOLDS_STATE                              `held` may take three times the registers of the sum */
#pragma once

#include "kernels/cuda/backward/gradient_source.cuh"
#include "kernels/cuda/backward/team.cuh"
#include "kernels/cuda/grouping/packed_source.cuh"

namespace eb {

struct SumJob {
    Job job;
    Incoming incoming;
    GroupSpace group;
    SumSpace space;
    TableClass table_class;
    uint32_t unit_bytes; // of a PlainSource; as a constant it would compile to shifts and carries
    bool aligned;        // all of the class's quads of the gradient
    bool is_ordered;     // by sum_order.cu

    __device__ const uint32_t *class_tiles() const {
        return group.class_tiles + table_class * (job.segment_count + 1);
    }

    /* A bad batch has no tiles. The totals are settled before the tiles start, so a later kernel may read them before
     * it waits for the tiles to end. */
    __device__ SumTotals totals() const {
        uint32_t faulted = *job.faulted;
        SumTotals planned = *group.sum_totals;
        return {faulted ? 0 : planned.tiles, planned.folds};
    }
};

/* Neighbours among one segment's sorted occurrences. */
struct SumTile : SummedSegment {
    uint32_t segment, index; // the index is among the tiles of all classes
    uint32_t first, count;   // of its occurrences
    uint32_t tiles_in_class;
    uint32_t first_number, segment_tiles; // the segment's tiles among those of the class

    __device__ bool segment_has(uint32_t number) const {
        return number - first_number < segment_tiles;
    }

    /* Becomes the tile of this number, which its segment must have. */
    __device__ void move_to(const SumJob &sum, uint32_t number) {
        uint32_t skipped = number - first_number;
        if (sum.is_ordered)
            skipped = sum.space.order[first_tile + skipped];
        index = first_tile + skipped;
        first = start + skipped * tile_size;
        count = min(tile_size, end - first);
    }

    /* With no head that goes on, and no tail. */
    __device__ SumSeam empty_seam(TableClass table_class, int64_t step) const {
        uint8_t place = (index - first_tile) % WINDOW;
        return {{EB_NO_ROW, 0}, segment, table, dim, false, (uint8_t)table_class, place, step};
    }

    __device__ PackedSource packed_source(const Job &job) const {
        return PackedSource::of(job, by_position && job.pooled && only_feature != EB_NO_ROW, end - start);
    }

    struct Origin {
        uint32_t bag, position; // the bag only if pooled, and the position only if by_position
    };

    __device__ Origin origin_of(const SumJob &sum, uint32_t sorted_source) const {
        const Job &job = sum.job;
        if (PackedSource packed = packed_source(job); packed.fits())
            return {only_feature * job.batch.size + packed.sample(sorted_source),
                    job.offset(only_feature * job.batch.size) + packed.item(sorted_source)};
        return {by_position && job.pooled ? sum.group.bag_of[sorted_source] : sorted_source, sorted_source};
    }
};

/* A whole warp finds a tile by its number in the class. The count is 0 if there is none, or the batch is bad. The table
 * may have been frozen since its occurrences were sorted. */
__device__ inline SumTile find_tile(const SumJob &sum, uint32_t number) {
    const Job &job = sum.job;
    const uint32_t *first_tiles = sum.class_tiles();
    uint32_t faulted = *job.faulted, tiles = first_tiles[job.segment_count];
    uint32_t segment = range_of(first_tiles, job.segment_count, number);
    SumTile tile = {sum.group.summed[segment], segment};
    tile.tiles_in_class = tiles;
    tile.first_number = first_tiles[segment];
    tile.segment_tiles = first_tiles[segment + 1] - tile.first_number;
    if (!faulted && number < tiles)
        tile.move_to(sum, number);
    return tile;
}

/* One sorted occurrence, and the rows on either side of it. Only loads, with no test that would stand between them:
 * the sorted arrays have room to spare at both ends. */
struct Neighbourhood {
    uint32_t row, source, row_before, row_after;

    static __device__ Neighbourhood at(const Sorted *sorted) {
        Sorted own = *sorted;
        return {own.row, own.source, sorted[-1].row, sorted[1].row};
    }
};

/* One occurrence of a tile, and how it stands to its neighbours. Padding equals nothing. */
struct Entry {
    uint32_t row, source;
    bool follows_same, precedes_same;

    static __device__ Entry of(const Neighbourhood &read, const SumTile &tile, uint32_t item) {
        bool real = item < tile.count && read.row != EB_NO_ROW;
        if (item < tile.count && read.row < read.row_before && item != tile.start - tile.first)
            __trap(); // see rank_items in grouping/sort_tile.cuh
        return {real ? read.row : EB_NO_ROW, read.source,
                real && read.row == read.row_before && item != tile.start - tile.first,
                real && read.row == read.row_after && item != tile.end - tile.first - 1};
    }
};

/* How many of the segment's occurrences are of this row. The two searches go in step, so their loads overlap. */
__device__ inline uint32_t frequency_of(const SumJob &sum, const SumTile &tile, uint32_t row) {
    const Sorted *sorted = sum.group.sorted[0] + tile.start;
    uint32_t count = tile.end - tile.start, below = 0, up_to = 0;
    for (uint32_t leap = 1U << (bit_width(count) - 1); leap > 0; leap /= 2) {
        uint32_t low = sorted[min(below + leap, count) - 1].row, high = sorted[min(up_to + leap, count) - 1].row;
        below = low < row ? min(below + leap, count) : below;
        up_to = high <= row ? min(up_to + leap, count) : up_to;
    }
    return up_to - below;
}

template <class Real>
__device__ __forceinline__ Source<Real> source_of(const SumJob &sum, const SumTile &tile, uint32_t row,
                                                  uint32_t sorted_source, bool by_frequency) {
    const Job &job = sum.job;
    auto [bag, position] = tile.origin_of(sum, sorted_source);
    uint32_t feature = tile.only_feature != EB_NO_ROW ? tile.only_feature : bag / job.batch.size;
    Source<Real> source = source_of<Real>(job, sum.incoming, feature, bag, position, true);
    source.factor *= (Real)sum.incoming.scale;
    if (by_frequency)
        source.factor /= (Real)frequency_of(sum, tile, row);
    return source;
}

/* For an ending that just puts each quad somewhere, with put(to, column, quad). */
template <class Rows, class Real>
struct PutsQuads {
    template <int Quads>
    struct Held {};

    template <int Quads>
    __device__ void fetch(Held<Quads> &, Destination, const Team &) const {}

    template <int Quads>
    __device__ void finish(const Held<Quads> &, Destination to, const Team &team, Quad<Real> (&sums)[Quads],
                           bool real) const {
        const Rows &rows = static_cast<const Rows &>(*this);
#pragma unroll
        for (int quad = 0; quad < Quads; quad++)
            if (real && team.has(quad))
                rows.put(to, team.column(quad), sums[quad]);
    }

    template <class Gradient>
    __device__ void stream(Destination to, uint32_t lanes, bool real, Gradient gradient) const {
        const Rows &rows = static_cast<const Rows &>(*this);
        for (uint32_t column = (lane_id() & (lanes - 1)) * 4; real && column < rows.dim; column += 4 * lanes)
            rows.put(to, column, gradient(column));
    }
};

} // namespace eb
