/* Neighbouring elements of a row: how they are stored, and how a lane holds them for arithmetic. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "optim/rounding.h"

#include <type_traits>

namespace eb {

struct F16 {
    uint16_t bits;
};
struct BF16 {
    uint16_t bits;
};

template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class Real, int N>
struct alignas(sizeof(Real) * N < 16 ? sizeof(Real) * N : 16) Vector {
    Real at[N];
};

template <class Real>
using Quad = Vector<Real, 4>;

template <class Real>
__device__ __forceinline__ void add_to(Quad<Real> &sum, const Quad<Real> &term) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum.at[i] += term.at[i];
}

/* Times a row of zeros it leaves any sum as it is, where 0 would turn -0 into 0. */
constexpr float ABSENT_FACTOR = -0.0F;

/* N elements as they lie in memory. Widening is a step of its own, so that many loads can be in flight before it. */
template <class T, int N>
using Packed = Vector<std::conditional_t<sizeof(T) == 2, uint32_t, T>, sizeof(T) == 2 ? N / 2 : N>;

/* Calls body(T{}) for the element type. Branching once, around a loop, keeps the loop's loads together. */
template <class Body>
__device__ __forceinline__ void with_narrow_type(eb_dtype dtype, Body body) {
    if (dtype == EB_F32)
        body(float{});
    else if (dtype == EB_F16)
        body(F16{});
    else
        body(BF16{});
}

template <class Body>
__device__ __forceinline__ void with_type(eb_dtype dtype, Body body) {
    if (dtype == EB_F64)
        body(double{});
    else
        with_narrow_type(dtype, body);
}

template <class Body>
__device__ __forceinline__ void with_sum_type(eb_dtype dtype, Body body) {
    if (dtype == EB_F64)
        body(double{});
    else
        body(float{});
}

template <class Real>
__device__ __forceinline__ Real load_real(const void *data, eb_dtype dtype, int64_t at) {
    if constexpr (std::is_same_v<Real, double>)
        return eb_load_f64(data, dtype, at);
    else
        return eb_load_f32(data, dtype, at);
}

template <class Real>
__device__ __forceinline__ void store_real(void *data, eb_dtype dtype, int64_t at, Real value) {
    if constexpr (std::is_same_v<Real, double>)
        eb_store_f64(data, dtype, at, value);
    else
        eb_store_f32(data, dtype, at, value);
}

/* One aligned load from global memory, which the compiler cannot always tell a pointer to be in. */
template <class T, int N>
__device__ __forceinline__ Packed<T, N> load_whole(const T *from) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(from));
#endif
    return *reinterpret_cast<const Packed<T, N> *>(from);
}

/* base + count * pitch bytes in one instruction. Plain C may multiply in 64 bits, and mad.wide compiles to three. */
template <class T>
__device__ __forceinline__ T *advance(T *base, uint32_t count, uint32_t pitch) {
#ifdef __CUDA_ARCH__
    asm("{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
        "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
        : "+l"(base)
        : "r"(count), "r"(pitch));
    __builtin_assume(__isGlobal(base));
    return base;
#else
    return reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(base) + (size_t)count * pitch);
#endif
}

/* `value`, but only once all the loads have landed. Short of registers, the compiler would start on the first rows
 * before it asks for the last, and so wait for memory several times. `zero` must be unknown to it. */
template <class Loaded, int Count>
__device__ __forceinline__ uint32_t bits_after_loads(uint32_t value, const Loaded (&loads)[Count], uint32_t zero) {
#pragma unroll
    for (const Loaded &load : loads) {
        uint32_t word;
        memcpy(&word, &load, sizeof word);
        zero &= word;
    }
    return value | zero;
}

template <class Loaded, int Count>
__device__ __forceinline__ float after_loads(float value, const Loaded (&loads)[Count], uint32_t zero) {
    return eb_float_of(bits_after_loads(eb_bits_of(value), loads, zero));
}

/* The first `count` of N elements, zeros after them. With `whole`, all N may be read, in one aligned load. */
template <class T, int N>
__device__ __forceinline__ Packed<T, N> load_packed(const T *from, uint32_t count, bool whole) {
    if (whole)
        return load_whole<T, N>(from);
    Packed<T, N> packed = {};
#pragma unroll
    for (uint32_t i = 0; i < N; i++) {
        if (i >= count)
            continue;
        if constexpr (sizeof(T) == 2)
            packed.at[i / 2] |= (uint32_t)from[i].bits << (i % 2 * 16);
        else
            packed.at[i] = from[i];
    }
    return packed;
}

template <class T, int N>
__device__ __forceinline__ void store_packed(T *to, const Packed<T, N> &packed, uint32_t count, bool whole) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(to));
#endif
    if (whole) {
        *reinterpret_cast<Packed<T, N> *>(to) = packed;
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < N; i++) {
        if (i >= count)
            continue;
        if constexpr (sizeof(T) == 2)
            to[i].bits = (uint16_t)(packed.at[i / 2] >> (i % 2 * 16));
        else
            to[i] = packed.at[i];
    }
}

