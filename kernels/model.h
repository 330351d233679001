/* What the engine tells a back end: tables, lookups and batches, already validated but for the batch's contents.
 * Pointers are to engine memory unless named host_. Strides count elements and are never 0 for "gapless". */
#ifndef EMBANK_KERNELS_MODEL_H
#define EMBANK_KERNELS_MODEL_H

#include "optim/random.h"
#include "optim/rules.h"

#include <stddef.h>

typedef enum eb_pooling { EB_SUM, EB_MEAN, EB_MAX, EB_NONE } eb_pooling;

/* The engine's own rows, and rows of per-element state, start on 16-byte boundaries and are padded to the next. */
typedef struct eb_table {
    void *weights;
    int64_t stride;
    void *first, *second; /* optimizer state: f64 for an f64 table, else f32; NULL if the rule has none */
    int64_t first_stride, second_stride;
    uint32_t rows, dim;
    eb_dtype dtype;
    bool borrowed; /* no promise of alignment, and what lies between rows is not ours */
    bool scale_grad_by_freq;
    double max_norm, norm_type;
    uint64_t key;                     /* eb_table_key */
    uint32_t first_row, first_column; /* for the generator, if this is part of a table; the column is even */

    /* Kernels read these from engine memory each time, so that a graph's replay sees changes. */
    double lr;
    int64_t steps;
    uint32_t frozen;
    uint32_t accumulated; /* a good batch has been accumulated for it since the last step or discard */

    /* Host and cached tables (kernels/cache.h); `map` is NULL for the others. */
    uint32_t *map;
    int64_t first_slot;

    eb_optimizer optimizer;

    /* Keyed tables (kernels/keys/keys.h): the id of each row; NULL for the others. Such a table grows between steps,
     * even under a captured graph, so only engine memory says where its rows and their state lie. `rows` there is its
     * capacity, which must not change the order of any sum; in host_tables it is the most that it can become. */
    int64_t *ids;
} eb_table;

/* What eb_row_key gives for a row of this table. A keyed table's noise follows the row's id, and not its place. */
EB_INLINE uint32_t eb_noise_key(const eb_table *table, uint64_t step_key, uint32_t row) {
    return table->ids ? eb_id_key(step_key, table->ids[row]) : eb_row_key(step_key, table->first_row + row);
}

/* An id of a keyed table that has no row reads a guest: a row that belongs to the lookup. Indices from this one up name
 * guests. The forward, max_norm and the per-sample weights' gradient treat a guest as any other row. It lies past the
 * table's rows, so grouping drops it, and it gets no gradient. */
#define EB_FIRST_GUEST 0x40000000U

EB_INLINE bool eb_is_guest(const eb_table *table, uint32_t index) {
    return table->ids && index >= EB_FIRST_GUEST;
}

/* An index from this one up is a bad id. A keyed table's indices were made by the engine, and none is bad. */
EB_INLINE uint32_t eb_index_limit(const eb_table *table) {
    return table->ids ? INT32_MAX : table->rows;
}

#define EB_IN_SLOT 0x80000000U

/* What to multiply by a stride, in place of `row`, to reach its weights or its per-element state. It needs all 64 bits
 * and may be negative. Row-wise state, the generator and the order of sums use `row` itself. */
EB_INLINE int64_t eb_row_place(const eb_table *table, uint32_t row) {
    uint32_t entry = table->map ? table->map[row] : 0;
    return entry & EB_IN_SLOT ? table->first_slot + (entry & ~EB_IN_SLOT) : row;
}

typedef enum eb_fault_kind {
    EB_FAULT_NONE,
    EB_FAULT_OFFSET,
    EB_FAULT_INDEX,
    EB_FAULT_OVERFLOW,
    EB_FAULT_NOT_FINITE,
    EB_FAULT_FULL,       /* a keyed table, whose index is `feature`, is at its max_rows */
    EB_FAULT_NO_CAPACITY /* the same, but it could grow */
} eb_fault_kind;

/* A bad offset comes before any bad id. Of offsets, the first bag that starts below zero, or ends before its start or
 * past the ids, with the offset at fault; of ids, the lowest position. An overflow's value is the reserved rows.
 * For a row that an update would have left not finite, `feature` is the table's index and `value` any such row. */
typedef struct eb_fault {
    eb_fault_kind kind;
    uint32_t feature; /* eb_feature.id */
    int64_t sample, value;
} eb_fault;

/* Host memory that kernels can write. A back end fills `fault` only while posted == taken, and then raises posted;
 * the engine reads it without waiting and sets taken. */
