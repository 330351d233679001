/* The forward's order of kernels. */
#include "kernels/cuda/forward/job.cuh"
#include "kernels/cuda/operations.cuh"

namespace eb {

eb_error forward(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream) {
    ForwardJob forward(*lookup, *batch, *output);
    if (lookup->has_max_norm && batch->index_count > 0)
        EB_CUDA_TRY(apply_max_norm(*lookup, forward.job, forward.space, stream));
    return lookup->pooled ? pool_bags(*lookup, forward, stream) : copy_rows(*lookup, forward, stream);
}

} // namespace eb