template <class T, int N, class Real = SumOf<T>>
__device__ __forceinline__ Vector<Real, N> widen(const Packed<T, N> &packed) {
    Vector<Real, N> values;
#pragma unroll
    for (int i = 0; i < N; i++) {
        if constexpr (std::is_same_v<T, F16>)
            values.at[i] = eb_from_f16((uint16_t)(packed.at[i / 2] >> (i % 2 * 16)));
        else if constexpr (std::is_same_v<T, BF16>)
            values.at[i] = eb_float_of(i % 2 ? packed.at[i / 2] & 0xffff0000U : packed.at[i / 2] << 16);
        else
            values.at[i] = (Real)packed.at[i];
    }
    return values;
}

/* Rounds to the nearest. */
template <class T, class Real, int N>
__device__ __forceinline__ Packed<T, N> narrow(const Vector<Real, N> &values) {
    Packed<T, N> packed;
#pragma unroll
    for (int i = 0; i < N; i += sizeof(T) == 2 ? 2 : 1) {
        if constexpr (std::is_same_v<T, F16>) {
            __half2_raw pair = __floats2half2_rn((float)values.at[i], (float)values.at[i + 1]);
            packed.at[i / 2] = pair.x | (uint32_t)pair.y << 16;
        } else if constexpr (std::is_same_v<T, BF16>) {
            __nv_bfloat162_raw pair = __floats2bfloat162_rn((float)values.at[i], (float)values.at[i + 1]);
            packed.at[i / 2] = pair.x | (uint32_t)pair.y << 16;
        } else {
            packed.at[i] = (T)values.at[i];
        }
    }
    return packed;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
/* eb_dither_f16 in fewer instructions, for a value that f16 can hold. Adding the noise to a float's bits adds that many
 * of its last places, and the smallest normal f16 stands in for the values below it. */
__device__ __forceinline__ float dither_f16(float value, uint32_t noise) {
    float normal;
    asm("max.xorsign.abs.f32 %0, %1, 0f38800000;" : "=f"(normal) : "f"(value));
    return __fadd_rn(value, __fsub_rn(eb_float_of(eb_bits_of(normal) + noise), normal));
}
#endif

/* Rounds two values that the type can hold stochastically, as optim/rounding.h does. */
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high, uint32_t noise) {
    if constexpr (std::is_same_v<T, BF16>)
        return __byte_perm(eb_bits_of(low) + (noise & 0xffffU), eb_bits_of(high) + (noise >> 16), 0x7632);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
    uint32_t pair;
    asm("cvt.rz.f16x2.f32 %0, %1, %2;"
        : "=r"(pair)
        : "f"(dither_f16(high, noise >> 16 & 0x1fffU)), "f"(dither_f16(low, noise & 0x1fffU)));
    return pair;
#else
    return eb_round_f16(low, noise & 0xffffU) | (uint32_t)eb_round_f16(high, noise >> 16) << 16;
#endif
}

/* `pair` counts the pairs of columns before this quad, in the whole table. */
template <class T>
__device__ __forceinline__ Packed<T, 4> round_at_random(const Quad<float> &values, uint32_t row_key, uint32_t pair) {
    return {{round_pair<T>(values.at[0], values.at[1], eb_pair_noise(row_key, pair)),
             round_pair<T>(values.at[2], values.at[3], eb_pair_noise(row_key, pair + 1))}};
}

/* Whether columns [column, column + dim) of every row can be reached in aligned vectors of `elements`. */
__host__ __device__ inline bool is_aligned(const eb_matrix &matrix, uint32_t column, uint32_t dim, uint32_t elements) {
    uint32_t bytes = elements * eb_dtype_size(matrix.dtype);
    return (((uint64_t)matrix.stride | column | dim) & (elements - 1)) == 0 &&
           ((uintptr_t)matrix.data & ((bytes < 16 ? bytes : 16) - 1)) == 0;
}

/* For matrices of any type, where one more branch does not matter. `at` counts elements. */
template <class Real>
__device__ __forceinline__ Quad<Real> load_quad(const eb_matrix &from, int64_t at, uint32_t count, bool whole) {
    Quad<Real> quad;
    with_type(from.dtype, [&](auto type) {
        using T = decltype(type);
        quad = widen<T, 4, Real>(load_packed<T, 4>(static_cast<const T *>(from.data) + at, count, whole));
    });
    return quad;
}

template <class Real, int N>
__device__ __forceinline__ void store_vector(const eb_matrix &to, int64_t at, const Vector<Real, N> &values,
                                             uint32_t count, bool whole) {
    with_type(to.dtype, [&](auto type) {
        using T = decltype(type);
        store_packed<T, N>(static_cast<T *>(to.data) + at, narrow<T>(values), count, whole);
    });
}

__device__ __forceinline__ void prefetch([[maybe_unused]] const void *address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

} // namespace eb
