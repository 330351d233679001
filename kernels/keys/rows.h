/* Writing whole rows, and the edits between steps. A row is shared among `lanes` threads, of which this is `lane`. */
#ifndef EMBANK_KERNELS_KEYS_ROWS_H
#define EMBANK_KERNELS_KEYS_ROWS_H

#include "kernels/keys/keys.h"

typedef struct eb_lanes {
    uint32_t lane, lanes;
} eb_lanes;

/* A row to give an id's initial weights: a guest, or a row of the table, which gets fresh optimizer state too. */
typedef struct eb_fresh_row {
    int64_t id;
    uint32_t table, index; /* the index is EB_NO_ROW if there is nothing to write */
} eb_fresh_row;

EB_INLINE eb_dtype eb_state_dtype(const eb_table *table) {
    return table->dtype == EB_F64 ? EB_F64 : EB_F32;
}

/* The bytes from one row of a part to the next. */
EB_INLINE size_t eb_weight_pitch(const eb_table *table) {
    return (size_t)table->stride * eb_dtype_size(table->dtype);
}

EB_INLINE char *eb_stored_weights(const eb_table *table, uint32_t row) {
    return (char *)table->weights + row * eb_weight_pitch(table);
}

/* Zeros follow the row up to its pitch, since a guest's place may have held a row of another table. */
EB_INLINE void eb_write_initial_weights(const eb_table *table, const eb_key_map *map, int64_t id, void *weights,
                                        eb_lanes by) {
    const uint64_t key = eb_step_key(table->key, 0);
    const uint32_t dim = table->dim, stride = (uint32_t)table->stride;
    const eb_dtype dtype = table->dtype;
    const eb_init init = map->init;
    const double value = map->init_value;
    for (uint32_t column = by.lane; column < stride; column += by.lanes)
        eb_store_f64(weights, dtype, column, column < dim ? eb_initial_weight_of_id(init, value, key, id, column) : 0);
}

EB_INLINE void eb_fill_state(const eb_table *table, void *part, int64_t stride, uint32_t row, double value,
                             eb_lanes by) {
    const eb_dtype dtype = eb_state_dtype(table);
    const uint32_t columns = !part ? 0 : stride < table->dim ? (uint32_t)stride : table->dim;
    for (uint32_t column = by.lane; column < columns; column += by.lanes)
        eb_store_f64(part, dtype, row * stride + column, value);
}

EB_INLINE void eb_renew_state(const eb_table *table, const eb_key_map *map, uint32_t row, eb_lanes by) {
    eb_fill_state(table, table->first, table->first_stride, row, 0, by);
    eb_fill_state(table, table->second, table->second_stride, row, map->accumulator, by);
}

EB_INLINE char *eb_guest_weights(const eb_key_job *job, uint32_t guest) {
    return eb_guest_at(job->guests, job->guest_pitch, guest);
}

EB_INLINE char *eb_fresh_weights(const eb_key_job *job, eb_fresh_row fresh) {
    return fresh.index < EB_FIRST_GUEST ? eb_stored_weights(&job->tables[fresh.table], fresh.index)
                                        : eb_guest_weights(job, fresh.index);
}

/* Every element type is a whole number of 16-bit words. */
EB_INLINE void eb_copy_words(void *to, const void *from, size_t bytes, eb_lanes by) {
    for (size_t word = by.lane; word < bytes / 2; word += by.lanes)
        memcpy((uint16_t *)to + word, (const uint16_t *)from + word, 2);
}

/* An unpooled feature reads its padding id's row, as PyTorch's does, or zeros if that id has none. It reads a copy, so
 * that the row does not train. */
EB_INLINE void eb_write_padding_guest(const eb_key_job *job, uint32_t feature, eb_lanes by) {
    const eb_feature *read = &job->features[feature];
    const eb_table *table = &job->tables[read->table];
    const eb_key_map *map = &job->maps[read->table];
    if (!map->index.buckets || read->padding == EB_NO_ROW)
        return;
    uint32_t row = eb_find_row(&map->index, read->padding_id);
    eb_copy_words(eb_guest_weights(job, read->padding),
                  row == EB_NO_ROW ? eb_guest_weights(job, EB_ZERO_GUEST) : eb_stored_weights(table, row),
                  eb_weight_pitch(table), by);
}

EB_INLINE void eb_move_part(void *part, size_t pitch, uint32_t to, uint32_t from, eb_lanes by) {
    if (part)
        eb_copy_words((char *)part + to * pitch, (char *)part + from * pitch, pitch, by);
}

EB_INLINE void eb_move_row(const eb_table *table, const eb_key_map *map, uint32_t to, uint32_t from, eb_lanes by) {
    size_t state_size = (size_t)eb_dtype_size(eb_state_dtype(table));
    eb_move_part(table->weights, eb_weight_pitch(table), to, from, by);
    eb_move_part(table->first, table->first_stride * state_size, to, from, by);
    eb_move_part(table->second, table->second_stride * state_size, to, from, by);
    eb_move_part(table->ids, sizeof *table->ids, to, from, by);
    eb_move_part(map->born, sizeof *map->born, to, from, by);
    eb_move_part(map->history.words, map->history.width * sizeof(uint32_t), to, from, by);
    if (by.lane == 0) {
        eb_index_drop(&map->index, table->ids[from], from);
        eb_index_add(&map->index, table->ids[from], to);
    }
}

EB_INLINE void eb_begin_history(const eb_key_map *map, uint32_t row, uint32_t batch, uint32_t uses) {
    map->born[row] = map->forwards + 1;
    for (uint32_t word = 0; word < map->history.width; word++)
        eb_last_used(&map->history, row)[word] = word == 0 ? batch : uses;
}

/* Whether an edit's items are worth more than one lane. */
EB_INLINE bool eb_edits_whole_rows(eb_key_edit_kind kind) {
    return kind == EB_KEYS_RENEW || kind == EB_KEYS_WRITE || kind == EB_KEYS_MOVE;
}

EB_INLINE void eb_edit_item(const eb_key_edit *edit, uint32_t item, eb_lanes by) {
    const eb_table *table = edit->table;
    const eb_key_map *map = edit->map;
    const uint32_t row = edit->first_row + item;
    const size_t row_bytes = (size_t)table->dim * eb_dtype_size(table->dtype);
    switch (edit->kind) {
    case EB_KEYS_FIND:
        edit->rows[item] = eb_find_row(&map->index, edit->ids[item]);
        break;
    case EB_KEYS_INDEX:
        eb_index_add(&map->index, table->ids[row], row);
        break;
    case EB_KEYS_VERIFY:
        if (eb_find_row(&map->index, table->ids[row]) != row)
            eb_atomic_raise(edit->rows, row + 1);
        break;
    case EB_KEYS_RENEW:
        eb_write_initial_weights(table, map, table->ids[row], eb_stored_weights(table, row), by);
        eb_renew_state(table, map, row, by);
        if (by.lane == 0)
            eb_begin_history(map, row, (uint32_t)map->counts.batches, 0);
        break;
    case EB_KEYS_WRITE:
        if (edit->rows[item] != EB_NO_ROW)
            eb_copy_words(eb_stored_weights(table, edit->rows[item]), edit->weights + item * row_bytes, row_bytes, by);
        break;
    case EB_KEYS_DROP:
        eb_index_drop(&map->index, table->ids[edit->rows[item]], edit->rows[item]);
        break;
    case EB_KEYS_MOVE:
        eb_move_row(table, map, edit->rows[item], edit->sources[item], by);
        break;
    }
}

#endif
