"""A forward and a backward pass through a user's callables: all that a whitened step takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hessianfree.pytorch.calls.backward import Backward, scalar
from hessianfree.pytorch.calls.closure import loss_among
from hessianfree.pytorch.calls.graph_checks import require_fresh, require_recorded
from hessianfree.pytorch.calls.problem import (
    Callables,
    call_loss,
    half_sum_of_squares,
    tensors_among,
)
from hessianfree.pytorch.calls.replay import Replay

#: A loss, and its gradient by each parameter, or None if it does not depend on that.
Slopes = tuple[Tensor, Sequence[Tensor | None]]


class Gradients:
    """Watching a call slows it, so it watches only until it knows what a closure's results mean.

    Attributes
    ----------
    must_watch : bool
        Whether a closure has returned another number than the loss whose gradient it leaves.
    """

    def __init__(self) -> None:
        self.must_watch = False
        self._earlier: dict[int, Tensor] = {}

    def of(
        self, number: int, callables: Callables, parameters: Sequence[Tensor], is_early: bool
    ) -> Slopes:
        """Those of a part of a batch. The graphs of early steps are checked."""
        earlier = self._earlier.pop(number, None)
        with torch.enable_grad():
            if not (is_early or self.must_watch) and (found := _unwatched(*callables, parameters)):
                return found
            replay = Replay(parameters[0].device)
            with torch.compiler.set_stance("force_eager"), replay.first():
                loss, left = self._watched(*callables, parameters)
        if is_early and loss.requires_grad:
            require_recorded([loss], replay.unrecorded, parameters)
            if earlier is not None:
                require_fresh([earlier], [loss], parameters)
            self._earlier[number] = loss
        if left:  # as an unwatched call would give them, which may be clipped
            return loss.detach(), [left.get(parameter) for parameter in parameters]
        return _differentiated(loss, parameters)

    def _watched(
        self,
        forward: Callable[[], Any],
        loss: Callable[..., Tensor] | None,
        parameters: Sequence[Tensor],
    ) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """The loss that other steps would lower, and its gradients if a closure has read them."""
        backward = Backward(parameters)
        with _taking_grad(parameters) as strays, backward if loss is None else nullcontext():
            returned = forward()
        if (total := backward.take()) is None:
            self.must_watch |= bool(strays)
            return _loss_of(returned, loss), {}
        reported = _reported(returned)
        is_true = reported is not None and math.isclose(reported, total.item(), rel_tol=1e-6)
        self.must_watch |= bool(strays) or not is_true
        found = loss_among(returned, total)
        assert found is not None
        return found, {} if self.must_watch else backward.left


def _unwatched(
    forward: Callable[[], Any], loss: Callable[..., Tensor] | None, parameters: Sequence[Tensor]
) -> Slopes | None:
    """A closure's own ``grad`` is taken. None if it does not say of what loss that is."""
    with _taking_grad(parameters) as written:
        returned = forward()
    if loss is not None or not written:
        return _differentiated(_loss_of(returned, loss), parameters)
    reported = _reported(returned)
    return None if reported is None else (reported.to(parameters[0].device), written)


@contextmanager
def _taking_grad(parameters: Sequence[Tensor]) -> Iterator[list[Tensor | None]]:
    """If the code inside writes any ``grad``, all are moved to the list afterwards."""
    stamps = [(p.grad, 0 if p.grad is None else p.grad._version) for p in parameters]
    taken: list[Tensor | None] = []
    try:
        yield taken
    finally:
        left = [parameter.grad for parameter in parameters]
        if any(map(_is_new, left, stamps)):
            taken += left
            for parameter in parameters:
                parameter.grad = None


def _is_new(gradient: Tensor | None, stamp: tuple[Tensor | None, int]) -> bool:
    return gradient is not None and (gradient is not stamp[0] or gradient._version != stamp[1])


def _differentiated(loss: Tensor, parameters: Sequence[Tensor]) -> Slopes:
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            return loss.detach(), gradients
    raise ValueError(
        "the loss does not depend on the optimizer's parameters: compute it from those inside the "
        "callable, without detach() or no_grad()"
    )


def _loss_of(returned: Any, loss: Callable[..., Tensor] | None) -> Tensor:
    """Without a second callable, a lone tensor without axes is a loss, and others are residuals."""
    if loss is not None:  # which may write to its argument
        return scalar(call_loss(loss, tree_map_only(Tensor, Tensor.clone, returned)))
    if (lone := loss_among(returned, None)) is not None:
        return lone
    return half_sum_of_squares(tensors_among(tree_leaves(returned), allows_others=False))


def _reported(returned: Any) -> Tensor | None:
    """The number that a closure returns after its own backward pass, if it does."""
    if isinstance(returned, float):
        return torch.tensor(returned, dtype=torch.float64)
    is_lone = isinstance(returned, Tensor) and returned.numel() == 1
    return returned.detach().reshape(()) if is_lone else None
