/* Sums the gradient by row. A task is a window of the sorted entries: it sums the short runs and the chunks of long
 * runs that start in it. Once all chunks are there, the window in which a long run starts combines them. */
#include "kernels/cpu/backward.h"

#include <omp.h>

/* The last short run of a window may end a chunk's length past it. */
#define MOST_SOURCES (2 * EB_CHUNK)
/* So many bytes of sums are still in the first-level cache when their ending reads them. */
#define SUMS_BYTES 16384
#define READS_WORTH_PACKING 4
/* See looks_like_a_scan. Rows further apart than the step are no scan, and rows with more entries than that take too
 * long over their sums for it to matter. */
#define WIDE_ROW_BYTES 256
#define SCAN_STEP 6
#define PILE_BITS 4

/* Where some occurrences' gradients lie, and what each is multiplied by. */
typedef struct source_lists {
    uint32_t rows[MOST_SOURCES], columns[MOST_SOURCES], positions[MOST_SOURCES];
    union {
        float f32[MOST_SOURCES];
        double f64[MOST_SOURCES];
    } scales; /* in the type of the sums */
    const uint32_t *winners[MOST_SOURCES];
} source_lists;

void eb_want_trainable(const eb_workspace *work) {
    for (uint32_t segment = 0; segment < work->lookup->segment_count; segment++)
        work->spans[segment].wanted = !eb_segment_table(work, segment)->frozen;
}

/* The usual case of list_any, in a loop so short that the reads of many entries overlap. */
static void list_weighted(const eb_workspace *work, uint32_t first_bag, const uint64_t *entries, uint32_t count,
                          source_lists *lists) {
    const uint32_t *bags = work->bags;
    const float *weights = work->batch->weights;
    for (uint32_t i = 0; i < count; i++) {
        lists->rows[i] = bags[(uint32_t)entries[i]] - first_bag;
        lists->scales.f32[i] = weights[(uint32_t)entries[i]];
    }
}

/* For a pooled lookup. Returns whether any of the entries is of a max feature. */
static bool list_any(const eb_workspace *work, uint32_t index, const uint64_t *entries, uint32_t count,
                     source_lists *lists) {
    const eb_lookup *lookup = work->lookup;
    const eb_batch *batch = work->batch;
    const uint32_t first_member = lookup->members[lookup->segments[index].first_member];
    const bool alone = lookup->segments[index].member_count == 1, by_position = work->spans[index].by_position;
    const bool is_f64 = eb_sum_dtype(eb_segment_table(work, index)) == EB_F64;
    bool any_max = false;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t position = (uint32_t)entries[i], bag = by_position ? work->bags[position] : position;
        uint32_t member = alone ? first_member : bag / batch->size, sample = bag - member * batch->size;
        const eb_feature *feature = &lookup->features[member];
        lists->rows[i] = sample;
        lists->columns[i] = feature->column;
        lists->positions[i] = position;
        double scale = batch->weights ? eb_load_f64(batch->weights, batch->weight_dtype, position) : 1;
        lists->winners[i] = NULL;
        if (feature->pooling == EB_MEAN) {
            scale /= work->counts[bag];
        } else if (feature->pooling == EB_MAX) {
            lists->winners[i] = eb_winners_of(work, member, sample);
            any_max = true;
        }
        if (is_f64)
            lists->scales.f64[i] = scale;
        else
            lists->scales.f32[i] = (float)scale;
    }
    return any_max;
}

static eb_sources find_sources(const eb_backward *backward, uint32_t index, const uint64_t *entries, uint32_t count,
                               source_lists *lists) {
    const eb_workspace *work = &backward->work;
    const eb_lookup *lookup = work->lookup;
    const eb_batch *batch = work->batch;
    const eb_segment *segment = &lookup->segments[index];
    const uint32_t first_member = lookup->members[segment->first_member];
    const bool alone = segment->member_count == 1;
    eb_sources sources = {.matrix = *backward->gradient,
                          .dim = eb_segment_table(work, index)->dim,
                          .rows = lists->rows,
                          .listed = count,
                          .limit = work->model->max_gradient,
                          .scale_dtype = eb_sum_dtype(eb_segment_table(work, index)),
                          .positions = lists->positions};
    if (backward->packed.data) {
        sources.matrix = backward->packed;
    } else if (alone) {
        sources.matrix = eb_corner(backward->gradient, 0, lookup->features[first_member].column);
    } else if (lookup->pooled) {
        sources.columns = lists->columns;
    }
    const uint32_t first_bag = lookup->pooled ? first_member * batch->size : 0;
    const bool sums_alone = alone && lookup->features[first_member].pooling == EB_SUM;
    if (!lookup->pooled || (sums_alone && !batch->weights)) {
        for (uint32_t i = 0; i < count; i++)
            lists->rows[i] = (uint32_t)entries[i] - first_bag;
        return sources;
    }
    sources.scales = &lists->scales;
    if (sums_alone && batch->weight_dtype == EB_F32 && sources.scale_dtype == EB_F32)
        list_weighted(work, first_bag, entries, count, lists);
    else if (list_any(work, index, entries, count, lists))
        sources.winners = lists->winners;
    return sources;
}

