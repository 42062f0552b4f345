"""`Dense` as ``torch.nn.Linear``, and `Conv` as ``torch.nn.Conv2d``."""

from typing import Any

import numpy as np

from hessianfree.nn import Conv, Layer
from hessianfree.pytorch.weights.modules import built, read, require_match


def to_module(layer: Layer, links: Any, loops: Any) -> Any:
    """Build the module."""
    weight, bias = _as_in_torch(layer, links)
    return built(*_twin(layer, weight), weight, bias)


def from_module(layer: Layer, module: Any, links: Any, loops: Any) -> None:
    """Read the module."""
    weight, bias = _as_in_torch(layer, links)
    require_match(repr(layer), module, *_twin(layer, weight))
    read(module, weight, bias)


def _as_in_torch(layer: Layer, links: Any) -> tuple[np.ndarray, np.ndarray]:
    """Views of the weights, with PyTorch's axes."""
    if len(links) != 1:
        raise ValueError(f"{layer!r} has {len(links)} sources, and a torch module has one")
    matrix, bias = links[0][0]
    if isinstance(layer, Conv):
        return matrix.reshape(*layer.size, -1, layer.channels).transpose(3, 2, 0, 1), bias
    return matrix.T, bias


def _twin(layer: Layer, weight: np.ndarray) -> tuple[Any, dict[str, Any]]:
    import torch

    if not isinstance(layer, Conv):
        return torch.nn.Linear, {"in_features": weight.shape[1], "out_features": len(weight)}
    return torch.nn.Conv2d, {
        "in_channels": weight.shape[1],
        "out_channels": layer.channels,
        "kernel_size": layer.size,
        "stride": layer.stride,
        "padding": layer.padding,
        "dilation": layer.dilation,
        "groups": 1,
        "padding_mode": "zeros",
    }
