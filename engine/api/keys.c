/* The calls of <embank/keys.h> that take a table. embank_make_room takes a batch, and is with the forward. */
#include "engine/api/handles.h"
#include "engine/keys/edits.h"
#include "engine/keys/growth.h"

static embank_status check_keyed(const embank_engine *engine, int64_t table) {
    EB_TRY(eb_check_table(engine, table));
    if (!engine->settings.tables[table].keys)
        return EB_REFUSE("table \"%s\" is not keyed: its configuration has no keys",
                         engine->settings.tables[table].name);
    return EMBANK_OK;
}

static embank_status check_ids(const embank_engine *engine, int64_t table, const int64_t *ids, int64_t count) {
    EB_TRY(check_keyed(engine, table));
    EB_TRY(eb_check_range(count, 0, EMBANK_MAX_KEYED_ROWS, "the count of ids"));
    return eb_check_array(ids, count, EMBANK_I64, "ids");
}

embank_status embank_reserve_keys(embank_engine *engine, int64_t table, int64_t rows) {
    EB_TRY(check_keyed(engine, table));
    EB_TRY(eb_check_range(rows, 0, INT64_MAX, "the number of rows to reserve"));
    const int64_t most = engine->held[table].max_rows;
    return EB_ON_DEVICE(&engine->device,
                        eb_keys_reserve(engine->local->keys, (uint32_t)table, rows < most ? rows : most));
}

embank_status embank_get_key_stats(embank_engine *engine, int64_t table, embank_key_stats *stats) {
    EB_TRY(check_keyed(engine, table));
    EB_TRY(EB_ON_DEVICE(&engine->device, eb_keys_refresh(engine->local->keys, (uint32_t)table)));
    const eb_keyed_table *keyed = &engine->local->keys->keyed[table];
    const eb_key_counts *counts = &keyed->map.counts;
    const embank_key_stats value = {sizeof value,     keyed->map.count, keyed->capacity,
                                    counts->admitted, counts->evicted,  counts->refused};
    return eb_write_struct(stats, &value, "stats");
}

static embank_status read_keys(eb_keys *keys, uint32_t table, int64_t first_row, int64_t row_count, int64_t *ids) {
    int64_t stored = 0;
    EB_TRY(eb_keys_count(keys, table, &stored));
    if (first_row < 0 || first_row > stored || row_count > stored - first_row)
        return EB_REFUSE("table \"%s\": %" PRId64 " rows from row %" PRId64 " are not within its %" PRId64 " rows",
                         keys->tables->held[table].asked->name, row_count, first_row, stored);
    const int64_t *first = (const int64_t *)eb_keys_array(keys, table, EB_IDS).data + first_row;
    return row_count > 0 ? eb_copy(keys->tables->device, ids, first, (size_t)row_count * sizeof *ids) : EMBANK_OK;
}

embank_status embank_read_keys(embank_engine *engine, int64_t table, int64_t first_row, int64_t row_count,
                               int64_t *ids) {
    EB_TRY(check_ids(engine, table, ids, row_count));
    return EB_ON_DEVICE(&engine->device, read_keys(engine->local->keys, (uint32_t)table, first_row, row_count, ids));
}

embank_status embank_find_keys(embank_engine *engine, int64_t table, const int64_t *ids, int64_t count, int64_t *rows) {
    EB_TRY(check_ids(engine, table, ids, count));
    EB_TRY(eb_check_array(rows, count, EMBANK_I64, "rows"));
    return EB_ON_DEVICE(&engine->device,
                        eb_keys_find(engine->local->keys, (uint32_t)table, ids, (uint32_t)count, rows));
}

embank_status embank_insert(embank_engine *engine, int64_t table, const int64_t *ids, int64_t count,
                            const void *weights) {
    EB_TRY(check_ids(engine, table, ids, count));
    const embank_table_config *config = &engine->settings.tables[table];
    EB_TRY(eb_check_array(weights, count * config->dim, config->dtype, "weights"));
    return EB_ON_DEVICE(&engine->device,
                        eb_keys_insert(engine->local->keys, (uint32_t)table, ids, (uint32_t)count, weights));
}

