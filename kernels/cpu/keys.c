/* Keyed tables on the CPU: the passes of kernels/keys/ on OpenMP threads, and memory that grows. */
#include "kernels/cpu/workspace.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#define EB_TOGETHER EB_INLINE
#include "kernels/keys/settle.h"

#define POSITIONS_PER_TASK 4096U
#define AHEAD 16U
/* A look-up waits for memory, so it is worth a thread as much as this many elements of a row are. */
#define ELEMENTS_PER_ID 16U

static const eb_lanes ALONE = {0, 1};

EB_TOGETHER void eb_meet_all(void){
#pragma omp barrier
}

EB_TOGETHER void eb_meet_crew(void) {
}

EB_TOGETHER uint32_t eb_sum_before(uint32_t value, uint32_t *total) {
    *total = value;
    return 0;
}

EB_TOGETHER void eb_count_uses(uint32_t *uses, uint32_t more) {
    eb_add_uses(uses, more);
}

EB_TOGETHER void eb_write_fresh_rows(const eb_key_job *job, eb_fresh_row own) {
    if (own.index != EB_NO_ROW)
        eb_write_fresh_row(job, own, ALONE);
}

/* The feature that holds a position, or EB_NO_ROW, and where its positions end: after this one, and by `last`. */
static uint32_t feature_at(const eb_key_job *job, uint32_t position, uint32_t last, uint32_t *end) {
    uint32_t begun = 0, high = job->feature_count + 1;
    while (begun < high) {
        uint32_t middle = (begun + high) / 2;
        if (eb_feature_begin(job, middle) <= position)
            begun = middle + 1;
        else
            high = middle;
    }
    bool past_all = begun > job->feature_count;
    *end = past_all ? last : eb_lesser(eb_greater(eb_feature_begin(job, begun), position + 1), last);
    return past_all ? EB_NO_ROW : begun - 1;
}

/* Three stages, each AHEAD positions behind the one before, so that what one asks of memory is there for the next: an
 * id's bucket, and then its row's history. */
static void find_in_feature(const eb_key_job *shared_job, uint32_t feature, uint32_t begin, uint32_t end) {
    const eb_key_job job = *shared_job; /* a copy that the stores below cannot alias */
    const eb_key_reader reader = eb_reader_of(&job, feature);
    uint32_t rows[AHEAD];
    for (uint32_t asked = begin; asked < end + 2 * AHEAD; asked++) {
        const uint32_t found = asked - AHEAD, translated = found - AHEAD;
        uint32_t *row = &rows[asked % AHEAD];
        if (asked < end && reader.index.buckets)
            __builtin_prefetch(&reader.index.buckets[eb_home_bucket(&reader.index, eb_raw_id(&job, asked))]);
        if (asked >= begin + 2 * AHEAD) {
            uint32_t *uses = eb_translate(&job, &reader, translated, eb_raw_id(&job, translated), *row);
            if (uses)
                eb_add_uses(uses, eb_repeats(&job, translated));
        }
        if (asked >= begin + AHEAD && found < end) {
            *row = eb_look_up(&reader, eb_raw_id(&job, found));
            if (reader.counts && reader.history.width > 0 && *row < EB_FIRST_GUEST)
                __builtin_prefetch(eb_last_used(&reader.history, *row), 1);
        }
    }
}

static int threads_for_ids(const eb_model *model, uint32_t ids) {
    return eb_threads_for(model, (uint64_t)ids * ELEMENTS_PER_ID);
}

