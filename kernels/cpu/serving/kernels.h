/* Defines the function KERNELS, which returns the row kernels of serving for vectors of LANES floats. */
#ifndef EMBANK_KERNELS_CPU_SERVING_KERNELS_H
#define EMBANK_KERNELS_CPU_SERVING_KERNELS_H

#include "kernels/cpu/serving/sum.h"

#define OUTPUTS_AHEAD 32
#define NARROW_DIM 16 /* a cache line of f32 */

/* Returns whether any id is bad. `dtype` is a constant, and the first loop is written so that the compiler vectorizes
 * it. */
EB_INLINE bool find_numbered(const eb_served_table *given, const void *ids, eb_dtype dtype, uint32_t count,
                             eb_found_row *restrict rows) {
    const eb_served_table table = *given;
    uint64_t most_wide = 0;
    uint32_t most_narrow = 0; /* apart, because a vector holds twice as many */
    for (size_t i = 0; i < count; i++) {
        const uint64_t wide = dtype == EB_I64 ? ((const uint64_t *)ids)[i] : 0;
        const uint32_t narrow = dtype == EB_I64 ? (uint32_t)wide : ((const uint32_t *)ids)[i];
        most_wide = wide > most_wide ? wide : most_wide;
        most_narrow = dtype != EB_I64 && narrow > most_narrow ? narrow : most_narrow;
        rows[i] = (eb_found_row)table.rows + (eb_found_row)narrow * table.pitch;
    }
    if (count == 0 || most_wide + most_narrow < table.row_count)
        return false;
    for (uint32_t i = 0; i < count; i++)
        rows[i] = (uint64_t)eb_load_integer(ids, dtype, i) < table.row_count ? rows[i] : EB_FOUND_NOTHING;
    return true;
}

static void find_keyed(const eb_served_table *table, const void *ids, eb_dtype dtype, uint32_t count,
                       eb_found_row *rows) {
    for (uint32_t i = 0; i < count + EB_LOOKAHEAD; i++) {
        if (i < count)
            __builtin_prefetch(&table->index.buckets[eb_home_bucket(&table->index, eb_load_integer(ids, dtype, i))]);
        if (i >= EB_LOOKAHEAD)
            rows[i - EB_LOOKAHEAD] = eb_find_row(&table->index, eb_load_integer(ids, dtype, i - EB_LOOKAHEAD));
    }
    for (uint32_t i = 0; i < count; i++)
        rows[i] = rows[i] == EB_NO_ROW ? EB_FOUND_UNSEEN : eb_host_row(table, (uint32_t)rows[i]);
}

static eb_misses find(const eb_served_table *table, const eb_served_feature *feature, const eb_batch *batch,
                      uint32_t begin, uint32_t end, eb_found_row *rows) {
    const eb_dtype dtype = batch->index_dtype;
    const void *ids = (const void *)((uintptr_t)batch->indices + (size_t)begin * eb_dtype_size(dtype));
    const uint32_t count = end - begin;
    eb_misses misses = {0};
    if (table->index.buckets)
        find_keyed(table, ids, dtype, count, rows);
    else
        misses.bad = dtype == EB_I64 ? find_numbered(table, ids, EB_I64, count, rows)
                                     : find_numbered(table, ids, EB_I32, count, rows);
    for (uint32_t i = 0; feature->has_padding && i < count; i++) {
        bool left_out = feature->pooling != EB_NONE || rows[i] == EB_FOUND_UNSEEN;
        rows[i] = left_out && eb_load_integer(ids, dtype, i) == feature->padding ? EB_FOUND_NOTHING : rows[i];
        misses.padding |= rows[i] == EB_FOUND_NOTHING;
    }
    for (uint32_t i = 0; table->index.buckets && i < count; i++)
        misses.unseen |= rows[i] == EB_FOUND_UNSEEN;
    return misses;
}

/* An export holds no NaN. */
EB_INLINE void max_bags(const eb_found_bags *bags, eb_encoding encoding) {
    const eb_served_table *table = bags->table;
    for (uint32_t bag = 0; bag < bags->count; bag++) {
        for (uint32_t column = bags->first_column; column < bags->end_column; column += LANES) {
            int lanes = lanes_from(column, bags->end_column);
            vector best = {0};
            bool any = false;
            for (uint32_t at = bags->starts[bag]; at < bags->starts[bag + 1]; at++) {
                if (column == bags->first_column)
                    eb_prefetch_row(bags->rows[at + eb_served_rows_ahead(table, table->pitch)], table->pitch);
                if (bags->rows[at] <= EB_FOUND_UNSEEN)
                    continue;
                vector value = load_values(table, encoding, bags->rows[at], column, lanes);
                best = any ? choose(value > best, value, best) : value;
                any = true;
            }
            store(eb_element(&bags->out, bag, column - bags->first_column), bags->out.dtype, lanes, best);
        }
    }
}

