#include "options.h"

#include "failure.h"

#include <embank/shard.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: embank-bench [OPTION]... CONFIG.json...\n"
    "Checks a sample of each workload's results, then times its forward, backward and whole step.\n"
    "\n"
    "  --device cpu|cuda  the default is a GPU if there is one\n"
    "  --json             one JSON object on standard output, all else on standard error\n"
    "  --max-rows N       shrink every table to at most N rows\n"
    "  --batch-size N     samples in a batch\n"
    "  --threads N        host threads, for the CPU back end and for drawing batches\n"
    "  --repeats N        timed rounds of eight calls; the default is 9, or as many as start within 2 s\n"
    "  --pooling KIND     sum, mean, max or none, for every feature\n"
    "  --approximate      update once per occurrence, with no grouping\n"
    "  --deferred         accumulate and step in place of the fused backward\n"
    "  --keyed IDS        make every table keyed and full, with ids that are random, counting or high-bits\n"
    "  --evict POLICY     lru or lfu, for the tables of --keyed\n"
    "  --new-ids SHARE    this share of each batch's distinct ids is new to the keyed tables\n"
    "  --turnovers N      before timing, have the tables of --evict evict N times their size\n"
    "  --batches FILE     replay recorded batches, in place of those that the bench section describes\n"
    "  --fresh-batches    never use a batch twice, so that caches get no unfair hits\n"
    "  --pipelined        prepare the next batch beside this one's step\n"
    "  --no-prepare       group the ids in the backward, not beside the forward\n"
    "  --step-only        do not time the forward and the backward apart\n"
    "  --no-check         skip the check, for profiling\n"
    "  --alone            run the whole workload, though a launcher started several tasks\n"
    "  --plan WORLD       run nothing: print how one file's tables would be sharded over WORLD ranks\n"
    "  --simulate WORLD   run WORLD ranks in turn on one device, each with a whole batch; print kernel times and "
    "bytes\n"
    "  --sharding KIND    table, row, column or replicated, for every table\n"
    "  --wire-dtype TYPE  f32, f16 or bf16, for the rows that travel between ranks\n"
    "  --checkpoint DIR   time saving and loading one file's tables in DIR, in place of its steps\n"
    "  --serve DIR        export each workload into DIR, and time its lookups in a serving bank, in place of its "
    "steps\n"
    "  --export-dtype T   for --serve: f32, f16, bf16, int4 or, by default, int8\n"
    "  --deltas N         for --serve: also time lookups while N deltas are applied, and after them\n"
    "  --help, --version\n"
    "\n"
    "Under mpirun the tables are sharded, and the ranks share each batch.\n"
    "The standard workloads are config/bench/NAME.json. Exit status: 0 done, 1 failed, 2 bad usage or input.\n";

static int64_t parse_count(const char *flag, int64_t max) {
    char *end = NULL;
    int64_t count = strtoll(optarg, &end, 10);
    if (*end || count < 1 || count > max)
        quit(EXIT_BAD_INPUT, "--%s takes a whole number from 1 to %" PRId64 ", not \"%s\"", flag, max, optarg);
    return count;
}

static embank_device parse_device(void) {
    if (strcmp(optarg, "cpu") != 0 && strcmp(optarg, "cuda") != 0)
        quit(EXIT_BAD_INPUT, "--device takes cpu or cuda, not \"%s\"", optarg);
    return strcmp(optarg, "cpu") == 0 ? EMBANK_DEVICE_CPU : EMBANK_DEVICE_CUDA;
}

static embank_pooling parse_pooling(void) {
    static const char *const names[] = {"sum", "mean", "max", "none"};
    for (int i = 0; i <= EMBANK_POOL_NONE; i++)
        if (strcmp(optarg, names[i]) == 0)
            return (embank_pooling)i;
    quit(EXIT_BAD_INPUT, "--pooling takes sum, mean, max or none, not \"%s\"", optarg);
}

static embank_sharding parse_sharding(void) {
    static const char *const names[] = {"auto", "table", "row", "column", "replicated"};
    for (int i = 0; i <= EMBANK_SHARD_REPLICATED; i++)
        if (strcmp(optarg, names[i]) == 0)
            return (embank_sharding)i;
    quit(EXIT_BAD_INPUT, "--sharding takes table, row, column or replicated, not \"%s\"", optarg);
}

