/* Times, as medians over rounds of eight calls. A round takes as long as its slowest rank. */
#ifndef EMBANK_BENCH_MEASURE_H
#define EMBANK_BENCH_MEASURE_H

#include "rig.h"

/* The means of one timed step, over the host and cached tables. */
typedef struct cache_use {
    double hits;
    double misses;
    double overflows;
    double bytes_fetched;
    double bytes_written;
} cache_use;

typedef struct timings {
    double forward_us;
    double backward_us; /* with its grouping */
    double step_us;
    cache_use cache;
    double admitted, evicted; /* in one timed step, by the keyed tables */
} timings;

/* How many rounds of batches measure_rig may use. `repeats` is 0 for the default. */
int64_t rounds_needed(const workload *load, int repeats);
timings measure_rig(rig *bench, int repeats);

/* Bytes read plus bytes written, a microsecond, just after `freed_bytes` have been freed. */
double measure_copy(const bench_device *device, int64_t freed_bytes);

#endif
