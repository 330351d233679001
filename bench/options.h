/* The command line. */
#ifndef EMBANK_BENCH_OPTIONS_H
#define EMBANK_BENCH_OPTIONS_H

#include <embank/export.h>
#include <embank/keys.h>

/* What the ids of keyed tables look like. */
typedef enum id_pattern { IDS_RANDOM, IDS_COUNTING, IDS_HIGH_BITS } id_pattern;

/* Zero, or false, leaves the choice to each configuration. */
typedef struct options {
    char **paths;
    int path_count;
    embank_device device;
    int64_t max_rows;
    int threads;
    int repeats;
    int plan_world_size;
    int simulated_ranks;
    int64_t batch_size;
    embank_sharding sharding;
    embank_dtype wire_dtype;
    bool has_wire_dtype;
    const char *checkpoint_folder;
    const char *serving_folder;
    embank_export_dtype serving_dtype; /* int8 unless chosen */
    int deltas;
    const char *batches_file;
    embank_pooling pooling;
    bool has_pooling;
    bool keyed;
    id_pattern id_pattern;
    embank_evict evict;
    double new_id_share;
    int turnovers;
    bool json;
    bool approximate;
    bool deferred;
    bool fresh_batches;
    bool pipelined;
    bool no_prepare;
    bool step_only;
    bool no_check;
    bool alone;
} options;

/* Ends the program after --help, --version or a mistake. */
options parse_options(int argc, char **argv);

#endif
