/* The actions of task.h, which both back ends compile. Many threads take the same action at once, on different items,
 * and only integers are ever added atomically. The includer defines:
 *
 *   EB_ACTION                                       the qualifiers of a function
 *   EB_UNROLLED                                     what goes before a loop that must be unrolled
 *   void eb_set_bit(uint32_t *word, uint32_t bit)   sets it atomically. `bit` is the item modulo 32
 *   uint32_t eb_count_bits(uint32_t word)
 *   void eb_prefetch_line(const void *address)           starts to bring it into the cache */
#ifndef EMBANK_KERNELS_EXCHANGE_ACTIONS_H
#define EMBANK_KERNELS_EXCHANGE_ACTIONS_H

#include "kernels/exchange/ids.h"

/* clang-format off */
#define EB_FLOAT float
#define EB_TYPED(name) name##_f32
#include "kernels/exchange/blocks.h"
#include "kernels/exchange/rows.h"
#undef EB_FLOAT
#undef EB_TYPED
#define EB_FLOAT double
#define EB_TYPED(name) name##_f64
#include "kernels/exchange/blocks.h"
#include "kernels/exchange/rows.h"
#undef EB_FLOAT
#undef EB_TYPED
/* clang-format on */

EB_ACTION void eb_transfer_word(const eb_exchange_task *task, int64_t word, eb_cursor *cursor) {
    const eb_transfer *transfers = task->transfers;
    if (word < cursor->begin || word >= cursor->end) {
        EB_FIND_LAST(index, task->count, transfers[at].words_before <= word)
        cursor->index = index;
        cursor->begin = transfers[index].words_before;
        cursor->end = transfers[index + 1].words_before;
    }
    const eb_transfer *transfer = &transfers[cursor->index];
    transfer->to[word - cursor->begin] = transfer->from[word - cursor->begin] + transfer->added;
}

EB_ACTION void eb_name_winner(const eb_exchange_task *task, int64_t sample, uint32_t column) {
    EB_FIND_LAST(index, task->count, task->winners[at].column <= column)
    const eb_winners *winners = &task->winners[index];
    const uint32_t position = winners->positions[sample * winners->stride + column - winners->column];
    ((uint32_t *)task->theirs.data)[sample * task->theirs.stride + column] =
        position < task->routing.batch.index_count ? task->origins[position] : EB_NO_ROW;
}

/* The greatest of the row pieces' maxima. A NaN wins, and of equals the first in the bag, which has the lowest origin.
 * Only the winner keeps its origin, which the backward reads. */
EB_ACTION double eb_join_maximum(const eb_exchange_task *task, eb_output_strip strip, int64_t sample, uint32_t column) {
    double best = 0;
    uint32_t *holder = NULL;
    for (const eb_leg *leg = &task->routing.legs[strip.leg], *end = leg + strip.leg_count; leg < end; leg++) {
        uint32_t *origin = task->origins + leg->winners_at + sample * leg->winner_stride + column;
        if (*origin == EB_NO_ROW)
            continue;
        const double value =
            eb_load_f64(task->theirs.data, task->theirs.dtype, leg->values_at + sample * leg->value_stride + column);
        const bool tied = value == best || (isnan(value) && isnan(best));
        if (holder && (tied ? *holder < *origin : isnan(best) || value < best)) {
            *origin = EB_NO_ROW;
            continue;
        }
        if (holder)
            *holder = EB_NO_ROW;
        holder = origin;
        best = value;
    }
    return best;
}

EB_ACTION void eb_join_maxima(const eb_exchange_task *task, int64_t sample, eb_output_strip strip) {
    for (uint32_t column = 0; column < strip.columns; column++)
        eb_store_f64(task->ours.data, task->ours.dtype, sample * task->ours.stride + strip.output_column + column,
                     eb_join_maximum(task, strip, sample, strip.leg_column + column));
}

