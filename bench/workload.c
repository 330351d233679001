#include "workload.h"

#include "base/names.h"
#include "failure.h"
#include "numbers.h"
#include "raw_ids.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void find_tables(workload *load) {
    eb_name_list names = {allocate(load->config.table_count, sizeof(eb_named)), load->config.table_count};
    for (int64_t t = 0; t < names.count; t++) {
        names.names[t] = (eb_named){.name = load->tables[t].name, .index = t};
        load->first_features[t] = -1;
    }
    eb_sort_names(&names);
    for (int64_t f = load->config.feature_count - 1; f >= 0; f--) {
        int64_t table = eb_name_find(&names, load->features[f].table);
        load->plans[f] = (feature_plan){.table = table, .next = load->first_features[table]};
        load->first_features[table] = f;
    }
    free(names.names);
}

static void copy_tables(workload *load, const options *chosen) {
    embank_config *config = &load->config;
    load->tables = allocate(config->table_count, sizeof *load->tables);
    load->policies = allocate(config->table_count, sizeof *load->policies);
    for (int64_t t = 0; t < config->table_count; t++) {
        embank_table_config *table = &load->tables[t];
        *table = *(const embank_table_config *)element(config->tables, config->table_stride, t);
        table->size = sizeof *table;
        table->borrowed = false; /* there is no caller to borrow from */
        if (chosen->sharding != EMBANK_SHARD_AUTO)
            table->sharding = chosen->sharding;
        if (chosen->max_rows && table->rows > chosen->max_rows) {
            table->cache_rows =
                (lesser(table->cache_rows, table->rows) * chosen->max_rows + table->rows - 1) / table->rows;
            table->rows = chosen->max_rows;
        }
        if (chosen->keyed) {
            load->policies[t] = (embank_keys_config)EMBANK_KEYS_CONFIG_INIT;
            load->policies[t].max_rows = greater(table->rows, 1);
            load->policies[t].evict = chosen->evict;
            table->keys = &load->policies[t];
        }
    }
    config->tables = load->tables;
    config->table_stride = sizeof *load->tables;
}

static void copy_features(workload *load, const options *chosen) {
    embank_config *config = &load->config;
    load->features = allocate(config->feature_count, sizeof *load->features);
    for (int64_t f = 0; f < config->feature_count; f++) {
        embank_feature_config *feature = &load->features[f];
        *feature = *(const embank_feature_config *)element(config->features, config->feature_stride, f);
        feature->size = sizeof *feature;
        if (chosen->has_pooling)
            feature->pooling = chosen->pooling;
    }
    config->features = load->features;
    config->feature_stride = sizeof *load->features;
}

/* Of x ** power, from 1 to `end`. */
static double power_integral(double end, double power) {
    return power == -1 ? log(end) : expm1((power + 1) * log(end)) / (power + 1);
}

/* Near enough for the planner: a ragged length is the whole part of a power law from 1 to bag_length + 1. */
static double mean_bag_length(const bench_feature *draws) {
    if (!draws->ragged)
        return (double)draws->bag_length;
    double end = (double)draws->bag_length + 1, alpha = draws->length_alpha;
    return (1 - draws->empty_share) * fmax(1, power_integral(end, 1 - alpha) / power_integral(end, -alpha) - 0.5);
}

static void plan_features(workload *load) {
    load->plans = allocate(load->config.feature_count, sizeof *load->plans);
    load->first_features = allocate(load->config.table_count, sizeof *load->first_features);
    find_tables(load);
    int64_t column = 0;
    for (int64_t f = 0; f < load->config.feature_count; f++) {
        embank_feature_config *feature = &load->features[f];
        feature_plan *plan = &load->plans[f];
        const embank_table_config *table = &load->tables[plan->table];
        plan->draws = &load->bench.features[f];
        plan->pooling = feature->pooling;
        plan->column = feature->pooling == EMBANK_POOL_NONE ? 0 : column;
        column += table->dim;
        if (feature->expected_bag_length == 0)
            feature->expected_bag_length = mean_bag_length(plan->draws);
        plan->padding_row = -1;
        if (feature->has_padding_idx) { /* --max-rows may have cut its row off */
            int64_t rows = greater(table->rows, 1);
            plan->padding_row = (feature->padding_idx % rows + rows) % rows;
            feature->padding_idx = id_of_row(load, plan->table, plan->padding_row);
        }
    }
}

