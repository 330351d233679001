#include "tests/core/rig.h"

#include <stdlib.h>
#include <string.h>

void rig_init(rig *r, embank_device device, int64_t table_count) {
    static const char *const names[RIG_TABLES] = {"user", "movie", "genre", "city", "hour", "tag"};
    *r = (rig){.optimizer = EMBANK_OPTIMIZER_CONFIG_INIT,
               .config = EMBANK_CONFIG_INIT,
               .limits = EMBANK_LIMITS_INIT,
               .id_dtype = EMBANK_I64};
    for (int t = 0; t < RIG_TABLES; t++) {
        r->tables[t] = (embank_table_config)EMBANK_TABLE_CONFIG_INIT;
        r->features[t] = (embank_feature_config)EMBANK_FEATURE_CONFIG_INIT;
        r->tables[t].name = r->features[t].name = r->features[t].table = names[t];
        r->tables[t].rows = 8;
        r->tables[t].dim = 4;
    }
    r->optimizer.lr = 1;
    r->config.tables = r->tables;
    r->config.features = r->features;
    r->config.table_count = r->config.feature_count = table_count;
    r->config.optimizer = &r->optimizer;
    r->config.device = device;
    r->limits.max_batch_size = r->limits.max_indices = 64;
}

void rig_start(rig *r) {
    ASSERT_OK(embank_create(&r->config, &r->engine));
    ASSERT_OK(embank_lookup_create(r->engine, &r->limits, &r->lookup));
    r->stream = stream_create(r->config.device);
    for (int64_t t = 0; t < r->config.table_count; t++) {
        const embank_table_config *table = &r->config.tables[t];
        if (table->init != EMBANK_INIT_DEFAULT || table->borrowed)
            continue;
        void *rows = host_array(table->rows * table->dim, dtype_bytes(table->dtype));
        for (int64_t row = 0; row < table->rows; row++)
            for (int64_t column = 0; column < table->dim; column++)
                store_number(rows, table->dtype, row * table->dim + column, (double)row + 1);
        ASSERT_OK(embank_write_rows(r->engine, t, EMBANK_WEIGHTS, 0, table->rows, rows));
        free(rows);
    }
}

static void unload(rig *r) {
    matrix *loaded[] = {&r->ids, &r->offsets, &r->weights, &r->weight_gradient, &r->output, &r->gradient};
    for (int64_t at = 0; at < COUNT_OF(loaded); at++)
        matrix_destroy(loaded[at]);
}

void rig_stop(rig *r) {
    unload(r);
    ASSERT_OK(embank_destroy(r->engine));
    stream_destroy(r->stream);
}

void rig_load(rig *r, numbers ids, numbers offsets, numbers weights) {
    embank_device device = r->config.device;
    embank_lookup_info info = EMBANK_LOOKUP_INFO_INIT;
    ASSERT_OK(embank_lookup_describe(r->lookup, &info));
    unload(r);
    r->ids = matrix_from(device, r->id_dtype, ids.count, 1, ids.values);
    r->offsets = matrix_from(device, r->id_dtype, offsets.count, 1, offsets.values);
    if (weights.count > 0) {
        r->weights = matrix_from(device, r->value_dtype, weights.count, 1, weights.values);
        r->weight_gradient = matrix_create(device, r->value_dtype, weights.count, 1, (spacing){0});
    }
    r->batch = (embank_batch)EMBANK_BATCH_INIT;
    r->batch.batch_size = (offsets.count - 1) / info.feature_count;
    r->batch.index_count = ids.count;
    r->batch.indices = r->ids.memory.data;
    r->batch.offsets = r->offsets.memory.data;
    r->batch.weights = r->weights.memory.data;
    r->batch.index_dtype = r->batch.offset_dtype = r->id_dtype;
    r->batch.weight_dtype = r->value_dtype;

    int64_t rows = info.pooled ? r->batch.batch_size : ids.count;
    r->output = matrix_create(device, r->value_dtype, rows, info.width, (spacing){0});
    r->gradient = matrix_create(device, r->value_dtype, rows, info.width, (spacing){0});
    rig_fill_gradient(r, 1);
}