embank_status embank_remove(embank_engine *engine, int64_t table, const int64_t *ids, int64_t count) {
    EB_TRY(check_ids(engine, table, ids, count));
    return EB_ON_DEVICE(&engine->device, eb_keys_remove(engine->local->keys, (uint32_t)table, ids, (uint32_t)count));
}

/* Copies each array that both the caller and the table have. */
static embank_status copy_arrays(const eb_keys *keys, uint32_t table, const embank_key_state *state, bool writing) {
    const eb_device *device = keys->tables->device;
    void *const given[EB_KEY_ARRAYS] = {state->ids, state->last_used, state->uses, state->counts, state->sketch};
    for (eb_key_array_kind kind = EB_IDS; kind < EB_KEY_ARRAYS; kind++) {
        const eb_key_array array = eb_keys_array(keys, table, kind);
        const size_t count = (size_t)(array.per_row ? state->rows : array.length);
        const size_t size = (size_t)eb_dtype_size((eb_dtype)array.dtype), pitch = size * (size_t)array.stride;
        if (!given[kind] || !array.data || count == 0 || (kind == EB_SKETCH && state->sketch_words != array.length))
            continue;
        EB_TRY_DEVICE(writing ? device->backend->copy(device, array.data, pitch, given[kind], size, size, count)
                              : device->backend->copy(device, given[kind], size, array.data, pitch, size, count));
    }
    return EMBANK_OK;
}

static embank_status get_state(eb_keys *keys, uint32_t table, embank_key_state *state) {
    int64_t rows = 0;
    EB_TRY(eb_keys_count(keys, table, &rows));
    const int64_t words = eb_keys_array(keys, table, EB_SKETCH).length;
    if ((state->ids || state->last_used || state->uses || state->counts || state->sketch) &&
        (state->rows != rows || state->sketch_words != words))
        return EB_REFUSE("state: its arrays are for %" PRId64 " rows and %" PRId64
                         " sketch_words, but the table has %" PRId64 " and %" PRId64,
                         state->rows, state->sketch_words, rows, words);
    state->rows = rows;
    state->sketch_words = words;
    return copy_arrays(keys, table, state, false);
}

embank_status embank_get_key_state(embank_engine *engine, int64_t table, embank_key_state *state) {
    EB_TRY(check_keyed(engine, table));
    embank_key_state read = EMBANK_KEY_STATE_INIT;
    EB_TRY(eb_read_struct(state, &read, "state"));
    EB_TRY(EB_ON_DEVICE(&engine->device, get_state(engine->local->keys, (uint32_t)table, &read)));
    return eb_write_struct(state, &read, "state");
}

/* Every refusal comes before the table is cleared. */
static embank_status set_state(eb_keys *keys, uint32_t table, const embank_key_state *state) {
    EB_TRY(eb_keys_check_not_pending(keys, table, "take other ids"));
    EB_TRY(eb_keys_check_distinct(keys, state->ids, (uint32_t)state->rows));
    if (state->counts)
        EB_TRY(eb_keys_check_counts(state->counts));
    for (int64_t row = 0; row < state->rows; row++)
        if (!eb_keys_holds(keys, table, state->ids[row]))
            return EB_REFUSE("table \"%s\": id %" PRId64 " belongs to another rank, so this state is from another "
                             "sharding; a checkpoint loads under any",
                             keys->tables->held[table].asked->name, state->ids[row]);
    EB_TRY(eb_keys_reserve(keys, table, state->rows));
    EB_TRY(eb_keys_clear(keys, table));
    const embank_key_state ids_alone = {sizeof ids_alone, state->rows, .ids = state->ids};
    EB_TRY(copy_arrays(keys, table, &ids_alone, true));
    EB_TRY(eb_keys_edit(keys, table, (eb_key_edit){EB_KEYS_RENEW, .count = (uint32_t)state->rows}));
    EB_TRY(copy_arrays(keys, table, state, true));
    return eb_keys_adopt(keys, table, state->rows);
}

embank_status embank_set_key_state(embank_engine *engine, int64_t table, const embank_key_state *state) {
    embank_key_state read = EMBANK_KEY_STATE_INIT;
    EB_TRY(eb_read_struct(state, &read, "state"));
    EB_TRY(check_ids(engine, table, read.ids, read.rows));
    return EB_ON_DEVICE(&engine->device, set_state(engine->local->keys, (uint32_t)table, &read));
}
