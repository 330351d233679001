#include "measure.h"

#include "failure.h"
#include "numbers.h"
#include "raw_ids.h"
#include "recording.h"

#include <inttypes.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_REPEATS = 9, STAGES = 3, COPY_REPEATS = 5 };
static const double default_seconds = 2; /* of one stage, after which no round starts */
static const double longest_hold_us = 30000;

static void forward_round(const rig *bench) {
    bench->device->start_lap();
    for (int call = 0; call < ROUND; call++)
        run_forward(bench, call);
    bench->device->stop_lap();
}

/* A keyed table evicts no row that it has used since its last update, so each forward needs its backward. */
static void evicting_forward_round(const rig *bench) {
    for (int call = 0; call < ROUND; call++) {
        bench->device->start_lap();
        run_forward(bench, call);
        bench->device->stop_lap();
        run_backward(bench, call);
    }
}

/* Nothing is prepared, so the backward does its own grouping. */
static void backward_round(const rig *bench) {
    for (int call = 0; call < ROUND; call++) {
        run_forward(bench, call);
        bench->device->start_lap();
        run_backward(bench, call);
        bench->device->stop_lap();
    }
}

/* The lap holds every batch's prepare, the first of a pipeline too. */
static void step_round(const rig *bench) {
    int ahead = bench->load->bench.pipelined;
    bench->device->start_lap();
    for (int call = 0, prepared = 0; call < ROUND; call++) {
        for (; prepared <= call + ahead && prepared < ROUND; prepared++)
            run_prepare(bench, prepared);
        run_training_forward(bench, call);
        run_backward(bench, call);
    }
    bench->device->stop_lap();
}

/* Trains on these recorded batches, untimed. */
static void replay(rig *bench, int64_t first, int64_t end) {
    bench->next_number = first;
    for (int64_t number = first; number < end; number++) {
        int call = (int)((number - first) % ROUND);
        if (call == 0)
            draw_round(bench);
        run_prepare(bench, call);
        run_training_forward(bench, call);
        run_backward(bench, call);
        if (call == ROUND - 1 || number == end - 1)
            require(embank_check(bench->engine, NULL)); /* waits until the round's batches are free */
    }
    bench->next_number = end;
}

/* Empties the caches, and replays the first half of the recording. */
static void warm_cache(rig *bench) {
    require(embank_flush(bench->engine));
    replay(bench, 0, recorded_count(bench->load->recorded) / 2);
}

/* Returns the time of one call, and sets `hold_us` to ample time for queueing the next round. */
static double run_round(rig *bench, void (*round)(const rig *), double *hold_us) {
    /* Past the end of a recording, a cache would find the rows that it kept from the same batches. */
    if (bench->replays_into_cache && bench->next_number + ROUND > recorded_count(bench->load->recorded))
        warm_cache(bench);
    if (bench->load->bench.fresh_batches)
        draw_round(bench);
    if (bench->ranks->size == 1)
        bench->device->hold(*hold_us);
    else /* sharded calls wait for the device, so the ranks can only start together */
        max_over_ranks(bench->ranks, 0);
    double start = omp_get_wtime();
    round(bench);
    *hold_us = fmin(1000 + 2e6 * (omp_get_wtime() - start), longest_hold_us);
    return max_over_ranks(bench->ranks, bench->device->collect_laps()) / ROUND;
}

static embank_cache_stats cache_stats(const rig *bench) {
    embank_cache_stats stats = EMBANK_CACHE_STATS_INIT;
    require(embank_get_cache_stats(bench->engine, EMBANK_ALL_TABLES, &stats));
    return stats;
}

static cache_use cache_use_since(const rig *bench, const embank_cache_stats *before, double steps) {
    embank_cache_stats now = cache_stats(bench);
    cache_use use;
    use.hits = sum_over_ranks(bench->ranks, (double)(now.hits - before->hits)) / steps;
    use.misses = sum_over_ranks(bench->ranks, (double)(now.misses - before->misses)) / steps;
    use.overflows = sum_over_ranks(bench->ranks, (double)(now.overflows - before->overflows)) / steps;
    use.bytes_fetched = sum_over_ranks(bench->ranks, (double)(now.bytes_fetched - before->bytes_fetched)) / steps;
    use.bytes_written = sum_over_ranks(bench->ranks, (double)(now.bytes_written - before->bytes_written)) / steps;
    return use;
}

/* If there is `counted`, it receives what the caches and the keyed tables did in a call. */
static double measure_stage(rig *bench, void (*round)(const rig *), int64_t warmups, int repeats, timings *counted) {
    double hold_us = 0;
    for (int64_t i = 0; i < warmups; i++)
        run_round(bench, round, &hold_us);
    embank_cache_stats before = cache_stats(bench);
    embank_key_stats keys_before = total_key_stats(bench->load, bench->engine);
    int most = repeats ? repeats : DEFAULT_REPEATS, count = 0;
    double *samples = allocate(most, sizeof *samples);
    double deadline = repeats ? INFINITY : omp_get_wtime() + default_seconds;
    do
        samples[count++] = run_round(bench, round, &hold_us);
    while (count < most && max_over_ranks(bench->ranks, omp_get_wtime() - deadline) < 0);
    if (counted) {
        embank_key_stats keys = total_key_stats(bench->load, bench->engine);
        counted->cache = cache_use_since(bench, &before, count * ROUND);
        counted->admitted = (double)(keys.admitted - keys_before.admitted) / (count * ROUND);
        counted->evicted = (double)(keys.evicted - keys_before.evicted) / (count * ROUND);
    }
    double time = median(samples, count);
    free(samples);
    return time;
}

