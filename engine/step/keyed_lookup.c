#include "engine/step/keyed_lookup.h"

#include "engine/step/key_room.h"
#include "engine/step/local_lookup.h"

#include <stdlib.h>

typedef struct keyed_lookup {
    eb_any_lookup any;
    const eb_device *device;
    eb_keys *keys;
    eb_any_lookup *rows; /* serves the translated batch */
    eb_key_room room;
    eb_block block;
    eb_key_job job; /* of the last forward */
    bool has_ordinary;
    eb_agreement agreement;

    bool prepared; /* rows are known only in the forward, so a prepare just asks the forward to group them */
    eb_event ids_ready;

    uint64_t moves, capture; /* when the translated batch was last known to be right */
} keyed_lookup;

static bool is_keyed(const eb_model *model, uint32_t table) {
    return model->host_tables[table].ids != NULL;
}

static eb_keyed_table *segment_table(const keyed_lookup *lookup, uint32_t segment) {
    return &lookup->keys->keyed[lookup->any.plan->host_segments[segment].table];
}

static uint64_t count_moves(const keyed_lookup *lookup) {
    uint64_t moves = 0;
    for (uint32_t s = 0; s < lookup->any.plan->segment_count; s++)
        moves += segment_table(lookup, s)->moves;
    return moves;
}

static embank_status make_room(eb_any_lookup *any, const eb_batch *batch, const int64_t *feature_counts) {
    return any->plan->forward_only ? EMBANK_OK : eb_key_room_make(&((keyed_lookup *)any)->room, batch, feature_counts);
}

static embank_status run_prepare(eb_any_lookup *any, const eb_batch *batch, void *stream) {
    keyed_lookup *lookup = (keyed_lookup *)any;
    (void)batch;
    lookup->prepared = true;
    return eb_record(lookup->device, &lookup->ids_ready, stream);
}

static embank_status settle(const keyed_lookup *lookup, eb_key_stages stages, void *stream) {
    return EB_DEVICE_STAGE("admit ids",
                           lookup->device->backend->keys->settle(lookup->any.plan, &lookup->job, stages, stream));
}

static embank_status translate(keyed_lookup *lookup, const eb_batch *batch, void *stream) {
    eb_key_job *job = &lookup->job;
    job->batch = *batch;
    job->counts = job->trains && !batch->recomputed;
    /* An ordinary table's ids pass through whole, so that a bad one is reported as it was given. */
    job->index_dtype = lookup->has_ordinary ? batch->index_dtype : EB_I32;
    lookup->capture = lookup->device->backend->capture_of(stream);
    if (job->trains)
        EB_TRY(eb_key_room_use(&lookup->room, batch, lookup->capture != 0, stream));
    for (uint32_t s = 0; job->counts && s < job->segment_count; s++)
        segment_table(lookup, s)->moves += segment_table(lookup, s)->map.history.width > 0;
    lookup->moves = count_moves(lookup);
    EB_TRY(EB_DEVICE_STAGE("find ids", lookup->device->backend->keys->find(lookup->any.plan, job, stream)));
    if (!lookup->agreement.agree || !job->counts)
        return settle(lookup, EB_KEYS_SETTLE, stream);
    EB_TRY(settle(lookup, EB_KEYS_DECIDE, stream));
    EB_TRY(lookup->agreement.agree(lookup->agreement.context, &job->space.header->veto, stream));
    return settle(lookup, EB_KEYS_COMMIT, stream);
}

static embank_status run_forward(eb_any_lookup *any, const eb_batch *batch, const eb_matrix *output, void *stream) {
    keyed_lookup *lookup = (keyed_lookup *)any;
    const bool backward_follows = lookup->prepared || batch->backward_follows;
    if (lookup->prepared)
        EB_TRY(eb_wait(lookup->device, &lookup->ids_ready, stream));
    lookup->prepared = any->has_forwarded = false;
    EB_TRY(eb_wait(lookup->device, &lookup->keys->used, stream));
    EB_TRY(translate(lookup, batch, stream));
    eb_batch translated = *batch;
    translated.indices = lookup->job.indices;
    translated.index_dtype = lookup->job.index_dtype;
    translated.backward_follows = backward_follows;
    EB_TRY(lookup->rows->calls->forward(lookup->rows, &translated, output, stream));
    any->forwarded = *batch;
    any->has_forwarded = true;
    return eb_record(lookup->device, &lookup->keys->used, stream);
}

