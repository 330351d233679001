#include "kernels/cuda/backward/aligned_columns.cuh"
#include "kernels/cuda/forward/tiling.cuh"
#include "kernels/cuda/grouping/sort_tiling.cuh"
#include "kernels/cuda/grouping/sum_tiling.cuh"
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/workspace.cuh"

namespace eb {
namespace {

void take_partials(Carver &carver, Partials &partials, size_t tiles, size_t bytes) {
    partials.sum_bytes = bytes;
    carver.take(partials.data, 2 * tiles * bytes);
}

size_t sum_bytes(const eb_lookup &lookup) {
    return (size_t)round_up(lookup.max_dim, 8) * (lookup.has_f64 ? sizeof(double) : sizeof(float));
}

void take_forward(Carver &carver, const eb_lookup &lookup, ForwardSpace &space) {
    size_t bags = (size_t)lookup.feature_count * lookup.max_batch_size;
    size_t slots = lookup.pooled ? piece_slots(lookup.max_indices) : 0;
    carver.take(space.first_fault, 1);
    carver.take(space.finished_blocks, 1);
    carver.take(space.has_reporter, 1);
    carver.take(space.zeros, sum_bytes(lookup));
    carver.take(space.nans, sum_bytes(lookup));
    carver.take(space.bag_counts, lookup.has_mean ? bags : 0);
    carver.take(space.winners, lookup.has_max ? (size_t)lookup.max_batch_size * lookup.width : 0);
    carver.take(space.arrivals, slots);
    carver.take(space.piece_counts, slots);
    take_partials(carver, space.values, slots / 2, sum_bytes(lookup));
    take_partials(carver, space.positions, slots / 2,
                  lookup.has_max ? round_up(lookup.max_dim, 8) * sizeof(uint32_t) : 0);
}

void take_group(Carver &carver, const eb_lookup &lookup, GroupSpace &space) {
    size_t bounds = (size_t)lookup.segment_count + 1;
    carver.take(space.progress, 1);
    carver.take(space.sort_segments, lookup.segment_count);
    carver.take(space.member_starts, (size_t)lookup.feature_count + 1);
    carver.take(space.starts, bounds);
    carver.take(space.class_tiles, TABLE_CLASSES * bounds);
    carver.take(space.sum_totals, 1);
    carver.take(space.summed, lookup.segment_count);
    for (Sorted *&buffer : space.sorted)
        carver.take(buffer, lookup.max_indices + BLOCK + 1); // the sums read a little past each end
    carver.take(space.bag_of, lookup.max_indices);
    carver.take(space.finished_jobs, lookup.segment_count);
    size_t chunks = SortTiling::most_chunks_in(lookup.model->device, lookup.max_indices, lookup.segment_count);
    carver.take(space.chunk_counts, chunks * SORT_BINS);
}

void take_sum(Carver &carver, const eb_lookup &lookup, SumSpace &space) {
    size_t tiles = most_sum_tiles(lookup, lookup.max_indices);
    carver.take(space.drawn_tiles, TABLE_CLASSES);
    carver.take(space.aligned_gradient, (size_t)lookup.max_batch_size * AlignedColumns::of(lookup).width);
    carver.take(space.order, tiles);
    carver.take(space.seams, tiles);
    take_partials(carver, space.partials, tiles, sum_bytes(lookup));
    carver.take(space.targets, lookup.segment_count);
}

} // namespace

uint32_t most_sum_tiles(const eb_lookup &lookup, uint32_t ids, uint32_t lanes, uint32_t features) {
    return SumTiling(lookup).most_tiles(ids, lanes, features);
}

uint32_t most_sum_tiles(const eb_lookup &lookup, uint32_t ids) {
    return most_sum_tiles(lookup, ids, most_tile_lanes(lookup), lookup.feature_count);
}

Workspace workspace_of(const eb_lookup &lookup) {
    Workspace space = {};
    Carver carver{reinterpret_cast<uintptr_t>(lookup.workspace)};
    take_forward(carver, lookup, space.forward);
    if (!lookup.forward_only) {
        take_group(carver, lookup, space.group);
        take_sum(carver, lookup, space.sum);
    }
    /* CUB's scans keep 16 bytes for each tile of some thousand items, and check that they were given enough. */
    size_t scanned = std::max<size_t>((size_t)lookup.feature_count * lookup.max_batch_size, lookup.max_indices);
    space.scan_bytes = 8192 + scanned / 8;
    carver.take(space.offset_scan, space.scan_bytes);
    carver.take(space.rank_scan, space.scan_bytes);
    /* Last, as a sharded lookup turns max_norm off and on between calls. */
    carver.take(space.forward.renormed, lookup.has_max_norm ? 2 * (size_t)lookup.max_indices : 0);
    space.bytes = carver.bytes;
    return space;
}

size_t lookup_bytes(const eb_lookup *lookup) {
    return workspace_of(*lookup).bytes;
}

} // namespace eb
