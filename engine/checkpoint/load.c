/* Plans what this rank needs from each file, verifies those files, and only then changes the engine. */
#include "base/arguments.h"
#include "engine/checkpoint/load_keys.h"
#include "engine/checkpoint/options.h"
#include "engine/checkpoint/streamer.h"
#include "engine/checkpoint/verify.h"
#include "engine/step/pending.h"

typedef struct file_plan {
    eb_move *moves;
    size_t move_count;
    eb_keyed_piece *keyed;
    eb_tensor *extras; /* one for each of the caller's, if this file holds them */
} file_plan;

typedef struct loading {
    eb_streamer streamer;
    embank_checkpoint_options options;
    eb_folder folder;
    eb_manifest manifest;
    embank_document *document; /* the saved configuration; read only with `grow` */
    eb_inventory inventory;
    eb_keyed_load keyed;
    int64_t *targets; /* for each saved table the engine's, or -1 */
    file_plan *plans;
    eb_table *descriptors; /* room for all of the engine's */
} loading;

static embank_status match_table(const loading *load, const eb_saved_table *table, const eb_saved_table *saved) {
    const char *path = load->folder.path.text;
    if (table->keyed != saved->keyed)
        return EB_REFUSE("table \"%s\" is %skeyed, but in %s it is%s", table->name, table->keyed ? "" : "not ", path,
                         saved->keyed ? "" : " not");
    if (table->keyed && table->dim != saved->dim)
        return EB_REFUSE("table \"%s\" has dim %" PRId64 ", but in %s it has %" PRId64, table->name, table->dim, path,
                         saved->dim);
    bool has_grown = table->rows > saved->rows && table->dim == saved->dim;
    if (!table->keyed &&
        (table->dim != saved->dim || (table->rows != saved->rows && !(has_grown && load->options.grow))))
        return EB_REFUSE("table \"%s\" is %" PRId64 " x %" PRId64 ", but %s holds it as %" PRId64 " x %" PRId64 "%s",
                         table->name, table->rows, table->dim, path, saved->rows, saved->dim,
                         has_grown ? "; grow loads it into the first rows" : "");
    if (saved->parts[0].dtype == EB_ELEMENT_U8)
        return EB_REFUSE("%s holds table \"%s\" as %s, which can only be served", path, table->name,
                         eb_encoding_names[saved->encoding]);
    if (load->options.weights_only)
        return EMBANK_OK;
    if (table->dtype != saved->dtype)
        return EB_REFUSE("table \"%s\" is %s, but %s holds it as %s; weights_only converts the weights", table->name,
                         eb_dtype_name(table->dtype), path, eb_dtype_name(saved->dtype));
    if (table->optimizer != saved->optimizer)
        return EB_REFUSE(
            "the optimizer of table \"%s\" is %s, but %s holds the state of %s; weights_only loads the weights alone",
            table->name, eb_optimizer_names[table->optimizer], path, eb_optimizer_names[saved->optimizer]);
    return EMBANK_OK;
}

static embank_status match_tables(loading *load) {
    const eb_settings *settings = load->streamer.engine->settings;
    const eb_manifest *manifest = &load->manifest;
    if (manifest->contents == EMBANK_HOLDS_DELTA)
        return EB_REFUSE("%s holds a delta, which only a serving bank can apply", load->folder.path.text);
    if (manifest->contents == EMBANK_HOLDS_EXPORT && !load->options.weights_only)
        return EB_REFUSE("%s holds an export, which has no optimizer state; weights_only loads its weights",
                         load->folder.path.text);
    for (int64_t t = 0; t < settings->config.table_count && !load->options.partial; t++)
        if (eb_name_find(&manifest->table_names, settings->tables[t].name) < 0)
            return EB_REFUSE("%s does not hold table \"%s\"; partial loads the others", load->folder.path.text,
                             settings->tables[t].name);
    int64_t matched = 0;
    for (int64_t s = 0; s < manifest->table_count; s++) {
        const eb_saved_table *saved = &manifest->tables[s];
        load->targets[s] = eb_find_table(settings, saved->name);
        if (load->targets[s] >= 0)
            EB_TRY(match_table(load, &load->inventory.manifest.tables[load->targets[s]], saved));
        else if (!load->options.partial)
            return EB_REFUSE("%s holds table \"%s\", which the engine lacks; partial loads the others",
                             load->folder.path.text, saved->name);
        matched += load->targets[s] >= 0;
    }
    if (matched == 0)
        return EB_REFUSE("%s holds none of the engine's tables", load->folder.path.text);
    return EMBANK_OK;
}

