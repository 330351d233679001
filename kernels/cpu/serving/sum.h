/* Sums bags of served rows. A block of columns stays in registers while a bag's rows are added to it, in order.
 *
 * A quantized row adds q * scale to each column. Its bias is the same for all columns, so biases are summed apart, and
 * added every few rows: any later, and the two sums would grow large and cancel. */
#ifndef EMBANK_KERNELS_CPU_SERVING_SUM_H
#define EMBANK_KERNELS_CPU_SERVING_SUM_H

#include "kernels/cpu/serving/decode.h"

#define BLOCK_VECTORS (LANES >= 8 ? 8 : 4)
#define ROWS_PER_BIAS 16
/* The second-level cache can wait for many more lines at once than the first. So a far table's rows are prefetched to
 * the second level early, and to the first this many ids before they are read. */
#define NEAR_ROWS_AHEAD 6

static __attribute__((noinline)) void store_rounded(char *to, eb_dtype dtype, int count, const vector *values) {
    for (int first = 0; first < count; first += LANES)
        store(to + first * eb_dtype_size(dtype), dtype, lanes_from(first, count), values[first / LANES]);
}

EB_INLINE void store_block(char *to, eb_dtype dtype, int vectors, int last_lanes, const vector *sums) {
    if (dtype == EB_F32) {
        UNROLLED for (int v = 0; v < vectors; v++)
            store_reals(to + sizeof(vector) * v, v + 1 < vectors ? LANES : last_lanes, sums[v]);
    } else {
        vector copies[BLOCK_VECTORS]; /* so that the sums' own address is never taken */
        UNROLLED for (int v = 0; v < vectors; v++) copies[v] = sums[v];
        store_rounded(to, dtype, (vectors - 1) * LANES + last_lanes, copies);
    }
}

EB_INLINE void prefetch_line(uintptr_t address, bool to_first_level) {
    if (to_first_level)
        __builtin_prefetch((const void *)address, 0, 3);
    else
        __builtin_prefetch((const void *)address, 0, 2);
}

/* The columns that are summed together, and where they lie in a row, in bytes. */
typedef struct block {
    eb_encoding encoding;
    int vectors, last_lanes;
    size_t first_byte, last_byte, range_offset;
    bool range_is_apart; /* else last_byte is the range's last, if the row has a range */
} block;

EB_INLINE block block_at(uint32_t column, int vectors, uint32_t end_column, uint32_t dim, eb_encoding encoding) {
    const uint32_t last_column = column + (vectors - 1) * LANES;
    const int last_lanes = lanes_from(last_column, end_column);
    const bool range_is_apart = eb_is_quantized(encoding) && column + vectors * LANES < dim;
    return (block){.encoding = encoding,
                   .vectors = vectors,
                   .last_lanes = last_lanes,
                   .first_byte = eb_column_bytes(encoding, column),
                   .last_byte = eb_column_bytes(encoding, last_column + last_lanes) - 1 +
                                (range_is_apart ? 0 : eb_range_bytes(encoding)),
                   .range_offset = eb_column_bytes(encoding, dim),
                   .range_is_apart = range_is_apart};
}

EB_INLINE void prefetch_block(eb_found_row row, block b, bool to_first_level) {
    for (size_t at = 0; at < b.vectors * eb_column_bytes(b.encoding, LANES); at += EB_CACHE_LINE)
        prefetch_line(row + b.first_byte + at, to_first_level);
    prefetch_line(row + b.last_byte, to_first_level);
    if (b.range_is_apart)
        prefetch_line(row + b.range_offset + eb_range_bytes(b.encoding) - 1, to_first_level);
}

/* A little at a time, because prefetching a whole chunk's ids at once would stall the processor. */
EB_INLINE void prefetch_later(const eb_found_bags *bags, size_t at, bool weighted) {
    prefetch_line(bags->later_ids.data + at * bags->later_ids.element_bytes, false);
    prefetch_line(bags->later_ids.data + (at + ROWS_PER_BIAS / 2) * bags->later_ids.element_bytes, false);
    if (weighted)
        prefetch_line(bags->later_weights.data + at * bags->later_weights.element_bytes, false);
}

