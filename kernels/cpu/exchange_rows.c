/* The two actions of the exchange that move every unpooled row. kernels/exchange/rows.h takes a few columns at a time,
 * as a GPU thread should, and so finds each row's place again and again. These take whole rows, with the row kernels,
 * and give the same bits. */
#include "kernels/cpu/cpu.h"
#include "kernels/exchange/task.h"

/* Where the columns that a leg carries lie, for the row at this index among its ids. */
static eb_matrix travelling_row(const eb_exchange_task *task, const eb_leg *leg, uint32_t index) {
    return eb_corner(&task->theirs, 0, leg->values_at + (int64_t)index * leg->value_stride);
}

static void prefetch_row(const eb_exchange_task *task, eb_place place) {
    if (place.leg == EB_NO_ROW)
        return;
    const eb_leg *leg = &task->routing.legs[place.leg];
    eb_prefetch((uintptr_t)travelling_row(task, leg, place.index).data,
                (size_t)leg->columns * eb_dtype_size(task->theirs.dtype));
}

static void copy_row(const eb_row_kernels *kernels, eb_matrix from, eb_matrix to, uint32_t columns) {
    if (from.dtype != to.dtype) {
        const eb_sources row = eb_one_source(from, columns);
        kernels->copy(&row, 1, &to);
    } else if (columns > 0) {
        memcpy(to.data, from.data, (size_t)columns * eb_dtype_size(to.dtype));
    }
}

/* See eb_gather_rows. */
void eb_cpu_gather_rows(const eb_row_kernels *kernels, const eb_exchange_task *task, uint32_t begin, uint32_t end) {
    for (uint32_t position = begin; position < end; position++) {
        prefetch_row(task, task->routing.places[eb_lesser(position + EB_LOOKAHEAD, end - 1)]);
        const eb_place place = task->routing.places[position];
        uint32_t filled = 0;
        if (place.leg != EB_NO_ROW) {
            for (const eb_leg *leg = &task->routing.legs[place.leg], *last = leg + leg->column_legs; leg < last;
                 leg++) {
                copy_row(kernels, travelling_row(task, leg, place.index),
                         eb_corner(&task->ours, position, leg->first_column), leg->columns);
                filled = leg->first_column + leg->columns;
            }
        }
        const eb_matrix rest = eb_corner(&task->ours, 0, filled);
        eb_zero_rows(&rest, position, position + 1, task->width - filled);
    }
}

/* Sums the sources from starts[0] to starts[1], from this column on. */
static void sum_columns(const eb_row_kernels *kernels, eb_sources sources, const uint32_t starts[2], uint32_t column,
                        uint32_t columns, eb_matrix out) {
    sources.matrix = eb_corner(&sources.matrix, 0, column);
    sources.dim = columns;
    kernels->sum(&sources, &(eb_runs){.starts = starts, .count = 1, .out = out, .factor = 1, .continues = true});
}

/* See eb_sum_gradients, whose item is one of these stretches. */
void eb_cpu_sum_stretch(const eb_row_kernels *kernels, const eb_exchange_task *task, uint32_t stretch) {
    const uint32_t *firsts = task->sum.firsts, none = task->routing.batch.index_count;
    const uint32_t begin = stretch * task->sum.stretch, end = eb_lesser(begin + task->sum.stretch, task->count);
    const uint32_t head = begin > 0 && firsts[begin - 1] == firsts[begin] ? firsts[begin] : none;
    const uint32_t tail = end < task->count && firsts[end] == firsts[end - 1] ? firsts[end] : none;
    task->sum.carried_firsts[(size_t)2 * stretch] = head;
    task->sum.carried_firsts[(size_t)2 * stretch + 1] = tail;
    if (head == tail && head != none)
        eb_zero_rows(&task->sum.carried, 2 * stretch + 1, 2 * stretch + 2, task->width);

    uint32_t in_order[task->sum.stretch];
    for (uint32_t at = begin; at < end; at++)
        in_order[at - begin] = at;
    const eb_sources sources = {.matrix = task->ours,
                                .rows = task->sum.rows ? task->sum.rows + begin : in_order,
                                .listed = task->sum.rows ? task->count - begin : 0,
                                .limit = task->max_gradient};
    for (uint32_t from = begin, to = begin; from < end; from = to) {
        const uint32_t first = firsts[from];
        while (to < end && firsts[to] == first)
            to++;
        if (first == none)
            continue;
        const uint32_t starts[] = {from - begin, to - begin};
        if (first == head || first == tail) {
            const eb_matrix carried = eb_corner(&task->sum.carried, 2 * (int64_t)stretch + (first != head), 0);
            sum_columns(kernels, sources, starts, 0, task->width, carried);
            continue;
        }
        const eb_place place = task->routing.places[first];
        if (place.leg == EB_NO_ROW)
            continue;
        for (const eb_leg *leg = &task->routing.legs[place.leg], *last = leg + leg->column_legs; leg < last; leg++)
            sum_columns(kernels, sources, starts, leg->first_column, leg->columns,
                        travelling_row(task, leg, place.index));
    }
}
