"""A forward and a backward pass through a user's callables: all that a whitened step takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hessianfree.pytorch.backward import scalar
from hessianfree.pytorch.problem import call_loss, half_sum_of_squares


def loss_and_gradients(
    forward: Callable[[], Any], loss: Callable[..., Tensor] | None, parameters: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """A parameter that the loss does not depend on has None. A closure's own ``grad`` is taken."""
    earlier = [_stamp(parameter.grad) for parameter in parameters]
    with torch.enable_grad():
        try:
            returned = forward()
        finally:
            left = [parameter.grad for parameter in parameters]
            has_written = loss is None and any(map(_is_new, left, earlier))
            for parameter in parameters if has_written else ():
                parameter.grad = None
        if has_written:
            return _reported(returned), left
        value = _loss_of(returned) if loss is None else scalar(call_loss(loss, returned))
    if value.requires_grad:
        gradients = torch.autograd.grad(value, parameters, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            return value.detach(), gradients
    raise ValueError(
        "the loss does not depend on the optimizer's parameters: compute it from those inside the "
        "callable, without detach() or no_grad()"
    )


def _stamp(gradient: Tensor | None) -> tuple[Tensor | None, int]:
    return gradient, 0 if gradient is None else gradient._version


def _is_new(gradient: Tensor | None, stamp: tuple[Tensor | None, int]) -> bool:
    return gradient is not None and (gradient is not stamp[0] or gradient._version != stamp[1])


def _loss_of(returned: Any) -> Tensor:
    """A lone tensor without axes is a loss, and anything else holds residuals."""
    if isinstance(returned, Tensor) and not returned.ndim:
        return scalar(returned)
    results = tree_leaves(returned)
    if not results or not all(isinstance(result, Tensor) for result in results):
        raise TypeError(
            "the callable must return the loss, a tensor or a tuple of tensors, not "
            + type(returned).__name__
        )
    return half_sum_of_squares(results)


def _reported(returned: Any) -> Tensor:
    """The loss that a closure returns after its own backward pass; 0 if it returns none."""
    is_lone = isinstance(returned, Tensor) and returned.numel() == 1
    if is_lone or isinstance(returned, float):
        return torch.as_tensor(returned).detach().reshape(())
    return torch.zeros(())
