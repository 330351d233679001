/* Choosing the rows to evict from one table. One crew does it.
 *
 * Each row has a worth: how lately it was used and, above that under LFU, how often. A sample of the rows tells what
 * the least sixteenth of them are worth at most. A hand then goes round the rows, on from where it last stopped, and
 * takes those that are worth no more than that, until it has enough. A new id moves into each row that is taken. So the
 * table stays full, the cost follows the number of new ids and not the table's size, and the hand is all that there is
 * to remember. */
#ifndef EMBANK_KERNELS_KEYS_EVICT_H
#define EMBANK_KERNELS_KEYS_EVICT_H

#include "kernels/keys/find.h"
#include "kernels/keys/worker.h"

#define EB_EVICTED_SHARE 16
#define EB_SWEPT_AT_ONCE 16 /* rows, by each member of the crew */
#define EB_PRICELESS UINT64_MAX

typedef struct eb_sweep {
    eb_row_history history;
    uint32_t rows, now, hand;
    uint32_t protected_age; /* a row that was used at most this many batches ago must stay */
} eb_sweep;

/* The table's batches that came before its last update. */
EB_TOGETHER int64_t eb_stale_batches(const eb_table *table, const eb_key_map *map) {
    return table->steps != map->counts.steps_seen ? map->counts.batches : map->counts.batches_stale;
}

EB_TOGETHER eb_sweep eb_begin_sweep(const eb_table *table, const eb_key_map *map) {
    uint32_t age = (uint32_t)(map->counts.batches - eb_stale_batches(table, map));
    if (table->accumulated && map->pending_age >= age)
        age = map->pending_age + 1;
    eb_sweep sweep = {map->history, map->count, eb_batch_now(map), (uint32_t)map->counts.hand % map->count, age};
    return sweep;
}

EB_TOGETHER uint64_t eb_worth(const eb_sweep *sweep, uint32_t row) {
    const uint32_t *history = eb_last_used(&sweep->history, row), age = sweep->now - history[0];
    const uint64_t uses = history[sweep->history.width - 1] & (sweep->history.width == 2 ? EB_MOST_USES : 0);
    return uses << 32 | ~age | -(uint64_t)(age <= sweep->protected_age); /* EB_PRICELESS, with no branch */
}

EB_TOGETHER uint32_t eb_row_past_hand(const eb_sweep *sweep, uint32_t distance) {
    uint32_t row = sweep->hand + distance;
    return row >= sweep->rows ? row - sweep->rows : row;
}

/* Whether the row that lies `distance` past the hand is worth at most `limit`. It reads a row even past the last, so
 * that no branch keeps the loads of several calls apart. */
EB_TOGETHER bool eb_is_cheap(const eb_sweep *sweep, uint32_t distance, uint64_t limit) {
    const bool is_row = distance < sweep->rows;
    return (eb_worth(sweep, eb_row_past_hand(sweep, is_row ? distance : 0)) <= limit) & is_row;
}

/* The back end's. A whole team calls it, with neighbouring stretches. Returns a bit for each of the EB_SWEPT_AT_ONCE
 * rows from `first` past the hand on, which says whether it is cheap. */
EB_TOGETHER uint32_t eb_cheap_rows(const eb_sweep *sweep, uint32_t first, uint64_t limit);

/* Goes round at most once, for up to `wanted` rows that are worth at most `limit`, and returns how many it found. With
 * `victims` it takes them: it lists them there, marks them as used so that none is taken twice, and moves the hand. */
EB_TOGETHER uint32_t eb_sweep_rows(const eb_worker *worker, eb_sweep *sweep, uint64_t limit, uint32_t wanted,
                                   uint32_t *victims) {
    uint32_t found = 0;
    for (uint32_t swept = 0; swept < sweep->rows && found < wanted; swept += worker->members * EB_SWEPT_AT_ONCE) {
        const uint32_t first = swept + worker->member * EB_SWEPT_AT_ONCE;
        uint32_t cheap = eb_cheap_rows(sweep, first, limit), total = 0;
        uint32_t rank = found + eb_sum_before(eb_count_bits(cheap), &total);
        for (; victims && cheap && rank < wanted; cheap &= cheap - 1) {
            const uint32_t row = victims[rank++] = eb_row_past_hand(sweep, first + eb_lowest_bit(cheap));
            *eb_last_used(&sweep->history, row) = sweep->now;
        }
        found += total;
    }
    found = found < wanted ? found : wanted;
    eb_meet_crew();
    if (victims && found > 0)
        sweep->hand = (victims[found - 1] + 1) % sweep->rows;
    return found;
}

