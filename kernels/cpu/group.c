/* Grouping by row: a stable radix sort of each table's occurrences, on just the bits that its rows use. A thread takes
 * a whole table, unless that would leave the others idle: then they share each of its passes. */
#include "kernels/cpu/workspace.h"

#include <omp.h>

#define SHARED_SORT_MINIMUM 32768U
#define ENTRIES_PER_LINE 8
#define DIGIT_BITS 11
/* A table of few rows is sorted in one pass with a counter for each row, unless the counters far outnumber the ids. */
#define DIGITS_PER_ID 4

typedef struct table_sort {
    const eb_workspace *work;
    uint32_t segment, count;
    uint32_t kept_bits, past; /* see key_at */
    int passes;
    uint32_t digit_mask, digits;
} table_sort;

static int bits_in(uint32_t value) {
    return value ? 32 - __builtin_clz(value) : 0;
}

static void lay_out_spans(const eb_workspace *work) {
    const eb_lookup *lookup = work->lookup;
    uint32_t total = 0;
    for (uint32_t s = 0; s < lookup->segment_count; s++) {
        eb_span *span = &work->spans[s];
        span->begin = total;
        span->by_position = !lookup->pooled || work->batch->weights;
        for (uint32_t m = 0; m < lookup->segments[s].member_count && span->wanted; m++) {
            uint32_t feature = lookup->members[lookup->segments[s].first_member + m];
            total += eb_feature_start(work, feature + 1) - eb_feature_start(work, feature);
            span->by_position |= lookup->features[feature].pooling == EB_MAX;
        }
        span->end = total;
    }
    work->spans[lookup->segment_count].begin = total;
}

/* A skipped id gets the row past the table's last, which sorts last. */
EB_INLINE uint32_t key_at(const table_sort *sort, const uint32_t *rows, size_t position) {
    return eb_lesser(rows[position] & sort->kept_bits, sort->past);
}

/* There are too many streams of writes for the processor to follow, so each prefetches its own next line. */
EB_INLINE void append(uint64_t *entries, uint32_t *next, uint64_t entry) {
    uint64_t *place = entries + (*next)++;
    __builtin_prefetch(place + ENTRIES_PER_LINE, 1);
    *place = entry;
}

/* The first pass reads the batch itself. These two take positions[begin : end] of one feature. */
static void count_ids(table_sort sort, uint32_t begin, uint32_t end, uint32_t *counts) {
    const uint32_t *rows = sort.work->rows;
    for (size_t position = begin; position < end; position++)
        counts[key_at(&sort, rows, position) & sort.digit_mask]++;
}

static void move_ids(table_sort sort, uint32_t begin, uint32_t end, uint32_t *places, uint64_t *to) {
    const uint32_t *rows = sort.work->rows, *starts = sort.work->starts;
    uint32_t *bags = sort.work->spans[sort.segment].by_position ? sort.work->bags : NULL;
    for (size_t position = begin, bag = eb_bag_at(sort.work, begin); position < end; bag++) {
        for (size_t bag_end = eb_lesser(starts[bag + 1], end); position < bag_end; position++) {
            uint32_t key = key_at(&sort, rows, position);
            append(to, &places[key & sort.digit_mask], (uint64_t)key << 32 | (bags ? position : bag));
            if (bags)
                bags[position] = (uint32_t)bag;
        }
    }
}

/* Takes the table's occurrences[first : last], in the batch's order. It moves them to `to`, or counts them if that is
 * NULL. */
static void visit_ids(const table_sort *sort, uint32_t first, uint32_t last, uint32_t *places, uint64_t *to) {
    const eb_lookup *lookup = sort->work->lookup;
    const eb_segment *segment = &lookup->segments[sort->segment];
    for (uint32_t m = 0, before = 0; m < segment->member_count && before < last; m++) {
        uint32_t feature = lookup->members[segment->first_member + m];
        uint32_t start = eb_feature_start(sort->work, feature);
        uint32_t after = before + eb_feature_start(sort->work, feature + 1) - start;
        uint32_t begin = eb_greater(before, first), end = eb_lesser(after, last);
        if (begin < end && to)
            move_ids(*sort, start + begin - before, start + end - before, places, to);
        else if (begin < end)
            count_ids(*sort, start + begin - before, start + end - before, places);
        before = after;
    }
}

static uint32_t *histogram_of(const eb_workspace *work, int thread) {
    return (uint32_t *)(work->scratch + thread * work->scratch_bytes);
}

EB_INLINE void counts_to_places(uint32_t *counts, size_t stride, int parts, uint32_t digits) {
    for (uint32_t digit = 0, place = 0; digit < digits; digit++) {
        for (int part = 0; part < parts; part++) {
            uint32_t count = counts[part * stride + digit];
            counts[part * stride + digit] = place;
            place += count;
        }
    }
}

static void meet(int parts) {
    if (parts > 1) {
#pragma omp barrier
    }
}

