/* The arithmetic of the quantized rows is PyTorch's, operation for operation, so that the bytes are the same. */
#include "engine/checkpoint/encode.h"

#include "engine/checkpoint/finite.h"
#include "optim/norm.h"
#include "optim/rules.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef struct bounds {
    float least, most;
} bounds;

/* Turns a float's bits into an integer that has the same order, and back. NaN comes beyond the infinities. */
EB_INLINE int32_t in_order(int32_t bits) {
    return bits ^ (int32_t)((uint32_t)(bits >> 31) >> 1);
}

/* One of them is not finite if any value is not. */
EB_INLINE bounds bounds_of(const float *values, int64_t count) {
    int32_t least = count > 0 ? INT32_MAX : 0, most = count > 0 ? INT32_MIN : 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t value = in_order((int32_t)eb_bits_of(values[i]));
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    bounds row = {eb_float_of((uint32_t)in_order(least)), eb_float_of((uint32_t)in_order(most))};
    for (int64_t i = 0; row.least == 0 && i < count; i++)
        if (values[i] == 0) /* of 0 and -0, PyTorch takes the first */
            return (bounds){values[i], row.most};
    return row;
}

/* The low byte is the nearest whole number, ties to even. Floats near 2^23 are 1 apart, so the addition rounds. */
EB_INLINE uint32_t level_of(float value) {
    return eb_bits_of(value + 0x1p23F);
}

/* The rounded scale and bias of int4 may leave a value just outside the levels. */
EB_INLINE uint32_t int4_level_of(float value) {
    value = value > 0 ? value : 0;
    return level_of(value < 15 ? value : 15);
}

EB_INLINE bool to_int8(const float *restrict values, int64_t dim, bounds row, uint8_t *restrict encoded) {
    float range = row.most - row.least, inverse = 255 / (range + 1e-8F), scale_and_bias[2] = {range / 255, row.least};
    for (int64_t i = 0; i < dim; i++)
        encoded[i] = (uint8_t)level_of((values[i] - row.least) * inverse);
    memcpy(encoded + dim, scale_and_bias, sizeof scale_and_bias);
    return isfinite(255 * scale_and_bias[0] + row.least);
}

EB_INLINE bool to_int4(const float *restrict values, int64_t dim, bounds row, uint8_t *restrict encoded) {
    float bias = eb_from_f16(eb_to_f16(row.least)), scale = eb_from_f16(eb_to_f16((row.most - bias) / 15));
    scale = scale == 0 ? 1 : scale;
    float inverse = 1 / scale;
    for (int64_t i = 0; i < dim / 2; i++)
        encoded[i] = (uint8_t)(int4_level_of((values[2 * i] - bias) * inverse) |
                               int4_level_of((values[2 * i + 1] - bias) * inverse) << 4);
    if (dim % 2)
        encoded[dim / 2] = (uint8_t)int4_level_of((values[dim - 1] - bias) * inverse);
    uint16_t scale_and_bias[2] = {eb_to_f16(scale), eb_to_f16(bias)};
    memcpy(encoded + (dim + 1) / 2, scale_and_bias, sizeof scale_and_bias);
    return isfinite(scale) && isfinite(bias);
}

static void apply_max_norm(const eb_encoder *encoder, void *row) {
    double total = eb_norm_start(encoder->norm_type);
    for (int64_t i = 0; i < encoder->dim; i++)
        total = eb_norm_add(total, eb_load_f64(row, encoder->dtype, i), encoder->norm_type);
    double factor = eb_renorm_factor(eb_norm_finish(total, encoder->norm_type), encoder->max_norm);
    for (int64_t i = 0; i < encoder->dim && factor != 1; i++)
        eb_store_f64(row, encoder->dtype, i, eb_load_f64(row, encoder->dtype, i) * factor);
}

static bool is_finite(const void *row, int64_t dim, eb_dtype dtype) {
    return eb_find_not_finite(row, dim, (embank_dtype)dtype) < 0;
}

typedef void widening(const uint16_t *halves, int64_t count, float *values);

static inline void widen_f16(const uint16_t *halves, int64_t count, float *values) {
    for (int64_t i = 0; i < count; i++)
        values[i] = eb_from_f16(halves[i]);
}

/* `widen` is a constant. */
EB_INLINE eb_row_verdict encode_row(const eb_encoder *encoder, void *row, float *scratch, void *encoded,
                                    widening *widen) {
    const int64_t dim = encoder->dim;
    const eb_dtype dtype = encoder->dtype;
    const eb_encoding encoding = encoder->encoding;
    if (!isinf(encoder->max_norm) && is_finite(row, dim, dtype))
        apply_max_norm(encoder, row);
    if (!eb_is_quantized(encoding) && (eb_dtype)encoding == dtype)
        return is_finite(memcpy(encoded, row, eb_column_bytes(encoding, (size_t)dim)), dim, dtype) ? EB_ROW_ENCODED
                                                                                                   : EB_ROW_NOT_FINITE;
    if (dtype == EB_F16)
        widen(row, dim, scratch);
    for (int64_t i = 0; i < dim && (dtype == EB_BF16 || dtype == EB_F64); i++)
        scratch[i] = dtype == EB_BF16 ? eb_load_f32(row, EB_BF16, i) : eb_load_f32(row, EB_F64, i);
    const float *values = dtype == EB_F32 ? row : scratch;
    bool fits = false;
    if (eb_is_quantized(encoding)) {
        const bounds range = bounds_of(values, dim);
        fits = isfinite(range.least) && isfinite(range.most) &&
               (encoding == EB_AS_INT8 ? to_int8(values, dim, range, encoded) : to_int4(values, dim, range, encoded));
    } else {
        for (int64_t i = 0; i < dim; i++)
            eb_store_f32(encoded, (eb_dtype)encoding, i, values[i]);
        fits = is_finite(encoded, dim, (eb_dtype)encoding);
    }
    return fits ? EB_ROW_ENCODED : is_finite(row, dim, dtype) ? EB_ROW_TOO_LARGE : EB_ROW_NOT_FINITE;
}

#ifdef __x86_64__
#define WITH_AVX2 __attribute__((target("avx2,f16c")))

WITH_AVX2 static inline void widen_f16_avx2(const uint16_t *halves, int64_t count, float *values) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + i))));
    widen_f16(halves + i, count - i, values + i);
}

WITH_AVX2 static eb_row_verdict encode_row_avx2(const eb_encoder *encoder, void *row, float *scratch, void *encoded) {
    return encode_row(encoder, row, scratch, encoded, widen_f16_avx2);
}
#endif

eb_row_verdict eb_encode_row(const eb_encoder *encoder, void *row, float *scratch, void *encoded) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) /* every such processor has F16C */
        return encode_row_avx2(encoder, row, scratch, encoded);
#endif
    return encode_row(encoder, row, scratch, encoded, widen_f16);
}
