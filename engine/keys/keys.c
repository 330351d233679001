#include "engine/keys/keys.h"

#include "engine/keys/growth.h"
#include "engine/tables/layout.h"
#include "kernels/keys/sketch.h"

#include <stdlib.h>

_Static_assert(sizeof(eb_key_counts) == EMBANK_KEY_COUNTS * sizeof(int64_t), "the counts are saved as an array");
_Static_assert(EMBANK_MAX_KEYED_ROWS < EB_FIRST_GUEST, "rows lie below the guests");
_Static_assert(EMBANK_MAX_KEYED_INDICES + EMBANK_MAX_FEATURES < INT32_MAX - EB_FIRST_GUEST, "every guest has an index");

static eb_key_map *map_on_device(const eb_keys *keys, uint32_t table) {
    return (eb_key_map *)keys->maps.data + table;
}

static eb_key_map describe_policy(const eb_held_table *held, uint64_t salt) {
    const embank_table_config *asked = held->asked;
    const uint32_t admit_after = (uint32_t)asked->keys->admit_after;
    const embank_evict evict = asked->keys->evict;
    const bool sketches = admit_after > 1 && held->key_shards > 0;
    return (eb_key_map){
        .index.salt = salt,
        .history.width = evict == EMBANK_EVICT_LFU ? 2 : evict == EMBANK_EVICT_LRU,
        .sketch = {NULL, sketches ? (uint32_t)asked->keys->sketch_size : 0, eb_counter_bits(admit_after)},
        .admit_after = admit_after,
        .max_rows = (uint32_t)held->max_rows,
        .unseen_zeros = asked->keys->unseen == EMBANK_UNSEEN_ZEROS,
        .init = eb_initial_of(asked).kind,
        .init_value = eb_initial_of(asked).value,
        .accumulator = held->optimizer->initial_accumulator};
}

static embank_status open_table(eb_keys *keys, uint32_t table) {
    const eb_device *device = keys->tables->device;
    const eb_held_table *held = &keys->tables->held[table];
    eb_keyed_table *keyed = &keys->keyed[table];
    keyed->map = describe_policy(held, keys->tables->model.host_tables[table].key);
    keyed->map.host_progress = (uint64_t *)keys->progress.data + table;
    EB_TRY(eb_allocate(device, EB_DEVICE_MEMORY, eb_sketch_words(&keyed->map.sketch) * sizeof(uint32_t),
                       "the counters of admit_after", &keyed->sketch));
    keyed->map.sketch.words = keyed->sketch.data;
    EB_TRY(eb_copy(device, map_on_device(keys, table), &keyed->map, sizeof keyed->map));
    keys->tables->model.host_tables[table].rows = (uint32_t)(held->max_rows > 0 ? held->max_rows : 1);
    /* A bad batch reads row 0, so there always is one. */
    const int64_t first = held->piece.rows < held->max_rows ? held->piece.rows : held->max_rows;
    return eb_keys_grow(keys, table, first > 0 ? first : 1);
}

embank_status eb_keys_create(eb_tables *tables, eb_keys **made) {
    const uint32_t count = tables->model.table_count;
    bool any = false;
    for (uint32_t t = 0; t < count; t++)
        any |= tables->held[t].asked->keys != NULL;
    eb_keys *keys = *made = any ? eb_calloc(1, sizeof *keys, "the keyed tables") : NULL;
    if (!keys)
        return any ? EMBANK_OUT_OF_MEMORY : EMBANK_OK;
    *keys = (eb_keys){.tables = tables, .keyed = eb_calloc(count, sizeof *keys->keyed, "the keyed tables")};
    EB_NEED(keys->keyed);
    EB_TRY(eb_allocate(tables->device, EB_DEVICE_MEMORY, count * sizeof(eb_key_map), "the keyed tables", &keys->maps));
    EB_TRY(eb_allocate(tables->device, EB_HOST_MEMORY, count * sizeof(uint64_t), "the keyed tables", &keys->progress));
    for (uint32_t t = 0; t < count; t++)
        if (tables->held[t].asked->keys)
            EB_TRY(open_table(keys, t));
    EB_TRY_DEVICE(tables->device->backend->event_create(&keys->began));
    return eb_device_status(tables->device->backend->event_create(&keys->used));
}

void eb_keys_destroy(eb_keys *keys) {
    if (!keys)
        return;
    const eb_device *device = keys->tables->device;
    /* First, because freeing a block waits for queued work, and unmapping a region does not. */
    eb_release(device, &keys->maps);
    eb_release(device, &keys->progress);
    for (uint32_t t = 0; keys->keyed && t < keys->tables->model.table_count; t++) {
        eb_release(device, &keys->keyed[t].by_row);
        eb_release(device, &keys->keyed[t].sketch);
        for (int part = 0; part < EB_MAX_PARTS; part++)
            device->backend->keys->release(device, &keys->keyed[t].parts[part]);
    }
    eb_destroy_event(device, &keys->used);
    eb_destroy_event(device, &keys->began);
    free(keys->keyed);
    free(keys);
}

