/* Makes room in a lookup's keyed tables for its next batch: embank_make_room. */
#ifndef EMBANK_ENGINE_STEP_KEY_ROOM_H
#define EMBANK_ENGINE_STEP_KEY_ROOM_H

#include "engine/keys/keys.h"

/* Starts with `keys` and `plan` set, and zeros. */
typedef struct eb_key_room {
    eb_keys *keys;
    const eb_lookup *plan;
    uint32_t *promised; /* by segment: the ids that room was made for, until their forward */
    bool has_promised;
    void *bounds;         /* where each feature's ids begin, read from a batch's offsets */
    bool has_two_batches; /* the tables were last given room for two, as more could not be spared */
    size_t spare_bytes;   /* what may go to room that a table may never need */
    uint32_t spare_age;   /* how often that figure has served */
} eb_key_room;

/* Close it even after a failure. */
embank_status eb_key_room_open(eb_key_room *room);
void eb_key_room_close(eb_key_room *room);
/* `feature_counts` may be NULL. */
embank_status eb_key_room_make(eb_key_room *room, const eb_batch *batch, const int64_t *feature_counts);
/* The batch's forward, which trains, is about to be queued. */
embank_status eb_key_room_use(eb_key_room *room, const eb_batch *batch, bool captured, void *stream);

#endif
