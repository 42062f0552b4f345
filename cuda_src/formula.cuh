// A user's formula and its derivatives. hessianfree/formulas/ writes their operations as the macro
// FORMULA_STEPS, and a kernel's file is then compiled again, with this one before it.
#pragma once
#include "wide.cuh"

// The operations in the net's own type. A result that is too large or too small for it is NaN.
// hessianfree/formulas/plain.py is their twin.
struct Plain {
    static constexpr Real TINY = sizeof(Real) == sizeof(float) ? 0x1p-126 : 0x1p-1022;

    static __device__ Real finite(Real result) { return isfinite(result) ? result : NAN; }
    static __device__ Real normal(Real result, bool of_zero) {
        return fabs(result) >= TINY || of_zero ? finite(result) : NAN;
    }

    static __device__ Real number(double value) { return normal(Real(value), value == 0); }
    static __device__ Real rounded(Real a) { return a; }
    static __device__ Real add(Real a, Real b) { return finite(a + b); }
    static __device__ Real subtract(Real a, Real b) { return finite(a - b); }
    static __device__ Real multiply(Real a, Real b) { return normal(a * b, a == 0 || b == 0); }
    static __device__ Real divide(Real a, Real b) { return normal(a / b, a == 0); }
    static __device__ Real power(Real a, Real b) { return normal(pow(a, b), a == 0); }
    static __device__ Real sqrt(Real a) { return ::sqrt(a); }
    static __device__ Real exp(Real a) { return normal(::exp(a), false); }
    static __device__ Real expm1(Real a) { return finite(::expm1(a)); }
    static __device__ Real log(Real a) { return finite(::log(a)); }
    static __device__ Real log1p(Real a) { return finite(::log1p(a)); }
    static __device__ Real sinh(Real a) { return finite(::sinh(a)); }
    static __device__ Real cosh(Real a) { return finite(::cosh(a)); }
    static __device__ Real tanh(Real a) { return ::tanh(a); }
    static __device__ Real asinh(Real a) { return ::asinh(a); }
    static __device__ Real sin(Real a) { return ::sin(a); }
    static __device__ Real cos(Real a) { return ::cos(a); }
    static __device__ Real atan(Real a) { return ::atan(a); }
    static __device__ Real erf(Real a) { return ::erf(a); }
    static __device__ Real if_negative(Real test, Real if_so, Real if_not) {
        return test < 0 ? if_so : test >= 0 ? if_not : test;
    }
};

// The value, the derivative and, for a loss, the curvature.
struct Orders {
    Real of[3];
};

template <class In>
__device__ Orders formula_in(Real x, [[maybe_unused]] Real t) {
    FORMULA_STEPS
}

static SELDOM Orders formula_in_wide_numbers(Real x, Real t) { return formula_in<Wide>(x, t); }

inline __device__ Orders formula(Real x, Real t) {
    Orders found = formula_in<Plain>(x, t);
    const auto is_lost = [&](int order) { return found.of[order] != found.of[order]; };
    if (is_lost(0) || is_lost(1) || is_lost(2)) {
        const Orders rescued = formula_in_wide_numbers(x, t);
#pragma unroll
        for (int order = 0; order < 3; ++order)
            if (is_lost(order)) found.of[order] = rescued.of[order];
    }
    return found;
}
