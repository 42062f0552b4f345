"""Several tensors, seen as one vector."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor


class Packed:
    """A `vector`, and its `parts` in the real shapes of some tensors. It starts as zeros.

    One operation on the vector costs the host far less than one on each part.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        lengths = [length(tensor) for tensor in tensors]
        self.vector = real(widest(tensors).detach()).new_zeros(sum(lengths))
        pairs = zip(self.vector.split(lengths), tensors, strict=True)
        self.parts = [part.view(real(tensor.detach()).shape) for part, tensor in pairs]

    def covering(self, indices: Collection[int]) -> list[Tensor]:
        """Tensors that hold just these parts."""
        is_all = len(indices) == len(self.parts)
        return [self.vector] if is_all else [self.parts[index] for index in indices]


def joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """All entries as a vector of the type and device of `like`. A complex number is two."""
    parts = [_entries(tensor, like) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def real(tensor: Tensor) -> Tensor:
    """A view in which a complex number is two."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widest(tensors: Sequence[Tensor]) -> Tensor:
    """One whose real numbers have the most digits."""
    return max(tensors, key=lambda tensor: tensor.dtype.to_real().itemsize)


def length(tensor: Tensor) -> int:
    """How many entries of a vector it takes."""
    return tensor.numel() * (1 + tensor.is_complex())


def parted(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A vector in the shapes of the `tensors` that it joins. The real ones are views."""
    parts = vector.split_with_sizes([length(tensor) for tensor in tensors])
    return [
        (torch.complex(part[::2], part[1::2]) if tensor.is_complex() else part).view_as(tensor)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def pulled_back(
    output: Any,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None,
    like: Tensor,
    differentiable: bool = False,
) -> Tensor:
    """One backward pass as a vector, with zeros for inputs that `output` does not depend on.

    That is a tensor, or its ``GradientEdge``.
    """
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if not isinstance(output, Tensor) or output.requires_grad:
        gradients = torch.autograd.grad(
            [output],
            inputs,
            [cotangent],
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
    with torch.set_grad_enabled(differentiable):
        return joined_gradients(gradients, inputs, like)


def joined_gradients(
    gradients: Sequence[Tensor | None], inputs: Sequence[Tensor], like: Tensor
) -> Tensor:
    """As `joined`, with zeros for None."""
    pairs = zip(gradients, inputs, strict=True)
    return joined([torch.zeros_like(x) if found is None else found for found, x in pairs], like)


def _entries(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.layout != torch.strided:  # under vmap, even a call that does nothing is slow
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.stack([tensor.real, tensor.imag], -1)
    return tensor.flatten().to(like)
