#include "engine/serving/bank.h"

#include "engine/serving/upload.h"

#include <stdlib.h>

static embank_status open_tables(eb_serving_bank *bank) {
    const size_t count = (size_t)bank->settings.config.table_count;
    EB_TRY(eb_allocate(&bank->device, EB_DEVICE_MEMORY, count * sizeof(eb_served_table), "a serving bank",
                       &bank->descriptors));
    bank->tables = eb_calloc(count, sizeof *bank->tables, "a serving bank");
    if (!bank->tables)
        return EMBANK_OUT_OF_MEMORY;
    for (size_t t = 0; t < count; t++)
        bank->tables[t] = (eb_serving_table){.device = &bank->device,
                                             .config = &bank->settings.tables[t],
                                             .published = (eb_served_table *)bank->descriptors.data + t};
    for (size_t t = 0; t < count; t++)
        EB_TRY(eb_serving_table_open(&bank->tables[t], &bank->export.tables[t], bank->settings.config.seed));
    return EMBANK_OK;
}

embank_status eb_serving_bank_open(eb_serving_bank *bank, const char *folder) {
    eb_gate_init(&bank->gate, &bank->device);
    eb_scratch_list_init(&bank->scratch, &bank->device);
    pthread_mutex_init(&bank->applying, NULL);
    EB_TRY(eb_mapped_export_open(folder, &bank->export));
    if (bank->export.parent != 0)
        return EB_REFUSE(
            "%s holds a delta: open the full export that its chain starts from, and apply each delta in turn", folder);
    bank->generation = bank->export.generation;
    EB_TRY(eb_settings_copy(bank->export.config, &bank->settings));
    EB_TRY(open_tables(bank));
    if (eb_on_cpu(&bank->device))
        return EMBANK_OK;
    EB_TRY(eb_upload_tables(&bank->device, bank->tables, &bank->export));
    eb_mapped_export_close(&bank->export);
    return EMBANK_OK;
}

void eb_serving_bank_close(eb_serving_bank *bank) {
    for (int64_t t = 0; bank->tables && t < bank->settings.config.table_count; t++)
        eb_serving_table_close(&bank->tables[t]);
    free(bank->tables);
    eb_release(&bank->device, &bank->descriptors);
    eb_settings_free(&bank->settings);
    eb_mapped_export_close(&bank->export);
    pthread_mutex_destroy(&bank->applying);
    eb_scratch_list_destroy(&bank->scratch);
    eb_gate_destroy(&bank->gate);
}