/* The host sees all that happens between two calls of one capture, and between two outside any unless graphs exist. */
static bool rows_may_have_moved(const keyed_lookup *lookup, uint64_t capture) {
    bool unseen = capture != lookup->capture;
    for (uint32_t s = 0; capture == 0 && s < lookup->job.segment_count; s++)
        unseen |= segment_table(lookup, s)->replayable;
    return unseen || count_moves(lookup) != lookup->moves;
}

static embank_status run_backward(eb_any_lookup *any, const eb_backward *backward, void *stream) {
    keyed_lookup *lookup = (keyed_lookup *)any;
    const eb_backend *backend = lookup->device->backend;
    const eb_key_review review = {.finds = rows_may_have_moved(lookup, backend->capture_of(stream)),
                                  .holds = backward->ending == EB_ACCUMULATE && lookup->job.evicts};
    if (review.finds)
        eb_local_lookup_regroup(lookup->rows);
    /* A forward on another stream must not evict a row while this writes to it. */
    const bool takes_turn = lookup->job.evicts || review.finds;
    if (takes_turn)
        EB_TRY(eb_wait(lookup->device, &lookup->keys->used, stream));
    if (review.finds || review.holds)
        EB_TRY(EB_DEVICE_STAGE("review ids", backend->keys->review(any->plan, &lookup->job, review, stream)));
    EB_TRY(lookup->rows->calls->backward(lookup->rows, backward, stream));
    return takes_turn ? eb_record(lookup->device, &lookup->keys->used, stream) : EMBANK_OK;
}

static embank_status refuse(eb_any_lookup *any, embank_status status, bool in_forward, void *stream) {
    eb_any_lookup *rows = ((keyed_lookup *)any)->rows;
    return rows->calls->refuse(rows, status, in_forward, stream);
}

static void describe(const eb_any_lookup *any, embank_lookup_info *info) {
    const keyed_lookup *lookup = (const keyed_lookup *)any;
    lookup->rows->calls->describe(lookup->rows, info);
    info->workspace_bytes += (int64_t)lookup->block.bytes;
}

static void destroy(eb_any_lookup *any) {
    keyed_lookup *lookup = (keyed_lookup *)any;
    eb_key_room_close(&lookup->room);
    if (lookup->rows)
        lookup->rows->calls->destroy(lookup->rows);
    eb_release(lookup->device, &lookup->block);
    eb_destroy_event(lookup->device, &lookup->ids_ready);
    free(lookup);
}

/* Returns how many guests the lookup needs. One whose keyed tables all read zeros needs none for its positions. */
static size_t survey_tables(keyed_lookup *lookup) {
    const eb_lookup *plan = lookup->any.plan;
    size_t guests = 1 + plan->feature_count;
    for (uint32_t s = 0; s < plan->segment_count; s++) {
        const eb_table *table = &plan->model->host_tables[plan->host_segments[s].table];
        const eb_key_map *map = &segment_table(lookup, s)->map;
        const size_t pitch = table->ids ? (size_t)table->stride * eb_dtype_size(table->dtype) : 0;
        lookup->job.guest_pitch = pitch > lookup->job.guest_pitch ? pitch : lookup->job.guest_pitch;
        lookup->job.evicts |= map->history.width > 0;
        lookup->job.needs_counts |= eb_uses_of(&map->history, 0) != NULL || map->sketch.words;
        lookup->has_ordinary |= !table->ids;
        if (table->ids && !map->unseen_zeros)
            guests = (size_t)1 + plan->feature_count + plan->max_indices;
    }
    return guests;
}

/* With no base, it only measures. */
static size_t lay_out(keyed_lookup *lookup, size_t guests, uintptr_t base) {
    const eb_lookup *plan = lookup->any.plan;
    const size_t ids = plan->max_indices, counted = plan->forward_only ? 0 : ids;
    const size_t mark_words = counted / 32 + plan->feature_count + 1;
    eb_key_job *job = &lookup->job;
    size_t bytes = 0;
#define CARVE(array, count, size) ((array) = (void *)(base + eb_append(&bytes, (count) * (size))))
    CARVE(job->space.header, 1, sizeof(eb_key_header));
    CARVE(job->space.intakes, plan->segment_count, sizeof(eb_key_intake));
    CARVE(job->space.misses, ids, sizeof(eb_key_miss));
    CARVE(job->space.followers, counted, sizeof(eb_key_follower));
    CARVE(job->space.notes, job->evicts ? counted : 0, sizeof(eb_key_note));
    CARVE(job->space.tallies, 2 * counted, sizeof(uint32_t));
    CARVE(job->space.victims, job->evicts ? counted : 0, sizeof(uint32_t));
    CARVE(job->space.marks, mark_words, sizeof(uint32_t));
    CARVE(job->space.marks_before, mark_words, sizeof(uint32_t));
    CARVE(job->indices, ids, lookup->has_ordinary ? sizeof(int64_t) : sizeof(int32_t));
    CARVE(job->guests, guests, job->guest_pitch);
#undef CARVE
    return bytes;
}

