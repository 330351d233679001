#include "raw_ids.h"

#include "failure.h"
#include "numbers.h"

#include <stdlib.h>

enum { ROW_BITS = 31 };

bool has_keyed_table(const workload *load) {
    bool any = false;
    for (int64_t t = 0; t < load->config.table_count; t++)
        any |= load->tables[t].keys != NULL;
    return any;
}

/* A row's id of generation 0 is the known one. No two pairs have the same id. */
static int64_t id_of(const workload *load, int64_t row, int64_t generation) {
    uint64_t serial = (uint64_t)generation << ROW_BITS | (uint64_t)row;
    if (load->id_pattern == IDS_COUNTING)
        return (int64_t)serial;
    return (int64_t)(load->id_pattern == IDS_HIGH_BITS ? serial << (64 - ROW_BITS) | serial >> ROW_BITS
                                                       : draw(0, serial));
}

int64_t id_of_row(const workload *load, int64_t table, int64_t row) {
    return load->tables[table].keys ? id_of(load, row, 0) : row;
}

void store_known_ids(const workload *load, embank_engine *engine) {
    for (int64_t t = 0; t < load->config.table_count; t++) {
        if (!load->tables[t].keys)
            continue;
        embank_key_state state = EMBANK_KEY_STATE_INIT;
        state.rows = load->tables[t].rows;
        state.ids = allocate(state.rows, sizeof *state.ids);
#pragma omp parallel for
        for (int64_t row = 0; row < state.rows; row++)
            state.ids[row] = id_of(load, row, 0);
        require(embank_set_key_state(engine, t, &state));
        free(state.ids);
    }
}

int64_t *raw_ids_of(const workload *load, const host_batch *batch, int64_t generation, double share) {
    int64_t *ids = allocate(batch->index_count, sizeof *ids), bags = load->bench.batch_size;
#pragma omp parallel for schedule(dynamic)
    for (int64_t f = 0; f < load->config.feature_count; f++) {
        const feature_plan *plan = &load->plans[f];
        const uint64_t key = draw(draw(load->config.seed, (uint64_t)generation), (uint64_t)plan->table);
        for (int64_t i = batch->offsets[f * bags]; i < batch->offsets[(f + 1) * bags]; i++) {
            const int64_t row = batch->indices[i];
            const bool is_new = row != plan->padding_row && draw_unit(key, (uint64_t)row) < share;
            ids[i] = load->tables[plan->table].keys ? id_of(load, row, is_new ? generation : 0) : row;
        }
    }
    return ids;
}

embank_key_stats total_key_stats(const workload *load, embank_engine *engine) {
    embank_key_stats total = EMBANK_KEY_STATS_INIT, own = total;
    for (int64_t t = 0; t < load->config.table_count; t++) {
        if (load->tables[t].keys) {
            require(embank_get_key_stats(engine, t, &own));
            total.rows += own.rows;
            total.capacity += own.capacity;
            total.admitted += own.admitted;
            total.evicted += own.evicted;
        }
    }
    return total;
}