/* Runs that end in this thread's scratch, as many as fit. */
static eb_runs scratch_runs(const eb_workspace *work, const eb_table *table) {
    eb_dtype dtype = eb_sum_dtype(table);
    size_t stride = eb_divide_up(eb_greater(table->dim, 1), EB_MAX_LANES) * EB_MAX_LANES;
    return (eb_runs){.count =
                         eb_lesser((uint32_t)eb_divide_up(SUMS_BYTES, stride * eb_dtype_size(dtype)), EB_ENDING_ROWS),
                     .out = {work->scratch + omp_get_thread_num() * work->scratch_bytes, (int64_t)stride, dtype},
                     .factor = work->model->gradient_scale};
}

static void prefetch_next_window(const uint64_t *entry) {
    eb_prefetch((uintptr_t)entry + EB_CHUNK * sizeof *entry, 1);
}

/* Sums and ends up to EB_CHUNK runs: of equal rows if `grouped`, else of one entry each. */
static void end_runs(const eb_backward *backward, uint32_t segment, const uint64_t *entries, uint32_t count,
                     bool grouped, uint32_t rank) {
    const eb_table *table = eb_segment_table(&backward->work, segment);
    uint32_t rows[EB_CHUNK + 1], starts[EB_CHUNK + 1], lengths[EB_CHUNK], run_count = 0;
    const uint32_t *bags = backward->work.bags;
    const char *weights = backward->work.batch->weights;
    const size_t weight_bytes = eb_dtype_size(backward->work.batch->weight_dtype);
    for (uint32_t i = 0, previous = EB_NO_ROW; i < count; i++) {
        uint32_t row = eb_row_of(entries[i]);
        prefetch_next_window(entries + i);
        if (weights) { /* find_sources is about to read these, at scattered places */
            __builtin_prefetch(bags + (uint32_t)entries[i], 0, 2);
            __builtin_prefetch(weights + (uint32_t)entries[i] * weight_bytes, 0, 2);
        }
        rows[run_count] = row;
        starts[run_count] = i;
        run_count += row != previous || !grouped;
        previous = row;
    }
    starts[run_count] = count;

    source_lists lists;
    eb_sources sources = find_sources(backward, segment, entries, count, &lists);
    for (uint32_t run = 0; run < run_count && table->scale_grad_by_freq; run++)
        lengths[run] = starts[run + 1] - starts[run];
    const eb_runs all = {.starts = starts,
                         .count = run_count,
                         .factor = backward->work.model->gradient_scale,
                         .divisors = table->scale_grad_by_freq ? lengths : NULL};
    if (grouped && backward->shortcut && backward->shortcut(backward, segment, &sources, &all, rows))
        return;
    eb_runs runs = scratch_runs(&backward->work, table);
    for (uint32_t first = 0; first < run_count; first += runs.count) {
        runs.starts = starts + first;
        runs.count = eb_lesser(runs.count, run_count - first);
        runs.divisors = all.divisors ? all.divisors + first : NULL;
        runs.continues = first > 0;
        eb_kernels_for(backward->work.model, table)->sum(&sources, &runs);
        backward->ending(backward, segment,
                         &(eb_row_gradients){rows + first, runs.count, run_count - first, runs.out, !grouped},
                         rank + first);
    }
}

/* When an update walks up a table and takes one row in every few, the processor takes it for a scan, and fetches the
 * rows between as well. With wide rows that wastes much of the memory's speed. */
static bool looks_like_a_scan(const eb_table *table, const uint64_t *entries, uint32_t count) {
    if (count == 0 || (size_t)table->dim * eb_dtype_size(table->dtype) < WIDE_ROW_BYTES)
        return false;
    const uint32_t spanned = eb_row_of(entries[count - 1]) - eb_row_of(entries[0]);
    return spanned / SCAN_STEP < count && count / SCAN_STEP < spanned;
}

static uint32_t pile_of(uint64_t entry) {
    return eb_row_of(entry) * 0x9e3779b9U >> (32 - PILE_BITS);
}

/* Deals the entries into piles by a hash of their rows. A row's entries stay together, and in their order. */
static void deal_entries(const uint64_t *entries, uint32_t count, uint64_t *dealt) {
    uint32_t places[1 << PILE_BITS] = {0};
    for (uint32_t i = 0; i < count; i++)
        places[pile_of(entries[i])]++;
    for (uint32_t pile = 0, place = 0; pile < 1 << PILE_BITS; pile++) {
        uint32_t size = places[pile];
        places[pile] = place;
        place += size;
    }
    for (uint32_t i = 0; i < count; i++) {
        prefetch_next_window(entries + i);
        dealt[places[pile_of(entries[i])]++] = entries[i];
    }
}

