/* Settling a batch, once every position has been looked up: decide.h, and then the changes that it decided on. When
 * every id is known, this only moves the tables' clocks. A back end includes it once, and calls eb_settle. */
#ifndef EMBANK_KERNELS_KEYS_SETTLE_H
#define EMBANK_KERNELS_KEYS_SETTLE_H

#include "kernels/keys/decide.h"

/* What the passes before have found. Every thread reads it before the barrier that lets one of them clear it. */
typedef struct eb_findings {
    uint32_t miss_count, follower_count, veto;
    bool bad_offsets, decided, any_halving;
} eb_findings;

EB_TOGETHER void eb_undo_use(const eb_key_job *job, eb_key_note note) {
    const eb_key_map *map = &job->maps[note.table];
    if (note.last_used != eb_batch_now(map))
        eb_atomic_store(eb_last_used(&map->history, note.row), note.last_used);
    uint32_t *uses = eb_uses_of(&map->history, note.row);
    if (uses && eb_atomic_load(uses) < EB_MOST_USES)
        eb_atomic_add(uses, 0 - note.added_uses);
}

/* Under bad offsets the ordinary lookup may take a position for another table's, so each gets a row that all have. */
EB_TOGETHER void eb_take_back(const eb_key_job *job, const eb_worker *worker, bool bad_offsets) {
    const uint32_t noted = job->space.header->note_count; /* bad offsets can ask for more than the list holds */
    EB_EACH_ITEM(worker, n, noted < job->batch.index_count ? noted : job->batch.index_count) {
        if (job->space.notes[n].row != EB_NO_ROW)
            eb_undo_use(job, job->space.notes[n]);
    }
    EB_EACH_ITEM(worker, position, bad_offsets ? job->batch.index_count : 0) {
        eb_set_index(job, position, 0);
    }
}

/* Where an id is to go. */
typedef struct eb_key_arrival {
    eb_key_map *map; /* NULL for a miss that is no tally */
    int64_t *tenant; /* the id of the row, or NULL if there is no row for this one */
    uint32_t row;
    bool has_earned, evicts;
} eb_key_arrival;

EB_TOGETHER eb_key_arrival eb_arrival_of(const eb_key_job *job, const eb_key_miss *tally) {
    const eb_feature *feature = &job->features[(uint32_t)tally->earliest];
    const eb_key_intake *intake = &job->space.intakes[feature->segment];
    const uint32_t *marks = eb_mark_of(job, tally), bit = eb_mark_bit(tally);
    const uint32_t rank = job->space.marks_before[marks - job->space.marks] + eb_count_bits(*marks & (bit - 1));
    eb_key_arrival to = {&job->maps[feature->table], NULL, EB_NO_ROW, (*marks & bit) != 0, rank >= intake->appended};
    if (to.has_earned && rank < intake->appended + intake->evicted) {
        to.row =
            to.evicts ? job->space.victims[intake->first_victim + rank - intake->appended] : intake->first_row + rank;
        to.tenant = &job->tables[feature->table].ids[to.row];
    }
    return to;
}

/* The id gets its row, or else the sketch remembers how far it has come. */
EB_TOGETHER void eb_admit(eb_key_miss *tally, const eb_key_arrival *to) {
    eb_key_map *map = to->map;
    const int64_t id = tally->id;
    if (to->tenant) {
        const eb_key_index index = map->index;
        if (to->evicts)
            eb_index_drop(&index, *to->tenant, to->row);
        eb_index_add(&index, id, to->row);
        *to->tenant = id;
        eb_begin_history(map, to->row, eb_batch_now(map), tally->count);
        tally->row = to->row;
    } else if (map->sketch.words) {
        eb_sketch_count(&map->sketch, id, to->has_earned ? map->admit_after - 1 : tally->count);
        eb_atomic_count(&map->counts.sketched);
    }
}

