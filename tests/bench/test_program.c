#include "tests/bench/loads.h"

#include <cjson/cJSON.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define TINY                                                                                                           \
    "{`tables`: [{`name`: `t`, `count`: 2, `rows`: 500, `dim`: 8}], `bench`: {`batch_size`: 32, `bag_length`: 3}}"

static char output[1 << 18];
static const char *launcher = "";

/* Leaves standard output in `output`, and returns the exit status. */
static int run(const char *flags, const char *files, const char *redirection) {
    char command[1024];
    snprintf(command, sizeof command, "%s '%s/embank-bench' %s %s %s", launcher, program_folder(), flags, files,
             redirection);
    FILE *pipe = popen(command, "r");
    cr_assert_not_null(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    int status = pclose(pipe);
    cr_assert(WIFEXITED(status), "%s", command);
    return WEXITSTATUS(status);
}

static void assert_ends(const char *flags, const char *files, int status, const char *text) {
    cr_expect_eq(run(flags, files, "2>&1"), status, "%s %s: %s", flags, files, output);
    cr_expect(strstr(output, text), "no \"%s\" in: %s", text, output);
}

static cJSON *run_json(embank_device device, const char *flags, const char *files) {
    char all[256];
    snprintf(all, sizeof all, "--json --repeats 1 --device %s %s", device == EMBANK_DEVICE_CPU ? "cpu" : "cuda", flags);
    cr_assert_eq(run(all, files, "2>/dev/null"), 0, "%s %s", all, files);
    cJSON *report = cJSON_ParseWithOpts(output, NULL, true);
    cr_assert(cJSON_IsObject(report), "%s", output);
    return report;
}

static double number(const cJSON *object, const char *key) {
    return cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(object, key));
}

BACKEND_TEST(program, json_has_one_workload_at_the_top_level) {
    cJSON *report = run_json(device, "--max-rows 100", file_of(TINY));
    const char *name = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(report, "device"));
    cr_assert_eq(strcmp(name, "cpu") == 0, device == EMBANK_DEVICE_CPU);
    cr_assert(number(report, "forward_us") > 0 && number(report, "backward_us") > 0 && number(report, "step_us") > 0);
    cr_assert(number(report, "floor_us") > 0 && number(report, "checked_values") > 0);
    cr_assert_eq(number(report, "indices"), 2 * 32 * 3);
    cr_assert(number(report, "weight_bytes") >= 2 * 100 * 8 * 4 && number(report, "weight_bytes") < 500 * 8 * 4);
    cJSON_Delete(report);
}

/* Two ranks hold one table each. Each sends the other 32 pooled rows of 8 values, and as many gradients. */
BACKEND_TEST(program, simulated_ranks_count_their_time_and_bytes) {
    double sent[2];
    for (int i = 0; i < 2; i++) {
        cJSON *report =
            run_json(device, i ? "--simulate 2 --sharding table --wire-dtype bf16" : "--simulate 2 --sharding table",
                     file_of(TINY));
        const cJSON *costs = cJSON_GetArrayItem(cJSON_GetObjectItemCaseSensitive(report, "workloads"), 0);
        cr_assert(number(costs, "alone_us") > 0 && number(costs, "slowest_us") >= number(costs, "rank_us"));
        cr_assert(number(cJSON_GetObjectItemCaseSensitive(costs, "stages_us"), "update") > 0);
        sent[i] = number(costs, "sent_bytes");
        cJSON_Delete(report);
    }
    cr_assert_eq(sent[0] - sent[1], 2 * 32 * 8 * (4 - 2));
}

CPU_TEST(program, json_lists_several_workloads) {
    cJSON *report = run_json(device, "--max-rows 10 --threads 1", "config/bench/small.json config/bench/kaggle.json");
    const cJSON *list = cJSON_GetObjectItemCaseSensitive(report, "workloads");
    cr_assert(cJSON_GetArraySize(list) == 2 && number(report, "threads") == 1);
    cr_assert_str_eq(cJSON_GetObjectItemCaseSensitive(list->child, "name")->valuestring, "small");
    cr_assert_eq(number(list->child, "indices"), 64 * 128 * 32);
    cr_assert_eq(number(list->child->next, "indices"), 26 * 8192);
    cJSON_Delete(report);
}

BACKEND_TEST(program, the_modes_run) {
    const char *path = file_of(TINY);
    cJSON *deferred = run_json(device, "--deferred --pipelined --fresh-batches --pooling max", path);
    cJSON *approximate = run_json(device, "--approximate --no-prepare --no-check --pooling none", path);
    cr_assert(number(deferred, "pending_bytes") > 0 && number(deferred, "checked_values") > 0);
    cr_assert(number(approximate, "pending_bytes") == 0 && number(approximate, "checked_values") == 0);
    cr_assert_gt(number(approximate, "forward_bytes"), number(deferred, "forward_bytes"));
    cJSON_Delete(deferred);
    cJSON_Delete(approximate);
}

