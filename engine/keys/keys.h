/* engine/keys/ owns the keyed tables' memory, which grows: their rows and state, and the map from raw ids to rows. It
 * fills in their descriptors, and makes every change to them between steps (growth.h, edits.h). The changes within a
 * step are made by the kernels that engine/step/keyed_lookup.c calls. It calls engine/tables/ and engine/device/.
 *
 * A rank that holds no piece of a keyed table has it as a table that stays empty. */
#ifndef EMBANK_ENGINE_KEYS_KEYS_H
#define EMBANK_ENGINE_KEYS_KEYS_H

#include "engine/tables/tables.h"
#include "kernels/keys/keys.h"

#include <embank/keys.h>

typedef struct eb_keyed_table {
    eb_key_map map;                /* a copy. What kernels change is as of the last eb_keys_refresh */
    eb_region parts[EB_MAX_PARTS]; /* by embank_part */
    eb_block by_row;               /* the index, the ids and the rows' history */
    eb_block sketch;
    uint32_t capacity;

    /* What the host knows without waiting for the device. */
    uint32_t launched; /* the map's `forwards`, once all queued work is done, unless `replayable` */
    uint32_t most_ids; /* in any one of the forwards that may still be queued */
    int64_t promised;  /* ids of batches that have been given room, and have not had their forward */
    bool replayable;   /* a graph holds a forward that trains, so the host does not see them all */
    uint64_t moves;    /* how often a stored id may have lost its row, or moved to another */
} eb_keyed_table;

typedef struct eb_keys {
    eb_tables *tables;
    eb_keyed_table *keyed; /* one for each table; zeros for an ordinary one */
    eb_block maps, progress;
    eb_event used;  /* by the last forward or backward, so that those of all streams come in the order of the calls */
    eb_event began; /* comes just before a recent training forward, if tables have little spare room: see key_room.c */
} eb_keys;

/* Gives each keyed table its first capacity. The tables have been initialized. `made` becomes NULL if none is keyed.
 * Destroy it even after a failure. */
embank_status eb_keys_create(eb_tables *tables, eb_keys **made);
void eb_keys_destroy(eb_keys *keys);
/* The memory of the maps, beyond the weights and state. `keys` may be NULL. */
int64_t eb_keys_bytes(const eb_keys *keys);

/* Waits for the device, and brings keyed[table].map up to date. */
embank_status eb_keys_refresh(eb_keys *keys, uint32_t table);
/* The stored ids. Waits for the device. */
embank_status eb_keys_count(eb_keys *keys, uint32_t table, int64_t *count);
/* A part's first `rows` rows, which must be within the capacity. */
embank_view eb_keys_part_view(const eb_keys *keys, uint32_t table, embank_part part, int64_t rows);
/* Whether an id belongs to this rank's piece. */
bool eb_keys_holds(const eb_keys *keys, uint32_t table, int64_t id);
/* Queues an edit on the device's own stream. It fills in the edit's table and map. */
embank_status eb_keys_edit(const eb_keys *keys, uint32_t table, eb_key_edit edit);

/* ---- What a keyed table saves, besides its parts ---- */

typedef enum eb_key_array_kind {
    EB_IDS,
    EB_LAST_USED,
    EB_USES,
    EB_KEY_COUNTS,
    EB_SKETCH,
    EB_KEY_ARRAYS
} eb_key_array_kind;

typedef struct eb_key_array {
    const char *name; /* ends the name of its tensor in a checkpoint */
    embank_dtype dtype;
    bool per_row;
    int64_t length; /* if it is not per row */
    void *data;     /* engine memory, until the table grows; NULL if the table's policy keeps no such array */
    int64_t stride; /* in elements */
} eb_key_array;

eb_key_array eb_keys_array(const eb_keys *keys, uint32_t table, eb_key_array_kind kind);
/* Folds one saved shard's counts or sketch into `merged`, which starts as zeros. Both are host arrays of the length
 * that this table has. A shard that folds in every saved one whose ids it may hold admits no id late. The statistics
 * are sums, so just one of the new shards `inherits` them. */
void eb_keys_merge(const eb_keys *keys, uint32_t table, eb_key_array_kind kind, bool inherits, const void *saved,
                   void *merged);

#endif