static void apply_modes(workload *load, const options *chosen) {
    if (chosen->device != EMBANK_DEVICE_AUTO)
        load->config.device = chosen->device;
    if (chosen->threads)
        load->config.threads = chosen->threads;
    if (chosen->has_wire_dtype)
        load->config.wire_dtype = chosen->wire_dtype;
    if (load->config.expected_batch_size == 0)
        load->config.expected_batch_size = load->bench.batch_size;
    load->optimizer.exact &= !chosen->approximate;
    load->bench.weighted |= load->bench.learned_weights;
    load->bench.deferred |= chosen->deferred;
    load->id_pattern = chosen->id_pattern;
    load->new_id_share = chosen->new_id_share;
    load->turnovers = chosen->turnovers;
    load->step_only = chosen->step_only;
    load->bench.fresh_batches |= chosen->fresh_batches || chosen->new_id_share > 0;
    load->bench.pipelined |= chosen->pipelined;
    load->bench.prepare &= !chosen->no_prepare;
    if (load->bench.pipelined && !load->bench.prepare)
        quit(EXIT_BAD_INPUT, "%s: a pipelined step needs prepare", load->path);
}

static void check_keyed_tables(const workload *load, const options *chosen) {
    if (!has_keyed_table(load) && chosen->new_id_share > 0)
        quit(EXIT_BAD_INPUT, "%s: --new-ids needs a keyed table, or --keyed", load->path);
    if (has_keyed_table(load) && (load->bench.index_dtype != EMBANK_I64 || chosen->simulated_ranks))
        quit(EXIT_BAD_INPUT, "%s: keyed tables do not go with an index_dtype of i32 or with --simulate", load->path);
}

workload *load_workload(const char *path, const options *chosen) {
    workload *load = allocate(1, sizeof *load);
    load->path = path;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path, *dot = strrchr(name, '.');
    snprintf(load->name, sizeof load->name, "%.*s", (int)(dot ? (size_t)(dot - name) : strlen(name)), name);
    embank_status status = eb_program_load(path, read_bench_section, &load->bench, &load->file);
    if (status != EMBANK_OK)
        quit(status == EMBANK_OUT_OF_MEMORY ? EXIT_FAILED : EXIT_BAD_INPUT, "%s", embank_last_error());
    const embank_config *config = load->file.engine;
    if (chosen->batch_size)
        load->bench.batch_size = chosen->batch_size;
    const bench_config *bench = &load->bench;
    if (config->feature_count * bench->batch_size > EMBANK_MAX_BAGS)
        quit(EXIT_BAD_INPUT,
             "%s: bench.batch_size: %" PRId64 " samples of %" PRId64 " features are over the limit of %d bags", path,
             bench->batch_size, config->feature_count, EMBANK_MAX_BAGS);
    load->config = *config;
    load->optimizer = *config->optimizer;
    load->config.size = sizeof load->config;
    load->optimizer.size = sizeof load->optimizer;
    load->config.optimizer = &load->optimizer;
    apply_modes(load, chosen);
    copy_tables(load, chosen);
    check_keyed_tables(load, chosen);
    copy_features(load, chosen);
    plan_features(load);
    return load;
}

void free_workload(workload *load) {
    eb_program_free(&load->file);
    free(load->tables);
    free(load->policies);
    free(load->features);
    free(load->plans);
    free(load->first_features);
    free(load);
}