EB_TOGETHER void eb_admit_run(const eb_key_job *job, eb_items run) {
    eb_key_miss *misses = job->space.misses + run.first;
    const eb_key_arrival nowhere = {NULL, NULL, EB_NO_ROW, false, false};
    eb_key_arrival to[EB_RUN];
    EB_EACH_IN_RUN(run, i) {
        to[i] = misses[i].tally == run.first + i ? eb_arrival_of(job, &misses[i]) : nowhere;
        if (to[i].tenant) {
            eb_fetch_ahead(to[i].tenant);
            eb_fetch_ahead(&to[i].map->born[to[i].row]);
            eb_fetch_ahead(eb_last_used(&to[i].map->history, to[i].row));
            eb_fetch_bucket(&to[i].map->index, misses[i].id);
        }
    }
    EB_EACH_IN_RUN(run, i) {
        if (to[i].tenant && to[i].evicts)
            eb_fetch_bucket(&to[i].map->index, *to[i].tenant);
    }
    EB_EACH_IN_RUN(run, i) {
        if (to[i].map)
            eb_admit(&misses[i], &to[i]);
    }
}

EB_TOGETHER void eb_admit_all(const eb_key_job *job, const eb_worker *worker, uint32_t miss_count) {
    if (job->space.header->victim_count > 0) {
        for (uint32_t segment = worker->crew; segment < job->segment_count; segment += worker->crews) {
            const eb_key_intake *intake = &job->space.intakes[segment];
            uint32_t table = job->segments[segment].table;
            if (eb_counts_batch(job, segment) && intake->evicted > 0)
                eb_choose_victims(worker, &job->tables[table], &job->maps[table], intake->evicted,
                                  job->space.victims + intake->first_victim);
        }
        eb_meet_all();
    }
    EB_EACH_RUN(worker, run, miss_count) {
        eb_admit_run(job, run);
    }
}

/* The row that a miss's id got, or EB_NO_ROW. */
EB_TOGETHER uint32_t eb_admitted_row(const eb_key_job *job, const eb_key_miss *miss) {
    return miss->tally == EB_NO_ROW ? EB_NO_ROW : job->space.misses[miss->tally].row;
}

/* Points a miss at its id's new row, if it got one, and says what row is left to write for it. */
EB_TOGETHER eb_fresh_row eb_resolve_miss(const eb_key_job *job, uint32_t number, bool decided) {
    const eb_key_miss miss = job->space.misses[number];
    const uint32_t row = decided ? eb_admitted_row(job, &miss) : EB_NO_ROW;
    const bool is_tally = decided && miss.tally == number;
    eb_fresh_row fresh = {miss.id, job->features[(uint32_t)miss.earliest].table, is_tally ? row : EB_NO_ROW};
    if (is_tally)
        eb_atomic_store(eb_mark_of(job, &miss), 0);
    if (row != EB_NO_ROW)
        eb_set_index(job, miss.position, row);
    else if (!job->maps[fresh.table].unseen_zeros)
        fresh.index = eb_guest_for(job, false, miss.position);
    return fresh;
}

/* The misses are divided evenly among the teams, since a team writes only a few of its rows at a time. */
EB_TOGETHER void eb_resolve_misses(const eb_key_job *job, const eb_worker *worker, const eb_findings *found) {
    const uint32_t size = eb_team_size(worker), teams = worker->members / size;
    const eb_items own =
        eb_part_of(found->miss_count, worker->crew * teams + worker->member / size, worker->crews * teams);
    const eb_fresh_row nothing = {0, 0, EB_NO_ROW};
    for (uint32_t first = own.first; first < own.end; first += size * EB_RUN) {
        eb_fresh_row fresh[EB_RUN];
        for (uint32_t i = 0, m = first + worker->member % size * EB_RUN; i < EB_RUN; i++, m++)
            fresh[i] = m < own.end ? eb_resolve_miss(job, m, found->decided) : nothing;
        eb_write_fresh_rows(job, worker, fresh);
    }
}

EB_TOGETHER void eb_resolve_followers(const eb_key_job *job, const eb_worker *worker, uint32_t follower_count) {
    EB_EACH_ITEM(worker, f, follower_count) {
        const eb_key_follower follower = job->space.followers[f];
        const uint32_t row = eb_admitted_row(job, &job->space.misses[follower.miss]);
        if (row != EB_NO_ROW)
            eb_set_index(job, follower.position, row);
    }
}

