"""Checks of a net's derivatives on its cached batch, which use nothing but its forward pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.loss_funcs.curvature import gauss_newton_d2_loss
from hessianfree.objective.episodes import Episodes, with_effort
from hessianfree.objective.host_loss import loss_derivative, summed_loss
from hessianfree.objective.truncation import Truncation, windows

# Training checks this many weights before each update, so that large nets can be debugged too.
_SPOT_CHECKS = 64
_NEARBY = 1e-3
_STEP = {np.dtype(np.float32): 3e-3, np.dtype(np.float64): 1e-6}
_TOLERANCE = {np.dtype(np.float32): 2e-2, np.dtype(np.float64): 1e-4}


class DerivativeError(AssertionError):
    """A derivative disagrees with finite differences."""


class Derivative(NamedTuple):
    """A central difference, and how wrong rounding or a kink, such as ReLU's, may make it."""

    value: np.ndarray
    doubt: np.ndarray


def check_gradient(net: Any, gradient: np.ndarray, entries: Sequence[int] | np.ndarray) -> None:
    """Compare some entries of a gradient with differences of the loss."""
    derivatives = _derivatives(net, _loss(net), _axes(net, entries))
    _compare(net, "the gradient", gradient, entries, [derivative for (derivative,) in derivatives])


def check_product(
    net: Any, product: np.ndarray, v: np.ndarray, entries: Sequence[int] | np.ndarray
) -> None:
    """Compare some entries of an undamped product with JᵀHJv, where J is made of differences."""
    loss, last = with_effort(net.loss, net._learner.rows.data), net.layers[-1]
    d2_loss = partial(gauss_newton_d2_loss, loss, last)
    hessians = loss_derivative(d2_loss, net.activations, net._learner.rows.examples, "d2_loss")
    curved = [(layer, hessian) for layer, hessian in enumerate(hessians) if hessian is not None]
    length = float(np.abs(v).max()) or 1.0
    (along_v,) = _derivatives(net, _outputs(net), [v / length])
    scale = length / len(net.inputs)

    expected = []
    for along_axis in _derivatives(net, _outputs(net), _axes(net, entries)):
        value = doubt = np.float64(0)
        for layer, hessian in curved:
            a, b = along_axis[layer], along_v[layer]
            spread = a.doubt * abs(b.value) + (abs(a.value) + a.doubt) * b.doubt
            value += scale * np.sum(a.value * hessian * b.value)
            doubt += scale * np.sum(abs(hessian) * spread)
        expected.append(Derivative(np.asarray(value), np.asarray(doubt)))
    _compare(net, "the curvature product", product, entries, expected)


def spot_check(net: Any) -> None:
    """Check the gradient, and one product if the optimizer uses any, at a sample of the weights."""
    # Seeded by the weights, so that the sample moves without a draw from the net's generator.
    rng = np.random.default_rng(net.W[-1:].view(f"u{net.W.itemsize}"))
    entries = rng.permutation(net.W.size)[:_SPOT_CHECKS]
    v = rng.standard_normal(net.W.size).astype(net.W.dtype)

    def check() -> None:
        check_gradient(net, net.calc_grad(), entries)
        if hasattr(net.optimizer, "conjugate_gradient"):
            check_product(net, net.calc_G(v), v, entries)

    try:
        check()
    except DerivativeError:
        # Zero biases put units exactly on their kinks. A real fault is still there nearby.
        weights = net.W.copy()
        try:
            net.W += _NEARBY * v
            check()
        finally:
            net.W[...] = weights


def _loss(net: Any) -> Callable[[np.ndarray], list[Any]]:
    if net._learner.truncation is None:
        return lambda weights: [net.error(weights)]
    outputs, examples = _outputs(net), net._learner.rows.examples
    return lambda weights: [summed_loss(net.loss, outputs(weights), examples) / len(examples)]


def _outputs(net: Any) -> Callable[[np.ndarray], list[np.ndarray]]:
    """The layers' outputs as a function of weights, whose derivative is the net's Jacobian."""
    inputs, truncation = net.inputs, Truncation.parse(net._learner.truncation)
    learner = net._learner
    # `forward` would drop nothing, take padding for steps, and open a closed loop.
    is_beyond = learner.model.drops or isinstance(learner.rows.data, Episodes)
    if (is_beyond or learner.model.looks_ahead) and truncation is None:
        to_device = learner.backend.to_device
        return lambda weights: learner.own_objective().outputs(to_device(weights))
    if is_beyond:
        raise ValueError(
            "finite differences cannot follow dropout, or a closed loop, through a truncation"
        )
    if truncation is None:
        return lambda weights: net.forward(inputs, weights)
    # Each window runs from where the sequences stand, at the net's own weights, when it starts.
    unchanged = net.forward(inputs, net.W)
    starts = {
        window: net._advance(inputs[:, :first], None, None)[1] if first else None
        for window in windows(inputs.shape[1], truncation)
        for first in [window.steps.start]
    }

    def truncated(weights: np.ndarray) -> list[np.ndarray]:
        outputs = [output.copy() for output in unchanged]
        for (steps, owned), start in starts.items():
            parts, _ = net._advance(inputs[:, steps], weights, start)
            for output, part in zip(outputs, parts, strict=True):
                output[:, owned] = part[:, -len(owned) :]
        return outputs

    return truncated


def _axes(net: Any, entries: Iterable[int]) -> Iterable[np.ndarray]:
    return (np.eye(1, net.W.size, entry, dtype=net.W.dtype)[0] for entry in entries)


def _derivatives(
    net: Any, function: Callable[[np.ndarray], list[Any]], directions: Iterable[np.ndarray]
) -> Iterable[list[Derivative]]:
    """For each direction, the derivative of each result of `function` at the net's weights."""
    weights = net.W.copy()
    step, rounding = _STEP[weights.dtype], 4 * np.finfo(weights.dtype).eps

    def results(at: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(result, np.float64) for result in function(at)]

    centre = results(weights)
    for direction in directions:
        above, below = results(weights + step * direction), results(weights - step * direction)
        yield [
            Derivative(
                (up - down) / (2 * step), (abs(up - 2 * mid + down) + rounding * abs(mid)) / step
            )
            for up, mid, down in zip(above, centre, below, strict=True)
        ]


def _compare(
    net: Any,
    name: str,
    computed: np.ndarray,
    entries: Sequence[int] | np.ndarray,
    expected: Sequence[Derivative],
) -> None:
    values, doubts = np.array(expected).T
    computed = computed[entries]
    size = abs(values) + 0.01 * abs(values).max()
    excess = abs(computed - values) - doubts - _TOLERANCE[net.W.dtype] * size - 1e-10
    if not (excess <= 0).all():
        worst = int(np.argmax(excess))
        entry = entries[worst]
        connection = next(key for key, ends in net.offsets.items() if ends[0] <= entry < ends[2])
        raise DerivativeError(
            f"{name} is {computed[worst]:.8g} at W[{entry}], in the connection {connection}, but "
            f"finite differences give {values[worst]:.8g}. Check the derivatives of your own "
            "nonlinearities and losses"
        )
