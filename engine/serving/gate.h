/* The gate keeps lookups away from what a delta is changing. Any number of lookups pass it at once. A delta closes it,
 * which holds new lookups back and waits for those under way. */
#ifndef EMBANK_ENGINE_SERVING_GATE_H
#define EMBANK_ENGINE_SERVING_GATE_H

#include "engine/device/device.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct eb_gate {
    const eb_device *device;
    pthread_rwlock_t lock;
    atomic_bool has_queued;          /* a lookup has left the gate with its kernel still to run */
    int64_t closed_at, turn_ends_at; /* in nanoseconds */
} eb_gate;

void eb_gate_init(eb_gate *gate, const eb_device *device);
void eb_gate_destroy(eb_gate *gate);

void eb_gate_enter(eb_gate *gate);
void eb_gate_leave(eb_gate *gate, bool leaves_work_queued);

/* Open it again even after a failure. */
embank_status eb_gate_close(eb_gate *gate);
/* Whether a delta should now let lookups through. Its turn lasts as long as it had to wait for the lookups that were
 * under way, so short lookups are held back briefly, and beside long ones the delta does not spend its time waiting. */
bool eb_gate_turn_is_over(const eb_gate *gate);
void eb_gate_open(eb_gate *gate);
/* Opens it, and then sleeps for as long as it was closed. So lookups keep half of the time however long a delta takes.
 */
void eb_gate_open_and_rest(eb_gate *gate);

#endif