/* A negative padding_idx moves as its table grows, and the ids that were padding would begin to train unnoticed. */
static embank_status check_grown_padding(loading *load) {
    const eb_settings *settings = load->streamer.engine->settings;
    const eb_manifest *manifest = &load->manifest;
    bool *had_padding = eb_reader_alloc(&load->streamer.memory, (size_t)manifest->table_count, sizeof *had_padding);
    EB_NEED(had_padding);
    for (int64_t f = 0; f < load->document->config.feature_count; f++) {
        const embank_feature_config *feature = &load->document->config.features[f];
        int64_t s = eb_name_find(&manifest->table_names, feature->table);
        if (s >= 0 && feature->has_padding_idx)
            had_padding[s] = true;
    }
    for (int64_t f = 0; f < settings->config.feature_count; f++) {
        const embank_feature_config *feature = &settings->features[f];
        const embank_table_config *table = &settings->tables[settings->feature_tables[f]];
        int64_t s = eb_name_find(&manifest->table_names, table->name);
        if (s >= 0 && had_padding[s] && !table->keys && table->rows > manifest->tables[s].rows &&
            feature->has_padding_idx && feature->padding_idx < 0)
            return EB_REFUSE("table \"%s\" has grown from %" PRId64 " rows, so padding_idx %" PRId64
                             " of feature \"%s\" has moved to row %" PRId64 ": give the padding row's number from 0",
                             table->name, manifest->tables[s].rows, feature->padding_idx, feature->name,
                             table->rows + feature->padding_idx);
    }
    return EMBANK_OK;
}

static embank_status plan_piece(loading *load, const eb_saved_piece *piece, file_plan *plan) {
    const eb_engine_state *engine = load->streamer.engine;
    const eb_saved_table *saved = &load->manifest.tables[piece->table_index];
    int64_t table = load->targets[piece->table_index];
    if (table >= 0 && saved->keyed)
        return eb_keyed_load_plan(&load->keyed, piece, &plan->keyed);
    if (table < 0 || piece->range.rows * piece->range.columns == 0)
        return EMBANK_OK;
    for (int64_t p = 0; p < (load->options.weights_only ? 1 : saved->part_count); p++) {
        const eb_saved_part *part = &saved->parts[p];
        eb_move move = {
            .dtype = (embank_dtype)part->dtype, .stored = piece->range, .held = engine->tables->held[table].piece};
        if (!part->has_columns)
            move.stored.columns = move.held.columns = 1;
        EB_TRY(eb_stored_view(&load->inventory, table, &load->inventory.manifest.tables[table].parts[p], &move.view));
        int64_t bytes = eb_move_bytes(&move);
        if (bytes == 0)
            continue;
        EB_TRY(eb_describe_part(&load->streamer.memory, saved, part, &piece->range, &move.tensor));
        plan->moves[plan->move_count++] = move;
        load->streamer.meter.total += bytes;
    }
    return EMBANK_OK;
}

static bool is_needed(const file_plan *plan) {
    return plan->move_count > 0 || plan->keyed || plan->extras;
}

static embank_status plan_files(loading *load) {
    eb_reader *memory = &load->streamer.memory;
    bool extras_planned = load->options.extra_count == 0;
    for (int64_t f = 0; f < load->manifest.file_count; f++) {
        const eb_saved_file *file = &load->manifest.files[f];
        file_plan *plan = &load->plans[f];
        EB_NEED(plan->moves =
                    eb_reader_alloc(memory, (size_t)file->piece_count * EB_MAX_PARTS + 1, sizeof *plan->moves));
        for (int64_t p = 0; p < file->piece_count; p++)
            EB_TRY(plan_piece(load, &file->pieces[p], plan));
        if (file->extras && !extras_planned) {
            EB_NEED(plan->extras = eb_reader_alloc(memory, (size_t)load->options.extra_count, sizeof *plan->extras));
            extras_planned = true;
        }
        if (!is_needed(plan))
            continue;
        /* A missing or short file is found at once, and not after the others have been read. */
        eb_file opened;
        EB_TRY(eb_open_saved(&load->folder, file, &opened));
        eb_file_close(&opened);
        load->streamer.meter.total += file->bytes;
    }
    if (!extras_planned)
        return EB_REFUSE("%s holds no extra \"%s\"", load->folder.path.text, load->options.extras[0].name);
    for (int64_t i = 0; i < load->options.extra_count; i++)
        load->streamer.meter.total += load->options.extras[i].bytes;
    return EMBANK_OK;
}

