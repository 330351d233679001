/* Building and checking a batch. Later stages read only the checked copies of its offsets and ids. */
#include "kernels/cpu/workspace.h"

/* In offsets or in ids. */
#define TASK_SIZE 16384U

static void store_offset(void *offsets, eb_dtype dtype, size_t at, int64_t value) {
    if (dtype == EB_I64)
        ((int64_t *)offsets)[at] = value;
    else
        ((int32_t *)offsets)[at] = (int32_t)value;
}

/* The offset `step` after `offset`; or -1, which the forward refuses, if either is negative or it does not fit. */
static int64_t advance(int64_t offset, int64_t length, eb_dtype dtype) {
    int64_t most = dtype == EB_I64 ? INT64_MAX : INT32_MAX;
    return offset < 0 || length < 0 || length > most - offset ? -1 : offset + length;
}

eb_error eb_cpu_offsets_from_lengths(const eb_lookup *lookup, const void *lengths, eb_dtype length_dtype,
                                     uint32_t count, void *offsets, eb_dtype offset_dtype, void *stream) {
    int64_t offset = 0;
    for (uint32_t bag = 0; bag < count; bag++) {
        int64_t length = eb_load_integer(lengths, length_dtype, bag);
        store_offset(offsets, offset_dtype, bag, offset);
        offset = advance(offset, length, offset_dtype);
    }
    store_offset(offsets, offset_dtype, count, offset);
    return NULL;
}

eb_error eb_cpu_offsets_from_starts(const void *const *host_starts, const int64_t *host_totals, eb_dtype start_dtype,
                                    uint32_t feature_count, uint32_t batch_size, void *offsets, eb_dtype offset_dtype,
                                    void *stream) {
    int64_t base = 0;
    size_t bag = 0;
    for (uint32_t feature = 0; feature < feature_count; feature++) {
        for (uint32_t sample = 0; sample < batch_size; sample++) {
            int64_t start = eb_load_integer(host_starts[feature], start_dtype, sample);
            bool good = start <= (sample == 0 ? 0 : host_totals[feature]);
            store_offset(offsets, offset_dtype, bag++, good ? advance(base, start, offset_dtype) : -1);
        }
        base = advance(base, host_totals[feature], offset_dtype);
    }
    store_offset(offsets, offset_dtype, bag, batch_size == 0 ? 0 : base);
    return NULL;
}

static void report(const eb_workspace *work, eb_fault_kind kind, uint32_t bag, int64_t value) {
    uint32_t size = work->batch->size;
    *work->lookup->faulted = 1;
    work->model->counters->bad_batches++;
    eb_post_fault(work->model, (eb_fault){kind, work->lookup->features[bag / size].id, bag % size, value});
}

static void report_first_bad_bag(const eb_workspace *work) {
    const eb_batch *batch = work->batch;
    for (uint32_t bag = 0; bag < work->bag_count; bag++) {
        int64_t begin = eb_load_integer(batch->offsets, batch->offset_dtype, bag);
        int64_t end = eb_load_integer(batch->offsets, batch->offset_dtype, bag + 1);
        if (eb_is_bad_bag(batch, begin, end)) {
            report(work, EB_FAULT_OFFSET, bag, begin < 0 ? begin : end);
            return;
        }
    }
}

uint32_t eb_check_offsets(const eb_workspace *work) {
    const eb_batch *batch = work->batch;
    const uint32_t bags = work->bag_count;
    uint32_t longest = 0;
    work->starts[0] = bags > 0 ? (uint32_t)eb_load_integer(batch->offsets, batch->offset_dtype, 0) : 0;
#pragma omp parallel for reduction(max : longest) num_threads(eb_threads_for(work->model, bags))
    for (uint32_t bag = 0; bag < bags; bag += TASK_SIZE) {
        uint32_t end = eb_lesser(bag + TASK_SIZE, bags);
        longest = eb_greater(longest, eb_device_kernels(work->model)->check_offsets(batch, bag, end, work->starts));
    }
    *work->lookup->faulted = longest == EB_BAD_BAG || (work->lookup->vetoed && *work->lookup->vetoed);
    if (longest == EB_BAD_BAG)
        report_first_bad_bag(work);
    return longest;
}

uint32_t eb_check_ids(const eb_workspace *work, const eb_feature *feature, uint32_t begin, uint32_t end) {
    const uint32_t limit = eb_index_limit(&work->model->tables[feature->table]);
    return eb_device_kernels(work->model)->check_ids(work->batch, begin, end, limit, feature->padding, work->rows);
}

uint32_t eb_check_all_ids(const eb_workspace *work) {
    const uint32_t first = work->starts[0], last = work->starts[work->bag_count];
    uint32_t bad = 0;
#pragma omp parallel for reduction(+ : bad) num_threads(eb_threads_for(work->model, last - first))
    for (uint32_t task = first; task < last; task += TASK_SIZE) {
        uint32_t task_end = eb_lesser(task + TASK_SIZE, last);
        for (uint32_t begin = task, feature = eb_bag_at(work, task) / work->batch->size; begin < task_end; feature++) {
            uint32_t end = eb_lesser(eb_feature_start(work, feature + 1), task_end);
            bad += eb_check_ids(work, &work->lookup->features[feature], begin, end);
            begin = end;
        }
    }
    return bad;
}

void eb_report_bad_ids(const eb_workspace *work, uint32_t count) {
    if (work->model->skip_bad_indices) {
        work->model->counters->skipped_indices += count;
    } else if (count > 0) {
        uint32_t position = work->starts[0];
        while (work->rows[position] != EB_NO_ROW)
            position++;
        report(work, EB_FAULT_INDEX, eb_bag_at(work, position),
               eb_load_integer(work->batch->indices, work->batch->index_dtype, position));
    }
}
