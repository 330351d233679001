/* What the forward's kernels are told. The per-sample weights' gradient reads the same rows, and uses it too. */
#pragma once

#include "kernels/cuda/fault.cuh"
#include "kernels/cuda/forward/tiling.cuh"

namespace eb {

struct ForwardJob {
    Job job;
    ForwardSpace space;
    Reporter reporter;
    ForwardTiling tiling;
    eb_matrix output;
    int64_t output_pitch;                          // in bytes
    uint32_t id_bytes, offset_bytes, output_bytes; // of one element
    uint32_t warps;                                // that may have a tile; one more follows them (verdict.cuh)
    float features_per_warp;
    float per_sample;           // 1 / the batch size
    uint32_t first_feature = 0; // the grid starts at this one's tiles, and wraps around
    uint32_t stage_bytes = 0;
    bool has_aligned_rows; // the output's rows start on whole quads
    bool spoils_bad_bags;  // see verdict.cuh
    bool notes_bad_ids = true;
    bool outgrows_l2 = false; // the output is unpooled and larger than L2: kept there, it would push out hot rows

    ForwardJob(const eb_lookup &lookup, const eb_batch &batch, const eb_matrix &output, bool beside_sort = false)
        : job(lookup, batch), space(workspace_of(lookup).forward), reporter(*lookup.model),
          tiling(lookup, batch, beside_sort), output(output), output_pitch(output.stride * eb_dtype_size(output.dtype)),
          id_bytes(eb_dtype_size(batch.index_dtype)), offset_bytes(eb_dtype_size(batch.offset_dtype)),
          output_bytes(eb_dtype_size(output.dtype)), warps(job.bags ? tiling.tiles + job.feature_count : 0),
          features_per_warp((float)job.feature_count / (float)std::max(warps, 1U)),
          per_sample(1 / (float)std::max(batch.size, 1U)), has_aligned_rows(is_aligned(output, 0, 0, 4)),
          spoils_bad_bags(lookup.forward_only) {}

    Grid grid(const eb_device &device) const {
        return early_grid(device, dim3(warps / FORWARD_WARPS + 1, tiling.slabs), FORWARD_WARPS * WARP,
                          (size_t)FORWARD_WARPS * stage_bytes);
    }

    __device__ const uint32_t *offset_words(uint32_t bag) const {
        return advance(static_cast<const uint32_t *>(job.batch.offsets), bag, offset_bytes);
    }
    /* Quicker than Job::offset, as a good offset fits its low word. Safe to index with, even in a bad batch. */
    __device__ uint32_t offset(uint32_t bag) const {
        return min(*offset_words(bag), job.batch.index_count);
    }
    __device__ uint32_t cost_before(uint32_t bag) const {
        return offset(bag) + bag * tiling.bag_cost;
    }
    __device__ char *output_at(uint32_t row, uint32_t column) const {
        return advance(static_cast<char *>(output.data) + row * output_pitch, column, output_bytes);
    }
};

eb_error apply_max_norm(const eb_lookup &lookup, const Job &job, const ForwardSpace &space, void *stream);
eb_error pool_bags(const eb_lookup &lookup, ForwardJob forward, void *stream);
eb_error copy_rows(const eb_lookup &lookup, ForwardJob forward, void *stream);

} // namespace eb
