embank_add_test(kernels-cpu free_memory.c loops.c runs.c LIBRARIES test-served ${CMAKE_DL_LIBS})
