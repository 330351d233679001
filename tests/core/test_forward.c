/* Bags with known outputs. */
#include "tests/core/rig.h"

#include <stdlib.h>

static void start_pooling(rig *r, embank_device device, embank_pooling pooling) {
    rig_init(r, device, 1);
    r->features[0].pooling = pooling;
    rig_start(r);
}

BACKEND_TEST(forward, empty_bags_under_mean) {
    rig r;
    start_pooling(&r, device, EMBANK_POOL_MEAN);
    rig_load(&r, NUMBERS(0, 1, 2, 3, 4), NUMBERS(0, 1, 1, 3, 5, 5), NOTHING);
    rig_train(&r);
    assert_matrix(&r.output, NUMBERS(1, 0, 2.5, 4.5, 0));
    assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(0, 1.5, 2.5, 3.5, 4.5, 6, 7, 8));
    rig_stop(&r);
}

BACKEND_TEST(forward, nothing_to_do) {
    for (embank_pooling pooling = EMBANK_POOL_SUM; pooling <= EMBANK_POOL_MAX; pooling++) {
        rig r;
        start_pooling(&r, device, pooling);
        rig_load(&r, NOTHING, NUMBERS(0, 0), NOTHING);
        r.batch.indices = NULL;
        rig_train(&r);
        assert_matrix(&r.output, NUMBERS(0));
        rig_load(&r, NOTHING, NUMBERS(0), NOTHING);
        rig_train(&r);
        assert_part(&r, 0, EMBANK_WEIGHTS, FIRST_WEIGHTS);
        rig_stop(&r);
    }
}

BACKEND_TEST(forward, ids_past_the_last_offset) {
    const double outputs[] = {3, 1.5, 2}, first_rows[] = {0, 0.5, 1}, second_rows[] = {1, 1.5, 1};
    for (embank_pooling pooling = EMBANK_POOL_SUM; pooling <= EMBANK_POOL_MAX; pooling++) {
        rig r;
        start_pooling(&r, device, pooling);
        rig_load(&r, NUMBERS(0, 1, 2), NUMBERS(0, 2), NOTHING);
        rig_train(&r);
        assert_matrix(&r.output, NUMBERS(outputs[pooling]));
        assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(first_rows[pooling], second_rows[pooling], 3, 4, 5, 6, 7, 8));
        rig_stop(&r);
    }
}

BACKEND_TEST(forward, sums_of_16_bit_values_are_wide) {
    enum { IDS = 4096 };
    static const double ids[IDS];
    for (embank_dtype dtype = EMBANK_F16; dtype <= EMBANK_BF16; dtype++) {
        rig r;
        rig_init(&r, device, 1);
        r.tables[0].dtype = r.value_dtype = dtype;
        r.limits.max_indices = IDS;
        r.optimizer.lr = 0.5 / IDS;
        rig_start(&r);
        rig_load(&r, (numbers){IDS, ids}, NUMBERS(0, IDS), NOTHING);
        rig_train(&r);
        assert_matrix(&r.output, NUMBERS(IDS));
        assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(0.5, 2, 3, 4, 5, 6, 7, 8));
        rig_stop(&r);
    }
}

BACKEND_TEST(forward, odd_dims_in_one_call) {
    const int64_t dims[RIG_TABLES] = {1, 2, 3, 10, 128, 2052};
    rig r;
    rig_init(&r, device, RIG_TABLES);
    for (int t = 0; t < RIG_TABLES; t++)
        r.tables[t].dim = dims[t];
    rig_start(&r);
    rig_load(&r, NUMBERS(0, 7, 1, 7, 2, 7, 3, 7, 4, 7, 5, 7), NUMBERS(0, 2, 4, 6, 8, 10, 12), NOTHING);
    rig_train(&r);
    matrix_download(&r.output);
    for (int64_t t = 0, column = 0; t < RIG_TABLES; t++) {
        for (int64_t end = column + dims[t]; column < end; column++)
            cr_assert_eq(matrix_get(&r.output, 0, column), t + 9, "column %ld", column);
        double rows[] = {1, 2, 3, 4, 5, 6, 7, 7};
        rows[t]--;
        assert_part(&r, t, EMBANK_WEIGHTS, (numbers){8, rows});
    }
    rig_stop(&r);
}

