/* Embank: many embedding tables, one fused forward, and the optimizer applied in place in the backward.
 *
 * Every struct that a caller fills starts with its size: begin from its _INIT macro. Fields are only ever appended.
 * A `stream` is a cudaStream_t, and the CPU back end ignores it. "Engine memory" is device memory under CUDA and
 * ordinary memory on the CPU. An engine and its lookups belong to one thread at a time; engines are independent. */
#ifndef EMBANK_EMBANK_H
#define EMBANK_EMBANK_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EMBANK_API __attribute__((visibility("default")))

/* What the _INIT macros are made of. C++ compilers warn of a designated initializer that leaves fields out. */
#ifdef __cplusplus
#define EMBANK_INIT_WITH(type, ...)                                                                                    \
    [] {                                                                                                               \
        type embank_value_{};                                                                                          \
        embank_value_.size = sizeof(type);                                                                             \
        return __VA_ARGS__, embank_value_;                                                                             \
    }()
#define EMBANK_SET(field, value) embank_value_.field = (value)
#define EMBANK_INIT(type) EMBANK_INIT_WITH(type, (void)0)
#else
#define EMBANK_INIT_WITH(type, ...)                                                                                    \
    { .size = sizeof(type), __VA_ARGS__ }
#define EMBANK_SET(field, value) .field = (value)
#define EMBANK_INIT(type) EMBANK_INIT_WITH(type, )
#endif

#define EMBANK_MAX_TABLES 65536
#define EMBANK_MAX_FEATURES 65536
#define EMBANK_MAX_NAME 1024        /* bytes */
#define EMBANK_MAX_ROWS 2147483647  /* of one table */
#define EMBANK_MAX_DIM 1048576      /* of one table */
#define EMBANK_MAX_WIDTH 1073741823 /* the sum of a lookup's dims */
#define EMBANK_MAX_INDICES 1073741823
#define EMBANK_MAX_BAGS 1073741823 /* features times samples */
#define EMBANK_ALL_TABLES (-1)

typedef enum embank_status {
    EMBANK_OK,
    EMBANK_INVALID_ARGUMENT, /* the call did nothing */
    EMBANK_BAD_BATCH,        /* this batch or an earlier one was bad and trained nothing; the call itself was made */
    EMBANK_OUT_OF_MEMORY,
    EMBANK_UNAVAILABLE, /* no such device, or this build has no code for it */
    EMBANK_DEVICE_ERROR,
    EMBANK_IO_ERROR,
    EMBANK_DAMAGED,    /* a stored file fails its checks */
    EMBANK_COMM_ERROR, /* another rank failed, or did not answer in time */
    EMBANK_NOT_FINITE  /* an update left out rows that it would have made not finite; the call itself was made */
} embank_status;

typedef enum embank_dtype { EMBANK_F32, EMBANK_F16, EMBANK_BF16, EMBANK_F64, EMBANK_I32, EMBANK_I64 } embank_dtype;
typedef enum embank_device { EMBANK_DEVICE_AUTO, EMBANK_DEVICE_CPU, EMBANK_DEVICE_CUDA } embank_device;
typedef enum embank_pooling { EMBANK_POOL_SUM, EMBANK_POOL_MEAN, EMBANK_POOL_MAX, EMBANK_POOL_NONE } embank_pooling;
typedef enum embank_decay { EMBANK_DECAY_L2, EMBANK_DECAY_DECOUPLED } embank_decay;
typedef enum embank_bad_input { EMBANK_BAD_INPUT_ERROR, EMBANK_BAD_INPUT_SKIP } embank_bad_input;

typedef enum embank_placement {
    EMBANK_PLACE_DEVICE,
    EMBANK_PLACE_MANAGED,
    EMBANK_PLACE_HOST,   /* pinned host memory; a batch's rows visit the device for its step */
    EMBANK_PLACE_CACHED, /* pinned host memory; the rows in most use stay on the device */
    EMBANK_PLACE_AUTO    /* one of device, cached and host, within device_budget; embank_describe tells which */
} embank_placement;