/* `zero` is added to each value: 0 turns -0 into 0 as a sum does, and -0 changes nothing. */
EB_INLINE void copy_as(const eb_served_table *given, const eb_found_row *rows, uint32_t count, eb_matrix out,
                       float zero, eb_encoding encoding) {
    const eb_served_table table = *given;
    const size_t ahead = eb_served_rows_ahead(given, table.pitch), size = eb_dtype_size(out.dtype),
                 out_pitch = out.stride * size;
    char *to = out.data;
    if (table.dim <= NARROW_DIM && out.dtype == EB_F32) { /* the loops below would cost more than such a row does */
        for (size_t i = 0; i < count; i++, to += out_pitch) {
            eb_prefetch(rows[i + ahead], 1);
            eb_prefetch(rows[i + ahead] + table.pitch - 1, 1);
            eb_prefetch((uintptr_t)to + OUTPUTS_AHEAD * out_pitch, 1);
            UNROLLED for (uint32_t column = 0; column < NARROW_DIM; column += LANES) {
                if (column >= table.dim)
                    break;
                const int lanes = lanes_from(column, table.dim);
                store_reals(to + column * sizeof(float), lanes,
                            rows[i] > EB_FOUND_UNSEEN ? load_values(&table, encoding, rows[i], column, lanes) + zero
                                                      : (vector){0});
            }
        }
        return;
    }
    for (uint32_t i = 0; i < count; i++, to += out_pitch) {
        eb_prefetch_row(rows[i + ahead], table.pitch);
        eb_prefetch((uintptr_t)to + OUTPUTS_AHEAD * out_pitch, table.dim * size);
        for (uint32_t column = 0; column < table.dim; column += LANES) {
            int lanes = lanes_from(column, table.dim);
            vector value = {0};
            if (rows[i] > EB_FOUND_UNSEEN)
                value = load_values(&table, encoding, rows[i], column, lanes) + zero;
            store(to + column * size, out.dtype, lanes, value);
        }
    }
}

static __attribute__((noinline)) void copy_adding(const eb_served_table *table, const eb_found_row *rows,
                                                  uint32_t count, const eb_matrix *out, float zero) {
    WITH_ENCODING(table->encoding, copy_as, table, rows, count, *out, zero);
}

static void copy(const eb_served_table *table, const eb_found_row *rows, uint32_t count, const eb_matrix *out) {
    copy_adding(table, rows, count, out, -0.F);
}

/* Such bags need no sum. */
static bool are_single_rows(const eb_found_bags *bags) {
    if (bags->weights || bags->end_column - bags->first_column != bags->table->dim ||
        bags->starts[bags->count] - bags->starts[0] != bags->count)
        return false;
    uint32_t uneven = 0;
    for (size_t bag = 0; bag < bags->count; bag++)
        uneven |= bags->starts[bag + 1] - bags->starts[bag] - 1;
    return uneven == 0;
}

static void pool(const eb_found_bags *bags) {
    if (bags->pooling == EB_MAX)
        WITH_ENCODING(bags->table->encoding, max_bags, bags);
    else if (are_single_rows(bags))
        copy_adding(bags->table, bags->rows + bags->starts[0], bags->count, &bags->out, 0);
    else
        sum_bags(bags);
}

EB_INLINE void draw_row(const eb_unseen *unseen, eb_init init, int64_t id, uint32_t first_column, uint32_t count,
                        float *values) {
    const double value = unseen->value;
    const uint64_t key = unseen->key;
    for (uint32_t column = 0; column < count; column += LANES) {
        vector weight = {0};
        EACH_LANE {
            weight[lane] = (float)eb_initial_weight_of_id(init, value, key, id, first_column + column + lane);
        }
        store_reals(values + column, lanes_from(column, count), weight);
    }
}

static void unseen_row(const eb_served_table *table, int64_t id, uint32_t first_column, uint32_t count, float *values) {
    const eb_unseen unseen = table->unseen;
    if (unseen.init == EB_INIT_UNIFORM)
        draw_row(&unseen, EB_INIT_UNIFORM, id, first_column, count, values);
    else if (unseen.init == EB_INIT_NORMAL)
        draw_row(&unseen, EB_INIT_NORMAL, id, first_column, count, values);
    else
        draw_row(&unseen, EB_INIT_CONSTANT, id, first_column, count, values);
    double factor = eb_unseen_factor(&unseen, id, table->dim);
    for (uint32_t column = 0; column < count && (factor != 1 || unseen.dtype != EB_F32); column++)
        values[column] = eb_as_trained(&unseen, eb_as_trained(&unseen, values[column]) * factor);
}

static void write_row(const float *values, uint32_t count, const eb_matrix *out) {
    for (uint32_t column = 0; column < count; column += LANES) {
        int lanes = lanes_from(column, count);
        store(eb_element(out, 0, column), out->dtype, lanes, load(values + column, EB_F32, lanes));
    }
}

const eb_served_kernels *KERNELS(void) {
    static const eb_served_kernels kernels = {find, pool, copy, unseen_row, write_row};
    return &kernels;
}

#endif
