/* The two sets of functions of optim/rules.h, for f32 and for f64, under one set of names. */
#pragma once

#include "kernels/cuda/vector.cuh"

namespace eb {

template <class Real>
struct Rules;
#define EB_RULES(Real, suffix)                                                                                         \
    template <>                                                                                                        \
    struct Rules<Real> {                                                                                               \
        using Update = eb_update##suffix;                                                                              \
        EB_RULE(begin_update, suffix)                                                                                  \
        EB_RULE(decayed_gradient, suffix)                                                                              \
        EB_RULE(next_first, suffix)                                                                                    \
        EB_RULE(next_second, suffix)                                                                                   \
        EB_RULE(next_ftrl, suffix)                                                                                     \
        EB_RULE(quotient, suffix)                                                                                      \
        EB_RULE(rate, suffix)                                                                                          \
        EB_RULE(next_weight, suffix)                                                                                   \
    }
#define EB_RULE(name, suffix)                                                                                          \
    template <class... Arguments>                                                                                      \
    static __device__ __forceinline__ auto name(Arguments... arguments) {                                              \
        return eb_##name##suffix(arguments...);                                                                        \
    }
EB_RULES(float, _f32);
EB_RULES(double, _f64);

/* eb_clamp, in one instruction where the card has it. */
__device__ __forceinline__ float clamp(float value, float limit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return eb_clamp_f32(value, limit);
#endif
}

__device__ __forceinline__ double clamp(double value, double limit) {
    return eb_clamp_f64(value, limit);
}

template <class Real>
__device__ __forceinline__ void clamp(Quad<Real> &quad, Real limit) {
#pragma unroll
    for (Real &value : quad.at)
        value = clamp(value, limit);
}

/* False if the quad holds a NaN. */
template <class Real>
__device__ __forceinline__ bool is_within(const Quad<Real> &quad, Real limit) {
    return (fabs(quad.at[0]) <= limit) & (fabs(quad.at[1]) <= limit) & (fabs(quad.at[2]) <= limit) &
           (fabs(quad.at[3]) <= limit);
}

template <class Real>
__device__ __forceinline__ Real add_squares(Real sum, const Quad<Real> &quad) {
#pragma unroll
    for (Real value : quad.at)
        sum = fma(value, value, sum);
    return sum;
}

/* A product that the compiler does not fuse with a sum in one kernel, and leave alone in another. */
__device__ __forceinline__ float multiply(float a, float b) {
    return __fmul_rn(a, b);
}

__device__ __forceinline__ double multiply(double a, double b) {
    return __dmul_rn(a, b);
}

} // namespace eb
