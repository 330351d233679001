/* A lookup's workspace, and the stages that fill it.
 *
 * A bag, or the occurrences of one row, is a run. A run longer than EB_CHUNK is reduced in chunks of that length,
 * counted from its own start, which are then combined in order. So threads can share it, and its result depends
 * neither on the threads nor on what else is in the batch. */
#ifndef EMBANK_KERNELS_CPU_WORKSPACE_H
#define EMBANK_KERNELS_CPU_WORKSPACE_H

#include "kernels/cpu/cpu.h"

#define EB_CHUNK 1024U
#define EB_MOST_DIGITS 16384U /* in one pass of the sort */

/* One table's occurrences are entries[begin : end]. Its skipped ids follow, up to the next span's beginning. */
typedef struct eb_span {
    uint32_t begin, end;
    bool wanted;
    bool by_position; /* the entries' low halves are positions among the ids, and not bags */
    const eb_gradient_target *target;
    uint32_t rows_before; /* see eb_count_rows */
} eb_span;

/* The entries are cut into windows of EB_CHUNK. At most one long run starts in each. */
typedef struct eb_window {
    uint32_t segment, long_begin, long_end;
    uint32_t rows_before;
} eb_window;

typedef struct eb_workspace {
    const eb_lookup *lookup;
    const eb_model *model;
    const eb_batch *batch;
    uint32_t bag_count;
    int threads;

    /* The forward leaves these for the backward. */
    uint32_t *starts;       /* the offsets, checked */
    uint32_t *rows;         /* the ids, checked, with EB_SKIPPED on padding and EB_NO_ROW for a bad one */
    uint32_t *counts;       /* of each mean bag's ids that are not skipped */
    uint32_t *winners;      /* for each sample and column of the max features, the position that won */
    size_t *winner_columns; /* where each feature starts in a sample's winners, and then their width */

    uint64_t *entries, *spare; /* a row in the high half */
    uint32_t *bags;            /* of each position, where a span is by_position */
    eb_span *spans;            /* one more than the segments */
    eb_window *windows;

    size_t row_bytes;        /* of the widest row's sums, padded */
    char *partials;          /* a row for each chunk */
    uint32_t *chunk_winners; /* likewise */
    size_t scratch_bytes;
    char *scratch; /* for each thread */
} eb_workspace;

eb_workspace eb_open_workspace(const eb_lookup *lookup, const eb_batch *batch);

/* Fills in starts, sets the lookup's fault flag and reports. Returns the longest bag's length, or EB_BAD_BAG. */
uint32_t eb_check_offsets(const eb_workspace *work);
/* These fill in rows, for some of one feature's ids or for the whole batch, and return how many ids are bad. */
uint32_t eb_check_ids(const eb_workspace *work, const eb_feature *feature, uint32_t begin, uint32_t end);
uint32_t eb_check_all_ids(const eb_workspace *work);
/* Follows the check of every id, and takes the total. */
void eb_report_bad_ids(const eb_workspace *work, uint32_t count);

/* Lays out the wanted spans and fills in their entries, in the order of the batch or sorted by row. */
void eb_list_occurrences(const eb_workspace *work);
void eb_group_by_row(const eb_workspace *work, bool with_padding);

void eb_apply_max_norm(const eb_workspace *work);

EB_INLINE uint32_t eb_row_of(uint64_t entry) {
    return (uint32_t)(entry >> 32);
}

EB_INLINE eb_table *eb_segment_table(const eb_workspace *work, uint32_t segment) {
    return &work->model->tables[work->lookup->segments[segment].table];
}

/* How many neighbouring tasks a thread takes at a time: few enough to even out, many enough to stay on one table. */
EB_INLINE uint32_t eb_turn(const eb_workspace *work, uint32_t tasks) {
    return work->threads == 1 ? tasks + 1 : tasks / work->threads / 16 + 1;
}

/* Where a feature's ids start. */
EB_INLINE uint32_t eb_feature_start(const eb_workspace *work, uint32_t feature) {
    return work->starts[(size_t)feature * work->batch->size];
}

EB_INLINE uint32_t *eb_winners_of(const eb_workspace *work, uint32_t feature, uint32_t sample) {
    return work->winners + sample * work->winner_columns[work->lookup->feature_count] + work->winner_columns[feature];
}

/* The number, among the partials, of the chunk that starts at `position` in a long run. Long runs never collide. */
EB_INLINE size_t eb_partial_number(uint32_t run_begin, uint32_t position) {
    return run_begin / EB_CHUNK * 2 + (position - run_begin) / EB_CHUNK;
}

/* The first chunk of a run that starts at or after `position`. */
EB_INLINE uint32_t eb_next_chunk(uint32_t run_begin, uint32_t position) {
    return run_begin + (uint32_t)eb_divide_up(position - run_begin, EB_CHUNK) * EB_CHUNK;
}

EB_INLINE eb_matrix eb_partial(const eb_workspace *work, const eb_table *table, size_t partial) {
    return (eb_matrix){work->partials + partial * work->row_bytes, 0, eb_sum_dtype(table)};
}

/* The bag that holds this position, which is in one. */
uint32_t eb_bag_at(const eb_workspace *work, uint32_t position);
/* The first of the sorted entries[begin : end] whose row is at least `row`. */
uint32_t eb_first_entry(const uint64_t *entries, uint32_t begin, uint32_t end, uint32_t row);
/* Adds up a long run's partial sums, and finishes them as the one run of `runs`. */
void eb_sum_chunks(const eb_workspace *work, const eb_table *table, uint32_t begin, uint32_t end, eb_runs runs);

#endif
