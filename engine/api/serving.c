/* The calls of serving.h. */
#include "engine/api/arrays.h"
#include "engine/serving/delta.h"
#include "engine/serving/forward.h"

#include <embank/serving.h>
#include <stdlib.h>
#include <sys/queue.h>

struct embank_serving_bank {
    eb_serving_bank inner;
    pthread_mutex_t listing;
    LIST_HEAD(, embank_serving_lookup) lookups;
};

struct embank_serving_lookup {
    eb_serving_lookup inner;
    embank_serving_bank *bank;
    LIST_ENTRY(embank_serving_lookup) link;
};

static embank_status open_device(const embank_serving_options *given, eb_device *device) {
    embank_serving_options options = EMBANK_SERVING_OPTIONS_INIT;
    if (given)
        EB_TRY(eb_read_struct(given, &options, "options"));
    EB_TRY(eb_check_range(options.device, EMBANK_DEVICE_AUTO, EMBANK_DEVICE_CUDA, "options: device"));
    EB_TRY(eb_check_range(options.device_index, -1, INT32_MAX, "options: device_index"));
    return eb_open_device(
        &(embank_config){.device = options.device, .device_index = options.device_index, .threads = 1}, device);
}

static embank_status free_lookup(embank_serving_lookup *lookup) {
    pthread_mutex_lock(&lookup->bank->listing);
    LIST_REMOVE(lookup, link);
    pthread_mutex_unlock(&lookup->bank->listing);
    eb_serving_lookup_destroy(&lookup->inner); /* freeing device memory waits for the kernels that are queued */
    free(lookup);
    return EMBANK_OK;
}

static embank_status free_bank(embank_serving_bank *bank) {
    while (!LIST_EMPTY(&bank->lookups))
        free_lookup(LIST_FIRST(&bank->lookups));
    eb_serving_bank_close(&bank->inner);
    bank->inner.device.backend->close(&bank->inner.device);
    pthread_mutex_destroy(&bank->listing);
    return EMBANK_OK;
}

static embank_status open_bank(embank_serving_bank *bank, const char *folder) {
    pthread_mutex_init(&bank->listing, NULL);
    embank_status status = eb_serving_bank_open(&bank->inner, folder);
    if (status != EMBANK_OK)
        free_bank(bank);
    return status;
}

embank_status embank_serving_open(const char *folder, const embank_serving_options *options,
                                  embank_serving_bank **bank) {
    EB_REQUIRE(bank);
    *bank = NULL;
    EB_REQUIRE(folder);
    embank_serving_bank *made = eb_calloc(1, sizeof *made, "a serving bank");
    if (!made)
        return EMBANK_OUT_OF_MEMORY;
    embank_status status = open_device(options, &made->inner.device);
    if (status == EMBANK_OK)
        status = EB_ON_DEVICE(&made->inner.device, open_bank(made, folder));
    if (status == EMBANK_OK)
        *bank = made;
    else
        free(made);
    return status;
}

embank_status embank_serving_close(embank_serving_bank *bank) {
    embank_status status = bank ? EB_ON_DEVICE(&bank->inner.device, free_bank(bank)) : EMBANK_OK;
    free(bank);
    return status;
}

embank_status embank_serving_apply(embank_serving_bank *bank, const char *folder) {
    EB_REQUIRE(bank);
    EB_REQUIRE(folder);
    return EB_ON_DEVICE(&bank->inner.device, eb_apply_delta(&bank->inner, folder));
}

embank_status embank_serving_describe(embank_serving_bank *bank, embank_serving_info *info) {
    EB_REQUIRE(bank);
    eb_serving_bank *inner = &bank->inner;
    embank_serving_info value = EMBANK_SERVING_INFO_INIT;
    value.config = &inner->settings.config;
    value.device_name = inner->device.name;
    value.device = eb_on_cpu(&inner->device) ? EMBANK_DEVICE_CPU : EMBANK_DEVICE_CUDA;
    value.device_index = eb_on_cpu(&inner->device) ? -1 : inner->device.index;
    eb_gate_enter(&inner->gate);
    value.generation = inner->generation;
    value.deltas = inner->deltas;
    eb_gate_leave(&inner->gate, false);
    return eb_write_struct(info, &value, "info");
}

embank_status embank_serving_describe_table(embank_serving_bank *bank, int64_t table, embank_serving_table_info *info) {
    EB_REQUIRE(bank);
    EB_TRY(eb_check_range(table, 0, bank->inner.settings.config.table_count - 1, "the table's index"));
    const eb_serving_table *served = &bank->inner.tables[table];
    embank_serving_table_info value = EMBANK_SERVING_TABLE_INFO_INIT;
    pthread_mutex_lock(&bank->inner.applying);
    value.rows = eb_stored_rows(served);
    const bool is_mapped = eb_on_cpu(served->device) && served->descriptor.rows == served->copies.mapped;
    value.mapped_bytes = is_mapped ? (int64_t)served->descriptor.row_count * served->descriptor.pitch : 0;
    value.private_bytes = (int64_t)(served->storage.bytes + served->buckets.bytes + served->copies.page_bytes) +
                          (int64_t)served->copies.moved_rows * served->descriptor.pitch;
    value.dtype = (embank_export_dtype)served->descriptor.encoding;
    pthread_mutex_unlock(&bank->inner.applying);
    return eb_write_struct(info, &value, "info");
}

