/* The first half of settling a batch: which missing ids have earned a row, in what order, and whether their tables have
 * room. It writes only to the workspace, so that a batch which turns out bad has changed nothing. */
#ifndef EMBANK_KERNELS_KEYS_DECIDE_H
#define EMBANK_KERNELS_KEYS_DECIDE_H

#include "kernels/keys/evict.h"
#include "kernels/keys/sketch.h"

#define EB_MARK_WORDS_AT_ONCE 8 /* by each member of a crew */

/* Other threads may be lowering a tally's `earliest`, but only to another feature of the same table. */
EB_TOGETHER const eb_feature *eb_feature_of(const eb_key_job *job, const eb_key_miss *miss) {
    return &job->features[(uint32_t)eb_atomic_load_64(&miss->earliest)];
}

EB_TOGETHER uint32_t *eb_mark_of(const eb_key_job *job, const eb_key_miss *tally) {
    return &job->space.marks[eb_mark_word((uint32_t)tally->earliest, (uint32_t)(tally->earliest >> 32))];
}

EB_TOGETHER uint32_t eb_mark_bit(const eb_key_miss *tally) {
    return 1U << (tally->earliest >> 32) % 32;
}

/* Makes miss `number` its id's tally, or adds it to the one that there is. The search begins at entry `at`. */
EB_TOGETHER void eb_tally_miss(const eb_key_job *job, uint32_t number, uint32_t table, uint32_t at, uint32_t entries) {
    eb_key_miss *miss = &job->space.misses[number];
    for (;; at = at + 1 == entries ? 0 : at + 1) {
        const uint32_t holder = eb_atomic_replace(&job->space.tallies[at], 0, number + 1);
        miss->tally = holder == 0 ? number : holder - 1;
        if (holder == 0)
            return;
        eb_key_miss *tally = &job->space.misses[holder - 1];
        if (tally->id == miss->id && eb_feature_of(job, tally)->table == table) {
            eb_atomic_lower_64(&tally->earliest, miss->earliest);
            if (job->needs_counts)
                eb_add_uses(&tally->count, miss->count);
            return;
        }
    }
}

EB_TOGETHER void eb_tally_misses(const eb_key_job *job, const eb_worker *worker, uint32_t miss_count) {
    EB_EACH_RUN(worker, run, miss_count) {
        uint32_t tables[EB_RUN], homes[EB_RUN];
        EB_EACH_IN_RUN(run, i) {
            const eb_key_miss *miss = &job->space.misses[run.first + i];
            tables[i] = job->features[(uint32_t)miss->earliest].table;
            homes[i] = eb_hash_below(eb_mix64((uint64_t)miss->id + tables[i] * EB_GOLDEN_64), 2 * miss_count);
            eb_fetch_ahead(&job->space.tallies[homes[i]]);
        }
        EB_EACH_IN_RUN(run, i) {
            if (job->space.misses[run.first + i].tally != EB_NO_ROW)
                eb_tally_miss(job, run.first + i, tables[i], homes[i], 2 * miss_count);
        }
    }
}

/* Marks the id's first occurrence if the id has earned a row. If not, the tally's count takes in the earlier batches.
 */
EB_TOGETHER void eb_judge(const eb_key_job *job, eb_key_miss *tally) {
    const eb_key_map *map = &job->maps[job->features[(uint32_t)tally->earliest].table];
    const uint32_t occurrences = map->sketch.words ? eb_sketched_count(&map->sketch, tally->id) + tally->count : 1;
    if (occurrences >= map->admit_after)
        eb_atomic_add(eb_mark_of(job, tally), eb_mark_bit(tally));
    else
        tally->count = occurrences;
}

/* One crew fills in marks_before for a feature, given the marks of its table's earlier features. Returns the new sum.
 */
EB_TOGETHER uint32_t eb_rank_marks(const eb_key_job *job, const eb_worker *worker, uint32_t feature, uint32_t before) {
    const uint32_t end = eb_mark_word(feature, eb_feature_begin(job, feature + 1)) + 1;
    for (uint32_t word = eb_mark_word(feature, eb_feature_begin(job, feature)); word < end;
         word += worker->members * EB_MARK_WORDS_AT_ONCE) {
        uint32_t first = word + worker->member * EB_MARK_WORDS_AT_ONCE, counts[EB_MARK_WORDS_AT_ONCE], own = 0,
                 total = 0;
        for (uint32_t i = 0; i < EB_MARK_WORDS_AT_ONCE; i++) {
            counts[i] = first + i < end ? eb_count_bits(job->space.marks[first + i]) : 0;
            own += counts[i];
        }
        uint32_t rank = before + eb_sum_before(own, &total);
        for (uint32_t i = 0; i < EB_MARK_WORDS_AT_ONCE; i++) {
            if (counts[i] > 0)
                job->space.marks_before[first + i] = rank;
            rank += counts[i];
        }
        before += total;
    }
    return before;
}

/* Whether the segment's table counts this batch. */
EB_TOGETHER bool eb_counts_batch(const eb_key_job *job, uint32_t segment) {
    const eb_table *table = &job->tables[job->segments[segment].table];
    return job->counts && table->ids && !table->frozen;
}

/* One crew. The capacity decides only whether the batch is bad, so that it changes no result of a good one. */
EB_TOGETHER void eb_plan_intake(const eb_key_job *job, const eb_worker *worker, uint32_t index) {
    const eb_segment *segment = &job->segments[index];
    const eb_table *table = &job->tables[segment->table];
    const eb_key_map *map = &job->maps[segment->table];
    uint32_t wanted = 0;
    for (uint32_t member = 0; member < segment->member_count; member++)
        wanted = eb_rank_marks(job, worker, job->members[segment->first_member + member], wanted);
    uint32_t free_rows = map->count < map->max_rows ? map->max_rows - map->count : 0;
    uint32_t appended = wanted < free_rows ? wanted : free_rows;
    uint32_t evicted = eb_count_evictable(worker, table, map, wanted - appended);
    if (worker->member != 0)
        return;
    eb_key_header *header = job->space.header;
    eb_key_intake intake = {map->count,
                            appended,
                            evicted ? eb_atomic_add(&header->victim_count, evicted) : 0,
                            evicted,
                            wanted - appended - evicted,
                            eb_is_halving_due(map),
                            0};
    job->space.intakes[index] = intake;
    if (intake.halves)
        eb_atomic_raise(&header->any_halving, 1);
    if (intake.refused > 0 && !job->skips_when_full)
        eb_atomic_raise(&header->veto, segment->table * EB_VETO_REASONS + EB_VETO_FULL);
    else if (map->count + appended > table->rows)
        eb_atomic_raise(&header->veto, segment->table * EB_VETO_REASONS + EB_VETO_NO_CAPACITY);
}

/* All threads, for a batch with misses that counts and is good so far. */
EB_TOGETHER void eb_decide(const eb_key_job *job, const eb_worker *worker, uint32_t miss_count) {
    eb_tally_misses(job, worker, miss_count);
    eb_meet_all();
    EB_EACH_ITEM(worker, m, miss_count) {
        if (job->space.misses[m].tally == m)
            eb_judge(job, &job->space.misses[m]);
    }
    EB_EACH_ITEM(worker, entry, 2 * miss_count) {
        job->space.tallies[entry] = 0;
    }
    eb_meet_all();
    for (uint32_t segment = worker->crew; segment < job->segment_count; segment += worker->crews)
        if (eb_counts_batch(job, segment))
            eb_plan_intake(job, worker, segment);
    eb_meet_all();
}

#endif
