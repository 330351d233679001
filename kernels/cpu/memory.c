/* Allocating, copying and filling memory. All three kinds of it are the same here. */
#include "kernels/cpu/cpu.h"

#include <stdlib.h>
#include <sys/mman.h>

#define ALIGNMENT 256
#define HUGE_PAGE ((size_t)2 << 20)

/* calloc leaves a large block untouched, for the system to zero each page on first use. It would also promise more
 * than there is, and the process would be killed later. */
void *eb_cpu_allocate(const eb_device *device, eb_memory memory, size_t bytes) {
    bool large = bytes >= 2 * HUGE_PAGE;
    if (large && bytes > eb_cpu_free_bytes(device, memory))
        return NULL;
    size_t alignment = large ? HUGE_PAGE : ALIGNMENT;
    char *block = calloc(1, bytes + alignment);
    if (!block)
        return NULL;
    char *data = block + (alignment - (uintptr_t)block % alignment);
    ((void **)data)[-1] = block;
    if (large)
        madvise(data, bytes, MADV_HUGEPAGE);
    return data;
}

void eb_cpu_release(const eb_device *device, eb_memory memory, void *data) {
    if (data)
        free(((void **)data)[-1]);
}

eb_error eb_cpu_copy(const eb_device *device, void *to, size_t to_pitch, const void *from, size_t from_pitch,
                     size_t row_bytes, size_t rows) {
    if (to_pitch == row_bytes && from_pitch == row_bytes) {
        row_bytes *= rows;
        rows = 1;
    }
    for (size_t row = 0; row < rows && row_bytes > 0; row++)
        memcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, row_bytes);
    return NULL;
}

eb_error eb_cpu_store(void *to, size_t pitch, size_t count, const void *host_value, size_t bytes, void *stream) {
    return eb_cpu_copy(NULL, to, pitch, host_value, 0, bytes, count);
}

void eb_zero_rows(const eb_matrix *matrix, uint32_t first_row, uint32_t end_row, uint32_t columns) {
    for (uint32_t row = first_row; row < end_row && columns > 0; row++)
        memset(eb_element(matrix, row, 0), 0, (size_t)columns * eb_dtype_size(matrix->dtype));
}

/* Zeros are already there, and writing them again would make the system supply every page. */
eb_error eb_cpu_initialize(const eb_model *model, uint32_t index, eb_init init, double value, double accumulator) {
    const eb_table *table = &model->host_tables[index];
    const eb_row_kernels *kernels = eb_kernels_for(model, table);
    bool fills_weights = !table->borrowed && (init != EB_INIT_CONSTANT || value != 0 || signbit(value));
    uint32_t state_columns = eb_is_rowwise(table->optimizer.rule) ? 1 : table->dim;
    if (!table->second || accumulator == 0)
        state_columns = 0;
    if (!(fills_weights && table->dim > 0) && state_columns == 0)
        return NULL;
    const eb_matrix weights = eb_weights_of(table);
    const uint64_t key = eb_step_key(table->key, 0);
#pragma omp parallel for num_threads(eb_threads_for(model, (uint64_t)table->rows * table->dim))
    for (uint32_t row = 0; row < table->rows; row++) {
        if (fills_weights)
            kernels->initialize(table, eb_element(&weights, row, 0), init, value, key, table->first_row + row);
        for (uint32_t column = 0; column < state_columns; column++)
            eb_store_f64(table->second, eb_sum_dtype(table), row * table->second_stride + column, accumulator);
    }
    return NULL;
}
