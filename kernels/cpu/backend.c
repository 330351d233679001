/* The CPU back end: every call is done when it returns, so streams and events have nothing to order. */
#include "kernels/cache.h"
#include "kernels/cpu/cpu.h"
#include "kernels/exchange/task.h"
#include "kernels/keys/keys.h"
#include "kernels/serving.h"

#include <omp.h>
#include <stdlib.h>
#include <strings.h>

/* Waking a thread costs about as much as this many elements. */
#define ELEMENTS_PER_THREAD 65536

static int processor_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return EB_CPU_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return EB_CPU_AVX2;
#endif
    return EB_CPU_PORTABLE;
}

static eb_error open_device(eb_device *device) {
    static const char *const names[EB_CPU_LEVELS] = {"portable", "avx2", "avx512"};
    device->capability = processor_level();
    const char *wanted = getenv("EMBANK_CPU_ISA");
    if (wanted && *wanted) {
        int level = 0;
        while (level < EB_CPU_LEVELS && strcasecmp(wanted, names[level]) != 0)
            level++;
        if (level == EB_CPU_LEVELS)
            return "EMBANK_CPU_ISA must be portable, avx2 or avx512";
        if (level < device->capability)
            device->capability = level;
    }
    if (device->threads <= 0)
        device->threads = omp_get_max_threads();
    device->processors = omp_get_num_procs();
    memcpy(device->name, "cpu", sizeof "cpu");
    return NULL;
}

const eb_row_kernels *eb_device_kernels(const eb_model *model) {
    switch (model->device.capability) {
#ifdef __x86_64__
    case EB_CPU_AVX512:
        return eb_avx512_kernels();
    case EB_CPU_AVX2:
        return eb_avx2_kernels();
#endif
    default:
        return eb_portable_kernels();
    }
}

const eb_row_kernels *eb_kernels_for(const eb_model *model, const eb_table *table) {
    return table->dtype == EB_F64 ? eb_f64_kernels() : eb_device_kernels(model);
}

int eb_threads_for(const eb_model *model, uint64_t elements) {
    uint64_t useful = elements / ELEMENTS_PER_THREAD + 1;
    return useful < (uint64_t)model->device.threads ? (int)useful : model->device.threads;
}

void eb_post_fault(const eb_model *model, eb_fault fault) {
    eb_mailbox *mailbox = model->mailbox;
    if (mailbox->posted == mailbox->taken) {
        mailbox->fault = fault;
        mailbox->posted++;
    }
}

/* Nothing can run beside it here, so the backward groups for itself, from the ids that the forward has checked. */
static eb_error group(const eb_lookup *lookup, const eb_batch *batch, bool beside_forward, void *stream) {
    return NULL;
}

static void close_device(eb_device *device) {}

static eb_error enter(const eb_device *device, int *previous) {
    *previous = device->index;
    return NULL;
}

static void leave(const eb_device *device, int previous) {}

static eb_error synchronize(const eb_device *device) {
    return NULL;
}

static eb_error event_create(eb_event *event) {
    *event = (eb_event){0};
    return NULL;
}

static void event_destroy(eb_event *event) {}

static eb_error event_record(eb_event *event, void *stream) {
    event->recorded = true;
    return NULL;
}

static eb_error event_wait(const eb_event *event, void *stream) {
    return NULL;
}

static uint64_t capture_of(void *stream) {
    return 0;
}

const eb_backend *eb_cpu_backend(void) {
    static const eb_backend backend = {
        .open = open_device,
        .close = close_device,
        .enter = enter,
        .leave = leave,
        .allocate = eb_cpu_allocate,
        .release = eb_cpu_release,
        .free_bytes = eb_cpu_free_bytes,
        .copy = eb_cpu_copy,
        .synchronize = synchronize,
        .store = eb_cpu_store,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_wait = event_wait,
        .capture_of = capture_of,
        .initialize = eb_cpu_initialize,
        .lookup_bytes = eb_cpu_lookup_bytes,
        .offsets_from_lengths = eb_cpu_offsets_from_lengths,
        .offsets_from_starts = eb_cpu_offsets_from_starts,
        .forward = eb_cpu_forward,
        .group = group,
        .weight_gradient = eb_cpu_weight_gradient,
        .update_approximately = eb_cpu_update_approximately,
        .update = eb_cpu_update,
        .write_gradient = eb_cpu_write_gradient,
        .accumulate = eb_cpu_accumulate,
        .pending_bytes = eb_cpu_pending_bytes,
        .pending_move = eb_cpu_pending_move,
        .pending_norm = eb_cpu_pending_norm,
        .step = eb_cpu_step,
        .discard = eb_cpu_discard,
        .cache = &eb_cpu_cache_kernels,
        .keys = &eb_cpu_key_kernels,
        .exchange = &eb_cpu_exchange_kernels,
        .serving = &eb_cpu_serving_kernels,
    };
    return &backend;
}