void rig_load_singles(rig *r, int64_t count, int64_t rows) {
    double *ids = host_array(count, sizeof *ids), *offsets = host_array(count + 1, sizeof *offsets);
    for (int64_t at = 0; at < count; at++) {
        ids[at] = (double)(at % rows);
        offsets[at + 1] = (double)at + 1;
    }
    rig_load(r, (numbers){count, ids}, (numbers){count + 1, offsets}, NOTHING);
    free(ids);
    free(offsets);
}

void rig_fill_gradient(rig *r, double value) {
    for (int64_t row = 0; row < r->gradient.rows; row++)
        for (int64_t column = 0; column < r->gradient.columns; column++)
            matrix_set(&r->gradient, row, column, value);
    matrix_upload(&r->gradient);
}

embank_gradients rig_gradients(const rig *r) {
    embank_gradients gradients = matrix_as_gradients(&r->gradient);
    gradients.weights = r->weight_gradient.memory.data;
    return gradients;
}

embank_status rig_forward(rig *r) {
    embank_matrix output = matrix_argument(&r->output);
    return embank_forward(r->lookup, &r->batch, &output, r->stream);
}

embank_status rig_backward(rig *r) {
    embank_gradients gradients = rig_gradients(r);
    return embank_backward(r->lookup, &gradients, r->stream);
}

void rig_train(rig *r) {
    ASSERT_OK(rig_forward(r));
    ASSERT_OK(rig_backward(r));
}

void rig_accumulate(rig *r) {
    embank_gradients gradients = rig_gradients(r);
    ASSERT_OK(rig_forward(r));
    ASSERT_OK(embank_accumulate(r->lookup, &gradients, r->stream));
}

double *rig_read(rig *r, int64_t table, embank_part part, int64_t *columns) {
    embank_view view = EMBANK_VIEW_INIT;
    ASSERT_OK(embank_table_view(r->engine, table, part, &view));
    int64_t count = view.rows * view.columns;
    void *rows = host_array(count, dtype_bytes(view.dtype));
    double *values = host_array(count, sizeof *values);
    if (count > 0)
        ASSERT_OK(embank_read_rows(r->engine, table, part, 0, view.rows, rows));
    for (int64_t at = 0; at < count; at++)
        values[at] = load_number(rows, view.dtype, at);
    free(rows);
    if (columns)
        *columns = view.columns;
    return values;
}

static void assert_element(double got, double wanted, const char *what, int64_t row, int64_t column) {
    if (!(isnan(wanted) ? isnan(got) : fabs(got - wanted) <= 1e-6 * fabs(wanted)))
        cr_assert_fail("%s [%ld, %ld] is %.9g, not %.9g", what, row, column, got, wanted);
}

void assert_matrix(const matrix *m, numbers rows) {
    cr_assert_eq(m->rows, rows.count);
    matrix_download(m);
    for (int64_t row = 0; row < m->rows; row++)
        for (int64_t column = 0; column < m->columns; column++)
            assert_element(matrix_get(m, row, column), rows.values[row], "result", row, column);
}

void assert_part(rig *r, int64_t table, embank_part part, numbers rows) {
    int64_t columns = 0;
    double *values = rig_read(r, table, part, &columns);
    cr_assert(columns > 0 && rows.count == r->tables[table].rows);
    for (int64_t at = 0; at < rows.count * columns; at++)
        assert_element(values[at], rows.values[at / columns], part == EMBANK_WEIGHTS ? "weight" : "state", at / columns,
                       at % columns);
    free(values);
}

void assert_same_tables(rig *a, rig *b) {
    for (int64_t t = 0; t < a->config.table_count; t++)
        for (embank_part part = EMBANK_WEIGHTS; part <= EMBANK_SECOND_MOMENT; part++) {
            int64_t columns = 0;
            double *left = rig_read(a, t, part, &columns), *right = rig_read(b, t, part, NULL);
            for (int64_t at = 0; at < a->tables[t].rows * columns; at++)
                if (left[at] != right[at])
                    cr_assert_fail("table %ld, part %d, [%ld, %ld]: %a and %a", t, part, at / columns, at % columns,
                                   left[at], right[at]);
            free(left);
            free(right);
        }
}
