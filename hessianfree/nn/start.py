"""The weights that a net starts from, for data of an ordinary size.

By default each layer passes a small signal on at about the size that it came with, and a recurrent
layer's fades slowly in every direction. Shallow units need large weights for that, and then learn
best from a few of them each (Martens 2010).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.nn import stability
from hessianfree.nn.activation import memoryless_part
from hessianfree.nn.initializers import SPARSE_FAN_IN, one_each
from hessianfree.nn.model import Model
from hessianfree.nn.parameters import Connection
from hessianfree.nonlinearities import Nonlinearity, ReLU
from hessianfree.nonlinearities.base import formula_of

_RADIUS = 0.95
# A nonlinearity whose slope is nowhere above this is made up for, by at most the factor below.
_SHALLOW, _MOST_GAIN = 0.6, 4
# Outputs after a ReLU start with weights that are so much smaller, and with this bias.
_OUTPUT_SHRINK, _OUTPUT_BIAS = 0.1, 0.5


class Response(NamedTuple):
    """How a layer's nonlinearity differs from tanh, near an input of 0."""

    #: What makes up for its slope.
    gain: float = 1.0
    #: Whether that is shallow, like the logistic's. Its output at rest then swamps the signal.
    is_shallow: bool = False
    rest: float = 0.0

    @classmethod
    def of(cls, nonlinearity: Nonlinearity) -> "Response":
        """That of a built-in nonlinearity or a formula. Others are taken to be like tanh."""
        if isinstance(nonlinearity, ReLU):
            return cls(math.sqrt(2))
        if (formula := formula_of(memoryless_part(nonlinearity))) is None:
            return cls()
        x = np.linspace(-3, 3, 61)
        with np.errstate(all="ignore"):
            values = formula.value(x)
            steepest = np.abs(formula.derivative(x, values)).max()
        if not 0 < steepest < _SHALLOW or not np.isfinite(values).all():
            return cls()
        return cls(min(1 / steepest, _MOST_GAIN), True, float(values[len(x) // 2]))


def draw(
    model: Model, sample: Callable[..., np.ndarray], links: Any, loops: Any, has_sizes: bool
) -> np.ndarray:
    """Draw all the weights.

    `sample` is like ``init_weights``. `links` and `loops` are a user's keywords of that, for the
    connections between layers and for the recurrent ones.
    """
    responses = [Response.of(activation) for activation in model.activations]
    parts, centred = [], []
    kinds = [("W_init_params", links, model.links), ("W_rec_params", loops, model.loops)]
    for name, given, connections in kinds[: 1 + bool(model.loops)]:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} must be a dict of keywords of init_weights, not {given!r}")
        options = dict(given or {})
        # With sizes, a factor is one on the default of `init_weights`.
        if "init_type" not in options and not (has_sizes and "coeff" in options):
            defaults = _link_options if connections is model.links else _loop_options
            options = defaults(model, responses, options)
            centred += connections
        blocks = [block for connection in connections for block in model.parts[connection]]
        parts.append(sample([(block.rows, block.cols) for block in blocks], **options))
    weights = np.concatenate(parts)
    for pre, post in centred:
        _centre(model, weights, (pre, post), responses[pre].rest)
    if model.links[0] in centred and "biases" not in (links or {}):
        _switch_on_outputs(model, weights)
    for index, layer in enumerate(model.layers):
        incoming = [model.parts[pre, index] for pre in model.sources[index]]
        layer.adjust_initial(weights, incoming, model.parts.get((index, index), ()))
    if model.loops and model.loops[0] not in centred:
        stability.warn_if_exploding(model, weights)
    return weights


def with_long_memory(
    model: Model, weights: np.ndarray, layers: Sequence[int], lag: float, gain: float, fading: float
) -> np.ndarray:
    """The default start, with two time scales in some recurrent layers.

    Half of the units sum their inputs over `lag` steps, against ever faster waves. Those inputs
    are weaker by ``gain / lag``, so that the units stay linear. The others keep theirs, and forget
    by `fading` a step: they make features of the present, whose sums are then easy to learn.
    A layer whose matrix a user has chosen is left as it is.
    """
    weights = weights.copy()
    for layer in layers:
        loops = [block.matrix(weights) for block in model.parts[layer, layer]]
        if not all(np.allclose(x @ x.T, _RADIUS**2 * np.eye(len(x)), atol=1e-4) for x in loops):
            continue
        slow = (len(loops[0]) + 1) // 2
        for matrix in loops:
            left, _, right = np.linalg.svd(matrix[slow:, slow:])
            matrix[...] = 0
            matrix[:slow, :slow] = (1 - 1 / lag) * _rotations(slow, math.pi / max(lag, slow / 2))
            matrix[slow:, slow:] = fading * left @ right
        for block in (block for pre in model.sources[layer] for block in model.parts[pre, layer]):
            block.whole(weights)[:, :slow] *= gain / lag
    return weights


def _rotations(size: int, spacing: float) -> np.ndarray:
    """A matrix that turns pairs of units by angles so far apart. The first stand still."""
    matrix = np.eye(size)
    for turn, first in enumerate(range(2 - size % 2, size, 2), 1):
        cos, sin = math.cos(turn * spacing), math.sin(turn * spacing)
        matrix[first : first + 2, first : first + 2] = [[cos, sin], [-sin, cos]]
    return matrix


def _link_options(
    model: Model, responses: Sequence[Response], options: dict[str, Any]
) -> dict[str, Any]:
    links = [(*link, block) for link in model.links for block in model.parts[link]]
    factors, kinds, coeffs = one_each("coeff", options.get("coeff", 1.0), len(links)), [], []
    for (pre, post, block), factor in zip(links, factors, strict=True):
        response = responses[post]
        if post == model.last and response.is_shallow and not responses[pre].is_shallow:
            response = Response()  # no later layer needs its signal, and it should start unsure
        fan_in = max(min(block.rows, SPARSE_FAN_IN), 1) if response.is_shallow else 1
        kinds.append("sparse" if response.is_shallow else "scaled")
        coeffs.append(factor * response.gain / math.sqrt(fan_in * len(model.sources[post])))
    return options | {"init_type": kinds, "coeff": coeffs}


def _loop_options(
    model: Model, responses: Sequence[Response], options: dict[str, Any]
) -> dict[str, Any]:
    layers = [layer for layer, _ in model.loops for _ in model.parts[layer, layer]]
    coeffs = one_each("coeff", options.get("coeff", _RADIUS), len(layers))
    # Not the gain of a ReLU, with which a disturbance could grow without bound.
    gains = [1 if isinstance(model.activations[i], ReLU) else responses[i].gain for i in layers]
    return options | {
        "init_type": "orthogonal",
        "coeff": [c * g for c, g in zip(coeffs, gains, strict=True)],
    }


def _switch_on_outputs(model: Model, weights: np.ndarray) -> None:
    """An output that a ReLU cuts off has no gradient, and no other unit can stand in for it."""
    last = model.last
    if isinstance(model.activations[last], ReLU):
        blocks = [block for pre in model.sources[last] for block in model.parts[pre, last]]
        for block in blocks:
            block.whole(weights)[...] *= _OUTPUT_SHRINK
            block.bias(weights)[...] += _OUTPUT_BIAS / len(blocks)


def _centre(model: Model, weights: np.ndarray, connection: Connection, rest: float) -> None:
    """Let the biases cancel what a connection carries while its source is at rest."""
    pre, post = connection
    if not rest or model.layers[post].keeps_units:
        return
    for index, block in enumerate(model.parts[connection]):
        carried = rest * block.matrix(weights).sum(axis=0)
        if pre != post:
            block.bias(weights)[...] -= carried
        elif model.sources[post]:  # a loop's own bias only stands in for it at the first step
            block.bias(weights)[...] += carried
            model.parts[model.sources[post][0], post][index].bias(weights)[...] -= carried