static embank_status locate_extra(loading *load, const eb_tensor_index *index, const embank_extra *extra,
                                  eb_tensor *tensor) {
    const eb_tensor *found = eb_find_extra(index, extra->name);
    if (!found)
        return EB_REFUSE("%s holds no extra \"%s\"", load->folder.path.text, extra->name);
    if (found->bytes != extra->bytes)
        return EB_REFUSE("extra \"%s\" has %" PRId64 " bytes, but %s holds %" PRId64, extra->name, extra->bytes,
                         load->folder.path.text, found->bytes);
    *tensor = *found;
    return EMBANK_OK;
}

static embank_status verify_file(loading *load, int64_t f, const eb_file *file) {
    file_plan *plan = &load->plans[f];
    eb_tensor_index index;
    EB_TRY(eb_verify_checksum(file, &load->manifest.files[f], 1, &load->streamer.meter));
    EB_TRY(eb_read_tensor_index(file, &load->streamer.memory, &index));
    for (size_t m = 0; m < plan->move_count; m++) {
        EB_TRY(eb_locate_tensor(file, &index, &plan->moves[m].tensor));
        EB_TRY(eb_check_move(&load->streamer, file, &plan->moves[m]));
    }
    EB_TRY(eb_keyed_load_verify(&load->keyed, plan->keyed, file, &index));
    for (int64_t i = 0; plan->extras && i < load->options.extra_count; i++)
        EB_TRY(locate_extra(load, &index, &load->options.extras[i], &plan->extras[i]));
    return EMBANK_OK;
}

static embank_status apply_file(loading *load, int64_t f, const eb_file *file) {
    const file_plan *plan = &load->plans[f];
    for (size_t m = 0; m < plan->move_count; m++)
        EB_TRY(eb_apply_move(&load->streamer, file, &plan->moves[m]));
    EB_TRY(eb_keyed_load_apply(&load->keyed, plan->keyed, file));
    for (int64_t i = 0; plan->extras && i < load->options.extra_count; i++) {
        const embank_extra *extra = &load->options.extras[i];
        if (extra->bytes > 0)
            EB_TRY(eb_file_read(file, plan->extras[i].offset, extra->data, (size_t)extra->bytes, 1));
        eb_advance(&load->streamer.meter, extra->bytes);
    }
    return EMBANK_OK;
}

/* One at a time, since there may be more files than a process can hold open. */
static embank_status each_file(loading *load, embank_status (*visit)(loading *, int64_t, const eb_file *)) {
    for (int64_t f = 0; f < load->manifest.file_count; f++) {
        if (!is_needed(&load->plans[f]))
            continue;
        eb_file file;
        EB_TRY(eb_open_saved(&load->folder, &load->manifest.files[f], &file));
        embank_status status = visit(load, f, &file);
        eb_file_close(&file);
        EB_TRY(status);
    }
    return EMBANK_OK;
}

