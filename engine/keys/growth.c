#include "engine/keys/growth.h"

#include <stdio.h>

/* Growing rebuilds the index, so a table grows by at least this part of itself. */
#define GROWTH_DIVISOR 4
/* EB_MANY_BATCHES is between so many batches of new ids: the most, if that costs no more than its next
 * growth would, or than CHEAP_BYTES. */
#define FEWEST_BATCHES_AHEAD 8
#define MOST_BATCHES_AHEAD 32
#define CHEAP_BYTES ((int64_t)64 << 20)

/* Where each array lies in a table's by_row block. The index comes first. */
typedef struct row_arrays {
    size_t ids, born, history, bytes;
} row_arrays;

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static row_arrays lay_out(const eb_key_map *map, uint32_t rows) {
    row_arrays at = {.bytes = eb_buckets_for(rows) * sizeof(eb_bucket)};
    at.ids = eb_append(&at.bytes, rows * sizeof(int64_t));
    at.born = eb_append(&at.bytes, rows * sizeof(uint32_t));
    at.history = eb_append(&at.bytes, rows * sizeof(uint32_t) * map->history.width);
    return at;
}

/* A row of no columns still has a stride. */
static size_t pitch_of(const eb_part *part) {
    return part->pitch ? part->pitch : EB_ROW_ALIGNMENT;
}

static size_t row_bytes(const eb_held_table *held) {
    size_t bytes = 0;
    EB_EACH_PART(part, &held->parts)
        bytes += pitch_of(part);
    return bytes;
}

static size_t bytes_to_reach(const eb_keys *keys, uint32_t table, int64_t rows) {
    const eb_held_table *held = &keys->tables->held[table];
    const int64_t more = rows - keys->keyed[table].capacity;
    return more > 0 ? (size_t)more * row_bytes(held) + lay_out(&keys->keyed[table].map, (uint32_t)rows).bytes : 0;
}

embank_status eb_keys_publish(eb_keys *keys, uint32_t table) {
    const eb_key_map *map = &keys->keyed[table].map;
    *map->host_progress = (uint64_t)map->forwards << 32 | map->count;
    return eb_copy(keys->tables->device, (eb_key_map *)keys->maps.data + table, map, sizeof *map);
}

/* Only the device's descriptor has the table's steps, so the others' fields are left as they are there. */
static embank_status publish_descriptor(eb_keys *keys, uint32_t table) {
    const eb_keyed_table *keyed = &keys->keyed[table];
    eb_table *on_host = &keys->tables->model.host_tables[table], *on_device = &keys->tables->model.tables[table], now;
    EB_TRY(eb_copy(keys->tables->device, &now, on_device, sizeof now));
    now.weights = on_host->weights = keyed->parts[EMBANK_WEIGHTS].data;
    now.first = on_host->first = keyed->parts[EMBANK_FIRST_MOMENT].data;
    now.second = on_host->second = keyed->parts[EMBANK_SECOND_MOMENT].data;
    now.ids = on_host->ids;
    now.rows = keyed->capacity;
    on_host->rows = (uint32_t)greater(on_host->rows, keyed->capacity);
    return eb_copy(keys->tables->device, on_device, &now, sizeof now);
}

static embank_status grow_parts(eb_keys *keys, uint32_t table, uint32_t rows, const char *what) {
    const eb_device *device = keys->tables->device;
    EB_EACH_PART(part, &keys->tables->held[table].parts) {
        eb_region *region = &keys->keyed[table].parts[part->role];
        if (!device->backend->keys->grow(device, region, rows * pitch_of(part)))
            return EB_FAIL(EMBANK_OUT_OF_MEMORY, "out of %s memory: %zu bytes are needed for %s",
                           eb_on_cpu(device) ? "host" : "device", rows * pitch_of(part) - region->bytes, what);
    }
    return EMBANK_OK;
}

static embank_status carry_over(const eb_device *device, void *to, const void *from, size_t bytes) {
    return from && bytes > 0 ? eb_copy(device, to, from, bytes) : EMBANK_OK;
}

/* Moves the ids and their history to `block`, and swaps it for the old one. The index there is still empty. */
static embank_status move_in(eb_keys *keys, uint32_t table, uint32_t rows, row_arrays at, eb_block *block) {
    eb_tables *tables = keys->tables;
    eb_keyed_table *keyed = &keys->keyed[table];
    eb_key_map map = keyed->map;
    char *base = block->data;
    map.index.buckets = block->data;
    map.index.bucket_count = eb_buckets_for(rows);
    map.born = (uint32_t *)(base + at.born);
    map.history.words = (uint32_t *)(base + at.history);
    EB_TRY(
        carry_over(tables->device, base + at.ids, tables->model.host_tables[table].ids, map.count * sizeof(int64_t)));
    EB_TRY(carry_over(tables->device, map.born, keyed->map.born, map.count * sizeof(uint32_t)));
    EB_TRY(carry_over(tables->device, map.history.words, keyed->map.history.words,
                      map.count * sizeof(uint32_t) * map.history.width));
    EB_EACH_PART(part, &tables->held[table].parts)
        *(part->role == EMBANK_WEIGHTS ? &tables->weight_bytes : &tables->state_bytes) +=
            (int64_t)((rows - keyed->capacity) * part->pitch);
    const eb_block old = keyed->by_row;
    tables->model.host_tables[table].ids = (int64_t *)(base + at.ids);
    keyed->by_row = *block;
    keyed->map = map;
    keyed->capacity = rows;
    *block = old;
    return EMBANK_OK;
}

