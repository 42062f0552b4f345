"""Evaluating a nonlinearity on a backend: built-in ones there, a user's on the host."""

from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.jacobians import Diagonal, Full, Identity, SoftmaxJacobian
from hessianfree.nn.layer import State
from hessianfree.nonlinearities import Linear, Nonlinearity, Softmax
from hessianfree.nonlinearities.base import formula_of, is_plain


def runs_on_device(nonlinearity: Nonlinearity) -> bool:
    """Whether primitives alone evaluate the nonlinearity, so that it can be recorded."""
    return formula_of(nonlinearity) is not None or is_plain(nonlinearity, Softmax)


def activate(backend: Backend, nonlinearity: Nonlinearity, state: State, bias: Array) -> None:
    """Fill `state` from its logits, to which `bias` (unless None) has yet to be added."""
    formula = formula_of(nonlinearity)
    linear = is_plain(nonlinearity, Linear)
    in_place = state.logits is state.output
    if bias is not None and (formula is None or linear or not in_place):
        backend.iadd(state.logits, bias)
        bias = None

    if linear:
        if not in_place:
            backend.copy(state.logits, state.output)
        state.jacobian = Identity(state.output.shape)
    elif formula is not None:
        if state.differentiate and state.jacobian is None:
            state.jacobian = Diagonal(backend.matrix(*state.output.shape))
        slope = state.jacobian.entries if isinstance(state.jacobian, Diagonal) else None
        backend.activate(formula, state.logits, bias, state.output, slope)
    elif is_plain(nonlinearity, Softmax):
        backend.softmax(state.logits, state.output)
        state.jacobian = SoftmaxJacobian(state.output)
    else:
        name = type(nonlinearity).__name__
        x = backend.download(state.logits)
        a = nonlinearity.activation(x)
        store_output(backend, state, a, f"{name}.activation")
        if state.differentiate:
            store_jacobian(backend, state, nonlinearity.d_activation(x, a), f"{name}.d_activation")


def store_output(backend: Backend, state: State, values: Any, origin: str) -> None:
    """Upload a layer's output that the user's method `origin` computed."""
    if np.shape(values) != state.output.shape:
        raise ValueError(
            f"{origin} must return an array of shape {state.output.shape}, not {np.shape(values)}"
        )
    backend.upload(np.asarray(values), state.output)


def store_jacobian(backend: Backend, state: State, values: Any, origin: str) -> None:
    """Upload the derivative of a nonlinearity that the user's method `origin` computed."""
    rows, size = state.output.shape
    if state.jacobian is None and np.ndim(values) == 3:
        state.jacobian = Full(backend.matrix(rows, size * size), size)
    elif state.jacobian is None:
        state.jacobian = Diagonal(backend.matrix(rows, size))
    assert isinstance(state.jacobian, Diagonal | Full)
    shape = (rows, size, size) if isinstance(state.jacobian, Full) else (rows, size)
    try:
        if values is None or (np.ndim(values) == 3) != (len(shape) == 3):
            raise ValueError
        entries = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{origin} must always return an array of shape {(rows, size)}, or always one of "
            f"shape {(rows, size, size)}, not {np.shape(values)}"
        ) from None
    backend.upload(entries.reshape(rows, -1), state.jacobian.entries)
