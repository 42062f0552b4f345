"""Evaluating a nonlinearity on a backend: built-in ones there, a user's on the host."""

import copy
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import Activation, Array, Backend
from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.nn.jacobians import (
    Diagonal,
    Full,
    Identity,
    Jacobian,
    LogSoftmaxJacobian,
    SoftmaxJacobian,
    Stateful,
)
from hessianfree.nn.state import ALL, State
from hessianfree.nonlinearities import Continuous, Linear, LogSoftmax, Nonlinearity, Softmax
from hessianfree.nonlinearities.base import formula_of, is_plain
from hessianfree.nonlinearities.stateful import is_plain_continuous, memoryless_part


def runs_on_device(nonlinearity: Nonlinearity) -> bool:
    """Whether primitives alone evaluate the nonlinearity, so that it can be recorded."""
    base = memoryless_part(nonlinearity)
    return formula_of(base) is not None or is_plain(base, Softmax) or is_plain(base, LogSoftmax)


def fingerprint(nonlinearity: Nonlinearity) -> Hashable:
    """Everything about a nonlinearity that its state and a recorded pass freeze."""
    base = memoryless_part(nonlinearity)
    rate = np.asarray(getattr(nonlinearity, "coeff", 0) if base is not nonlinearity else 0)
    return id(nonlinearity), id(base), formula_of(base) or runs_on_device(base), rate.tobytes()


def prepare(backend: Backend, nonlinearity: Nonlinearity, state: State) -> None:
    """Allocate what a built-in nonlinearity keeps in a new state."""
    shape, base = state.output.shape, memoryless_part(nonlinearity)
    if not state.differentiate:
        pass
    elif is_plain(base, Linear):
        state.jacobian = Identity(shape)
    elif is_plain(base, Softmax):
        state.jacobian = SoftmaxJacobian(state.output)
    elif is_plain(base, LogSoftmax):
        state.jacobian = LogSoftmaxJacobian(state.output)
    elif formula_of(base):
        state.jacobian = Diagonal(backend.matrix(*shape))
    if is_plain_continuous(nonlinearity):
        _prepare_continuous(backend, nonlinearity, state)


def _prepare_continuous(backend: Backend, nonlinearity: Continuous, state: State) -> None:
    rows, size = state.output.shape
    if np.size(nonlinearity.coeff) not in (1, size):
        raise ValueError(f"tau must be one value, or one for each of the layer's {size} units")
    rate = np.broadcast_to(np.ravel(nonlinearity.coeff), size).astype(backend.dtype)
    shape = rows if state.differentiate else _rows_per_step(state), size
    into, keep = backend.matrix(*shape), backend.matrix(*shape)
    backend.iadd(into, backend.to_device(rate))
    backend.iadd(keep, backend.to_device(1 - rate))
    state.rates = into, keep
    state.memory = backend.matrix(_rows_per_step(state), size)


def jacobian_of(state: State) -> Jacobian:
    """The Jacobian of a layer's whole nonlinearity, after a pass that differentiated."""
    assert state.jacobian is not None
    if state.rates is None:
        return state.jacobian
    into, keep = map(Diagonal, state.rates)
    return Stateful(into, keep, state.jacobian, state.memory.shape)


def reset(backend: Backend, nonlinearity: Nonlinearity, state: State) -> None:
    """Start new sequences, from the initial state if the nonlinearity has one."""
    if state.rates is None:
        if nonlinearity.stateful or not runs_on_device(nonlinearity):
            nonlinearity.reset(copy.deepcopy(state.initial_memory))
    elif state.initial_memory is None:
        backend.fill(state.memory, 0)
    elif isinstance(state.initial_memory, DeviceArray):
        backend.copy(state.initial_memory, state.memory)
    else:
        store_output(backend, state.memory, state.initial_memory, "init_state", broadcast=True)


def note_memory(nonlinearity: Nonlinearity, state: State) -> None:
    """Keep the state that a user's nonlinearity ended in, before another layer can reset it."""
    if nonlinearity.stateful and state.rates is None:
        state.memory = copy.deepcopy(getattr(nonlinearity, "state", None))


def fused_formula(nonlinearity: Nonlinearity, state: State) -> Activation | None:
    """The nonlinearity, if one primitive can add a bias and evaluate it in place."""
    base, in_place = memoryless_part(nonlinearity), state.logits is state.output
    is_fused = in_place and state.rates is None and not is_plain(base, Linear)
    return formula_of(base) if is_fused else None


