#include "tests/engine/serving/twin.h"

#include "tests/support/buffer.h"
#include "tests/support/scratch.h"

#include <stdio.h>
#include <stdlib.h>

static const char *const table_names[MOST_TABLES] = {"a", "b", "c", "d", "e"};

int64_t id_of(const twin_table *table, int64_t number) {
    static const int64_t extremes[] = {0, -1, INT64_MIN, INT64_MAX};
    if (!table->keyed)
        return number;
    return number < COUNT_OF(extremes) ? extremes[number] : (int64_t)((uint64_t)number * 0x9e3779b97f4a7c15U);
}

/* The first two columns span the dtype's whole range, so that its scale comes out exact. */
float row_value(const twin_table *table, int64_t number, int version, int64_t column) {
    rng of_row = {(uint64_t)number * 1000003 + (uint64_t)version},
        of_column = {random_bits(&of_row) + (uint64_t)column};
    int64_t top = table->dtype == EMBANK_EXPORT_INT4 ? 15 : 255, offset = random_between(&of_row, 0, top);
    int64_t level = column == 0 ? 0 : column == 1 ? top : random_between(&of_column, 0, top);
    return (float)(level - offset) * (random_chance(&of_row, 0.5) ? 1.F : 0.5F);
}

void twin_set(twin *both, int table, int64_t number, int version) {
    twin_table *t = &both->tables[table];
    int64_t id = id_of(t, number);
    float *row = host_array((size_t)t->dim, sizeof *row);
    for (int64_t column = 0; column < t->dim; column++)
        row[column] = row_value(t, number, version, column);
    t->versions[number] = version;
    if (version == ABSENT)
        ASSERT_OK(embank_remove(both->engine, table, &id, 1));
    else if (t->keyed)
        ASSERT_OK(embank_insert(both->engine, table, &id, 1, row));
    else
        ASSERT_OK(embank_write_rows(both->engine, table, EMBANK_WEIGHTS, id, 1, row));
    free(row);
}

static void create_engine(twin *both) {
    embank_table_config tables[MOST_TABLES];
    embank_keys_config keys[MOST_TABLES];
    embank_feature_config features[MOST_FEATURES];
    char feature_names[MOST_FEATURES][16];
    for (int t = 0; t < both->table_count; t++) {
        const twin_table *table = &both->tables[t];
        keys[t] = (embank_keys_config)EMBANK_KEYS_CONFIG_INIT;
        keys[t].unseen = table->unseen_zeros ? EMBANK_UNSEEN_ZEROS : EMBANK_UNSEEN_INIT;
        tables[t] = (embank_table_config)EMBANK_TABLE_CONFIG_INIT;
        tables[t].name = table_names[t];
        tables[t].rows = table->ids + table->ballast;
        tables[t].dim = table->dim;
        tables[t].init = EMBANK_INIT_CONSTANT;
        tables[t].init_value = UNSEEN_VALUE;
        tables[t].keys = table->keyed ? &keys[t] : NULL;
    }
    for (int f = 0; f < both->feature_count; f++) {
        const twin_feature *feature = &both->features[f];
        const twin_table *table = &both->tables[feature->table];
        snprintf(feature_names[f], sizeof feature_names[f], "f%d", f);
        features[f] = (embank_feature_config)EMBANK_FEATURE_CONFIG_INIT;
        features[f].name = feature_names[f];
        features[f].table = table_names[feature->table];
        features[f].pooling = feature->pooling;
        features[f].has_padding_idx = feature->padding != ABSENT;
        if (features[f].has_padding_idx) /* in every other feature, counted from the end */
            features[f].padding_idx =
                id_of(table, feature->padding) - (!table->keyed && f % 2 ? tables[feature->table].rows : 0);
    }
    embank_config config = EMBANK_CONFIG_INIT;
    config.tables = tables;
    config.table_count = both->table_count;
    config.features = features;
    config.feature_count = both->feature_count;
    config.device = EMBANK_DEVICE_CPU;
    config.threads = 1;
    config.on_bad_input = both->on_bad_input;
    config.track_changes = true;
    ASSERT_OK(embank_create(&config, &both->engine));
}

const char *twin_export(const twin *both, const char *name, bool changes) {
    embank_table_export tables[MOST_TABLES];
    for (int t = 0; t < both->table_count; t++)
        tables[t] = (embank_table_export){sizeof *tables, table_names[t], both->tables[t].dtype};
    embank_export_options options = EMBANK_EXPORT_OPTIONS_INIT;
    options.tables = tables;
    options.table_count = both->table_count;
    options.changes = changes;
    options.overwrite = true;
    const char *folder = scratch(name);
    ASSERT_OK(embank_export(both->engine, folder, &options));
    return folder;
}

embank_serving_bank *open_bank(const char *folder, embank_device device) {
    embank_serving_options options = EMBANK_SERVING_OPTIONS_INIT;
    embank_serving_bank *bank = NULL;
    options.device = device;
    ASSERT_OK(embank_serving_open(folder, &options, &bank));
    return bank;
}

static void insert_ballast(const twin *both, int t) {
    const twin_table *table = &both->tables[t];
    int64_t *ids = host_array((size_t)table->ballast, sizeof *ids);
    float *zeros = host_array((size_t)(table->ballast * table->dim), sizeof *zeros);
    for (int64_t i = 0; i < table->ballast; i++)
        ids[i] = id_of(table, table->ids + i);
    ASSERT_OK(embank_insert(both->engine, t, ids, table->ballast, zeros));
    free(zeros);
    free(ids);
}

void twin_open(twin *both, embank_device device) {
    create_engine(both);
    for (int t = 0; t < both->table_count; t++) {
        twin_table *table = &both->tables[t];
        table->versions = host_array((size_t)table->ids, sizeof *table->versions);
        for (int64_t number = 0; number < table->ids; number++) {
            table->versions[number] = ABSENT;
            if (!table->keyed || (number + table->dim) % 3 != 0)
                twin_set(both, t, number, 0);
        }
        if (table->keyed)
            insert_ballast(both, t);
    }
    both->bank = open_bank(twin_export(both, "full", false), device);
    ASSERT_OK(embank_serving_lookup_create(both->bank, NULL, 0, &both->lookup));
}

void twin_close(twin *both) {
    ASSERT_OK(embank_serving_close(both->bank));
    ASSERT_OK(embank_destroy(both->engine));
    for (int t = 0; t < both->table_count; t++)
        free(both->tables[t].versions);
}

int64_t process_bytes(const char *name) {
    char line[256];
    int64_t kibibytes = 0;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0)
            kibibytes = strtol(line + strlen(name) + 1, NULL, 10);
    cr_assert(fclose(file) == 0 && kibibytes > 0);
    return kibibytes << 10;
}
