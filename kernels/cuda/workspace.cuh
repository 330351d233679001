/* The parts of a lookup's workspace, and what every kernel is told about a batch. */
#pragma once

#include "kernels/cuda/classes.cuh"
#include "kernels/cuda/table.cuh"

namespace eb {

/* Hands out consecutive arrays of one allocation. From a null base it only measures. */
struct Carver {
    uintptr_t base;
    size_t bytes = 0;

    template <class T>
    void take(T *&array, size_t count) {
        array = reinterpret_cast<T *>(base + bytes);
        bytes += round_up(count * sizeof(T), 256);
    }
};

/* Sums that a tile could not finish. Each tile has a head, which continues an earlier tile's sum, and a tail. */
struct Partials {
    char *data;
    size_t sum_bytes;

    template <class T>
    __device__ T *head(uint32_t tile) const {
        return reinterpret_cast<T *>(data + 2 * (size_t)tile * sum_bytes);
    }
    template <class T>
    __device__ T *tail(uint32_t tile) const {
        return reinterpret_cast<T *>(data + (2 * (size_t)tile + 1) * sum_bytes);
    }
};

struct ForwardSpace {
    unsigned long long *first_fault;          // see fault.cuh
    uint32_t *finished_blocks, *has_reporter; // see forward/verdict.cuh; zero between forwards
    const char *zeros;                        // a row of any table's width and type
    char *nans;                               // the same, filled by whoever needs it
    uint32_t *bag_counts;                     // per bag under mean: its ids that are not padding
    uint32_t *winners;                        // per output element under max: the position that gave it
    /* For the pieces of long bags, by slot: see forward/pool_join.cuh. */
    uint32_t *arrivals, *piece_counts;
    Partials values, positions;
    unsigned long long *renormed; // a hash set of tables' rows
};

/* Where a row's summed gradient goes. Each ending keeps a detail of its own about that. */
struct Destination {
    uint32_t row, detail;
};

/* A segment's tiles of sums are taken in windows of this many, for backward/sum_folds.cu. Windows count from the
 * segment's first tile, so freezing an earlier table does not move them. */
constexpr uint32_t WINDOW = WARP;

/* What one tile of sums leaves to be done after all the tiles. */
struct alignas(16) SumSeam {
    Destination tail; // row is EB_NO_ROW if no sum starts in this tile and goes on
    uint32_t segment, table, dim;
    bool head_goes_on;
    uint8_t table_class;
    uint8_t place; // in its window
    int64_t step;
};

/* What a tile of sums must know of its segment. */
struct alignas(16) SummedSegment {
    uint32_t table, dim, tile_size;
    uint32_t only_feature; // EB_NO_ROW if several features share the table
    uint32_t start, end;   // of its sorted occurrences
    uint32_t first_tile;   // among the tiles of all classes
    uint16_t by_position, stretch_shift;
};

/* One occurrence. The two words lie side by side, which halves the partly written sectors of a sort's scatter. */
struct alignas(8) Sorted {
    uint32_t row;
    uint32_t source; // a bag; if by_position, a position or a PackedSource (grouping/packed_source.cuh)
};

/* What the sort's jobs must know of a segment. */
struct alignas(16) SortSegment {
    uint32_t start, count;            // of its occurrences
    uint32_t first_lone, first_chunk; // how many of each lie in the segments before it
    uint32_t chunks;                  // 0 if it is lone: one block sorts it
    uint32_t first_member, member_count;
    uint32_t feature, first_position, padding; // of its first member
    uint32_t rows;
    uint8_t passes, digit_bits;
    bool by_position;
};

/* All zero if the features' bounds are bad. */
struct SortTotals {
    uint32_t ids, lone_segments, chunks;
};

/* All zero between sorts. */
struct SortProgress {
    uint32_t is_planned;
    SortTotals totals;
    alignas(32) uint32_t next_job; // apart from the word that the blocks watch
    uint32_t done_blocks;
};

struct alignas(8) SumTotals {
    uint32_t tiles; // of all classes
    bool folds;     // see backward/sum_folds.cu
};

/* Each segment's occurrences, sorted by row and then by position; padding comes last, as EB_NO_ROW. */
struct GroupSpace {
    SortProgress *progress;
    SortSegment *sort_segments;
    uint32_t
        *member_starts;    // features + 1, if some share a table: where each member's occurrences start before sorting
    uint32_t *starts;      // segments + 1
    uint32_t *class_tiles; // per class, segments + 1: the tiles of sums that the class has before each segment
    SumTotals *sum_totals;
    SummedSegment *summed;
    Sorted *sorted[2];       // [0] holds the result
    uint32_t *bag_of;        // per position
    uint32_t *finished_jobs; // per segment; zero between sorts
    uint32_t *chunk_counts;  // per chunk and bin
};

struct SumSpace {
    uint32_t *drawn_tiles;   // per class; zero between backwards
    float *aligned_gradient; // see backward/align_gradient.cu
    uint32_t *order;         // per tile: see backward/sum_order.cu
    SumSeam *seams;
    Partials partials;
    eb_gradient_target *targets; // per segment
};

struct Workspace {
    ForwardSpace forward;
    GroupSpace group;
    SumSpace sum;
    char *offset_scan, *rank_scan; // apart, as the next batch's offsets may be made beside a backward
    size_t scan_bytes, bytes;
};

Workspace workspace_of(const eb_lookup &lookup);

struct Job {
    eb_batch batch;
    eb_table *tables;
    const eb_feature *features;
    const eb_segment *segments;
    const uint32_t *members;
    uint32_t *faulted;
    const uint32_t *vetoed;
    Guests guests;
    uint32_t feature_count, segment_count, bags, width;
    uint32_t zero = 0; // for after_loads
    bool pooled, has_max, skip_bad_indices;
    Sibling sibling;

    Job(const eb_lookup &lookup, const eb_batch &given)
        : batch(given), tables(lookup.model->tables), features(lookup.features), segments(lookup.segments),
          members(lookup.members), faulted(lookup.faulted),
          vetoed(lookup.vetoed), guests{lookup.guests, lookup.guest_pitch}, feature_count(lookup.feature_count),
          segment_count(lookup.segment_count), bags(lookup.feature_count * given.size), width(lookup.width),
          pooled(lookup.pooled), has_max(lookup.has_max), skip_bad_indices(lookup.model->skip_bad_indices) {}

    __device__ bool is_vetoed() const {
        return vetoed && *vetoed;
    }
    __device__ bool takes_max(const eb_segment &segment) const {
        return has_max && has_max_member(segment, features, members);
    }
    /* Whether the gradient of an occurrence in this segment depends on more than its bag. */
    __device__ bool by_position(const eb_segment &segment) const {
        return batch.weights || !pooled || takes_max(segment);
    }

    __device__ int64_t raw_offset(uint32_t bag) const {
        return eb_load_integer(batch.offsets, batch.offset_dtype, bag);
    }
    __device__ uint32_t within_ids(int64_t offset) const {
        return offset < 0 ? 0 : offset > batch.index_count ? batch.index_count : (uint32_t)offset;
    }
    /* Safe to index with, even in a bad batch. */
    __device__ uint32_t offset(uint32_t bag) const {
        return within_ids(raw_offset(bag));
    }
    __device__ bool is_bag(int64_t start, int64_t end) const {
        return 0 <= start && start <= end && end <= batch.index_count;
    }
    /* Negative ids become too large. */
    __device__ uint64_t id(uint32_t position) const {
        return (uint64_t)eb_load_integer(batch.indices, batch.index_dtype, position);
    }
};

} // namespace eb
