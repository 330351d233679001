set(row_kernels rows/portable.c rows/f64.c serving/portable.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND row_kernels rows/avx2.c rows/avx512.c serving/avx2.c serving/avx512.c)
  set_property(SOURCE rows/avx2.c serving/avx2.c TARGET_DIRECTORY embank PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  set_property(SOURCE rows/avx512.c serving/avx512.c TARGET_DIRECTORY embank PROPERTY COMPILE_OPTIONS -mavx512f
               -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512)
endif()
# The first two let the scalar rules of optim/ vectorize; the last gives every instruction set the same bits.
set_property(SOURCE ${row_kernels} TARGET_DIRECTORY embank APPEND PROPERTY COMPILE_OPTIONS -fno-math-errno
             -fno-trapping-math -ffp-contract=off)

target_sources(embank PRIVATE backend.c backward.c batch.c cache.c endings.c exchange.c exchange_rows.c forward.c
               free_memory.c group.c keys.c max_norm.c memory.c pending.c workspace.c ${row_kernels})
target_sources(embank PRIVATE serving/lookup.c serving/serving.c)
# These fill in an interface whose streams, events and kinds of memory mean nothing on the CPU.
set_property(SOURCE backend.c batch.c cache.c endings.c forward.c keys.c memory.c pending.c serving/serving.c
             TARGET_DIRECTORY embank PROPERTY COMPILE_OPTIONS -Wno-unused-parameter)