EB_TOGETHER void eb_halve_sketches(const eb_key_job *job, const eb_worker *worker) {
    for (uint32_t segment = 0; segment < job->segment_count; segment++) {
        const eb_sketch *sketch = &job->maps[job->segments[segment].table].sketch;
        uint32_t words =
            eb_counts_batch(job, segment) && job->space.intakes[segment].halves ? eb_sketch_words(sketch) : 0;
        EB_EACH_ITEM(worker, word, words) {
            sketch->words[word] = eb_halved_word(sketch, sketch->words[word]);
        }
    }
}

EB_TOGETHER void eb_count_intake(eb_key_map *map, const eb_key_intake *intake) {
    map->count += intake->appended;
    map->counts.admitted += intake->appended + intake->evicted;
    map->counts.evicted += intake->evicted;
    map->counts.refused += intake->refused;
    if (intake->halves) {
        map->counts.sketched = 0;
        map->counts.halved_at = map->counts.batches;
    }
}

EB_TOGETHER void eb_finish_segment(const eb_key_job *job, uint32_t segment, const eb_findings *found) {
    const eb_table *table = &job->tables[job->segments[segment].table];
    eb_key_map *map = &job->maps[job->segments[segment].table];
    if (!table->ids)
        return;
    if (!found->veto && eb_counts_batch(job, segment)) {
        map->counts.batches_stale = eb_stale_batches(table, map);
        map->counts.steps_seen = table->steps;
        map->counts.batches++;
        map->pending_age += table->accumulated != 0;
        if (found->decided)
            eb_count_intake(map, &job->space.intakes[segment]);
    }
    job->space.intakes[segment].forwards = ++map->forwards;
    if (table->rows < map->max_rows) /* only growth needs it, and the kernel cannot end before the host has it */
        *map->host_progress = (uint64_t)map->forwards << 32 | map->count;
}

EB_TOGETHER void eb_commit(const eb_key_job *job, const eb_worker *worker, const eb_findings *found) {
    if (found->veto)
        eb_take_back(job, worker, found->bad_offsets);
    else if (found->decided)
        eb_admit_all(job, worker, found->miss_count);
    /* Otherwise all that the others read of the header is zero already. */
    if (found->veto || found->miss_count > 0)
        eb_meet_all();
    if (job->trains) {
        EB_EACH_ITEM(worker, segment, job->segment_count) {
            eb_finish_segment(job, segment, found);
        }
    }
    if (!found->bad_offsets)
        eb_resolve_misses(job, worker, found);
    if (found->decided)
        eb_resolve_followers(job, worker, found->follower_count);
    if (found->any_halving && !found->veto)
        eb_halve_sketches(job, worker);
    if (worker->crew == 0 && worker->member == 0) {
        eb_key_header cleared = {0, 0, 0, 0, 0, 0, 0, found->veto};
        *job->space.header = cleared;
    }
}

/* All threads. Returns the fault for the first of them to post and count, if the batch is bad for want of rows. */
EB_TOGETHER eb_fault eb_settle(const eb_key_job *job, const eb_worker *worker, eb_key_stages stages) {
    const eb_key_header *header = job->space.header;
    eb_findings found = {header->miss_count, header->follower_count, 0, header->input == EB_BAD_OFFSETS, false, false};
    found.decided = job->counts && found.miss_count > 0 && header->input == EB_GOOD_INPUT;
    if (stages & EB_KEYS_DECIDE) {
        eb_lanes by = {worker->member, worker->members};
        for (uint32_t feature = worker->crew; !job->pooled && feature < job->feature_count; feature += worker->crews)
            eb_write_padding_guest(job, feature, by);
        if (found.decided)
            eb_decide(job, worker, found.miss_count);
    }
    if (stages & EB_KEYS_COMMIT) {
        found.veto = header->veto;
        found.any_halving = header->any_halving != 0;
        eb_commit(job, worker, &found);
    }
    uint32_t reason = worker->crew == 0 && worker->member == 0 ? found.veto % EB_VETO_REASONS : 0;
    eb_fault fault = {reason == EB_VETO_FULL          ? EB_FAULT_FULL
                      : reason == EB_VETO_NO_CAPACITY ? EB_FAULT_NO_CAPACITY
                                                      : EB_FAULT_NONE,
                      found.veto / EB_VETO_REASONS, 0, 0};
    return fault;
}

#endif
