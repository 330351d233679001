#include "verify.h"

#include "failure.h"
#include "fetch.h"
#include "numbers.h"
#include "reference.h"
#include "json/printable.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLED_FEATURES = 8, SAMPLED_BAGS = 4, SAMPLED_ROWS = 6, MAX_REPORTS = 5 };

typedef struct expected_row {
    int64_t table;
    int64_t row;
    estimate *weights;
    estimate *roots; /* of the second moments */
} expected_row;

/* The gradient of one per-sample weight. */
typedef struct expected_weight {
    int64_t feature, sample, position;
    estimate gradient;
} expected_weight;

typedef struct check {
    const rig *bench;
    expected_row rows[SAMPLED_FEATURES * SAMPLED_ROWS];
    expected_weight weights[SAMPLED_FEATURES * SAMPLED_BAGS];
    int row_count, weight_count;
    int64_t compared;
    int64_t wrong;
} check;

/* `place` and `number` say what was compared, as in "updated row" 7. */
static void compare(check *run, const char *name, const char *place, int64_t number, int64_t column, double found,
                    estimate wanted) {
    run->compared++;
    if (fabs(found - wanted.value) <= wanted.slack || run->wrong++ >= MAX_REPORTS || run->bench->ranks->rank > 0)
        return;
    eb_print(stderr,
             "embank-bench: %s: check failed: \"%s\": %s %" PRId64 ", column %" PRId64
             ", is %.9g, not %.9g within %.2g\n",
             run->bench->load->path, name, place, number, column, found, wanted.value, wanted.slack);
}

static estimate rounded(estimate exact, embank_dtype dtype) {
    return (estimate){exact.value, exact.slack + last_place(dtype, fabs(exact.value) + exact.slack)};
}

/* The ids that make one row of the output. */
typedef struct bag {
    int64_t sample;
    int64_t begin;
    int64_t end;
} bag;

/* The first, the last, the longest and one at random; unpooled, the last id of each. */
static void choose_bags(const rig *bench, int64_t feature, bag *bags) {
    int64_t count = bench->load->bench.batch_size, longest = count / 2;
    const int64_t *starts = bench->first.offsets + feature * count;
    for (int64_t b = 1; b < count; b++)
        if (starts[b + 1] - starts[b] > starts[longest + 1] - starts[longest])
            longest = b;
    int64_t samples[SAMPLED_BAGS] = {0, count - 1, longest, (int64_t)(draw(1, (uint64_t)feature) % (uint64_t)count)};
    for (int i = 0; i < SAMPLED_BAGS; i++) {
        bags[i] = (bag){samples[i], starts[samples[i]], starts[samples[i] + 1]};
        if (!bench->shape.pooled && bags[i].begin < bags[i].end)
            bags[i].begin = bags[i].end - 1;
    }
}

static void check_bag(check *run, const table_reader *reader, int64_t feature, bag chosen) {
    const rig *bench = run->bench;
    if (!bench->shape.pooled && chosen.begin == chosen.end)
        return;
    embank_dtype dtype = bench->output.dtype;
    int64_t dim = reader->table->dim;

    estimate *wanted = allocate(dim, sizeof *wanted);
    void *found = allocate(dim, dtype_bytes(dtype));
    expect_pooled(reader, feature, chosen.begin, chosen.end, wanted);
    fetch_output(bench, feature, locate_output(bench, feature, chosen.sample, chosen.begin), found);
    for (int64_t c = 0; c < dim; c++)
        compare(run, bench->load->features[feature].name, "the output of sample", chosen.sample, c,
                load_real(found, dtype, c), rounded(wanted[c], dtype));
    free(wanted);
    free(found);
}

/* One part of a row, as `dim` values: a row-wise moment is repeated, and one that is not kept is zero. */
static estimate *read_part(const rig *bench, int64_t table, embank_part part, int64_t row) {
    table_part source = part_of(bench->load, table, part);
    int64_t dim = bench->load->tables[table].dim;
    void *stored = allocate(source.columns, dtype_bytes(source.dtype));
    estimate *values = allocate(dim, sizeof *values);
    if (source.columns > 0)
        fetch_rows(bench, source, row, 1, stored);
    for (int64_t c = 0; c < dim && source.columns > 0; c++)
        values[c].value = load_real(stored, source.dtype, c % source.columns);
    free(stored);
    return values;
}

