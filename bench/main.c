/* embank-bench: checks and times each configuration that it is given, all on one device. */
#include "failure.h"
#include "plan.h"
#include "raw_ids.h"
#include "recording.h"
#include "report.h"
#include "scratch.h"
#include "serving_report.h"
#include "simulation_report.h"
#include "storage.h"
#include "verify.h"

#include <embank/launch.h>
#include <errno.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

typedef struct session {
    options chosen;
    embank_config first; /* the first engine's device and threads, which the others follow */
    team ranks;
    machine host;
} session;

static void open_device(session *run, const embank_engine *engine) {
    embank_info info = EMBANK_INFO_INIT;
    require(embank_describe(engine, &info));
    run->first = *info.config;
    snprintf(run->host.name, sizeof run->host.name, "%s", info.device_name);
    if (run->first.threads)
        omp_set_num_threads(run->first.threads);
#ifdef EMBANK_WITH_CUDA
    if (run->first.device == EMBANK_DEVICE_CUDA) {
        run->ranks.device = open_cuda(run->first.device_index);
        return;
    }
#endif
    if (run->first.device != EMBANK_DEVICE_CPU)
        quit(EXIT_FAILED, "this program was built without CUDA; give --device cpu");
    run->ranks.device = open_cpu();
    run->host.threads = omp_get_max_threads();
}

static embank_engine *create_engine(session *run, workload *load) {
    bool is_first = run->first.size == 0;
    if (!is_first) {
        load->config.device = run->first.device;
        load->config.device_index = run->first.device_index;
        load->config.threads = run->first.threads;
    }
    if (run->ranks.comm) {
        load->config.comm = run->ranks.comm;
        load->config.device = run->ranks.comm->device;
        load->config.device_index = run->ranks.comm->device_index;
    }
    embank_engine *engine = NULL;
    embank_status status = embank_create(&load->config, &engine);
    if (status == EMBANK_OUT_OF_MEMORY)
        quit(EXIT_FAILED, "%s; --max-rows shrinks the tables", embank_last_error());
    require(status);
    if (is_first)
        open_device(run, engine);
    return engine;
}

static int64_t total(const session *run, int64_t bytes) {
    return (int64_t)sum_over_ranks(&run->ranks, (double)bytes);
}

/* The engine has compared the tables and features. */
static void compare_workloads(const session *run, const workload *load) {
    const bench_config *bench = &load->bench;
    const struct {
        const char *name;
        double value;
    } terms[] = {{"the number of files", run->chosen.path_count},
                 {"--repeats", run->chosen.repeats},
                 {"--no-check", run->chosen.no_check},
                 {"--step-only", run->chosen.step_only},
                 {"batch_size", (double)bench->batch_size},
                 {"the number of recorded batches", (double)recorded_count(load->recorded)},
                 {"warmup_steps", (double)bench->warmup_steps},
                 {"hot_row_share", bench->hot_row_share},
                 {"giant_bag_share", bench->giant_bag_share},
                 {"weighted", bench->weighted},
                 {"learned_weights", bench->learned_weights},
                 {"prepare", bench->prepare},
                 {"pipelined", bench->pipelined},
                 {"deferred", bench->deferred},
                 {"fresh_batches", bench->fresh_batches}};
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        require_alike(&run->ranks, terms[i].name, terms[i].value);
    for (int64_t f = 0; f < load->config.feature_count; f++) {
        const bench_feature *draws = load->plans[f].draws;
        require_alike(&run->ranks, "alpha", draws->alpha);
        require_alike(&run->ranks, "bag_length", (double)(draws->ragged ? -draws->bag_length : draws->bag_length));
        require_alike(&run->ranks, "bag_length.alpha", draws->length_alpha);
        require_alike(&run->ranks, "bag_length.empty", draws->empty_share);
    }
}

static result run_workload(session *run, workload *load) {
    failures_concern(load->path);
    embank_engine *engine = create_engine(run, load);
    compare_workloads(run, load);
    rig *bench = open_rig(load, &run->ranks, engine, rounds_needed(load, run->chosen.repeats));
    result outcome = {.moved = count_traffic(bench)};
    outcome.recorded_batches = recorded_count(load->recorded);
    memcpy(outcome.name, load->name, sizeof outcome.name);
    outcome.checked_values = run->chosen.no_check ? 0 : verify_first_step(bench);
    outcome.failed = outcome.checked_values < 0;
    if (!outcome.failed)
        outcome.times = measure_rig(bench, run->chosen.repeats);

    embank_info info = EMBANK_INFO_INIT;
    require(embank_describe(engine, &info));
    print_placements(load, &run->ranks, engine);
    outcome.key_bytes = info.key_bytes;
    outcome.keys = total_key_stats(load, engine);
    outcome.cache_bytes = total(run, info.cache_bytes);
    outcome.weight_bytes = total(run, info.weight_bytes);
    outcome.state_bytes = total(run, info.state_bytes);
    outcome.pending_bytes = total(run, info.pending_bytes);
    outcome.workspace_bytes = total(run, bench->shape.workspace_bytes * (load->bench.pipelined ? 2 : 1));
    close_rig(bench);
    failures_concern(NULL);
    return outcome;
}

