/* Bad batches. Kernels that read the batch keep its first fault; one warp of the forward then passes the verdict. */
#pragma once

#include "kernels/cuda/warp.cuh"
#include "kernels/cuda/workspace.cuh"

namespace eb {

struct Reporter {
    eb_mailbox *mailbox;
    eb_counters *counters;

    explicit Reporter(const eb_model &model) : mailbox(model.mailbox), counters(model.counters) {}

    /* Dropped if the engine has yet to take an earlier one. */
    __device__ void post(const eb_fault &fault) const {
        uint32_t taken = mailbox->taken;
        if (atomicCAS(&counters->mailbox_claims, taken, taken + 1) != taken)
            return;
        mailbox->fault = fault;
        __threadfence_system();
        mailbox->posted = taken + 1;
    }
};

__device__ __forceinline__ void count_up(uint64_t *counter) {
    atomicAdd(reinterpret_cast<unsigned long long *>(counter), 1ULL);
}

/* `where` is a bag for an offset and a position for an id. The key is inverted so that zero means no fault. */
__device__ __forceinline__ void note_fault(const ForwardSpace &space, eb_fault_kind kind, uint32_t where) {
    atomicMax(space.first_fault, ~((unsigned long long)kind << 32 | where));
}

__device__ __forceinline__ void note_bad_id(const Job &job, const ForwardSpace &space, const Reporter &reporter,
                                            uint32_t position) {
    if (job.skip_bad_indices)
        count_up(&reporter.counters->skipped_indices);
    else
        note_fault(space, EB_FAULT_INDEX, position);
}

__device__ __forceinline__ eb_fault_kind kind_of_fault(unsigned long long key) {
    return (eb_fault_kind)(~key >> 32);
}

/* One warp, once a fault is noted and every other warp that notes faults has ended. It leaves the record clear for the
 * next batch. */
__device__ inline void pass_verdict(const Job &job, const ForwardSpace &space, const Reporter &reporter) {
    unsigned long long key = *space.first_fault;
    __syncwarp();
    eb_fault fault = {kind_of_fault(key), 0, 0, 0};
    uint32_t where = (uint32_t)~key, bag = where;
    if (fault.kind == EB_FAULT_INDEX) {
        bag = find_last(0, job.bags, [&](uint32_t probe) { return job.offset(probe) <= where; });
        fault.value = (int64_t)job.id(where);
    } else {
        fault.value = job.raw_offset(job.raw_offset(bag) < 0 ? bag : bag + 1);
    }
    fault.feature = job.features[bag / job.batch.size].id;
    fault.sample = bag % job.batch.size;
    if (lane_id() == 0) {
        *job.faulted = true;
        *space.first_fault = 0;
        count_up(&reporter.counters->bad_batches);
        reporter.post(fault);
    }
}

} // namespace eb