static void expect_row(check *run, const table_reader *reader, int64_t row) {
    for (const expected_row *known = run->rows; known < run->rows + run->row_count; known++)
        if (known->table == reader->index && known->row == row)
            return;
    int64_t dim = reader->table->dim;
    estimate *gradient = allocate(dim, sizeof *gradient);
    int64_t occurrences = reader->table->frozen ? 0 : expect_gradient(reader, row, gradient);
    /* An approximate update of a repeated row depends on the order of its occurrences. */
    if (occurrences >= 0 && (occurrences <= 1 || run->bench->load->optimizer.exact)) {
        expected_row *expected = &run->rows[run->row_count++];
        *expected = (expected_row){reader->index, row, read_part(run->bench, reader->index, EMBANK_WEIGHTS, row),
                                   read_part(run->bench, reader->index, EMBANK_SECOND_MOMENT, row)};
        if (occurrences > 0)
            expect_update(reader, gradient, expected->weights, expected->roots);
        for (int64_t c = 0; c < dim; c++) {
            if (occurrences > 0)
                expected->weights[c] = rounded(expected->weights[c], reader->table->dtype);
            else
                expected->roots[c].value = sqrt(expected->roots[c].value);
        }
    }
    free(gradient);
}

/* The hottest row, a warm one, the coldest (as a rule untouched), and those of the first, middle and last ids. */
static void expect_rows(check *run, const table_reader *reader, int64_t begin, int64_t end) {
    int64_t rows = reader->table->rows;
    int64_t ranks[] = {0, lesser(30, rows - 1), rows - 1}, positions[] = {begin, (begin + end) / 2, end - 1};
    for (int i = 0; i < SAMPLED_ROWS / 2; i++) {
        expect_row(run, reader, row_of_rank(run->bench->load, reader->index, ranks[i]));
        if (begin < end)
            expect_row(run, reader, run->bench->first.indices[positions[i]]);
    }
}

/* After the forward, which may have rescaled rows, and before the backward. */
static void sample_feature(check *run, int64_t feature) {
    const workload *load = run->bench->load;
    const feature_plan *plan = &load->plans[feature];
    if (load->tables[plan->table].rows == 0 || load->tables[plan->table].dim == 0)
        return;
    const int64_t *starts = run->bench->first.offsets + feature * load->bench.batch_size;
    int64_t begin = starts[0], end = starts[load->bench.batch_size];
    bag bags[SAMPLED_BAGS];
    choose_bags(run->bench, feature, bags);
    int64_t rows_wanted = plan->pooling == EMBANK_POOL_MAX ? end - begin : 0;
    for (int i = 0; i < SAMPLED_BAGS; i++)
        rows_wanted += bags[i].end - bags[i].begin;
    table_reader reader = open_table(run->bench, plan->table, rows_wanted);
    for (const bag *chosen = bags; chosen < bags + SAMPLED_BAGS; chosen++) {
        check_bag(run, &reader, feature, *chosen);
        if (load->bench.learned_weights && chosen->begin < chosen->end)
            run->weights[run->weight_count++] =
                (expected_weight){feature, chosen->sample, chosen->end - 1,
                                  expect_weight_gradient(&reader, feature, chosen->sample, chosen->end - 1)};
    }
    expect_rows(run, &reader, begin, end);
    close_table(&reader);
}

static void check_row(check *run, const expected_row *expected) {
    const embank_table_config *table = &run->bench->load->tables[expected->table];
    estimate *weights = read_part(run->bench, expected->table, EMBANK_WEIGHTS, expected->row);
    estimate *moments = read_part(run->bench, expected->table, EMBANK_SECOND_MOMENT, expected->row);
    for (int64_t c = 0; c < table->dim; c++)
        compare(run, table->name, "updated row", expected->row, c, weights[c].value, expected->weights[c]);
    for (int64_t c = 0; c < table->dim && optimizer_of(run->bench->load, expected->table)->kind != EMBANK_SGD; c++)
        compare(run, table->name, "the root of the second moment of row", expected->row, c, sqrt(moments[c].value),
                expected->roots[c]);
    free(weights);
    free(moments);
    free(expected->weights);
    free(expected->roots);
}

int64_t verify_first_step(const rig *bench) {
    check run = {.bench = bench};
    int64_t features = bench->load->config.feature_count, sampled = lesser(features, SAMPLED_FEATURES);
    run_prepare(bench, 0);
    run_training_forward(bench, 0);
    require(embank_check(bench->engine, NULL));
    for (int64_t i = 0; i < sampled; i++)
        sample_feature(&run, sampled == 1 ? 0 : i * (features - 1) / (sampled - 1));
    run_backward(bench, 0);
    require(embank_check(bench->engine, NULL));
    for (int i = 0; i < run.row_count; i++)
        check_row(&run, &run.rows[i]);
    for (const expected_weight *weight = run.weights; weight < run.weights + run.weight_count; weight++)
        compare(&run, bench->load->features[weight->feature].name, "the gradient of the last weight of sample",
                weight->sample, 0, fetch_weight_gradient(bench, weight->feature, weight->sample, weight->position),
                weight->gradient);
    return run.wrong ? -1 : run.compared;
}
