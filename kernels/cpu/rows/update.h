/* Applies the rules of optim/ to rows, a vector at a time. A row's new weights and state are computed into a buffer,
 * and stored only if all of them are finite. */
#ifndef EMBANK_KERNELS_CPU_ROWS_UPDATE_H
#define EMBANK_KERNELS_CPU_ROWS_UPDATE_H

#include "kernels/cpu/rows/vector.h"

#define UPDATE_AHEAD 24
/* The buffer's columns. A wider row is computed twice: once to test it, and once to store it. */
#define STAGED_COLUMNS 512

typedef struct row_update {
    TYPED(eb_update) constants;
    real scale, rate;
    bool decays, stochastic;
    uint32_t key, first_column;
    char *weights;
    real *first, *second;
    const real *gradient;
} row_update;

typedef struct new_values {
    vector weight, first, second;
} new_values;

EB_INLINE row_update begin_rows(const eb_table *table, double scale) {
    return (row_update){.constants = TYPED(eb_begin_update)(&table->optimizer, table->lr, table->steps + 1),
                        .scale = (real)scale,
                        .decays = table->optimizer.l2_decay != 0,
                        .stochastic = table->optimizer.stochastic_rounding,
                        .first_column = table->first_column};
}

EB_INLINE void store_stochastically(void *to, eb_dtype dtype, int count, vector value, uint32_t key, uint32_t column) {
    words halves = {0};
    if (dtype == EB_F16) {
        EACH_LANE {
            value[lane] = eb_dither_f16((float)value[lane], eb_noise(key, column + lane));
        }
        store_f16(to, count, value, true);
    } else {
        EACH_LANE {
            halves[lane] = eb_round_bf16((float)value[lane], eb_noise(key, column + lane));
        }
        store_halves(to, count, halves);
    }
}

EB_INLINE vector gradient_at(const row_update *row, eb_dtype dtype, uint32_t column, int count) {
    vector gradient = load(row->gradient + column, REAL_DTYPE, count) * row->scale;
    if (row->decays) {
        vector weight = load(row->weights + (size_t)column * eb_dtype_size(dtype), dtype, count);
        EACH_LANE {
            gradient[lane] = TYPED(eb_decayed_gradient)(&row->constants, gradient[lane], weight[lane]);
        }
    }
    return gradient;
}

EB_INLINE real sum_of_squares(const row_update *row, eb_dtype dtype, uint32_t dim) {
    vector partials[PARTIALS] = {0};
    uint32_t block = 0;
    for (; block + EB_MAX_LANES <= dim; block += EB_MAX_LANES) {
        UNROLLED for (uint32_t p = 0; p < PARTIALS; p++) {
            vector gradient = gradient_at(row, dtype, block + p * LANES, LANES);
            partials[p] += gradient * gradient;
        }
    }
    UNROLLED for (uint32_t p = 0; p < PARTIALS; p++) {
        uint32_t column = block + p * LANES;
        if (column < dim) {
            vector gradient = gradient_at(row, dtype, column, lanes_from(column, dim));
            partials[p] += gradient * gradient;
        }
    }
    return sum_partials(partials);
}

/* Returns zeros, with a NaN in each lane where a new value is not finite. */
EB_INLINE vector compute(const row_update *row, eb_rule rule, eb_dtype dtype, uint32_t column, int count,
                         vector gradient, new_values *out) {
    const TYPED(eb_update) *constants = &row->constants;
    vector rate = row->rate - (vector){0};
    vector weight = load(row->weights + (size_t)column * eb_dtype_size(dtype), dtype, count);
    vector first = eb_has_first(rule) ? load(row->first + column, REAL_DTYPE, count) : gradient, second = {0};
    if (eb_has_second_per_element(rule))
        second = load(row->second + column, REAL_DTYPE, count);
    if (rule == EB_FTRL) {
        EACH_LANE {
            real linear = first[lane], squares = second[lane];
            weight[lane] = TYPED(eb_next_ftrl)(constants, weight[lane], gradient[lane], &linear, &squares);
            first[lane] = linear;
            second[lane] = squares;
        }
    } else {
        if (eb_has_second_per_element(rule)) {
            EACH_LANE {
                second[lane] = TYPED(eb_next_second)(constants, second[lane], gradient[lane] * gradient[lane]);
                rate[lane] = TYPED(eb_rate)(constants, second[lane]);
            }
        }
        if (eb_has_first(rule)) {
            EACH_LANE {
                first[lane] = TYPED(eb_next_first)(constants, first[lane], gradient[lane]);
            }
        }
        EACH_LANE {
            weight[lane] = TYPED(eb_next_weight)(constants, weight[lane], first[lane], rate[lane]);
        }
    }
    vector flaws = weight * 0;
    out->weight = weight;
    if (eb_has_first(rule)) {
        out->first = first;
        flaws += first * 0;
    }
    if (eb_has_second_per_element(rule)) {
        out->second = second;
        flaws += second * 0;
    }
    return flaws;
}

