/* How the CPU changes an export's rows. The export is mapped privately, so a write goes to the process's own copy of
 * that page and never to the file. A row thus keeps its address, and a lookup does the same work after any number of
 * deltas. The price is a page of memory for a changed row, until every page has been copied. */
#ifndef EMBANK_ENGINE_SERVING_PAGES_H
#define EMBANK_ENGINE_SERVING_PAGES_H

#include "engine/serving/table.h"

/* Has the system copy the mapped pages that these rows lie on, so that writing them cannot fail and is quick. Lookups
 * see no difference. */
embank_status eb_copy_pages(eb_serving_table *table, const uint32_t *rows, uint32_t count);

/* The rows' pages must have been copied, and the gate must be closed. */
void eb_overwrite_rows(const eb_serving_table *table, const char *exported, const uint32_t *rows, uint32_t count);

#endif
