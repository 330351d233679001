#include "engine/serving/pages.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* older headers lack it */
#endif

#define ROWS_AHEAD 8
/* A table starts to move when one page in this many is a copy. Each changed row then moves this many pages, so the move
 * ends before as many pages again have been copied. */
#define MOVING_RATIO 8

/* The pages that a table's mapped rows lie on. */
typedef struct page_range {
    char *first;
    size_t count, size;
    size_t lead; /* the bytes before the first row */
} page_range;

static page_range pages_of(const eb_serving_table *table) {
    const eb_served_table *mapped = &table->descriptor;
    const size_t size = (size_t)sysconf(_SC_PAGESIZE), lead = (uintptr_t)table->copies.mapped % size;
    const size_t count = (lead + (size_t)mapped->row_count * mapped->pitch + size - 1) / size;
    return (page_range){(char *)table->copies.mapped - lead, count, size, lead};
}

static embank_status refuse(const eb_serving_table *table) {
    return EB_FAIL(EMBANK_OUT_OF_MEMORY, "cannot copy the pages that a delta changes in table \"%s\": %s",
                   table->config->name, strerror(errno));
}

/* Not when the bank opens, because a system that never overcommits would then charge each process for every table. */
static embank_status allow_writes(eb_serving_table *table, const page_range *pages) {
    if (mprotect(pages->first, pages->count * pages->size, PROT_READ | PROT_WRITE) != 0)
        return refuse(table);
    table->copies.is_copied =
        eb_calloc(pages->count, sizeof *table->copies.is_copied, "a served table's changed pages");
    return table->copies.is_copied ? EMBANK_OK : EMBANK_OUT_OF_MEMORY;
}

/* Returns how many pages lie under the row, from `first` on. An added row has none. */
static size_t pages_under(const eb_served_table *table, const page_range *pages, uint32_t row, size_t *first) {
    const size_t start = pages->lead + (size_t)row * table->pitch;
    *first = start / pages->size;
    return row < table->row_count ? (start + table->pitch - 1) / pages->size + 1 - *first : 0;
}

/* It may count a page twice, unless the rows ascend. */
static size_t bytes_to_copy(const eb_serving_table *table, const page_range *pages, const uint32_t *rows,
                            uint32_t count) {
    size_t wanted = 0, last = SIZE_MAX, page = 0;
    for (uint32_t i = 0; i < count; i++)
        for (size_t left = pages_under(&table->descriptor, pages, rows[i], &page); left > 0; left--, last = page++)
            wanted += page != last && !(table->copies.is_copied && table->copies.is_copied[page]);
    const size_t shared_bytes = pages->count * pages->size - table->copies.page_bytes;
    return wanted * pages->size < shared_bytes ? wanted * pages->size : shared_bytes;
}

static embank_status copy_pages(eb_serving_table *table, const page_range *pages, const uint32_t *rows,
                                uint32_t count) {
    if (!table->copies.is_copied)
        EB_TRY(allow_writes(table, pages));
    size_t page = 0;
    for (uint32_t i = 0; i < count; i++) {
        for (size_t left = pages_under(&table->descriptor, pages, rows[i], &page); left > 0; left--, page++) {
            if (table->copies.is_copied[page])
                continue;
            /* Linux before 5.14 answers EINVAL, and copies the page when the row is written. */
            if (madvise(pages->first + page * pages->size, pages->size, MADV_POPULATE_WRITE) != 0 && errno != EINVAL)
                return refuse(table);
            table->copies.is_copied[page] = true;
            table->copies.page_bytes += pages->size;
        }
    }
    return EMBANK_OK;
}

/* Straight from the system, which supplies each page when it is first written. An allocator may clear the whole block
 * at once, and may keep it when it is freed. */
static bool map_whole_copy(eb_private_copies *copies, size_t bytes) {
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return false;
    (void)madvise(data, bytes, MADV_HUGEPAGE);
    copies->whole = data;
    return true;
}

void eb_release_whole_copy(eb_serving_table *table) {
    if (table->copies.whole)
        (void)munmap(table->copies.whole, (size_t)table->descriptor.row_count * table->descriptor.pitch);
    table->copies.whole = NULL;
    table->copies.moved_rows = 0;
}

