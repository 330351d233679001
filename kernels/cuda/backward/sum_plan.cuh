/* Which launches one backward needs. */
#pragma once

#include "kernels/cuda/backward/sum_job.cuh"

namespace eb {

/* What the lookup's tables of one class allow in this call. */
struct ClassPlan {
    TableClass table_class;
    uint32_t features, max_lanes;
    bool has_narrow;     // a row that one warp holds
    bool plain_gradient; // the class can take the gradient as it is, from 32-bit places
    bool aligned;        // its quads of the gradient are, or those of the aligned copy
    bool plain_quads;    // has_plain_quads, and no graph can move a table
};

struct SumPlan {
    SumJob sum;
    Incoming for_plain; // the given gradient, or its aligned copy
    /* The classes with the fewest features come first. Their blocks soon end, and leave the device to the others. */
    ClassPlan classes[TABLE_CLASSES];

    SumPlan(const eb_lookup &lookup, const Workspace &space, const eb_batch &batch, const eb_matrix &gradient,
            void *stream);

    bool copies_gradient() const {
        return for_plain.columns.width > 0;
    }
};

/* Before the tiles, and after them. Each launches a kernel only for a batch that may gain by it. */
eb_error order_tiles(const eb_lookup &lookup, const SumJob &sum, void *stream);
eb_error fold_windows(const eb_lookup &lookup, const SumJob &sum, void *stream);

} // namespace eb