BACKEND_TEST(forward, nan_wins_the_max_wherever_it_stands) {
    rig r;
    start_pooling(&r, device, EMBANK_POOL_MAX);
    const float nans[] = {NAN, NAN, NAN, NAN};
    ASSERT_OK(embank_write_rows(r.engine, 0, EMBANK_WEIGHTS, 3, 1, nans));
    rig_load(&r, NUMBERS(3, 0, 7, 0, 3, 7, 0, 7, 3, 0, 7), NUMBERS(0, 3, 6, 9, 11), NOTHING);
    ASSERT_OK(rig_forward(&r));
    cr_assert(rig_backward(&r) == EMBANK_NOT_FINITE || embank_check(r.engine, NULL) == EMBANK_NOT_FINITE);
    assert_matrix(&r.output, NUMBERS(NAN, NAN, NAN, 8));
    assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(1, 2, 3, NAN, 5, 6, 7, 7));
    rig_stop(&r);
}

BACKEND_TEST(forward, the_max_of_infinities_is_not_an_empty_bag) {
    rig r;
    start_pooling(&r, device, EMBANK_POOL_MAX);
    const float lowest[] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    ASSERT_OK(embank_write_rows(r.engine, 0, EMBANK_WEIGHTS, 3, 1, lowest));
    rig_load(&r, NUMBERS(3, 3), NUMBERS(0, 2), NOTHING);
    ASSERT_OK(rig_forward(&r));
    matrix_download(&r.output);
    cr_assert_arr_eq(r.output.host, lowest, sizeof lowest);
    rig_stop(&r);
}

BACKEND_TEST(forward, a_padding_row_of_nan_spoils_nothing) {
    for (embank_pooling pooling = EMBANK_POOL_SUM; pooling <= EMBANK_POOL_MAX; pooling++) {
        rig r;
        rig_init(&r, device, 1);
        r.features[0].pooling = pooling;
        r.features[0].has_padding_idx = true;
        rig_start(&r);
        ASSERT_OK(embank_write_rows(r.engine, 0, EMBANK_WEIGHTS, 0, 1, ((const float[]){NAN, NAN, NAN, NAN})));
        rig_load(&r, NUMBERS(0, 4, 0, 0), NUMBERS(0, 3, 4), NOTHING);
        ASSERT_OK(rig_forward(&r));
        assert_matrix(&r.output, NUMBERS(5, 0));
        rig_stop(&r);
    }
}

static void assert_refused(rig *r, embank_fault fault, int64_t sample, int64_t value, const char *text) {
    int reports = rig_forward(r) == EMBANK_BAD_BATCH;
    reports += rig_backward(r) == EMBANK_BAD_BATCH;
    embank_report report = EMBANK_REPORT_INIT;
    reports += embank_check(r->engine, &report) == EMBANK_BAD_BATCH;
    cr_assert_eq(reports, 1);
    assert_status(EMBANK_BAD_BATCH, EMBANK_BAD_BATCH, text, "the report", __FILE__, __LINE__);
    assert_status(EMBANK_BAD_BATCH, EMBANK_BAD_BATCH, "user", "the report", __FILE__, __LINE__);
    cr_assert(report.fault == fault && report.feature == 0 && report.sample == sample && report.value == value);
    for (int64_t t = 0; t < r->config.table_count; t++)
        assert_part(r, t, EMBANK_WEIGHTS, FIRST_WEIGHTS);
}

BACKEND_TEST(forward, bad_offsets) {
    rig r;
    start_pooling(&r, device, EMBANK_POOL_SUM);
    rig_load(&r, NUMBERS(0, 1, 2, 3, 4), NUMBERS(0, 3, 2, 5), NOTHING);
    assert_refused(&r, EMBANK_FAULT_OFFSET, 1, 2, "offset");
    rig_load(&r, NUMBERS(0, 1, 2, 3, 4), NUMBERS(0, -9, 5), NOTHING);
    assert_refused(&r, EMBANK_FAULT_OFFSET, 0, -9, "-9");
    rig_load(&r, NUMBERS(0, 1, 2, 3, 4), NUMBERS(0, 2, 5), NOTHING);
    rig_train(&r);
    assert_matrix(&r.output, NUMBERS(3, 12));
    assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(0, 1, 2, 3, 4, 6, 7, 8));
    rig_stop(&r);
}