static embank_dtype parse_wire_dtype(void) {
    static const char *const names[] = {[EMBANK_F32] = "f32", [EMBANK_F16] = "f16", [EMBANK_BF16] = "bf16"};
    for (int i = 0; i <= EMBANK_BF16; i++)
        if (strcmp(optarg, names[i]) == 0)
            return (embank_dtype)i;
    quit(EXIT_BAD_INPUT, "--wire-dtype takes f32, f16 or bf16, not \"%s\"", optarg);
}

static id_pattern parse_id_pattern(void) {
    static const char *const names[] = {"random", "counting", "high-bits"};
    for (int i = 0; i <= IDS_HIGH_BITS; i++)
        if (strcmp(optarg, names[i]) == 0)
            return (id_pattern)i;
    quit(EXIT_BAD_INPUT, "--keyed takes random, counting or high-bits, not \"%s\"", optarg);
}

static embank_evict parse_evict(void) {
    if (strcmp(optarg, "lru") != 0 && strcmp(optarg, "lfu") != 0)
        quit(EXIT_BAD_INPUT, "--evict takes lru or lfu, not \"%s\"", optarg);
    return strcmp(optarg, "lru") == 0 ? EMBANK_EVICT_LRU : EMBANK_EVICT_LFU;
}

static double parse_share(void) {
    char *end = NULL;
    double share = strtod(optarg, &end);
    if (*end || !(share > 0 && share <= 1))
        quit(EXIT_BAD_INPUT, "--new-ids takes a number above 0 and at most 1, not \"%s\"", optarg);
    return share;
}

static embank_export_dtype parse_export_dtype(void) {
    static const char *const names[] = {"f32", "f16", "bf16", "int8", "int4"};
    for (int i = 0; i <= EMBANK_EXPORT_INT4; i++)
        if (strcmp(optarg, names[i]) == 0)
            return (embank_export_dtype)i;
    quit(EXIT_BAD_INPUT, "--export-dtype takes f32, f16, bf16, int8 or int4, not \"%s\"", optarg);
}

static void apply_flag(int flag, options *chosen) {
    switch (flag) {
    case 'd':
        chosen->device = parse_device();
        break;
    case 'm':
        chosen->max_rows = parse_count("max-rows", EMBANK_MAX_ROWS);
        break;
    case 't':
        chosen->threads = (int)parse_count("threads", 4096);
        break;
    case 'r':
        chosen->repeats = (int)parse_count("repeats", 10000);
        break;
    case 'w':
        chosen->plan_world_size = (int)parse_count("plan", EMBANK_MAX_RANKS);
        break;
    case 'S':
        chosen->simulated_ranks = (int)parse_count("simulate", EMBANK_MAX_RANKS);
        break;
    case 'B':
        chosen->batch_size = parse_count("batch-size", EMBANK_MAX_BAGS);
        break;
    case 'H':
        chosen->sharding = parse_sharding();
        break;
    case 'W':
        chosen->wire_dtype = parse_wire_dtype();
        chosen->has_wire_dtype = true;
        break;
    case 'b':
        chosen->batches_file = optarg;
        break;
    case 'k':
        chosen->checkpoint_folder = optarg;
        break;
    case 'V':
        chosen->serving_folder = optarg;
        break;
    case 'X':
        chosen->serving_dtype = parse_export_dtype();
        break;
    case 'L':
        chosen->deltas = (int)parse_count("deltas", 100000);
        break;
    case 'o':
        chosen->pooling = parse_pooling();
        chosen->has_pooling = true;
        break;
    case 'K':
        chosen->id_pattern = parse_id_pattern();
        chosen->keyed = true;
        break;
    case 'E':
        chosen->evict = parse_evict();
        break;
    case 'N':
        chosen->new_id_share = parse_share();
        break;
    case 'T':
        chosen->turnovers = (int)parse_count("turnovers", 10000);
        break;
    case 'j':
        chosen->json = true;
        break;
    case 'a':
        chosen->approximate = true;
        break;
    case 'D':
        chosen->deferred = true;
        break;
    case 'f':
        chosen->fresh_batches = true;
        break;
    case 'p':
        chosen->pipelined = true;
        break;
    case 'P':
        chosen->no_prepare = true;
        break;
    case 's':
        chosen->step_only = true;
        break;
    case 'C':
        chosen->no_check = true;
        break;
    case 'A':
        chosen->alone = true;
        break;
    case 'h':
        fputs(usage, stdout);
        exit(EXIT_SUCCESS);
    case 'v':
        printf("embank-bench %s\n", embank_version());
        exit(EXIT_SUCCESS);
    default:
        quit(EXIT_BAD_INPUT, "--help lists the options");
    }
}

