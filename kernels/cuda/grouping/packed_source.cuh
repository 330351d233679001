/* An occurrence with a weight, or under max, needs both its bag and its position. If the two fit in 32 bits, its sorted
 * source holds both. Else that is the position, and the sums must look the bag up in `bag_of`, in a random order. */
#pragma once

#include "kernels/cuda/workspace.cuh"

namespace eb {

/* For a pooled segment that is sorted by position. */
struct PackedSource {
    uint32_t position_bits; // the low ones, which count from the feature's first id; 0 if the two do not fit

    static __device__ PackedSource of(const Job &job, bool has_one_member, uint32_t count) {
        uint32_t bits = bit_width(count - 1);
        return {has_one_member && bits + bit_width(job.batch.size - 1) <= 32 ? bits : 0};
    }

    __device__ bool fits() const {
        return position_bits > 0;
    }
    __device__ uint32_t pack(uint32_t sample, uint32_t item) const {
        return sample << position_bits | item;
    }
    __device__ uint32_t sample(uint32_t source) const {
        return source >> position_bits;
    }
    __device__ uint32_t item(uint32_t source) const {
        return source & ((1U << position_bits) - 1);
    }
};

} // namespace eb