BACKEND_TEST(program, a_cache_reports_the_means_of_a_step) {
    const char *path =
        file_of("{`tables`: [{`name`: `t`, `rows`: 500, `dim`: 8, `placement`: `cached`, `cache_rows`: 50}],"
                " `bench`: {`batch_size`: 32, `hot_row_share`: 1, `fresh_batches`: true}}");
    cJSON *report = run_json(device, "", path);
    const cJSON *cache = cJSON_GetObjectItemCaseSensitive(report, "cache");
    cr_assert(number(cache, "hits") == 1 && number(cache, "misses") == 0 && number(cache, "bytes") > 0, "%s", output);
    cJSON_Delete(report);
}

BACKEND_TEST(program, keyed_tables_are_checked_and_count_their_new_ids) {
    const char *path = file_of("{`tables`: [{`name`: `t`, `rows`: 5000, `dim`: 8}], `bench`: {`batch_size`: 200},"
                               " `features`: [{`name`: `t`, `padding_idx`: -1}]}");
    const char *const flags[] = {"--keyed counting --evict lru --turnovers 2",
                                 "--keyed high-bits --evict lfu --new-ids 0.25 --step-only"};
    for (int i = 0; i < 2; i++) {
        cJSON *report = run_json(device, flags[i], path);
        const cJSON *keys = cJSON_GetObjectItemCaseSensitive(report, "keys");
        const double admitted = number(keys, "admitted");
        cr_assert(number(report, "checked_values") > 0 && number(keys, "capacity") == 5000, "%s", output);
        cr_assert(admitted == number(keys, "evicted") && (i ? admitted > 40 && admitted < 100 : admitted == 0), "%s",
                  output);
        cr_assert_eq(cJSON_IsNull(cJSON_GetObjectItemCaseSensitive(report, "forward_us")), i, "%s", output);
        cr_assert(i || number(keys, "ever_evicted") >= 10000);
        cJSON_Delete(report);
    }
    assert_ends("--keyed random --new-ids 0.5", path, 2, "--evict");
}

Test(program, says_what_auto_chose) {
    assert_ends("--device cpu --repeats 1",
                file_of("{`tables`: [{`name`: `t`, `rows`: 9, `dim`: 1, `placement`: `auto`}]}"), 0,
                "table \"t\" is on the device");
}

Test(program, a_plan_accounts_for_every_row_without_a_device) {
    cJSON *plan = run_json(EMBANK_DEVICE_CUDA, "--plan 8", "config/bench/mlperf.json");
    const cJSON *ranks = cJSON_GetObjectItemCaseSensitive(plan, "ranks"), *rank = NULL, *table = NULL;
    double elements = 0, wire_bytes = 0;
    cJSON_ArrayForEach(rank, ranks) {
        wire_bytes += number(rank, "wire_bytes");
        cJSON_ArrayForEach(table, cJSON_GetObjectItemCaseSensitive(rank, "tables")) {
            if (strcmp(cJSON_GetObjectItemCaseSensitive(table, "name")->valuestring, "t20") == 0)
                elements += number(table, "rows") * number(table, "columns");
        }
    }
    cr_assert(cJSON_GetArraySize(ranks) == 8 && elements == 40e6 * 128 && number(plan, "imbalance") >= 1);
    cr_assert_float_eq(wire_bytes, number(plan, "wire_bytes"), 1);
    cJSON_Delete(plan);
    assert_ends("--plan 2", "config/bench/mlperf.json", 0, "times the mean");
    assert_ends("--plan 0", "config/bench/mlperf.json", 2, "--plan takes a whole number");
}

BACKEND_TEST(program, timing_checkpoints_leaves_the_folder_as_it_was) {
    char folder[] = "/tmp/embank-test-XXXXXX", flags[64];
    cr_assert_not_null(mkdtemp(folder));
    snprintf(flags, sizeof flags, "--checkpoint %s", folder);
    cJSON *report = run_json(device, flags, file_of(TINY));
    cr_assert_gt(number(report, "bytes"), 2 * 500 * 8 * 4);
    cr_assert(number(report, "save_mb_per_second") > 0 && number(report, "read_mb_per_second") > 0);
    cJSON_Delete(report);
    cr_assert_eq(rmdir(folder), 0);
    assert_ends(flags, file_of(TINY), 2, "cannot make a folder");
}

#ifdef EMBANK_WITH_MPI
/* Open MPI leaks, from modules that it has unloaded by the time they could be named in a suppression. */
#define LOCAL_RANKS "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 tools/local-ranks "

Test(program, ranks_with_different_workloads_are_told_so) {
    launcher = LOCAL_RANKS "2 sh -c 'exec \"$@\" --repeats 1$OMPI_COMM_WORLD_RANK' sh";
    assert_ends("--device cpu", "config/bench/small.json", 2, "--repeats on rank 1 is not rank 0's");
}

