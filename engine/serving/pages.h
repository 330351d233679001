/* How the CPU changes an export's rows. The export is mapped privately, so a write goes to the process's own copy of
 * that page and never to the file. A row thus keeps its address, and a lookup does the same work after any number of
 * deltas. The price is a page of memory for a changed row.
 *
 * Scattered copies of pages make the processor slower at translating addresses, and a table on huge pages is quicker
 * than a mapped one. So once an eighth of its pages are copies, a table moves to one whole copy. No delta pays for all
 * of that. Each changed row pays for a slice of the table, and a row that has moved is written in both places. When the
 * last slice has moved, lookups turn to the whole copy, and later deltas give the pages back, again slice by slice. */
#ifndef EMBANK_ENGINE_SERVING_PAGES_H
#define EMBANK_ENGINE_SERVING_PAGES_H

#include "engine/serving/table.h"

/* Copies the pages that these rows lie on, so that writing them cannot fail and is quick. Lookups see no difference.
 * All of a bank's tables share `allowance`. */
embank_status eb_make_writable(eb_serving_table *table, eb_gate *gate, size_t *allowance, const uint32_t *rows,
                               uint32_t count);

/* The rows must have been made writable, and the gate must be closed. */
void eb_overwrite_rows(const eb_serving_table *table, const char *exported, const uint32_t *rows, uint32_t count);

/* No lookup may be reading it. */
void eb_release_whole_copy(eb_serving_table *table);

#endif
