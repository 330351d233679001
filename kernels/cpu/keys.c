/* Keyed tables on the CPU: the passes of kernels/keys/ on OpenMP threads, and memory that grows. */
#include "kernels/cpu/workspace.h"

#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#define EB_TOGETHER EB_INLINE
#define EB_RUN 32
#include "kernels/keys/settle.h"

#define POSITIONS_PER_TASK 4096U
#define TASKS_PER_THREAD 2U /* at least, for an even load */
#define CHUNK 1024U
#define AHEAD 48U
#define FETCHED_BYTES 256U /* of a row that is about to be written; the processor fetches the rest by itself */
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

/* eb_is_cheap for neighbouring rows, in operations that the compiler turns into vectors of 32 bits. */
EB_INLINE uint32_t cheap_neighbours(const eb_sweep *sweep, uint32_t row, uint64_t limit, uint32_t width) {
    static const uint32_t bits[EB_SWEPT_AT_ONCE] = {0x1,   0x2,   0x4,   0x8,   0x10,   0x20,   0x40,   0x80,
                                                    0x100, 0x200, 0x400, 0x800, 0x1000, 0x2000, 0x4000, 0x8000};
    const uint32_t *history = eb_last_used(&sweep->history, row), most_uses = limit >> 32, least_age = ~(uint32_t)limit;
    uint32_t cheap = 0;
#pragma omp simd reduction(| : cheap)
    for (size_t i = 0; i < EB_SWEPT_AT_ONCE; i++) {
        const uint32_t age = sweep->now - history[i * width], uses = width == 2 ? history[i * 2 + 1] & EB_MOST_USES : 0;
        cheap |= bits[i] & -(uint32_t)((age > sweep->protected_age) &
                                       ((uses < most_uses) | ((uses == most_uses) & (age >= least_age))));
    }
    return cheap;
}

EB_TOGETHER uint32_t eb_cheap_rows(const eb_sweep *sweep, uint32_t first, uint64_t limit) {
    const uint32_t row = eb_row_past_hand(sweep, first);
    if (eb_greater(first, row) + EB_SWEPT_AT_ONCE <= sweep->rows) /* they pass neither the hand nor the last row */
        return sweep->history.width == 2 ? cheap_neighbours(sweep, row, limit, 2)
                                         : cheap_neighbours(sweep, row, limit, 1);
    uint32_t cheap = 0;
    for (uint32_t i = 0; i < EB_SWEPT_AT_ONCE; i++)
        cheap |= (uint32_t)eb_is_cheap(sweep, first + i, limit) << i;
    return cheap;
}

EB_TOGETHER void eb_write_fresh_rows(const eb_key_job *job, const eb_worker *worker, const eb_fresh_row own[EB_RUN]) {
    eb_fresh_row rows[EB_RUN];
    uint32_t count = 0;
    for (uint32_t i = 0; i < EB_RUN; i++) {
        rows[count] = own[i];
        count += own[i].index != EB_NO_ROW;
    }
    for (const eb_fresh_row *row = rows; row < rows + count; row++) {
        const size_t bytes = eb_weight_pitch(&job->tables[row->table]);
        eb_prefetch((uintptr_t)eb_fresh_weights(job, *row), bytes < FETCHED_BYTES ? bytes : FETCHED_BYTES);
    }
    for (const eb_fresh_row *row = rows; row < rows + count; row++) {
        const eb_table *table = &job->tables[row->table];
        const eb_key_map *map = &job->maps[row->table];
        const uint64_t key = eb_key_for_id(eb_step_key(table->key, 0), row->id);
        eb_kernels_for(worker->model, table)
            ->initialize(table, eb_fresh_weights(job, *row), map->init, map->init_value, key, (uint32_t)row->id);
        if (row->index < EB_FIRST_GUEST)
            eb_renew_state(table, map, row->index, ALONE);
    }
}

static void pass_through(const eb_key_job *job, const eb_key_reader *reader, uint32_t begin, uint32_t end) {
    for (uint32_t position = begin; position < end; position++) {
        eb_check_ordinary_id(job, reader, eb_raw_id(job, position));
        eb_set_index(job, position, eb_raw_id(job, position));
    }
}