/* Returns the exit status. Rank 0 reports. */
static int run_all(session *run, workload **loads, int count) {
    result *outcomes = allocate(count, sizeof *outcomes);
    FILE *table = run->chosen.json ? stderr : stdout;
    bool failed = false, reports = run->ranks.rank == 0;
    run->host.world_size = run->ranks.size;
    for (int i = 0; i < count; i++) {
        outcomes[i] = run_workload(run, loads[i]);
        failed |= outcomes[i].failed;
        if (i == 0) /* only now is the device both known and empty */
            run->host.copy_speed = sum_over_ranks(
                &run->ranks, measure_copy(&run->ranks.device, outcomes[i].weight_bytes + outcomes[i].state_bytes));
        if (i == 0 && reports)
            print_heading(table, &run->host);
        if (reports)
            print_row(table, &run->host, &outcomes[i]);
    }
    if (run->chosen.json && reports)
        print_json(&run->host, outcomes, count);
    free(outcomes);
    return failed ? EXIT_FAILED : EXIT_SUCCESS;
}

static int run_checkpoints(session *run, workload *load) {
    if (run->ranks.size > 1)
        quit(EXIT_BAD_INPUT, "--checkpoint times one process; run it without mpirun");
    failures_concern(load->path);
    embank_engine *engine = create_engine(run, load);
    time_checkpoints(engine, run->chosen.checkpoint_folder, run->chosen.repeats, run->chosen.json);
    require(embank_destroy(engine));
    return EXIT_SUCCESS;
}

static serving_times serve_workload(session *run, workload *load, const char *folder) {
    failures_concern(load->path);
    load->config.track_changes = run->chosen.deltas > 0;
    load->bench.prepare = load->bench.pipelined = false;
    embank_engine *engine = create_engine(run, load);
    rig *bench = open_rig(load, &run->ranks, engine, serving_rounds(load));
    serving_times times = measure_serving(bench, folder, run->chosen.serving_dtype, run->chosen.deltas);
    close_rig(bench);
    empty_scratch();
    return times;
}

static int run_serving(session *run, workload **loads, int count) {
    if (run->ranks.size > 1)
        quit(EXIT_BAD_INPUT, "--serve times one process; run it without mpirun");
    const char *folder = make_scratch(run->chosen.serving_folder);
    FILE *table = run->chosen.json ? stderr : stdout;
    cJSON *root = cJSON_CreateObject(), *list = cJSON_AddArrayToObject(root, "workloads");
    bool failed = false;
    for (int i = 0; i < count; i++) {
        serving_times times = serve_workload(run, loads[i], folder);
        failed |= times.failed;
        if (i == 0)
            print_serving_heading(table, run->host.name);
        print_serving_row(table, loads[i]->name, &times);
        cJSON_AddItemToArray(list, serving_as_json(loads[i]->name, &times));
    }
    cJSON_AddStringToObject(root, "device", run->host.name);
    (run->chosen.json ? print_object : cJSON_Delete)(root);
    return failed ? EXIT_FAILED : EXIT_SUCCESS;
}

static int run_simulations(session *run, workload **loads) {
    if (run->ranks.size > 1)
        quit(EXIT_BAD_INPUT, "--simulate runs all its ranks in one process; run it without mpirun");
    failures_concern(loads[0]->path);
    require(embank_destroy(create_engine(run, loads[0]))); /* which chooses the device */
    report_simulations(&run->ranks.device, &run->first, run->host.name, loads, &run->chosen);
    return EXIT_SUCCESS;
}

/* Returns NULL unless a launcher started this process. */
static embank_comm *join_ranks(const embank_config *config) {
    embank_comm *comm = NULL;
#ifdef EMBANK_WITH_MPI
    embank_status status = embank_launch_join(config->device, config->comm_timeout, &comm);
    if (status == EMBANK_INVALID_ARGUMENT)
        quit(EXIT_BAD_INPUT, "%s. To run each task by itself, give --alone", embank_last_error());
    require(status);
#else
    (void)config;
    const char *variable = embank_launch_size_variable();
    if (variable)
        quit(EXIT_BAD_INPUT,
             "%s is %s, but this program was built without MPI. To run each task by itself, give --alone", variable,
             getenv(variable));
#endif
    return comm;
}

static int run_on_ranks(session *run, workload **loads, int count) {
    embank_comm *comm = run->chosen.alone ? NULL : join_ranks(&loads[0]->config);
    run->ranks = (team){.comm = comm, .rank = comm ? comm->rank : 0, .size = comm ? comm->world_size : 1};
    int status = run->chosen.checkpoint_folder ? run_checkpoints(run, loads[0])
                 : run->chosen.serving_folder  ? run_serving(run, loads, count)
                 : run->chosen.simulated_ranks ? run_simulations(run, loads)
                                               : run_all(run, loads, count);
#ifdef EMBANK_WITH_MPI
    require(embank_launch_leave(comm, EXIT_SUCCESS)); /* every rank gets here, whatever the check found */
#endif
    return status;
}

int main(int argc, char **argv) {
    session run = {.chosen = parse_options(argc, argv)};
    int count = run.chosen.path_count, status = EXIT_SUCCESS;
    workload **loads = allocate(count, sizeof *loads);
    for (int i = 0; i < count; i++) { /* a mistake in any file shows before the first is run */
        loads[i] = load_workload(run.chosen.paths[i], &run.chosen);
        if (run.chosen.batches_file)
            attach_recording(loads[i], &run.chosen);
    }
    if (run.chosen.plan_world_size)
        print_plan(loads[0], run.chosen.plan_world_size, run.chosen.json);
    else
        status = run_on_ranks(&run, loads, count);
    for (int i = 0; i < count; i++) {
        free_recording(loads[i]->recorded);
        free_workload(loads[i]);
    }
    free(loads);
    if (fflush(stdout) != 0 || ferror(stdout))
        quit(EXIT_FAILED, "cannot write the results: %s", strerror(errno));
    return status;
}
