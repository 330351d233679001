/* A delta is applied in two stages. The first does all that can fail, and nothing that a lookup could notice: it
 * verifies the delta, finds the row of each id, and makes room. The second writes the rows, then adds the new ids, so
 * that an id never leads to a row that is not ready, and then drops the removed ids. */
#include "engine/serving/delta.h"

#include "engine/serving/ids.h"
#include "engine/serving/pages.h"

#include <stdlib.h>

/* The CPU asks whether its turn is over after this much work, counted in cache lines. A GPU is quick enough to do all
 * at once. */
#define LINES_AT_ONCE 1024U

/* Ids and their rows, as offsets into the arena. */
typedef struct id_list {
    size_t ids, rows;
    uint32_t count;
} id_list;

/* One table's part of the delta. */
typedef struct change {
    eb_serving_table *table;
    const eb_exported_table *delta;
    id_list written, added, removed;
    size_t weights; /* GPU: the offset of the written rows' values */
} change;

typedef struct application {
    eb_serving_bank *bank;
    const eb_device *device;
    eb_mapped_export delta;
    change *changes;
    char *lists;    /* the lists' arena, in host memory */
    eb_block arena; /* the same in engine memory, followed on a GPU by the values */
} application;

static embank_status check_chain(const eb_serving_bank *bank, const eb_mapped_export *delta, const char *folder) {
    if (delta->parent == 0)
        return EB_REFUSE("%s holds a full export, not a delta: open a new serving bank on it", folder);
    if (delta->generation == bank->generation)
        return EB_REFUSE("the delta in %s has been applied already", folder);
    if (delta->parent != bank->generation)
        return EB_REFUSE("the delta in %s follows generation %016" PRIx64 ", but the bank holds %016" PRIx64
                         ": it is out of order, or belongs to another export",
                         folder, delta->parent, bank->generation);
    bool fits = delta->config->table_count == bank->settings.config.table_count;
    for (int64_t t = 0; fits && t < delta->config->table_count; t++) {
        const eb_serving_table *table = &bank->tables[t];
        const eb_exported_table *given = &delta->tables[t];
        fits = given->dim == table->descriptor.dim && (eb_encoding)given->dtype == table->descriptor.encoding &&
               given->keyed == (table->config->keys != NULL) && given->rows + given->removed_count <= EMBANK_MAX_ROWS &&
               (given->keyed || delta->config->tables[t].rows == table->descriptor.row_count);
    }
    return fits ? EMBANK_OK : EB_FAIL(EMBANK_DAMAGED, "the delta in %s does not fit the tables of its parent", folder);
}

static id_list append_list(size_t *bytes, int64_t ids, int64_t rows) {
    id_list list = {.count = (uint32_t)rows};
    list.ids = eb_append(bytes, (size_t)ids * sizeof(int64_t));
    list.rows = eb_append(bytes, (size_t)rows * sizeof(uint32_t));
    return list;
}

static embank_status allocate_changes(application *a) {
    const size_t count = (size_t)a->delta.config->table_count;
    if (!(a->changes = eb_calloc(count, sizeof *a->changes, "a delta")))
        return EMBANK_OUT_OF_MEMORY;
    size_t bytes = 1;
    for (size_t t = 0; t < count; t++) {
        change *c = &a->changes[t];
        *c = (change){.table = &a->bank->tables[t], .delta = &a->delta.tables[t]};
        int64_t ids = c->delta->keyed ? c->delta->rows : 0;
        c->written = append_list(&bytes, ids, c->delta->rows);
        c->added = append_list(&bytes, ids, ids);
        c->removed = append_list(&bytes, c->delta->removed_count, c->delta->removed_count);
    }
    if (!(a->lists = eb_calloc(bytes, 1, "a delta")))
        return EMBANK_OUT_OF_MEMORY;
    for (size_t t = 0; t < count && !eb_on_cpu(a->device); t++)
        a->changes[t].weights = eb_append(&bytes, (size_t)(a->delta.tables[t].rows * a->delta.tables[t].row_bytes));
    return eb_allocate(a->device, EB_DEVICE_MEMORY, bytes, "a delta", &a->arena);
}

static uint32_t *host_rows(const application *a, const id_list *list) {
    return (uint32_t *)(a->lists + list->rows);
}

static void *in_arena(const application *a, size_t offset) {
    return (char *)a->arena.data + offset;
}

static embank_status upload(const application *a, size_t offset, const void *from, size_t count, size_t size) {
    return count == 0 ? EMBANK_OK : eb_copy(a->device, in_arena(a, offset), from, count * size);
}

static embank_status act(const application *a, const change *c, eb_index_action action, const id_list *list,
                         uint32_t first, uint32_t count) {
    return eb_device_status(a->device->backend->serving->act_on_index(
        &c->table->descriptor.index, action, (const int64_t *)in_arena(a, list->ids) + first,
        (uint32_t *)in_arena(a, list->rows) + first, count, a->device->own_stream));
}

static embank_status find_rows(const application *a, const change *c, const id_list *list, const int64_t *ids) {
    if (list->count == 0)
        return EMBANK_OK;
    EB_TRY(upload(a, list->ids, ids, list->count, sizeof *ids));
    EB_TRY(act(a, c, EB_FIND_IDS, list, 0, list->count));
    return eb_copy(a->device, host_rows(a, list), in_arena(a, list->rows), list->count * sizeof(uint32_t));
}

