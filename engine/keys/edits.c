#include "engine/keys/edits.h"

#include "engine/keys/growth.h"

#include <omp.h>
#include <stdlib.h>

/* Inserted rows pass through a buffer of about this size. */
#define STAGED_BYTES ((size_t)32 << 20)
#define IDS_AHEAD 16 /* of a search on the host, whose bucket is fetched early */
#define IDS_FOR_ONE_THREAD 65536
#define MOST_THREADS 16
#define LARGEST_COUNT ((int64_t)1 << 56)

/* The ids of one call, with their rows, on the host and on the device. */
typedef struct id_list {
    eb_keys *keys;
    uint32_t table, count;
    uint32_t *rows;
    eb_block block;
    int64_t *device_ids; /* once the ids are found, this is room for any use */
    uint32_t *device_rows;
    char *staged;
} id_list;

static const eb_device *device_of(const eb_keys *keys) {
    return keys->tables->device;
}

static const char *name_of(const eb_keys *keys, uint32_t table) {
    return keys->tables->held[table].asked->name;
}

static embank_status find_rows(id_list *list, const int64_t *ids, size_t staged_bytes) {
    const eb_device *device = device_of(list->keys);
    size_t bytes = list->count * sizeof *ids;
    const size_t rows = eb_append(&bytes, list->count * sizeof *list->rows), staged = eb_append(&bytes, staged_bytes);
    EB_TRY(eb_keys_refresh(list->keys, list->table));
    if (!(list->rows = eb_calloc(list->count, sizeof *list->rows, "a list of ids")))
        return EMBANK_OUT_OF_MEMORY;
    EB_TRY(eb_allocate(device, EB_DEVICE_MEMORY, bytes, "a list of ids", &list->block));
    list->device_ids = list->block.data;
    list->device_rows = (uint32_t *)((char *)list->block.data + rows);
    list->staged = (char *)list->block.data + staged;
    EB_TRY(eb_copy(device, list->device_ids, ids, list->count * sizeof *ids));
    EB_TRY(eb_keys_edit(
        list->keys, list->table,
        (eb_key_edit){EB_KEYS_FIND, .count = list->count, .ids = list->device_ids, .rows = list->device_rows}));
    return eb_copy(device, list->rows, list->device_rows, list->count * sizeof *list->rows);
}

static embank_status close_list(id_list *list, embank_status status) {
    eb_release(device_of(list->keys), &list->block);
    free(list->rows);
    return status;
}

embank_status eb_keys_find(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count, int64_t *rows) {
    id_list list = {keys, table, .count = count};
    embank_status status = count > 0 ? find_rows(&list, ids, 0) : EMBANK_OK;
    for (uint32_t i = 0; status == EMBANK_OK && i < count; i++)
        rows[i] = list.rows[i] != EB_NO_ROW            ? (int64_t)list.rows[i]
                  : eb_keys_holds(keys, table, ids[i]) ? EMBANK_NO_ROW
                                                       : EMBANK_OTHER_RANK;
    return close_list(&list, status);
}

/* Looks only at the ids of one part, which a hash chooses. `repeat` receives the place of the first that is given
 * again, if there is one. False if memory runs out. */
static bool find_repeat(const int64_t *ids, uint32_t count, uint32_t part, uint32_t parts, uint32_t *repeat) {
    uint32_t *places = malloc(((size_t)count + 1) * sizeof *places), own = 0;
    for (uint32_t i = 0; places && i < count; i++) {
        places[own] = i;
        own += eb_key_shard(ids[i], parts) == part;
    }
    const eb_key_index seen = {calloc(eb_buckets_for(own), sizeof(eb_bucket)), eb_buckets_for(own), 0};
    const bool has_memory = places && seen.buckets;
    for (uint32_t i = 0; has_memory && i < own && places[i] < *repeat; i++) {
        if (i + IDS_AHEAD < own)
            eb_fetch_bucket(&seen, ids[places[i + IDS_AHEAD]]);
        if (eb_find_row(&seen, ids[places[i]]) == EB_NO_ROW)
            eb_index_add(&seen, ids[places[i]], i);
        else
            *repeat = places[i];
    }
    free(places);
    free(seen.buckets);
    return has_memory;
}

embank_status eb_keys_check_distinct(const eb_keys *keys, const int64_t *ids, uint32_t count) {
    const int asked = keys->tables->settings->config.threads, threads = asked > 0 ? asked : omp_get_max_threads();
    uint32_t repeat = UINT32_MAX;
    bool has_memory = true;
#pragma omp parallel num_threads(threads < MOST_THREADS ? threads : MOST_THREADS) if (count > IDS_FOR_ONE_THREAD) reduction(min : repeat) reduction(&& : has_memory)
    has_memory = find_repeat(ids, count, (uint32_t)omp_get_thread_num(), (uint32_t)omp_get_num_threads(), &repeat);
    if (!has_memory)
        return EB_FAIL(EMBANK_OUT_OF_MEMORY, "out of host memory: more is needed to compare %" PRIu32 " ids", count);
    return repeat == UINT32_MAX ? EMBANK_OK
                                : EB_REFUSE("id %" PRId64 " is given twice; the ids must differ", ids[repeat]);
}