static eb_error find(const eb_lookup *rows, const eb_key_job *job, void *stream) {
    const uint32_t count = job->batch.index_count, bags = job->feature_count * job->batch.size;
#pragma omp parallel num_threads(threads_for_ids(rows->model, count))
    {
#pragma omp for schedule(dynamic) nowait
        for (uint32_t task = 0; task < count; task += POSITIONS_PER_TASK) {
            uint32_t last = eb_lesser(task + POSITIONS_PER_TASK, count), end = 0;
            for (uint32_t begin = task; begin < last; begin = end) {
                uint32_t feature = feature_at(job, begin, last, &end);
                if (feature != EB_NO_ROW)
                    find_in_feature(job, feature, begin, end);
                for (uint32_t position = begin; feature == EB_NO_ROW && position < end; position++)
                    eb_pass_on(job, position, 0);
            }
        }
#pragma omp for nowait
        for (uint32_t bag = 0; bag < bags; bag++)
            if (!eb_is_good_bag(job, bag))
                eb_note_bad_input(job, EB_BAD_OFFSETS);
    }
    return NULL;
}

static eb_error settle(const eb_lookup *rows, const eb_key_job *job, eb_key_stages stages, void *stream) {
    const uint64_t elements = (uint64_t)job->space.header->miss_count * (ELEMENTS_PER_ID + rows->max_dim);
#pragma omp parallel num_threads(eb_threads_for(rows->model, elements))
    {
        uint64_t samples[EB_SAMPLE_ROWS + 1];
        const eb_worker worker = {0, 1, (uint32_t)omp_get_thread_num(), (uint32_t)omp_get_num_threads(), samples};
        eb_fault fault = eb_settle(job, &worker, stages);
        if (fault.kind != EB_FAULT_NONE) {
            rows->model->counters->bad_batches++;
            eb_post_fault(rows->model, fault);
        }
    }
    return NULL;
}

static eb_error review(const eb_lookup *rows, const eb_key_job *job, eb_key_review how, void *stream) {
    const uint32_t count = job->batch.index_count;
    /* The backward reads the copy of the rows that the forward checked, and not the translated batch. */
    uint32_t *checked = eb_open_workspace(rows, &job->batch).rows;
    for (uint32_t segment = 0; how.holds && segment < job->segment_count; segment++)
        eb_begin_holding(job, segment);
#pragma omp parallel for schedule(dynamic) num_threads(threads_for_ids(rows->model, count))
    for (uint32_t task = 0; task < count; task += POSITIONS_PER_TASK) {
        uint32_t last = eb_lesser(task + POSITIONS_PER_TASK, count), end = 0;
        for (uint32_t begin = task; begin < last; begin = end) {
            uint32_t feature = feature_at(job, begin, last, &end);
            for (uint32_t position = begin; feature != EB_NO_ROW && position < end; position++) {
                uint32_t before = eb_index_at(job, position);
                eb_review_position(job, how, feature, position);
                if (eb_index_at(job, position) != before)
                    checked[position] = eb_index_at(job, position);
            }
        }
    }
    return NULL;
}

static eb_error edit(const eb_model *model, const eb_key_edit *change) {
#pragma omp parallel for num_threads(threads_for_ids(model, change->count))
    for (uint32_t item = 0; item < change->count; item++)
        eb_edit_item(change, item, ALONE);
    return NULL;
}

/* The system would promise more than it has, and kill the process later. */
static bool grow(const eb_device *device, eb_region *region, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), rounded = eb_divide_up(bytes, page) * page;
    if (rounded <= region->bytes)
        return true;
    if (rounded - region->bytes > eb_cpu_free_bytes(device, EB_DEVICE_MEMORY))
        return false;
    void *data = region->data ? mremap(region->data, region->bytes, rounded, MREMAP_MAYMOVE)
                              : mmap(NULL, rounded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return false;
    madvise(data, rounded, MADV_HUGEPAGE);
    *region = (eb_region){data, rounded, NULL};
    return true;
}

static void release(const eb_device *device, eb_region *region) {
    if (region->data)
        munmap(region->data, region->bytes);
    *region = (eb_region){0};
}

static eb_error await(const eb_event *event) {
    return NULL;
}

const eb_key_kernels eb_cpu_key_kernels = {
    .grow = grow, .release = release, .edit = edit, .await = await, .find = find, .settle = settle, .review = review};
