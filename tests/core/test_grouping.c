/* Rows too many, and too crowded, for the random cases to meet. */
#include "tests/core/rig.h"

#include <stdlib.h>

/* Rows of no columns take no memory, and the list of distinct rows shows the sort's result. */
static void assert_grouped(embank_device device, int64_t distinct) {
    const int64_t gap = (EMBANK_MAX_ROWS - 1) / (distinct - 1), count = 2 * distinct;
    double *ids = host_array(count, sizeof *ids);
    for (int64_t i = 0; i < count; i++)
        ids[i] = (double)(i * 7 % distinct * gap);
    rig r;
    rig_init(&r, device, 1);
    r.tables[0].rows = EMBANK_MAX_ROWS;
    r.tables[0].dim = 0;
    r.tables[0].init = EMBANK_INIT_CONSTANT;
    r.limits.max_indices = count;
    rig_start(&r);
    rig_load(&r, (numbers){count, ids}, NUMBERS(0, (double)count), NOTHING);
    matrix rows = matrix_create(device, EMBANK_I64, count, 1, (spacing){0});
    matrix found = matrix_create(device, EMBANK_I64, 1, 1, (spacing){0});
    embank_table_gradient request = {
        .size = sizeof request, .rows = rows.memory.data, .count = found.memory.data, .capacity = count};
    embank_gradient_output output = {sizeof output, &request, 1, sizeof request};
    embank_gradients gradients = rig_gradients(&r);
    ASSERT_OK(rig_forward(&r));
    ASSERT_OK(embank_gradient(r.lookup, &gradients, &output, r.stream));

    assert_matrix(&found, NUMBERS((double)distinct));
    matrix_download(&rows);
    for (int64_t i = 0; i < distinct; i++)
        cr_assert_eq((int64_t)matrix_get(&rows, i, 0), i * gap, "place %ld of %ld", i, distinct);
    matrix_destroy(&rows);
    matrix_destroy(&found);
    rig_stop(&r);
    free(ids);
}

BACKEND_TEST(grouping, sorts_on_every_bit_of_the_largest_table) {
    assert_grouped(device, 100);
    assert_grouped(device, 10000);
}

typedef struct crowd {
    int64_t rows, dim, features, bags; /* the features share the table, and each bag holds one id */
    int64_t hot_rows, hot_in_eight;    /* so many of every eight ids go to so many rows */
    enum { PLAIN, WEIGHTED, F64 } kind;
} crowd;

/* One step from zeros. Returns the weights, and adds to `wanted` what they should be. */
static double *train_crowd(embank_device device, crowd given, int64_t unused_ids, bool whole_gradient, double *wanted) {
    const int64_t count = given.features * given.bags, size = count + unused_ids;
    rig r;
    rig_init(&r, device, 1);
    r.tables[0].rows = given.rows;
    r.tables[0].dim = given.dim;
    r.tables[0].init = EMBANK_INIT_CONSTANT;
    r.tables[0].dtype = r.value_dtype = given.kind == F64 ? EMBANK_F64 : EMBANK_F32;
    r.config.feature_count = given.features;
    for (int64_t feature = 0; feature < given.features; feature++)
        r.features[feature].table = r.tables[0].name;
    r.limits.max_batch_size = given.bags;
    r.limits.max_indices = size;
    rig_start(&r);
    rng random = {7};
    double *ids = host_array(size, sizeof *ids), *offsets = host_array(count + 1, sizeof *offsets);
    double *factors = host_array(size, sizeof *factors);
    for (int64_t at = 0; at < count; at++) {
        factors[at] = given.kind == WEIGHTED ? (double)(at % 3 + 1) : 1;
        bool hot = random_between(&random, 0, 7) < given.hot_in_eight;
        int64_t drawn = random_between(&random, 0, (hot ? given.hot_rows : given.rows) - 1);
        ids[at] = (double)(hot ? drawn * (given.rows - 1) / (given.hot_rows > 1 ? given.hot_rows - 1 : 1) : drawn);
        offsets[at + 1] = (double)at + 1;
    }
    rig_load(&r, (numbers){size, ids}, (numbers){count + 1, offsets},
             given.kind == WEIGHTED ? (numbers){size, factors} : NOTHING);
    for (int64_t at = 0; at < count * given.dim; at++) {
        int64_t bag = at / given.dim, column = at % given.dim;
        double value = whole_gradient ? (double)random_between(&random, -9, 9) : random_fraction(&random);
        matrix_set(&r.gradient, bag % given.bags, bag / given.bags * given.dim + column, value);
        wanted[(int64_t)ids[bag] * given.dim + column] -= factors[bag] * value;
    }
    matrix_upload(&r.gradient);
    rig_train(&r);
    double *weights = rig_read(&r, 0, EMBANK_WEIGHTS, NULL);
    rig_stop(&r);
    free(ids);
    free(offsets);
    free(factors);
    return weights;
}

