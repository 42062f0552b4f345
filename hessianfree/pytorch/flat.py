"""Several tensors, seen as one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor


def joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """All entries as a vector of the type and device of `like`. A complex number is two."""
    parts = [
        (torch.stack([t.real, t.imag], -1) if t.is_complex() else t).reshape(-1).to(like)
        for t in tensors
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def parted(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `joined` for real tensors, with the shapes and types of `tensors`."""
    parts = vector.split([tensor.numel() for tensor in tensors])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def pulled_back(
    output: Tensor,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None,
    like: Tensor,
    differentiable: bool = False,
) -> Tensor:
    """One backward pass as a vector, with zeros for inputs that `output` does not depend on."""
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if output.requires_grad:
        gradients = torch.autograd.grad(
            output,
            inputs,
            None if cotangent is None else cotangent.to(output),
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
    pairs = zip(gradients, inputs, strict=True)
    with torch.set_grad_enabled(differentiable):
        return joined([torch.zeros_like(x) if s is None else s.to_dense() for s, x in pairs], like)