typedef enum embank_init {
    EMBANK_INIT_DEFAULT, /* uniform within 1 / sqrt(rows), or for a keyed table within 0.01 */
    EMBANK_INIT_UNIFORM, /* within init_value */
    EMBANK_INIT_NORMAL,  /* init_value is the standard deviation */
    EMBANK_INIT_CONSTANT
} embank_init;

typedef enum embank_optimizer_kind {
    EMBANK_SGD,
    EMBANK_ADAGRAD,
    EMBANK_ROWWISE_ADAGRAD,
    EMBANK_ADAM,
    EMBANK_ROWWISE_ADAM,
    EMBANK_FTRL
} embank_optimizer_kind;

typedef enum embank_sharding {
    EMBANK_SHARD_AUTO,      /* the planner chooses */
    EMBANK_SHARD_TABLE,     /* whole, on one rank */
    EMBANK_SHARD_ROW,       /* a range of rows on each rank */
    EMBANK_SHARD_COLUMN,    /* a range of columns on each rank */
    EMBANK_SHARD_REPLICATED /* whole, on every rank */
} embank_sharding;

typedef struct embank_comm embank_comm;               /* see shard.h */
typedef struct embank_keys_config embank_keys_config; /* see keys.h */
typedef struct embank_engine embank_engine;
typedef struct embank_lookup embank_lookup;

EMBANK_API const char *embank_version(void);
/* Why this thread's last failed call failed. Valid until its next failure. */
EMBANK_API const char *embank_last_error(void);

/* ---- Engines ---- */

typedef struct embank_table_config {
    size_t size;
    const char *name;
    int64_t rows;
    int64_t dim;
    embank_dtype dtype;
    embank_placement placement;
    embank_init init;
    double init_value;
    double lr;       /* used if has_lr; otherwise its optimizer's */
    double max_norm; /* the forward rescales a looked-up row of a larger norm, in place */
    double norm_type;
    bool has_lr;
    bool frozen;
    bool scale_grad_by_freq; /* divides a row's gradient by its occurrences in the batch */
    bool borrowed;           /* the weights are the caller's: see embank_bind */
    int64_t cache_rows;      /* of a cached table, capped at its rows; 0 is a tenth of them */
    embank_sharding sharding;
    /* NULL: the engine's. Leave exact, max_gradient and gradient_scale alone here: they hold for all tables. */
    const struct embank_optimizer_config *optimizer;
    const embank_keys_config *keys; /* if not NULL, the table takes any 64-bit id, and `rows` is its first capacity */
} embank_table_config;
#define EMBANK_TABLE_CONFIG_INIT                                                                                       \
    EMBANK_INIT_WITH(embank_table_config, EMBANK_SET(max_norm, INFINITY), EMBANK_SET(norm_type, 2))

typedef struct embank_feature_config {
    size_t size;
    const char *name;
    const char *table;
    int64_t padding_idx; /* used if has_padding_idx; negative counts from the end, but not of a keyed table */
    embank_pooling pooling;
    bool has_padding_idx;
    double expected_bag_length; /* for the planner; 0 counts as 1 */
    const char *input;          /* the key or column from which Python and the trainer take its ids; NULL is `name` */
} embank_feature_config;
#define EMBANK_FEATURE_CONFIG_INIT EMBANK_INIT(embank_feature_config)

typedef struct embank_optimizer_config {
    size_t size;
    embank_optimizer_kind kind;
    embank_decay weight_decay_mode;
    double lr;
    double eps;
    double beta1;
    double beta2;
    double initial_accumulator;
    double weight_decay;
    double max_gradient;   /* clamps each element of the incoming gradient */
    double gradient_scale; /* multiplies each row's summed gradient */
    bool exact;            /* false: once per occurrence, in any order, with no grouping */
    bool stochastic_rounding;
    double beta; /* these three are FTRL's */
    double l1;
    double l2;
} embank_optimizer_config;
#define EMBANK_OPTIMIZER_CONFIG_INIT                                                                                   \
    EMBANK_INIT_WITH(embank_optimizer_config, EMBANK_SET(lr, 0.01), EMBANK_SET(eps, 1e-8), EMBANK_SET(beta1, 0.9),     \
                     EMBANK_SET(beta2, 0.999), EMBANK_SET(max_gradient, INFINITY), EMBANK_SET(gradient_scale, 1),      \
                     EMBANK_SET(exact, true), EMBANK_SET(stochastic_rounding, true), EMBANK_SET(beta, 1))

