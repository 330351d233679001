/* Growing a keyed table, and deciding when to. */
#ifndef EMBANK_ENGINE_KEYS_GROWTH_H
#define EMBANK_ENGINE_KEYS_GROWTH_H

#include "engine/keys/keys.h"

/* Raises the capacity to `rows`, even past max_rows. After a failure the table holds what it held. Waits for the
 * device. The table's arrays and parts move. */
embank_status eb_keys_reserve(eb_keys *keys, uint32_t table, int64_t rows);
/* The same for a table that no queued work uses, and whose map is up to date. */
embank_status eb_keys_grow(eb_keys *keys, uint32_t table, int64_t rows);
/* Writes the host's copy of the map back to the device, which is idle. */
embank_status eb_keys_publish(eb_keys *keys, uint32_t table);

/* Whether a batch of this many new ids is sure to fit, whatever the queued batches bring. It does not wait. */
bool eb_keys_surely_fit(const eb_keys *keys, uint32_t table, int64_t ids);
/* How many batches a table has room for, and so how far the host can run ahead of a GPU. */
typedef enum eb_headroom { EB_ONE_BATCH = 1, EB_TWO_BATCHES, EB_MANY_BATCHES } eb_headroom;

/* If the table is `replayable`, these two follow a wait for the device. A table grows so that that many batches of
 * `ids` new ids fit; if memory is short, it is enough that one does. */
size_t eb_keys_growth_bytes(const eb_keys *keys, uint32_t table, int64_t ids, eb_headroom headroom);
embank_status eb_keys_make_room(eb_keys *keys, uint32_t table, int64_t ids, eb_headroom headroom);
/* Tells of a training forward that has been queued, with at most this many of the table's ids. */
void eb_keys_note_forward(eb_keys *keys, uint32_t table, uint32_t ids, bool captured);

#endif
