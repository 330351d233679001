embank_add_test(kernels-cpu free_memory.c loops.c runs.c LIBRARIES ${CMAKE_DL_LIBS})
