/* How the settling of a batch is shared among threads. All of them run the same code, and meet at barriers. They form
 * crews, and a crew does alone what must be done in order for one table. On the GPU a crew is a block; on the CPU it is
 * one thread. No result depends on the number of either.
 *
 * A back end defines EB_TOGETHER, a function's qualifiers, and EB_RUN before it includes this, and then the functions
 * below. */
#ifndef EMBANK_KERNELS_KEYS_WORKER_H
#define EMBANK_KERNELS_KEYS_WORKER_H

#include "kernels/keys/rows.h"

#define EB_SAMPLE_ROWS 128

typedef struct eb_worker {
    uint32_t member, members; /* of its crew */
    uint32_t crew, crews;
    uint64_t *samples;     /* EB_SAMPLE_ROWS + 1 words that its crew shares */
    const eb_model *model; /* NULL on the GPU */
} eb_worker;

/* Barriers, after which each thread sees what the others wrote. */
EB_TOGETHER void eb_meet_all(void);
EB_TOGETHER void eb_meet_crew(void);
/* The whole crew calls this. Returns the sum of the earlier members' values, and gives the sum of them all. */
EB_TOGETHER uint32_t eb_sum_before(uint32_t value, uint32_t *total);
/* A whole team calls this, so that its members can help with each other's rows. */
EB_TOGETHER void eb_write_fresh_rows(const eb_key_job *job, const eb_worker *worker, const eb_fresh_row own[EB_RUN]);

EB_TOGETHER uint32_t eb_count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __popc(word);
#else
    return (uint32_t)__builtin_popcount(word);
#endif
}

typedef struct eb_items {
    uint32_t first, end;
} eb_items;

/* One of equal parts of `count` items. */
EB_TOGETHER eb_items eb_part_of(uint32_t count, uint32_t part, uint32_t parts) {
    const uint32_t each = (count + parts - 1) / parts, end = (part + 1) * each;
    eb_items span = {part * each, end < count ? end : count};
    return span;
}

/* A crew takes neighbouring items, which are mostly of one table. Its members take `size` of those each, in turn. */
EB_TOGETHER eb_items eb_own_items(const eb_worker *worker, uint32_t count, uint32_t size) {
    eb_items span = eb_part_of(count, worker->crew, worker->crews);
    span.first += worker->member * size;
    return span;
}

/* Gives each of `count` items to one thread. */
#define EB_EACH_ITEM(worker, item, count)                                                                              \
    for (uint32_t item = eb_own_items(worker, count, 1).first, end_ = eb_own_items(worker, count, 1).end; item < end_; \
         item += (worker)->members)

/* The same in runs of EB_RUN items, so that a thread can ask for the memory of a whole run before it needs any. */
#define EB_EACH_RUN(worker, run, count)                                                                                \
    for (eb_items run = eb_own_items(worker, count, EB_RUN); (run).first < (run).end;                                  \
         (run).first += (worker)->members * EB_RUN)
#define EB_EACH_IN_RUN(run, i) for (uint32_t i = 0; i < EB_RUN && (run).first + i < (run).end; i++)

/* A team is the neighbours in a crew who help with each other's rows: a warp, or on the CPU one thread. */
EB_TOGETHER uint32_t eb_team_size(const eb_worker *worker) {
    return worker->members < 32 ? worker->members : 32;
}

#endif
