/* One served table: its rows, and the descriptor through which kernels reach them. */
#ifndef EMBANK_ENGINE_SERVING_TABLE_H
#define EMBANK_ENGINE_SERVING_TABLE_H

#include "engine/checkpoint/mapped_export.h"
#include "engine/device/memory.h"
#include "engine/serving/gate.h"
#include "kernels/serving.h"

/* Which rows of a keyed table are in use. */
typedef struct eb_row_numbers {
    uint32_t end;   /* no row from here on has been used */
    uint32_t *free; /* the rows below that whose ids were removed */
    uint32_t free_count, free_capacity;
} eb_row_numbers;

/* What the CPU has copied of the rows that it maps (see pages.h). */
typedef struct eb_private_copies {
    const char *mapped;
    bool *is_copied;      /* for each mapped page, once one has been copied */
    size_t page_bytes;    /* of the pages that are copies */
    char *whole;          /* takes the mapping's place once it has every row */
    uint32_t moved_rows;  /* how many rows it has, from the first on */
    size_t dropped_pages; /* how many of the mapping's pages have been given back since then */
} eb_private_copies;

typedef struct eb_serving_table {
    const eb_device *device;
    const embank_table_config *config;
    eb_served_table descriptor;
    eb_served_table *published; /* the copy that kernels read, in engine memory */
    eb_block storage;           /* a GPU's rows, or the CPU's added ones */
    uint32_t capacity;          /* the rows below this number have a place, mapped or in `storage` */
    eb_private_copies copies;
    eb_block buckets; /* keyed: the index's */
    eb_row_numbers numbers;
} eb_serving_table;

/* The CPU keeps using the exported rows where they lie, and a GPU makes room for them (see upload.h). The rest of
 * `table` is zero but for its first three pointers. Close it even after a failure. */
embank_status eb_serving_table_open(eb_serving_table *table, const eb_exported_table *exported, uint64_t seed);
void eb_serving_table_close(eb_serving_table *table);

/* Gives kernels the descriptor as it now is. */
embank_status eb_publish_table(eb_serving_table *table, eb_gate *gate);
/* Makes `storage` large enough for this many rows. Lookups see no difference. */
embank_status eb_reserve_rows(eb_serving_table *table, eb_gate *gate, uint32_t rows);

static inline uint32_t eb_stored_rows(const eb_serving_table *table) {
    return table->numbers.end - table->numbers.free_count;
}

#endif