EB_ACTION void eb_zero_losers(const eb_exchange_task *task, int64_t sample, eb_output_strip strip) {
    for (const eb_leg *leg = &task->routing.legs[strip.leg], *end = leg + strip.leg_count; leg < end; leg++)
        for (uint32_t column = strip.leg_column; column < strip.leg_column + strip.columns; column++)
            if (task->origins[leg->winners_at + sample * leg->winner_stride + column] == EB_NO_ROW)
                eb_store_f32(task->theirs.data, task->theirs.dtype,
                             leg->values_at + sample * leg->value_stride + column, 0);
}

EB_ACTION void eb_split_weight(const eb_exchange_task *task, uint32_t position) {
    const eb_batch *batch = &task->routing.batch;
    const eb_place place = task->routing.places[position];
    const double weight = batch->weights ? eb_load_f64(batch->weights, batch->weight_dtype, position) : 1;
    if (place.leg == EB_NO_ROW)
        return;
    for (const eb_leg *leg = &task->routing.legs[place.leg], *end = leg + leg->column_legs; leg < end; leg++)
        eb_store_f64(task->theirs.data, task->theirs.dtype, leg->per_id_at + place.index, weight);
}

EB_ACTION void eb_join_weight(const eb_exchange_task *task, uint32_t position) {
    const eb_place place = task->routing.places[position];
    double sum = 0;
    if (place.leg != EB_NO_ROW)
        for (const eb_leg *leg = &task->routing.legs[place.leg], *end = leg + leg->column_legs; leg < end; leg++)
            sum += eb_load_f64(task->theirs.data, task->theirs.dtype, leg->per_id_at + place.index);
    eb_store_f64(task->ours.data, task->ours.dtype, position, sum);
}

EB_ACTION const eb_replica *eb_replica_of(const eb_exchange_task *task, uint32_t entry) {
    EB_FIND_LAST(index, task->count, task->replicas[at].first_entry <= entry)
    return &task->replicas[index];
}

EB_ACTION void eb_list_used(const eb_exchange_task *task, uint32_t entry) {
    const eb_replica *replica = eb_replica_of(task, entry);
    const uint32_t row = replica->first_row + entry - replica->first_entry;
    ((uint32_t *)task->ours.data)[entry] = task->routing.uses[entry] ? row : EB_NO_ROW;
}

EB_ACTION void eb_spread_sum(const eb_exchange_task *task, uint32_t entry, uint32_t column) {
    const eb_replica replica = *eb_replica_of(task, entry);
    const uint32_t uses = task->routing.uses[entry];
    if (uses == 0 || column >= replica.dim)
        return;
    const int64_t from = replica.sums_at + (int64_t)(entry - replica.first_entry) * replica.dim + column;
    const double sum = eb_load_f64(task->theirs.data, task->theirs.dtype, from);
    eb_store_f64(task->ours.data, task->ours.dtype, entry * task->ours.stride + column,
                 replica.scale_grad_by_freq ? sum / uses : sum);
}

/* So that every rank knows every table's step count. */
EB_ACTION void eb_count_step(eb_table *table, bool deferred) {
    if (table->frozen)
        return;
    if (deferred)
        table->accumulated = 1;
    else
        table->steps++;
}

EB_ACTION void eb_cast_ballot(const eb_exchange_task *task) {
    eb_ballot *ballot = task->vote.ballot;
    ballot->skips = task->vote.skip && *task->vote.skip != 0;
    ballot->overflows = task->vote.overflowed && *task->vote.overflowed;
    ballot->scale = !task->vote.leads ? 0 : task->vote.scale ? *task->vote.scale : 1;
    ballot->squared_norm = task->vote.norm ? (double)ballot->own_norm * ballot->own_norm : 0;
}

EB_ACTION void eb_settle_ballot(const eb_exchange_task *task) {
    eb_ballot *ballot = task->vote.ballot;
    if (task->vote.norm) {
        *task->vote.norm = (float)sqrt(ballot->squared_norm);
        return;
    }
    ballot->agreed_scale = (float)ballot->scale;
    ballot->agreed_skip = ballot->skips + ballot->overflows > 0;
    if (ballot->overflows > 0 && !(task->vote.overflowed && *task->vote.overflowed))
        *task->vote.voided = *task->vote.voided + 1;
}