/* Each file has tables of every sharding that it allows, and each rank checks the whole batch's result. */
Test(program, three_ranks_share_the_batch_and_pass_the_check) {
    launcher = LOCAL_RANKS "3";
    cJSON *report = run_json(EMBANK_DEVICE_CPU, "--threads 1", "tests/bench/sharded/*.json");
    cr_assert_eq(number(report, "world_size"), 3);
    launcher = "";
    cJSON *alone = run_json(EMBANK_DEVICE_CPU, "--threads 1", "tests/bench/sharded/*.json");
    const cJSON *wanted = cJSON_GetObjectItemCaseSensitive(alone, "workloads")->child, *found = NULL;
    cJSON_ArrayForEach(found, cJSON_GetObjectItemCaseSensitive(report, "workloads")) {
        cr_assert(number(found, "checked_values") > 0 && number(found, "step_us") > 0);
        cr_assert_eq(number(found, "distinct_rows"), number(wanted, "distinct_rows"));
        wanted = wanted->next;
    }
    cr_assert_null(wanted);
    cJSON_Delete(report);
    cJSON_Delete(alone);
}

Test(program, says_what_auto_chose_on_other_ranks) {
    launcher = LOCAL_RANKS "2";
    assert_ends("--device cpu --repeats 1", "tests/bench/auto.json", 0, "\"t1\" is cached, with 100 of its 1000 rows");
}
#endif

Test(program, the_table_says_which_device) {
    cr_assert_eq(run("--device cpu", file_of(TINY), ""), 0);
    cr_assert(strstr(output, "Device: cpu") && strstr(output, "step us") && strstr(output, "x floor"), "%s", output);
}

Test(program, help_goes_to_standard_output) {
    cr_assert_eq(run("--help", "", ""), 0);
    cr_assert(strstr(output, "Usage: embank-bench") && strstr(output, "--max-rows"));
}

BACKEND_TEST(program, serving_is_timed_before_beside_and_after_deltas) {
    cJSON *report = run_json(device, "--serve /tmp --export-dtype int4 --deltas 2", file_of(TINY));
    const cJSON *served = cJSON_GetArrayItem(cJSON_GetObjectItemCaseSensitive(report, "workloads"), 0);
    cr_assert(number(served, "relative_error") > 0.001 && number(served, "apply_us") > 0, "%s", output);
    cr_assert_eq(number(served, "gpu_us") > 0, device == EMBANK_DEVICE_CUDA);
    for (int stage = 0; stage < 3; stage++) {
        const cJSON *times =
            cJSON_GetObjectItemCaseSensitive(served, (const char *[]){"alone", "beside_deltas", "after_deltas"}[stage]);
        cr_assert(number(times, "median_us") > 0 && number(times, "p99_us") >= number(times, "median_us"), "%s",
                  output);
    }
    cJSON_Delete(report);
}

Test(program, bad_usage_and_bad_input_exit_with_2) {
    assert_ends("", "", 2, "name a configuration file");
    assert_ends("--fast", file_of(TINY), 2, "--fast");
    assert_ends("--device tpu", file_of(TINY), 2, "--device takes cpu or cuda");
    assert_ends("--max-rows 0", file_of(TINY), 2, "--max-rows takes a whole number");
    assert_ends("--max-rows 10k", file_of(TINY), 2, "not \"10k\"");
    assert_ends("--deltas 3", file_of(TINY), 2, "need --serve");
    assert_ends("--pipelined --no-prepare", file_of(TINY), 2, "needs prepare");
    assert_ends("--approximate --deferred --device cpu", file_of(TINY), 2, "exact");
    assert_ends("config/bench/small.json", "absent.json", 2, "absent.json: cannot open");
    assert_ends("", file_of("{`tables`: [{`name`: `t`, `rows`: -1, `dim`: 1}]}"), 2, "tables[0].rows");
    assert_ends("--device cpu",
                file_of("{`tables`: [{`name`: `t`, `rows`: 1, `dim`: 1}], `bench`: {`bag_length`: 1000000000}}"), 2,
                "over the limit");
    cr_assert_eq(run("--json", "absent.json", "2>/dev/null"), 2);
    cr_assert_str_empty(output);
}

Test(program, tasks_that_mpi_cannot_join_are_refused) {
    launcher = "SLURM_STEP_NUM_TASKS=4";
    assert_ends("--device cpu", file_of(TINY), 2, "SLURM_STEP_NUM_TASKS is 4");
    cr_assert(strstr(output, "--alone"), "%s", output);
    cr_assert_eq(run("--device cpu --repeats 1 --alone", file_of(TINY), "2>&1"), 0, "%s", output);
}

Test(program, failures_exit_with_1) {
    assert_ends("--device cpu", file_of("{`tables`: [{`name`: `t`, `rows`: 2000000000, `dim`: 1000000}]}"), 1,
                "--max-rows shrinks");
    cr_assert_eq(run("--device cpu --repeats 1", file_of(TINY), "2>&1 >/dev/full"), 1);
    cr_assert(strstr(output, "cannot write"), "%s", output);
}
