/* The `bench` section of a configuration: the batches that embank-bench draws, and what it counts as a step. */
#ifndef EMBANK_BENCH_SECTION_H
#define EMBANK_BENCH_SECTION_H

#include "json/section.h"

typedef struct bench_feature {
    double alpha;        /* the row of rank r is drawn in proportion to (r + 1) ** -alpha */
    int64_t bag_length;  /* of every bag or, if ragged, of the longest */
    double length_alpha; /* if ragged: length n is drawn in proportion to n ** -length_alpha */
    double empty_share;  /* if ragged: the chance that a bag is empty */
    bool ragged;
} bench_feature;

typedef struct bench_config {
    const bench_feature *features; /* one for each feature of the configuration */
    int64_t batch_size;
    int64_t warmup_steps;     /* before any is timed; rounded up to a multiple of eight */
    double hot_row_share;     /* the chance that an id is its table's most popular row, whatever alpha is */
    double giant_bag_share;   /* the share of each feature's ids that moves into its first bag */
    embank_dtype index_dtype; /* of the ids and the offsets */
    bool weighted;            /* per-sample weights in f32 */
    bool learned_weights;     /* the backward also gives their gradient */
    bool prepare;             /* a step groups its ids before its backward: see rig.h */
    bool pipelined;           /* that prepare is of the next batch, on a second lookup */
    bool deferred;            /* embank_accumulate and embank_step stand in for embank_backward */
    bool fresh_batches;       /* no timed step sees a batch that an earlier one saw */
} bench_config;

/* An eb_section_reader for a bench_config. A configuration without the section gives its defaults. */
embank_status read_bench_section(const eb_json *root, const embank_config *engine, void *bench);

#endif
