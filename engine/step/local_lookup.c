#include "engine/step/local_lookup.h"

#include "engine/step/plan.h"

#include <stdlib.h>

/* Whose occurrences the workspace holds sorted. A prepare between a forward and its backward can make it both. */
typedef struct grouping {
    bool of_prepared, of_forward;
    bool by_prepare;
    uint64_t freezings, capture; /* when they were made */
} grouping;

typedef struct local_lookup {
    eb_any_lookup any;
    const eb_device *device;
    eb_local_engine *engine;
    eb_lookup_plan plan;
    eb_cache_user *cache;
    bool skips_max_gradient, skips_gradient_scale, skips_bad_indices;

    eb_batch prepared;
    bool awaits_ids;
    bool replayable; /* a graph holds a forward, so other ids may have gone through unseen */
    grouping groups;
    eb_event ids_ready, grouped, done;
    void *grouping_stream; /* only on a GPU that cannot group beside a forward on one stream */
} local_lookup;

static bool is_exact(const local_lookup *lookup) {
    return lookup->engine->tables.settings->optimizer.exact;
}

static bool needs_groups(const local_lookup *lookup) {
    return !lookup->any.plan->forward_only && is_exact(lookup);
}

/* The forward and the grouping must agree on what a bad id means. `model` is room for the plan's. */
static eb_lookup plan_for_reading_ids(const local_lookup *lookup, eb_model *model) {
    eb_lookup plan = *lookup->any.plan;
    *model = *plan.model;
    model->skip_bad_indices |= lookup->skips_bad_indices;
    plan.model = model;
    return plan;
}

static void begin_groups(local_lookup *lookup, void *stream) {
    lookup->groups = (grouping){.freezings = lookup->engine->tables.freezings,
                                .capture = lookup->device->backend->capture_of(stream)};
}

static embank_status group(local_lookup *lookup, const eb_batch *batch, bool beside_forward, void *stream) {
    begin_groups(lookup, stream);
    eb_model model;
    const eb_lookup plan = plan_for_reading_ids(lookup, &model);
    return EB_DEVICE_STAGE("group by row", lookup->device->backend->group(&plan, batch, beside_forward, stream));
}

/* For a grouping before the backward. A prepare of another batch writes the same workspace, and the caller need have
 * ordered a table's freezing against the backward alone. */
static embank_status await_turn_to_group(const local_lookup *lookup, void *stream) {
    EB_TRY(eb_wait(lookup->device, &lookup->grouped, stream));
    return eb_wait(lookup->device, &lookup->engine->tables.frozen_set, stream);
}

static embank_status run_prepare(eb_any_lookup *any, const eb_batch *batch, void *stream) {
    local_lookup *lookup = (local_lookup *)any;
    /* Recorded before the waits, so that the forward need wait for the ids alone. */
    EB_TRY(eb_record(lookup->device, &lookup->ids_ready, stream));
    lookup->awaits_ids = true;
    lookup->prepared = *batch;
    bool follows_forward = lookup->any.has_forwarded && eb_same_ids(batch, &lookup->any.forwarded);
    EB_TRY(eb_cache_prepare(lookup->cache, batch, follows_forward, stream));
    if (!needs_groups(lookup))
        return EMBANK_OK;

    EB_TRY(eb_wait(lookup->device, &lookup->done, stream));
    EB_TRY(await_turn_to_group(lookup, stream));
    EB_TRY(group(lookup, batch, true, stream));
    EB_TRY(eb_record(lookup->device, &lookup->grouped, stream));
    lookup->groups.by_prepare = lookup->groups.of_prepared = true;
    lookup->groups.of_forward = follows_forward;
    return EMBANK_OK;
}

typedef eb_error forward_call(const eb_lookup *plan, const eb_batch *batch, const eb_matrix *output, void *stream);

static embank_status look_up(const local_lookup *lookup, forward_call *forward, const eb_batch *batch,
                             const eb_matrix *output, void *stream) {
    eb_model model;
    const eb_lookup plan = plan_for_reading_ids(lookup, &model);
    return EB_DEVICE_STAGE("look up", forward(&plan, batch, output, stream));
}

