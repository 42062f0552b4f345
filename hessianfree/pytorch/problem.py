"""A user's two callables, as a function of one vector of weights."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hessianfree.pytorch.flat import joined, parted, pulled_back
from hessianfree.pytorch.graph import survey
from hessianfree.pytorch.replay import Replay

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
        results, structure = tree_flatten(forward())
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
        cut = [self._cut(result) for result in results]
        if loss is None:
            self.loss = _half_sum_of_squares(cut)
        else:
            self.loss = _scalar(_call(loss, tree_unflatten(cut, structure)))

    def loss_gradient(self, direct: Sequence[Tensor], like: Tensor, differentiable: bool) -> Tensor:
        """The loss's derivative by the outputs, and by parameters that it reads directly."""
        return pulled_back(self.loss, [*self.leaves, *direct], None, like, differentiable)

    def hessian_times(
        self, loss_gradient: Tensor, direct: Sequence[Tensor], change: Tensor
    ) -> Tensor:
        """How a differentiable `loss_gradient` follows a change of the outputs."""
        return pulled_back(loss_gradient, [*self.leaves, *direct], change, loss_gradient)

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
    pass_values : int
        About how many numbers a pass allocates.
    has_kinks : bool
        Whether the loss may not be smooth.
    """

    def __init__(
        self,
        candidates: Sequence[Tensor],
        forward: Callable[[], Any],
        loss: Callable[..., Tensor] | None,
        replay: Replay,
    ) -> None:
        self._callables, self._replay = (forward, loss), replay
        with replay.first():
            self.start = start = Evaluation(forward, loss)
        behind_outputs = survey(start.outputs)
        if start.outputs and not any(output.numel() for output in start.outputs):
            raise ValueError("the outputs are empty: the batch has no rows")
        if not any(id(p) in behind_outputs.leaves for p in candidates):
            raise ValueError(
                "the outputs do not depend on the optimizer's parameters: compute them from those "
                "inside the first callable, without detach() or no_grad(), and give "
                "torch.autograd.grad create_graph=True"
            )
        if not start.loss.isfinite():
            is_loss_at_fault = all(output.isfinite().all() for output in start.outputs)
            raise ValueError(
                f"the loss is not finite at the current parameters: it is {start.loss.item()}, and "
                f"the outputs are {'finite' if is_loss_at_fault else 'not all finite'}"
            )
        in_loss = survey([] if loss is None else [start.loss])
        behind_loss, self.has_kinks = in_loss.leaves, in_loss.has_kinks or behind_outputs.has_kinks
        if loss is not None and not any(id(leaf) in behind_loss for leaf in start.leaves):
            raise ValueError(
                "the loss does not depend on the outputs: compute it from its argument, with "
                "operations that have derivatives"
            )
        used = behind_outputs.leaves | behind_loss
        self.parameters = [p for p in candidates if id(p) in used]
        self.direct = [p for p in candidates if id(p) in behind_loss]
        self.count = max(1, *(shape[0] if shape else 1 for shape in start.shapes))
        self.pass_values = behind_outputs.values
        widest = max(self.parameters, key=lambda p: p.element_size())
        self.weights = joined([p.detach() for p in self.parameters], widest).clone()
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
        if not vector.isfinite().all():
            parts = parted(vector.isfinite().to(vector.dtype), self.parameters)
            shape = next(tuple(part.shape) for part in parts if not part.all())
            raise ValueError(
                f"the {name} is not finite, although the loss is, for a parameter of shape {shape}"
            )

    def require_repeatable(self) -> None:
        """Warn of a function that differs from call to call, in spite of the replay."""
        first = self.start.loss.item()
        again = self.evaluate(self.weights, lambda trial: trial.loss.item())
        if not math.isclose(first, again, rel_tol=_REPEATABLE):
            warnings.warn(
                f"the loss was {first:.6g} and then {again:.6g} at the same parameters, so steps "
                "cannot be judged: choose the batch outside the callables",
                RuntimeWarning,
                stacklevel=5,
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
        torch._foreach_copy_([p.data for p in self.parameters], list(parts))
        torch.clear_autocast_cache()

    def _require_fresh(self, trial: Evaluation) -> None:
        earlier = {id(output) for output in self.start.outputs if not output.is_leaf}
        if trial.outputs and all(id(output) in earlier for output in trial.outputs):
            raise ValueError(
                "the outputs do not depend on the parameters' present values: the first callable "
                "returned the same tensors twice, and must compute them anew"
            )


def _half_sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.real.dtype for tensor in tensors), torch.float32)
    entries = joined(tensors, tensors[0].new_empty(0, dtype=dtype))
    return entries.square().sum() / 2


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
