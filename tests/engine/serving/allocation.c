/* A served lookup allocates nothing, and every allocation of opening and of a delta can fail with no harm. */
#include "tests/engine/inject.h"
#include "tests/engine/serving/request.h"
#include "tests/support/scratch.h"

#include <stdlib.h>

static twin two_tables(embank_pooling pooling) {
    return (twin){.tables = {{300, 600, EMBANK_EXPORT_INT4}, {300, 5, EMBANK_EXPORT_INT8, .keyed = true}},
                  .features = {{0, pooling, ABSENT}, {1, pooling, ABSENT}},
                  .table_count = 2,
                  .feature_count = 2};
}

CPU_TEST(serving, a_lookup_allocates_nothing) {
    for (embank_pooling pooling = 0; pooling <= EMBANK_POOL_NONE; pooling++) {
        enum { IDS = 2000 };
        twin both = two_tables(pooling);
        twin_open(&both, device);
        twin_set(&both, 0, 0, 1);
        ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
        int64_t ids[IDS], offsets[] = {0, 1, IDS / 2, IDS / 2 + 3, IDS};
        for (int at = 0; at < IDS; at++)
            ids[at] = at % 300;
        embank_batch batch = {sizeof batch, 2, IDS, ids, offsets, NULL, EMBANK_I64, EMBANK_I64, EMBANK_F32};
        embank_matrix output = {sizeof output, host_array((size_t)IDS * 605, sizeof(float)), 0, EMBANK_F32};
        inject(FAIL_ALLOCATION, 0);
        embank_status status = embank_serving_forward(both.lookup, &batch, &output, NULL);
        cr_assert_eq(inject_end().allocations, 0);
        ASSERT_OK(status);
        free(output.data);
        twin_close(&both);
    }
}

/* The failed delta must leave the old rows, and the same delta must then succeed. */
CPU_TEST(serving, each_allocation_can_fail_with_no_leak_and_no_change) {
    twin both = two_tables(EMBANK_POOL_SUM), old = both;
    both.tables[0].dim = old.tables[0].dim = 200;
    both.tables[0].ballast = 3000; /* so that it is copied page by page, and the other whole */
    twin_open(&both, device);
    int before[2][300];
    for (int t = 0; t < 2; t++) {
        old.tables[t].versions = before[t];
        for (int64_t number = 0; number < 300; number++) {
            before[t][number] = both.tables[t].versions[number];
            twin_set(&both, t, number, t == 1 && number % 50 == 0 ? ABSENT : 1);
        }
    }
    const char *full = scratch("full"), *delta = twin_export(&both, "delta", true);
    int64_t nth = 0, refusals = 0;
    for (injected seen = {.met = true}; seen.met;) {
        inject(FAIL_ALLOCATION, ++nth);
        embank_status status = embank_serving_open(full, NULL, &old.bank);
        if (status == EMBANK_OK)
            status = embank_serving_lookup_create(old.bank, NULL, 0, &old.lookup);
        if (status == EMBANK_OK)
            status = embank_serving_apply(old.bank, delta);
        embank_serving_close(old.bank);
        seen = inject_end();
        cr_assert(seen.leaks == 0 && (status == EMBANK_OK || seen.met), "allocation %ld", nth);
    }
    nth = 0;
    for (injected seen = {.met = true}; seen.met;) {
        twin now = both;
        now.bank = old.bank = open_bank(full, device);
        ASSERT_OK(embank_serving_lookup_create(old.bank, NULL, 0, &old.lookup));
        now.lookup = old.lookup;
        inject(FAIL_ALLOCATION, ++nth);
        embank_status status = embank_serving_apply(old.bank, delta);
        seen = inject_end();
        if (status != EMBANK_OK) {
            refusals++;
            check_every_id(&old, device);
            ASSERT_OK(embank_serving_apply(old.bank, delta));
        }
        check_every_id(&now, device);
        ASSERT_OK(embank_serving_close(old.bank));
    }
    cr_assert_gt(refusals, 20);
    twin_close(&both);
}