/* Each rank's word is zero on all the others, so a sum gathers them. */
EB_ACTION void eb_cast_veto(const eb_exchange_task *task, uint32_t rank) {
    task->veto.of_ranks[rank] = rank == task->veto.rank && task->veto.own ? *task->veto.own : 0;
}

EB_ACTION void eb_settle_veto(const eb_exchange_task *task) {
    uint32_t highest = 0;
    for (uint32_t rank = 1; rank < task->count; rank++)
        highest = task->veto.of_ranks[rank] > task->veto.of_ranks[highest] ? rank : highest;
    const uint32_t veto = *task->veto.agreed = task->veto.of_ranks[highest];
    if (task->veto.own)
        *task->veto.own = veto;
    if (veto == 0)
        return;
    volatile uint64_t *word = &task->veto.record->word;
    eb_veto_record record = {*word};
    record.last.count++;
    record.last.veto = veto;
    record.last.rank = highest;
    *word = record.word;
}

/* Whether the action is for eb_move_rows_f32 or, where rows travel as f64, for eb_move_rows_f64. */
#define EB_MOVES_ROWS(action) ((action) >= EB_JOIN_ROWS && (action) <= EB_WEIGH_GRADIENTS)

/* Takes any other action. A thread keeps one cursor, zeroed at first, for all the items that it takes. */
EB_ACTION void eb_take_action(eb_exchange_action action, const eb_exchange_task *task, uint64_t item,
                              eb_cursor *cursor) {
    const eb_routing *routing = &task->routing;
    const uint32_t index = (uint32_t)item, ids = routing->batch.index_count;
    switch (action) {
    case EB_SEED_IDS:
        eb_seed_id(routing, index / EB_SEEDS, index % EB_SEEDS, cursor);
        break;
    case EB_CHECK_BATCH:
        if (item < ids)
            eb_check_id(routing, index, cursor);
        else
            eb_check_bag(routing, index - ids);
        break;
    case EB_MATCH_IDS:
        eb_match_id(routing, index, cursor);
        break;
    case EB_MARK_FIRSTS:
        eb_mark_first(routing, index, cursor);
        break;
    case EB_COUNT_IDS:
        eb_count_ids(routing, &task->header, index);
        break;
    case EB_PACK_IDS:
        if (item < ids)
            eb_pack_id(task, index, cursor);
        else
            eb_pack_bag(task, (uint32_t)((item - ids) / routing->batch.size),
                        (uint32_t)((item - ids) % routing->batch.size));
        break;
    case EB_TRANSFER:
        eb_transfer_word(task, (int64_t)item, cursor);
        break;
    case EB_NAME_WINNERS:
        eb_name_winner(task, (int64_t)(item / task->width), (uint32_t)(item % task->width));
        break;
    case EB_JOIN_MAXIMA:
        eb_join_maxima(task, (int64_t)(item / task->count), task->strips[item % task->count]);
        break;
    case EB_ZERO_LOSERS:
        eb_zero_losers(task, (int64_t)(item / task->count), task->strips[item % task->count]);
        break;
    case EB_SPLIT_WEIGHTS:
        eb_split_weight(task, index);
        break;
    case EB_JOIN_WEIGHTS:
        eb_join_weight(task, index);
        break;
    case EB_ZERO_ROWS:
        eb_store_f32(task->ours.data, task->ours.dtype,
                     (int64_t)(item / task->width) * task->ours.stride + (int64_t)(item % task->width), 0);
        break;
    case EB_LIST_USED:
        eb_list_used(task, index);
        break;
    case EB_SPREAD_SUMS:
        eb_spread_sum(task, (uint32_t)(item / task->width), (uint32_t)(item % task->width));
        break;
    case EB_COUNT_STEPS:
        if (!task->absent.vetoed || !*task->absent.vetoed)
            eb_count_step(&task->absent.tables[task->absent.which[index]], task->absent.deferred);
        break;
    case EB_CAST_BALLOT:
        eb_cast_ballot(task);
        break;
    case EB_SETTLE_BALLOT:
        eb_settle_ballot(task);
        break;
    case EB_CAST_VETO:
        eb_cast_veto(task, index);
        break;
    case EB_SETTLE_VETO:
        eb_settle_veto(task);
        break;
    default:
        break;
    }
}

#endif
