#include "engine/step/key_room.h"

#include "engine/keys/growth.h"

#include <stdlib.h>

/* The host does not know how a batch on a GPU divides among its tables, unless it waits. It gives each table room for
 * the whole batch if that takes at most this part of the free memory. */
#define SPARE_MEMORY_DIVISOR 16
#define STEPS_FOR_ONE_ANSWER 256

#define EACH_KEYED_SEGMENT(room, s, table)                                                                             \
    for (uint32_t s = 0, table; s < (room)->plan->segment_count; s++)                                                  \
        if (table = (room)->plan->host_segments[s].table, (room)->plan->model->host_tables[table].ids)

embank_status eb_key_room_open(eb_key_room *room) {
    room->promised = eb_calloc(room->plan->segment_count, sizeof *room->promised, "a lookup");
    room->bounds = eb_calloc(room->plan->feature_count + 1, sizeof(int64_t), "a lookup");
    return room->promised && room->bounds ? EMBANK_OK : EMBANK_OUT_OF_MEMORY;
}

static void withdraw(eb_key_room *room) {
    if (room->has_promised) {
        EACH_KEYED_SEGMENT(room, s, table) {
            room->keys->keyed[table].promised -= room->promised[s];
        }
    }
    room->has_promised = false;
}

void eb_key_room_close(eb_key_room *room) {
    withdraw(room);
    free(room->promised);
    free(room->bounds);
}

/* From the counts, or else from the bounds if they have been read, or else all of the batch's ids. */
static uint32_t ids_of(const eb_key_room *room, const eb_batch *batch, uint32_t index, const int64_t *counts,
                       bool has_bounds) {
    const eb_segment *segment = &room->plan->host_segments[index];
    if (room->plan->model->host_tables[segment->table].frozen || batch->recomputed || batch->size == 0)
        return 0;
    uint64_t ids = counts || has_bounds ? 0 : batch->index_count;
    for (uint32_t m = 0; m < segment->member_count && ids < batch->index_count; m++) {
        const uint32_t f = room->plan->host_members[segment->first_member + m];
        const uint64_t own = counts ? (uint64_t)counts[f]
                                    : (uint64_t)eb_load_integer(room->bounds, batch->offset_dtype, f + 1) -
                                          (uint64_t)eb_load_integer(room->bounds, batch->offset_dtype, f);
        ids += counts || own <= batch->index_count ? own : 0; /* bad offsets admit nothing */
    }
    return ids < batch->index_count ? (uint32_t)ids : batch->index_count;
}

static embank_status read_bounds(const eb_key_room *room, const eb_batch *batch) {
    const eb_device *device = room->keys->tables->device;
    const size_t size = (size_t)eb_dtype_size(batch->offset_dtype);
    if (batch->size == 0)
        return EMBANK_OK;
    return eb_device_status(device->backend->copy(device, room->bounds, size, batch->offsets, batch->size * size, size,
                                                  room->plan->feature_count + 1));
}

/* Asking for the free memory takes longer than a step may, so an answer serves for a while. */
static size_t spare_bytes(eb_key_room *room) {
    const eb_device *device = room->keys->tables->device;
    if (room->spare_age++ % STEPS_FOR_ONE_ANSWER == 0)
        room->spare_bytes = device->backend->free_bytes(device, EB_DEVICE_MEMORY) / SPARE_MEMORY_DIVISOR;
    return room->spare_bytes;
}

/* The memory that it takes to give every table room for all of the ids of so many batches like this one. */
static double growth_bytes(const eb_key_room *room, const eb_batch *batch, eb_headroom headroom) {
    double bytes = 0;
    EACH_KEYED_SEGMENT(room, s, table) {
        bytes += (double)eb_keys_growth_bytes(room->keys, table, ids_of(room, batch, s, NULL, false), headroom);
    }
    return bytes;
}

/* The most that can be spared for a batch whose division among the tables is unknown. False if none can. */
static bool choose_headroom(eb_key_room *room, const eb_batch *batch, eb_headroom *headroom) {
    const double spare = (double)spare_bytes(room);
    for (*headroom = EB_MANY_BATCHES;; (*headroom)--) {
        const double bytes = growth_bytes(room, batch, *headroom);
        if (bytes > 0 && bytes <= spare)
            room->spare_age = 0; /* the growth outdates the answer */
        if (bytes <= spare || *headroom == EB_ONE_BATCH)
            return bytes <= spare;
    }
}

/* The host sees the progress of a forward only if no graph holds one. */
static bool has_graphs(const eb_key_room *room) {
    bool any = room->keys->used.capture != 0;
    EACH_KEYED_SEGMENT(room, s, table) {
        any |= room->keys->keyed[table].replayable;
    }
    return any;
}

static embank_status await(const eb_key_room *room, const eb_event *event) {
    const eb_device *device = room->keys->tables->device;
    return has_graphs(room) ? eb_synchronize(device) : eb_device_status(device->backend->keys->await(event));
}

static embank_status wait_and_grow(eb_key_room *room, const eb_batch *batch, const int64_t *counts) {
    const eb_device *device = room->keys->tables->device;
    EB_TRY(await(room, &room->keys->used));
    eb_headroom headroom = eb_on_cpu(device) ? EB_ONE_BATCH : EB_MANY_BATCHES;
    const bool reads = !counts && (eb_on_cpu(device) || !choose_headroom(room, batch, &headroom));
    room->has_two_batches = headroom == EB_TWO_BATCHES;
    if (reads) {
        EB_TRY(eb_synchronize(device));
        EB_TRY(read_bounds(room, batch));
    }
    EACH_KEYED_SEGMENT(room, s, table) {
        room->promised[s] = ids_of(room, batch, s, counts, reads);
        EB_TRY(eb_keys_make_room(room->keys, table, room->promised[s], headroom));
    }
    return EMBANK_OK;
}

static bool surely_fits(const eb_key_room *room) {
    bool fits = true;
    EACH_KEYED_SEGMENT(room, s, table) {
        fits &= room->promised[s] == 0 || eb_keys_surely_fit(room->keys, table, room->promised[s]);
    }
    return fits;
}

embank_status eb_key_room_make(eb_key_room *room, const eb_batch *batch, const int64_t *feature_counts) {
    withdraw(room);
    EACH_KEYED_SEGMENT(room, s, table) {
        room->promised[s] = ids_of(room, batch, s, feature_counts, false);
    }
    /* With room for two batches, the last forward need not have run. That leaves the device a whole step to do. */
    if (room->has_two_batches && !surely_fits(room))
        EB_TRY(await(room, &room->keys->began));
    if (!surely_fits(room))
        EB_TRY(wait_and_grow(room, batch, feature_counts));
    EACH_KEYED_SEGMENT(room, s, table) {
        room->keys->keyed[table].promised += room->promised[s];
    }
    room->has_promised = true;
    return EMBANK_OK;
}

embank_status eb_key_room_use(eb_key_room *room, const eb_batch *batch, bool captured, void *stream) {
    EACH_KEYED_SEGMENT(room, s, table) {
        eb_keys_note_forward(room->keys, table, room->has_promised ? room->promised[s] : batch->index_count, captured);
    }
    withdraw(room);
    return room->has_two_batches && !captured ? eb_record(room->keys->tables->device, &room->keys->began, stream)
                                              : EMBANK_OK;
}