/* Gives the next rows to the ids that have none, in their order. `fresh` has room for all of the list's ids. */
static embank_status append_missing(id_list *list, const int64_t *ids, int64_t *fresh) {
    eb_keys *keys = list->keys;
    eb_keyed_table *keyed = &keys->keyed[list->table];
    const uint32_t first = keyed->map.count;
    uint32_t added = 0;
    for (uint32_t i = 0; i < list->count; i++) {
        if (list->rows[i] == EB_NO_ROW && eb_keys_holds(keys, list->table, ids[i])) {
            fresh[added] = ids[i];
            list->rows[i] = first + added++;
        }
    }
    if (added == 0)
        return EMBANK_OK;
    if (first + added > keyed->map.max_rows)
        return EB_REFUSE("table \"%s\" holds %" PRIu32 " ids, and %" PRIu32 " more would pass the %" PRIu32
                         " that its max_rows allows here",
                         name_of(keys, list->table), first, added, keyed->map.max_rows);
    EB_TRY(eb_keys_make_room(keys, list->table, added, EB_ONE_BATCH));
    EB_TRY(eb_copy(device_of(keys), keys->tables->model.host_tables[list->table].ids + first, fresh,
                   added * sizeof *fresh));
    EB_TRY(eb_keys_edit(keys, list->table, (eb_key_edit){EB_KEYS_RENEW, .first_row = first, .count = added}));
    EB_TRY(eb_keys_edit(keys, list->table, (eb_key_edit){EB_KEYS_INDEX, .first_row = first, .count = added}));
    keyed->map.count += added;
    return eb_keys_publish(keys, list->table);
}

static embank_status write_weights(const id_list *list, const char *weights, size_t row_bytes, uint32_t staged_rows) {
    const eb_device *device = device_of(list->keys);
    EB_TRY(eb_copy(device, list->device_rows, list->rows, list->count * sizeof *list->rows));
    for (uint32_t first = 0; first < list->count; first += staged_rows) {
        const uint32_t count = list->count - first < staged_rows ? list->count - first : staged_rows;
        EB_TRY(eb_copy(device, list->staged, weights + first * row_bytes, count * row_bytes));
        EB_TRY(eb_keys_edit(
            list->keys, list->table,
            (eb_key_edit){EB_KEYS_WRITE, .count = count, .rows = list->device_rows + first, .weights = list->staged}));
    }
    return eb_synchronize(device);
}

embank_status eb_keys_insert(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count, const void *weights) {
    if (count == 0)
        return EMBANK_OK;
    EB_TRY(eb_keys_check_distinct(keys, ids, count));
    const eb_table *placed = &keys->tables->model.host_tables[table];
    const size_t row_bytes = (size_t)placed->dim * eb_dtype_size(placed->dtype),
                 fitting = STAGED_BYTES / (row_bytes + 1) + 1;
    const uint32_t staged_rows = count < fitting ? count : (uint32_t)fitting;
    id_list list = {keys, table, .count = count};
    int64_t *fresh = eb_calloc(count, sizeof *fresh, "a list of ids");
    embank_status status = fresh ? find_rows(&list, ids, staged_rows * row_bytes) : EMBANK_OUT_OF_MEMORY;
    if (status == EMBANK_OK)
        status = append_missing(&list, ids, fresh);
    free(fresh);
    if (status == EMBANK_OK && row_bytes > 0)
        status = write_weights(&list, weights, row_bytes, staged_rows);
    return close_list(&list, status);
}

embank_status eb_keys_check_not_pending(const eb_keys *keys, uint32_t table, const char *action) {
    eb_table now;
    EB_TRY(eb_synchronize(device_of(keys)));
    EB_TRY(eb_copy(device_of(keys), &now, &keys->tables->model.tables[table], sizeof now));
    if (now.accumulated)
        return EB_REFUSE(
            "table \"%s\" has a pending gradient, so it cannot %s; take the step, or discard the gradient, first",
            name_of(keys, table), action);
    return EMBANK_OK;
}