static int64_t warmup_rounds(const workload *load) {
    return (load->bench.warmup_steps + ROUND - 1) / ROUND;
}

static cache_use replay_for_cache(rig *bench) {
    int64_t count = recorded_count(bench->load->recorded), first = count / 2;
    if (count < 2 * (int64_t)ROUND)
        quit(EXIT_BAD_INPUT,
             "a cache needs at least %d full batches, half of them to warm it; the file of --batches has %" PRId64,
             2 * ROUND, count);
    warm_cache(bench);
    embank_cache_stats before = cache_stats(bench);
    replay(bench, first, count);
    return cache_use_since(bench, &before, (double)(count - first));
}

/* A host table has slots on the device too, but keeps no row in them from one step to the next. */
static bool has_cached_table(const rig *bench) {
    embank_info info = EMBANK_INFO_INIT;
    require(embank_describe(bench->engine, &info));
    bool cached = false;
    for (int64_t t = 0; t < info.config->table_count; t++) {
        const embank_table_config *table = element(info.config->tables, info.config->table_stride, t);
        cached |= table->placement == EMBANK_PLACE_CACHED;
    }
    return max_over_ranks(bench->ranks, cached) > 0;
}

int64_t rounds_needed(const workload *load, int repeats) {
    if (load->recorded)
        return recorded_count(load->recorded) / ROUND + 1;
    return load->bench.fresh_batches ? warmup_rounds(load) + STAGES * (1 + (repeats ? repeats : DEFAULT_REPEATS)) : 1;
}

/* Trains on nothing but new ids, in the bags of the first round. */
static void age_keyed_tables(rig *bench) {
    const int64_t next_number = bench->next_number;
    const embank_key_stats first = total_key_stats(bench->load, bench->engine);
    bench->new_id_share = 1;
    for (int64_t evicted = 0, before = -1; evicted > before && evicted < bench->load->turnovers * first.capacity;) {
        bench->next_number = 0;
        draw_round(bench);
        for (int call = 0; call < ROUND; call++) {
            run_forward(bench, call);
            run_backward(bench, call);
        }
        before = evicted;
        evicted = total_key_stats(bench->load, bench->engine).evicted;
    }
    bench->new_id_share = bench->load->new_id_share;
    bench->next_number = next_number - ROUND;
    draw_round(bench);
}

timings measure_rig(rig *bench, int repeats) {
    if (bench->load->turnovers > 0)
        age_keyed_tables(bench);
    timings times = {0};
    int64_t warmups = warmup_rounds(bench->load);
    timings *counted = &times;
    bench->replays_into_cache = bench->load->recorded && has_cached_table(bench);
    if (bench->replays_into_cache) {
        times.cache = replay_for_cache(bench);
        counted = NULL;
    }
    times.step_us = measure_stage(bench, step_round, warmups, repeats, counted);
    times.backward_us = times.forward_us = NAN;
    if (!bench->load->step_only) {
        times.backward_us = measure_stage(bench, backward_round, 1, repeats, NULL);
        times.forward_us =
            measure_stage(bench, bench->new_id_share > 0 ? evicting_forward_round : forward_round, 1, repeats, NULL);
    }
    require(embank_check(bench->engine, NULL)); /* a refused batch would have been quick */
    return times;
}

double measure_copy(const bench_device *device, int64_t freed_bytes) {
    enum { PIECE = 1 << 20, FREED_BYTES_PER_US = 100000 };
    /* For a while after a large free, a GPU's copies are about a seventh slower. */
    device->hold((double)freed_bytes / FREED_BYTES_PER_US);
    size_t bytes = device->copy_bytes;
    char *from = device->allocate(bytes), *to = device->allocate(bytes), *piece = allocate(PIECE, 1);
    memset(piece, 0x5A, PIECE); /* pages never written would all be one cached page of zeros */
    device->transfer(from, piece, PIECE);
    free(piece);
    for (size_t filled = PIECE; filled < bytes; filled *= 2)
        device->copy(from + filled, from, filled < bytes - filled ? filled : bytes - filled);
    double samples[COPY_REPEATS];
    for (int i = 0; i < COPY_REPEATS; i++) {
        device->hold(1000);
        device->start_lap();
        device->copy(to, from, bytes);
        device->stop_lap();
        samples[i] = device->collect_laps();
    }
    device->release(from);
    device->release(to);
    return 2 * (double)bytes / median(samples, COPY_REPEATS);
}