EB_INLINE void keep(const row_update *row, eb_rule rule, eb_dtype dtype, uint32_t column, int count,
                    const new_values *values) {
    if (eb_has_first(rule))
        store_reals(row->first + column, count, values->first);
    if (eb_has_second_per_element(rule))
        store_reals(row->second + column, count, values->second);
    char *weights = row->weights + (size_t)column * eb_dtype_size(dtype);
    if (dtype == REAL_DTYPE)
        store_reals(weights, count, values->weight);
    else if (row->stochastic)
        store_stochastically(weights, dtype, count, clamp(values->weight, eb_largest_half(dtype)), row->key,
                             row->first_column + column);
    else
        store(weights, dtype, count, clamp(values->weight, eb_largest_half(dtype)));
}

/* Returns false, with nothing stored, if a new value is not finite. */
EB_INLINE bool update_row(const row_update *row, eb_rule rule, eb_dtype dtype, uint32_t dim) {
    new_values staged[STAGED_COLUMNS / LANES];
    for (int storing = dim <= STAGED_COLUMNS; storing < 2; storing++) {
        for (uint32_t begin = 0; begin < dim; begin += STAGED_COLUMNS) {
            const uint32_t columns = dim - begin < STAGED_COLUMNS ? dim - begin : STAGED_COLUMNS;
            const uint32_t whole = columns / LANES, last = begin + whole * LANES;
            const int rest = (int)(columns % LANES);
            vector flaws = {0};
            for (uint32_t v = 0, column = begin; v < whole; v++, column += LANES)
                flaws += compute(row, rule, dtype, column, LANES, gradient_at(row, dtype, column, LANES), &staged[v]);
            if (rest)
                flaws += compute(row, rule, dtype, last, rest, gradient_at(row, dtype, last, rest), &staged[whole]);
            if (has_nan(flaws))
                return false;
            for (uint32_t v = 0; storing && v < whole; v++)
                keep(row, rule, dtype, begin + v * LANES, LANES, &staged[v]);
            if (storing && rest)
                keep(row, rule, dtype, last, rest, &staged[whole]);
        }
    }
    return true;
}

EB_INLINE void prefetch_row(const eb_table *table, eb_rule rule, eb_dtype dtype, uint32_t row) {
    size_t size = eb_dtype_size(dtype), state_bytes = table->dim * sizeof(real);
    uintptr_t weights = (uintptr_t)table->weights + row * table->stride * size;
    eb_prefetch(weights - weights % EB_CACHE_LINE, table->dim * size + weights % EB_CACHE_LINE);
    if (eb_has_first(rule))
        eb_prefetch((uintptr_t)((real *)table->first + row * table->first_stride), state_bytes);
    if (rule != EB_SGD)
        eb_prefetch((uintptr_t)((real *)table->second + row * table->second_stride),
                    eb_is_rowwise(rule) ? 1 : state_bytes);
}

/* Returns the row's place. */
EB_INLINE int64_t point_at(row_update *row, const eb_table *table, eb_dtype dtype, const eb_row_gradients *list,
                           uint32_t i) {
    int64_t place = eb_row_place(table, list->rows[i]);
    row->weights = (char *)table->weights + place * table->stride * eb_dtype_size(dtype);
    row->gradient = (const real *)list->values.data + i * list->values.stride;
    return place;
}

EB_INLINE real *row_state(const eb_table *table, uint32_t row) {
    return (real *)table->second + row * table->second_stride;
}

/* Computes the new row-wise state of LANES rows from the sums of their gradients' squares, and their rates: one square
 * root serves them all. A state that is not finite gives a rate of NaN, which fails its row. */
