"""A user's two callables, as a function of one vector of weights."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hessianfree.pytorch.flat import joined, parted, pulled_back
from hessianfree.pytorch.graph import Graph
from hessianfree.pytorch.replay import Replay
from hessianfree.pytorch.trace import Trace

# Sums in another order, even at low precision, differ by less than this share.
_REPEATABLE = 1e-3


class Evaluation:
    """One call of both callables, with the graph cut between them.

    Attributes
    ----------
    outputs : list of Tensor
        Those that have derivatives.
    leaves : list of Tensor
        What stands for them in the graph of the loss.
    loss : Tensor
    """

    def __init__(self, forward: Callable[[], Any], loss: Callable[..., Tensor] | None) -> None:
        returned = forward()
        results, structure = (
            ([returned], None) if type(returned) is Tensor else tree_flatten(returned)
        )
        tensors = [result for result in results if isinstance(result, Tensor)]
        if not tensors or (loss is None and len(tensors) < len(results)):
            strays = [result for result in results if not isinstance(result, Tensor)]
            raise TypeError(
                "the first callable must return a tensor or a tuple of tensors, not "
                + (type(strays[0]).__name__ if strays else "an empty one")
            )
        self.outputs = [tensor for tensor in tensors if tensor.requires_grad]
        self.shapes = [output.shape for output in self.outputs]
        self.is_sum_of_squares = loss is None
        self.leaves: list[Tensor] = []
        if loss is None:
            self.loss = half_sum_of_squares([tensor.detach() for tensor in tensors])
        else:
            cut = [self._cut(result) for result in results]
            self.loss = _scalar(
                _call(loss, tree_unflatten(cut, structure) if structure else cut[0])
            )

    def loss_gradient(self, direct: Sequence[Tensor], like: Tensor, differentiable: bool) -> Tensor:
        """The loss's derivative by the outputs, and by parameters that it reads directly."""
        if self.is_sum_of_squares:
            return joined([output.detach() for output in self.outputs], like)
        return pulled_back(self.loss, [*self.leaves, *direct], None, like, differentiable)

    def _cut(self, result: Any) -> Any:
        if not (isinstance(result, Tensor) and result.requires_grad):
            return result
        self.leaves.append(leaf := result.detach().requires_grad_())
        return leaf.clone()  # which the loss may write to