/* The worth of the sample's least sixteenth, or of as much more as `wanted` rows need. The sample has one row from each
 * of equal ranges, so that of a small table it is every row. */
EB_TOGETHER uint64_t eb_worth_to_evict(const eb_worker *worker, const eb_sweep *sweep, uint32_t wanted) {
    const uint32_t size = sweep->rows < EB_SAMPLE_ROWS ? sweep->rows : EB_SAMPLE_ROWS;
    uint64_t *samples = worker->samples;
    for (uint32_t i = worker->member; i < size; i += worker->members) {
        uint32_t first = (uint32_t)((uint64_t)i * sweep->rows / size);
        uint32_t end = (uint32_t)((uint64_t)(i + 1) * sweep->rows / size);
        uint64_t hash = eb_mix64(((uint64_t)sweep->now << 32 | wanted) * EB_GOLDEN_64 + i);
        samples[i] = first + eb_hash_below(hash, end - first);
        eb_fetch_ahead(eb_last_used(&sweep->history, (uint32_t)samples[i]));
    }
    for (uint32_t i = worker->member; i < size; i += worker->members)
        samples[i] = eb_worth(sweep, (uint32_t)samples[i]);
    eb_meet_crew();
    uint32_t needed = (uint32_t)(((uint64_t)wanted * size + sweep->rows - 1) / sweep->rows);
    uint32_t taken = needed > size / EB_EVICTED_SHARE ? needed : size / EB_EVICTED_SHARE;
    /* Each sample that a member ranks narrows the range in which the wanted one lies. */
    uint64_t least = 0, most = EB_PRICELESS;
    for (uint32_t i = worker->member; i < size; i += worker->members) {
        const uint64_t own = samples[i];
        if (own < least || own > most)
            continue;
        uint32_t lesser = 0;
        for (uint32_t other = 0; other < size; other++)
            lesser += (samples[other] < own) | ((samples[other] == own) & (other < i));
        if (lesser + 1 == taken)
            samples[EB_SAMPLE_ROWS] = own;
        if (lesser + 1 < taken)
            least = own;
        else
            most = own - 1; /* a later sample of this worth ranks higher still */
    }
    eb_meet_crew();
    return samples[EB_SAMPLE_ROWS] == EB_PRICELESS ? EB_PRICELESS - 1 : samples[EB_SAMPLE_ROWS];
}

/* How many rows may be evicted, up to `wanted`. Changes nothing. */
EB_TOGETHER uint32_t eb_count_evictable(const eb_worker *worker, const eb_table *table, const eb_key_map *map,
                                        uint32_t wanted) {
    if (wanted == 0 || map->history.width == 0 || map->count == 0)
        return 0;
    eb_sweep sweep = eb_begin_sweep(table, map);
    return eb_sweep_rows(worker, &sweep, EB_PRICELESS - 1, wanted, NULL);
}

/* That many may be evicted. Each round takes at least the sampled row that set its limit, so this ends. */
EB_TOGETHER void eb_choose_victims(const eb_worker *worker, const eb_table *table, eb_key_map *map, uint32_t wanted,
                                   uint32_t *victims) {
    eb_sweep sweep = eb_begin_sweep(table, map);
    for (uint32_t found = 0; found < wanted;) {
        uint64_t limit = eb_worth_to_evict(worker, &sweep, wanted - found);
        found += eb_sweep_rows(worker, &sweep, limit, wanted - found, victims + found);
    }
    if (worker->member == 0)
        map->counts.hand = sweep.hand;
}

#endif
