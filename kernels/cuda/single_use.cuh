/* Loads and stores of aligned quads that a kernel meets only once, and that should leave L2 before its other data. */
#pragma once

#include "kernels/cuda/vector.cuh"

namespace eb {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

template <class T>
__device__ __forceinline__ Packed<T, 4> load_once(const T *from) {
    Packed<T, 4> quad;
    if constexpr (sizeof(T) == 4)
        asm volatile("ld.global.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=f"(quad.at[0]), "=f"(quad.at[1]), "=f"(quad.at[2]), "=f"(quad.at[3])
                     : "l"(from), "l"(evict_first()));
    else
        asm volatile("ld.global.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                     : "=r"(quad.at[0]), "=r"(quad.at[1])
                     : "l"(from), "l"(evict_first()));
    return quad;
}

template <class T>
__device__ __forceinline__ void store_once(T *to, const Packed<T, 4> &quad) {
    if constexpr (sizeof(T) == 4)
        asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "f"(quad.at[0]),
                     "f"(quad.at[1]), "f"(quad.at[2]), "f"(quad.at[3]), "l"(evict_first()));
    else
        asm volatile("st.global.L2::cache_hint.v2.u32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(quad.at[0]), "r"(quad.at[1]),
                     "l"(evict_first()));
}
#else
template <class T>
__device__ __forceinline__ Packed<T, 4> load_once(const T *from) {
    return load_whole<T, 4>(from);
}

template <class T>
__device__ __forceinline__ void store_once(T *to, const Packed<T, 4> &quad) {
    store_packed<T, 4>(to, quad, 4, true);
}
#endif

} // namespace eb