static const crowd crowds[] = {
    /* On CUDA one block sorts up to 8,192 occurrences, and a hot row runs through many tiles of sums. */
    {5000, 4, 1, 8192, 1, 8, PLAIN},
    {5000, 4, 1, 8193, 1, 8, PLAIN},
    {5000, 3, 1, 65536, 1, 4, PLAIN},
    {5000, 4, 1, 65537, 1, 4, PLAIN},
    {5000, 8, 1, 60000, 5, 7, PLAIN},
    {3, 16, 1, 40000, 1, 0, PLAIN},
    {5000, 4, 3, 2730, 1, 8, PLAIN},
    {5000, 1, 6, 10001, 3, 6, PLAIN},
    {900, 40, 1, 20000, 2, 7, PLAIN},
    {900, 100, 2, 4500, 1, 8, PLAIN},
    /* More tiles than the device holds blocks, so that a block takes several. */
    {300, 1028, 1, 18000, 2, 4, PLAIN},
    {9000, 4, 2, 300000, 2, 2, PLAIN},
    /* Enough tiles that hot rows' heads are folded, in chains of about one window and of many. */
    {900, 132, 1, 80000, 19, 7, PLAIN},
    {900, 64, 1, 260000, 3, 7, PLAIN},
    {300, 2052, 1, 11000, 2, 7, PLAIN},
    {900, 3, 1, 60000, 53, 7, F64},
    {900, 6, 2, 30000, 1, 8, F64},
    /* Gradients so large that the tiles are ordered by sample, with each way of finding a weighted id's bag. */
    {900, 260, 1, 30000, 3, 6, WEIGHTED},
    {900, 258, 2, 20000, 3, 6, WEIGHTED},
};

BACKEND_TEST(grouping, crowded_rows_get_every_occurrence) {
    for (int64_t i = 0; i < COUNT_OF(crowds); i++) {
        crowd given = crowds[i];
        double *wanted = host_array(given.rows * given.dim, sizeof *wanted);
        double *got = train_crowd(device, given, 0, true, wanted);
        for (int64_t at = 0; at < given.rows * given.dim; at++)
            if (got[at] != wanted[at])
                cr_assert_fail("crowd %ld, row %ld: %g, not %g", i, at / given.dim, got[at], wanted[at]);
        free(wanted);
        free(got);
    }
}

BACKEND_TEST(grouping, the_size_of_the_id_buffer_changes_no_bit) {
    for (int64_t i = 0; i < COUNT_OF(crowds); i++) {
        crowd given = crowds[i];
        double *unused = host_array(given.rows * given.dim, sizeof *unused);
        double *tight = train_crowd(device, given, 0, false, unused);
        double *roomy = train_crowd(device, given, 100000, false, unused);
        cr_assert_arr_eq(tight, roomy, given.rows * given.dim * sizeof *tight, "crowd %ld", i);
        free(unused);
        free(tight);
        free(roomy);
    }
}
