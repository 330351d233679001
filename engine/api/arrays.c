#include "engine/api/arrays.h"

embank_status eb_check_array(const void *data, int64_t count, embank_dtype dtype, const char *what) {
    if (count == 0)
        return EMBANK_OK;
    if (!data)
        return EB_REFUSE("%s is NULL, but must hold %" PRId64 " elements", what, count);
    if ((uintptr_t)data % (size_t)eb_dtype_size((eb_dtype)dtype) != 0)
        return EB_REFUSE("%s: address %p is not aligned to its %s elements", what, data, eb_dtype_name(dtype));
    return EMBANK_OK;
}

embank_status eb_read_matrix(const embank_matrix *given, int64_t rows, int64_t columns, const char *what,
                             eb_matrix *matrix) {
    embank_matrix read = EMBANK_MATRIX_INIT;
    EB_TRY(eb_read_struct(given, &read, what));
    EB_TRY(eb_check_float_dtype(read.dtype, what));
    EB_TRY(eb_check_array(read.data, rows * columns, read.dtype, what));
    if (read.stride == 0)
        read.stride = columns > 0 ? columns : 1;
    if (read.stride < columns)
        return EB_REFUSE("%s: stride %" PRId64 " is less than its width of %" PRId64, what, read.stride, columns);
    int64_t bytes = 0;
    if (__builtin_mul_overflow(read.stride, (rows + 1) * eb_dtype_size((eb_dtype)read.dtype), &bytes))
        return EB_REFUSE("%s: %" PRId64 " rows at stride %" PRId64 " cannot be addressed", what, rows, read.stride);
    *matrix = (eb_matrix){.data = read.data, .stride = read.stride, .dtype = (eb_dtype)read.dtype};
    return EMBANK_OK;
}

embank_status eb_check_limit(int64_t value, uint32_t limit, const char *what, const char *limit_name) {
    if (value < 0 || value > limit)
        return EB_REFUSE("%s is %" PRId64 "; it must be from 0 to the lookup's %s of %" PRIu32, what, value, limit_name,
                         limit);
    return EMBANK_OK;
}

static embank_status check_weights(const eb_batch_rules *rules, const embank_batch *batch) {
    if (!rules->pooled || rules->has_max)
        return EB_REFUSE("per-sample weights need sum or mean pooling, but this lookup has %s feature",
                         rules->pooled ? "a max" : "an unpooled");
    EB_TRY(eb_check_float_dtype(batch->weight_dtype, "batch.weights"));
    return eb_check_array(batch->weights, batch->index_count, batch->weight_dtype, "batch.weights");
}

embank_status eb_read_batch(const eb_batch_rules *rules, const embank_batch *given, eb_batch *batch) {
    embank_batch read = EMBANK_BATCH_INIT;
    EB_TRY(eb_read_struct(given, &read, "batch"));
    EB_TRY(eb_check_limit(read.batch_size, rules->max_batch_size, "batch_size", "max_batch_size"));
    EB_TRY(eb_check_limit(read.index_count, rules->max_indices, "index_count", "max_indices"));
    EB_TRY(eb_check_integer_dtype(read.index_dtype, "batch.indices"));
    EB_TRY(eb_check_integer_dtype(read.offset_dtype, "batch.offsets"));
    EB_TRY(eb_check_array(read.indices, read.index_count, read.index_dtype, "batch.indices"));
    int64_t bags = read.batch_size * rules->feature_count;
    EB_TRY(eb_check_array(read.offsets, bags > 0 || read.offsets ? bags + 1 : 0, read.offset_dtype, "batch.offsets"));
    if (read.weights)
        EB_TRY(check_weights(rules, &read));
    *batch = (eb_batch){.size = (uint32_t)read.batch_size,
                        .index_count = (uint32_t)read.index_count,
                        .indices = read.indices,
                        .offsets = read.offsets,
                        .weights = read.weights,
                        .index_dtype = (eb_dtype)read.index_dtype,
                        .offset_dtype = (eb_dtype)read.offset_dtype,
                        .weight_dtype = read.weights ? (eb_dtype)read.weight_dtype : EB_F32,
                        .backward_follows = read.backward_follows,
                        .recomputed = read.recomputed};
    return EMBANK_OK;
}