static int compare_rows(const void *left, const void *right) {
    const uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* Leaves the distinct rows of the list at its front, ascending, and returns how many there are. */
static uint32_t sort_stored(const id_list *list) {
    uint32_t stored = 0;
    qsort(list->rows, list->count, sizeof *list->rows, compare_rows);
    for (uint32_t i = 0; i < list->count && list->rows[i] != EB_NO_ROW; i++)
        if (stored == 0 || list->rows[i] != list->rows[stored - 1])
            list->rows[stored++] = list->rows[i];
    return stored;
}

/* The rows that stay, of those past the table's new end, fill the gaps before it: both in ascending order. */
static embank_status drop_rows(const id_list *list, uint32_t *sources) {
    eb_keys *keys = list->keys;
    eb_keyed_table *keyed = &keys->keyed[list->table];
    const uint32_t dropped = sort_stored(list), left = keyed->map.count - dropped;
    uint32_t gaps = 0;
    while (gaps < dropped && list->rows[gaps] < left)
        gaps++;
    for (uint32_t row = left, passed = gaps, filled = 0; filled < gaps; row++) {
        if (passed < dropped && list->rows[passed] == row)
            passed++;
        else
            sources[filled++] = row;
    }
    uint32_t *device_sources = (uint32_t *)list->device_ids;
    EB_TRY(eb_copy(device_of(keys), list->device_rows, list->rows, dropped * sizeof *list->rows));
    EB_TRY(eb_copy(device_of(keys), device_sources, sources, gaps * sizeof *sources));
    EB_TRY(eb_keys_edit(keys, list->table, (eb_key_edit){EB_KEYS_DROP, .count = dropped, .rows = list->device_rows}));
    EB_TRY(
        eb_keys_edit(keys, list->table,
                     (eb_key_edit){EB_KEYS_MOVE, .count = gaps, .rows = list->device_rows, .sources = device_sources}));
    keyed->map.count = left;
    keyed->moves++;
    return eb_keys_publish(keys, list->table);
}

embank_status eb_keys_remove(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count) {
    EB_TRY(eb_keys_check_not_pending(keys, table, "remove ids"));
    if (count == 0)
        return EMBANK_OK;
    id_list list = {keys, table, .count = count};
    uint32_t *sources = eb_calloc(count, sizeof *sources, "a list of ids");
    embank_status status = sources ? find_rows(&list, ids, 0) : EMBANK_OUT_OF_MEMORY;
    if (status == EMBANK_OK)
        status = drop_rows(&list, sources);
    free(sources);
    return close_list(&list, status);
}

/* A block starts on a 256-byte boundary, and its size is a multiple of 4. */
static embank_status zero_block(const eb_device *device, const eb_block *block) {
    static const uint32_t zeros[4] = {0};
    const size_t whole = block->bytes / sizeof zeros, rest = block->bytes % sizeof zeros / sizeof *zeros;
    if (!block->data)
        return EMBANK_OK;
    EB_TRY_DEVICE(device->backend->store(block->data, sizeof zeros, whole, zeros, sizeof zeros, device->own_stream));
    return eb_device_status(device->backend->store((char *)block->data + whole * sizeof zeros, sizeof *zeros, rest,
                                                   zeros, sizeof *zeros, device->own_stream));
}

embank_status eb_keys_clear(eb_keys *keys, uint32_t table) {
    eb_keyed_table *keyed = &keys->keyed[table];
    EB_TRY(eb_keys_refresh(keys, table));
    EB_TRY(zero_block(device_of(keys), &keyed->by_row));
    EB_TRY(zero_block(device_of(keys), &keyed->sketch));
    keyed->map.count = 0;
    keyed->map.counts = (eb_key_counts){0};
    keyed->moves++;
    return eb_keys_publish(keys, table);
}

embank_status eb_keys_check_counts(const void *counts) {
    int64_t values[EMBANK_KEY_COUNTS];
    memcpy(values, counts, sizeof values);
    for (int i = 0; i < EMBANK_KEY_COUNTS; i++)
        if (values[i] < 0 || values[i] > LARGEST_COUNT)
            return EB_REFUSE("one of the counts of its keys is %" PRId64 ", which no table could have", values[i]);
    return EMBANK_OK;
}

/* The map's pending_age, which a table without a pending gradient does not use, receives the verdict. */
static embank_status index_rows(eb_keys *keys, uint32_t table, uint32_t count) {
    eb_key_map *map = &keys->keyed[table].map;
    uint32_t *verdict = &((eb_key_map *)keys->maps.data)[table].pending_age, repeated = 0;
    EB_TRY(eb_keys_check_counts(&map->counts));
    map->count = count;
    map->pending_age = 0;
    EB_TRY(eb_keys_publish(keys, table));
    EB_TRY(eb_keys_edit(keys, table, (eb_key_edit){EB_KEYS_INDEX, .count = count}));
    EB_TRY(eb_keys_edit(keys, table, (eb_key_edit){EB_KEYS_VERIFY, .count = count, .rows = verdict}));
    EB_TRY(eb_copy(device_of(keys), &repeated, verdict, sizeof repeated));
    if (repeated == 0)
        return EMBANK_OK;
    int64_t id = 0;
    EB_TRY(eb_copy(device_of(keys), &id, keys->tables->model.host_tables[table].ids + repeated - 1, sizeof id));
    return EB_REFUSE("id %" PRId64 " has two rows", id);
}

embank_status eb_keys_adopt(eb_keys *keys, uint32_t table, int64_t count) {
    EB_TRY(eb_keys_refresh(keys, table));
    embank_status status = index_rows(keys, table, (uint32_t)count);
    if (status != EMBANK_INVALID_ARGUMENT)
        return status;
    EB_TRY(eb_keys_clear(keys, table));
    return EB_REFUSE("table \"%s\": %s", name_of(keys, table), embank_last_error());
}
