// The LSTM and the GRU, for one unit of one example. hessianfree/backend/cpu_gates.py is their twin.
//
// Each of the three passes is a struct with:
//   TAKES and GIVES, how many values a unit gets from the recurrent product, and hands to the next;
//   BACK, whether it runs from the last step to the first;
//   start(example, unit, given), which may set what the first product multiplies;
//   fetch(row, unit), which returns what a step needs from memory, as a Fetched;
//   step(row, unit, fetched, taken, given), which writes the step's results.
#pragma once
#include "common.cuh"

enum Cell : Index { LSTM, GRU };

template <Cell CELL>
constexpr int GATES = CELL == LSTM ? 4 : 3;

// One unit's entries in a row of gates, or of derivatives.
template <class T>
struct Gates {
    T* first;
    int width;

    __device__ Gates(View<T> view, Index row, int unit, int width) : first(&view(row, unit)), width(width) {}
    __device__ T& operator[](int gate) const { return first[gate * width]; }
};

struct CellValues {
    View<const Real> drive, bias, own_bias, last_output, last_memory;
    View<Real> output, memory, derivatives;
};

template <Cell CELL>
struct Forward : CellValues {
    static constexpr int TAKES = GATES<CELL>, GIVES = 1;
    static constexpr bool BACK = false;
    struct Fetched {
        Real drive[TAKES];
    };
    Real carried = 0, biases[TAKES] = {}, own_biases[TAKES] = {};

    __device__ void start(Index example, int unit, Real (&given)[GIVES]) {
        if (last_output.data) given[0] = last_output(example, unit);
        carried = last_memory.data ? last_memory(example, unit) : 0;
#pragma unroll
        for (int gate = 0; gate < TAKES; ++gate) {
            if (bias.data) biases[gate] = bias[gate * output.cols + unit];
            own_biases[gate] = own_bias[gate * output.cols + unit];
        }
    }

    __device__ Fetched fetch(Index row, int unit) const {
        const Gates gates(drive, row, unit, output.cols);
        Fetched fetched;
#pragma unroll
        for (int gate = 0; gate < TAKES; ++gate) fetched.drive[gate] = gates[gate];
        return fetched;
    }

    __device__ void step(Index row, int unit, const Fetched& fetched, const Real (&taken)[TAKES], Real (&given)[GIVES]) {
        const auto outer = [&](int gate) { return fetched.drive[gate] + biases[gate]; };
        const auto own = [&](int gate) { return taken[gate] + own_biases[gate]; };
        const auto both = [&](int gate) { return outer(gate) + own(gate); };
        if constexpr (CELL == LSTM) {
            const Real i = logistic(both(0)), f = logistic(both(1)), g = tanh(both(2)), o = logistic(both(3));
            const Real written = i * g, kept = f * carried, lost = 1 - f;
            memory(row, unit) = carried = written + kept;
            const Real squashed = tanh(carried), h = o * squashed;
            output(row, unit) = given[0] = h;
            keep(row, unit, {written * (1 - i), kept * lost, i - written * g, h * (1 - o), lost, o - h * squashed});
        } else {
            const Real r = logistic(both(0)), z = logistic(both(1)), n = tanh(outer(2) + r * own(2));
            const Real kept = z * (carried - n), lost = 1 - z, by_n = lost * (1 - n * n), by_own = by_n * r;
            output(row, unit) = given[0] = carried = n + kept;
            keep(row, unit, {by_own * own(2) * (1 - r), kept * lost, by_n, lost, by_own});
        }
    }

    __device__ void keep(Index row, int unit, const Real (&values)[TAKES + 2]) const {
        if (!derivatives.data) return;
        const Gates out(derivatives, row, unit, output.cols);
#pragma unroll
        for (int i = 0; i < TAKES + 2; ++i) out[i] = values[i];
    }
};

struct CellSignals {
    View<Signal> drive, own, output;
    View<const Signal> derivatives;
};

