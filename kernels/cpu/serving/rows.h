/* The row kernels of serving: loops over served rows, on one thread. kernels.h is their one source, compiled for each
 * instruction set, and all give the same bits. */
#ifndef EMBANK_KERNELS_CPU_SERVING_ROWS_H
#define EMBANK_KERNELS_CPU_SERVING_ROWS_H

#include "kernels/cpu/rows/rows.h"
#include "kernels/serving.h"

/* The kernels prefetch a row at most this many ids before they read it. */
#define EB_MOST_ROWS_AHEAD 128U

/* The address of an id's row, or one of these two. */
typedef uintptr_t eb_found_row;
#define EB_FOUND_NOTHING ((eb_found_row)0) /* padding, or a bad id */
#define EB_FOUND_UNSEEN ((eb_found_row)1)  /* an id that a keyed table does not hold */

/* Why some ids of a range had no row. */
typedef struct eb_misses {
    bool bad, unseen, padding;
} eb_misses;

/* One of the batch's arrays, from an element that a later chunk of ids will need. */
typedef struct eb_later {
    uintptr_t data;
    size_t element_bytes;
} eb_later;

/* Bag i is rows[starts[i] : starts[i + 1]], and becomes row i of `out`. The kernels pass over the ids with no row. */
typedef struct eb_found_bags {
    const eb_served_table *table;
    const eb_found_row *rows; /* EB_MOST_ROWS_AHEAD more follow the last bag, to prefetch */
    const float *weights;     /* one for each of `rows`, or NULL */
    const uint32_t *starts;
    uint32_t count;
    uint32_t first_column, end_column; /* of the table; the first is even, and is column 0 of `out` */
    eb_pooling pooling;
    bool may_lack_rows; /* else every id has a row */
    eb_matrix out;
    eb_later later_ids, later_weights; /* a sum prefetches element i of each while it adds rows[i] */
} eb_found_bags;

typedef struct eb_served_kernels {
    /* Finds the rows of the ids from `begin` to `end`. An unpooled feature reads its padding's row, if it has one. */
    eb_misses (*find)(const eb_served_table *table, const eb_served_feature *feature, const eb_batch *batch,
                      uint32_t begin, uint32_t end, eb_found_row *rows);
    void (*pool)(const eb_found_bags *bags);
    /* Row i of `out` becomes rows[i], or zeros if that is no row. */
    void (*copy)(const eb_served_table *table, const eb_found_row *rows, uint32_t count, const eb_matrix *out);
    /* Writes `count` columns of an unseen id's row. */
    void (*unseen_row)(const eb_served_table *table, int64_t id, uint32_t first_column, uint32_t count, float *values);
    /* Rounds `count` floats into the first row of `out`. */
    void (*write)(const float *values, uint32_t count, const eb_matrix *out);
} eb_served_kernels;

const eb_served_kernels *eb_portable_served_kernels(void);
const eb_served_kernels *eb_avx2_served_kernels(void);
const eb_served_kernels *eb_avx512_served_kernels(void);

/* Whether the table is too large to stay in the second-level cache, so that its rows take long to come. */
EB_INLINE bool eb_is_far(const eb_served_table *table) {
    return (size_t)table->row_count * table->pitch > (size_t)1 << 20;
}

/* How many rows ahead to prefetch `bytes` of each, so that about the same number of cache lines is on its way. */
EB_INLINE uint32_t eb_served_rows_ahead(const eb_served_table *table, size_t bytes) {
    const uint32_t most = eb_is_far(table) ? EB_MOST_ROWS_AHEAD : EB_MOST_ROWS_AHEAD / 2;
    return most / (bytes <= EB_CACHE_LINE ? 1 : bytes <= (size_t)3 * EB_CACHE_LINE ? 2 : 4);
}

/* Served rows need not start on a cache line, so their last byte may lie on one more. */
EB_INLINE void eb_prefetch_row(eb_found_row row, size_t bytes) {
    eb_prefetch(row, bytes);
    eb_prefetch(row + bytes - 1, 1);
}

#endif
