/* The CPU back end has several loops for one job, and picks by a table's size, its dim and the batch. All must agree.
 */
#include "tests/support/device.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 96, IDS = 40000, MOST_DIM = 256, KEPT_ROWS = 300 };

typedef struct trial {
    int64_t ids[IDS], offsets[SAMPLES + 1];
    float weights[IDS], gradient[SAMPLES * MOST_DIM];
    embank_table_config table;
    embank_optimizer_config optimizer;
    bool weighted, deferred;
    struct {
        float output[SAMPLES * MOST_DIM], rows[KEPT_ROWS * MOST_DIM], state[KEPT_ROWS];
    } results;
    embank_report report;
} trial;

/* The last bag is long enough to be cut into chunks. The others hold several of the forward's checks between them. */
static trial *make_trial(int64_t rows, int64_t dim) {
    trial *t = calloc(1, sizeof *t);
    cr_assert_not_null(t);
    srand48(rows + dim);
    for (int bag = 1; bag < SAMPLES; bag++)
        t->offsets[bag] = t->offsets[bag - 1] + lrand48() % 600;
    t->offsets[SAMPLES] = IDS;
    for (int i = 0; i < IDS; i++) {
        t->ids[i] = lrand48() % (i % 2 ? rows : 3);
        t->weights[i] = (float)drand48();
    }
    for (int i = 0; i < SAMPLES * MOST_DIM; i++)
        t->gradient[i] = (float)drand48() - 0.5F;
    t->table = (embank_table_config)EMBANK_TABLE_CONFIG_INIT;
    t->table.name = "t";
    t->table.rows = rows;
    t->table.dim = dim;
    t->optimizer = (embank_optimizer_config)EMBANK_OPTIMIZER_CONFIG_INIT;
    return t;
}

/* One step. It keeps the output, the first rows with their state, and the report. */
static void run(trial *t, const char *instruction_set, int threads) {
    embank_config config = EMBANK_CONFIG_INIT;
    config.tables = &t->table;
    config.table_count = 1;
    config.optimizer = &t->optimizer;
    config.device = EMBANK_DEVICE_CPU;
    config.threads = threads;
    config.on_bad_input = EMBANK_BAD_INPUT_SKIP;
    embank_limits limits = {.size = sizeof limits, .max_batch_size = SAMPLES, .max_indices = IDS};
    embank_batch batch = EMBANK_BATCH_INIT;
    batch.batch_size = SAMPLES;
    batch.index_count = IDS;
    batch.indices = t->ids;
    batch.offsets = t->offsets;
    batch.weights = t->weighted ? t->weights : NULL;
    embank_matrix output = {.size = sizeof output, .data = t->results.output};
    embank_gradients gradients = {.size = sizeof gradients, .output = t->gradient};
    embank_engine *engine;
    embank_lookup *lookup;
    memset(&t->results, 0, sizeof t->results);
    t->report = (embank_report)EMBANK_REPORT_INIT;
    setenv("EMBANK_CPU_ISA", instruction_set, 1);
    ASSERT_OK(embank_create(&config, &engine));
    ASSERT_OK(embank_lookup_create(engine, &limits, &lookup));
    ASSERT_OK(embank_forward(lookup, &batch, &output, NULL));
    if (t->deferred) {
        ASSERT_OK(embank_reserve(engine, t->table.rows));
        ASSERT_OK(embank_accumulate(lookup, &gradients, NULL));
        ASSERT_OK(embank_step(engine, NULL, NULL));
    } else {
        ASSERT_OK(embank_backward(lookup, &gradients, NULL));
    }
    embank_check(engine, &t->report);
    ASSERT_OK(embank_read_rows(engine, 0, EMBANK_WEIGHTS, 0, KEPT_ROWS, t->results.rows));
    if (t->optimizer.kind == EMBANK_ROWWISE_ADAGRAD)
        ASSERT_OK(embank_read_rows(engine, 0, EMBANK_SECOND_MOMENT, 0, KEPT_ROWS, t->results.state));
    ASSERT_OK(embank_destroy(engine));
}

/* A deferred step in plain C takes only the general loops, and the rows in order, so it is the standard. */
CPU_TEST(loops, every_width_gives_the_bits_of_plain_c) {
    static const int64_t dims[] = {1, 8, 15, 16, 17, 32, 48, 60, 64, 113, 128, 241, 256};
    static const int64_t rows[] = {KEPT_ROWS, 16383, 16384}; /* the last is the first to be sorted in two passes */
    for (int number = 0; number < 4 * (int)(sizeof dims / sizeof *dims); number++) {
        trial *t = make_trial(rows[number % 3], dims[number / 4]), *plain = malloc(sizeof *t);
        cr_assert_not_null(plain);
        t->table.dtype = number % 2 ? EMBANK_F16 : EMBANK_F32;
        t->optimizer.kind = number / 2 % 2 ? EMBANK_SGD : EMBANK_ROWWISE_ADAGRAD;
        t->optimizer.gradient_scale = number % 5 ? 1 : 0.3;
        t->table.scale_grad_by_freq = number % 7 == 0;
        t->weighted = number % 5 >= 3;
        t->offsets[1] = 20; /* whose rows must stay as they were */
        t->offsets[2] = t->offsets[2] < 20 ? 20 : t->offsets[2];
        t->gradient[0] = INFINITY;
        t->deferred = true;
        run(t, "portable", 1);
        t->deferred = false;
        *plain = *t;
        cr_assert_gt(plain->report.not_finite_rows, 0);
        for (int level = 0; level < 2; level++) {
            run(t, level ? "avx2" : "avx512", level ? 3 : 1);
            cr_assert_eq(memcmp(&t->results, &plain->results, sizeof t->results), 0, "case %d, level %d", number,
                         level);
            cr_assert_eq(t->report.not_finite_rows, plain->report.not_finite_rows, "case %d", number);
        }
        free(plain);
        free(t);
    }
}

CPU_TEST(loops, each_bad_id_counts_once_wherever_it_is_checked) {
    for (int number = 0; number < 4; number++) {
        trial *t = make_trial(KEPT_ROWS, 16);
        int64_t bad = 0;
        for (int i = IDS - 1; i >= 0; i -= 97, bad++)
            t->ids[i] = i % 3 == 0 ? -1 : i % 3 == 1 ? KEPT_ROWS : (int64_t)1 << 32;
        t->table.max_norm = number % 2 ? 0.1 : INFINITY;
        run(t, "", number < 2 ? 1 : 4);
        cr_assert_eq(t->report.skipped_indices, bad, "case %d", number);
        free(t);
    }
}