typedef struct embank_config {
    size_t size;
    const embank_table_config *tables;
    int64_t table_count;
    size_t table_stride;
    const embank_feature_config *features; /* none: one sum feature per table, of the table's name */
    int64_t feature_count;
    size_t feature_stride;
    const embank_optimizer_config *optimizer; /* NULL: the defaults */
    uint64_t seed;
    embank_device device;
    int32_t device_index;      /* the CUDA device; -1 is the current one */
    int32_t threads;           /* of the CPU back end; 0 is OpenMP's default */
    embank_dtype output_dtype; /* what the programs and Python ask for; in C each matrix names its own */
    embank_bad_input on_bad_input;
    bool oversubscribe;    /* lets managed tables exceed the free device memory */
    int64_t device_budget; /* bytes for all tables, state and caches, if any table is auto; 0 is 80% of what is free */
    const embank_comm *comm;     /* shards the engine: see shard.h. It must outlive the engine */
    double comm_timeout;         /* the seconds that the programs and Python give their `comm`; 0 is the default */
    int64_t expected_batch_size; /* over all ranks, for the planner; 0 counts as 8,192 a rank */
    embank_dtype wire_dtype;     /* f16 or bf16: looked-up rows and gradients travel as that */
    char padding[4];             /* never read: programs built with 0.1.0 leave it unset */
    bool track_changes;          /* remembers each exported row, so that embank_export can write deltas */
} embank_config;
#define EMBANK_CONFIG_INIT                                                                                             \
    EMBANK_INIT_WITH(embank_config, EMBANK_SET(table_stride, sizeof(embank_table_config)),                             \
                     EMBANK_SET(feature_stride, sizeof(embank_feature_config)), EMBANK_SET(device_index, -1))

/* Allocates and initializes the tables. Keeps no pointer into `config`. */
EMBANK_API embank_status embank_create(const embank_config *config, embank_engine **engine);
/* Also destroys the engine's remaining lookups. NULL is allowed. It waits for the device, and returns a fault that no
 * call has reported yet; the engine is gone whatever it returns. */
EMBANK_API embank_status embank_destroy(embank_engine *engine);

typedef struct embank_info {
    size_t size;
    const embank_config *config; /* the engine's copy: default features spelled out, the device resolved */
    const char *device_name;     /* the card's name, or "cpu" */
    int64_t weight_bytes;
    int64_t state_bytes;
    int64_t pending_bytes;
    int64_t cache_bytes; /* device memory that holds and finds the rows of host and cached tables */
    int64_t key_bytes;   /* what keyed tables take beyond their weights and state */
} embank_info;
#define EMBANK_INFO_INIT EMBANK_INIT(embank_info)
EMBANK_API embank_status embank_describe(const embank_engine *engine, embank_info *info);

/* ---- Tables, by their index in the configuration ---- */

/* Rows of `dtype` elements, `stride` elements apart. Any element alignment works; 16 bytes is fastest.
 * A stride of 0 means rows with no gap between them. */
typedef struct embank_matrix {
    size_t size;
    void *data;
    int64_t stride;
    embank_dtype dtype;
} embank_matrix;
#define EMBANK_MATRIX_INIT EMBANK_INIT(embank_matrix)

typedef enum embank_part {
    EMBANK_WEIGHTS,
    EMBANK_FIRST_MOMENT, /* Adam's m or FTRL's z */
    EMBANK_SECOND_MOMENT /* Adagrad's s, Adam's v or FTRL's n; one column under a row-wise optimizer */
} embank_part;

