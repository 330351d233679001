/* The exchange's actions on the CPU: a thread takes a range of neighbouring items. */
#include "kernels/cpu/workspace.h"

#include <omp.h>

#define EB_ACTION EB_INLINE
#define EB_UNROLLED _Pragma("GCC unroll 8")
#define ELEMENTS_PER_ITEM 16 /* about what an item costs, for choosing the number of threads */

EB_ACTION void eb_set_bit(uint32_t *word, uint32_t bit) {
    __atomic_fetch_or(word, 1U << bit, __ATOMIC_RELAXED);
}

EB_ACTION uint32_t eb_count_bits(uint32_t word) {
    return (uint32_t)__builtin_popcount(word);
}

EB_ACTION void eb_prefetch_line(const void *address) {
    __builtin_prefetch(address);
}

#include "kernels/exchange/actions.h"

/* The compiler takes several times as long over one function with every action in it as over several small ones. */
#define APART static __attribute__((noinline))

APART void take_range(const eb_exchange_task *shared, uint64_t begin, uint64_t end) {
    const eb_exchange_task task = *shared; /* which the compiler can see that no store changes */
    eb_cursor cursor = {0};
    for (uint64_t item = begin; item < end; item++)
        eb_take_action(task.action, &task, item, &cursor);
}

EB_INLINE void move_rows(eb_exchange_action action, const eb_exchange_task *shared, uint64_t begin, uint64_t end) {
    const eb_exchange_task task = *shared;
    for (uint64_t item = begin; item < end; item++) {
        if (task.theirs.dtype == EB_F64)
            eb_move_rows_f64(action, &task, item);
        else
            eb_move_rows_f32(action, &task, item);
    }
}

APART void join_rows(const eb_exchange_task *task, uint64_t begin, uint64_t end) {
    move_rows(EB_JOIN_ROWS, task, begin, end);
}

APART void split_gradients(const eb_exchange_task *task, uint64_t begin, uint64_t end) {
    move_rows(EB_SPLIT_GRADIENTS, task, begin, end);
}

static void take_part(const eb_model *model, const eb_exchange_task *task, uint64_t part, uint64_t parts) {
    const eb_row_kernels *kernels = task->theirs.dtype == EB_F64 ? eb_f64_kernels() : eb_device_kernels(model);
    const uint64_t begin = task->items * part / parts, end = task->items * (part + 1) / parts;
    if (task->action == EB_JOIN_ROWS) {
        join_rows(task, begin, end);
    } else if (task->action == EB_SPLIT_GRADIENTS) {
        split_gradients(task, begin, end);
    } else if (task->action == EB_WEIGH_GRADIENTS) {
        move_rows(EB_WEIGH_GRADIENTS, task, begin, end);
    } else if (task->action == EB_GATHER_ROWS) {
        const uint64_t ids = task->routing.batch.index_count;
        eb_cpu_gather_rows(kernels, task, (uint32_t)(ids * part / parts), (uint32_t)(ids * (part + 1) / parts));
    } else if (task->action == EB_SUM_GRADIENTS) {
        const uint64_t stretches = eb_divide_up(task->count, task->sum.stretch);
        for (uint64_t stretch = stretches * part / parts; stretch < stretches * (part + 1) / parts; stretch++)
            eb_cpu_sum_stretch(kernels, task, (uint32_t)stretch);
    } else {
        take_range(task, begin, end);
    }
}

static eb_error run(const eb_device *device, const eb_exchange_task *task, void *stream) {
    (void)stream;
    const eb_model model = {.device = *device};
    const int threads = eb_threads_for(&model, (uint64_t)task->items * ELEMENTS_PER_ITEM);
#pragma omp parallel num_threads(threads)
    take_part(&model, task, (uint64_t)omp_get_thread_num(), (uint64_t)omp_get_num_threads());
    return NULL;
}

static size_t workspace_bytes(size_t max_mark_words, uint32_t max_sorted) {
    (void)max_mark_words;
    return ((size_t)max_sorted + 2) * sizeof(uint32_t);
}

static eb_error count_marks(const uint32_t *marks, uint32_t *before, size_t words, void *workspace, size_t bytes,
                            void *stream) {
    (void)workspace, (void)bytes, (void)stream;
    uint32_t total = 0;
    for (size_t word = 0; word < words; total += eb_count_bits(marks[word++]))
        before[word] = total;
    return NULL;
}

/* A counting sort. */
static eb_error sort(const eb_routing *routing, uint32_t *sorted_firsts, uint32_t *sorted_positions, void *workspace,
                     size_t bytes, void *stream) {
    (void)bytes, (void)stream;
    const uint32_t count = routing->batch.index_count;
    uint32_t *next = memset(workspace, 0, workspace_bytes(0, count));
    for (uint32_t position = 0; position < count; position++)
        next[routing->firsts[position] + 1]++;
    for (uint32_t first = 0; first < count; first++)
        next[first + 1] += next[first];
    for (uint32_t position = 0; position < count; position++) {
        const uint32_t first = routing->firsts[position], at = next[first]++;
        sorted_firsts[at] = first;
        sorted_positions[at] = position;
    }
    return NULL;
}

static void find_winners(const eb_lookup *lookup, eb_winners *winners) {
    const eb_workspace work = eb_open_workspace(lookup, &(eb_batch){0});
    for (uint32_t feature = 0; feature < lookup->feature_count; feature++) {
        winners[feature].positions = eb_winners_of(&work, feature, 0);
        winners[feature].stride = (int64_t)work.winner_columns[lookup->feature_count];
    }
}

const eb_exchange_kernels eb_cpu_exchange_kernels = {run,  workspace_bytes, count_marks,
                                                     sort, find_winners,    eb_cpu_overflow_flag};
