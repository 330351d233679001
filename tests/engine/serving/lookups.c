/* Served lookups against the reference, and what they do with a bad batch. */
#include "tests/engine/serving/request.h"
#include "tests/support/scratch.h"

#include <stdio.h>
#include <stdlib.h>

static twin draw_twin(rng *random) {
    twin both = {.table_count = (int)random_between(random, 1, MOST_TABLES),
                 .feature_count = RANDOM_PICK(random, int, 1, 2, 3, 4, 6, 70),
                 .on_bad_input = random_chance(random, 0.2) ? EMBANK_BAD_INPUT_SKIP : EMBANK_BAD_INPUT_ERROR};
    bool plain = random_chance(random, 0.5), pooled = random_chance(random, 0.8), aligned = random_chance(random, 0.4);
    for (int t = 0; t < both.table_count; t++) {
        int64_t dim = RANDOM_PICK(random, int64_t, 4, 8, 16, 16, 24, 32, 64, 128, 200, 256, 512);
        both.tables[t] = (twin_table){.ids = RANDOM_PICK(random, int64_t, 1, 7, 64, 150),
                                      .dim = aligned ? (dim + 7) / 8 * 8 : dim + random_between(random, -3, 3),
                                      .dtype = (embank_export_dtype)random_between(random, 0, EMBANK_EXPORT_INT4),
                                      .keyed = !plain && random_chance(random, 0.5),
                                      .unseen_zeros = random_chance(random, 0.5)};
        both.tables[t].ballast = RANDOM_PICK(random, int64_t, 0, 1500, 12000) * both.tables[t].ids / (dim + 8);
    }
    for (int f = 0; f < both.feature_count; f++) {
        twin_feature *feature = &both.features[f];
        feature->table = (int)random_between(random, 0, both.table_count - 1);
        feature->pooling = pooled
                               ? (embank_pooling)random_between(random, 0, plain ? EMBANK_POOL_MEAN : EMBANK_POOL_MAX)
                               : EMBANK_POOL_NONE;
        feature->padding =
            random_chance(random, 0.3) ? random_between(random, 0, both.tables[feature->table].ids - 1) : ABSENT;
    }
    return both;
}

static void change_at_random(rng *random, twin *both, int version) {
    for (int t = 0; t < both->table_count; t++)
        for (int64_t number = 0; number < both->tables[t].ids; number++)
            if (random_chance(random, 0.3))
                twin_set(both, t, number, both->tables[t].keyed && random_chance(random, 0.4) ? ABSENT : version);
}

/* Each case meets bags of one id, short bags, and bags long enough for each of a GPU's rounds and the CPU's chunks. */
BACKEND_TEST(serving, random_lookups_match_the_reference_before_and_after_deltas) {
    static const char *const instruction_sets[] = {"avx512", "avx2", "portable"};
    const char *wanted = getenv("EMBANK_TEST_CASES");
    static char context[64];
    test_context = context;
    for (int seed = 0; seed < (wanted ? atoi(wanted) : 120); seed++) {
        rng random = {(uint64_t)seed};
        twin both = draw_twin(&random);
        setenv("EMBANK_CPU_ISA", instruction_sets[seed % 3], true);
        twin_open(&both, device);
        for (int round = 0; round < 4; round++) {
            snprintf(context, sizeof context, "Seed %d, round %d", seed, round);
            int64_t usual = RANDOM_PICK(&random, int64_t, 1, 1, 3, 12, 40, 200),
                    most = 300 / usual / both.feature_count + 1;
            request batch = request_draw(&random, &both, random_between(&random, seed % 8 != 0, most), usual,
                                         RANDOM_PICK(&random, int64_t, 1, 1, 130, 700, 3000));
            request_check(&both, device, &batch);
            request_free(&batch);
            if (round == 1 || round == 2) {
                change_at_random(&random, &both, round);
                ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
            }
        }
        twin_close(&both);
    }
}

