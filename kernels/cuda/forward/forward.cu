/* The forward's order of kernels. */
#include "kernels/cuda/forward/job.cuh"
#include "kernels/cuda/operations.cuh"

namespace eb {
namespace {

eb_error look_up(const eb_lookup &lookup, const eb_batch &batch, const eb_matrix &output, bool groups, void *stream) {
    ForwardJob forward(lookup, batch, output, groups);
    if (lookup.has_max_norm && batch.index_count > 0)
        EB_CUDA_TRY(apply_max_norm(lookup, forward.job, forward.space, stream));
    if (groups) { // first, as the forward would fill the device
        EB_CUDA_TRY(group(&lookup, &batch, true, stream));
        forward.job.sibling.is_first = false;
    }
    return lookup.pooled ? pool_bags(lookup, forward, stream) : copy_rows(lookup, forward, stream);
}

} // namespace

eb_error forward(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream) {
    return look_up(*lookup, *batch, *output, false, stream);
}

eb_error group_and_forward(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *output, void *stream) {
    return look_up(*lookup, *batch, *output, true, stream);
}

} // namespace eb