class Problem:
    """One step's function. Between its calls, the parameters have the values that they came with.

    Attributes
    ----------
    start : Evaluation
    parameters : list of Tensor
        Those that the loss depends on.
    direct : list of Tensor
        Those that the second callable reads itself, as a penalty does. They count as outputs.
    weights : Tensor
        The values of `parameters`.
    count : int
        The examples, which are taken to be the rows of the longest output.
    graph : Graph
        That of the outputs, and then of `direct`.
    loss : float
        That of `start`.
    is_pure : bool
        Whether a call draws no random numbers and changes no buffer.
    has_kinks : bool
        Whether the loss may not be smooth.
    """

    def __init__(
        self,
        candidates: Sequence[Tensor],
        forward: Callable[[], Any],
        loss: Callable[..., Tensor] | None,
        replay: Replay,
        trace: Trace | None = None,
    ) -> None:
        self._callables, self._replay = (forward, loss), replay
        with replay.first():
            self.start = start = Evaluation(
                partial(trace.call, forward) if trace else forward, loss
            )
        self.is_pure = replay.is_pure
        self.graph, self.loss = Graph(start.outputs), start.loss.item()
        if start.outputs and not any(output.numel() for output in start.outputs):
            raise ValueError("the outputs are empty: the batch has no rows")
        if not any(id(p) in self.graph.leaves for p in candidates):
            raise ValueError(
                "the outputs do not depend on the optimizer's parameters: compute them from those "
                "inside the first callable, without detach() or no_grad(), and give "
                "torch.autograd.grad create_graph=True"
            )
        if not math.isfinite(self.loss):
            is_loss_at_fault = all(output.isfinite().all() for output in start.outputs)
            raise ValueError(
                f"the loss is not finite at the current parameters: it is {self.loss}, and "
                f"the outputs are {'finite' if is_loss_at_fault else 'not all finite'}"
            )
        in_loss = Graph([start.loss] if start.loss.requires_grad else [])
        behind_loss, self.has_kinks = in_loss.leaves, in_loss.has_kinks or self.graph.has_kinks
        if loss is not None and not any(id(leaf) in behind_loss for leaf in start.leaves):
            raise ValueError(
                "the loss does not depend on the outputs: compute it from its argument, with "
                "operations that have derivatives"
            )
        used = self.graph.leaves | behind_loss
        self.parameters = [p for p in candidates if id(p) in used]
        self.direct = [p for p in candidates if id(p) in behind_loss]
        self.count = max(1, *(shape[0] if shape else 1 for shape in start.shapes))
        if self.direct:
            self.graph = Graph([*start.outputs, *self.direct])
        widest = max((p.real for p in self.parameters), key=lambda p: p.element_size())
        self._storages = [p.data for p in self.parameters]
        self.weights = joined(self._storages, widest).clone()
        self._parts = parted(self.weights, self.parameters)

    def evaluate(self, weights: Tensor, read: Callable[[Evaluation], Any]) -> Any:
        """What `read` makes of an evaluation at other weights."""
        try:
            self._write(parted(weights, self.parameters))
            with self._replay.again():
                trial = Evaluation(*self._callables)
            self._require_fresh(trial)
            return read(trial)
        finally:
            self._write(self._parts)

    def require_finite(self, vector: Tensor, name: str) -> None:
        """Refuse a derivative that is not finite, and say at which parameter."""
        if not math.isfinite(vector.sum()) and not vector.isfinite().all():
            parts = parted(vector.isfinite().to(vector.dtype), self.parameters)
            shape = next(tuple(part.shape) for part in parts if not part.all())
            raise ValueError(
                f"the {name} is not finite, although the loss is, for a parameter of shape {shape}"
            )

    def require_repeatable(self) -> None:
        """Warn of a function that differs from call to call, in spite of the replay."""
        first = self.loss
        again = self.evaluate(self.weights, lambda trial: trial.loss.item())
        if not math.isclose(first, again, rel_tol=_REPEATABLE):
            warnings.warn(
                f"the loss was {first:.6g} and then {again:.6g} at the same parameters, so steps "
                "cannot be judged: choose the batch outside the callables",
                RuntimeWarning,
                stacklevel=6,
            )

    def move_to(self, weights: Tensor) -> None:
        """Change the parameters for good."""
        try:
            self._write(parted(weights, self.parameters))
        except BaseException:
            self._write(self._parts)
            raise
        torch.autograd.graph.increment_version(self.parameters)

    def _write(self, parts: Sequence[Tensor]) -> None:
        # Autograd does not see this, and so keeps the graph of `start`, which shares the memory.
        torch._foreach_copy_(self._storages, list(parts))
        torch.clear_autocast_cache()

    def _require_fresh(self, trial: Evaluation) -> None:
        earlier = {id(output) for output in self.start.outputs if not output.is_leaf}
        if trial.outputs and all(id(output) in earlier for output in trial.outputs):
            raise ValueError(
                "the outputs do not depend on the parameters' present values: the first callable "
                "returned the same tensors twice, and must compute them anew"
            )


def half_sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The loss of bare residuals."""
    dtype = reduce(torch.promote_types, (tensor.real.dtype for tensor in tensors), torch.float32)
    like = tensors[0] if tensors[0].dtype == dtype else tensors[0].new_empty(0, dtype=dtype)
    return joined(tensors, like).square().sum() / 2


def _call(loss: Callable[..., Tensor], outputs: Any) -> Any:
    """A tuple is one argument, unless the function needs several."""
    if isinstance(outputs, tuple | list):
        function = loss.forward if isinstance(loss, torch.nn.Module) else loss
        try:
            inspect.signature(function).bind(outputs)
        except TypeError:
            return loss(*outputs)
        except ValueError:  # a builtin may have no signature
            pass
    return loss(outputs)


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a scalar tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, not of shape {tuple(loss.shape)}: take its sum or mean"
        )
    if not loss.is_floating_point():
        raise TypeError(f"the loss must be a real scalar with derivatives, not of {loss.dtype}")
    return loss.reshape(())
