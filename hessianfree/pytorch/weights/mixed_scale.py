"""`MixedScaleDense` as a ``torch.nn.ModuleList``, with a ``Conv2d`` for each new channel."""

from typing import Any

import numpy as np

from hessianfree.nn import MixedScaleDense
from hessianfree.pytorch.weights.modules import built, read, require_match


def to_module(layer: MixedScaleDense, links: Any, loops: Any) -> Any:
    """Build the module."""
    import torch

    return torch.nn.ModuleList(built(torch.nn.Conv2d, *twin) for twin in _twins(layer, links))


def from_module(layer: MixedScaleDense, module: Any, links: Any, loops: Any) -> None:
    """Read the module."""
    import torch

    if not isinstance(module, torch.nn.ModuleList) or len(module) != layer.depth:
        found = type(module).__name__
        found += f" of {len(module)}" if isinstance(module, torch.nn.ModuleList) else ""
        raise ValueError(
            f"{layer!r} needs a torch.nn.ModuleList of {layer.depth} Conv2d, not a {found}"
        )
    twins = _twins(layer, links)
    for index, (member, (settings, _, _)) in enumerate(zip(module, twins, strict=True)):
        name = f"new channel {index} of {layer!r}"
        require_match(name, member, torch.nn.Conv2d, settings)
    for member, (_, weight, bias) in zip(module, twins, strict=True):
        read(member, weight, bias)


def _twins(layer: MixedScaleDense, links: Any) -> list[tuple[dict[str, Any], np.ndarray, Any]]:
    """For each ``Conv2d``, its settings, and views of its weight and bias."""
    return [
        (
            {
                "in_channels": len(matrix) // 9,
                "out_channels": 1,
                "kernel_size": (3, 3),
                "stride": (1, 1),
                "dilation": (dilation, dilation),
                "padding": (dilation, dilation),
                "padding_mode": "reflect",
            },
            matrix.reshape(1, -1, 3, 3),
            bias,
        )
        for dilation, (matrix, bias) in zip(layer.all_dilations, links[0], strict=True)
    ]