/* Most searches end in the id's home bucket, and do so here without a branch. The others are put off until their next
 * bucket has arrived. One loop does all that it can while it waits for buckets. */
static void look_up_chunk(const eb_key_job *job, const eb_key_reader *reader, uint32_t first, uint32_t count,
                          int64_t *ids, uint32_t *rows) {
    const eb_key_index index = reader->index;
    const eb_row_history history = eb_keeps_history(reader) ? reader->history : (eb_row_history){rows, 0};
    uint32_t homes[CHUNK], put_off[CHUNK], put_off_count = 0;
    for (uint32_t asked = 0; asked < count + AHEAD; asked++) {
        if (asked < count) {
            ids[asked] = eb_raw_id(job, first + asked);
            homes[asked] = eb_home_bucket(&index, ids[asked]);
            __builtin_prefetch(&index.buckets[homes[asked]]);
        }
        if (asked < AHEAD)
            continue;
        const uint32_t i = asked - AHEAD;
        const eb_bucket *home = &index.buckets[homes[i]];
        const uint32_t found = eb_search_bucket(home, ids[i]);
        eb_fetch_ahead(eb_last_used(&history, found - (found != 0)));
        rows[i] = found - 1;
        put_off[put_off_count] = i;
        put_off_count += (found == 0) & (home->passed != 0);
    }
    for (uint32_t p = 0; p < put_off_count; p++)
        __builtin_prefetch(&index.buckets[eb_next_bucket(&index, homes[put_off[p]])]);
    for (uint32_t p = 0; p < put_off_count; p++)
        rows[put_off[p]] = eb_find_row(&index, ids[put_off[p]]);
    for (uint32_t i = 0; reader->padding != EB_NO_ROW && i < count; i++)
        rows[i] = eb_is_padding_id(reader, ids[i]) ? reader->padding : rows[i];
}

/* As eb_use_row, for a thread that has the table to itself. */
EB_INLINE eb_key_note use_row_alone(const eb_key_reader *reader, uint32_t row, uint32_t count) {
    uint32_t *last_used = eb_last_used(&reader->history, row), *uses = eb_uses_of(&reader->history, row);
    const eb_key_note note = {reader->table, row, *last_used, uses ? count : 0};
    *last_used = reader->now;
    if (uses)
        *uses = eb_lesser(*uses + count, EB_MOST_USES);
    return note;
}

static void use_rows(const eb_key_job *job, const eb_key_reader *reader, bool is_alone, uint32_t first,
                     const uint32_t *rows, uint32_t count) {
    uint32_t found[CHUNK], found_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        found[found_count] = i;
        found_count += rows[i] < EB_FIRST_GUEST;
    }
    eb_key_note *notes = job->space.notes + eb_atomic_add(&job->space.header->note_count, found_count);
    for (uint32_t f = 0; is_alone && f < found_count; f++)
        notes[f] = use_row_alone(reader, rows[found[f]], eb_repeats(job, first + found[f]));
    for (uint32_t f = 0; !is_alone && f < found_count; f++)
        notes[f] = eb_use_row(reader, rows[found[f]], eb_repeats(job, first + found[f]));
}

static void point_at_guests(const eb_key_job *job, const eb_key_reader *reader, uint32_t first, const int64_t *ids,
                            uint32_t *rows, uint32_t count) {
    uint32_t missed[CHUNK], missed_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        missed[missed_count] = i;
        missed_count += rows[i] == EB_NO_ROW;
    }
    for (uint32_t m = 0; m < missed_count; m++)
        rows[missed[m]] = eb_guest_for(job, reader->unseen_zeros, first + missed[m]);
    if (missed_count == 0 || !eb_lists_misses(reader))
        return;
    eb_key_miss *misses = job->space.misses + eb_atomic_add(&job->space.header->miss_count, missed_count);
    for (uint32_t m = 0; m < missed_count; m++)
        misses[m] = eb_miss_of(reader, ids[missed[m]], first + missed[m], eb_repeats(job, first + missed[m]));
}

