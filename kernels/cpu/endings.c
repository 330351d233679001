/* Two endings of the backward: the optimizer, and writing the sums out. The third is in pending.c. */
#include "kernels/cpu/backward.h"

static void report_spared(const eb_model *model, uint32_t index, eb_spared_rows spared) {
    if (spared.count == 0)
        return;
#pragma omp critical
    {
        model->counters->not_finite_rows += spared.count;
        if (!model->skip_bad_indices)
            eb_post_fault(model, (eb_fault){.kind = EB_FAULT_NOT_FINITE, .feature = index, .value = spared.last});
    }
}

void eb_update_rows(const eb_model *model, uint32_t index, const eb_row_gradients *gradients, double scale) {
    const eb_table *table = &model->tables[index];
    report_spared(model, index, eb_kernels_for(model, table)->update(table, gradients, scale));
}

static bool sum_and_apply(const eb_backward *backward, uint32_t segment, const eb_sources *sources, const eb_runs *runs,
                          const uint32_t *rows) {
    const eb_workspace *work = &backward->work;
    const eb_table *table = eb_segment_table(work, segment);
    eb_spared_rows spared;
    if (!eb_kernels_for(work->model, table)->sum_and_update(sources, runs, table, rows, &spared))
        return false;
    report_spared(work->model, work->lookup->segments[segment].table, spared);
    return true;
}

static void apply(const eb_backward *backward, uint32_t segment, const eb_row_gradients *sums, uint32_t rank) {
    eb_update_rows(backward->work.model, backward->work.lookup->segments[segment].table, sums, 1);
}

static eb_error update(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, bool exact) {
    if (*lookup->faulted)
        return NULL;
    eb_backward backward = {.work = eb_open_workspace(lookup, batch),
                            .gradient = gradient,
                            .ending = apply,
                            .shortcut = sum_and_apply,
                            .updates = true};
    const eb_workspace *work = &backward.work;
    eb_want_trainable(work);
    if (exact) {
        eb_group_by_row(work, false);
        eb_sum_rows(&backward);
    } else {
        eb_list_occurrences(work);
        eb_pass_occurrences(&backward);
    }
    for (uint32_t segment = 0; segment < lookup->segment_count; segment++)
        eb_segment_table(work, segment)->steps += work->spans[segment].wanted;
    return NULL;
}

eb_error eb_cpu_update(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *stream) {
    return update(lookup, batch, gradient, true);
}

eb_error eb_cpu_update_approximately(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                                     void *stream) {
    return update(lookup, batch, gradient, false);
}

static void write_out(const eb_backward *backward, uint32_t segment, const eb_row_gradients *sums, uint32_t rank) {
    const eb_gradient_target *target = backward->work.spans[segment].target;
    const eb_table *table = eb_segment_table(&backward->work, segment);
    for (uint32_t i = 0; i < sums->count; i++) {
        if (target->rows)
            target->rows[rank + i] = sums->rows[i];
        eb_sources sum = eb_one_source(eb_corner(&sums->values, i, 0), table->dim);
        eb_matrix out = eb_corner(&target->values, target->rows ? rank + i : sums->rows[i], 0);
        eb_kernels_for(backward->work.model, table)->copy(&sum, 1, &out);
    }
}

static void zero_dense(const eb_model *model, const eb_table *table, const eb_matrix *values) {
#pragma omp parallel for num_threads(eb_threads_for(model, (uint64_t)table->rows * table->dim))
    for (uint32_t row = 0; row < table->rows; row += EB_CHUNK)
        eb_zero_rows(values, row, eb_lesser(row + EB_CHUNK, table->rows), table->dim);
}

eb_error eb_cpu_write_gradient(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                               const eb_gradient_target *host_targets, uint32_t target_count, void *stream) {
    eb_backward backward = {.work = eb_open_workspace(lookup, batch), .gradient = gradient, .ending = write_out};
    const eb_workspace *work = &backward.work;
    for (uint32_t segment = 0; segment < lookup->segment_count; segment++)
        work->spans[segment].wanted = false;
    bool any_rows = false;
    for (const eb_gradient_target *target = host_targets; target < host_targets + target_count; target++) {
        const eb_table *table = eb_segment_table(work, target->segment);
        work->spans[target->segment].wanted = !table->frozen && !*lookup->faulted;
        work->spans[target->segment].target = target;
        any_rows |= target->rows != NULL;
        if (!target->rows)
            zero_dense(lookup->model, table, &target->values);
    }
    eb_group_by_row(work, false);
    if (any_rows)
        eb_count_rows(work);
    eb_sum_rows(&backward);
    for (const eb_gradient_target *target = host_targets; target < host_targets + target_count; target++)
        if (target->rows)
            *target->count = work->spans[target->segment + 1].rows_before - work->spans[target->segment].rows_before;
    return NULL;
}