/* Work is shared out by the last offset. Without it, one share can hold a whole feature whose own bags are good. */
BACKEND_TEST(forward, a_large_batch_without_its_last_offset) {
    const int64_t size = 65536, bags = 3 * size;
    double *offsets = host_array(bags + 1, sizeof *offsets), *ids = host_array(6 * size, sizeof *ids);
    for (int64_t bag = 0; bag + 1 < bags; bag++)
        offsets[bag + 1] = offsets[bag] + (bag < size ? 4 : bag >= 2 * size ? 1 : (bag - size) % 100 == 0 ? 2 : 0);
    rig r;
    rig_init(&r, device, 3);
    r.tables[0].dim = r.tables[1].dim = r.tables[2].dim = 16;
    r.limits.max_batch_size = size;
    r.limits.max_indices = (int64_t)offsets[bags - 1] + 1;
    rig_start(&r);
    rig_load(&r, (numbers){r.limits.max_indices, ids}, (numbers){bags + 1, offsets}, NOTHING);
    int reports = rig_forward(&r) == EMBANK_BAD_BATCH;
    embank_report report = EMBANK_REPORT_INIT;
    reports += embank_check(r.engine, &report) == EMBANK_BAD_BATCH;
    cr_assert(reports == 1 && report.fault == EMBANK_FAULT_OFFSET && report.feature == 2 && report.sample == size - 1);
    rig_stop(&r);
    free(offsets);
    free(ids);
}

/* A GPU writes such an output with other instructions, so that it does not fill the L2 cache. */
CUDA_TEST(forward, an_unpooled_output_larger_than_any_cache) {
    enum { BYTES = 160 << 20, DIM = 256, ROWS = 8 };
    for (embank_dtype dtype = EMBANK_F32; dtype <= EMBANK_BF16; dtype++) {
        const int64_t ids = BYTES / DIM / (dtype == EMBANK_F32 ? 4 : 2);
        double *wanted = host_array(ids, sizeof *wanted);
        for (int64_t i = 0; i < ids; i++)
            wanted[i] = (double)(i % ROWS + 1);
        rig r;
        rig_init(&r, device, 1);
        r.tables[0].dim = DIM;
        r.features[0].pooling = EMBANK_POOL_NONE;
        r.value_dtype = dtype;
        r.limits.max_batch_size = r.limits.max_indices = ids;
        rig_start(&r);
        rig_load_singles(&r, ids, ROWS);
        ASSERT_OK(rig_forward(&r));
        assert_matrix(&r.output, (numbers){ids, wanted});
        rig_stop(&r);
        free(wanted);
    }
}

/* A GPU joins such a bag's pieces in three levels, with counters that bad offsets can leave half way. */
BACKEND_TEST(forward, a_giant_bag_after_a_bad_batch) {
    enum { IDS = 280000, BAD_END = 93333 };
    const double outputs[] = {IDS / 8.0 * 35, 5, 8};
    double *ids = host_array(IDS, sizeof *ids);
    for (int i = 0; i < IDS; i++)
        ids[i] = i % 8;
    for (embank_pooling pooling = EMBANK_POOL_SUM; pooling <= EMBANK_POOL_MAX; pooling++) {
        rig r;
        rig_init(&r, device, 1);
        r.features[0].pooling = pooling;
        r.features[0].has_padding_idx = true;
        r.limits.max_indices = IDS;
        rig_start(&r);
        rig_load(&r, (numbers){IDS, ids}, NUMBERS(0, IDS, BAD_END), NOTHING);
        assert_refused(&r, EMBANK_FAULT_OFFSET, 1, BAD_END, "offset");
        rig_load(&r, (numbers){IDS, ids}, NUMBERS(0, IDS, IDS), NOTHING);
        ASSERT_OK(rig_forward(&r));
        assert_matrix(&r.output, NUMBERS(outputs[pooling], 0));
        rig_stop(&r);
    }
    free(ids);
}

