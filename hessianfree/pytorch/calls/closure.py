"""A closure as ``torch.optim.LBFGS`` takes it, which may call ``backward`` and returns the loss."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch.calls.backward import Backward, scalar
from hessianfree.pytorch.calls.graph import operation_of
from hessianfree.pytorch.calls.split import Split, Verdicts, is_sound
from hessianfree.pytorch.calls.terms import NotConvexError, Terms


class Closure:
    """A step's only callable. A call gives the `Split` of its loss, or else its residuals.

    Unless it `may_reweight`, a loss whose terms only bound it from above is not split.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        parameters: Sequence[Tensor],
        verdicts: Verdicts,
        may_reweight: bool = True,
    ) -> None:
        self._function, self._parameters, self._verdicts = function, parameters, verdicts
        self._backward, self._may_reweight = Backward(parameters), may_reweight
        self._is_first = self._may_split = True

    def __call__(self) -> Any:
        backward, is_first, self._is_first = self._backward, self._is_first, False
        with backward if is_first or backward.is_called else nullcontext():
            returned = self._function()
        if (loss := loss_among(returned, backward.take())) is None:
            return returned
        terms = None
        with torch._C.DisableTorchFunction(), suppress(NotConvexError):
            if self._may_split and loss.requires_grad:
                terms = Terms(loss, self._parameters)
            if is_first and terms and not self._accepts(terms, loss):
                terms = None
        if is_first:
            self._may_split = terms is not None
        return Split.of(loss, terms)

    def _accepts(self, terms: Terms, loss: Tensor) -> bool:
        is_wanted = self._may_reweight or not terms.is_reweighted
        return is_wanted and is_sound(terms, loss, self._parameters, self._verdicts)


def loss_among(returned: Any, total: Tensor | None) -> Tensor | None:
    """Other optimizers lower what ``backward`` was called on. A closure may return just a copy."""
    is_lone = isinstance(returned, Tensor) and not returned.ndim
    if total is None:
        return scalar(returned) if is_lone else None
    return returned if is_lone and _is_scaled(total, returned) else total


def _is_scaled(total: Tensor, loss: Tensor) -> bool:
    """Whether one is just the other times a positive number, as from a ``GradScaler``."""
    node = total.grad_fn and total.grad_fn.next_functions[0][0]
    if not node or operation_of(node) != "Mul" or loss.grad_fn is None:
        return False
    operands = [each for each, _ in node.next_functions if each]
    return operands == [loss.grad_fn] and bool(total * loss > 0)