def activate(
    backend: Backend, nonlinearity: Nonlinearity, state: State, bias: Array, rows: slice = ALL
) -> None:
    """Fill rows of `state` from their logits, to which `bias` (unless None) has yet to be added.

    For a stateful nonlinearity the rows are those of one step.
    """
    logits, output = state.logits[rows], state.output[rows]
    base = memoryless_part(nonlinearity)
    formula, linear = formula_of(base), is_plain(base, Linear)
    in_place = state.logits is state.output
    if bias is not None and fused_formula(nonlinearity, state) is None:
        backend.iadd(logits, bias)
        bias = None
    if state.rates is not None:
        into, keep = (rates[state.rows_at(0)] for rates in state.rates)
        backend.multiply(state.memory, keep, state.memory)
        backend.multiply(logits, into, state.memory, increment=True)
        backend.copy(state.memory, logits)

    if linear:
        if not in_place:
            backend.copy(logits, output)
    elif formula is not None:
        derivative = state.jacobian.entries[rows] if isinstance(state.jacobian, Diagonal) else None
        backend.activate(formula, logits, bias, output, derivative)
    elif is_plain(base, Softmax):
        backend.softmax(logits, output)
    elif is_plain(base, LogSoftmax):
        backend.log_softmax(logits, output)
    else:
        _activate_on_host(backend, base, state, rows)


def _activate_on_host(
    backend: Backend, nonlinearity: Nonlinearity, state: State, rows: slice
) -> None:
    name, stateful = type(nonlinearity).__name__, nonlinearity.stateful
    origin = f"{name}.d_activation"
    logits = backend.download(state.logits[rows])
    outputs, derivatives = [], []  # copies, because the nonlinearity may reuse its arrays
    for x in np.split(logits, len(logits) // _rows_per_step(state)):  # one call per step
        a = nonlinearity.activation(x)
        if np.shape(a) != x.shape:
            raise ValueError(f"{name}.activation must return shape {x.shape}, not {np.shape(a)}")
        outputs.append(np.array(a))
        if state.differentiate:
            derivative = in_full(nonlinearity.d_activation(x, a), x.shape, stateful, origin)
            derivatives.append(derivative.copy())
    backend.upload(np.concatenate(outputs), state.output[rows])
    if state.differentiate:
        store_jacobian(backend, state, rows, np.concatenate(derivatives), stateful, origin)


def store_output(
    backend: Backend, out: Array, values: Any, name: str, broadcast: bool = False
) -> None:
    """Upload an array that a user computed, which errors call `name`."""
    shape = np.shape(values)
    if shape != out.shape and not (broadcast and shape in ((), out.shape[1:], (1, out.shape[1]))):
        raise ValueError(f"{name} must have shape {out.shape}, not {shape}")
    backend.upload(np.broadcast_to(values, out.shape), out)


def store_jacobian(
    backend: Backend, state: State, rows: slice, values: Any, stateful: bool, origin: str
) -> None:
    """Upload, for some rows, the derivative that the user's method `origin` computed."""
    count, size = state.output[rows].shape
    values = in_full(values, (count, size), stateful, origin)
    full = values.ndim == 3 + stateful
    if state.jacobian is None:
        new = partial(_empty_jacobian, backend, state, full)
        step_shape = _rows_per_step(state), size
        state.jacobian = Stateful(new(), new(), new(), step_shape) if stateful else new()
    parts: Any = state.jacobian.parts if isinstance(state.jacobian, Stateful) else [state.jacobian]
    if full != isinstance(parts[0], Full):
        raise ValueError(f"{origin} must return diagonals always, or whole matrices always")
    entries = values.reshape(count, -1, len(parts))
    for index, part in enumerate(parts):
        backend.upload(entries[..., index], part.entries[rows])


def in_full(derivative: Any, shape: tuple[int, ...], stateful: bool, origin: str) -> np.ndarray:
    """A view of a user's derivative, broadcast to one of the two shapes that it may have."""
    last_axis = (3,) if stateful else ()
    diagonals, matrices = (*shape, *last_axis), (*shape, shape[1], *last_axis)
    try:
        if derivative is None or (stateful and np.shape(derivative)[-1:] != last_axis):
            raise ValueError
        target = matrices if np.ndim(derivative) == len(matrices) else diagonals
        return np.broadcast_to(derivative, target)
    except ValueError:
        raise ValueError(
            f"{origin} must return an array of shape {diagonals} or {matrices}, "
            f"not {np.shape(derivative)}"
        ) from None


def _rows_per_step(state: State) -> int:
    return state.count * state.pixels


def _empty_jacobian(backend: Backend, state: State, full: bool) -> Any:
    rows, size = state.output.shape
    if full:
        return Full(backend.matrix(rows, size * size), size)
    return Diagonal(backend.matrix(rows, size))