EB_INLINE void next_rates(const row_update *row, uint32_t dim, const real *squares, const real *old_states,
                          real *new_states, real *rates) {
    EACH_LANE {
        new_states[lane] = TYPED(eb_next_second)(&row->constants, old_states[lane], squares[lane] / (real)dim);
        rates[lane] = TYPED(eb_rate)(&row->constants, new_states[lane]) + new_states[lane] * 0;
    }
}

EB_INLINE void rowwise_rates(row_update *row, const eb_table *table, eb_dtype dtype, const eb_row_gradients *list,
                             uint32_t first, uint32_t count, real *new_states, real *rates) {
    real squares[LANES] = {0}, old_states[LANES] = {0};
    for (uint32_t i = 0; i < count; i++) {
        point_at(row, table, dtype, list, first + i);
        squares[i] = sum_of_squares(row, dtype, table->dim);
        old_states[i] = *row_state(table, list->rows[first + i]);
    }
    next_rates(row, table->dim, squares, old_states, new_states, rates);
}

EB_INLINE eb_spared_rows update_rows(const eb_table *original, const eb_row_gradients *gradients, double scale,
                                     eb_rule rule, eb_dtype dtype) {
    const eb_table table = *original; /* copies, which the stores cannot alias */
    const eb_row_gradients list = *gradients;
    const uint64_t step_key = eb_step_key(table.key, table.steps + 1);
    row_update row = begin_rows(&table, scale);
    /* A row's rate depends on its state, which an earlier occurrence of the row may be about to change. */
    const uint32_t together = list.may_repeat ? 1 : LANES;
    eb_spared_rows spared = {0};

    for (uint32_t i = 0; i < UPDATE_AHEAD && i < list.count; i++)
        prefetch_row(&table, rule, dtype, list.rows[i]);
    for (uint32_t first = 0; first < list.count; first += together) {
        const uint32_t count = list.count - first < together ? list.count - first : together;
        real seconds[LANES], rates[LANES];
        if (eb_is_rowwise(rule))
            rowwise_rates(&row, &table, dtype, &list, first, count, seconds, rates);
        for (uint32_t i = first; i < first + count; i++) {
            if (i + UPDATE_AHEAD < list.listed)
                prefetch_row(&table, rule, dtype, list.rows[i + UPDATE_AHEAD]);
            int64_t place = point_at(&row, &table, dtype, &list, i);
            eb_prefetch((uintptr_t)row.gradient + UPDATE_AHEAD * list.values.stride * sizeof(real),
                        table.dim * sizeof(real));
            row.rate = eb_is_rowwise(rule) ? rates[i - first] : row.constants.lr;
            row.key = eb_noise_key(&table, step_key, list.rows[i]);
            if (eb_has_first(rule))
                row.first = (real *)table.first + place * table.first_stride;
            if (eb_has_second_per_element(rule))
                row.second = (real *)table.second + place * table.second_stride;
            if (!update_row(&row, rule, dtype, table.dim))
                spared = (eb_spared_rows){spared.count + 1, list.rows[i]};
            else if (eb_is_rowwise(rule))
                *row_state(&table, list.rows[i]) = seconds[i - first];
        }
    }
    return spared;
}

/* The rules without per-element state do so little to each element that testing for the others would show. */
EB_INLINE eb_spared_rows update_as(const eb_table *table, const eb_row_gradients *gradients, double scale,
                                   eb_dtype dtype) {
    const eb_rule rule = table->optimizer.rule;
    if (rule == EB_SGD && LANES > 4)
        return update_rows(table, gradients, scale, EB_SGD, dtype);
    if (rule == EB_ROWWISE_ADAGRAD && LANES > 4)
        return update_rows(table, gradients, scale, EB_ROWWISE_ADAGRAD, dtype);
    return update_rows(table, gradients, scale, rule, dtype);
}

static eb_spared_rows update(const eb_table *table, const eb_row_gradients *gradients, double scale) {
    if (table->dim == 0 || eb_stands_still(table->optimizer.rule, table->lr))
        return (eb_spared_rows){0};
    if (table->dtype == REAL_DTYPE || REAL_BITS == 64)
        return update_as(table, gradients, scale, REAL_DTYPE);
    return table->dtype == EB_F16 ? update_as(table, gradients, scale, EB_F16)
                                  : update_as(table, gradients, scale, EB_BF16);
}

#endif