/* A keyed feature's padding becomes a guest of its own. */
static embank_status create_rows(keyed_lookup *lookup, eb_local_engine *engine, const eb_lookup_spec *spec) {
    eb_feature *features = eb_calloc(spec->feature_count, sizeof *features, "a lookup");
    EB_NEED(features);
    for (uint32_t f = 0; f < spec->feature_count; f++) {
        features[f] = spec->features[f];
        if (is_keyed(&engine->tables.model, features[f].table) && features[f].padding != EB_NO_ROW)
            features[f].padding = eb_padding_guest(f);
    }
    eb_lookup_spec translated = *spec;
    translated.features = features;
    embank_status status = eb_local_lookup_create(engine, &translated, &lookup->rows);
    free(features);
    return status;
}

static embank_status build(keyed_lookup *lookup, eb_local_engine *engine, const eb_lookup_spec *spec) {
    const eb_backend *backend = lookup->device->backend;
    if (spec->max_indices > EMBANK_MAX_KEYED_INDICES)
        return EB_REFUSE("limits: max_indices is %" PRId64 ", but a lookup of keyed tables takes at most %d",
                         spec->max_indices, EMBANK_MAX_KEYED_INDICES);
    EB_TRY(create_rows(lookup, engine, spec));
    const eb_lookup *plan = lookup->any.plan = lookup->rows->plan;
    lookup->room = (eb_key_room){.keys = lookup->keys, .plan = plan};
    lookup->job = (eb_key_job){.tables = plan->model->tables,
                               .maps = lookup->keys->maps.data,
                               .features = plan->features,
                               .segments = plan->segments,
                               .members = plan->members,
                               .feature_count = plan->feature_count,
                               .segment_count = plan->segment_count,
                               .trains = !plan->forward_only,
                               .pooled = plan->pooled,
                               .skip_bad_indices = plan->model->skip_bad_indices || spec->skips_bad_indices,
                               .skips_when_full = plan->model->skip_bad_indices};
    EB_TRY(eb_key_room_open(&lookup->room));
    const size_t guests = survey_tables(lookup);
    EB_TRY(eb_allocate(lookup->device, EB_DEVICE_MEMORY, lay_out(lookup, guests, 0), "a keyed lookup's workspace",
                       &lookup->block));
    lay_out(lookup, guests, (uintptr_t)lookup->block.data);
    eb_local_lookup_host_guests(lookup->rows, lookup->job.guests, lookup->job.guest_pitch,
                                &lookup->job.space.header->vetoed);
    return eb_device_status(backend->event_create(&lookup->ids_ready));
}

bool eb_reads_keyed_table(const eb_local_engine *engine, const eb_lookup_spec *spec) {
    bool any = false;
    for (uint32_t f = 0; f < spec->feature_count; f++)
        any |= is_keyed(&engine->tables.model, spec->features[f].table);
    return any;
}

embank_status eb_keyed_lookup_create(eb_local_engine *engine, const eb_lookup_spec *spec, eb_any_lookup **made) {
    static const eb_lookup_calls calls = {.prepare = run_prepare,
                                          .forward = run_forward,
                                          .backward = run_backward,
                                          .refuse = refuse,
                                          .describe = describe,
                                          .destroy = destroy,
                                          .make_room = make_room};
    keyed_lookup *lookup = eb_calloc(1, sizeof *lookup, "a lookup");
    EB_NEED(lookup);
    *lookup = (keyed_lookup){
        .any = {.calls = &calls}, .device = engine->tables.device, .keys = engine->keys, .agreement = spec->agreement};
    return eb_keep_if_built(&lookup->any, build(lookup, engine, spec), made);
}
