/* One batch: its forward, its ending and its report. */
#include "tests/core/trial.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A batch in engine memory. */
typedef struct staged {
    matrix ids, offsets, weights, weight_gradient, output, gradient;
    embank_batch batch;
} staged;

static matrix stage_integers(trial *t, const int64_t *values, int64_t count, embank_dtype dtype) {
    matrix m = matrix_create(t->device, dtype, count, 1, (spacing){.shift = draw_spacing(t->scenario).shift});
    if (dtype == EMBANK_I64)
        memcpy(m.host, values, m.memory.bytes);
    for (int64_t at = 0; dtype == EMBANK_I32 && at < count; at++)
        matrix_set(&m, at, 0, (double)values[at]);
    matrix_upload(&m);
    return m;
}

static matrix draw_matrix(trial *t, embank_dtype dtype, int64_t rows, int64_t columns) {
    return matrix_create(t->device, dtype, rows, columns, draw_spacing(t->scenario));
}

/* The weights and gradients of ids in no bag stay NaN. */
static staged stage(trial *t, const host_batch *batch) {
    scenario *s = t->scenario;
    const selection *chosen = &s->selections[batch->lookup];
    staged in = {.batch = EMBANK_BATCH_INIT};
    in.ids = stage_integers(t, batch->ids, batch->index_count, batch->index_dtype);
    in.offsets = stage_integers(t, batch->offsets, batch->bag_count + 1, batch->offset_dtype);
    if (batch->weighted) {
        embank_dtype dtype = random_chance(&s->random, 0.6) ? EMBANK_F32 : draw_dtype(s);
        spacing layout = {.shift = draw_spacing(s).shift};
        in.weights = matrix_create(t->device, dtype, batch->index_count, 1, layout);
        for (int64_t at = batch->first; at < batch->last; at++)
            matrix_set(&in.weights, at, 0, draw_value(s) / (s->whole ? 2 : 1));
        matrix_upload(&in.weights);
        if (batch->wants_weight_gradient)
            in.weight_gradient = matrix_create(t->device, dtype, batch->index_count, 1, layout);
    }
    int64_t rows = chosen->pooled ? batch->size : batch->index_count;
    in.output = draw_matrix(t, draw_dtype(s), rows, chosen->width);
    in.gradient = draw_matrix(t, random_chance(&s->random, 0.7) ? in.output.dtype : draw_dtype(s), rows, chosen->width);
    for (int64_t row = chosen->pooled ? 0 : batch->first; row < (chosen->pooled ? rows : batch->last); row++)
        for (int64_t column = 0; column < chosen->width; column++)
            matrix_set(&in.gradient, row, column, draw_value(s));
    matrix_upload(&in.gradient);

    in.batch.batch_size = batch->size;
    in.batch.index_count = batch->index_count;
    in.batch.indices = in.ids.memory.data;
    in.batch.offsets = in.offsets.memory.data;
    in.batch.weights = in.weights.memory.data;
    in.batch.index_dtype = batch->index_dtype;
    in.batch.offset_dtype = batch->offset_dtype;
    in.batch.weight_dtype = in.weights.dtype;
    return in;
}

static void release_input(trial *t, matrix *m) {
    void *now = host_array(m->memory.bytes, 1);
    buffer_read(&m->memory, now);
    if (m->host && memcmp(now, m->host, m->memory.bytes) != 0)
        trial_fail(t, "an input of %ld by %ld %s was changed", m->rows, m->columns, dtype_name(m->dtype));
    free(now);
    matrix_destroy(m);
}

static void unstage(trial *t, staged *in) {
    release_input(t, &in->ids);
    release_input(t, &in->offsets);
    release_input(t, &in->weights);
    release_input(t, &in->gradient);
    matrix_destroy(&in->weight_gradient);
    matrix_destroy(&in->output);
}

/* With no `compute`, all zeros. */
static void expect_matrix(trial *t, const matrix *got, const char *what, const reference_batch *in,
                          void (*compute)(const reference_batch *, interval *)) {
    interval *wanted = host_array(got->rows * got->columns, sizeof *wanted);
    if (compute)
        compute(in, wanted);
    matrix_download(got);
    for (int64_t row = 0; row < got->rows; row++)
        for (int64_t column = 0; column < got->columns; column++)
            trial_expect(t, stored(wanted[row * got->columns + column], got->dtype, false),
                         matrix_get(got, row, column), what, row, column);
    free(wanted);
}