BACKEND_TEST(serving, every_dtype_and_pooling_takes_narrow_and_wide_rows_in_large_batches) {
    for (int dtype = 0; dtype <= EMBANK_EXPORT_INT4; dtype++) {
        for (embank_pooling pooling = 0; pooling <= EMBANK_POOL_NONE; pooling++) {
            rng random = {(uint64_t)dtype * 4 + pooling};
            twin both = {.tables = {{9, 1, dtype}, {9, 16, dtype}, {9, 1100, dtype, .keyed = pooling % 2}},
                         .features = {{0, pooling, ABSENT}, {1, pooling, 2}, {2, pooling, ABSENT}},
                         .table_count = 3};
            for (both.feature_count = 2; both.feature_count <= 3; both.feature_count++) {
                twin_open(&both, device);
                request batch = request_draw(&random, &both, both.feature_count == 2 ? 1500 : 3, 5,
                                             both.feature_count == 2 ? 6000 : 600);
                request_check(&both, device, &batch);
                request_free(&batch);
                twin_close(&both);
            }
        }
    }
}

CPU_TEST(serving, a_lookup_describes_its_output) {
    for (embank_pooling pooling = 0; pooling <= EMBANK_POOL_NONE; pooling++) {
        twin both = {.tables = {{10, 24, EMBANK_EXPORT_INT8}, {10, 7, EMBANK_EXPORT_F16}},
                     .features = {{0, pooling, ABSENT}, {1, pooling, ABSENT}},
                     .table_count = 2,
                     .feature_count = 2};
        twin_open(&both, device);
        embank_lookup_info info = EMBANK_LOOKUP_INFO_INIT;
        ASSERT_OK(embank_serving_lookup_describe(both.lookup, &info));
        cr_assert(info.feature_count == 2 && info.workspace_bytes == 0);
        cr_assert_eq(info.pooled, pooling != EMBANK_POOL_NONE);
        cr_assert_eq(info.width, info.pooled ? 24 + 7 : 24);
        twin_close(&both);
    }
}

static void assert_bad(const twin *both, embank_device device, request *batch, int64_t *entry, int64_t value,
                       const char *text) {
    int64_t good = *entry;
    for (batch->call = WAITING; batch->call <= QUEUED; batch->call++) {
        matrix output;
        *entry = value;
        ASSERT_FAILS(request_serve(both, device, batch, &output), EMBANK_BAD_BATCH, batch->call == QUEUED ? "" : text);
        matrix_destroy(&output);
        *entry = good;
        request_check(both, device, batch);
    }
}

BACKEND_TEST(serving, a_bad_batch_fails_only_its_own_call) {
    for (embank_pooling pooling = 0; pooling <= EMBANK_POOL_NONE; pooling++) {
        twin both = {.tables = {{10, 24, EMBANK_EXPORT_INT8}},
                     .features = {{0, pooling, ABSENT}, {0, pooling, ABSENT}},
                     .table_count = 1,
                     .feature_count = 2};
        twin_open(&both, device);
        int64_t offsets[] = {0, 1, 2, 2, 5}, ids[] = {1, 2, 3, 4, 5}, numbers[] = {1, 2, 3, 4, 5};
        request batch = {2, 5, offsets, ids, numbers, .index_dtype = EMBANK_I64, .offset_dtype = EMBANK_I64};
        assert_bad(&both, device, &batch, &ids[1], 10,
                   "feature \"f0\", sample 1: id 10 is outside the 10 rows of table \"a\"");
        assert_bad(&both, device, &batch, &ids[3], -1, "feature \"f1\", sample 1: id -1 is outside");
        assert_bad(&both, device, &batch, &ids[4], (1LL << 32) + 5, "id 4294967301 is outside");
        assert_bad(&both, device, &batch, &offsets[0], -1, "feature \"f0\", sample 0: offset -1 is negative");
        assert_bad(&both, device, &batch, &offsets[3], 1, "feature \"f1\", sample 0: offset 1 ");
        assert_bad(&both, device, &batch, &offsets[4], (1LL << 32) + 5, "sample 1: offset 4294967301 ");
        twin_close(&both);
    }
}