static embank_status verify(loading *load, const char *path, const embank_checkpoint_options *options) {
    eb_reader *memory = &load->streamer.memory;
    EB_TRY(eb_read_checkpoint_options(options, memory, &load->options));
    if (load->options.overwrite)
        return EB_REFUSE("overwrite is an option of a save");
    EB_TRY(eb_streamer_open(&load->streamer, load->options.progress, load->options.context));
    EB_TRY(eb_folder_open_to_read(path, &load->folder));
    EB_TRY(eb_manifest_read(&load->folder, memory, &load->manifest, load->options.grow ? &load->document : NULL));
    load->targets = eb_reader_alloc(memory, (size_t)load->manifest.table_count + 1, sizeof *load->targets);
    load->plans = eb_reader_alloc(memory, (size_t)load->manifest.file_count + 1, sizeof *load->plans);
    load->descriptors =
        eb_reader_alloc(memory, load->streamer.engine->tables->model.table_count, sizeof *load->descriptors);
    EB_NEED(load->targets && load->plans && load->descriptors);
    EB_TRY(eb_list_tables(load->streamer.engine, memory, &load->inventory.manifest));
    EB_TRY(match_tables(load));
    if (load->options.grow)
        EB_TRY(check_grown_padding(load));
    load->keyed = (eb_keyed_load){&load->streamer, &load->inventory, &load->manifest, load->targets,
                                  .weights_only = load->options.weights_only};
    EB_TRY(eb_keyed_load_open(&load->keyed));
    EB_TRY(plan_files(load));
    eb_advance(&load->streamer.meter, 0);
    EB_TRY(each_file(load, verify_file));
    return eb_keyed_load_make_room(&load->keyed);
}

/* Each rank may read its own copy, and one may be stale. */
static embank_status compare_copies(const loading *load) {
    const eb_engine_state *engine = load->streamer.engine;
    uint64_t hash = 0;
    int32_t odd_one = 0;
    for (int64_t f = 0; f < load->manifest.file_count; f++)
        hash = eb_mix64(hash + load->manifest.files[f].checksum);
    EB_TRY(eb_find_dissenter(engine->ranks, hash, &odd_one));
    return odd_one ? EB_REFUSE("rank %" PRId32 " was given another checkpoint than rank 0", odd_one) : EMBANK_OK;
}

/* The seed comes along because stochastic rounding draws from it. */
static embank_status restore_descriptors(loading *load) {
    const eb_engine_state *engine = load->streamer.engine;
    eb_model *model = &engine->tables->model;
    size_t bytes = model->table_count * sizeof(eb_table);
    EB_TRY(eb_copy(engine->device, load->descriptors, model->tables, bytes));
    engine->tables->seed = load->manifest.seed;
    engine->tables->freezings++;
    for (uint32_t t = 0; t < model->table_count; t++) {
        eb_table *device = &load->descriptors[t], *host = &model->host_tables[t];
        const char *name = engine->settings->tables[t].name;
        device->key = host->key = eb_table_key(load->manifest.seed, name);
        int64_t s = eb_name_find(&load->manifest.table_names, name);
        if (s < 0)
            continue;
        device->steps = (int64_t)load->manifest.tables[s].steps;
        device->lr = host->lr = load->manifest.tables[s].lr;
        /* A flag that differs from the saved configuration's is a choice made since, and stands. */
        if ((device->frozen != 0) == load->manifest.tables[s].made_frozen)
            device->frozen = load->manifest.tables[s].frozen;
        host->frozen = device->frozen;
    }
    return eb_copy(engine->device, model->tables, load->descriptors, bytes);
}

static embank_status apply(loading *load) {
    const eb_engine_state *engine = load->streamer.engine;
    if (!load->options.weights_only)
        EB_TRY(eb_discard(engine->local, engine->device->own_stream));
    EB_TRY(eb_synchronize(engine->device));
    EB_TRY(eb_keyed_load_clear(&load->keyed));
    EB_TRY(each_file(load, apply_file));
    EB_TRY(eb_keyed_load_finish(&load->keyed));
    if (!load->options.weights_only)
        return restore_descriptors(load);
    return eb_keyed_load_needs_seed(&load->keyed) ? eb_set_seed(engine->tables, load->manifest.seed) : EMBANK_OK;
}

embank_status eb_load_checkpoint(const eb_engine_state *engine, const char *folder,
                                 const embank_checkpoint_options *options) {
    loading load = {.streamer = {.engine = engine}, .folder = EB_CLOSED_FOLDER, .inventory = {.engine = engine}};
    embank_status status = eb_agree(engine->ranks, verify(&load, folder, options));
    if (status == EMBANK_OK)
        status = compare_copies(&load);
    if (status == EMBANK_OK)
        status = eb_agree(engine->ranks, eb_note_partial(apply(&load)));
    if (status == EMBANK_OK)
        engine->history->loaded = load.manifest.generation;
    embank_document_destroy(load.document);
    eb_folder_close(&load.folder);
    eb_streamer_close(&load.streamer);
    return status;
}
