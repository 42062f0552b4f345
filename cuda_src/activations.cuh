// The built-in pointwise nonlinearities. hessianfree/nonlinearities/stateless.py is their twin.
#pragma once
#include "common.cuh"

enum Activation : Index { LINEAR, TANH, LOGISTIC, RELU, GAUSSIAN, SOFT_LIF };

struct ValueAndDerivative {
    Real value, derivative;
};

#ifdef FORMULA_STEPS  // this compilation is for a user's formula alone; see formula.cuh
inline __device__ ValueAndDerivative evaluate(Activation, Real x, const Real (&)[4]) {
    const Orders found = formula(x, 0);
    return {found.of[0], found.of[1]};
}
#else
inline __device__ ValueAndDerivative soft_lif(Real x, Real sigma, Real tau_rc, Real tau_ref, Real amp) {
    const Real scaled = x / sigma;
    if (scaled <= -34) return {0, 0};
    const Real current = sigma * softplus(scaled);
    const Real period = tau_ref + tau_rc * log1p(1 / current);
    const Real rate = amp / period;
    return {rate, rate * tau_rc / period * (logistic(scaled) / current) / (1 + current)};
}

// Every thread takes the same branch, so one kernel serves all kinds at no cost. NaN stays NaN.
inline __device__ ValueAndDerivative evaluate(Activation kind, Real x, const Real (&constants)[4]) {
    Real a;
    switch (kind) {
        case TANH:
            a = tanh(x);
            return {a, 1 - a * a};
        case LOGISTIC:
            a = logistic(x);
            return {a, a * (1 - a)};
        case RELU:
            a = x < 0 ? 0 : x > constants[0] ? constants[0] : x;
            return {a, Real(a == x)};
        case GAUSSIAN:
            a = exp(-x * x);
            return {a, -2 * (x * a)};
        case SOFT_LIF:
            return soft_lif(x, constants[0], constants[1], constants[2], constants[3]);
        default:
            return {x, 1};
    }
}
#endif