/* Each occurrence is a group of its own. The threads share the lists' lengths, so a list grows once for a chunk. */
static void find_in_feature(const eb_key_job *shared_job, uint32_t feature, uint32_t begin, uint32_t end,
                            bool is_alone) {
    const eb_key_job job = *shared_job; /* a copy that the stores below cannot alias */
    const eb_key_reader reader = eb_reader_of(&job, feature);
    if (!reader.index.buckets) {
        pass_through(&job, &reader, begin, end);
        return;
    }
    for (uint32_t first = begin; first < end; first += CHUNK) {
        const uint32_t count = eb_lesser(CHUNK, end - first);
        int64_t ids[CHUNK];
        uint32_t rows[CHUNK];
        look_up_chunk(&job, &reader, first, count, ids, rows);
        if (eb_keeps_history(&reader))
            use_rows(&job, &reader, is_alone, first, rows, count);
        point_at_guests(&job, &reader, first, ids, rows, count);
        for (uint32_t i = 0; i < count; i++)
            eb_set_index(&job, first + i, rows[i]);
    }
}

/* The first feature that ends after a position, or the count of features. Under bad offsets, any. */
static uint32_t first_feature_past(const eb_key_job *job, uint32_t position) {
    uint32_t low = 0;
    for (uint32_t high = job->feature_count; low < high;) {
        const uint32_t middle = (low + high) / 2;
        if (eb_feature_begin(job, middle + 1) <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

#define EACH_FEATURE_OF_TASK(job, f, task)                                                                             \
    for (uint32_t f = first_feature_past(job, task);                                                                   \
         f < (job)->feature_count && eb_feature_begin(job, f) < (task) + POSITIONS_PER_TASK; f++)

/* A feature of at most `longest` ids goes whole to the task in which it begins. Unless it shares its table, that
 * thread then needs no atomic operation, each of which costs as much as the search. */
static void find_in_task(const eb_key_job *job, uint32_t task, uint32_t longest) {
    EACH_FEATURE_OF_TASK(job, f, task) {
        const uint32_t begin = eb_feature_begin(job, f), end = eb_feature_begin(job, f + 1);
        if (end - begin > longest)
            find_in_feature(job, f, eb_greater(begin, task), eb_lesser(end, task + POSITIONS_PER_TASK), false);
        else if (begin >= task)
            find_in_feature(job, f, begin, end, job->segments[job->features[f].segment].member_count == 1);
    }
}

static int threads_for_ids(const eb_model *model, uint32_t ids) {
    return eb_threads_for(model, (uint64_t)ids * ELEMENTS_PER_ID);
}

static eb_error find(const eb_lookup *rows, const eb_key_job *job, void *stream) {
    const uint32_t count = job->batch.index_count, bags = job->feature_count * job->batch.size;
    const int threads = threads_for_ids(rows->model, count);
    bool is_good = true;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for reduction(& : is_good)
        for (uint32_t bag = 0; bag < bags; bag++)
            is_good &= eb_is_good_bag(job, bag);
#pragma omp for schedule(dynamic) nowait
        for (uint32_t task = 0; task < (is_good ? count : 0); task += POSITIONS_PER_TASK)
            find_in_task(job, task, threads == 1 ? count : count / (TASKS_PER_THREAD * (uint32_t)threads));
    }
    if (!is_good)
        eb_note_bad_input(job, EB_BAD_OFFSETS);
    /* The ids before the first bag and after the last. */
    for (uint32_t position = 0; position < eb_feature_begin(job, 0); position++)
        eb_set_index(job, position, 0);
    for (uint32_t position = eb_feature_begin(job, job->feature_count); position < count; position++)
        eb_set_index(job, position, 0);
    return NULL;
}

static eb_error settle(const eb_lookup *rows, const eb_key_job *job, eb_key_stages stages, void *stream) {
    const uint64_t elements = (uint64_t)job->space.header->miss_count * (ELEMENTS_PER_ID + rows->max_dim);
#pragma omp parallel num_threads(eb_threads_for(rows->model, elements))
    {
        uint64_t samples[EB_SAMPLE_ROWS + 1];
        const eb_worker worker = {0,       1,          (uint32_t)omp_get_thread_num(), (uint32_t)omp_get_num_threads(),
                                  samples, rows->model};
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
        EACH_FEATURE_OF_TASK(job, feature, task) {
            const uint32_t end = eb_lesser(eb_feature_begin(job, feature + 1), task + POSITIONS_PER_TASK);
            for (uint32_t position = eb_greater(eb_feature_begin(job, feature), task); position < end; position++) {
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