embank_status eb_keys_grow(eb_keys *keys, uint32_t table, int64_t rows) {
    const eb_device *device = keys->tables->device;
    const embank_table_config *asked = keys->tables->held[table].asked;
    if (rows <= keys->keyed[table].capacity)
        return EMBANK_OK;
    if (rows > EMBANK_MAX_KEYED_ROWS)
        return EB_REFUSE("table \"%s\": %" PRId64 " rows are more than the %d that a keyed table can have on one rank",
                         asked->name, rows, EMBANK_MAX_KEYED_ROWS);
    char what[EMBANK_MAX_NAME + 64];
    (void)snprintf(what, sizeof what, "table \"%s\" to have %" PRId64 " rows", asked->name, rows);
    const row_arrays at = lay_out(&keys->keyed[table].map, (uint32_t)rows);
    eb_block block;
    EB_TRY(eb_check_room(device, EB_DEVICE_MEMORY, bytes_to_reach(keys, table, rows), what));
    EB_TRY(eb_allocate(device, EB_DEVICE_MEMORY, at.bytes, what, &block));
    embank_status status = grow_parts(keys, table, (uint32_t)rows, what);
    if (status == EMBANK_OK)
        status = move_in(keys, table, (uint32_t)rows, at, &block);
    eb_release(device, &block);
    EB_TRY(publish_descriptor(keys, table)); /* even after a failure, since the parts before it have moved */
    EB_TRY(status);
    EB_TRY(eb_keys_publish(keys, table));
    EB_TRY(eb_keys_edit(keys, table, (eb_key_edit){EB_KEYS_INDEX, .count = keys->keyed[table].map.count}));
    eb_key_map unused; /* the copy waits for the index alone */
    return eb_copy(device, &unused, (eb_key_map *)keys->maps.data + table, sizeof unused);
}

embank_status eb_keys_reserve(eb_keys *keys, uint32_t table, int64_t rows) {
    EB_TRY(eb_keys_refresh(keys, table));
    return eb_keys_grow(keys, table, rows);
}

/* The most rows that the table can have once the queued and the promised batches are in. */
static int64_t rows_spoken_for(const eb_keyed_table *keyed) {
    const uint64_t progress = *keyed->map.host_progress;
    const uint32_t queued = keyed->replayable ? 0 : keyed->launched - (uint32_t)(progress >> 32);
    return (int64_t)(uint32_t)progress + (int64_t)queued * keyed->most_ids + keyed->promised;
}

bool eb_keys_surely_fit(const eb_keys *keys, uint32_t table, int64_t ids) {
    const eb_keyed_table *keyed = &keys->keyed[table];
    return keyed->capacity >= keyed->map.max_rows ||
           (!keyed->replayable && rows_spoken_for(keyed) + ids <= keyed->capacity);
}

static int64_t wanted_capacity(const eb_keys *keys, uint32_t table, int64_t ids, eb_headroom headroom) {
    const eb_keyed_table *keyed = &keys->keyed[table];
    const int64_t taken = rows_spoken_for(keyed);
    int64_t ahead = headroom * ids;
    if (headroom == EB_MANY_BATCHES) {
        int64_t cheap = greater(taken / GROWTH_DIVISOR, CHEAP_BYTES / (int64_t)row_bytes(&keys->tables->held[table]));
        ahead = greater(FEWEST_BATCHES_AHEAD * ids, lesser(MOST_BATCHES_AHEAD * ids, cheap));
    }
    if (taken + ahead <= keyed->capacity)
        return keyed->capacity;
    return lesser(greater(taken + ahead, (int64_t)keyed->capacity + keyed->capacity / GROWTH_DIVISOR),
                  keyed->map.max_rows);
}

size_t eb_keys_growth_bytes(const eb_keys *keys, uint32_t table, int64_t ids, eb_headroom headroom) {
    return bytes_to_reach(keys, table, wanted_capacity(keys, table, ids, headroom));
}

embank_status eb_keys_make_room(eb_keys *keys, uint32_t table, int64_t ids, eb_headroom headroom) {
    const eb_keyed_table *keyed = &keys->keyed[table];
    const int64_t needed = lesser(rows_spoken_for(keyed) + ids, keyed->map.max_rows);
    for (int64_t spare = wanted_capacity(keys, table, ids, headroom) - needed;; spare /= GROWTH_DIVISOR) {
        if (needed + spare <= keyed->capacity)
            return EMBANK_OK;
        embank_status status = eb_keys_reserve(keys, table, needed + spare);
        if (status != EMBANK_OUT_OF_MEMORY || spare == 0)
            return status;
        if (needed <= keyed->capacity)
            return EMBANK_OK;
    }
}

void eb_keys_note_forward(eb_keys *keys, uint32_t table, uint32_t ids, bool captured) {
    eb_keyed_table *keyed = &keys->keyed[table];
    const bool idle = keyed->launched == (uint32_t)(*keyed->map.host_progress >> 32);
    keyed->most_ids = idle || ids > keyed->most_ids ? ids : keyed->most_ids;
    keyed->launched++;
    keyed->replayable |= captured;
}