/* Moves up to `share` bytes, and returns what is left of that. Without room for the rest of the table it gives up the
 * whole copy, since there may still be room for pages. */
static size_t move_slice(eb_serving_table *table, size_t *allowance, size_t share) {
    eb_private_copies *copies = &table->copies;
    const size_t pitch = table->descriptor.pitch, bytes = table->descriptor.row_count * pitch;
    const size_t moved = copies->moved_rows * pitch;
    const size_t slice = share < bytes - moved ? share / pitch * pitch : bytes - moved;
    if (eb_check_room(table->device, EB_HOST_MEMORY, bytes - moved, "a served table") != EMBANK_OK ||
        eb_take_room(table->device, EB_HOST_MEMORY, slice, "a served table", allowance) != EMBANK_OK ||
        (!copies->whole && !map_whole_copy(copies, bytes))) {
        eb_release_whole_copy(table);
        return 0;
    }
    memcpy(copies->whole + moved, copies->mapped + moved, slice);
    copies->moved_rows += (uint32_t)(slice / pitch);
    return share - slice;
}

/* The delta needs its pages, and can do without the slices that have moved. */
static embank_status take_room_for_pages(eb_serving_table *table, size_t *allowance, size_t bytes) {
    const char *what = "the pages that deltas change";
    const embank_status status = eb_take_room(table->device, EB_HOST_MEMORY, bytes, what, allowance);
    if (status == EMBANK_OK || !table->copies.whole)
        return status;
    eb_release_whole_copy(table);
    return eb_take_room(table->device, EB_HOST_MEMORY, bytes, what, allowance);
}

/* Gives back up to `share` bytes of the mapping. The first and the last page stay, because they may hold other tables'
 * changed rows. */
static void drop_slice(eb_private_copies *copies, const page_range *pages, size_t share) {
    const size_t first = copies->dropped_pages + 1;
    size_t page = first;
    for (; page + 1 < pages->count && page < first + share / pages->size; page++)
        if (copies->is_copied && copies->is_copied[page])
            copies->page_bytes -= pages->size;
    if (page > first)
        (void)madvise(pages->first + first * pages->size, (page - first) * pages->size, MADV_DONTNEED);
    copies->dropped_pages = page - 1;
}

embank_status eb_make_writable(eb_serving_table *table, eb_gate *gate, size_t *allowance, const uint32_t *rows,
                               uint32_t count) {
    eb_private_copies *copies = &table->copies;
    const uint32_t row_count = table->descriptor.row_count, pitch = table->descriptor.pitch;
    if (row_count == 0)
        return EMBANK_OK;
    const page_range pages = pages_of(table);
    size_t share = (size_t)count * MOVING_RATIO * (pages.size + pitch);
    if (copies->moved_rows < row_count) {
        const size_t wanted = bytes_to_copy(table, &pages, rows, count);
        if (copies->page_bytes + wanted >= (size_t)row_count * pitch / MOVING_RATIO)
            share = move_slice(table, allowance, share);
        if (copies->moved_rows < row_count) {
            EB_TRY(take_room_for_pages(table, allowance, wanted));
            return copy_pages(table, &pages, rows, count);
        }
        table->descriptor.rows = copies->whole;
        EB_TRY(eb_publish_table(table, gate));
    }
    drop_slice(copies, &pages, share);
    return EMBANK_OK;
}

void eb_overwrite_rows(const eb_serving_table *table, const char *exported, const uint32_t *rows, uint32_t count) {
    const size_t pitch = table->descriptor.pitch;
    const uint32_t doubled_rows = table->descriptor.rows == table->copies.mapped ? table->copies.moved_rows : 0;
    for (uint32_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            __builtin_prefetch((void *)eb_host_row(&table->descriptor, rows[i + ROWS_AHEAD]), 1);
        memcpy((void *)eb_host_row(&table->descriptor, rows[i]), exported + i * pitch, pitch);
        if (rows[i] < doubled_rows)
            memcpy(table->copies.whole + rows[i] * pitch, exported + i * pitch, pitch);
    }
}