/* The number of ids says that every bag has two, and a GPU's tiles start from that guess. */
BACKEND_TEST(forward, bags_that_only_seem_to_have_one_length) {
    enum { BAGS = 200000, LONGER = 70001, SHORTER = 130002 };
    double *ids = host_array(2 * (size_t)BAGS, sizeof *ids), *offsets = host_array(BAGS + 1, sizeof *offsets);
    double *sums = host_array(BAGS, sizeof *sums);
    int64_t count = 0;
    for (int bag = 0; bag < BAGS; bag++) {
        for (int left = 2 + (bag == LONGER) - (bag == SHORTER); left > 0; left--, count++) {
            ids[count] = (double)(count % 7);
            sums[bag] += ids[count] + 1;
        }
        offsets[bag + 1] = (double)count;
    }
    rig r;
    rig_init(&r, device, 1);
    r.limits.max_batch_size = BAGS;
    r.limits.max_indices = count;
    rig_start(&r);
    rig_load(&r, (numbers){count, ids}, (numbers){BAGS + 1, offsets}, NOTHING);
    ASSERT_OK(rig_forward(&r));
    assert_matrix(&r.output, (numbers){BAGS, sums});
    rig_stop(&r);
    free(ids);
    free(offsets);
    free(sums);
}

/* Moves one bag among others of every length, which changes the warps and teams that add its rows. */
CUDA_TEST(forward, a_bag_has_the_same_bits_in_any_batch) {
    enum { MOST_BAGS = 3000, MOST_IDS = 200000, ROWS = 500 };
    const int64_t dims[] = {4, 36, 200}, lengths[] = {7, 27, 200, 700, 9000}, sizes[] = {1, 2, 40, MOST_BAGS};
    double *ids = host_array(MOST_IDS, sizeof *ids), *offsets = host_array(MOST_BAGS + 1, sizeof *offsets);
    for (size_t d = 0; d < COUNT_OF(dims); d++) {
        rig r;
        rig_init(&r, device, 1);
        r.tables[0].rows = ROWS;
        r.tables[0].dim = dims[d];
        r.tables[0].init = EMBANK_INIT_NORMAL;
        r.tables[0].init_value = 1;
        r.limits.max_batch_size = MOST_BAGS;
        r.limits.max_indices = MOST_IDS;
        rig_start(&r);
        for (size_t l = 0; l < COUNT_OF(lengths); l++) {
            double alone[200];
            for (size_t s = 0; s < COUNT_OF(sizes); s++) {
                int64_t count = 0, sample = sizes[s] / 2;
                for (int64_t bag = 0; bag < sizes[s]; bag++) {
                    for (int64_t i = 0; i < (bag == sample ? lengths[l] : bag * bag % 61); i++)
                        ids[count++] = (double)(i * 37 % ROWS);
                    offsets[bag + 1] = (double)count;
                }
                rig_load(&r, (numbers){count, ids}, (numbers){sizes[s] + 1, offsets}, NOTHING);
                ASSERT_OK(rig_forward(&r));
                matrix_download(&r.output);
                for (int64_t column = 0; column < dims[d]; column++) {
                    double value = matrix_get(&r.output, sample, column);
                    alone[column] = s == 0 ? value : alone[column];
                    cr_assert(value == alone[column] && value != 0, "dim %ld, %ld ids, %ld bags", dims[d], lengths[l],
                              sizes[s]);
                }
            }
        }
        rig_stop(&r);
    }
    free(ids);
    free(offsets);
}

BACKEND_TEST(forward, bad_ids) {
    rig r;
    rig_init(&r, device, 2);
    rig_start(&r);
    rig_load(&r, NUMBERS(8, 0), NUMBERS(0, 1, 2), NOTHING);
    assert_refused(&r, EMBANK_FAULT_INDEX, 0, 8, "8");
    rig_load(&r, NUMBERS(-1, 0), NUMBERS(0, 1, 2), NOTHING);
    assert_refused(&r, EMBANK_FAULT_INDEX, 0, -1, "-1");
    rig_stop(&r);
}

