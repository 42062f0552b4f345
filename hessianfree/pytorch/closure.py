"""A closure as ``torch.optim.LBFGS`` takes it, which may call ``backward`` and returns the loss."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hessianfree.pytorch.flat import joined
from hessianfree.pytorch.graph import operation_of
from hessianfree.pytorch.split import Split, Verdicts, is_sound
from hessianfree.pytorch.terms import NotConvexError, Terms

_SIGNATURES = {each: inspect.signature(each) for each in (Tensor.backward, torch.autograd.backward)}
_READ_GRAD: Any = Tensor.grad.__get__  # type: ignore[union-attr]


class Closure:
    """A step's only callable. A call gives the `Split` of its loss, or else its residuals."""

    def __init__(
        self, function: Callable[[], Any], parameters: Sequence[Tensor], verdicts: Verdicts
    ) -> None:
        self._function, self._parameters, self._verdicts = function, parameters, verdicts
        self._is_first = self._calls_backward = self._may_split = True

    def __call__(self) -> Any:
        backward, is_first = _Backward(self._parameters, self._is_first), self._is_first
        with backward if self._calls_backward else nullcontext():
            returned = self._function()
        if is_first:
            self._is_first, self._calls_backward = False, backward.is_called
        if (loss := _loss_among(returned, backward.total)) is None:
            return returned
        terms = None
        with torch._C.DisableTorchFunction(), suppress(NotConvexError):
            if self._may_split and loss.requires_grad:
                terms = Terms(loss, self._parameters)
                if is_first and not is_sound(terms, loss, self._parameters, self._verdicts):
                    terms = None
        if is_first:
            self._may_split = terms is not None
        return Split.of(loss, terms)


class _Backward(TorchFunctionMode):
    """Sums the losses that ``backward`` is called on. The pass waits until ``grad`` is read."""

    def __init__(self, parameters: Sequence[Tensor], checks: bool) -> None:
        super().__init__()
        self.total: Tensor | None = None
        self.is_called = False
        self._parameters, self._checks = parameters, checks
        self._owed: list[Tensor] = []
        self._written: Tensor | None = None

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._written is None:
            return
        left = self._gradient()
        for parameter in self._parameters:
            parameter.grad = None
        if self._checks and error[0] is None and not _are_parallel(self._written, left):
            raise ValueError(
                "the closure changes the gradients after backward(), but a step follows the loss "
                "alone: put a penalty in the loss, freeze with requires_grad, and do not clip"
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            self.is_called = True
            tensors, factors, _, keeps_graph, *_, inputs = _arguments(func, args, kwargs)
            wanted = {id(x) for x in tree_leaves(self._parameters if inputs is None else inputs)}
            if keeps_graph or wanted.isdisjoint(map(id, self._parameters)):  # part of the loss
                return torch.autograd.backward(tensors, factors, True, keeps_graph, inputs=inputs)
            return self._defer(tree_leaves(tensors), factors, wanted)
        if self._owed and func == _READ_GRAD:
            torch.autograd.backward(self._owed, retain_graph=True)
            self._owed, self._written = [], self._gradient()
        return func(*args, **kwargs)

    def _defer(self, tensors: list[Tensor], factors: Any, wanted: set[int]) -> None:
        if self._checks and self.total is None:
            self._require_plain(wanted)
        factors = [None] * len(tensors) if factors is None else tree_leaves(factors)
        with torch.enable_grad():
            for tensor, factor in zip(tensors, factors, strict=True):
                loss = scalar(tensor).clone() if factor is None else (tensor * factor).sum()
                self.total = loss if self.total is None else self.total + loss
                self._owed.append(loss)

    def _require_plain(self, wanted: set[int]) -> None:
        if not wanted.issuperset(map(id, self._parameters)):
            raise ValueError(
                "backward(inputs=...) leaves out some of the optimizer's parameters: freeze those "
                "with requires_grad"
            )
        if any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters):
            raise ValueError(
                "the parameters hold gradients from outside the closure, which a step cannot use: "
                "call zero_grad(), and give the closure the whole batch instead of accumulating"
            )

    def _gradient(self) -> Tensor:
        with torch.no_grad():
            parts = [p * 0 if p.grad is None else p.grad.to_dense() for p in self._parameters]
            return joined(parts, parts[0].new_empty(0, dtype=torch.float64)).clone()


def scalar(loss: Any) -> Tensor:
    """A loss without axes, or an error."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a scalar tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, not of shape {tuple(loss.shape)}: take its sum or mean"
        )
    if not loss.is_floating_point():
        raise TypeError(f"the loss must be a real scalar with derivatives, not of {loss.dtype}")
    return loss.reshape(()) if loss.ndim else loss


def _arguments(backward: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    (bound := _SIGNATURES[backward].bind(*args, **kwargs)).apply_defaults()
    return bound.args


def _loss_among(returned: Any, total: Tensor | None) -> Tensor | None:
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


def _are_parallel(one: Tensor, other: Tensor) -> bool:
    """Whether a gradient has at most been rescaled, as by clipping its norm."""
    sizes = one.norm().item(), other.norm().item()
    if not all(map(math.isfinite, sizes)):  # which is refused later, or comes from a GradScaler
        return True
    return bool((one * sizes[1] - other * sizes[0]).norm() <= 1e-5 * math.prod(sizes))