/* The two flags are constants, as are the block's encoding and its count of vectors. */
EB_INLINE void sum_block(const eb_found_bags *given, uint32_t column, block b, bool weighted, bool may_lack_rows) {
    const eb_found_bags bags = *given; /* a copy, which the stores cannot alias */
    const size_t vector_bytes = eb_column_bytes(b.encoding, LANES), out_size = eb_dtype_size(bags.out.dtype);
    const bool is_far = eb_is_far(bags.table);
    const size_t rows_ahead = eb_served_rows_ahead(bags.table, b.vectors * vector_bytes);
    const eb_found_row *soon = bags.rows + (is_far ? NEAR_ROWS_AHEAD : rows_ahead);
    /* A feature's outputs lie a whole sample apart. They are prefetched about as many ids ahead as the rows are. */
    const size_t ids = bags.starts[bags.count] - bags.starts[0];
    const size_t out_ahead = (rows_ahead * bags.count / (ids + bags.count + 1) + 1) * bags.out.stride * out_size;

    for (uint32_t bag = 0; bag < bags.count; bag++) {
        char *out = eb_element(&bags.out, bag, column - bags.first_column);
        eb_prefetch_row((uintptr_t)out + out_ahead, out_size * b.vectors * LANES);
        size_t at = bags.starts[bag], end = bags.starts[bag + 1], count = end - at;
        /* Starting from the first bias gives a bag of one row the bits of that row. */
        float start = 0;
        if (eb_is_quantized(b.encoding) && count == 1 && !weighted && bags.rows[at] > EB_FOUND_UNSEEN)
            start = load_range(bags.rows[at] + b.range_offset, b.encoding).bias;
        vector sums[BLOCK_VECTORS];
        UNROLLED for (int v = 0; v < b.vectors; v++) sums[v] = (vector){0} + start;
        while (at < end) {
            prefetch_later(&bags, at, weighted);
            float biases = -start;
            const size_t stop = end - at > ROWS_PER_BIAS ? at + ROWS_PER_BIAS : end;
            for (; at < stop; at++) {
                if (is_far)
                    prefetch_block(bags.rows[at + rows_ahead], b, false);
                prefetch_block(soon[at], b, true);
                eb_found_row row = bags.rows[at];
                if (may_lack_rows && __builtin_expect(row <= EB_FOUND_UNSEEN, false)) {
                    count--;
                    continue;
                }
                const range of_row = load_range(row + b.range_offset, b.encoding);
                const float scale = weighted ? of_row.scale * bags.weights[at] : of_row.scale;
                biases = weighted ? fmaf(of_row.bias, bags.weights[at], biases) : biases + of_row.bias;
                UNROLLED for (int v = 0; v < b.vectors; v++) {
                    vector stored = load_stored(row + b.first_byte + v * vector_bytes, b.encoding,
                                                v + 1 < b.vectors ? LANES : b.last_lanes);
                    sums[v] = multiply_add(stored, scale, sums[v]);
                }
            }
            if (eb_is_quantized(b.encoding)) {
                UNROLLED for (int v = 0; v < b.vectors; v++) sums[v] += biases;
            }
        }
        UNROLLED for (int v = 0; v < b.vectors; v++) sums[v] = in_column_order(sums[v], b.encoding);
        if (bags.pooling == EB_MEAN && count > 1) {
            UNROLLED for (int v = 0; v < b.vectors; v++) sums[v] /= (float)count;
        }
        store_block(out, bags.out.dtype, b.vectors, b.last_lanes, sums);
    }
}

/* Returns the next column. A quantized row is so little work that it pays to compile the common case apart, in which
 * the block is the whole row and every id has a row. Then each place in the row is a constant, and no load is masked.
 */
EB_INLINE uint32_t sum_vectors(const eb_found_bags *bags, uint32_t column, int vectors, eb_encoding encoding,
                               bool weighted) {
    const uint32_t columns = vectors * LANES;
    if (eb_is_quantized(encoding) && bags->table->dim == columns && bags->end_column - column == columns &&
        !bags->may_lack_rows)
        sum_block(bags, 0, block_at(0, vectors, columns, columns, encoding), weighted, false);
    else
        sum_block(bags, column, block_at(column, vectors, bags->end_column, bags->table->dim, encoding), weighted,
                  true);
    return column + columns;
}

/* Sums the widest block that the columns from `column` on fill, and returns the next column. */
EB_INLINE uint32_t sum_widest(const eb_found_bags *bags, uint32_t column, eb_encoding encoding, bool weighted) {
    const uint32_t left = (bags->end_column - column + LANES - 1) / LANES;
    return left >= 8 && BLOCK_VECTORS == 8 ? sum_vectors(bags, column, BLOCK_VECTORS, encoding, weighted)
           : left >= 4                     ? sum_vectors(bags, column, 4, encoding, weighted)
           : left >= 2                     ? sum_vectors(bags, column, 2, encoding, weighted)
                                           : sum_vectors(bags, column, 1, encoding, weighted);
}

/* Each is a function of its own, because among too many loops GCC no longer gives the innermost their registers. */
#define DEFINE_SUMS(name, encoding)                                                                                    \
    static __attribute__((noinline)) uint32_t name(const eb_found_bags *bags, uint32_t column) {                       \
        return sum_widest(bags, column, encoding, false);                                                              \
    }                                                                                                                  \
    static __attribute__((noinline)) uint32_t weighted_##name(const eb_found_bags *bags, uint32_t column) {            \
        return sum_widest(bags, column, encoding, true);                                                               \
    }
DEFINE_SUMS(sum_f32, EB_AS_F32)
DEFINE_SUMS(sum_f16, EB_AS_F16)
DEFINE_SUMS(sum_bf16, EB_AS_BF16)
DEFINE_SUMS(sum_int8, EB_AS_INT8)
DEFINE_SUMS(sum_int4, EB_AS_INT4)

static void sum_bags(const eb_found_bags *bags) {
    static uint32_t (*const sums[][2])(const eb_found_bags *,
                                       uint32_t) = {[EB_AS_F32] = {sum_f32, weighted_sum_f32},
                                                    [EB_AS_F16] = {sum_f16, weighted_sum_f16},
                                                    [EB_AS_BF16] = {sum_bf16, weighted_sum_bf16},
                                                    [EB_AS_INT8] = {sum_int8, weighted_sum_int8},
                                                    [EB_AS_INT4] = {sum_int4, weighted_sum_int4}};
    for (uint32_t column = bags->first_column; column < bags->end_column;)
        column = sums[bags->table->encoding][bags->weights != NULL](bags, column);
}

#endif
