/* Serving: read-only tables, opened from an export (see export.h), and refreshed by deltas while they are in use.
 *
 * Any number of threads may make these calls at once, on one bank and on one lookup. The exceptions are the two that
 * close a bank and destroy a lookup, which must come after every other call on them has returned. */
#ifndef EMBANK_SERVING_H
#define EMBANK_SERVING_H

#include <embank/export.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct embank_serving_bank embank_serving_bank;
typedef struct embank_serving_lookup embank_serving_lookup;

typedef struct embank_serving_options {
    size_t size;
    embank_device device;
    int32_t device_index; /* the CUDA device; -1 is the current one */
} embank_serving_options;
#define EMBANK_SERVING_OPTIONS_INIT                                                                                    \
    EMBANK_INIT_WITH(embank_serving_options, EMBANK_SET(device, EMBANK_DEVICE_CPU), EMBANK_SET(device_index, -1))

/* Verifies a full export. The CPU then maps its files, so that processes share them, and a GPU copies its rows.
 * `options` may be NULL. EMBANK_IO_ERROR: no export can be read there. EMBANK_DAMAGED: a file fails its checks.
 * EMBANK_INVALID_ARGUMENT: the folder holds a delta or a training checkpoint. */
EMBANK_API embank_status embank_serving_open(const char *folder, const embank_serving_options *options,
                                             embank_serving_bank **bank);
/* Waits for queued lookups, and destroys the bank's remaining lookups. NULL is allowed. */
EMBANK_API embank_status embank_serving_close(embank_serving_bank *bank);

/* Verifies a delta, and takes its rows. It must follow the export or the delta that the bank took last. A delta that is
 * refused, or that memory cannot hold, changes nothing.
 *
 * Lookups go on meanwhile, and may wait briefly. Each reads a row whole, old or new. One that starts after this call
 * has returned reads only new rows. */
EMBANK_API embank_status embank_serving_apply(embank_serving_bank *bank, const char *folder);

typedef struct embank_serving_info {
    size_t size;
    const embank_config *config; /* of the engine that exported, with its features spelled out; lives with the bank */
    const char *device_name;     /* the card's name, or "cpu" */
    embank_device device;
    int32_t device_index;
    uint64_t generation; /* of the export or the delta taken last, as in its manifest */
    int64_t deltas;      /* applied since the bank was opened */
} embank_serving_info;
#define EMBANK_SERVING_INFO_INIT EMBANK_INIT(embank_serving_info)
EMBANK_API embank_status embank_serving_describe(embank_serving_bank *bank, embank_serving_info *info);

typedef struct embank_serving_table_info {
    size_t size;
    int64_t rows;          /* of a keyed table: the ids that it holds */
    int64_t mapped_bytes;  /* the export's rows, which processes share; 0 if the bank has copied them */
    int64_t private_bytes; /* a keyed table's index, and the rows or pages that were copied or added */
    embank_export_dtype dtype;
} embank_serving_table_info;
#define EMBANK_SERVING_TABLE_INFO_INIT EMBANK_INIT(embank_serving_table_info)
/* `table` is an index into the configuration's tables. */
EMBANK_API embank_status embank_serving_describe_table(embank_serving_bank *bank, int64_t table,
                                                       embank_serving_table_info *info);

/* ---- Lookups ---- */

/* `features` are indices into the configuration's features, in batch order, all pooled or all unpooled. NULL with a
 * count of 0 is all of them. A lookup has no workspace, so one serves every thread and every size of batch. */
EMBANK_API embank_status embank_serving_lookup_create(embank_serving_bank *bank, const int64_t *features,
                                                      int64_t feature_count, embank_serving_lookup **lookup);
/* Waits for queued lookups. NULL is allowed. */
EMBANK_API embank_status embank_serving_lookup_destroy(embank_serving_lookup *lookup);
EMBANK_API embank_status embank_serving_lookup_describe(const embank_serving_lookup *lookup, embank_lookup_info *info);

/* As embank_forward, with an output of f32, f16 or bf16. On the CPU it runs on the calling thread, and on a GPU it
 * waits for `stream`. It allocates nothing for a good batch. A bad one gives EMBANK_BAD_BATCH and an unspecified
 * output, and no other call is affected. */
EMBANK_API embank_status embank_serving_forward(const embank_serving_lookup *lookup, const embank_batch *batch,
                                                const embank_matrix *output, void *stream);
/* The same, for a batch and an output in ordinary host memory. A GPU copies them, through device memory that it keeps
 * for the next call. */
EMBANK_API embank_status embank_serving_forward_host(const embank_serving_lookup *lookup, const embank_batch *batch,
                                                     const embank_matrix *output);
/* On a GPU this only queues the work, so it cannot know whether the batch is bad. If it is, the bags at fault become
 * NaN, and `faulted`, which is engine memory or NULL, is set to 1. A stream that a graph is capturing is refused,
 * because embank_serving_apply could not keep the graph's replays away from a row that it is writing.
 * On the CPU this is embank_serving_forward, and sets `faulted` too. */
EMBANK_API embank_status embank_serving_queue(const embank_serving_lookup *lookup, const embank_batch *batch,
                                              const embank_matrix *output, int32_t *faulted, void *stream);

#ifdef __cplusplus
}
#endif
#endif