/* One part of a table where it lies. `columns` is 0 if the optimizer keeps no such part. */
typedef struct embank_view {
    size_t size;
    void *data;
    int64_t rows;
    int64_t columns;
    int64_t stride;
    embank_dtype dtype;
    bool on_host; /* the CPU may address it */
} embank_view;
#define EMBANK_VIEW_INIT EMBANK_INIT(embank_view)
EMBANK_API embank_status embank_table_view(embank_engine *engine, int64_t table, embank_part part, embank_view *view);

/* Copy rows of a part to or from gapless host memory, in the part's own dtype. They wait for the device. */
EMBANK_API embank_status embank_read_rows(embank_engine *engine, int64_t table, embank_part part, int64_t first_row,
                                          int64_t row_count, void *rows);
EMBANK_API embank_status embank_write_rows(embank_engine *engine, int64_t table, embank_part part, int64_t first_row,
                                           int64_t row_count, const void *rows);

/* Points a borrowed table at the caller's engine memory, for the work queued on `stream` from here on. */
EMBANK_API embank_status embank_bind(embank_engine *engine, int64_t table, const embank_matrix *weights, void *stream);

/* These take EMBANK_ALL_TABLES too. They act in stream order, and a graph captured earlier sees the new value. */
EMBANK_API embank_status embank_set_lr(embank_engine *engine, int64_t table, double lr, void *stream);
EMBANK_API embank_status embank_set_frozen(embank_engine *engine, int64_t table, bool frozen, void *stream);
EMBANK_API embank_status embank_set_steps(embank_engine *engine, int64_t table, int64_t steps, void *stream);

/* These two wait for the device. The seed gives the rounding noise from here on, and the rows of a later reset. */
EMBANK_API embank_status embank_set_seed(embank_engine *engine, uint64_t seed);
/* Starts every table again where it lies: initial rows unless it is borrowed, fresh optimizer state, no steps,
 * no stored ids and nothing pending. Rates and frozen flags stay. */
EMBANK_API embank_status embank_reset(embank_engine *engine);

typedef struct embank_table_state {
    size_t size;
    double lr;
    int64_t steps; /* updates applied to this table */
    bool frozen;
} embank_table_state;
#define EMBANK_TABLE_STATE_INIT EMBANK_INIT(embank_table_state)
/* Waits for the device. */
EMBANK_API embank_status embank_get_state(embank_engine *engine, int64_t table, embank_table_state *state);

/* ---- Host and cached tables ---- */

/* Writes every row that is on the device back to its host table, and empties the caches. Waits for the device.
 * A view, read or write of a host or cached table does this first; later lookups can leave that view stale. */
EMBANK_API embank_status embank_flush(embank_engine *engine);

/* Counts since the engine was made. A hit or a miss is one distinct row of one batch. */
typedef struct embank_cache_stats {
    size_t size;
    int64_t hits;
    int64_t misses;
    int64_t overflows; /* misses that could not be fetched at once; such rows are used in host memory */
    int64_t bytes_fetched;
    int64_t bytes_written;
} embank_cache_stats;
#define EMBANK_CACHE_STATS_INIT EMBANK_INIT(embank_cache_stats)
/* Takes EMBANK_ALL_TABLES too. All zeros for other placements. Waits for the device. */
EMBANK_API embank_status embank_get_cache_stats(embank_engine *engine, int64_t table, embank_cache_stats *stats);

/* ---- Lookups: the workspace of one batch in flight ---- */

typedef struct embank_limits {
    size_t size;
    int64_t max_batch_size;
    int64_t max_indices;
    const int64_t *features; /* indices into the configuration's features, in batch order; NULL is all of them */
    int64_t feature_count;
    bool forward_only; /* needs less memory, and refuses every backward */
    bool padding[7];
    bool raw_rows; /* reads and trains rows as they are, without padding_idx and max_norm */
} embank_limits;
#define EMBANK_LIMITS_INIT EMBANK_INIT(embank_limits)

/* The features are all pooled or all unpooled. This allocates; the per-step calls below never do. */
EMBANK_API embank_status embank_lookup_create(embank_engine *engine, const embank_limits *limits,
                                              embank_lookup **lookup);