static embank_status create_lookup(embank_serving_bank *bank, const int64_t *features, uint32_t count,
                                   embank_serving_lookup **lookup) {
    embank_serving_lookup *made = eb_calloc(1, sizeof *made, "a served lookup");
    if (!made)
        return EMBANK_OUT_OF_MEMORY;
    made->bank = bank;
    pthread_mutex_lock(&bank->listing);
    LIST_INSERT_HEAD(&bank->lookups, made, link);
    pthread_mutex_unlock(&bank->listing);
    embank_status status = eb_serving_lookup_create(&bank->inner, features, count, &made->inner);
    if (status == EMBANK_OK)
        *lookup = made;
    else
        free_lookup(made);
    return status;
}

embank_status embank_serving_lookup_create(embank_serving_bank *bank, const int64_t *features, int64_t feature_count,
                                           embank_serving_lookup **lookup) {
    EB_REQUIRE(lookup);
    *lookup = NULL;
    EB_REQUIRE(bank);
    if (!features && feature_count != 0)
        return EB_REFUSE("features is NULL, which means all of them, but feature_count is %" PRId64, feature_count);
    feature_count = features ? feature_count : bank->inner.settings.config.feature_count;
    EB_TRY(eb_check_range(feature_count, 1, EMBANK_MAX_FEATURES, "feature_count"));
    return EB_ON_DEVICE(&bank->inner.device, create_lookup(bank, features, (uint32_t)feature_count, lookup));
}

embank_status embank_serving_lookup_destroy(embank_serving_lookup *lookup) {
    const eb_device *device = lookup ? &lookup->bank->inner.device : NULL;
    return lookup ? EB_ON_DEVICE(device, free_lookup(lookup)) : EMBANK_OK;
}

embank_status embank_serving_lookup_describe(const embank_serving_lookup *lookup, embank_lookup_info *info) {
    EB_REQUIRE(lookup);
    embank_lookup_info value = EMBANK_LOOKUP_INFO_INIT;
    value.feature_count = lookup->inner.plan.feature_count;
    value.width = lookup->inner.plan.width;
    value.pooled = lookup->inner.plan.pooled;
    return eb_write_struct(info, &value, "info");
}

static embank_status read_forward(const embank_serving_lookup *lookup, const embank_batch *batch,
                                  const embank_matrix *output, eb_batch *read, eb_matrix *matrix) {
    EB_REQUIRE(lookup);
    const eb_served_lookup *plan = &lookup->inner.plan;
    eb_batch_rules rules = {plan->feature_count, EMBANK_MAX_BAGS / plan->feature_count, EMBANK_MAX_INDICES,
                            plan->pooled, plan->has_max};
    EB_TRY(eb_read_batch(&rules, batch, read));
    EB_TRY(eb_read_matrix(output, plan->pooled ? read->size : read->index_count, plan->width, "output", matrix));
    return matrix->dtype == EB_F64 ? EB_REFUSE("output: a served lookup writes f32, f16 or bf16, not f64") : EMBANK_OK;
}

embank_status embank_serving_forward(const embank_serving_lookup *lookup, const embank_batch *batch,
                                     const embank_matrix *output, void *stream) {
    eb_batch read;
    eb_matrix matrix;
    EB_TRY(read_forward(lookup, batch, output, &read, &matrix));
    return EB_ON_DEVICE(&lookup->bank->inner.device, eb_serve(&lookup->inner, &read, &matrix, stream));
}

embank_status embank_serving_forward_host(const embank_serving_lookup *lookup, const embank_batch *batch,
                                          const embank_matrix *output) {
    eb_batch read;
    eb_matrix matrix;
    EB_TRY(read_forward(lookup, batch, output, &read, &matrix));
    return EB_ON_DEVICE(&lookup->bank->inner.device, eb_serve_host(&lookup->inner, &read, &matrix));
}

embank_status embank_serving_queue(const embank_serving_lookup *lookup, const embank_batch *batch,
                                   const embank_matrix *output, int32_t *faulted, void *stream) {
    eb_batch read;
    eb_matrix matrix;
    EB_TRY(read_forward(lookup, batch, output, &read, &matrix));
    EB_TRY(eb_check_array(faulted, faulted != NULL, EMBANK_I32, "faulted"));
    return EB_ON_DEVICE(&lookup->bank->inner.device, eb_serve_queued(&lookup->inner, &read, &matrix, faulted, stream));
}
