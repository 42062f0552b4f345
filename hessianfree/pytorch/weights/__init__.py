"""Moving a layer's weights to and from the matching module of ``torch.nn``."""

from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.ffnet import FFNet
from hessianfree.pytorch.weights import affine, mixed_scale, recurrent
from hessianfree.support import extras, validation

# For each kind of layer, the module here that has its `to_module` and `from_module`.
_CONVERTERS = {
    nn.Recurrent: recurrent,
    nn.LSTM: recurrent,
    nn.GRU: recurrent,
    nn.MixedScaleDense: mixed_scale,
    nn.Dense: affine,
    nn.Conv: affine,
}


def layer_to_torch(net: FFNet, index: int) -> Any:
    """The module that matches a layer, with a copy of its weights."""
    converter, layer, links, loops = _parts(net, index, _weights_of(net))
    return converter.to_module(layer, links, loops)


def from_torch(net: FFNet, index: int, module: Any) -> None:
    """Copy the weights of a matching PyTorch module into a layer.

    Parameters
    ----------
    net : FFNet or RNNet
    index : int
    module : torch.nn.Module
        Like the one that `to_torch` gives, on any device. Missing biases count as zeros.

    Raises
    ------
    ValueError
        If the module does not match. The net is then unchanged.
    """
    weights = _weights_of(net)
    converter, layer, links, loops = _parts(net, index, weights)
    converter.from_module(layer, module, links, loops)
    validation.require_finite("with the module's weights, W", weights)
    net.W[...] = weights


def _weights_of(net: Any) -> np.ndarray:
    if not isinstance(net, FFNet):
        raise TypeError(f"only a net has layers, not a {type(net).__name__}: see its net_")
    return net.W.copy()


def _parts(net: FFNet, index: int, weights: np.ndarray) -> tuple[Any, ...]:
    """A layer's converter, the layer, and views of its matrices and biases by source and loop."""
    model = net._learner.current_model()
    if validation.whole_number("index", index, -len(model.layers)) > model.last:
        raise ValueError(
            f"index must be that of one of the {len(model.layers)} layers, not {index}"
        )
    index %= len(model.layers)
    layer = model.layers[index]
    kinds = [kind for kind in type(layer).__mro__ if kind in _CONVERTERS]
    if not kinds or not any(key[1] == index for key in model.blocks):
        raise ValueError(f"layer {index}, {layer!r}, has no weights that a torch module has")

    extras.require("torch", "moving weights")
    links = [model.weights_of((pre, index), weights) for pre in model.sources[index]]
    return _CONVERTERS[kinds[0]], layer, links, model.weights_of((index, index), weights)