options parse_options(int argc, char **argv) {
    static const struct option flags[] = {
        {"device", required_argument, NULL, 'd'},
        {"max-rows", required_argument, NULL, 'm'},
        {"threads", required_argument, NULL, 't'},
        {"repeats", required_argument, NULL, 'r'},
        {"plan", required_argument, NULL, 'w'},
        {"simulate", required_argument, NULL, 'S'},
        {"batch-size", required_argument, NULL, 'B'},
        {"sharding", required_argument, NULL, 'H'},
        {"wire-dtype", required_argument, NULL, 'W'},
        {"batches", required_argument, NULL, 'b'},
        {"checkpoint", required_argument, NULL, 'k'},
        {"serve", required_argument, NULL, 'V'},
        {"export-dtype", required_argument, NULL, 'X'},
        {"deltas", required_argument, NULL, 'L'},
        {"pooling", required_argument, NULL, 'o'},
        {"keyed", required_argument, NULL, 'K'},
        {"evict", required_argument, NULL, 'E'},
        {"new-ids", required_argument, NULL, 'N'},
        {"turnovers", required_argument, NULL, 'T'},
        {"json", no_argument, NULL, 'j'},
        {"approximate", no_argument, NULL, 'a'},
        {"deferred", no_argument, NULL, 'D'},
        {"fresh-batches", no_argument, NULL, 'f'},
        {"pipelined", no_argument, NULL, 'p'},
        {"no-prepare", no_argument, NULL, 'P'},
        {"step-only", no_argument, NULL, 's'},
        {"no-check", no_argument, NULL, 'C'},
        {"alone", no_argument, NULL, 'A'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    options chosen = {.serving_dtype = EMBANK_EXPORT_DEFAULT};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;)
        apply_flag(flag, &chosen);
    chosen.paths = argv + optind;
    chosen.path_count = argc - optind;
    if (chosen.path_count == 0)
        quit(EXIT_BAD_INPUT, "name a configuration file, such as config/bench/small.json; --help says more");
    if (!!chosen.plan_world_size + !!chosen.checkpoint_folder + !!chosen.simulated_ranks + !!chosen.serving_folder > 1)
        quit(EXIT_BAD_INPUT, "give only one of --plan, --checkpoint, --simulate and --serve");
    if (!chosen.serving_folder && (chosen.deltas || chosen.serving_dtype != EMBANK_EXPORT_DEFAULT))
        quit(EXIT_BAD_INPUT, "--export-dtype and --deltas need --serve");
    if (chosen.serving_dtype == EMBANK_EXPORT_DEFAULT)
        chosen.serving_dtype = EMBANK_EXPORT_INT8;
    if ((chosen.plan_world_size || chosen.checkpoint_folder) && chosen.path_count > 1)
        quit(EXIT_BAD_INPUT, "--plan and --checkpoint take one configuration file, not %d", chosen.path_count);
    if (chosen.batches_file && (chosen.batch_size || chosen.checkpoint_folder || chosen.simulated_ranks))
        quit(EXIT_BAD_INPUT, "--batches does not go with --batch-size, --checkpoint or --simulate");
    if (chosen.keyed ? chosen.new_id_share > 0 && !chosen.evict : chosen.evict != EMBANK_EVICT_NONE)
        quit(EXIT_BAD_INPUT, "--evict needs --keyed, whose tables are full and so take --new-ids only with --evict");
    if (chosen.turnovers && !chosen.evict)
        quit(EXIT_BAD_INPUT, "--turnovers needs --evict");
    return chosen;
}
