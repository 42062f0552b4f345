"""Each kind of layer as a module, with a copy of its weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module

from hessianfree import nn
from hessianfree.backend.state_space import ROUNDNESS
from hessianfree.nn.model import Model
from hessianfree.nn.shapes import Shape
from hessianfree.nonlinearities.stateful import is_plain_continuous, memoryless_part
from hessianfree.pytorch.export import modules, sequences
from hessianfree.pytorch.export.activations import activation_module
from hessianfree.pytorch.weights import affine, mixed_scale
from hessianfree.pytorch.weights.modules import built

#: A matrix and a bias.
Weights = tuple[np.ndarray, np.ndarray]


class _Place(NamedTuple):
    """A layer in its net."""

    layer: Any
    shape: Shape
    #: The shape of each source, and the blocks that lead from it.
    sources: Sequence[Shape]
    links: Sequence[Sequence[Weights]]
    loops: Sequence[Weights]
    dtype: np.dtype
    #: Of its nonlinearity, without any state.
    activation: Module


def layer_module(model: Model, index: int, weights: np.ndarray) -> Module:
    """A module that takes the layer's source, or a list if it has several."""
    layer, shape, sources = model.layers[index], model.shapes[index], model.sources[index]
    kind = library_class(layer)
    activation = activation_module(
        memoryless_part(layer.activation), weights.dtype, bool(shape.image)
    )
    if kind not in _BUILDERS:
        raise TypeError(
            f"layer {index}, {layer!r}, is a class of your own, which cannot become a module"
        )
    if activation is None:
        raise TypeError(
            f"layer {index}, {layer!r}, has a nonlinearity of your own, whose NumPy code cannot "
            "become a module. One that is written as an hf.nl.Formula can"
        )
    links = [model.weights_of((pre, index), weights) for pre in sources]
    given = [model.shapes[pre] for pre in sources or [0]]
    loops = model.weights_of((index, index), weights)
    place = _Place(layer, shape, given, links, loops, weights.dtype, activation)
    return chained(*(_activated(place) if index == 0 else _BUILDERS[kind](place)))


def library_class(thing: object) -> type:
    """The nearest class that does more than construct: a subclass may just fill in arguments."""
    return next(
        kind
        for kind in type(thing).__mro__
        if kind in _BUILDERS or any(not name.startswith(("__", "_abc")) for name in vars(kind))
    )


def chained(*stages: Module) -> torch.nn.Sequential:
    """One after another, without those that do nothing."""
    return torch.nn.Sequential(*(x for x in stages if not isinstance(x, torch.nn.Identity)))


def _dense(place: _Place) -> list[Module]:
    if not place.links:
        zeros = modules.Zeros(place.layer.size)
        return [_flat(place.sources[0]), zeros, *_activated(place)]
    drives = [
        [_flat(source), _linear(*blocks[0])]
        for source, blocks in zip(place.sources, place.links, strict=True)
    ]
    return [*_summed(drives), *_activated(place)]


def _convolution(place: _Place) -> list[Module]:
    drives = [[affine.to_module(place.layer, [blocks], ())] for blocks in place.links]
    return [*_summed(drives), *_activated(place)]


def _mixed_scale(place: _Place) -> list[Module]:
    convolutions = mixed_scale.to_module(place.layer, place.links, ())
    return [modules.MixedScaleDense(convolutions), *_activated(place)]


def _pool(place: _Place) -> list[Module]:
    layer, (down, across) = place.layer, place.layer.padding
    kind, edge = (
        (torch.nn.MaxPool2d, -math.inf)
        if isinstance(layer, nn.MaxPool)
        else (torch.nn.AvgPool2d, 0)
    )
    # PyTorch's own padding may be at most half the window.
    if 2 * down <= layer.size[0] and 2 * across <= layer.size[1]:
        return [kind(layer.size, layer.stride, layer.padding)]
    padding = torch.nn.ConstantPad2d((across, across, down, down), edge)
    return [padding, kind(layer.size, layer.stride)]