static void sum_chunk(const eb_backward *backward, uint32_t segment, uint32_t run_begin, uint32_t run_end,
                      uint32_t chunk) {
    const eb_workspace *work = &backward->work;
    const eb_table *table = eb_segment_table(work, segment);
    uint32_t starts[] = {0, eb_lesser(EB_CHUNK, run_end - chunk)};
    source_lists lists;
    eb_sources sources = find_sources(backward, segment, work->entries + chunk, starts[1], &lists);
    eb_matrix out = eb_partial(work, table, eb_partial_number(run_begin, chunk));
    eb_kernels_for(work->model, table)
        ->sum(&sources, &(eb_runs){.starts = starts, .count = 1, .out = out, .factor = 1});
}

static bool starts_run(const eb_workspace *work, const eb_span *span, uint32_t i) {
    return i == span->begin || eb_row_of(work->entries[i]) != eb_row_of(work->entries[i - 1]);
}

/* The place among its table's distinct rows of the first that starts in this window. */
static uint32_t first_rank(const eb_span *span, const eb_window *window, uint32_t window_begin) {
    return span->begin >= window_begin ? 0 : window->rows_before - span->rows_before;
}

/* Takes what starts in entries[begin : end], which lie in one window and one span. */
static void sum_stretch(const eb_backward *backward, uint32_t segment, uint32_t begin, uint32_t end) {
    const eb_workspace *work = &backward->work;
    const uint64_t *entries = work->entries;
    const eb_span *span = &work->spans[segment];
    eb_window *window = &work->windows[begin / EB_CHUNK];
    uint32_t rank = first_rank(span, window, begin);
    if (!starts_run(work, span, begin)) {
        uint32_t row = eb_row_of(entries[begin]);
        uint32_t run_begin = eb_first_entry(entries, span->begin, begin, row);
        uint32_t run_end = eb_first_entry(entries, begin, span->end, row + 1);
        uint32_t chunk = eb_next_chunk(run_begin, begin);
        if (chunk < eb_lesser(run_end, end))
            sum_chunk(backward, segment, run_begin, run_end, chunk);
        if (run_end >= end)
            return;
        begin = run_end;
    }
    uint32_t last_row = eb_row_of(entries[end - 1]);
    uint32_t last_begin = eb_first_entry(entries, begin, end, last_row);
    end = eb_first_entry(entries, end, span->end, last_row + 1);
    if (end - last_begin > EB_CHUNK) {
        window->segment = segment;
        window->long_begin = last_begin;
        window->long_end = end;
        sum_chunk(backward, segment, last_begin, end, last_begin);
        end = last_begin;
    }
    uint64_t dealt[MOST_SOURCES];
    const bool deals =
        backward->updates && looks_like_a_scan(eb_segment_table(work, segment), entries + begin, end - begin);
    if (deals)
        deal_entries(entries + begin, end - begin, dealt);
    end_runs(backward, segment, deals ? dealt : entries + begin, end - begin, true, rank);
}

static void end_long_run(const eb_backward *backward, const eb_window *window) {
    const eb_workspace *work = &backward->work;
    const eb_table *table = eb_segment_table(work, window->segment);
    const eb_span *span = &work->spans[window->segment];
    uint32_t row = eb_row_of(work->entries[window->long_begin]), length = window->long_end - window->long_begin;
    uint32_t window_begin = window->long_begin / EB_CHUNK * EB_CHUNK, rank = first_rank(span, window, window_begin);
    for (uint32_t i = eb_greater(window_begin, span->begin); i < window->long_begin; i++)
        rank += starts_run(work, span, i);
    eb_runs runs = scratch_runs(work, table);
    runs.divisors = table->scale_grad_by_freq ? &length : NULL;
    eb_sum_chunks(work, table, window->long_begin, window->long_end, runs);
    backward->ending(backward, window->segment, &(eb_row_gradients){&row, 1, 1, runs.out, false}, rank);
}

