/* What a serving bank tells a back end: read-only tables, and lookups in them. A lookup has no workspace and changes
 * nothing but its output, so any number of threads may run one at once. Pointers are to engine memory. */
#ifndef EMBANK_KERNELS_SERVING_H
#define EMBANK_KERNELS_SERVING_H

#include "kernels/backend.h"
#include "kernels/keys/map.h"
#include "optim/encoding.h"
#include "optim/norm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a keyed table reads for an id that has no row: what training would have read. */
typedef struct eb_unseen {
    eb_init init; /* zeros are a constant of 0 */
    eb_dtype dtype;
    double value;
    uint64_t key; /* the step key of step 0 */
    double max_norm, norm_type;
} eb_unseen;

typedef struct eb_served_table {
    const char *rows;
    const char *added_rows;       /* CPU: the rows from row_count on, which deltas have added to a keyed table */
    uint32_t pitch, range_offset; /* in bytes: from row to row, and from a row's start to its scale and bias */
    uint32_t row_count, dim;      /* row_count is the export's, and bounds an ordinary table's ids */
    eb_encoding encoding;
    eb_key_index index; /* its buckets are NULL unless the table is keyed */
    eb_unseen unseen;
} eb_served_table;

typedef struct eb_served_feature {
    int64_t padding; /* an id, if has_padding */
    uint32_t table;
    uint32_t column; /* its first column of the output; 0 if unpooled */
    eb_pooling pooling;
    bool has_padding;
} eb_served_feature;

/* On a GPU a pooled feature's samples are divided into strips, more of them the wider its rows are. */
typedef struct eb_strip {
    eb_served_feature feature;
    uint32_t place;  /* of the feature in the batch */
    uint32_t number; /* among the feature's strips */
} eb_strip;

typedef struct eb_served_lookup {
    const eb_served_table *tables;
    const eb_served_feature *features;
    const eb_strip *strips;
    uint32_t feature_count, strip_count, width;
    bool pooled, has_max, has_keyed, skip_bad_indices;
} eb_served_lookup;

typedef enum eb_index_action { EB_FIND_IDS, EB_ADD_IDS, EB_DROP_IDS } eb_index_action;

typedef struct eb_serving_kernels {
    /* Sets *faulted, unless that is NULL, to 1 if the batch is bad. A GPU then writes NaN for the bags at fault. */
    eb_error (*look_up)(const eb_device *device, const eb_served_lookup *lookup, const eb_batch *batch,
                        const eb_matrix *output, int32_t *faulted, void *stream);
    /* Waits for one stream's work. */
    eb_error (*wait)(void *stream);

    /* Runs eb_act_on_index for each of `count` distinct ids. */
    eb_error (*act_on_index)(const eb_key_index *index, eb_index_action action, const int64_t *ids, uint32_t *rows,
                             uint32_t count, void *stream);
    /* Adds every id of one index to another. */
    eb_error (*copy_index)(const eb_key_index *from, const eb_key_index *to, void *stream);

    /* The rest are a GPU's alone. */

    /* Sets the pitch and the range_offset that the kernels need, from the dim and the encoding. A table must have room
     * for one row, even if it has none. */
    void (*lay_out)(eb_served_table *table);
    uint32_t (*strip_count)(eb_encoding encoding, uint32_t dim);
    /* Repacks rows that lie as an export has them. Row i becomes the table's row rows[i] or, with no list, row i. */
    eb_error (*repack)(const eb_served_table *table, const void *exported, const uint32_t *rows, uint32_t count,
                       void *stream);
} eb_serving_kernels;

extern const eb_serving_kernels eb_cpu_serving_kernels;
extern const eb_serving_kernels eb_cuda_serving_kernels;

/* Finding writes `row`. Dropping passes over an id whose row is EB_NO_ROW. */
EB_INLINE void eb_act_on_index(const eb_key_index *index, eb_index_action action, int64_t id, uint32_t *row) {
    if (action == EB_FIND_IDS)
        *row = eb_find_row(index, id);
    else if (action == EB_ADD_IDS)
        eb_index_add(index, id, *row);
    else if (*row != EB_NO_ROW)
        eb_index_drop(index, id, *row);
}

EB_INLINE void eb_copy_bucket(const eb_bucket *bucket, const eb_key_index *to) {
    for (int entry = 0; entry < EB_BUCKET_ENTRIES; entry++)
        if (bucket->rows[entry] != 0)
            eb_index_add(to, bucket->ids[entry], bucket->rows[entry] - 1);
}

/* The address of a row on the CPU. */
EB_INLINE uintptr_t eb_host_row(const eb_served_table *table, uint32_t row) {
    const uintptr_t before_added = (uintptr_t)table->added_rows - (uintptr_t)table->row_count * table->pitch;
    return (row < table->row_count ? (uintptr_t)table->rows : before_added) + (uintptr_t)row * table->pitch;
}

EB_INLINE float eb_as_trained(const eb_unseen *unseen, double value) {
    float narrow = (float)value;
    return unseen->dtype == EB_F16    ? eb_from_f16(eb_to_f16(narrow))
           : unseen->dtype == EB_BF16 ? eb_from_bf16(eb_to_bf16(narrow))
                                      : narrow;
}

/* One column of an unseen id's row, before max_norm. */
EB_INLINE float eb_unseen_weight(const eb_unseen *unseen, int64_t id, uint32_t column) {
    return eb_as_trained(unseen, eb_initial_weight_of_id(unseen->init, unseen->value, unseen->key, id, column));
}

/* What max_norm multiplies that row by. The product is rounded with eb_as_trained. */
EB_INLINE double eb_unseen_factor(const eb_unseen *unseen, int64_t id, uint32_t dim) {
    if (isinf(unseen->max_norm))
        return 1;
    double total = eb_norm_start(unseen->norm_type);
    for (uint32_t column = 0; column < dim; column++)
        total = eb_norm_add(total, eb_unseen_weight(unseen, id, column), unseen->norm_type);
    return eb_renorm_factor(eb_norm_finish(total, unseen->norm_type), unseen->max_norm);
}

#ifdef __cplusplus
}
#endif
#endif