/* Gives each id of a keyed table its row, old or new. */
static embank_status number_ids(application *a, change *c) {
    EB_TRY(eb_check_distinct(c->table, c->delta));
    EB_TRY(find_rows(a, c, &c->written, c->delta->ids));
    EB_TRY(find_rows(a, c, &c->removed, c->delta->removed));
    uint32_t *rows = host_rows(a, &c->written), *added_rows = host_rows(a, &c->added), added = 0;
    int64_t *added_ids = (int64_t *)(a->lists + c->added.ids);
    for (uint32_t i = 0; i < c->written.count; i++) {
        if (rows[i] == EB_NO_ROW) {
            rows[i] = added_rows[added] = eb_new_row(&c->table->numbers, added);
            added_ids[added++] = c->delta->ids[i];
        }
    }
    c->added.count = added;
    EB_TRY(eb_reserve_ids(c->table, &a->bank->gate, added, c->removed.count));
    EB_TRY(upload(a, c->added.ids, added_ids, added, sizeof *added_ids));
    return upload(a, c->added.rows, added_rows, added, sizeof *added_rows);
}

static embank_status prepare(application *a, change *c) {
    uint32_t *rows = host_rows(a, &c->written), end = c->table->numbers.end;
    if (c->delta->keyed)
        EB_TRY(number_ids(a, c));
    for (uint32_t i = 0; i < c->written.count; i++) {
        rows[i] = c->delta->keyed ? rows[i] : (uint32_t)c->delta->ids[i];
        end = rows[i] >= end ? rows[i] + 1 : end;
    }
    if (c->written.count == 0)
        return EMBANK_OK;
    EB_TRY(eb_reserve_rows(c->table, &a->bank->gate, end));
    if (eb_on_cpu(a->device))
        return eb_make_writable(c->table, &a->bank->gate, &a->bank->page_allowance, rows, c->written.count);
    EB_TRY(upload(a, c->written.rows, rows, c->written.count, sizeof *rows));
    return upload(a, c->weights, c->delta->weights, c->written.count, (size_t)c->delta->row_bytes);
}

/* How many of the `left` items to do next. It lets lookups through first if they have waited for a whole turn. */
static uint32_t take_turn(application *a, uint32_t left, size_t item_bytes) {
    if (!eb_on_cpu(a->device))
        return left;
    if (eb_gate_turn_is_over(&a->bank->gate)) {
        eb_gate_open_and_rest(&a->bank->gate);
        (void)eb_gate_close(&a->bank->gate); /* only a GPU can fail */
    }
    const uint32_t count = LINES_AT_ONCE / (uint32_t)(item_bytes / 64 + 1) + 1;
    return count < left ? count : left;
}

static embank_status write_rows(application *a, const change *c) {
    const size_t row_bytes = (size_t)c->delta->row_bytes;
    if (!eb_on_cpu(a->device))
        return eb_device_status(a->device->backend->serving->repack(&c->table->descriptor, in_arena(a, c->weights),
                                                                    in_arena(a, c->written.rows), c->written.count,
                                                                    a->device->own_stream));
    for (uint32_t first = 0, count; first < c->written.count; first += count) {
        count = take_turn(a, c->written.count - first, row_bytes);
        eb_overwrite_rows(c->table, (const char *)c->delta->weights + first * row_bytes,
                          host_rows(a, &c->written) + first, count);
    }
    return EMBANK_OK;
}

static embank_status edit_index(application *a, const change *c, eb_index_action action, const id_list *list) {
    for (uint32_t first = 0, count; first < list->count; first += count) {
        count = take_turn(a, list->count - first, sizeof(eb_bucket));
        EB_TRY(act(a, c, action, list, first, count));
    }
    return EMBANK_OK;
}

static embank_status commit(application *a) {
    EB_TRY(eb_gate_close(&a->bank->gate));
    for (change *c = a->changes; c < a->changes + a->delta.config->table_count; c++) {
        EB_TRY(write_rows(a, c));
        EB_TRY(edit_index(a, c, EB_ADD_IDS, &c->added));
        EB_TRY(edit_index(a, c, EB_DROP_IDS, &c->removed));
        eb_renumber(&c->table->numbers, c->added.count, host_rows(a, &c->removed), c->removed.count);
    }
    EB_TRY_DEVICE(a->device->backend->serving->wait(a->device->own_stream));
    a->bank->generation = a->delta.generation;
    a->bank->deltas++;
    return EMBANK_OK;
}

static embank_status apply(application *a, const char *folder) {
    EB_TRY(check_chain(a->bank, &a->delta, folder));
    EB_TRY(allocate_changes(a));
    for (int64_t t = 0; t < a->delta.config->table_count; t++)
        EB_TRY(prepare(a, &a->changes[t]));
    embank_status status = commit(a);
    eb_gate_open(&a->bank->gate);
    return status;
}

embank_status eb_apply_delta(eb_serving_bank *bank, const char *folder) {
    application a = {.bank = bank, .device = &bank->device};
    embank_status status = eb_mapped_export_open(folder, &a.delta);
    if (status == EMBANK_OK) {
        pthread_mutex_lock(&bank->applying);
        status = apply(&a, folder);
        pthread_mutex_unlock(&bank->applying);
    }
    eb_release(a.device, &a.arena);
    free(a.lists);
    free(a.changes);
    eb_mapped_export_close(&a.delta);
    return status;
}