/* The caller cannot wait for a stream that it does not know, so the grouping must not outlast the forward. */
static embank_status group_and_look_up(local_lookup *lookup, const eb_batch *batch, const eb_matrix *output,
                                       void *stream) {
    const eb_backend *backend = lookup->device->backend;
    EB_TRY(await_turn_to_group(lookup, stream));
    if (lookup->device->groups_in_forward) {
        begin_groups(lookup, stream);
        EB_TRY(look_up(lookup, backend->group_and_forward, batch, output, stream));
    } else {
        EB_TRY(eb_record(lookup->device, &lookup->ids_ready, stream));
        EB_TRY_DEVICE(backend->stream_follow(lookup->grouping_stream, &lookup->ids_ready));
        EB_TRY(group(lookup, batch, true, lookup->grouping_stream));
        EB_TRY(eb_record(lookup->device, &lookup->grouped, lookup->grouping_stream));
        EB_TRY(look_up(lookup, backend->forward, batch, output, stream));
        EB_TRY(eb_wait(lookup->device, &lookup->grouped, stream));
    }
    lookup->groups.of_forward = true;
    /* A later prepare, on another stream, must wait for this. */
    return eb_record(lookup->device, &lookup->done, stream);
}

/* Outside a graph it would be in vain if a replay can put other ids through the lookup before the backward. */
static bool groups_in_forward(const local_lookup *lookup, const eb_batch *batch, void *stream) {
    const eb_device *device = lookup->device;
    return batch->backward_follows && needs_groups(lookup) && !lookup->groups.of_forward &&
           (device->groups_in_forward || lookup->grouping_stream) &&
           (!lookup->replayable || device->backend->capture_of(stream) != 0);
}

static embank_status run_forward(eb_any_lookup *any, const eb_batch *batch, const eb_matrix *output, void *stream) {
    local_lookup *lookup = (local_lookup *)any;
    const eb_backend *backend = lookup->device->backend;
    if (lookup->awaits_ids)
        EB_TRY(eb_wait(lookup->device, &lookup->ids_ready, stream));
    EB_TRY(eb_cache_begin_forward(lookup->cache, batch, eb_same_ids(batch, &lookup->prepared), stream));
    lookup->awaits_ids = lookup->any.has_forwarded = false;
    /* A prepare serves one batch: by the next forward the same buffers may hold other ids. */
    lookup->groups.of_forward = lookup->groups.of_prepared && eb_same_ids(batch, &lookup->prepared);
    lookup->groups.of_prepared = false;
    if (groups_in_forward(lookup, batch, stream))
        EB_TRY(group_and_look_up(lookup, batch, output, stream));
    else
        EB_TRY(look_up(lookup, backend->forward, batch, output, stream));
    lookup->any.forwarded = *batch;
    lookup->any.has_forwarded = true;
    lookup->replayable |= backend->capture_of(stream) != 0;
    return eb_cache_end_forward(lookup->cache, stream);
}

static bool groups_serve(const local_lookup *lookup, void *stream) {
    const grouping *groups = &lookup->groups;
    if (!groups->of_forward || groups->freezings != lookup->engine->tables.freezings)
        return false;
    /* A graph cannot rest on work done once, before its capture. It can on a prepare that another graph replays. */
    return (groups->by_prepare && groups->capture != 0) ||
           groups->capture == lookup->device->backend->capture_of(stream);
}

static embank_status ensure_groups(local_lookup *lookup, void *stream) {
    /* Even a prepare of another batch must finish first, since it writes the same workspace. */
    EB_TRY(eb_wait(lookup->device, &lookup->grouped, stream));
    if (!groups_serve(lookup, stream))
        EB_TRY(group(lookup, &lookup->any.forwarded, false, stream));
    lookup->groups.of_forward = !lookup->replayable;
    lookup->groups.of_prepared = false;
    return EMBANK_OK;
}

/* The gradient comes first, as a prepare may still be sorting. */
static embank_status begin_sums(local_lookup *lookup, const eb_lookup *plan, const eb_matrix *gradient, void *stream) {
    const eb_backend *backend = lookup->device->backend;
    if (backend->stage_gradient)
        EB_TRY_DEVICE(backend->stage_gradient(plan, &lookup->any.forwarded, gradient, stream));
    return ensure_groups(lookup, stream);
}

static embank_status finish(const local_lookup *lookup, const eb_lookup *plan, const eb_backward *backward,
                            void *stream) {
    const eb_backend *backend = lookup->device->backend;
    const eb_batch *batch = &lookup->any.forwarded;
    const eb_matrix *gradient = &backward->gradient;
    if (backward->ending == EB_ACCUMULATE)
        return EB_DEVICE_STAGE("sum and accumulate",
                               backend->accumulate(plan, batch, gradient, &lookup->engine->pending, stream));
    if (backward->ending == EB_WRITE_GRADIENT)
        return EB_DEVICE_STAGE("sum and write", backend->write_gradient(plan, batch, gradient, backward->targets,
                                                                        backward->target_count, stream));
    if (is_exact(lookup))
        return EB_DEVICE_STAGE("sum and update", backend->update(plan, batch, gradient, stream));
    return EB_DEVICE_STAGE("update approximately", backend->update_approximately(plan, batch, gradient, stream));
}

