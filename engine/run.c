#include "engine/run.h"

#include "engine/cache/cache.h"

/* Grouping depends on whether there are weights, but never reads them: a prepare may come before they exist. */
bool eb_same_ids(const eb_batch *a, const eb_batch *b) {
    return a->size == b->size && a->index_count == b->index_count && a->indices == b->indices &&
           a->offsets == b->offsets && a->index_dtype == b->index_dtype && a->offset_dtype == b->offset_dtype &&
           !a->weights == !b->weights;
}

static embank_status group(embank_lookup *lookup, const eb_batch *batch, eb_event *forward_gate, void *stream) {
    const embank_engine *engine = lookup->engine;
    lookup->groups = (eb_groups){.freezings = engine->freezings, .capture = engine->backend->capture_of(stream)};
    return EB_DEVICE_STAGE("group by row", engine->backend->group(&lookup->plan, batch, forward_gate, stream));
}

embank_status eb_run_prepare(embank_lookup *lookup, const eb_batch *batch, void *stream) {
    const embank_engine *engine = lookup->engine;
    const eb_backend *backend = engine->backend;
    /* Recorded before the waits, so that the forward need wait for the ids alone. */
    EB_TRY_DEVICE(backend->event_record(&lookup->ids_ready, stream));
    lookup->awaits_ids = true;
    lookup->prepared = *batch;
    bool follows_forward = lookup->has_forwarded && eb_same_ids(batch, &lookup->forwarded);
    EB_TRY(eb_cache_prepare(lookup, batch, follows_forward, stream));
    if (lookup->plan.forward_only || !engine->settings.optimizer.exact)
        return EMBANK_OK;

    EB_TRY_DEVICE(backend->event_wait(&lookup->done, stream));
    EB_TRY_DEVICE(backend->event_wait(&lookup->grouped, stream));
    EB_TRY_DEVICE(backend->event_wait(&engine->frozen_set, stream));
    EB_TRY(group(lookup, batch, &lookup->ids_ready, stream));
    EB_TRY_DEVICE(backend->event_record(&lookup->grouped, stream));
    lookup->groups.by_prepare = lookup->groups.of_prepared = true;
    lookup->groups.of_forward = follows_forward;
    return EMBANK_OK;
}

embank_status eb_run_forward(embank_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream) {
    const eb_backend *backend = lookup->engine->backend;
    if (lookup->awaits_ids)
        EB_TRY_DEVICE(backend->event_wait(&lookup->ids_ready, stream));
    EB_TRY(eb_cache_begin_forward(lookup, batch, eb_same_ids(batch, &lookup->prepared), stream));
    lookup->awaits_ids = lookup->has_forwarded = false;
    /* A prepare serves one batch: by the next forward the same buffers may hold other ids. */
    lookup->groups.of_forward = lookup->groups.of_prepared && eb_same_ids(batch, &lookup->prepared);
    lookup->groups.of_prepared = false;
    EB_TRY(EB_DEVICE_STAGE("look up", backend->forward(&lookup->plan, batch, output, stream)));
    lookup->forwarded = *batch;
    lookup->has_forwarded = true;
    lookup->replayable |= backend->capture_of(stream) != 0;
    return eb_cache_end_forward(lookup, stream);
}

static bool groups_serve(const embank_lookup *lookup, void *stream) {
    const eb_groups *groups = &lookup->groups;
    if (!groups->of_forward || groups->freezings != lookup->engine->freezings)
        return false;
    /* A graph cannot rest on work done once, before its capture. It can on a prepare that another graph replays. */
    return (groups->by_prepare && groups->capture != 0) ||
           groups->capture == lookup->engine->backend->capture_of(stream);
}

static embank_status ensure_groups(embank_lookup *lookup, void *stream) {
    /* Even a prepare of another batch must finish first, since it writes the same workspace. */
    EB_TRY_DEVICE(lookup->engine->backend->event_wait(&lookup->grouped, stream));
    if (!groups_serve(lookup, stream))
        EB_TRY(group(lookup, &lookup->forwarded, NULL, stream));
    lookup->groups.of_forward = !lookup->replayable;
    lookup->groups.of_prepared = false;
    return EMBANK_OK;
}

static embank_status finish(const embank_lookup *lookup, const eb_backward *backward, void *stream) {
    const embank_engine *engine = lookup->engine;
    const eb_backend *backend = engine->backend;
    const eb_lookup *plan = &lookup->plan;
    const eb_batch *batch = &lookup->forwarded;
    const eb_matrix *gradient = &backward->gradient;
    if (backward->ending == EB_ACCUMULATE)
        return EB_DEVICE_STAGE("sum and accumulate",
                               backend->accumulate(plan, batch, gradient, &engine->pending, stream));
    if (backward->ending == EB_WRITE_GRADIENT)
        return EB_DEVICE_STAGE("sum and write", backend->write_gradient(plan, batch, gradient, backward->targets,
                                                                        backward->target_count, stream));
    if (engine->settings.optimizer.exact)
        return EB_DEVICE_STAGE("sum and update", backend->update(plan, batch, gradient, stream));
    return EB_DEVICE_STAGE("update approximately", backend->update_approximately(plan, batch, gradient, stream));
}

embank_status eb_run_backward(embank_lookup *lookup, const eb_backward *backward, void *stream) {
    const embank_engine *engine = lookup->engine;
    /* The caller may now refill the batch's buffers, so a prepare of them is spent. */
    if (eb_same_ids(&lookup->prepared, &lookup->forwarded))
        lookup->prepared = (eb_batch){0};
    EB_TRY(eb_cache_begin_backward(lookup, stream));
    /* First, so that it reads the rows as the forward did. */
    if (backward->weight_gradient)
        EB_TRY(EB_DEVICE_STAGE("weight gradient",
                               engine->backend->weight_gradient(&lookup->plan, &lookup->forwarded, &backward->gradient,
                                                                backward->weight_gradient, stream)));
    if (backward->ending != EB_WRITE_GRADIENT || backward->target_count > 0) {
        if (engine->settings.optimizer.exact || backward->ending != EB_UPDATE)
            EB_TRY(ensure_groups(lookup, stream));
        EB_TRY(finish(lookup, backward, stream));
    }
    EB_TRY_DEVICE(engine->backend->event_record(&lookup->done, stream));
    return eb_cache_end_backward(lookup, backward->ending == EB_ACCUMULATE, stream);
}
