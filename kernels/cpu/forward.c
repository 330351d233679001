/* The forward, and the per-sample weights' gradient, which walks the same bags. A task is a stretch of bags with about
 * the same work as any other. Bags longer than EB_CHUNK are left out of those, and shared among threads afterwards.
 * A task checks its ids just before it reads their rows, while the checked copies are in the nearest cache. */
#include "kernels/cpu/workspace.h"

/* In ids and bags together. */
#define SMALLEST_TASK 2048U
#define IDS_PER_CHECK 8192U
/* A table whose rows are read this many times each, in bags this long, mostly comes from a cache. */
#define READS_THAT_HIT 16

/* The first bag that has at least this many ids and bags before it. */
static uint32_t bag_after(const eb_workspace *work, size_t items) {
    uint32_t low = 0, high = work->bag_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if ((size_t)middle + work->starts[middle] - work->starts[0] < items)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_long(const eb_workspace *work, uint32_t bag) {
    return work->starts[bag + 1] - work->starts[bag] > EB_CHUNK;
}

static const eb_feature *feature_of(const eb_workspace *work, uint32_t bag) {
    return &work->lookup->features[bag / work->batch->size];
}

static const eb_table *table_of(const eb_workspace *work, uint32_t bag) {
    return &work->model->tables[feature_of(work, bag)->table];
}

static eb_sources sources_in(const eb_workspace *work, const eb_table *table) {
    return (eb_sources){.matrix = eb_weights_of(table),
                        .dim = table->dim,
                        .rows = work->rows,
                        .limit = INFINITY,
                        .guests = table->ids ? work->lookup->guests : NULL,
                        .guest_pitch = work->lookup->guest_pitch,
                        .mapped = table->map ? table : NULL,
                        .scales = work->batch->weights,
                        .scale_dtype = work->batch->weight_dtype};
}

/* Says where the results of these bags, all of one feature, go. Under mean, it counts their ids. */
static eb_runs runs_of(const eb_workspace *work, const eb_matrix *output, uint32_t first, uint32_t end) {
    const eb_feature *feature = feature_of(work, first);
    uint32_t sample = first % work->batch->size;
    eb_runs runs = {.starts = work->starts + first,
                    .count = end - first,
                    .out = eb_corner(output, sample, feature->column),
                    .factor = 1};
    if (feature->pooling == EB_MEAN) {
        for (uint32_t bag = first; bag < end; bag++) {
            uint32_t count = 0;
            for (size_t position = work->starts[bag]; position < work->starts[bag + 1]; position++)
                count += !(work->rows[position] & EB_SKIPPED);
            work->counts[bag] = count;
        }
        runs.divisors = work->counts + first;
    } else if (feature->pooling == EB_MAX && work->winners) {
        runs.winners = eb_winners_of(work, first / work->batch->size, sample);
        runs.winner_stride = (int64_t)work->winner_columns[work->lookup->feature_count];
    }
    return runs;
}

static bool mostly_hits(const eb_workspace *work, uint32_t feature) {
    const uint32_t reads = eb_feature_start(work, feature + 1) - eb_feature_start(work, feature);
    const uint32_t rows = work->model->tables[work->lookup->features[feature].table].rows;
    return reads / READS_THAT_HIT >= eb_greater(rows, work->batch->size);
}

/* The runs are in the feature of `bag`. */
static void reduce(const eb_workspace *work, uint32_t bag, const eb_runs *runs) {
    const eb_table *table = table_of(work, bag);
    const eb_row_kernels *kernels = eb_kernels_for(work->model, table);
    eb_sources sources = sources_in(work, table);
    sources.listed = runs->starts[runs->count];
    const size_t id_bytes = eb_dtype_size(work->batch->index_dtype);
    const eb_next_ids next = {(uintptr_t)work->batch->indices + IDS_PER_CHECK * id_bytes,
                              (uintptr_t)work->rows + IDS_PER_CHECK * sizeof *work->rows, id_bytes};
    if (mostly_hits(work, bag / work->batch->size))
        sources.next_ids = &next;
    (feature_of(work, bag)->pooling == EB_MAX ? kernels->max : kernels->sum)(&sources, runs);
}

/* Pools short bags of one feature. This, and the others that check ids, return how many are bad. */
static uint32_t pool_bags(const eb_workspace *work, const eb_matrix *output, uint32_t first, uint32_t last) {
    const uint32_t *starts = work->starts;
    uint32_t bad = 0;
    for (uint32_t end = 0; first < last; first = end) {
        end = starts[last] - starts[first] <= IDS_PER_CHECK ? last : eb_bag_at(work, starts[first] + IDS_PER_CHECK);
        bad += eb_check_ids(work, feature_of(work, first), starts[first], starts[end]);
        eb_runs runs = runs_of(work, output, first, end);
        reduce(work, first, &runs);
    }
    return bad;
}

static uint32_t pool_short_bags(const eb_workspace *work, const eb_matrix *output, uint32_t first, uint32_t last,
                                bool any_long) {
    const uint32_t size = work->batch->size;
    uint32_t bad = 0;
    while (first < last) {
        uint32_t limit = eb_lesser(last, (first / size + 1) * size), end = any_long ? first : limit;
        while (end < limit && !is_long(work, end))
            end++;
        bad += pool_bags(work, output, first, end);
        first = eb_greater(end, first + 1);
    }
    return bad;
}

static uint32_t *chunk_winners(const eb_workspace *work, size_t partial) {
    return work->chunk_winners ? work->chunk_winners + partial * (work->row_bytes / sizeof(uint32_t)) : NULL;
}

/* Pools the chunk of this bag that starts in positions[begin : end], if the bag is long and has one. */
static uint32_t pool_chunk(const eb_workspace *work, uint32_t bag, uint32_t begin, uint32_t end) {
    uint32_t bag_begin = work->starts[bag], bag_end = work->starts[bag + 1];
    uint32_t chunk = eb_next_chunk(bag_begin, eb_greater(begin, bag_begin));
    if (!is_long(work, bag) || chunk >= eb_lesser(end, bag_end))
        return 0;
    size_t partial = eb_partial_number(bag_begin, chunk);
    uint32_t starts[] = {chunk, eb_lesser(chunk + EB_CHUNK, bag_end)};
    uint32_t bad = eb_check_ids(work, feature_of(work, bag), starts[0], starts[1]);
    reduce(work, bag,
           &(eb_runs){.starts = starts,
                      .count = 1,
                      .out = eb_partial(work, table_of(work, bag), partial),
                      .factor = 1,
                      .winners = chunk_winners(work, partial)});
    return bad;
}

static void max_of_chunks(const eb_workspace *work, const eb_table *table, uint32_t begin, uint32_t end, eb_runs runs) {
    for (uint32_t column = 0; column < table->dim; column++) {
        double best = 0;
        uint32_t winner = EB_NO_ROW;
        for (uint32_t chunk = begin; chunk < end && !isnan(best); chunk += EB_CHUNK) {
            size_t partial = eb_partial_number(begin, chunk);
            double value = eb_load_f64(eb_partial(work, table, partial).data, eb_sum_dtype(table), column);
            uint32_t position = chunk_winners(work, partial)[column];
            if (position != EB_NO_ROW && (winner == EB_NO_ROW || !(value <= best))) {
                best = value;
                winner = position;
            }
        }
        eb_store_f64(runs.out.data, runs.out.dtype, column, best);
        if (runs.winners)
            runs.winners[column] = winner;
    }
}

static void combine_chunks(const eb_workspace *work, const eb_matrix *output, uint32_t bag) {
    (feature_of(work, bag)->pooling == EB_MAX ? max_of_chunks : eb_sum_chunks)(
        work, table_of(work, bag), work->starts[bag], work->starts[bag + 1], runs_of(work, output, bag, bag + 1));
}

static uint32_t pool(const eb_workspace *work, const eb_matrix *output, bool any_long) {
    const uint32_t first = work->starts[0], last = work->starts[work->bag_count];
    const size_t items = (size_t)work->bag_count + last - first;
    const size_t task = (size_t)eb_turn(work, (uint32_t)(items / SMALLEST_TASK)) * SMALLEST_TASK;
    uint32_t bad = 0;
#pragma omp parallel reduction(+ : bad) num_threads(work->threads)
    {
#pragma omp for schedule(dynamic) nowait
        for (size_t item = 0; item < items; item += task)
            bad += pool_short_bags(work, output, bag_after(work, item), bag_after(work, item + task), any_long);
        if (any_long) {
            /* A long bag that meets a window holds its first position or its last. */
#pragma omp for schedule(dynamic)
            for (uint32_t begin = first; begin < last; begin += EB_CHUNK) {
                uint32_t end = eb_lesser(begin + EB_CHUNK, last);
                uint32_t head = eb_bag_at(work, begin), tail = eb_bag_at(work, end - 1);
                bad += pool_chunk(work, head, begin, end);
                if (tail != head)
                    bad += pool_chunk(work, tail, begin, end);
            }
#pragma omp for schedule(dynamic) nowait
            for (uint32_t begin = first; begin < last; begin += EB_CHUNK) {
                uint32_t tail = eb_bag_at(work, eb_lesser(begin + EB_CHUNK, last) - 1);
                if (is_long(work, tail) && work->starts[tail] >= begin)
                    combine_chunks(work, output, tail);
            }
        }
    }
    return bad;
}

static uint32_t copy_rows(const eb_workspace *work, const eb_matrix *output) {
    const uint32_t first = work->starts[0], last = work->starts[work->bag_count], width = work->lookup->width;
    eb_zero_rows(output, 0, first, width);
    eb_zero_rows(output, last, work->batch->index_count, width);
    uint32_t bad = 0;
#pragma omp parallel for schedule(dynamic) reduction(+ : bad) num_threads(work->threads)
    for (uint32_t task = first; task < last; task += EB_CHUNK) {
        uint32_t task_end = eb_lesser(task + EB_CHUNK, last);
        for (uint32_t begin = task, feature = eb_bag_at(work, task) / work->batch->size; begin < task_end; feature++) {
            uint32_t end = eb_lesser(eb_feature_start(work, feature + 1), task_end);
            const eb_table *table = &work->model->tables[work->lookup->features[feature].table];
            eb_sources sources = sources_in(work, table);
            sources.rows += begin;
            sources.listed = end - begin;
            bad += eb_check_ids(work, &work->lookup->features[feature], begin, end);
            eb_matrix out = eb_corner(output, begin, 0), rest = eb_corner(output, 0, table->dim);
            eb_kernels_for(work->model, table)->copy(&sources, end - begin, &out);
            eb_zero_rows(&rest, begin, end, width - table->dim);
            begin = end;
        }
    }
    return bad;
}

eb_error eb_cpu_forward(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream) {
    eb_workspace work = eb_open_workspace(lookup, batch);
    const uint32_t longest = eb_check_offsets(&work);
    if (longest == EB_BAD_BAG)
        return NULL;
    /* max_norm changes the tables, so it must know beforehand whether the batch is good. */
    if (lookup->has_max_norm && !*lookup->faulted && (eb_check_all_ids(&work) == 0 || lookup->model->skip_bad_indices))
        eb_apply_max_norm(&work);
    eb_report_bad_ids(&work, lookup->pooled ? pool(&work, output, longest > EB_CHUNK) : copy_rows(&work, output));
    return NULL;
}

static double weight_gradient_at(const eb_workspace *work, const eb_matrix *gradient, uint32_t bag, uint32_t position) {
    const eb_feature *feature = feature_of(work, bag);
    const eb_table *table = &work->model->tables[feature->table];
    const eb_sources sources = sources_in(work, table);
    double dot =
        eb_kernels_for(work->model, table)
            ->dot(&sources, work->rows[position], eb_element(gradient, bag % work->batch->size, feature->column),
                  gradient->dtype, work->model->max_gradient);
    return feature->pooling == EB_MEAN ? dot / work->counts[bag] : dot;
}

eb_error eb_cpu_weight_gradient(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *out,
                                void *stream) {
    if (batch->index_count == 0)
        return NULL;
    memset(out, 0, (size_t)batch->index_count * eb_dtype_size(batch->weight_dtype));
    if (*lookup->faulted)
        return NULL;
    eb_workspace work = eb_open_workspace(lookup, batch);
    const uint32_t first = work.starts[0], last = work.starts[work.bag_count];
#pragma omp parallel for schedule(dynamic) num_threads(work.threads)
    for (uint32_t task = first; task < last; task += EB_CHUNK) {
        uint32_t bag = eb_bag_at(&work, task);
        for (uint32_t position = task; position < eb_lesser(task + EB_CHUNK, last); position++) {
            while (work.starts[bag + 1] <= position)
                bag++;
            if (!(work.rows[position] & EB_SKIPPED))
                eb_store_f64(out, batch->weight_dtype, position, weight_gradient_at(&work, gradient, bag, position));
        }
    }
    return NULL;
}