int64_t eb_keys_bytes(const eb_keys *keys) {
    size_t bytes = 0;
    for (uint32_t t = 0; keys && t < keys->tables->model.table_count; t++)
        bytes += keys->keyed[t].by_row.bytes + keys->keyed[t].sketch.bytes;
    return (int64_t)bytes;
}

embank_status eb_keys_refresh(eb_keys *keys, uint32_t table) {
    eb_keyed_table *keyed = &keys->keyed[table];
    EB_TRY(eb_synchronize(keys->tables->device));
    EB_TRY(eb_copy(keys->tables->device, &keyed->map, map_on_device(keys, table), sizeof keyed->map));
    keyed->launched = keyed->map.forwards;
    return EMBANK_OK;
}

embank_status eb_keys_count(eb_keys *keys, uint32_t table, int64_t *count) {
    EB_TRY(eb_keys_refresh(keys, table));
    *count = keys->keyed[table].map.count;
    return EMBANK_OK;
}

embank_view eb_keys_part_view(const eb_keys *keys, uint32_t table, embank_part part, int64_t rows) {
    embank_view view = eb_part_view(keys->tables, table, part);
    view.rows = rows;
    view.data = rows * view.columns > 0 ? keys->keyed[table].parts[part].data : NULL;
    return view;
}

bool eb_keys_holds(const eb_keys *keys, uint32_t table, int64_t id) {
    const eb_held_table *held = &keys->tables->held[table];
    return held->key_shards > 0 && eb_key_shard(id, held->key_shards) == held->key_shard;
}

embank_status eb_keys_edit(const eb_keys *keys, uint32_t table, eb_key_edit edit) {
    const eb_model *model = &keys->tables->model;
    edit.table = &model->tables[table];
    edit.map = map_on_device(keys, table);
    return eb_device_status(model->device.backend->keys->edit(model, &edit));
}

eb_key_array eb_keys_array(const eb_keys *keys, uint32_t table, eb_key_array_kind kind) {
    const eb_key_map *map = &keys->keyed[table].map;
    const eb_row_history *history = &map->history;
    const eb_key_array arrays[EB_KEY_ARRAYS] = {
        [EB_IDS] = {"keys", EMBANK_I64, true, 0, keys->tables->model.host_tables[table].ids, 1},
        [EB_LAST_USED] = {"last_used", EMBANK_I32, true, 0, history->width > 0 ? history->words : NULL, history->width},
        [EB_USES] = {"uses", EMBANK_I32, true, 0, eb_uses_of(history, 0), history->width},
        [EB_KEY_COUNTS] = {"key_counts", EMBANK_I64, false, EMBANK_KEY_COUNTS, &map_on_device(keys, table)->counts, 1},
        [EB_SKETCH] = {"sketch", EMBANK_I32, false, eb_sketch_words(&map->sketch), map->sketch.words, 1}};
    return arrays[kind];
}

static void merge_counts(const int64_t *saved, int64_t *merged, bool takes_statistics) {
    const size_t first_statistic = offsetof(eb_key_counts, admitted) / sizeof(int64_t);
    for (size_t i = 0; i < first_statistic; i++)
        merged[i] = saved[i] > merged[i] ? saved[i] : merged[i];
    for (size_t i = first_statistic; takes_statistics && i < EMBANK_KEY_COUNTS; i++)
        merged[i] = (int64_t)((uint64_t)merged[i] + (uint64_t)saved[i]);
}

static void merge_sketch(const eb_sketch *sketch, const uint32_t *saved, uint32_t *merged) {
    for (uint32_t word = 0; word < eb_sketch_words(sketch); word++) {
        for (uint32_t shift = 0; shift < 32; shift += sketch->counter_bits) {
            uint32_t mask = eb_counter_mask(sketch) << shift;
            if ((saved[word] & mask) > (merged[word] & mask))
                merged[word] = (merged[word] & ~mask) | (saved[word] & mask);
        }
    }
}

void eb_keys_merge(const eb_keys *keys, uint32_t table, eb_key_array_kind kind, bool inherits, const void *saved,
                   void *merged) {
    if (kind == EB_KEY_COUNTS)
        merge_counts(saved, merged, inherits);
    else
        merge_sketch(&keys->keyed[table].map.sketch, saved, merged);
}
