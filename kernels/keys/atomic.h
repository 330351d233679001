/* Atomic operations under one name for CUDA threads and host threads. They order nothing: barriers do that. Each
 * that returns a value returns the word's old one. */
#ifndef EMBANK_KERNELS_KEYS_ATOMIC_H
#define EMBANK_KERNELS_KEYS_ATOMIC_H

#include "optim/dtype.h"

#ifdef __CUDA_ARCH__
/* The compiler cannot tell where a pointer that it has loaded points, and would add code for shared memory. */
template <class Word>
static __device__ __forceinline__ Word *eb_global(Word *word) {
    __builtin_assume(__isGlobal(word));
    return word;
}
#endif

EB_INLINE uint32_t eb_atomic_load(const uint32_t *word) {
#ifdef __CUDA_ARCH__
    return *(const volatile uint32_t *)eb_global(word);
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

/* May miss what other threads have written since the last barrier, and for that may come from the nearest cache. */
EB_INLINE uint32_t eb_cached_load(const uint32_t *word) {
#ifdef __CUDA_ARCH__
    return *word;
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

EB_INLINE uint32_t eb_atomic_add(uint32_t *word, uint32_t value) {
#ifdef __CUDA_ARCH__
    return atomicAdd(eb_global(word), value);
#else
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
#endif
}

EB_INLINE void eb_atomic_store(uint32_t *word, uint32_t value) {
#ifdef __CUDA_ARCH__
    *(volatile uint32_t *)eb_global(word) = value;
#else
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

/* An exchange for threads that all store the same value. At least one of them gets the old one, and more may. */
EB_INLINE uint32_t eb_stamp(uint32_t *word, uint32_t value) {
#ifdef __CUDA_ARCH__
    return atomicExch(eb_global(word), value);
#else
    const uint32_t old = eb_atomic_load(word);
    eb_atomic_store(word, value);
    return old;
#endif
}

/* Stores `value` if the word holds `expected`. */
EB_INLINE uint32_t eb_atomic_replace(uint32_t *word, uint32_t expected, uint32_t value) {
#ifdef __CUDA_ARCH__
    return atomicCAS(eb_global(word), expected, value);
#else
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
#endif
}

EB_INLINE void eb_atomic_count(int64_t *counter) {
#ifdef __CUDA_ARCH__
    atomicAdd((unsigned long long *)eb_global(counter), 1ULL);
#else
    __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
#endif
}

EB_INLINE void eb_atomic_raise(uint32_t *word, uint32_t value) {
#ifdef __CUDA_ARCH__
    atomicMax(eb_global(word), value);
#else
    for (uint32_t seen = eb_atomic_load(word); seen < value;)
        seen = eb_atomic_replace(word, seen, value);
#endif
}

EB_INLINE void eb_atomic_lower(uint32_t *word, uint32_t value) {
#ifdef __CUDA_ARCH__
    atomicMin(eb_global(word), value);
#else
    for (uint32_t seen = eb_atomic_load(word); seen > value;)
        seen = eb_atomic_replace(word, seen, value);
#endif
}

EB_INLINE uint64_t eb_atomic_load_64(const uint64_t *word) {
#ifdef __CUDA_ARCH__
    return *(const volatile uint64_t *)eb_global(word);
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

EB_INLINE uint64_t eb_atomic_add_64(uint64_t *word, uint64_t value) {
#ifdef __CUDA_ARCH__
    return atomicAdd((unsigned long long *)eb_global(word), value);
#else
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
#endif
}

EB_INLINE void eb_atomic_lower_64(uint64_t *word, uint64_t value) {
#ifdef __CUDA_ARCH__
    atomicMin((unsigned long long *)eb_global(word), value);
#else
    for (uint64_t seen = eb_atomic_load_64(word); seen > value;)
        __atomic_compare_exchange_n(word, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#endif
}

/* Asks for memory that will soon be written. A GPU has enough other threads to run while one waits. */
EB_INLINE void eb_fetch_ahead(const void *address) {
#ifdef __CUDA_ARCH__
    (void)address;
#else
    __builtin_prefetch(address, 1);
#endif
}

#endif
