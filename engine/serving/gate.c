#include "engine/serving/gate.h"

#include <time.h>

#define NANOSECONDS 1000000000
#define SHORTEST_TURN 100000 /* nanoseconds */

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NANOSECONDS + time.tv_nsec;
}

/* By default the lock prefers readers, and a busy server would never let a delta in. */
void eb_gate_init(eb_gate *gate, const eb_device *device) {
    *gate = (eb_gate){.device = device, .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
}

void eb_gate_destroy(eb_gate *gate) {
    pthread_rwlock_destroy(&gate->lock);
}

void eb_gate_enter(eb_gate *gate) {
    pthread_rwlock_rdlock(&gate->lock);
}

void eb_gate_leave(eb_gate *gate, bool leaves_work_queued) {
    if (leaves_work_queued)
        atomic_store_explicit(&gate->has_queued, true, memory_order_relaxed);
    pthread_rwlock_unlock(&gate->lock);
}

embank_status eb_gate_close(eb_gate *gate) {
    int64_t asked_at = now();
    pthread_rwlock_wrlock(&gate->lock);
    int64_t waited = now() - asked_at;
    gate->closed_at = asked_at;
    gate->turn_ends_at = asked_at + waited + (waited > SHORTEST_TURN ? waited : SHORTEST_TURN);
    bool has_queued = atomic_exchange_explicit(&gate->has_queued, false, memory_order_relaxed);
    return has_queued ? eb_synchronize(gate->device) : EMBANK_OK;
}

bool eb_gate_turn_is_over(const eb_gate *gate) {
    return now() >= gate->turn_ends_at;
}

void eb_gate_open(eb_gate *gate) {
    pthread_rwlock_unlock(&gate->lock);
}

void eb_gate_open_and_rest(eb_gate *gate) {
    int64_t closed_for = now() - gate->closed_at;
    eb_gate_open(gate);
    nanosleep(&(struct timespec){closed_for / NANOSECONDS, closed_for % NANOSECONDS}, NULL);
}
