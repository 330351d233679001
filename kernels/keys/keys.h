/* What the engine asks of a back end for keyed tables, and the memory that they share.
 *
 * A keyed lookup translates a batch of raw ids into a batch of rows, which an ordinary lookup then serves. It takes two
 * passes. `find` looks every occurrence up, and lists the misses: those whose id has no row. `settle` gives rows to the
 * ids that have earned one, and points the other misses at guests (kernels/model.h).
 *
 * `find` may take several occurrences of one id, in one feature, as a group. The first of them is its leader and the
 * others are its followers. Only the leader is looked up. No result depends on how the groups are formed.
 *
 * The headers beside this one state both passes once, for both back ends. */
#ifndef EMBANK_KERNELS_KEYS_KEYS_H
#define EMBANK_KERNELS_KEYS_KEYS_H

#include "kernels/backend.h"
#include "kernels/keys/map.h"

/* The part of a table's policy that is saved. Checkpoints hold these in this order. */
typedef struct eb_key_counts {
    int64_t batches;       /* the good batches that the table has counted: the clock of its policy */
    int64_t batches_stale; /* those that came before the update that `steps_seen` tells of */
    int64_t steps_seen;    /* the table's steps at its last counted batch */
    int64_t hand;          /* the row where the next search for rows to evict begins */
    int64_t sketched;      /* ids written to the sketch since it was halved */
    int64_t halved_at;     /* the batch that last halved it */
    int64_t admitted, evicted, refused;
} eb_key_counts;

/* Counts the occurrences of ids that have no row yet. See sketch.h. */
typedef struct eb_sketch {
    uint32_t *words; /* NULL if every id is admitted at once */
    uint32_t size, counter_bits;
} eb_sketch;

/* What eviction knows of each row: the low half of `batches` at its last use and, under LFU, its occurrences. The two
 * lie side by side, since a step pays for each sector of memory that it changes. */
typedef struct eb_row_history {
    uint32_t *words;
    uint32_t width; /* the words of a row: 0 if the table does not evict, 1 under LRU and 2 under LFU */
} eb_row_history;

EB_INLINE uint32_t *eb_last_used(const eb_row_history *history, uint32_t row) {
    return history->words + row * history->width;
}

/* NULL unless the table evicts by them. */
EB_INLINE uint32_t *eb_uses_of(const eb_row_history *history, uint32_t row) {
    return history->width == 2 ? eb_last_used(history, row) + 1 : NULL;
}

/* One for each table of the model; zeros for an ordinary table. Stored ids have the rows below `count`, and the table's
 * descriptor has their ids and its capacity. */
typedef struct eb_key_map {
    eb_key_index index;
    uint32_t *born; /* by row: the first of the table's `forwards` that could see the row */
    eb_row_history history;
    eb_sketch sketch;
    uint32_t admit_after, max_rows;
    bool unseen_zeros;
    eb_init init;
    double init_value, accumulator;
    volatile uint64_t *host_progress; /* forwards << 32 | count, which the host reads without waiting */

    uint32_t count;
    uint32_t forwards;    /* of lookups that train, bad batches included. It wraps, and is not saved */
    uint32_t pending_age; /* the most batches that have come since a pending row was used */
    eb_key_counts counts;
} eb_key_map;

/* Why a batch must train nothing: one of these, plus EB_VETO_REASONS times the table. Of several, the largest stands.
 */
enum { EB_VETO_BAD_INPUT = 1, EB_VETO_NO_CAPACITY, EB_VETO_FULL, EB_VETO_REASONS };

enum { EB_GOOD_INPUT, EB_BAD_IDS, EB_BAD_OFFSETS };

/* All but `vetoed` are zero between batches. */
typedef struct eb_key_header {
    uint32_t veto, input, note_count, miss_count, follower_count, victim_count, any_halving;
    uint32_t vetoed; /* `veto` of the last batch, for the ordinary lookup */
} eb_key_header;

/* What a group did to its row's history, so that a bad batch can undo it. */
typedef struct __attribute__((aligned(16))) eb_key_note {
    uint32_t table, row; /* the row is EB_NO_ROW if it did nothing */
    uint32_t last_used;  /* as the group found it */
    uint32_t added_uses; /* 0 unless the table evicts by them */
} eb_key_note;

/* A group whose id has no row. Of an id's misses, settling makes any one the tally, which gathers the others. */
typedef struct __attribute__((aligned(16))) eb_key_miss {
    int64_t id;
    uint64_t earliest; /* position << 32 | feature. In a tally, the least of the id's */
    uint32_t position;
    uint32_t count; /* of occurrences. In a tally, all of the id's */
    uint32_t tally; /* the number of that miss, or EB_NO_ROW if the table does not count this batch */
    uint32_t row;   /* in a tally: the row that the id got, or EB_NO_ROW */
} eb_key_miss;

typedef struct __attribute__((aligned(8))) eb_key_follower {
    uint32_t position, miss;
} eb_key_follower;

/* What one table takes in from a batch. Its new ids are ranked by first occurrence: the first `appended` get the rows
 * from `first_row` on, the next `evicted` get the rows in `victims` from `first_victim` on, and the rest get none. */