def _normalization(place: _Place) -> list[Module]:
    shape = place.shape
    return [modules.LRN(place.layer._response, shape.width, 1 if shape.image else -1)]


def _recurrent(place: _Place) -> list[Module]:
    count = 1 + place.layer.bidirectional
    ways = [[_drive(place, way), *_through_time(place, way)] for way in range(count)]
    if len(ways) == 1:
        return [_joined(place), *ways[0]]
    return [_joined(place), sequences.Bidirectional(*(chained(*way) for way in ways))]


def _through_time(place: _Place, way: int) -> list[Module]:
    if isinstance(place.layer, nn.Recurrent):
        return _activated(place, way)
    cell = sequences.LSTM if isinstance(place.layer, nn.LSTM) else sequences.GRU
    start = _parameter(place.loops[1][1]) if place.layer.learn_start else None
    return [cell(_linear(*place.loops[way]), start)]


def _state_space(place: _Place) -> list[Module]:
    layer, (from_state, from_hidden, (_, start)) = place.layer, place.loops
    hidden, results = None, len(from_hidden[1])
    if not layer.hidden:
        from_state = from_state[0], from_state[1] + from_hidden[1]
    elif layer.hidden_activation == "tanh":
        hidden = chained(torch.nn.Tanh(), _linear(*from_hidden))
    else:
        roundness = torch.tensor(np.asarray(ROUNDNESS, place.dtype))
        hidden = chained(modules.SoftAbs(roundness=roundness), _linear(*from_hidden))
    system = sequences.StateSpace(_linear(*from_state), hidden, _parameter(start), results)
    return [_joined(place), _drive(place, 0), system]


def _activated(place: _Place, way: int = 0) -> list[Module]:
    """The nonlinearity, with its state and the layer's connection to itself, if there are such."""
    if not place.layer.remembers:
        return [place.activation]
    matrix, start = map(_parameter, place.loops[way]) if place.loops else (None, None)
    rate = None
    if is_plain_continuous(nonlinearity := place.layer.activation):
        rate = torch.tensor(np.ravel(nonlinearity.coeff).astype(place.dtype))
    return [sequences.Recurrence(place.activation, matrix, start, rate)]


def _drive(place: _Place, way: int) -> Module:
    """What one direction of a recurrent layer gets from its sources, which are side by side."""
    if not place.links:
        return modules.Zeros(place.layer.size)
    matrices, biases = zip(*(blocks[way] for blocks in place.links), strict=True)
    if getattr(place.layer, "skip_input", False):
        return modules.SkipInput(_parameter(np.sum(biases, 0)), place.layer.size)
    return _linear(np.vstack(matrices), np.sum(biases, 0))


def _joined(place: _Place) -> Module:
    return modules.SideBySide() if len(place.sources) > 1 else torch.nn.Identity()


def _summed(drives: list[list[Module]]) -> list[Module]:
    return drives[0] if len(drives) == 1 else [modules.Sum(chained(*each) for each in drives)]


def _flat(source: Shape) -> Module:
    return torch.nn.Flatten() if source.image else torch.nn.Identity()


def _linear(matrix: np.ndarray, bias: np.ndarray) -> Any:
    sizes = {"in_features": len(matrix), "out_features": len(bias)}
    return built(torch.nn.Linear, sizes, matrix.T, bias)


def _parameter(values: np.ndarray) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(values.copy()))


_BUILDERS: dict[type, Callable[[_Place], list[Module]]] = {
    nn.Input: _activated,
    nn.Dense: _dense,
    nn.Conv: _convolution,
    nn.MixedScaleDense: _mixed_scale,
    nn.MaxPool: _pool,
    nn.AvgPool: _pool,
    nn.LRN: _normalization,
    nn.Dropout: lambda place: [torch.nn.Dropout(place.layer.p)],
    nn.Recurrent: _recurrent,
    nn.LSTM: _recurrent,
    nn.GRU: _recurrent,
    nn.StateSpace: _state_space,
}
