/* Writes an export or a delta, from rows that lie in an engine or in a checkpoint. */
#ifndef EMBANK_ENGINE_CHECKPOINT_EXPORTER_H
#define EMBANK_ENGINE_CHECKPOINT_EXPORTER_H

#include "engine/checkpoint/draft.h"
#include "engine/checkpoint/history.h"

/* No read of a source is of more bytes than this, which holds the widest row. */
#define EB_EXPORT_CHUNK_BYTES ((int64_t)EMBANK_MAX_DIM * 8)

/* Some rows of a table, at their full width, or their ids. */
typedef struct eb_row_request {
    int64_t table, first_row, rows;
    bool ids;
    void *to; /* host memory with no gaps, on the table's writer */
} eb_row_request;

/* One rank writes each table. If other ranks hold some of it, the table is divided: then all ranks read it together. */
typedef struct eb_table_origin {
    int32_t writer;
    bool divided;
} eb_table_origin;

typedef struct eb_row_source {
    const eb_ranks *ranks;
    const eb_device *device; /* rows are read into its host memory, to which a GPU copies fastest */
    const embank_config *config;
    const eb_manifest *contents;    /* the seed, and each table's name, shape and dtype */
    const eb_table_origin *origins; /* by table; NULL for one rank */
    int64_t bytes_to_open;          /* that `open` reports */
    void *context;
    /* May be NULL. Does what takes long, once the folder and the options have been accepted. */
    embank_status (*open)(void *context, eb_meter *meter);
    /* For a divided table this starts with an eb_agree, which a rank that has failed meets with its own. */
    embank_status (*read)(void *context, const eb_row_request *request);
} eb_row_source;

/* Collective, with this rank's `status` so far; unless that is a success, only the source's ranks are used. `history`
 * is NULL if changes are not tracked. */
embank_status eb_write_export(const eb_row_source *source, const char *path, const embank_export_options *options,
                              eb_history *history, embank_status status);

#endif
