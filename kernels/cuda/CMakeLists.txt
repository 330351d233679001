target_sources(embank PRIVATE cache.cu fill.cu runtime.cu workspace.cu)
target_sources(embank PRIVATE forward/forward.cu forward/max_norm.cu forward/offsets.cu forward/pool.cu forward/unpooled.cu)
target_sources(embank PRIVATE grouping/group.cu)
target_sources(embank PRIVATE backward/accumulate.cu backward/align_gradient.cu backward/approximate.cu backward/norm.cu backward/step.cu
               backward/sum_folds.cu backward/sum_order.cu backward/sum_plan.cu backward/update.cu backward/update_full.cu backward/update_lean.cu
               backward/weight_gradient.cu backward/write_gradient.cu)
target_sources(embank PRIVATE exchange/exchange.cu)
target_sources(embank PRIVATE keys/find.cu keys/keys.cu keys/region.cu keys/review.cu keys/settle.cu)
target_sources(embank PRIVATE serving/pool.cu serving/serving.cu serving/unpooled.cu)
target_compile_definitions(embank PRIVATE EMBANK_WITH_CUDA)
target_include_directories(embank SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# The static runtime looks for a driver only when asked to, so the library loads on any machine.
target_link_libraries(embank PRIVATE CUDA::cudart_static)
target_link_options(embank PRIVATE LINKER:--exclude-libs,ALL)
