/* The CPU back end's parts of eb_backend, and what they share. */
#ifndef EMBANK_KERNELS_CPU_CPU_H
#define EMBANK_KERNELS_CPU_CPU_H

#include "kernels/backend.h"
#include "kernels/cpu/rows/rows.h"

/* The instruction set in use, which is kept in eb_device.capability. */
enum { EB_CPU_PORTABLE, EB_CPU_AVX2, EB_CPU_AVX512, EB_CPU_LEVELS };

/* backend.c */
const eb_row_kernels *eb_device_kernels(const eb_model *model);
const eb_row_kernels *eb_kernels_for(const eb_model *model, const eb_table *table);
/* How many threads this many elements of work are worth. */
int eb_threads_for(const eb_model *model, uint64_t elements);
void eb_post_fault(const eb_model *model, eb_fault fault);

/* free_memory.c */
size_t eb_cpu_free_bytes(const eb_device *device, eb_memory memory);

/* memory.c */
void *eb_cpu_allocate(const eb_device *device, eb_memory memory, size_t bytes);
void eb_cpu_release(const eb_device *device, eb_memory memory, void *data);
eb_error eb_cpu_copy(const eb_device *device, void *to, size_t to_pitch, const void *from, size_t from_pitch,
                     size_t row_bytes, size_t rows);
eb_error eb_cpu_store(void *to, size_t pitch, size_t count, const void *host_value, size_t bytes, void *stream);
eb_error eb_cpu_initialize(const eb_model *model, uint32_t index, eb_init init, double value, double accumulator);
void eb_zero_rows(const eb_matrix *matrix, uint32_t first_row, uint32_t end_row, uint32_t columns);

/* workspace.c */
size_t eb_cpu_lookup_bytes(const eb_lookup *lookup);

/* batch.c */
eb_error eb_cpu_offsets_from_lengths(const eb_lookup *lookup, const void *lengths, eb_dtype length_dtype,
                                     uint32_t count, void *offsets, eb_dtype offset_dtype, void *stream);
eb_error eb_cpu_offsets_from_starts(const void *const *host_starts, const int64_t *host_totals, eb_dtype start_dtype,
                                    uint32_t feature_count, uint32_t batch_size, void *offsets, eb_dtype offset_dtype,
                                    void *stream);

/* forward.c */
eb_error eb_cpu_forward(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream);
eb_error eb_cpu_weight_gradient(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *out,
                                void *stream);

/* endings.c */
/* Updates rows of one table, and counts and reports those that would not stay finite. Threads may call it at once. */
void eb_update_rows(const eb_model *model, uint32_t index, const eb_row_gradients *gradients, double scale);
eb_error eb_cpu_update(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *stream);
eb_error eb_cpu_update_approximately(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                                     void *stream);
eb_error eb_cpu_write_gradient(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                               const eb_gradient_target *host_targets, uint32_t target_count, void *stream);

/* exchange_rows.c */
struct eb_exchange_task;
void eb_cpu_gather_rows(const eb_row_kernels *kernels, const struct eb_exchange_task *task, uint32_t begin,
                        uint32_t end);
void eb_cpu_sum_stretch(const eb_row_kernels *kernels, const struct eb_exchange_task *task, uint32_t stretch);

/* pending.c */
eb_error eb_cpu_accumulate(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                           const eb_pending *pending, void *stream);
const uint32_t *eb_cpu_overflow_flag(const eb_model *model, const eb_pending *pending);
size_t eb_cpu_pending_bytes(const eb_model *model, const eb_pending *pending);
eb_error eb_cpu_pending_move(const eb_model *model, const eb_pending *from, const eb_pending *to);
eb_error eb_cpu_pending_norm(const eb_model *model, const eb_pending *pending, float *norm, void *stream);
eb_error eb_cpu_step(const eb_model *model, const eb_pending *pending, const float *scale, const float *skip,
                     void *stream);
eb_error eb_cpu_discard(const eb_model *model, const eb_pending *pending, void *stream);

EB_INLINE uint32_t eb_lesser(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

EB_INLINE uint32_t eb_greater(uint32_t a, uint32_t b) {
    return a > b ? a : b;
}

EB_INLINE size_t eb_divide_up(size_t count, size_t chunk) {
    return (count + chunk - 1) / chunk;
}

/* Hands out consecutive arrays of a workspace, each on its own cache line. With no base it only counts. */
typedef struct eb_carver {
    char *base;
    size_t bytes;
} eb_carver;

EB_INLINE void *eb_carve(eb_carver *carver, size_t count, size_t size) {
    void *array = carver->base ? carver->base + carver->bytes : NULL;
    carver->bytes += eb_divide_up(count * size, EB_CACHE_LINE) * EB_CACHE_LINE;
    return array;
}

#endif