/* The first span that reaches past this entry. */
static uint32_t segment_at(const eb_workspace *work, uint32_t entry) {
    uint32_t low = 0, high = work->lookup->segment_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (work->spans[middle + 1].begin <= entry)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* One feature's columns of a wide gradient lie a page or more apart, and often compete for the same sets of the caches.
 * If they will be read often enough, this copies them side by side, into the room that the sort has finished with. */
static eb_matrix pack_gradient(const eb_backward *backward, uint32_t index, uint32_t reads) {
    const eb_workspace *work = &backward->work;
    const eb_lookup *lookup = work->lookup;
    const eb_segment *segment = &lookup->segments[index];
    const uint32_t dim = eb_segment_table(work, index)->dim, samples = work->batch->size;
    const size_t size = eb_dtype_size(backward->gradient->dtype);
    const size_t room = lookup->max_indices / work->threads / EB_MAX_LANES * EB_MAX_LANES;
    if (!lookup->pooled || segment->member_count > 1 || reads / READS_WORTH_PACKING < samples ||
        backward->gradient->stride == dim || size * dim * samples > room * sizeof *work->spare)
        return (eb_matrix){0};
    const uint32_t column = lookup->features[lookup->members[segment->first_member]].column;
    eb_matrix packed = {work->spare + room * omp_get_thread_num(), dim, backward->gradient->dtype};
    for (uint32_t sample = 0; sample < samples; sample++) {
        eb_prefetch((uintptr_t)eb_element(backward->gradient, eb_lesser(sample + 8, samples - 1), column), size * dim);
        memcpy(eb_element(&packed, sample, 0), eb_element(backward->gradient, sample, column), size * dim);
    }
    return packed;
}

/* Takes the whole windows of entries[begin : end]. */
static void sum_windows(eb_backward backward, uint32_t begin, uint32_t end) {
    const eb_workspace *work = &backward.work;
    for (uint32_t entry = begin; entry < end; entry += EB_CHUNK)
        work->windows[entry / EB_CHUNK].long_end = 0;
    for (uint32_t segment = segment_at(work, begin); work->spans[segment].begin < end; segment++) {
        uint32_t from = eb_greater(begin, work->spans[segment].begin), to = eb_lesser(end, work->spans[segment].end);
        if (from < to)
            backward.packed = pack_gradient(&backward, segment, to - from);
        for (; from < to; from = eb_next_chunk(0, from + 1))
            sum_stretch(&backward, segment, from, eb_lesser(eb_next_chunk(0, from + 1), to));
    }
}

void eb_sum_rows(const eb_backward *backward) {
    const eb_workspace *work = &backward->work;
    const uint32_t total = work->spans[work->lookup->segment_count].begin;
    const uint32_t windows = (uint32_t)eb_divide_up(total, EB_CHUNK), task = eb_turn(work, windows) * EB_CHUNK;
#pragma omp parallel num_threads(work->threads)
    {
#pragma omp for schedule(dynamic)
        for (uint32_t begin = 0; begin < total; begin += task)
            sum_windows(*backward, begin, eb_lesser(begin + task, total));
#pragma omp for nowait
        for (uint32_t window = 0; window < windows; window++)
            if (work->windows[window].long_end > 0)
                end_long_run(backward, &work->windows[window]);
    }
}

void eb_count_rows(const eb_workspace *work) {
    uint32_t count = 0;
    for (uint32_t segment = 0; segment < work->lookup->segment_count; segment++) {
        eb_span *span = &work->spans[segment];
        span->rows_before = count;
        for (uint32_t i = span->begin; i < span->end; i++) {
            if (i % EB_CHUNK == 0)
                work->windows[i / EB_CHUNK].rows_before = count;
            count += starts_run(work, span, i);
        }
    }
    work->spans[work->lookup->segment_count].rows_before = count;
}

/* Passes on the occurrences of the rows that hash to this part. */
static void pass_part(const eb_backward *backward, uint32_t segment, uint32_t part, uint32_t parts) {
    const eb_span *span = &backward->work.spans[segment];
    const uint32_t rows = eb_segment_table(&backward->work, segment)->rows;
    uint64_t own[EB_CHUNK];
    for (uint32_t i = span->begin; i < span->end;) {
        uint32_t count = 0;
        for (; i < span->end && count < EB_CHUNK; i++) {
            own[count] = backward->work.entries[i];
            uint32_t row = eb_row_of(own[count]), hash = row / EB_MAX_LANES * 0x9e3779b9U; /* neighbours share lines */
            count += (row < rows) & ((uint64_t)hash * parts >> 32 == part);
        }
        end_runs(backward, segment, own, count, false, 0);
    }
}

void eb_pass_occurrences(const eb_backward *backward) {
    const eb_workspace *work = &backward->work;
    const uint32_t segments = work->lookup->segment_count, threads = work->threads;
    const uint32_t share = work->spans[segments].begin / threads + 1;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (uint32_t segment = 0; segment < segments; segment++) {
        for (uint32_t part = 0; part < threads; part++) {
            uint32_t count = work->spans[segment].end - work->spans[segment].begin;
            uint32_t parts = eb_lesser((uint32_t)eb_divide_up((size_t)2 * count, share), threads);
            if (part < parts)
                pass_part(backward, segment, part, parts);
        }
    }
}