// Fetched values stay as they are stored: converting one would wait for it.
template <int COUNT, class T>
__device__ void fetch_gates(Signal (&out)[COUNT], View<T> view, Index row, int unit, int width) {
    const Gates gates(view, row, unit, width);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) out[i] = gates[i];
}

template <Cell CELL>
struct Tangent : CellSignals {
    static constexpr int TAKES = GATES<CELL>, GIVES = 1;
    static constexpr bool BACK = false;
    struct Fetched {
        Signal drive[TAKES], own[TAKES], derivatives[TAKES + 2];
    };
    Real carried = 0;

    __device__ void start(Index, int, Real (&)[GIVES]) const {}

    __device__ Fetched fetch(Index row, int unit) const {
        Fetched fetched = {};
        fetch_gates(fetched.drive, drive, row, unit, output.cols);
        if constexpr (CELL == GRU) fetch_gates(fetched.own, own, row, unit, output.cols);
        fetch_gates(fetched.derivatives, derivatives, row, unit, output.cols);
        return fetched;
    }

    __device__ void step(Index row, int unit, const Fetched& fetched, const Real (&taken)[TAKES], Real (&given)[GIVES]) {
        const auto derivative = [&](int i) { return Real(fetched.derivatives[i]); };
        const auto outer = [&](int gate) { return Real(fetched.drive[gate]); };
        const auto inner = [&](int gate) { return CELL == GRU ? taken[gate] + Real(fetched.own[gate]) : taken[gate]; };
        const auto through = [&](int gate) { return derivative(gate) * (outer(gate) + inner(gate)); };
        if constexpr (CELL == LSTM) {
            carried += through(0) + through(1) + through(2) - derivative(4) * carried;
            given[0] = through(3) + derivative(5) * carried;
        } else {
            carried += through(0) + through(1) + derivative(2) * outer(2) + derivative(4) * inner(2) - derivative(3) * carried;
            given[0] = carried;
        }
        output(row, unit) = Signal(given[0]);
    }
};

template <Cell CELL>
struct Cotangent : CellSignals {
    static constexpr int TAKES = 1, GIVES = GATES<CELL>;
    static constexpr bool BACK = true;
    struct Fetched {
        Signal output, derivatives[GIVES + 2];
    };
    Real carried = 0;

    __device__ void start(Index, int, Real (&)[GIVES]) const {}

    __device__ Fetched fetch(Index row, int unit) const {
        Fetched fetched;
        fetched.output = output(row, unit);
        fetch_gates(fetched.derivatives, derivatives, row, unit, output.cols);
        return fetched;
    }

    __device__ void step(Index row, int unit, const Fetched& fetched, const Real (&taken)[TAKES], Real (&given)[GIVES]) {
        const auto derivative = [&](int i) { return Real(fetched.derivatives[i]); };
        const Real arriving = Real(fetched.output) + taken[0];
        carried += CELL == LSTM ? derivative(GIVES + 1) * arriving : arriving;
        const Gates outer(drive, row, unit, output.cols);
#pragma unroll
        for (int gate = 0; gate < GIVES; ++gate) {
            given[gate] = derivative(gate) * (gate == 3 ? arriving : carried);
            outer[gate] = Signal(given[gate]);
        }
        if constexpr (CELL == GRU) {
            given[2] = derivative(4) * carried;
            const Gates inner(own, row, unit, output.cols);
#pragma unroll
            for (int gate = 0; gate < GIVES; ++gate) inner[gate] = Signal(given[gate]);
        }
        carried -= derivative(GIVES) * carried;
    }
};

// These call run(pass) with the pass that a kernel's arguments name.

template <class Run>
__device__ void with_pass(Cell cell, CellValues values, Run run) {
    cell == LSTM ? run(Forward<LSTM>{values}) : run(Forward<GRU>{values});
}

template <class Run>
__device__ void with_pass(Cell cell, bool back, CellSignals signals, Run run) {
    if (back) cell == LSTM ? run(Cotangent<LSTM>{signals}) : run(Cotangent<GRU>{signals});
    else cell == LSTM ? run(Tangent<LSTM>{signals}) : run(Tangent<GRU>{signals});
}
