#include "engine/serving/upload.h"

#include <omp.h>

enum { MOST_THREADS = 8 };
#define MOST_STAGED_BYTES ((size_t)64 << 20)
#define BYTES_PER_COPY ((size_t)1 << 20)

/* Two buffers of one size, for rows as the export has them. */
typedef struct staging {
    eb_block host, device;
} staging;

static size_t lesser(size_t a, size_t b) {
    return a < b ? a : b;
}

static void copy_on_threads(char *to, const char *from, size_t bytes) {
#pragma omp parallel for num_threads(lesser(omp_get_max_threads(), MOST_THREADS))                                      \
    schedule(dynamic) if (bytes > BYTES_PER_COPY)
    for (size_t at = 0; at < bytes; at += BYTES_PER_COPY)
        memcpy(to + at, from + at, lesser(bytes - at, BYTES_PER_COPY));
}

static embank_status upload_table(const eb_device *device, const eb_served_table *table,
                                  const eb_exported_table *exported, const staging *staged) {
    const size_t rows = (size_t)exported->rows, row_bytes = (size_t)exported->row_bytes;
    for (size_t first = 0, count; first < rows; first += count) {
        count = lesser(rows - first, staged->host.bytes / row_bytes);
        eb_served_table part = *table;
        part.rows += first * part.pitch;
        copy_on_threads(staged->host.data, (const char *)exported->weights + first * row_bytes, count * row_bytes);
        EB_TRY(eb_copy(device, staged->device.data, staged->host.data, count * row_bytes));
        EB_TRY_DEVICE(
            device->backend->serving->repack(&part, staged->device.data, NULL, (uint32_t)count, device->own_stream));
    }
    return eb_device_status(device->backend->serving->wait(device->own_stream));
}

embank_status eb_upload_tables(const eb_device *device, const eb_serving_table *tables,
                               const eb_mapped_export *export) {
    size_t bytes = 0;
    for (int64_t t = 0; t < export->config->table_count; t++) {
        size_t useful = lesser((size_t)(export->tables[t].rows * export->tables[t].row_bytes), MOST_STAGED_BYTES);
        bytes = useful > bytes ? useful : bytes;
    }
    staging staged = {0};
    embank_status status = eb_allocate(device, EB_HOST_MEMORY, bytes, "a served table's upload", &staged.host);
    if (status == EMBANK_OK)
        status = eb_allocate(device, EB_DEVICE_MEMORY, bytes, "a served table's upload", &staged.device);
    for (int64_t t = 0; t < export->config->table_count && status == EMBANK_OK; t++)
        status = upload_table(device, &tables[t].descriptor, &export->tables[t], &staged);
    eb_release(device, &staged.device);
    eb_release(device, &staged.host);
    return status;
}
