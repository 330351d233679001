/* Several tables with hot rows in one batch, so large that CUDA orders its tiles of sums and folds their heads. */
#include "tests/core/rig.h"

#include <stdlib.h>

enum { TABLES = 3, ROWS = 500, BAGS = 20000, BAG_LENGTH = 3, IDS = TABLES * BAGS * BAG_LENGTH, PADDING = 7 };
static const int64_t dims[TABLES] = {20, 260, 72};

typedef struct step {
    bool whole_gradient, deferred, first_frozen;
} step;

static int64_t draw_id(rng *random) {
    int64_t cold = random_between(random, 0, ROWS - 1);
    return RANDOM_PICK(random, int64_t, 0, 0, 0, 200, 200, ROWS - 1, PADDING, cold);
}

/* One step from zeros. Adds to each table's `wanted`, if there is one, what its weights should be. */
static void train(rig *r, embank_device device, step given, double *const *wanted) {
    rig_init(r, device, TABLES);
    for (int t = 0; t < TABLES; t++) {
        r->tables[t].rows = ROWS;
        r->tables[t].dim = dims[t];
        r->tables[t].init = EMBANK_INIT_CONSTANT;
        r->features[t].has_padding_idx = true;
        r->features[t].padding_idx = PADDING;
    }
    r->tables[0].frozen = given.first_frozen;
    r->tables[2].dtype = EMBANK_F64; /* of another class */
    r->limits.max_batch_size = BAGS;
    r->limits.max_indices = IDS;
    rig_start(r);

    rng random = {11};
    double *ids = host_array(IDS, sizeof *ids), *offsets = host_array(TABLES * BAGS + 1, sizeof *offsets);
    for (int64_t at = 0; at < IDS; at++) {
        ids[at] = (double)draw_id(&random);
        offsets[at / BAG_LENGTH + 1] = (double)at + 1;
    }
    rig_load(r, (numbers){IDS, ids}, (numbers){TABLES * BAGS + 1, offsets}, NOTHING);
    for (int64_t t = 0, first_column = 0; t < TABLES; first_column += dims[t++]) {
        for (int64_t at = 0; at < BAGS * dims[t]; at++) {
            int64_t sample = at / dims[t], column = at % dims[t];
            double value = given.whole_gradient ? (double)random_between(&random, -9, 9) : random_fraction(&random);
            matrix_set(&r->gradient, sample, first_column + column, value);
            const double *bag = ids + (t * BAGS + sample) * BAG_LENGTH;
            for (int i = 0; wanted && i < BAG_LENGTH; i++)
                wanted[t][(int64_t)bag[i] * dims[t] + column] -= bag[i] == PADDING ? 0 : value;
        }
    }
    matrix_upload(&r->gradient);
    if (given.deferred) {
        ASSERT_OK(embank_reserve(r->engine, (int64_t)TABLES * ROWS));
        rig_accumulate(r);
        ASSERT_OK(embank_step(r->engine, NULL, r->stream));
    } else {
        rig_train(r);
    }
    free(ids);
    free(offsets);
}

BACKEND_TEST(hot_tables, each_row_gets_every_occurrence) {
    for (int deferred = 0; deferred < 2; deferred++) {
        double *wanted[TABLES];
        for (int t = 0; t < TABLES; t++)
            wanted[t] = host_array(ROWS * dims[t], sizeof(double));
        rig r;
        train(&r, device, (step){.whole_gradient = true, .deferred = deferred}, wanted);
        for (int t = 0; t < TABLES; t++) {
            double *got = rig_read(&r, t, EMBANK_WEIGHTS, NULL);
            for (int64_t at = 0; at < ROWS * dims[t]; at++)
                if (got[at] != wanted[t][at])
                    cr_assert_fail("table %d, row %ld: %g, not %g", t, at / dims[t], got[at], wanted[t][at]);
            free(got);
            free(wanted[t]);
        }
        rig_stop(&r);
    }
}

BACKEND_TEST(hot_tables, freezing_one_changes_no_bit_of_the_others) {
    rig trained, frozen;
    train(&trained, device, (step){0}, NULL);
    train(&frozen, device, (step){.first_frozen = true}, NULL);
    for (int t = 1; t < TABLES; t++) {
        double *a = rig_read(&trained, t, EMBANK_WEIGHTS, NULL), *b = rig_read(&frozen, t, EMBANK_WEIGHTS, NULL);
        cr_assert_arr_eq(a, b, ROWS * dims[t] * sizeof *a, "table %d", t);
        free(a);
        free(b);
    }
    rig_stop(&trained);
    rig_stop(&frozen);
}
