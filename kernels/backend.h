/* The one interface that both back ends fill in. A back end keeps no state and decides no policy: the engine owns all
 * memory and the order of calls. A call with a stream only queues work; the others are done when they return. */
#ifndef EMBANK_KERNELS_BACKEND_H
#define EMBANK_KERNELS_BACKEND_H

#include "kernels/model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NULL on success, or a static text that says what failed. */
typedef const char *eb_error;

typedef enum eb_memory { EB_DEVICE_MEMORY, EB_MANAGED_MEMORY, EB_HOST_MEMORY } eb_memory;

/* Orders one stream after another. `capture` tells which graph capture recorded it, 0 if none. */
typedef struct eb_event {
    void *handle;
    uint64_t capture;
    bool recorded;
} eb_event;

typedef struct eb_backend {
    /* Fills in `device`, whose index (-1 for the current one) and threads (0 for the default) are set. */
    eb_error (*open)(eb_device *device);
    void (*close)(eb_device *device);
    /* Every call below runs between these two, which make the device current and restore the caller's. */
    eb_error (*enter)(const eb_device *device, int *previous);
    void (*leave)(const eb_device *device, int previous);

    /* Zeroed and aligned to 256 bytes; NULL if there is not enough. Host memory has one address on both sides. */
    void *(*allocate)(const eb_device *device, eb_memory memory, size_t bytes);
    void (*release)(const eb_device *device, eb_memory memory, void *data);
    size_t (*free_bytes)(const eb_device *device, eb_memory memory);
    /* Between any two kinds of memory, pitches in bytes. It does not wait for queued work. */
    eb_error (*copy)(const eb_device *device, void *to, size_t to_pitch, const void *from, size_t from_pitch,
                     size_t row_bytes, size_t rows);
    eb_error (*synchronize)(const eb_device *device);
    /* Writes the same value, of 4, 8 or 16 bytes, to `count` places `pitch` bytes apart. */
    eb_error (*store)(void *to, size_t pitch, size_t count, const void *host_value, size_t bytes, void *stream);

    eb_error (*event_create)(eb_event *event);
    void (*event_destroy)(eb_event *event);
    eb_error (*event_record)(eb_event *event, void *stream);
    /* Does nothing if the event was never recorded, or in another capture than the stream's. */
    eb_error (*event_wait)(const eb_event *event, void *stream);
    uint64_t (*capture_of)(void *stream);
    /* NULL where nothing can run side by side. `stream_follow` makes such a stream wait for an event, and so join the
     * capture that recorded the event, if one did. */
    eb_error (*stream_create)(void **stream);
    void (*stream_destroy)(void *stream);
    eb_error (*stream_follow)(void *stream, const eb_event *event);

    /* Fills the weights unless borrowed, and the second moment with `accumulator`. Queued on the device's own stream:
     * a later `copy` waits for it. */
    eb_error (*initialize)(const eb_model *model, uint32_t table, eb_init init, double value, double accumulator);

    /* Reads only the lookup's counts, limits, flags and host_ arrays. */
    size_t (*lookup_bytes)(const eb_lookup *lookup);
    /* Prefix sums of `count` lengths. A negative length or a total that does not fit leaves bad offsets. */
    eb_error (*offsets_from_lengths)(const eb_lookup *lookup, const void *lengths, eb_dtype length_dtype,
                                     uint32_t count, void *offsets, eb_dtype offset_dtype, void *stream);
    /* A feature whose starts do not begin at 0, or leave 0..total, leaves bad offsets. */
    eb_error (*offsets_from_starts)(const void *const *host_starts, const int64_t *host_totals, eb_dtype start_dtype,
                                    uint32_t feature_count, uint32_t batch_size, void *offsets, eb_dtype offset_dtype,
                                    void *stream);

    /* Checks the batch, applies max_norm if it is good, and pools. A bad id counts as padding (unpooled: zeros);
     * after bad offsets the output is unspecified. Shares no workspace with `group`, which may run beside it. */
    eb_error (*forward)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream);
    /* Sorts the occurrences of tables that are not frozen by row. Safe on any batch; does not read the weights.
     * With `beside_forward`, a forward on another stream must not keep it waiting. */
    eb_error (*group)(const eb_lookup *lookup, const eb_batch *batch, bool beside_forward, void *stream);
    /* Both, on one stream. Only for a device that `groups_in_forward`. */
    eb_error (*group_and_forward)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output,
                                  void *stream);

    /* The rest of a lookup's calls follow its forward, any number of times. Each clamps the incoming gradient to
     * max_gradient, and all but the first multiply by gradient_scale and leave frozen tables alone. */

    /* Writes all index_count elements: zeros for padding, for ids in no bag, and for a bad batch. */
    eb_error (*weight_gradient)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *out,
                                void *stream);
    /* Both updates count a step for each of the lookup's tables that is not frozen, even with no ids. */
    eb_error (*update_approximately)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                                     void *stream);
    /* NULL if the back end has no use for it. Work on the gradient that need not wait for `group`. */
    eb_error (*stage_gradient)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *stream);
    /* These three also follow `group`, and a `stage_gradient` of the same gradient. */
    eb_error (*update)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *stream);
    eb_error (*write_gradient)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                               const eb_gradient_target *host_targets, uint32_t target_count, void *stream);
    /* Posts a fault when the pending rows first overflow. */
    eb_error (*accumulate)(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient,
                           const eb_pending *pending, void *stream);

    size_t (*pending_bytes)(const eb_model *model, const eb_pending *pending);
    /* Carries the rows, and an overflow, to a new and larger workspace. The device is idle. */
    eb_error (*pending_move)(const eb_model *model, const eb_pending *from, const eb_pending *to);
    /* Leaves out frozen tables; infinite after an overflow. The same bits whatever order the rows came in. */
    eb_error (*pending_norm)(const eb_model *model, const eb_pending *pending, float *norm, void *stream);
    /* Unless skipped or overflowed, updates the rows of accumulated tables that are not frozen and counts their step.
     * Then discards. */
    eb_error (*step)(const eb_model *model, const eb_pending *pending, const float *scale, const float *skip,
                     void *stream);
    eb_error (*discard)(const eb_model *model, const eb_pending *pending, void *stream);

    const struct eb_cache_kernels *cache;       /* kernels/cache.h */
    const struct eb_exchange_kernels *exchange; /* kernels/exchange/task.h */
    const struct eb_key_kernels *keys;          /* kernels/keys/keys.h */
    const struct eb_serving_kernels *serving;   /* kernels/serving.h */
} eb_backend;

const eb_backend *eb_cpu_backend(void);
/* Only in builds that define EMBANK_WITH_CUDA. */
const eb_backend *eb_cuda_backend(void);

#ifdef __cplusplus
}
#endif
#endif
