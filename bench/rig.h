/* A workload set up on a device: the engine, its lookups, eight batches, and the calls that are timed. */
#ifndef EMBANK_BENCH_RIG_H
#define EMBANK_BENCH_RIG_H

#include "batches.h"
#include "ranks.h"

enum { ROUND = MAX_LAPS }; /* calls in a timed round, each with a batch of its own */

typedef struct rig {
    const workload *load;
    const team *ranks;
    const bench_device *device;
    embank_engine *engine;
    embank_lookup *lookups[2]; /* the second only if pipelined */
    embank_lookup_info shape;
    int64_t first_sample; /* of this rank's share of each batch */
    int64_t sample_count;
    int64_t max_indices; /* of that share */
    int64_t max_whole_indices;
    int64_t next_number;     /* of the next batch to draw */
    bool replays_into_cache; /* the batches are recorded, and some rank has a cached table */
    int64_t generation;      /* of the last new ids that were drawn for keyed tables */
    double new_id_share;
    embank_batch batches[ROUND];
    host_batch first; /* the first batch, with all ranks' samples, on the host */
    embank_matrix output;
    embank_gradients gradients;
} rig;

/* Takes over the engine. The rig has room for `rounds` calls of draw_round, and has made the first. */
rig *open_rig(const workload *load, const team *ranks, embank_engine *engine, int64_t rounds);
void close_rig(rig *bench);

/* Replaces the batches with new ones. */
void draw_round(rig *bench);

/* The parts of a step on batch `call` of the round. The ids are grouped by the prepare if the step is pipelined or
 * sharded, and else beside the training forward. After a forward that is neither, the backward groups them. */
void run_prepare(const rig *bench, int call);
void run_forward(const rig *bench, int call);
void run_training_forward(const rig *bench, int call);
void run_backward(const rig *bench, int call);

#endif
