/* Defines the function KERNELS, which returns the row kernels for vectors of LANES reals of REAL_BITS bits. */
#ifndef EMBANK_KERNELS_CPU_ROWS_KERNELS_H
#define EMBANK_KERNELS_CPU_ROWS_KERNELS_H

#include "kernels/cpu/rows/check.h"
#include "kernels/cpu/rows/fused.h"

EB_INLINE void prefetch_source(const eb_sources *sources, size_t i) {
    size_t size = eb_dtype_size(sources->matrix.dtype), bytes = sources->dim * size;
    if (i < sources->listed)
        eb_prefetch((uintptr_t)sources->matrix.data + sources->rows[i] * (sources->matrix.stride * size), bytes);
}

/* Prefetches the first sources from `begin`, and returns how many: a loop keeps that far ahead. */
EB_INLINE size_t start_prefetching(const eb_sources *sources, size_t begin) {
    size_t ahead =
        sources->listed ? rows_ahead((size_t)sources->dim * eb_dtype_size(sources->matrix.dtype), AHEAD_BYTES) : 0;
    for (size_t i = begin; i < begin + ahead && i < sources->listed; i++)
        prefetch_source(sources, i);
    return ahead;
}

static void max(const eb_sources *from, const eb_runs *runs) {
    const eb_sources sources = *from;
    const size_t ahead = start_prefetching(&sources, runs->starts[0]);
    for (uint32_t run = 0; run < runs->count; run++) {
        for (uint32_t column = 0; column < sources.dim; column += LANES) {
            int count = lanes_from(column, sources.dim);
            vector best = {0};
            mask winner = (mask){0} - 1;
            for (uint32_t i = runs->starts[run]; i < runs->starts[run + 1]; i++) {
                if (column == 0)
                    prefetch_source(&sources, i + ahead);
                if (sources.rows[i] & EB_SKIPPED)
                    continue;
                eb_matrix row = eb_source_row(&sources, sources.rows[i]);
                vector value = load(eb_element(&row, 0, column), row.dtype, count);
                mask wins = (winner < 0) | (~(value <= best) & (best == best)); // NOLINT(misc-redundant-expression)
                best = choose(wins, value, best);
                winner = (wins & (real_mask)i) | (~wins & winner);
            }
            store(eb_element(&runs->out, run, column), runs->out.dtype, count, best);
            if (runs->winners) {
                words narrow = __builtin_convertvector(winner, words);
                memcpy(runs->winners + run * runs->winner_stride + column, &narrow, sizeof narrow);
            }
        }
    }
}

static void copy(const eb_sources *from, uint32_t count, const eb_matrix *to) {
    const eb_sources sources = *from;
    const eb_matrix out = *to;
    const size_t ahead = start_prefetching(&sources, 0);
    for (uint32_t i = 0; i < count; i++) {
        prefetch_source(&sources, i + ahead);
        uint32_t row = sources.rows[i];
        eb_matrix source = row == EB_NO_ROW ? sources.matrix : eb_source_row(&sources, row & ~EB_SKIPPED);
        for (uint32_t column = 0; column < sources.dim; column += LANES) {
            int lanes = lanes_from(column, sources.dim);
            vector value = {0};
            if (row != EB_NO_ROW)
                value = load(eb_element(&source, 0, column), source.dtype, lanes);
            store(eb_element(&out, i, column), out.dtype, lanes, value);
        }
    }
}

static void add(void *total, const void *addend, uint32_t dim) {
    for (uint32_t column = 0; column < dim; column += LANES) {
        int count = lanes_from(column, dim);
        real *sums = (real *)total + column;
        store_reals(sums, count,
                    load(sums, REAL_DTYPE, count) + load((const real *)addend + column, REAL_DTYPE, count));
    }
}

static double dot(const eb_sources *sources, uint32_t row, const void *gradient, eb_dtype dtype, double limit) {
    eb_matrix weights = eb_source_row(sources, row);
    vector partials[PARTIALS] = {0};
    for (uint32_t column = 0; column < sources->dim; column += LANES) {
        int count = lanes_from(column, sources->dim);
        vector incoming = load((const char *)gradient + (size_t)column * eb_dtype_size(dtype), dtype, count);
        partials[column / LANES % PARTIALS] +=
            load(eb_element(&weights, 0, column), weights.dtype, count) * clamp(incoming, (real)limit);
    }
    return sum_partials(partials);
}

EB_INLINE void initialize_as(const eb_table *table, void *out, eb_init init, double value, uint64_t key, uint32_t row) {
    eb_matrix weights = {out, 0, table->dtype};
    uint32_t first_column = table->first_column;
    for (uint32_t column = 0; column < table->dim; column += LANES) {
        vector weight = {0};
        EACH_LANE {
            weight[lane] = (real)eb_initial_weight(init, value, key, row, first_column + column + lane);
        }
        store(eb_element(&weights, 0, column), table->dtype, lanes_from(column, table->dim), weight);
    }
}

static void initialize(const eb_table *table, void *out, eb_init init, double value, uint64_t key, uint32_t row) {
    if (init == EB_INIT_UNIFORM)
        initialize_as(table, out, EB_INIT_UNIFORM, value, key, row);
    else if (init == EB_INIT_NORMAL)
        initialize_as(table, out, EB_INIT_NORMAL, value, key, row);
    else
        initialize_as(table, out, EB_INIT_CONSTANT, value, key, row);
}

const eb_row_kernels *KERNELS(void) {
    static const eb_row_kernels kernels = {check_offsets, check_ids,      sum,       max, copy, add, dot,
                                           update,        sum_and_update, initialize};
    return &kernels;
}

#endif