CUDA_TEST(serving, a_queued_lookup_gives_nan_for_its_bad_bags_alone) {
    for (embank_pooling pooling = 0; pooling <= EMBANK_POOL_MAX; pooling++) {
        twin both = {.tables = {{10, 40, EMBANK_EXPORT_INT4}},
                     .features = {{0, pooling, ABSENT}},
                     .table_count = 1,
                     .feature_count = 1};
        twin_open(&both, device);
        for (int64_t length = 1; length < 5000; length *= 8) {
            int64_t offsets[] = {0, 1, 1 + length, 2 + length, 9999},
                    *ids = host_array((size_t)length + 2, sizeof *ids);
            ids[1 + length / 2] = 10;
            request batch = {
                4, length + 2, offsets, ids, .index_dtype = EMBANK_I32, .offset_dtype = EMBANK_I32, .call = QUEUED};
            matrix output;
            cr_assert_eq(request_serve(&both, device, &batch, &output), EMBANK_BAD_BATCH);
            for (int64_t at = 0; at < 4 * 40; at++)
                cr_assert_eq(!!isnan(matrix_get(&output, at / 40, at % 40)), at / 40 % 2, "length %ld, element %ld",
                             length, at);
            matrix_destroy(&output);
            free(ids);
        }
        twin_close(&both);
    }
}

BACKEND_TEST(serving, mistaken_arguments_are_refused_by_name) {
    twin both = {.tables = {{10, 4, EMBANK_EXPORT_F16}},
                 .features = {{0, EMBANK_POOL_MAX, ABSENT}},
                 .table_count = 1,
                 .feature_count = 1};
    twin_open(&both, device);
    embank_serving_bank *other = NULL;
    embank_serving_lookup *lookup = NULL;
    ASSERT_FAILS(embank_serving_open(scratch("nothing"), NULL, &other), EMBANK_IO_ERROR, "nothing");
    ASSERT_FAILS(embank_serving_open(twin_export(&both, "delta", true), NULL, &other), EMBANK_INVALID_ARGUMENT,
                 "holds a delta");
    ASSERT_OK(embank_save(both.engine, scratch("saved"), NULL));
    ASSERT_FAILS(embank_serving_open(scratch("saved"), NULL, &other), EMBANK_INVALID_ARGUMENT, "export_checkpoint");
    ASSERT_FAILS(embank_serving_lookup_create(both.bank, (int64_t[]){1}, 1, &lookup), EMBANK_INVALID_ARGUMENT,
                 "a feature index");
    cr_assert(!other && !lookup);

    buffer memory = buffer_from(device, (int64_t[8]){0}, 8 * sizeof(int64_t));
    embank_batch batch = EMBANK_BATCH_INIT;
    embank_matrix output = {sizeof output, (int64_t *)memory.data + 4, 0, EMBANK_F64};
    batch.batch_size = 1;
    batch.offsets = memory.data;
    ASSERT_FAILS(embank_serving_forward(both.lookup, &batch, &output, NULL), EMBANK_INVALID_ARGUMENT, "not f64");
    output.dtype = EMBANK_F32;
    if (device == EMBANK_DEVICE_CUDA) {
        void *stream = stream_create(device);
        graph_begin(stream);
        ASSERT_FAILS(embank_serving_queue(both.lookup, &batch, &output, NULL, stream), EMBANK_INVALID_ARGUMENT,
                     "CUDA graph");
        graph_destroy(graph_end(stream));
        stream_destroy(stream);
    }
    batch.weights = memory.data;
    ASSERT_FAILS(embank_serving_forward(both.lookup, &batch, &output, NULL), EMBANK_INVALID_ARGUMENT, "a max feature");
    buffer_destroy(&memory);
    twin_close(&both);
}
