/* How the CPU changes an export's rows. The export is mapped privately, so a write goes to the process's own copy of
 * that page and never to the file. A row thus keeps its address, and a lookup does the same work after any number of
 * deltas. The price is a page of memory for a changed row.
 *
 * Once half of a table's pages would be copies, the whole table is copied instead. That is quicker than going on page
 * by page, each of which interrupts the threads that look up, and it puts the table on huge pages. */
#ifndef EMBANK_ENGINE_SERVING_PAGES_H
#define EMBANK_ENGINE_SERVING_PAGES_H

#include "engine/serving/table.h"

/* Copies the pages that these rows lie on, so that writing them cannot fail and is quick. Lookups see no difference.
 * All of a bank's tables share `allowance`. */
embank_status eb_make_writable(eb_serving_table *table, eb_gate *gate, size_t *allowance, const uint32_t *rows,
                               uint32_t count);

/* The rows must have been made writable, and the gate must be closed. */
void eb_overwrite_rows(const eb_serving_table *table, const char *exported, const uint32_t *rows, uint32_t count);

#endif
