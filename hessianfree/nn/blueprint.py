"""Turning a net's arguments ``shape``, ``layers`` and ``conns`` into a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hessianfree.nn.dense import Dense, Input, Recurrent
from hessianfree.nn.layer import Layer
from hessianfree.nonlinearities import Logistic, as_nonlinearity
from hessianfree.support import validation


def has_layer_objects(shape: Iterable[Any]) -> bool:
    """Whether `shape` is made of layer objects rather than sizes."""
    return any(isinstance(entry, Layer) for entry in shape)


def parse_layers(shape: Any, activations: Any) -> list[Layer]:
    """Return the layer objects that the arguments ``shape`` and ``layers`` stand for."""
    if not isinstance(shape, Iterable) or isinstance(shape, str):
        raise TypeError(f"shape must be a list of sizes or of layer objects, not {shape!r}")
    shape = list(shape)
    if len(shape) < 2:
        raise ValueError(f"shape must have at least an input and an output layer, not {shape!r}")
    if has_layer_objects(shape):
        return _checked_objects(shape, activations)

    sizes = [validation.whole_number(f"shape[{i}]", size, 1) for i, size in enumerate(shape)]
    if not isinstance(activations, list | tuple):
        shared = as_nonlinearity(Logistic if activations is None else activations)
        activations = ["linear", *[shared] * (len(sizes) - 1)]
    if len(activations) != len(sizes):
        raise ValueError(
            f"layers must be one nonlinearity, or one for each of the {len(sizes)} layers "
            f"(the input layer included), not {len(activations)}"
        )
    return [Input(sizes[0], activations[0]), *map(Dense, sizes[1:], activations[1:])]


def _checked_objects(shape: list[Any], activations: Any) -> list[Layer]:
    if activations is not None:
        raise ValueError("layers= cannot be given beside layer objects, which name their own")
    if not all(isinstance(entry, Layer) for entry in shape):
        raise TypeError(f"shape must be all sizes or all layer objects, not {shape!r}")
    if [index for index, layer in enumerate(shape) if isinstance(layer, Input)] != [0]:
        raise ValueError(f"shape must have nn.Input first, and nowhere else, not {shape!r}")
    return shape


def made_recurrent(layers: Sequence[Layer], rec_layers: Any) -> list[Layer]:
    """Return the layers with the chosen ones, by default the hidden ones, made recurrent."""
    if rec_layers is None:
        rec_layers = range(1, len(layers) - 1)
    if not isinstance(rec_layers, Iterable):
        raise TypeError(f"rec_layers must be a list of layer indices, not {rec_layers!r}")
    chosen = {validation.whole_number("a layer in rec_layers", each, 0) for each in rec_layers}
    if max(chosen, default=0) >= len(layers):
        raise ValueError(f"rec_layers must be among the {len(layers)} layers, not {rec_layers!r}")
    return [
        Recurrent(layer.size, layer.activation) if index in chosen else layer
        for index, layer in enumerate(layers)
    ]


def parse_conns(conns: Any, n_layers: int) -> dict[int, list[int]]:
    """Return, for every layer, the layers that it feeds. By default each feeds the next."""
    if conns is None:
        conns = {pre: [pre + 1] for pre in range(n_layers - 1)}
    if not isinstance(conns, Mapping):
        raise TypeError(f"conns must be a dict {{pre: [post, ...]}}, not {conns!r}")
    parsed: dict[int, list[int]] = {pre: [] for pre in range(n_layers)}
    for key, values in conns.items():
        pre = validation.whole_number("a layer in conns", key, 0)
        for value in values if isinstance(values, Iterable) else [values]:
            post = validation.whole_number("a layer in conns", value, 0)
            if not pre < post < n_layers:
                raise ValueError(
                    f"conns must lead from a layer to a later one of the net's {n_layers}, "
                    f"not from {pre} to {post}"
                )
            if post in parsed[pre]:
                raise ValueError(f"conns lists the connection from {pre} to {post} twice")
            parsed[pre].append(post)
    if not any(parsed.values()):
        raise ValueError("conns must hold at least one connection")
    return parsed
