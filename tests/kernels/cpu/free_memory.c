/* A table or a delta beyond a cgroup's limit is refused. This program's fopen shows the library a made-up /proc and
 * /sys. */
#include "tests/engine/serving/request.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef struct system_file {
    const char *path, *text;
} system_file;

static const system_file *shown; /* ends with an empty entry */

/* A memory.stat that counts what the process has taken since it held `resident_at_start`. */
static char live_stat[32];
static int64_t resident_at_start;

__attribute__((visibility("default"))) FILE *fopen(const char *path, const char *mode) {
    if (!shown || !strstr(path, "cgroup"))
        return ((FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
    if (resident_at_start > 0) {
        const int64_t taken = process_bytes("RssAnon") - resident_at_start;
        (void)snprintf(live_stat, sizeof live_stat, "anon %ld\n", taken > 0 ? taken : 0);
    }
    for (const system_file *file = shown; file->path; file++)
        if (strcmp(file->path, path) == 0)
            return fmemopen((void *)file->text, strlen(file->text), "r");
    return NULL;
}

static embank_status create_table(const system_file *files, int64_t mebibytes) {
    embank_table_config table = EMBANK_TABLE_CONFIG_INIT;
    table.name = "t", table.rows = mebibytes << 10, table.dim = 256, table.init = EMBANK_INIT_CONSTANT;
    embank_config config = EMBANK_CONFIG_INIT;
    config.tables = &table, config.table_count = 1, config.device = EMBANK_DEVICE_CPU;
    embank_engine *engine = NULL;
    shown = files;
    embank_status status = embank_create(&config, &engine);
    shown = NULL;
    ASSERT_OK(embank_destroy(engine));
    return status;
}

/* Each case allows 100 MiB, of which 40 are taken and the rest holds cached files. */
static void assert_60_mebibytes_free(const system_file *files) {
    ASSERT_OK(create_table(files, 59));
    cr_assert_eq(create_table(files, 61), EMBANK_OUT_OF_MEMORY);
    cr_assert(strstr(embank_last_error(), "60.0 MiB are free"), "%s", embank_last_error());
}

#define STAT_2 "anon 31457280\nfile 73400320\nshmem 10485760\n"
#define STAT_1 "rss 0\ntotal_cache 73400320\ntotal_rss 31457280\ntotal_shmem 10485760\n"

Test(free_memory, follows_a_limit_above_the_own_group) {
    assert_60_mebibytes_free((const system_file[]){{"/proc/self/cgroup", "0::/slurm/job_7/step_0/task_0\n"},
                                                   {"/sys/fs/cgroup/slurm/job_7/step_0/task_0/memory.max", "max\n"},
                                                   {"/sys/fs/cgroup/slurm/job_7/memory.max", "104857600\n"},
                                                   {"/sys/fs/cgroup/slurm/job_7/memory.stat", STAT_2},
                                                   {"/sys/fs/cgroup/slurm/memory.max", "9000000000\n"},
                                                   {0}});
}

Test(free_memory, follows_version_1) {
    assert_60_mebibytes_free(
        (const system_file[]){{"/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job_7/step_0\n0::/\n"},
                              {"/sys/fs/cgroup/memory/job_7/step_0/memory.limit_in_bytes", "9223372036854771712\n"},
                              {"/sys/fs/cgroup/memory/job_7/memory.limit_in_bytes", "104857600\n"},
                              {"/sys/fs/cgroup/memory/job_7/memory.stat", STAT_1},
                              {0}});
}

Test(free_memory, follows_a_container_that_sees_only_its_own_group) {
    assert_60_mebibytes_free((const system_file[]){{"/proc/self/cgroup", "0::/\n"},
                                                   {"/sys/fs/cgroup/memory.max", "104857600\n"},
                                                   {"/sys/fs/cgroup/memory.stat", STAT_2},
                                                   {0}});
    assert_60_mebibytes_free((const system_file[]){{"/proc/self/cgroup", "4:memory:/docker/0123\n"},
                                                   {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "104857600\n"},
                                                   {"/sys/fs/cgroup/memory/memory.stat", STAT_1},
                                                   {0}});
}

/* The container holds nothing but the table's private pages, and each delta adds 3 MiB of them. */
CPU_TEST(free_memory, small_deltas_are_refused_before_they_outgrow_a_container) {
    enum { LIMIT = 20 << 20, ROWS_PER_DELTA = 768, IDS = 7 * ROWS_PER_DELTA };
    twin both = {.tables = {{IDS, 1024, EMBANK_EXPORT_F32, .ballast = 2 * IDS}},
                 .features = {{0, EMBANK_POOL_SUM, ABSENT}},
                 .table_count = 1,
                 .feature_count = 1};
    twin_open(&both, device);
    char limit[32], stat[32] = "anon 0\n";
    (void)snprintf(limit, sizeof limit, "%d\n", LIMIT);
    const system_file container[] = {{"/proc/self/cgroup", "0::/\n"},
                                     {"/sys/fs/cgroup/memory.max", limit},
                                     {"/sys/fs/cgroup/memory.stat", stat},
                                     {0}};
    embank_status status = EMBANK_OK;
    const char *delta = NULL;
    int taken = 0;
    for (; status == EMBANK_OK && taken < IDS / ROWS_PER_DELTA; taken += status == EMBANK_OK) {
        for (int row = 0; row < ROWS_PER_DELTA; row++)
            twin_set(&both, 0, taken * ROWS_PER_DELTA + row, 1);
        delta = twin_export(&both, "delta", true);
        shown = container;
        status = embank_serving_apply(both.bank, delta);
        shown = NULL;
        embank_serving_table_info info = EMBANK_SERVING_TABLE_INFO_INIT;
        ASSERT_OK(embank_serving_describe_table(both.bank, 0, &info));
        cr_assert_leq(info.private_bytes, LIMIT);
        (void)snprintf(stat, sizeof stat, "anon %ld\n", info.private_bytes);
    }
    cr_assert(status == EMBANK_OUT_OF_MEMORY && taken == 5, "%d deltas were taken", taken);
    int *refused = both.tables[0].versions + taken * ROWS_PER_DELTA;
    memset(refused, 0, ROWS_PER_DELTA * sizeof *refused);
    check_every_id(&both, device);
    ASSERT_OK(embank_serving_apply(both.bank, delta));
    twin_close(&both);
}

static embank_serving_table_info apply_rows(twin *both, int first, int count, const system_file *system) {
    for (int row = first; row < first + count; row++)
        twin_set(both, 0, row, 1);
    const char *delta = twin_export(both, "delta", true);
    shown = system;
    embank_status status = embank_serving_apply(both->bank, delta);
    shown = NULL;
    ASSERT_OK(status);
    embank_serving_table_info info = EMBANK_SERVING_TABLE_INFO_INIT;
    ASSERT_OK(embank_serving_describe_table(both->bank, 0, &info));
    return info;
}

/* The table has 32 MiB, in rows of 4 KiB, and starts to move at its 1,024th changed row. */
CPU_TEST(free_memory, a_served_table_gives_up_its_move_when_the_room_goes_and_starts_again_when_it_is_back) {
    enum { IDS = 2048, ROW_BYTES = 4096 };
    twin both = {.tables = {{IDS, ROW_BYTES / 4, EMBANK_EXPORT_F32, .ballast = 3 * IDS}},
                 .features = {{0, EMBANK_POOL_SUM, ABSENT}},
                 .table_count = 1,
                 .feature_count = 1};
    twin_open(&both, device);
    const system_file tight[] = {{"/proc/self/cgroup", "0::/\n"},
                                 {"/sys/fs/cgroup/memory.max", "20971520\n"},
                                 {"/sys/fs/cgroup/memory.stat", "anon 0\n"},
                                 {0}};
    apply_rows(&both, 0, 1000, NULL);
    cr_assert_gt(apply_rows(&both, 1000, 50, NULL).private_bytes, 1500 * ROW_BYTES);
    cr_assert_lt(apply_rows(&both, 1050, 50, tight).private_bytes, 1150 * ROW_BYTES);
    check_every_id(&both, device);
    cr_assert_gt(apply_rows(&both, 1100, 50, NULL).mapped_bytes, 0);
    cr_assert_eq(apply_rows(&both, 1150, IDS - 1150, NULL).mapped_bytes, 0);
    check_every_id(&both, device);
    twin_close(&both);
}

/* The container has room for the table's 64 MiB. The second delta moves 56 MiB, which leaves too little for pages. */
CPU_TEST(free_memory, a_served_table_gives_up_its_move_rather_than_refuse_a_delta) {
    enum { IDS = 2900, ROWS = 16384, ROW_BYTES = 4096, BEFORE_THE_MOVE = 2000 };
    twin both = {.tables = {{IDS, ROW_BYTES / 4, EMBANK_EXPORT_F32, .ballast = ROWS - IDS}},
                 .features = {{0, EMBANK_POOL_SUM, ABSENT}},
                 .table_count = 1,
                 .feature_count = 1};
    twin_open(&both, device);
    const system_file container[] = {{"/proc/self/cgroup", "0::/\n"},
                                     {"/sys/fs/cgroup/memory.max", "71303168\n"},
                                     {"/sys/fs/cgroup/memory.stat", live_stat},
                                     {0}};
    apply_rows(&both, 0, BEFORE_THE_MOVE, NULL);
    for (int row = BEFORE_THE_MOVE; row < IDS; row++)
        twin_set(&both, 0, row, 1);
    const char *delta = twin_export(&both, "delta", true);
    resident_at_start = process_bytes("RssAnon");
    shown = container;
    embank_status status = embank_serving_apply(both.bank, delta);
    shown = NULL;
    resident_at_start = 0;
    ASSERT_OK(status);
    check_every_id(&both, device);
    twin_close(&both);
}