/* Turns the counts of the `parts` threads into the places where each writes its entries of each digit. */
static void place_digits(const table_sort *sort, int part, int parts) {
    uint32_t *counts = histogram_of(sort->work, omp_get_thread_num());
    meet(parts);
    if (parts == 1)
        counts_to_places(counts, 0, 1, sort->digits);
    else if (part == 0)
        counts_to_places(counts, sort->work->scratch_bytes / sizeof *counts, parts, sort->digits);
    meet(parts);
}

/* One thread calls this with `parts` 1, or all the threads of a team with its size. */
static void sort_part(const table_sort *sort, uint64_t *spare, int part, int parts) {
    const eb_workspace *work = sort->work;
    const uint32_t begin = (uint32_t)((uint64_t)sort->count * part / parts);
    const uint32_t end = (uint32_t)((uint64_t)sort->count * (part + 1) / parts), digit_mask = sort->digit_mask;
    uint32_t *places = histogram_of(work, omp_get_thread_num());
    uint64_t *buffers[] = {work->entries + work->spans[sort->segment].begin, spare};
    for (int pass = 0; pass < sort->passes; pass++) {
        const uint64_t *from = buffers[(sort->passes - pass) % 2];
        uint64_t *to = buffers[(sort->passes - pass + 1) % 2];
        const int shift = 32 + pass * bits_in(digit_mask);
        memset(places, 0, sort->digits * sizeof *places);
        if (pass == 0) {
            visit_ids(sort, begin, end, places, NULL);
            place_digits(sort, part, parts);
            visit_ids(sort, begin, end, places, to);
        } else {
            for (size_t i = begin; i < end; i++)
                places[from[i] >> shift & digit_mask]++;
            place_digits(sort, part, parts);
            for (size_t i = begin; i < end; i++)
                append(to, &places[from[i] >> shift & digit_mask], from[i]);
        }
        meet(parts);
    }
}

static bool is_shared(const table_sort *sort) {
    const eb_workspace *work = sort->work;
    uint32_t total = work->spans[work->lookup->segment_count].begin;
    return work->threads > 1 && sort->count >= SHARED_SORT_MINIMUM && sort->count > total / work->threads / 2;
}

/* An unsorted list is one pass on a digit of no bits. */
static table_sort plan_sort(const eb_workspace *work, uint32_t segment, bool sorted, bool with_padding) {
    table_sort sort = {.work = work,
                       .segment = segment,
                       .count = work->spans[segment].end - work->spans[segment].begin,
                       .kept_bits = with_padding ? ~EB_SKIPPED : UINT32_MAX,
                       .past = eb_segment_table(work, segment)->rows,
                       .passes = 1,
                       .digits = 1};
    const int bits = bits_in(sort.past);
    if (!sorted || bits == 0 || sort.count <= 1)
        return sort;
    const uint32_t ids_each = is_shared(&sort) ? sort.count / work->threads : sort.count;
    if (sort.past >= EB_MOST_DIGITS || sort.past / DIGITS_PER_ID > ids_each) {
        int widest = (int)eb_lesser(bits_in(sort.count) + 1, DIGIT_BITS); /* few ids get a small histogram */
        sort.passes = (bits + widest - 1) / widest;
    }
    sort.digit_mask = (1U << (bits + sort.passes - 1) / sort.passes) - 1;
    sort.digits = eb_lesser(sort.digit_mask, sort.past) + 1;
    return sort;
}

static void arrange(const eb_workspace *work, bool sorted, bool with_padding) {
    const uint32_t segments = work->lookup->segment_count;
    lay_out_spans(work);
#pragma omp parallel num_threads(work->threads)
    {
        for (uint32_t segment = 0; segment < segments; segment++) {
            table_sort sort = plan_sort(work, segment, sorted, with_padding);
            if (is_shared(&sort))
                sort_part(&sort, work->spare, omp_get_thread_num(), omp_get_num_threads());
        }
        /* Each table has its own part of the spare entries. A thread keeps using the largest that it has had, which is
         * in its cache. */
        uint32_t spare_begin = 0, spare_count = 0;
#pragma omp for schedule(dynamic) nowait
        for (uint32_t segment = 0; segment < segments; segment++) {
            table_sort sort = plan_sort(work, segment, sorted, with_padding);
            if (sort.count == 0 || is_shared(&sort))
                continue;
            if (sort.count > spare_count) {
                spare_begin = work->spans[segment].begin;
                spare_count = sort.count;
            }
            sort_part(&sort, work->spare + spare_begin, 0, 1);
        }
    }
}

void eb_list_occurrences(const eb_workspace *work) {
    arrange(work, false, false);
}

void eb_group_by_row(const eb_workspace *work, bool with_padding) {
    arrange(work, true, with_padding);
    for (uint32_t segment = 0; segment < work->lookup->segment_count; segment++) {
        eb_span *span = &work->spans[segment];
        span->end = eb_first_entry(work->entries, span->begin, span->end, eb_segment_table(work, segment)->rows);
    }
}