typedef struct eb_key_intake {
    uint32_t first_row, appended, first_victim, evicted, refused;
    uint32_t halves;   /* its sketch */
    uint32_t forwards; /* the table's, once the batch was settled */
} eb_key_intake;

/* A keyed lookup's workspace, zeroed once. One that never counts has only the first three. */
typedef struct eb_key_space {
    eb_key_header *header;
    eb_key_intake *intakes;     /* by segment */
    eb_key_miss *misses;        /* these three lists are in any order */
    eb_key_follower *followers; /* of misses */
    eb_key_note *notes;
    uint32_t *tallies; /* a hash table of twice the misses: one more than the number of each tally, or 0 */
    uint32_t *victims;
    /* A bit for each position that is the first occurrence of an id to admit, and for each word of bits, how many its
     * table has before it. Each feature has words of its own: see eb_mark_word. */
    uint32_t *marks, *marks_before;
} eb_key_space;

EB_INLINE uint32_t eb_mark_word(uint32_t feature, uint32_t position) {
    return position / 32 + feature;
}

/* A lookup's guests: one of zeros, one for each feature's padding id, and one for each position, of which a
 * group reads its leader's. */
#define EB_ZERO_GUEST EB_FIRST_GUEST

EB_INLINE uint32_t eb_padding_guest(uint32_t feature) {
    return EB_ZERO_GUEST + 1 + feature;
}

typedef struct eb_key_job {
    eb_table *tables;
    eb_key_map *maps;
    const eb_feature *features; /* those of keyed tables have their padding guest as `padding` */
    const eb_segment *segments;
    const uint32_t *members;
    uint32_t feature_count, segment_count;
    eb_key_space space;
    char *guests;
    size_t guest_pitch;
    eb_batch batch; /* of raw ids */
    void *indices;  /* the translated batch's */
    eb_dtype index_dtype;
    bool trains, counts; /* a forward that is computed again trains, and does not count */
    bool evicts;         /* one of its tables does */
    bool needs_counts;   /* of a group's occurrences, for LFU or admit_after */
    bool pooled;
    bool skip_bad_indices; /* of ordinary tables */
    bool skips_when_full;  /* ids that find a table full stay without rows, and their batch is good */
} eb_key_job;

/* Settling decides, and then commits. Ranks agree on `veto` between the two. */
typedef enum eb_key_stages { EB_KEYS_DECIDE = 1, EB_KEYS_COMMIT, EB_KEYS_SETTLE } eb_key_stages;

/* What a backward does first, for each position that had a row in the forward. */
typedef struct eb_key_review {
    bool finds; /* again, since rows may have moved or gone. An id that has lost its row gets the guest of zeros */
    bool holds; /* the row, which is about to be pending, against eviction */
} eb_key_review;

/* A change between steps, to `count` items of one table. */
typedef enum eb_key_edit_kind {
    EB_KEYS_FIND,   /* rows[i] becomes the row of ids[i], or EB_NO_ROW */
    EB_KEYS_INDEX,  /* adds row first_row + i to the index */
    EB_KEYS_VERIFY, /* if row first_row + i shares its id with another, rows[0] becomes one more than such a row */
    EB_KEYS_RENEW,  /* gives row first_row + i its initial weights, fresh state and no history */
    EB_KEYS_WRITE,  /* copies weights[i] to row rows[i], unless that is EB_NO_ROW */
    EB_KEYS_DROP,   /* takes row rows[i] out of the index */
    EB_KEYS_MOVE    /* moves row sources[i], with all that it has, to row rows[i], which was dropped */
} eb_key_edit_kind;

typedef struct eb_key_edit {
    eb_key_edit_kind kind;
    const eb_table *table;
    const eb_key_map *map;
    uint32_t first_row, count;
    const int64_t *ids;
    uint32_t *rows;
    const uint32_t *sources;
    const char *weights; /* gapless */
} eb_key_edit;

/* Zeroed engine memory that grows without a copy: its pages are mapped at a new address, with more behind them. */
typedef struct eb_region {
    void *data;
    size_t bytes;
    void *chunks; /* the back end's own */
} eb_region;

typedef struct eb_key_kernels {
    /* To at least `bytes`. The device is idle. False, with the region as it was, if there is not enough memory. */
    bool (*grow)(const eb_device *device, eb_region *region, size_t bytes);
    void (*release)(const eb_device *device, eb_region *region);
    /* Queued on the device's own stream: a later `copy` waits for it. */
    eb_error (*edit)(const eb_model *model, const eb_key_edit *edit);

    /* Makes the host wait for an event that no capture recorded. */
    eb_error (*await)(const eb_event *event);

    /* These are safe on any batch. `rows` is the ordinary lookup that serves the translated batch. */
    eb_error (*find)(const eb_lookup *rows, const eb_key_job *job, void *stream);
    eb_error (*settle)(const eb_lookup *rows, const eb_key_job *job, eb_key_stages stages, void *stream);
    eb_error (*review)(const eb_lookup *rows, const eb_key_job *job, eb_key_review review, void *stream);
} eb_key_kernels;

/* Only for the back end's own table of functions to name. */
extern const eb_key_kernels eb_cpu_key_kernels;

#endif