typedef struct eb_mailbox {
    volatile uint32_t posted, taken;
    eb_fault fault;
} eb_mailbox;

typedef struct eb_counters {
    uint64_t bad_batches, skipped_indices;
    uint64_t not_finite_rows; /* always counted; also posted as a fault, unless skip_bad_indices */
    uint32_t mailbox_claims;  /* lets one of several concurrent kernels post */
} eb_counters;

typedef struct eb_device {
    const struct eb_backend *backend; /* NULL until the device is open */
    bool absent;                      /* after a failed open: the machine has no device of this kind at all */
    int index;
    int threads; /* CPU */
    int processors, shared_bytes, l2_bytes, capability;
    int pool_blocks, sum_blocks; /* GPU: how many blocks of each kernel a multiprocessor holds */
    bool groups_in_forward;      /* the back end's `group_and_forward` runs the two side by side */
    bool shares_host_memory;     /* a GPU with no memory of its own */
    void *own_stream;            /* for set-up, which must not disturb a capture on the caller's streams */
    char name[256];
} eb_device;

typedef struct eb_model {
    eb_device device;
    double max_gradient; /* infinite if unused */
    double gradient_scale;
    bool skip_bad_indices;
    bool graph_binds; /* a graph holds a bind, so host_tables may not say where borrowed tables lie */
    uint32_t table_count;
    eb_table *tables;
    eb_table *host_tables; /* the same, but for steps and accumulated, which only `tables` keeps */
    eb_mailbox *mailbox;
    eb_counters *counters;
} eb_model;

#define EB_NO_ROW UINT32_MAX

typedef struct eb_feature {
    uint32_t table;
    uint32_t segment; /* its table's place among the lookup's segments */
    uint32_t id;      /* its index in the engine's configuration */
    uint32_t column;  /* its first column of the output; 0 if unpooled */
    uint32_t padding; /* a row, or EB_NO_ROW */
    eb_pooling pooling;
    int64_t padding_id; /* of a keyed table's feature, unless `padding` is EB_NO_ROW */
} eb_feature;

/* One table of a lookup, read by the features members[first_member : first_member + member_count], ascending. */
typedef struct eb_segment {
    uint32_t table, first_member, member_count;
    bool has_padding;
} eb_segment;

typedef struct eb_lookup {
    const eb_model *model; /* host memory */
    uint32_t feature_count, segment_count;
    const eb_feature *features, *host_features;
    const eb_segment *segments, *host_segments; /* by ascending table */
    const uint32_t *members, *host_members;
    uint32_t max_batch_size, max_indices;
    uint32_t width, max_dim;
    bool pooled, forward_only;
    bool has_mean, has_max, has_f64, has_max_norm;
    uint32_t *faulted; /* each forward sets it to 0 or 1; every backward that finds it set trains nothing */
    void *workspace;   /* the back end's own: zeroed once, and aligned to 256 bytes */

    /* For lookups of keyed tables; NULL for the others. */
    char *guests; /* each in its table's dtype, and `guest_pitch` bytes after the one before: a multiple of 16 */
    size_t guest_pitch;
    const uint32_t *vetoed; /* a forward that finds it set treats the batch as bad, but reports no fault for that */
} eb_lookup;

EB_INLINE char *eb_guest_at(char *guests, size_t guest_pitch, uint32_t index) {
    return guests + (index - EB_FIRST_GUEST) * guest_pitch;
}

typedef struct eb_batch {
    uint32_t size, index_count;
    const void *indices, *offsets, *weights; /* with size 0, offsets may be NULL */
    eb_dtype index_dtype, offset_dtype, weight_dtype;
    bool backward_follows; /* so grouping is best done beside the forward; only the engine reads it */

    /* Only the policy of keyed tables reads these. */
    const uint32_t *repeats; /* how many occurrences each id stands for; NULL is one each */
    bool recomputed;         /* an earlier forward has counted the batch */
} eb_batch;

typedef struct eb_matrix {
    void *data;
    int64_t stride;
    eb_dtype dtype;
} eb_matrix;

/* Where one table's gradient goes: dense if `rows` is NULL. */
typedef struct eb_gradient_target {
    uint32_t segment;
    eb_matrix values;
    int64_t *rows, *count;
} eb_gradient_target;

/* The deferred step's rows: `rows` of them fit, whose dims, each rounded up to 16 bytes of f32 (of f64 for an f64
 * table), come to at most `value_bytes`. */
typedef struct eb_pending {
    uint32_t rows;
    int64_t value_bytes;
    void *workspace; /* as a lookup's */
} eb_pending;

#endif
