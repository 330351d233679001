#include "engine/serving/table.h"

#include "engine/serving/ids.h"
#include "engine/serving/pages.h"
#include "engine/tables/settings.h"

#include <embank/keys.h>
#include <stdlib.h>

static eb_unseen unseen_of(const embank_table_config *config, uint64_t seed) {
    eb_unseen unseen = {.init = EB_INIT_CONSTANT, .dtype = EB_F32, .max_norm = INFINITY};
    if (!config->keys || config->keys->unseen == EMBANK_UNSEEN_ZEROS)
        return unseen;
    eb_initial initial = eb_initial_of(config);
    return (eb_unseen){.init = initial.kind,
                       .dtype = config->dtype == EMBANK_F64 ? EB_F32 : (eb_dtype)config->dtype,
                       .value = initial.value,
                       .key = eb_step_key(eb_table_key(seed, config->name), 0),
                       .max_norm = config->max_norm,
                       .norm_type = config->norm_type};
}

/* The rows that stay in the export's files, and so need no storage. */
static uint32_t mapped_rows(const eb_serving_table *table) {
    return eb_on_cpu(table->device) ? table->descriptor.row_count : 0;
}

/* Makes new storage, and leaves the old to the caller. A keyed table gets spare rows, so that few deltas move it. */
static embank_status allocate_storage(eb_serving_table *table, uint32_t rows) {
    const uint32_t spare = table->config->keys ? (rows - mapped_rows(table)) / 8 + 1024 : 0;
    eb_block storage;
    EB_TRY(eb_allocate(table->device, EB_DEVICE_MEMORY,
                       (size_t)(rows + spare - mapped_rows(table)) * table->descriptor.pitch, "a served table",
                       &storage));
    table->storage = storage;
    table->capacity = rows + spare;
    if (eb_on_cpu(table->device))
        table->descriptor.added_rows = storage.data;
    else
        table->descriptor.rows = storage.data;
    return EMBANK_OK;
}

embank_status eb_serving_table_open(eb_serving_table *table, const eb_exported_table *exported, uint64_t seed) {
    const eb_encoding encoding = (eb_encoding)exported->dtype;
    if (exported->rows > EMBANK_MAX_ROWS)
        return EB_REFUSE("table \"%s\" has %" PRId64 " rows, and a serving bank takes at most %d", table->config->name,
                         exported->rows, EMBANK_MAX_ROWS);
    table->capacity = table->numbers.end = (uint32_t)exported->rows;
    table->descriptor = (eb_served_table){.rows = exported->weights,
                                          .pitch = (uint32_t)exported->row_bytes,
                                          .range_offset = (uint32_t)eb_column_bytes(encoding, (size_t)exported->dim),
                                          .row_count = (uint32_t)exported->rows,
                                          .dim = (uint32_t)exported->dim,
                                          .encoding = encoding,
                                          .unseen = unseen_of(table->config, seed)};
    table->copies.mapped = exported->weights;
    if (!eb_on_cpu(table->device)) {
        table->device->backend->serving->lay_out(&table->descriptor);
        EB_TRY(allocate_storage(table, table->descriptor.row_count));
    }
    if (table->config->keys)
        EB_TRY(eb_open_index(table, exported));
    return eb_copy(table->device, table->published, &table->descriptor, sizeof table->descriptor);
}

void eb_serving_table_close(eb_serving_table *table) {
    eb_release(table->device, &table->storage);
    eb_release_whole_copy(table);
    free(table->copies.is_copied);
    eb_release(table->device, &table->buckets);
    free(table->numbers.free);
}

embank_status eb_publish_table(eb_serving_table *table, eb_gate *gate) {
    embank_status status = eb_gate_close(gate);
    if (status == EMBANK_OK)
        status = eb_copy(table->device, table->published, &table->descriptor, sizeof table->descriptor);
    eb_gate_open_and_rest(gate);
    return status;
}

embank_status eb_reserve_rows(eb_serving_table *table, eb_gate *gate, uint32_t rows) {
    if (rows <= table->capacity)
        return EMBANK_OK;
    eb_block old = table->storage;
    EB_TRY(allocate_storage(table, rows));
    embank_status status = eb_copy(table->device, table->storage.data, old.data, old.bytes);
    if (status == EMBANK_OK)
        status = eb_publish_table(table, gate);
    eb_release(table->device, &old);
    return status;
}
