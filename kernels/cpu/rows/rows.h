/* The row kernels: single-threaded loops over the elements of rows. kernels.h is their one source, compiled for each
 * instruction set with float sums, and once with double sums for f64 tables. */
#ifndef EMBANK_KERNELS_CPU_ROWS_ROWS_H
#define EMBANK_KERNELS_CPU_ROWS_ROWS_H

#include "kernels/model.h"

/* Marks a row that adds nothing to a sum: a padding id, whose row is in the other bits, or EB_NO_ROW. */
#define EB_SKIPPED 0x80000000U
/* How many entries ahead a loop over a list prefetches, unless it knows better. */
#define EB_LOOKAHEAD 32
/* Lists of winners are padded to a multiple of this. */
#define EB_MAX_LANES 16
#define EB_CACHE_LINE 64
#define EB_BAD_BAG UINT32_MAX

/* Memory is idle while a sum reads rows from a cache. So, for each source i, the sum can fetch an id that the caller
 * will check next, at ids + i * id_bytes, and the place of its checked copy. These need not lie in any object. */
typedef struct eb_next_ids {
    uintptr_t ids, checked;
    size_t id_bytes;
} eb_next_ids;

/* A list of rows to read: of a table in the forward, of the incoming gradient in the backward. */
typedef struct eb_sources {
    eb_matrix matrix;
    uint32_t dim;
    const uint32_t *rows;
    uint32_t listed; /* kernels may prefetch the rows up to here, past those that they are asked to read */
    double limit;    /* clamps each element */
    /* The rest may be NULL. */
    const eb_next_ids *next_ids; /* given only if the rows are likely to be in a cache */
    char *guests;                /* of a keyed table */
    size_t guest_pitch;
    const eb_table *mapped;  /* a table whose rows are found through its map */
    const uint32_t *columns; /* where each source starts in its row */
    const void *scales;
    eb_dtype scale_dtype;
    const uint32_t *const *winners; /* if a source has them, it adds only the columns that its position won */
    const uint32_t *positions;
} eb_sources;

/* Run i reduces the sources starts[i] to starts[i + 1] into row i of `out`. */
typedef struct eb_runs {
    const uint32_t *starts;
    uint32_t count;
    eb_matrix out;
    double factor;            /* multiplies each sum, */
    const uint32_t *divisors; /* which is then divided by its divisor, unless that is 0 or there are none */
    uint32_t *winners;        /* if not NULL, receives the source of each maximum, or EB_NO_ROW */
    int64_t winner_stride;
    bool continues; /* the last call ended where this one starts, and has prefetched its first sources */
} eb_runs;

/* Rows of one table with their gradients, which have the type of the table's sums. */
typedef struct eb_row_gradients {
    const uint32_t *rows;
    uint32_t count, listed; /* the list may go on with rows that come next, to prefetch */
    eb_matrix values;
    bool may_repeat; /* approximate updates list a row once for each occurrence */
} eb_row_gradients;

/* The rows that an update left as they were, because it would have made them not finite. */
typedef struct eb_spared_rows {
    uint32_t count, last;
} eb_spared_rows;

typedef struct eb_row_kernels {
    /* Copies the ends of these bags to `starts`. Returns the longest bag's length, or EB_BAD_BAG. */
    uint32_t (*check_offsets)(const eb_batch *batch, uint32_t begin, uint32_t end, uint32_t *starts);
    /* Copies these ids to `rows`, with EB_SKIPPED on the padding, and EB_NO_ROW for those that are not below `limit`.
     * Returns how many of the latter there are. */
    uint32_t (*check_ids)(const eb_batch *batch, uint32_t begin, uint32_t end, uint32_t limit, uint32_t padding,
                          uint32_t *rows);
    void (*sum)(const eb_sources *sources, const eb_runs *runs);
    void (*max)(const eb_sources *sources, const eb_runs *runs);
    /* Source i becomes row i of `out`. Padding rows are copied, and EB_NO_ROW gives zeros. */
    void (*copy)(const eb_sources *sources, uint32_t count, const eb_matrix *out);
    /* Both point to `dim` elements of the type of the sums. */
    void (*add)(void *sum, const void *addend, uint32_t dim);
    /* The dot product of one source row with `gradient`, clamped. */
    double (*dot)(const eb_sources *sources, uint32_t row, const void *gradient, eb_dtype dtype, double limit);
    /* Applies the table's next step to the rows, in order, with their gradients times `scale`. */
    eb_spared_rows (*update)(const eb_table *table, const eb_row_gradients *gradients, double scale);
    /* The same as `sum` and then `update`, of rows[i] by run i; `runs` needs no `out`. It serves only some tables and
     * sources, and for the others does nothing and returns false. */
    bool (*sum_and_update)(const eb_sources *sources, const eb_runs *runs, const eb_table *table, const uint32_t *rows,
                           eb_spared_rows *spared);
    /* Writes one row of the table's shape to `out`. The other arguments are those of eb_initial_weight. */
    void (*initialize)(const eb_table *table, void *out, eb_init init, double value, uint64_t key, uint32_t row);
} eb_row_kernels;

const eb_row_kernels *eb_portable_kernels(void);
const eb_row_kernels *eb_avx2_kernels(void);
const eb_row_kernels *eb_avx512_kernels(void);
const eb_row_kernels *eb_f64_kernels(void);

EB_INLINE bool eb_is_bad_bag(const eb_batch *batch, int64_t begin, int64_t end) {
    return (begin < 0) | (end < begin) | (end > batch->index_count);
}

/* The address is an integer because it need not lie in any object. */
EB_INLINE void eb_prefetch(uintptr_t address, size_t bytes) {
    for (size_t at = 0; at < bytes; at += EB_CACHE_LINE)
        __builtin_prefetch((const void *)(address + at));
}

/* Through an integer, because a matrix of no elements may be NULL. */
EB_INLINE char *eb_element(const eb_matrix *matrix, int64_t row, int64_t column) {
    return (char *)((uintptr_t)matrix->data + (row * matrix->stride + column) * eb_dtype_size(matrix->dtype));
}

/* The part of a matrix that starts at this row and column. */
EB_INLINE eb_matrix eb_corner(const eb_matrix *matrix, int64_t row, int64_t column) {
    return (eb_matrix){eb_element(matrix, row, column), matrix->stride, matrix->dtype};
}

EB_INLINE bool eb_source_is_guest(const eb_sources *sources, uint32_t row) {
    return row >= EB_FIRST_GUEST && sources->guests;
}

/* A matrix that starts at one source row, wherever that lies. */
EB_INLINE eb_matrix eb_source_row(const eb_sources *sources, uint32_t row) {
    if (eb_source_is_guest(sources, row))
        return (eb_matrix){eb_guest_at(sources->guests, sources->guest_pitch, row), 0, sources->matrix.dtype};
    return eb_corner(&sources->matrix, sources->mapped ? eb_row_place(sources->mapped, row) : row, 0);
}

EB_INLINE eb_matrix eb_weights_of(const eb_table *table) {
    return (eb_matrix){table->weights, table->stride, table->dtype};
}

/* The first row of a matrix, as a list of sources. */
EB_INLINE eb_sources eb_one_source(eb_matrix matrix, uint32_t dim) {
    static const uint32_t first_row = 0;
    return (eb_sources){.matrix = matrix, .dim = dim, .rows = &first_row, .limit = INFINITY};
}

EB_INLINE eb_dtype eb_sum_dtype(const eb_table *table) {
    return table->dtype == EB_F64 ? EB_F64 : EB_F32;
}

#endif
