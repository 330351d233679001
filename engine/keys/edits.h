/* Changing which ids a keyed table holds, between steps. Every function waits for the device, takes arrays in host
 * memory, and passes over the ids that belong to other ranks. */
#ifndef EMBANK_ENGINE_KEYS_EDITS_H
#define EMBANK_ENGINE_KEYS_EDITS_H

#include "engine/keys/keys.h"

/* These three are embank_find_keys, embank_insert and embank_remove. */
embank_status eb_keys_find(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count, int64_t *rows);
embank_status eb_keys_insert(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count, const void *weights);
embank_status eb_keys_remove(eb_keys *keys, uint32_t table, const int64_t *ids, uint32_t count);
/* Refuses while the table has a pending gradient, which names rows. `action` ends "so it cannot". */
embank_status eb_keys_check_not_pending(const eb_keys *keys, uint32_t table, const char *action);
/* Refuses a list that has an id twice. */
embank_status eb_keys_check_distinct(const eb_keys *keys, const int64_t *ids, uint32_t count);
/* Refuses saved counts, EMBANK_KEY_COUNTS of them, that no table could have. */
embank_status eb_keys_check_counts(const void *counts);

/* Loading: eb_keys_clear, eb_keys_reserve, writing the first rows of the parts and the arrays, and eb_keys_adopt. */

/* Forgets every id, and zeroes the history, the counts and the sketch. The capacity stays. */
embank_status eb_keys_clear(eb_keys *keys, uint32_t table);
/* Makes the first `count` rows of a cleared table its stored rows. It refuses a repeated id, or counts that no table
 * could have, and then leaves the table cleared. */
embank_status eb_keys_adopt(eb_keys *keys, uint32_t table, int64_t count);

#endif