EMBANK_API embank_status embank_lookup_destroy(embank_lookup *lookup);

typedef struct embank_lookup_info {
    size_t size;
    int64_t feature_count;
    int64_t width; /* of the output: the sum of the dims or, unpooled, the largest */
    int64_t workspace_bytes;
    bool pooled;
    int64_t received_indices; /* sharded: the most pending rows that the last batch can add on this rank */
} embank_lookup_info;
#define EMBANK_LOOKUP_INFO_INIT EMBANK_INIT(embank_lookup_info)
EMBANK_API embank_status embank_lookup_describe(const embank_lookup *lookup, embank_lookup_info *info);

/* Feature-major CSR in engine memory: bag (f, b) is indices[offsets[f * B + b] : offsets[f * B + b + 1]].
 * Indices in no bag are ignored. Leave the batch unchanged until its backward is done. */
typedef struct embank_batch {
    size_t size;
    int64_t batch_size;
    int64_t index_count;
    const void *indices;
    const void *offsets; /* features * batch_size + 1 */
    const void *weights; /* one per index, or NULL */
    embank_dtype index_dtype;
    embank_dtype offset_dtype;
    embank_dtype weight_dtype;
    int32_t padding;
    bool recomputed; /* an earlier forward has counted this batch, so keyed tables train on it and count nothing */
    bool backward_follows; /* a hint: a forward that had no prepare then groups the ids beside its own work */
} embank_batch;
#define EMBANK_BATCH_INIT                                                                                              \
    EMBANK_INIT_WITH(embank_batch, EMBANK_SET(index_dtype, EMBANK_I64), EMBANK_SET(offset_dtype, EMBANK_I64))

typedef struct embank_gradients {
    size_t size;
    const void *output; /* the gradient of the forward's output, in its shape */
    int64_t stride;     /* as in embank_matrix */
    embank_dtype dtype;
    void *weights; /* if not NULL, receives the per-sample weights' gradient, in their dtype */
} embank_gradients;
#define EMBANK_GRADIENTS_INIT EMBANK_INIT(embank_gradients)

/* Optional: does the work that needs only the ids and offsets, on a stream of its own. The library orders it after
 * this lookup's last backward; the next forward sees whatever `stream` wrote before this call. If the batch will have
 * weights, give any address for them here: it is not read. */
EMBANK_API embank_status embank_prepare(embank_lookup *lookup, const embank_batch *batch, void *stream);
/* Writes [batch_size, width] or, unpooled, [index_count, width] with zeros for the indices in no bag. */
EMBANK_API embank_status embank_forward(embank_lookup *lookup, const embank_batch *batch, const embank_matrix *output,
                                        void *stream);
/* Sums the last forward's gradient by row and updates those rows in place. */
EMBANK_API embank_status embank_backward(embank_lookup *lookup, const embank_gradients *gradients, void *stream);

/* Where embank_gradient writes one table's gradient, in engine memory. */
typedef struct embank_table_gradient {
    size_t size;
    int64_t table;
    void *values;   /* dense: [rows, dim], all of it written; with `rows`: [capacity, dim] */
    int64_t stride; /* as in embank_matrix */
    embank_dtype dtype;
    int64_t *rows;    /* NULL for dense; else receives the distinct rows, ascending */
    int64_t *count;   /* with `rows`: receives how many */
    int64_t capacity; /* with `rows`: at least the lesser of the table's rows and the batch's index_count */
} embank_table_gradient;
#define EMBANK_TABLE_GRADIENT_INIT EMBANK_INIT(embank_table_gradient)

typedef struct embank_gradient_output {
    size_t size;
    const embank_table_gradient *tables; /* any of the lookup's tables, each at most once */
    int64_t table_count;
    size_t table_stride;
} embank_gradient_output;
#define EMBANK_GRADIENT_OUTPUT_INIT                                                                                    \
    EMBANK_INIT_WITH(embank_gradient_output, EMBANK_SET(table_stride, sizeof(embank_table_gradient)))

