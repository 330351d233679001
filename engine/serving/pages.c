#include "engine/serving/pages.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* older headers lack it */
#endif

#define ROWS_AHEAD 8

/* The pages that a table's mapped rows lie on. */
typedef struct page_range {
    char *first;
    size_t count, size;
    size_t lead; /* the bytes before the first row */
} page_range;

static page_range pages_of(const eb_serving_table *table) {
    const eb_served_table *mapped = &table->descriptor;
    const size_t size = (size_t)sysconf(_SC_PAGESIZE), lead = (uintptr_t)mapped->rows % size;
    const size_t count = (lead + (size_t)mapped->row_count * mapped->pitch + size - 1) / size;
    return (page_range){(char *)mapped->rows - lead, count, size, lead};
}

static embank_status refuse(const eb_serving_table *table) {
    return EB_FAIL(EMBANK_OUT_OF_MEMORY, "cannot copy the pages that a delta changes in table \"%s\": %s",
                   table->config->name, strerror(errno));
}

/* Not when the bank opens, because a system that never overcommits would then charge each process for every table. */
static embank_status allow_writes(eb_serving_table *table, const page_range *pages) {
    if (mprotect(pages->first, pages->count * pages->size, PROT_READ | PROT_WRITE) != 0)
        return refuse(table);
    table->is_copied = eb_calloc(pages->count, sizeof *table->is_copied, "a served table's changed pages");
    return table->is_copied ? EMBANK_OK : EMBANK_OUT_OF_MEMORY;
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
            wanted += page != last && !(table->is_copied && table->is_copied[page]);
    const size_t shared_bytes = pages->count * pages->size - table->copied_bytes;
    return wanted * pages->size < shared_bytes ? wanted * pages->size : shared_bytes;
}

static embank_status copy_pages(eb_serving_table *table, const page_range *pages, const uint32_t *rows,
                                uint32_t count) {
    if (!table->is_copied)
        EB_TRY(allow_writes(table, pages));
    size_t page = 0;
    for (uint32_t i = 0; i < count; i++) {
        for (size_t left = pages_under(&table->descriptor, pages, rows[i], &page); left > 0; left--, page++) {
            if (table->is_copied[page])
                continue;
            /* Linux before 5.14 answers EINVAL, and copies the page when the row is written. */
            if (madvise(pages->first + page * pages->size, pages->size, MADV_POPULATE_WRITE) != 0 && errno != EINVAL)
                return refuse(table);
            table->is_copied[page] = true;
            table->copied_bytes += pages->size;
        }
    }
    return EMBANK_OK;
}

static embank_status move_to_whole_copy(eb_serving_table *table, eb_gate *gate, const page_range *pages) {
    table->descriptor.rows = memcpy(table->whole_copy.data, table->descriptor.rows, table->whole_copy.bytes);
    EB_TRY(eb_publish_table(table, gate));
    if (pages->count > 2) /* the first and the last page may hold other tables' changed rows */
        (void)madvise(pages->first + pages->size, (pages->count - 2) * pages->size, MADV_DONTNEED);
    table->copied_bytes = 0;
    return EMBANK_OK;
}

embank_status eb_make_writable(eb_serving_table *table, eb_gate *gate, size_t *allowance, const uint32_t *rows,
                               uint32_t count) {
    const size_t bytes = (size_t)table->descriptor.row_count * table->descriptor.pitch;
    if (bytes == 0 || table->whole_copy.data)
        return EMBANK_OK;
    const page_range pages = pages_of(table);
    const size_t wanted = bytes_to_copy(table, &pages, rows, count);
    /* Where there is no room for a whole copy, there may still be room for the pages. */
    if (table->copied_bytes + wanted >= bytes / 2 &&
        eb_take_room(table->device, EB_HOST_MEMORY, bytes, "a served table", allowance) == EMBANK_OK &&
        eb_allocate(table->device, EB_HOST_MEMORY, bytes, "a served table", &table->whole_copy) == EMBANK_OK)
        return move_to_whole_copy(table, gate, &pages);
    EB_TRY(eb_take_room(table->device, EB_HOST_MEMORY, wanted, "the pages that deltas change", allowance));
    return copy_pages(table, &pages, rows, count);
}

void eb_overwrite_rows(const eb_serving_table *table, const char *exported, const uint32_t *rows, uint32_t count) {
    const size_t pitch = table->descriptor.pitch;
    for (uint32_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            __builtin_prefetch((void *)eb_host_row(&table->descriptor, rows[i + ROWS_AHEAD]), 1);
        memcpy((void *)eb_host_row(&table->descriptor, rows[i]), exported + i * pitch, pitch);
    }
}
