/* Lookups on several threads, beside deltas. The build runs this under ThreadSanitizer too. */
#include "tests/engine/serving/request.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { READERS = 3, IDS = 1500, DIM = 400, VERSIONS = 6, SAMPLES = 16 };

typedef struct shared {
    twin both;
    embank_device device;
    atomic_int applied; /* the version of the last delta that has returned */
    atomic_int lookups, mistakes, next_reader;
    atomic_bool done;
} shared;

/* The keyed table starts nearly empty. Its odd versions hold half of the ids, and its even ones all. */
static bool is_stored(const twin_table *table, int64_t number, int version) {
    return !table->keyed || (version == 0 ? number == 0 : version % 2 == 0 || number % 2 == 0);
}

static bool is_some_version(const twin_table *table, int64_t number, int oldest, const float *row) {
    for (int version = oldest; version <= VERSIONS; version++) {
        bool stored = is_stored(table, number, version);
        int64_t column = 0;
        while (column < DIM && row[column] == (stored ? row_value(table, number, version, column) : UNSEEN_VALUE))
            column++;
        if (column == DIM)
            return true;
    }
    return false;
}

static void read_once(shared *all, rng *random, call_kind call) {
    int64_t offsets[2 * SAMPLES + 1] = {0}, ids[2 * SAMPLES], numbers[2 * SAMPLES];
    for (int at = 0; at < 2 * SAMPLES; at++) {
        offsets[at + 1] = at + 1;
        numbers[at] = random_between(random, 0, IDS - 1);
        ids[at] = id_of(&all->both.tables[at / SAMPLES], numbers[at]);
    }
    bool bad = random_chance(random, 0.1);
    ids[0] = bad ? -1 : ids[0];
    request batch = {SAMPLES,     2 * SAMPLES, offsets, ids, .index_dtype = EMBANK_I64, .offset_dtype = EMBANK_I64,
                     .call = call};
    matrix output;
    int oldest = all->applied;
    all->mistakes += request_serve(&all->both, all->device, &batch, &output) != (bad ? EMBANK_BAD_BATCH : EMBANK_OK);
    for (int at = 0; at < 2 * SAMPLES && !bad; at++)
        all->mistakes += !is_some_version(&all->both.tables[at / SAMPLES], numbers[at], oldest,
                                          (const float *)output.host + (at % SAMPLES * 2 + at / SAMPLES) * DIM);
    matrix_destroy(&output);
    all->lookups++;
}

static void *read_until_done(void *context) {
    shared *all = context;
    int reader = all->next_reader++;
    rng random = {(uint64_t)reader};
    while (!all->done) {
        embank_serving_lookup *another = NULL;
        embank_serving_info info = EMBANK_SERVING_INFO_INIT;
        read_once(all, &random, (call_kind)reader);
        all->mistakes += embank_serving_describe(all->both.bank, &info) != EMBANK_OK;
        all->mistakes += embank_serving_lookup_create(all->both.bank, NULL, 0, &another) != EMBANK_OK;
        all->mistakes += embank_serving_lookup_destroy(another) != EMBANK_OK;
    }
    return NULL;
}

static const char *export_version(twin *both, int version) {
    char name[16];
    snprintf(name, sizeof name, "version-%d", version);
    for (int t = 0; t < 2; t++)
        for (int64_t number = 0; number < IDS; number++)
            twin_set(both, t, number, is_stored(&both->tables[t], number, version) ? version : ABSENT);
    return twin_export(both, name, version > 0);
}

/* The CPU copies the ordinary table page by page, and the keyed one whole. */
static void look_up_beside_deltas(embank_device device) {
    shared all = {.both = {.tables = {{IDS, DIM, EMBANK_EXPORT_INT8, .ballast = 12 * IDS},
                                      {IDS, DIM, EMBANK_EXPORT_F16, .keyed = true}},
                           .features = {{0, EMBANK_POOL_SUM, ABSENT}, {1, EMBANK_POOL_SUM, ABSENT}},
                           .table_count = 2,
                           .feature_count = 2},
                  .device = device};
    twin_open(&all.both, device);
    const char *folders[VERSIONS + 1];
    for (int version = 0; version <= VERSIONS; version++)
        folders[version] = export_version(&all.both, version);
    ASSERT_OK(embank_serving_close(all.both.bank));
    all.both.bank = open_bank(folders[0], device);
    ASSERT_OK(embank_serving_lookup_create(all.both.bank, NULL, 0, &all.both.lookup));

    pthread_t readers[READERS];
    for (int i = 0; i < READERS; i++)
        cr_assert_eq(pthread_create(&readers[i], NULL, read_until_done, &all), 0);
    for (int version = 1; version <= VERSIONS; version++) {
        for (int seen = all.lookups; all.lookups < seen + READERS;)
            sched_yield();
        ASSERT_OK(embank_serving_apply(all.both.bank, folders[version]));
        all.applied = version;
    }
    all.done = true;
    for (int i = 0; i < READERS; i++)
        pthread_join(readers[i], NULL);
    cr_assert_eq(all.mistakes, 0, "in %d lookups", all.lookups);
    check_every_id(&all.both, device);
    twin_close(&all.both);
}

#ifdef WITH_THREAD_SANITIZER
/* Criterion's runner cannot start under the sanitizer, so this is a program of its own. A race makes it fail. */
int main(void) {
    setenv("EMBANK_CPU_ISA", "portable", true); /* the kernels that the sanitizer watches */
    look_up_beside_deltas(EMBANK_DEVICE_CPU);
    return 0;
}
#else
BACKEND_TEST(serving, lookups_beside_deltas_read_whole_rows_and_none_that_is_out_of_date) {
    look_up_beside_deltas(device);
}
#endif