/* Writes the summed gradients out and updates nothing. A frozen table's gradient is zero, as is a bad batch's. */
EMBANK_API embank_status embank_gradient(embank_lookup *lookup, const embank_gradients *gradients,
                                         const embank_gradient_output *output, void *stream);

/* ---- The deferred step ---- */

/* Makes room for this many distinct pending rows, over all tables. Allocates and waits; keeps what is pending;
 * never shrinks. After it grows, graphs captured earlier must be captured again. */
EMBANK_API embank_status embank_reserve(embank_engine *engine, int64_t rows);
/* Adds the last forward's gradient to the pending rows. More rows than reserved are reported and void the step. */
EMBANK_API embank_status embank_accumulate(embank_lookup *lookup, const embank_gradients *gradients, void *stream);
/* Writes the pending gradient's 2-norm to engine memory. */
EMBANK_API embank_status embank_pending_norm(embank_engine *engine, float *norm, void *stream);

typedef struct embank_step_options {
    size_t size;
    const float *scale; /* engine memory, or NULL: multiplies the pending gradient */
    const float *skip;  /* engine memory, or NULL: anything but zero discards the pending gradient */
} embank_step_options;
#define EMBANK_STEP_OPTIONS_INIT EMBANK_INIT(embank_step_options)

/* Updates each pending row once, and leaves none pending. `options` may be NULL. */
EMBANK_API embank_status embank_step(embank_engine *engine, const embank_step_options *options, void *stream);
EMBANK_API embank_status embank_discard(embank_engine *engine, void *stream);

/* ---- Offsets ---- */

/* Give `lengths`, or `starts` and `totals`. */
typedef struct embank_bags {
    size_t size;
    int64_t feature_count;
    int64_t batch_size;
    const void *lengths;       /* engine memory: feature_count * batch_size, feature-major */
    const void *const *starts; /* a host array: for each feature, batch_size bag starts from 0, in engine memory */
    const int64_t *totals;     /* a host array: each feature's count of ids */
    embank_dtype dtype;        /* of the lengths or starts */
} embank_bags;
#define EMBANK_BAGS_INIT EMBANK_INIT_WITH(embank_bags, EMBANK_SET(dtype, EMBANK_I64))

/* Writes feature_count * batch_size + 1 offsets, within the lookup's limits. Bad lengths or starts give offsets
 * that the forward refuses. */
EMBANK_API embank_status embank_offsets(embank_lookup *lookup, const embank_bags *bags, void *offsets,
                                        embank_dtype offset_dtype, void *stream);

/* ---- Bad batches ---- */

typedef enum embank_fault {
    EMBANK_FAULT_NONE,
    EMBANK_FAULT_OFFSET,
    EMBANK_FAULT_INDEX,
    EMBANK_FAULT_OVERFLOW,   /* more pending rows than reserved */
    EMBANK_FAULT_NOT_FINITE, /* the report gives the table, and as its value one of the rows */
    EMBANK_FAULT_FULL,       /* a keyed table is at its max_rows, and may not evict enough */
    EMBANK_FAULT_NO_CAPACITY /* a keyed table had not been given room: see embank_make_room */
} embank_fault;

typedef struct embank_report {
    size_t size;
    embank_fault fault; /* the first since the last check, even if another call has reported it */
    int64_t feature;    /* an index into the configuration's features */
    int64_t sample;
    int64_t value;
    int64_t bad_batches;     /* since the engine was made */
    int64_t skipped_indices; /* since the engine was made */
    int32_t rank;            /* where the fault was; -1 for another rank's overflow */
    int64_t table;           /* in place of the feature, from EMBANK_FAULT_NOT_FINITE on */
    int64_t not_finite_rows; /* left out of this rank's updates since the engine was made */
} embank_report;
#define EMBANK_REPORT_INIT EMBANK_INIT(embank_report)

/* Waits for the device. Returns the status of a fault that no call has reported yet. `report` may be NULL. */
EMBANK_API embank_status embank_check(embank_engine *engine, embank_report *report);

#ifdef __cplusplus
}
#endif
#endif
