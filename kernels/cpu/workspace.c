#include "kernels/cpu/workspace.h"

/* A thread's scratch holds a radix histogram, or some rows' sums. */
#define SCRATCH_BYTES (EB_MOST_DIGITS * sizeof(uint32_t))

static size_t padded(uint32_t dim) {
    return eb_divide_up(dim, EB_MAX_LANES) * EB_MAX_LANES;
}

/* Also writes where each feature's winners start, if asked. */
static size_t winner_width(const eb_lookup *lookup, size_t *columns) {
    size_t width = 0;
    for (uint32_t f = 0; f < lookup->feature_count; f++) {
        const eb_feature *feature = &lookup->host_features[f];
        if (columns)
            columns[f] = width;
        if (feature->pooling == EB_MAX)
            width += padded(lookup->model->host_tables[feature->table].dim);
    }
    return width;
}

static eb_workspace lay_out(const eb_lookup *lookup, eb_carver *carver) {
    eb_workspace work = {.lookup = lookup, .model = lookup->model};
    size_t ids = lookup->max_indices, bags = (size_t)lookup->feature_count * lookup->max_batch_size;
    size_t windows = eb_divide_up(ids, EB_CHUNK), chunks = ids > EB_CHUNK ? 2 * windows : 0;
    bool trains = !lookup->forward_only, groups = trains || lookup->has_max_norm;
    work.row_bytes = padded(lookup->max_dim) * (lookup->has_f64 ? sizeof(double) : sizeof(float));
    work.scratch_bytes = work.row_bytes > SCRATCH_BYTES ? work.row_bytes : SCRATCH_BYTES;

    work.starts = eb_carve(carver, bags + 1, sizeof(uint32_t));
    work.rows = eb_carve(carver, ids, sizeof(uint32_t));
    if (lookup->has_mean)
        work.counts = eb_carve(carver, bags, sizeof(uint32_t));
    work.partials = eb_carve(carver, chunks, work.row_bytes);
    if (lookup->has_max)
        work.chunk_winners = eb_carve(carver, chunks, work.row_bytes);
    if (lookup->has_max && trains) {
        work.winner_columns = eb_carve(carver, lookup->feature_count + 1, sizeof(size_t));
        size_t width = winner_width(lookup, work.winner_columns);
        if (work.winner_columns)
            work.winner_columns[lookup->feature_count] = width;
        work.winners = eb_carve(carver, width * lookup->max_batch_size, sizeof(uint32_t));
    }
    if (groups) {
        work.entries = eb_carve(carver, ids, sizeof(uint64_t));
        work.spare = eb_carve(carver, ids, sizeof(uint64_t));
        work.bags = eb_carve(carver, ids, sizeof(uint32_t));
        work.spans = eb_carve(carver, lookup->segment_count + 1, sizeof(eb_span));
        work.windows = eb_carve(carver, windows, sizeof(eb_window));
        size_t threads = eb_threads_for(lookup->model, (ids + bags) * (lookup->max_dim + EB_MAX_LANES));
        work.scratch = eb_carve(carver, threads, work.scratch_bytes);
    }
    return work;
}

size_t eb_cpu_lookup_bytes(const eb_lookup *lookup) {
    eb_carver carver = {0};
    lay_out(lookup, &carver);
    return carver.bytes;
}

eb_workspace eb_open_workspace(const eb_lookup *lookup, const eb_batch *batch) {
    eb_workspace work = lay_out(lookup, &(eb_carver){.base = lookup->workspace});
    work.batch = batch;
    work.bag_count = lookup->feature_count * batch->size;
    uint64_t items = (uint64_t)batch->index_count + work.bag_count;
    work.threads = eb_threads_for(lookup->model, items * (lookup->max_dim + EB_MAX_LANES));
    return work;
}

uint32_t eb_bag_at(const eb_workspace *work, uint32_t position) {
    uint32_t low = 0, high = work->bag_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (work->starts[middle + 1] <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Every window looks for the end of its last run. That is usually near `begin`, and far entries are not in a cache, so
 * the search first takes growing steps. They double the reads of a search whose answer is near `end`. */
uint32_t eb_first_entry(const uint64_t *entries, uint32_t begin, uint32_t end, uint32_t row) {
    size_t step = 1;
    for (; step < end - begin && eb_row_of(entries[begin + step - 1]) < row; step *= 2)
        begin += (uint32_t)step;
    end = step < end - begin ? begin + (uint32_t)step : end;
    while (begin < end) {
        uint32_t middle = begin + (end - begin) / 2;
        if (eb_row_of(entries[middle]) < row)
            begin = middle + 1;
        else
            end = middle;
    }
    return begin;
}

void eb_sum_chunks(const eb_workspace *work, const eb_table *table, uint32_t begin, uint32_t end, eb_runs runs) {
    static const uint32_t one_source[] = {0, 1};
    const eb_row_kernels *kernels = eb_kernels_for(work->model, table);
    eb_matrix total = eb_partial(work, table, eb_partial_number(begin, begin));
    for (uint32_t chunk = begin + EB_CHUNK; chunk < end; chunk += EB_CHUNK)
        kernels->add(total.data, eb_partial(work, table, eb_partial_number(begin, chunk)).data, table->dim);
    runs.starts = one_source;
    runs.count = 1;
    eb_sources source = eb_one_source(total, table->dim);
    kernels->sum(&source, &runs);
}
