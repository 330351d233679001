/* One configuration, with the command line applied to it and its names resolved. */
#ifndef EMBANK_BENCH_WORKLOAD_H
#define EMBANK_BENCH_WORKLOAD_H

#include "options.h"
#include "section.h"

typedef struct feature_plan {
    const bench_feature *draws;
    int64_t table;
    int64_t column;      /* its first in the output */
    int64_t padding_row; /* or -1 */
    int64_t next;        /* the next feature of the same table, or -1 */
    embank_pooling pooling;
} feature_plan;

typedef struct workload {
    const char *path;
    char name[64]; /* the file's, without its folder and ending */
    eb_program_config file;
    embank_config config; /* points to the three below */
    embank_table_config *tables;
    embank_feature_config *features;
    embank_optimizer_config optimizer;
    bench_config bench;
    embank_keys_config *policies; /* of the tables that --keyed has made keyed */
    id_pattern id_pattern;
    double new_id_share;
    int turnovers; /* how many times their size the keyed tables evict before any step is timed */
    bool step_only;
    int batches_used; /* of each round of the rig; 0 is all */
    feature_plan *plans;
    int64_t *first_features;    /* of each table, or -1 */
    struct recording *recorded; /* the batches to replay, or NULL to draw them */
} workload;

/* Of one of the library's arrays, whose structs may be longer than this program's. */
static inline const void *element(const void *array, size_t stride, int64_t index) {
    return (const char *)array + stride * (size_t)index;
}

/* The optimizer that trains a table. Only the workload's own has exact, max_gradient and gradient_scale. */
static inline const embank_optimizer_config *optimizer_of(const workload *load, int64_t table) {
    return load->tables[table].optimizer ? load->tables[table].optimizer : &load->optimizer;
}

workload *load_workload(const char *path, const options *chosen);
void free_workload(workload *load);

#endif