static void expect_report(trial *t, embank_report wanted) {
    bool faulty = wanted.fault != EMBANK_FAULT_NONE;
    if (t->device == EMBANK_DEVICE_CPU && t->reports != faulty)
        trial_fail(t, "%d calls reported a bad batch, not %d", t->reports, faulty);
    embank_report got = EMBANK_REPORT_INIT;
    embank_status status = embank_check(t->engine, &got);
    if (t->reports + (status == EMBANK_BAD_BATCH) != faulty || (status != EMBANK_OK && status != EMBANK_BAD_BATCH))
        trial_fail(t, "after %d reports, embank_check returned %d: %s", t->reports, status, embank_last_error());

    bool located = wanted.fault == EMBANK_FAULT_OFFSET || wanted.fault == EMBANK_FAULT_INDEX;
    if (got.fault != wanted.fault || (faulty && got.value != wanted.value) ||
        (located && (got.feature != wanted.feature || got.sample != wanted.sample)))
        trial_fail(t, "fault %d at feature %ld, sample %ld, value %ld, not %d at %ld, %ld, %ld", got.fault, got.feature,
                   got.sample, got.value, wanted.fault, wanted.feature, wanted.sample, wanted.value);
    int64_t bad = got.bad_batches - t->last_report.bad_batches;
    int64_t skipped = got.skipped_indices - t->last_report.skipped_indices;
    if (bad != located || (wanted.fault != EMBANK_FAULT_OFFSET && skipped != wanted.skipped_indices))
        trial_fail(t, "%ld bad batches and %ld skipped ids, not %d and %ld", bad, skipped, located,
                   wanted.skipped_indices);
    t->last_report = got;
    t->reports = 0;
}

static void run_ending(trial *t, const host_batch *batch, const staged *in, embank_report *report) {
    embank_lookup *lookup = t->lookups[batch->lookup];
    embank_gradients gradients = matrix_as_gradients(&in->gradient);
    gradients.weights = in->weight_gradient.memory.data;
    if (batch->ending == END_UPDATE)
        QUEUE(t, embank_backward(lookup, &gradients, t->stream));
    if (batch->ending == END_GRADIENT)
        trial_write_gradient(t, batch, &gradients);
    if (batch->ending == END_ACCUMULATE) {
        if (trial_reserve(t)) {
            report->fault = EMBANK_FAULT_OVERFLOW;
            report->value = t->reserved;
        }
        QUEUE(t, embank_accumulate(lookup, &gradients, t->stream));
    }
}

void trial_run_batch(trial *t, const host_batch *batch) {
    scenario *s = t->scenario;
    embank_lookup *lookup = t->lookups[batch->lookup];
    staged in = stage(t, batch);
    reference_batch reference = {s, t->tables, batch, batch->weighted ? &in.weights : NULL, &in.gradient};
    embank_report report = reference_validate(&reference);
    bool good = report.fault == EMBANK_FAULT_NONE, renorms = good && s->selections[batch->lookup].has_max_norm;
    bool prepared = random_chance(&s->incidental, 0.4) && !t->captures;
    in.batch.backward_follows = random_chance(&s->incidental, 0.5);
    snprintf(t->where, sizeof t->where, "batch %td%s%s, output %s of stride %ld, gradient %s of stride %ld",
             batch - s->batches, prepared ? ", prepared" : "", in.batch.backward_follows ? ", backward follows" : "",
             dtype_name(in.output.dtype), in.output.stride, dtype_name(in.gradient.dtype), in.gradient.stride);

    /* Unless the reference needs the rescaled rows, nothing waits between the forward and the ending. */
    bool trains = good && batch->ending != END_NOTHING;
    if (trains && !renorms)
        reference_add_gradient(&reference);
    embank_matrix output = matrix_argument(&in.output);
    if (prepared)
        QUEUE(t, embank_prepare(lookup, &in.batch, t->side_stream));
    QUEUE(t, embank_forward(lookup, &in.batch, &output, t->stream));
    if (renorms) {
        reference_count_uses(&reference, true);
        trial_expect_renormed(t);
        if (trains)
            reference_add_gradient(&reference);
    }
    run_ending(t, batch, &in, &report);

    /* test_forward.c checks the NaN that a GPU leaves in such an output. */
    bool spoilt =
        report.fault == EMBANK_FAULT_INDEX && t->device == EMBANK_DEVICE_CUDA && t->forward_only[batch->lookup];
    if (report.fault != EMBANK_FAULT_OFFSET && !spoilt)
        expect_matrix(t, &in.output, "output", &reference, reference_forward);
    if (batch->wants_weight_gradient)
        expect_matrix(t, &in.weight_gradient, "the weights' gradient", &reference,
                      good ? reference_weight_gradient : NULL);
    expect_report(t, report);
    if (batch->ending == END_UPDATE)
        trial_expect_updated(t, 1);
    else
        trial_expect_unchanged(t);
    if (batch->ending != END_ACCUMULATE)
        trial_clear_gradients(t);
    unstage(t, &in);
}
