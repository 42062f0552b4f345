"""A closure's own calls of ``backward``, which name its loss but must not free the graph."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hessianfree.pytorch.calls.graph import nodes_behind
from hessianfree.pytorch.flat import joined

_SIGNATURES = {each: inspect.signature(each) for each in (Tensor.backward, torch.autograd.backward)}
_READ_GRAD: Any = Tensor.grad.__get__  # type: ignore[union-attr]


class Backward(TorchFunctionMode):
    """Encloses each of a step's calls, and makes no pass unless someone needs ``grad``.

    That is so if the closure reads it, or if other optimizers' parameters lie behind the loss. They
    get the first call's gradients in every call.

    Attributes
    ----------
    is_called : bool
    left : dict
        The gradients as the first call has left them, if it has read any.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self._total: Tensor | None = None
        self.is_called, self._is_first = False, True
        self._parameters = parameters
        self._owed: list[Tensor] = []
        self._own: dict[Tensor, Tensor] = {}
        self._foreign: dict[Tensor, Tensor] = {}
        self.left: dict[Tensor, Tensor] = {}

    def take(self) -> Tensor | None:
        """The sum of the last call's losses, whose graph it then lets go of."""
        total, self._total, self._owed = self._total, None, []
        return total

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        is_first, self._is_first = self._is_first, False
        if is_first:
            self.left = _gradients(self._own)
        for parameter in self._own:
            parameter.grad = None
        if not is_first:
            _write(self._foreign)
        elif error[0] is None and self._total is not None:
            self._serve_others()
            _require_parallel(self._own, self.left)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward or func is torch.autograd.backward:
            (bound := _SIGNATURES[func].bind(*args, **kwargs)).apply_defaults()
            tensors, factors, _, creates_graph, *_, inputs = bound.args
            return self._backward(tree_leaves(tensors), factors, creates_graph, inputs)
        if self._owed and func == _READ_GRAD:
            self._pay(args[0])
        return func(*args, **kwargs)

    def _backward(self, tensors: list[Tensor], factors: Any, is_part: bool, inputs: Any) -> None:
        self.is_called = True
        wanted = set(self._parameters if inputs is None else tree_leaves(inputs))
        if is_part or wanted.isdisjoint(self._parameters):  # the loss is made from this derivative
            torch.autograd.backward(tensors, factors, True, is_part, inputs=inputs)
            return
        if self._is_first and self._total is None:
            self._require_plain(wanted)
        factors = [None] * len(tensors) if factors is None else tree_leaves(factors)
        with torch.enable_grad():
            for tensor, factor in zip(tensors, factors, strict=True):
                loss = scalar(tensor).clone() if factor is None else (tensor * factor).sum()
                self._total = loss if self._total is None else self._total + loss
                self._owed.append(loss)

    def _pay(self, reader: Tensor) -> None:
        owed, self._owed = self._owed, []
        if not self._is_first and (reader in self._own or reader in self._foreign):
            _write(self._own | self._foreign)
            return
        torch.autograd.backward(owed, retain_graph=True)
        self._own = _gradients(self._parameters)

    def _serve_others(self) -> None:
        assert self._total is not None
        with torch._C.DisableTorchFunction():
            own = set(self._parameters)
            leaves = (getattr(node, "variable", None) for node in nodes_behind([self._total]))
            others = [x for x in leaves if isinstance(x, torch.nn.Parameter) and x not in own]
            if others and self._owed:
                torch.autograd.backward(self._owed, retain_graph=True, inputs=others)
            self._foreign = _gradients(others)

    def _require_plain(self, wanted: set[Tensor]) -> None:
        if not wanted.issuperset(self._parameters):
            raise ValueError(
                "backward(inputs=...) leaves out some of the optimizer's parameters: freeze those "
                "with requires_grad"
            )
        if any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters):
            raise ValueError(
                "the parameters hold gradients from outside the closure, which a step cannot use: "
                "call zero_grad(), and give the closure the whole batch instead of accumulating"
            )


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


def _gradients(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {p: p.grad.detach().clone() for p in parameters if p.grad is not None}


def _write(gradients: dict[Tensor, Tensor]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient.clone()


def _require_parallel(written: dict[Tensor, Tensor], left: dict[Tensor, Tensor]) -> None:
    """A step does not depend on the gradient's length, so only clipping its norm is harmless."""
    if not written:
        return
    like = next(iter(written)).new_empty(0, dtype=torch.float64)
    before, after = (
        joined([each.get(p, 0 * written[p]) for p in written], like) for each in (written, left)
    )
    sizes = before.norm().item(), after.norm().item()
    if (before * sizes[1] - after * sizes[0]).norm() > 1e-5 * math.prod(sizes):
        raise ValueError(
            "the closure changes the gradients after backward(), but a step follows the loss "
            "alone: put a penalty in the loss, freeze with requires_grad, and do not clip"
        )
