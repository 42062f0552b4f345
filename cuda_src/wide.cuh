// The operations of formulas on numbers of almost any size. hessianfree/formulas/wide.py is their
// twin, and explains them.
#pragma once
#include "common.cuh"

// They are seldom needed, so they should cost little room and little time to compile.
#define SELDOM __attribute__((noinline)) __device__

struct Wide {
    static constexpr int LOG_UNIT_BITS = 32;
    static constexpr double LOG_UNIT = 0x1p32, LARGEST_LOGARITHM = 0x1p1000, LARGEST = 0x1.fffffffffffffp1023;
    static constexpr double LN2 = 0.6931471805599453;
    static constexpr double LN2_HIGH = 6.93147180369123816490e-01, LN2_LOW = 1.90821492927058770002e-10;
    static constexpr double NOISE = 0x1p-50, SMALL = 1e-20, LARGE = 1e20, MODEST = 2000;

    // mantissa * 2^twos * exp(logarithm * LOG_UNIT)
    struct Number {
        double mantissa, twos, logarithm;
    };

    static __device__ double clip(double a, double most) { return a < -most ? -most : a > most ? most : a; }
    static __device__ double sum(double a, double b) { return fabs(a + b) < NOISE * fabs(a) ? 0 : a + b; }

    static SELDOM Number number(double value, double twos = 0, double logarithm = 0) {
        int more = 0;
        const double mantissa = isfinite(value) ? frexp(value, &more) : value;
        return {mantissa, twos + more, clip(logarithm, LARGEST_LOGARITHM)};
    }
    static SELDOM Number without_logarithm(Number a) {
        const double logarithm = clip(a.logarithm * LOG_UNIT, 1e15), twos = rint(logarithm / LN2);
        const double rest = clip((logarithm - twos * LN2_HIGH) - twos * LN2_LOW, 1);
        return number(a.mantissa * ::exp(rest), a.twos + twos);
    }
    static SELDOM double rounded(Number a) {
        const Number binary = without_logarithm(a);
        return ldexp(binary.mantissa, int(clip(binary.twos, 4000)));
    }

    static SELDOM Number add(Number a, Number b) {
        const double lead = sum(a.logarithm, -b.logarithm) * LOG_UNIT + (a.twos - b.twos) * LN2;
        const bool a_leads = b.mantissa == 0 || (a.mantissa != 0 && lead >= 0);
        const Number more = a_leads ? a : b, less = a_leads ? b : a;
        const double share = rounded({less.mantissa, less.twos - more.twos, sum(less.logarithm, -more.logarithm)});
        return number(sum(more.mantissa, share), more.twos, more.logarithm);
    }
    static __device__ Number negative(Number a) { return {-a.mantissa, a.twos, a.logarithm}; }
    static __device__ Number subtract(Number a, Number b) { return add(a, negative(b)); }
    static SELDOM Number multiply(Number a, Number b) {
        const double x = a.mantissa, y = b.mantissa;
        const bool vanishes = (x == 0 && y == y) || (x == x && y == 0);
        return number(vanishes ? 0 : x * y, a.twos + b.twos, sum(a.logarithm, b.logarithm));
    }
    static SELDOM Number divide(Number a, Number b) {
        return number(a.mantissa / b.mantissa, a.twos - b.twos, sum(a.logarithm, -b.logarithm));
    }
    static SELDOM Number power(Number a, Number b) {
        const double exponent = rounded(b), twos = floor(a.twos * exponent);
        return number(pow(a.mantissa, exponent) * exp2(a.twos * exponent - twos), twos, a.logarithm * exponent);
    }
    static __device__ Number sqrt(Number a) { return power(a, number(0.5)); }
    static SELDOM Number exp(Number a) {
        const double logarithm = rounded({a.mantissa, a.twos - LOG_UNIT_BITS, a.logarithm});
        const Number result = logarithm != logarithm ? number(logarithm) : number(1, 0, logarithm);
        return fabs(logarithm) * LOG_UNIT < MODEST ? without_logarithm(result) : result;
    }
    static SELDOM Number log(Number a) {
        return add(number(::log(a.mantissa) + a.twos * LN2), number(a.logarithm, LOG_UNIT_BITS));
    }

    static __device__ double finite(Number a) { return clip(rounded(a), LARGEST); }
    static __device__ Number linear_near_zero(Number a, double elsewhere, double derivative = 1) {
        return fabs(rounded(a)) < SMALL ? multiply(a, number(derivative)) : number(elsewhere);
    }
    static __device__ Number half_of_exponentials(Number a, double sign) {
        return multiply(number(0.5), add(exp(a), multiply(number(sign), exp(negative(a)))));
    }

    static SELDOM Number expm1(Number a) {
        return rounded(a) > 1 ? add(exp(a), number(-1)) : linear_near_zero(a, ::expm1(finite(a)));
    }
    static SELDOM Number log1p(Number a) {
        return rounded(a) > LARGE ? log(a) : linear_near_zero(a, ::log1p(finite(a)));
    }
    static SELDOM Number sinh(Number a) {
        return fabs(rounded(a)) > 1 ? half_of_exponentials(a, -1) : linear_near_zero(a, ::sinh(finite(a)));
    }
    static SELDOM Number asinh(Number a) {
        const double sign = copysign(1.0, a.mantissa);
        if (fabs(rounded(a)) > LARGE) return multiply(number(sign), log(multiply(number(2 * sign), a)));
        return linear_near_zero(a, ::asinh(finite(a)));
    }
    static SELDOM Number cosh(Number a) { return half_of_exponentials(a, 1); }
    static SELDOM Number tanh(Number a) { return linear_near_zero(a, ::tanh(finite(a))); }
    static SELDOM Number sin(Number a) { return linear_near_zero(a, ::sin(finite(a))); }
    static SELDOM Number cos(Number a) { return number(::cos(finite(a))); }
    static SELDOM Number atan(Number a) { return linear_near_zero(a, ::atan(finite(a))); }
    static SELDOM Number erf(Number a) { return linear_near_zero(a, ::erf(finite(a)), 1.1283791670955126); }

    static __device__ Number if_negative(Number test, Number if_so, Number if_not) {
        return test.mantissa < 0 ? if_so : test.mantissa >= 0 ? if_not : test;
    }
};
