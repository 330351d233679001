/* Sums rows' gradients and updates the rows in one loop, which gives the bits of `sum` followed by `update`. Those two
 * take turns, the first reading from the caches and the second from memory, and each leaves the other's source idle.
 * Here both kinds of read are always on their way. It serves the rules that keep no state for each element, where the
 * sum is the largest share of the time, and rows whose sums stay in registers. */
#ifndef EMBANK_KERNELS_CPU_ROWS_FUSED_H
#define EMBANK_KERNELS_CPU_ROWS_FUSED_H

#include "kernels/cpu/rows/sum.h"
#include "kernels/cpu/rows/update.h"

#define FUSED_VECTORS (LANES >= 16 ? 16 : 8) /* half of the registers */

/* In the order of sum_of_squares. */
EB_INLINE real square_of(const vector *sums, int vectors) {
    vector partials[PARTIALS] = {0};
    UNROLLED for (int v = 0; v < vectors; v++) {
        vector square = sums[v] * sums[v];
        partials[v % PARTIALS] = v < PARTIALS ? square : partials[v % PARTIALS] + square;
    }
    return sum_partials(partials);
}

/* Returns false, with nothing stored, if a new weight is not finite. Once a row has its rate, both rules are SGD. */
EB_INLINE bool descend(const row_update *row, const column_block *weights, const vector *sums) {
    new_values staged[FUSED_VECTORS];
    vector flaws = compute(row, EB_SGD, weights->dtype, 0, lanes_in(weights, 0), sums[0], &staged[0]);
    UNROLLED for (int v = 1; v < weights->vectors; v++) {
        flaws += compute(row, EB_SGD, weights->dtype, v * LANES, lanes_in(weights, v), sums[v], &staged[v]);
    }
    if (__builtin_expect(has_nan(flaws), 0))
        return false;
    UNROLLED for (int v = 0; v < weights->vectors; v++)
        keep(row, EB_SGD, weights->dtype, v * LANES, lanes_in(weights, v), &staged[v]);
    return true;
}

EB_INLINE eb_spared_rows fuse_rows(const eb_sources *sources, const eb_runs *runs, const eb_table *table,
                                   const uint32_t *rows, eb_dtype dtype, int vectors) {
    const eb_sources targets = {.matrix = eb_weights_of(table), .dim = table->dim, .rows = rows};
    const column_block weights = block_at(&targets, 0, dtype, vectors, PLAIN);
    const column_block gradient = block_at(sources, 0, REAL_DTYPE, vectors, SCALED);
    const uint32_t *starts = runs->starts;
    const size_t count = runs->count, state_stride = table->second ? table->second_stride : 0;
    const size_t ahead = rows_ahead(bytes_of(&weights), CACHED_AHEAD_BYTES);
    const size_t sources_ahead = rows_ahead(bytes_of(&gradient), CACHED_AHEAD_BYTES);
    const bool rescales = runs->factor != 1 || runs->divisors, rowwise = eb_is_rowwise(table->optimizer.rule);
    const uint64_t step_key = eb_step_key(table->key, table->steps + 1);
    real *states = table->second;
    row_update row = begin_rows(table, 1);
    eb_spared_rows spared = {0};

    for (size_t i = starts[0]; i < starts[0] + sources_ahead && i < gradient.listed; i++)
        prefetch_columns(&gradient, i);
    for (size_t run = 0; run < ahead && run < count; run++) {
        prefetch_columns(&weights, run);
        eb_prefetch((uintptr_t)states + rows[run] * state_stride * sizeof(real), 1);
    }
    /* A row's rate takes a long chain of steps, which are taken for LANES rows at once. So the loop updates the row
     * that it summed LANES runs ago, and then puts the next sum in that one's place. */
    vector waiting[LANES * FUSED_VECTORS];
    real squares[LANES] = {0}, old_states[LANES] = {0}, new_states[LANES] = {0}, rates[LANES] = {0};
    for (size_t run = 0; run < count + LANES; run++) {
        const size_t lane = run % LANES;
        if (run >= LANES) {
            if (lane == 0 && rowwise)
                next_rates(&row, table->dim, squares, old_states, new_states, rates);
            const uint32_t target = rows[run - LANES];
            row.weights = weights.base + target * weights.pitch;
            row.rate = rowwise ? rates[lane] : row.constants.lr;
            if (dtype != REAL_DTYPE)
                row.key = eb_noise_key(table, step_key, target);
            if (!descend(&row, &weights, waiting + lane * vectors))
                spared = (eb_spared_rows){spared.count + 1, target};
            else if (rowwise)
                states[target * state_stride] = new_states[lane];
        }
        if (run + ahead < count) {
            prefetch_columns(&weights, run + ahead);
            eb_prefetch((uintptr_t)states + rows[run + ahead] * state_stride * sizeof(real), 1);
        }
        if (run < count) {
            vector sums[FUSED_VECTORS];
            sum_run(&gradient, starts[run], starts[run + 1], sources_ahead, sums);
            if (__builtin_expect(rescales, 0))
                rescale_sums(runs, run, vectors, sums);
            UNROLLED for (int v = 0; v < vectors; v++) waiting[lane * vectors + v] = sums[v];
            if (rowwise) {
                squares[lane] = square_of(sums, vectors);
                old_states[lane] = states[rows[run] * state_stride];
            }
        }
    }
    return spared;
}

/* See DEFINE_SUM. */
#define DEFINE_FUSED(name, dtype)                                                                                      \
    static __attribute__((noinline, unused)) eb_spared_rows name(const eb_sources *sources, const eb_runs *runs,       \
                                                                 const eb_table *table, const uint32_t *rows) {        \
        if (table->dim <= LANES)                                                                                       \
            return fuse_rows(sources, runs, table, rows, dtype, 1);                                                    \
        if (table->dim <= 2 * LANES)                                                                                   \
            return fuse_rows(sources, runs, table, rows, dtype, 2);                                                    \
        if (table->dim <= 4 * LANES)                                                                                   \
            return fuse_rows(sources, runs, table, rows, dtype, 4);                                                    \
        if (table->dim <= 8 * LANES || FUSED_VECTORS == 8)                                                             \
            return fuse_rows(sources, runs, table, rows, dtype, 8);                                                    \
        return fuse_rows(sources, runs, table, rows, dtype, FUSED_VECTORS);                                            \
    }
DEFINE_FUSED(fuse_reals, REAL_DTYPE)
DEFINE_FUSED(fuse_f16, EB_F16)

static bool sum_and_update(const eb_sources *sources, const eb_runs *runs, const eb_table *table, const uint32_t *rows,
                           eb_spared_rows *spared) {
    const eb_rule rule = table->optimizer.rule;
    const uint32_t vectors = (table->dim + LANES - 1) / LANES;
    if (LANES <= 4 || (rule != EB_SGD && rule != EB_ROWWISE_ADAGRAD) || eb_stands_still(rule, table->lr) ||
        table->optimizer.l2_decay != 0 || table->map || table->dtype == EB_BF16 || options_of(sources) == GENERAL ||
        sources->matrix.dtype != REAL_DTYPE || vectors > FUSED_VECTORS || __builtin_popcount(vectors) != 1)
        return false;
    *spared = (table->dtype == REAL_DTYPE ? fuse_reals : fuse_f16)(sources, runs, table, rows);
    return true;
}

#endif