static embank_status run_backward(eb_any_lookup *any, const eb_backward *backward, void *stream) {
    local_lookup *lookup = (local_lookup *)any;
    eb_model model = *any->plan->model;
    model.max_gradient = lookup->skips_max_gradient ? INFINITY : model.max_gradient;
    model.gradient_scale = lookup->skips_gradient_scale ? 1 : model.gradient_scale;
    eb_lookup plan = *any->plan;
    plan.model = &model;
    /* The caller may now refill the batch's buffers, so a prepare of them is spent. */
    if (eb_same_ids(&lookup->prepared, &lookup->any.forwarded))
        lookup->prepared = (eb_batch){0};
    EB_TRY(eb_cache_begin_backward(lookup->cache, stream));
    /* First, so that it reads the rows as the forward did. */
    if (backward->weight_gradient)
        EB_TRY(EB_DEVICE_STAGE("weight gradient", lookup->device->backend->weight_gradient(
                                                      &plan, &lookup->any.forwarded, &backward->gradient,
                                                      backward->weight_gradient, stream)));
    if (backward->ending != EB_WRITE_GRADIENT || backward->target_count > 0) {
        if (is_exact(lookup) || backward->ending != EB_UPDATE)
            EB_TRY(begin_sums(lookup, &plan, &backward->gradient, stream));
        EB_TRY(finish(lookup, &plan, backward, stream));
    }
    EB_TRY(eb_record(lookup->device, &lookup->done, stream));
    return eb_cache_end_backward(lookup->cache, backward->ending == EB_ACCUMULATE, stream);
}

void eb_local_lookup_host_guests(eb_any_lookup *any, char *guests, size_t guest_pitch, const uint32_t *vetoed) {
    eb_lookup *plan = &((local_lookup *)any)->plan.lookup;
    plan->guests = guests;
    plan->guest_pitch = guest_pitch;
    plan->vetoed = vetoed;
}

void eb_local_lookup_regroup(eb_any_lookup *any) {
    ((local_lookup *)any)->groups.of_forward = false;
}

static embank_status refuse(eb_any_lookup *any, embank_status status, bool in_forward, void *stream) {
    (void)any, (void)in_forward, (void)stream;
    return status;
}

static void describe(const eb_any_lookup *any, embank_lookup_info *info) {
    const local_lookup *lookup = (const local_lookup *)any;
    info->workspace_bytes += (int64_t)lookup->plan.block.bytes + eb_cache_user_bytes(lookup->cache);
    info->received_indices = any->forwarded.index_count;
}

static void destroy(eb_any_lookup *any) {
    local_lookup *lookup = (local_lookup *)any;
    eb_cache_leave(lookup->cache);
    eb_destroy_event(lookup->device, &lookup->ids_ready);
    eb_destroy_event(lookup->device, &lookup->grouped);
    eb_destroy_event(lookup->device, &lookup->done);
    if (lookup->grouping_stream)
        lookup->device->backend->stream_destroy(lookup->grouping_stream);
    eb_plan_free(lookup->device, &lookup->plan);
    free(lookup);
}

static embank_status build(local_lookup *lookup, const eb_lookup_spec *spec) {
    EB_TRY(eb_plan_lookup(&lookup->engine->tables, spec, false, &lookup->plan));
    EB_TRY_DEVICE(lookup->device->backend->event_create(&lookup->ids_ready));
    EB_TRY_DEVICE(lookup->device->backend->event_create(&lookup->grouped));
    EB_TRY_DEVICE(lookup->device->backend->event_create(&lookup->done));
    if (needs_groups(lookup) && lookup->device->backend->stream_create && !lookup->device->groups_in_forward)
        EB_TRY_DEVICE(lookup->device->backend->stream_create(&lookup->grouping_stream));
    return eb_cache_join(lookup->engine->cache, lookup->any.plan, &lookup->cache);
}

embank_status eb_local_lookup_create(eb_local_engine *engine, const eb_lookup_spec *spec, eb_any_lookup **made) {
    static const eb_lookup_calls calls = {.prepare = run_prepare,
                                          .forward = run_forward,
                                          .backward = run_backward,
                                          .refuse = refuse,
                                          .describe = describe,
                                          .destroy = destroy};
    local_lookup *lookup = eb_calloc(1, sizeof *lookup, "a lookup");
    EB_NEED(lookup);
    *lookup = (local_lookup){.any = {.calls = &calls, .plan = &lookup->plan.lookup},
                             .device = engine->tables.device,
                             .engine = engine,
                             .skips_max_gradient = spec->skips_max_gradient,
                             .skips_gradient_scale = spec->skips_gradient_scale,
                             .skips_bad_indices = spec->skips_bad_indices};
    return eb_keep_if_built(&lookup->any, build(lookup, spec), made);
}