static void assert_scores(embank_device device, embank_pooling pooling, embank_bad_input on_bad_input, numbers ids,
                          numbers offsets, numbers wanted) {
    rig r;
    rig_init(&r, device, 1);
    r.features[0].pooling = pooling;
    r.config.on_bad_input = on_bad_input;
    r.limits.forward_only = true;
    r.limits.max_indices = ids.count;
    rig_start(&r);
    rig_load(&r, ids, offsets, NOTHING);
    for (int repeat = 0; repeat < 2; repeat++) {
        int reports = rig_forward(&r) == EMBANK_BAD_BATCH;
        assert_matrix(&r.output, wanted);
        reports += embank_check(r.engine, NULL) == EMBANK_BAD_BATCH;
        cr_assert_eq(reports, on_bad_input == EMBANK_BAD_INPUT_ERROR);
    }
    rig_stop(&r);
}

/* The error comes only at a later call, which a script that scores one batch never makes. */
CUDA_TEST(forward, a_bad_bag_is_nan_where_no_gradient_follows) {
    const embank_bad_input error = EMBANK_BAD_INPUT_ERROR, skip = EMBANK_BAD_INPUT_SKIP;
    const numbers ids = NUMBERS(0, 1, 8, 2, -1), offsets = NUMBERS(0, 1, 3, 3, 4, 5);
    for (embank_pooling pooling = EMBANK_POOL_SUM; pooling <= EMBANK_POOL_MAX; pooling++) {
        assert_scores(device, pooling, error, ids, offsets, NUMBERS(1, NAN, 0, 3, NAN));
        assert_scores(device, pooling, skip, ids, offsets, NUMBERS(1, 2, 0, 3, 0));
        assert_scores(device, pooling, error, NUMBERS(0, 1, 2), NUMBERS(0, 2, 1, 3), NUMBERS(NAN, NAN, NAN));
    }
    assert_scores(device, EMBANK_POOL_NONE, error, ids, offsets, NUMBERS(1, 2, NAN, 3, NAN));
    assert_scores(device, EMBANK_POOL_NONE, skip, ids, offsets, NUMBERS(1, 2, 0, 3, 0));
    assert_scores(device, EMBANK_POOL_NONE, error, NUMBERS(0, 1), NUMBERS(0, 3), NUMBERS(NAN, NAN));

    enum { MANY = 20000 }; /* a bag that is cut between tiles */
    double *many = host_array(MANY, sizeof *many);
    many[MANY / 2] = 8;
    assert_scores(device, EMBANK_POOL_SUM, error, (numbers){MANY, many}, NUMBERS(0, 1000, MANY - 2, MANY),
                  NUMBERS(1000, NAN, 2));
    free(many);
}

BACKEND_TEST(forward, max_norm_takes_any_norm_type) {
    static const double norms_of_row[][2] = {{INFINITY, 12}, {2, 13}, {0, 3}, {-1, 1.5}, {-INFINITY, 3}};
    for (size_t i = 0; i < COUNT_OF(norms_of_row); i++) {
        rig r;
        rig_init(&r, device, 1);
        r.tables[0].rows = 1;
        r.tables[0].dim = 3;
        r.tables[0].max_norm = 1;
        r.tables[0].norm_type = norms_of_row[i][0];
        rig_start(&r);
        ASSERT_OK(embank_write_rows(r.engine, 0, EMBANK_WEIGHTS, 0, 1, ((const float[]){3, -4, 12})));
        rig_load_singles(&r, 2, 1);
        ASSERT_OK(rig_forward(&r));
        double *row = rig_read(&r, 0, EMBANK_WEIGHTS, NULL);
        cr_assert_float_eq(row[1], -4 / norms_of_row[i][1], 1e-6, "norm_type %g", norms_of_row[i][0]);
        free(row);
        rig_stop(&r);
    }
}
