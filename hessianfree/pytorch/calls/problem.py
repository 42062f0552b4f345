"""A user's callables, as a function of one vector of weights."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hessianfree.pytorch.calls.backward import scalar
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.graph_checks import require_fresh, require_recorded
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.calls.split import Split
from hessianfree.pytorch.calls.trace import Trace
from hessianfree.pytorch.flat import joined, parted, pulled_back, widest

# Sums in another order, even at low precision, differ by less than this share. In float64 it is
# smaller, for two sets of quasi-random points may well give losses that close.
_REPEATABLE, _REPEATABLE_IN_FLOAT64 = 1e-3, 1e-6

#: What computes a loss, residuals or outputs; and for outputs, what computes their loss.
Callables = tuple[Callable[[], Any], Callable[..., Tensor] | None]


class Evaluation:
    """One call of both callables, with the graph cut between them.

    Attributes
    ----------
    outputs : list of Tensor
        Those that have derivatives.
    leaves : list of Tensor
        What stands for them in the graph of the loss.
    loss : Tensor
    whole : Tensor or None
        A closure's own loss, in which the others have been found. There may be no outputs then.
    """

    def __init__(self, forward: Callable[[], Any], loss: Callable[..., Tensor] | None) -> None:
        self.whole: Tensor | None = None
        if isinstance(returned := forward(), Split):
            self.outputs, self.leaves, self.loss, self.is_sum_of_squares, self.whole = returned
        else:
            self._apply(loss, returned)
        self.shapes = [output.shape for output in self.outputs]

    @property
    def roots(self) -> list[Tensor]:
        """The tensors behind which is all that the user's code has computed."""
        found = [*self.outputs, self.loss] if self.whole is None else [self.whole]
        return [tensor for tensor in found if tensor.requires_grad]

    def _apply(self, loss: Callable[..., Tensor] | None, returned: Any) -> None:
        results, structure = (
            ([returned], None) if type(returned) is Tensor else tree_flatten(returned)
        )
        tensors = tensors_among(results, allows_others=loss is not None)
        self.outputs = [tensor for tensor in tensors if tensor.requires_grad]
        self.leaves, self.is_sum_of_squares = [], loss is None
        if loss is None:
            self.loss = half_sum_of_squares([tensor.detach() for tensor in tensors])
        else:
            cut = [self._cut(result) for result in results]
            self.loss = scalar(
                call_loss(loss, tree_unflatten(cut, structure) if structure else cut[0])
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


class WholeProblem:
    """One step's function. Between its calls, the parameters have the values that they came with.

    Attributes
    ----------
    parameters : list of Tensor
        Those that the loss depends on.
    weights : Tensor
        Their values.
    loss : float
    returned : Tensor
        That, as a step returns it.
    count : int
        The examples, which are taken to be the rows of the longest output.
    has_split : bool
        Whether there are outputs. If not, the curvature is the true Hessian.
    has_kinks : bool
        Whether the loss may not be smooth.
    """

    parameters: list[Tensor]
    loss: float
    returned: Tensor
    count: int
    has_split: bool
    has_kinks: bool

    def require_finite(self, vector: Tensor, name: str) -> None:
        """Refuse a derivative that is not finite, and say at which parameter."""
        if not math.isfinite(vector.sum()) and not vector.isfinite().all():
            parts = parted(vector.isfinite().to(vector.dtype), self.parameters)
            shape = next(tuple(part.shape) for part in parts if not part.all())
            raise ValueError(
                f"the {name} is not finite, although the loss is, for a parameter of shape {shape}"
            )

    def move_to(self, weights: Tensor) -> None:
        """Change the parameters for good."""
        try:
            self._write(parted(weights, self.parameters))
        except BaseException:
            self._write(self._values)
            raise
        torch.autograd.graph.increment_version(self.parameters)

    def _take_weights(self) -> None:
        self._storages = [p.data for p in self.parameters]
        self.weights = joined(self._storages, widest(self._storages).real).clone()
        self._values = parted(self.weights, self.parameters)

    @contextmanager
    def _at(self, weights: Tensor) -> Iterator[None]:
        try:
            self._write(parted(weights, self.parameters))
            yield
        finally:
            self._write(self._values)

    def _write(self, parts: Sequence[Tensor]) -> None:
        # Autograd does not see this, and so keeps the graph of `start`, which shares the memory.
        torch._foreach_copy_(self._storages, list(parts))
        torch.clear_autocast_cache()


class Problem(WholeProblem):
    """That of a batch in one piece, or of one part of a batch.

    Attributes
    ----------
    start : Evaluation
    direct : list of Tensor
        The parameters that the second callable reads itself, as a penalty does, and without a split
        all. They count as outputs.
    graph : Graph
        That of the outputs, and then of `direct`.
    is_pure : bool
        Whether a call draws no random numbers and changes no buffer.
    """

    def __init__(
        self,
        candidates: Sequence[Tensor],
        forward: Callable[[], Any],
        loss: Callable[..., Tensor] | None,
        replay: Replay,
        trace: Trace | None = None,
        keeps_unused: bool = False,
    ) -> None:
        self._callables, self._replay, self._is_fresh = (forward, loss), replay, False
        with replay.first():
            self.start = start = Evaluation(
                partial(trace.call, forward) if trace else forward, loss
            )
        self.is_pure, self.returned = replay.is_pure, start.loss.detach()
        self.graph, self.loss = Graph(start.outputs), start.loss.item()
        in_loss = Graph([start.loss] if start.loss.requires_grad else [])
        self.has_split = bool(start.outputs)
        require_recorded(start.roots, replay.unrecorded, candidates)
        if start.outputs and not any(output.numel() for output in start.outputs):
            raise ValueError("the outputs are empty: the batch has no rows")
        reached = in_loss.leaves if loss is None and not self.has_split else self.graph.leaves
        if not any(id(p) in reached for p in candidates):
            raise ValueError(
                "the outputs do not depend on the optimizer's parameters: compute them from those "
                "inside the callable, without detach() or no_grad(), and give "
                "torch.autograd.grad create_graph=True"
            )
        if not math.isfinite(self.loss):
            is_loss_at_fault = all(output.isfinite().all() for output in start.outputs)
            blame = f", and the outputs are {'finite' if is_loss_at_fault else 'not all finite'}"
            raise ValueError(
                f"the loss is not finite at the current parameters: it is {self.loss}"
                + (blame if self.has_split else "")
            )
        behind_loss = in_loss.leaves
        self.has_kinks = self.has_split and (in_loss.has_kinks or self.graph.has_kinks)
        if loss is not None and not any(id(leaf) in behind_loss for leaf in start.leaves):
            raise ValueError(
                "the loss does not depend on the outputs: compute it from its argument, with "
                "operations that have derivatives"
            )
        used = self.graph.leaves | behind_loss
        self.parameters = [p for p in candidates if keeps_unused or id(p) in used]
        self.direct = [p for p in candidates if id(p) in behind_loss]
        rows = (shape[0] for shape in start.shapes if shape)
        self.count = max([1, *rows]) if self.has_split else in_loss.rows()
        if self.direct:
            self.graph = Graph([*start.outputs, *self.direct])
        self._take_weights()

    def evaluate(self, weights: Tensor, read: Callable[[Evaluation], Any]) -> Any:
        """What `read` makes of an evaluation at other weights."""
        with self._at(weights):
            with self._replay.again():
                trial = Evaluation(*self._callables)
            if not self._is_fresh:  # one trial is enough
                require_fresh(self.start.roots, trial.roots, self.parameters)
                self._is_fresh = True
            return read(trial)

    def require_repeatable(self) -> None:
        """Warn of a function that differs from call to call, in spite of the replay."""
        first = self.loss
        again = self.evaluate(self.weights, lambda trial: trial.loss.item())
        share = _REPEATABLE_IN_FLOAT64 if self.weights.dtype == torch.float64 else _REPEATABLE
        if not math.isclose(first, again, rel_tol=share):
            warnings.warn(
                f"the loss was {first:.7g} and then {again:.7g} at the same parameters, so steps "
                "cannot be judged: choose the batch outside the callables",
                RuntimeWarning,
                stacklevel=9,
            )


def tensors_among(results: Sequence[Any], allows_others: bool) -> list[Tensor]:
    """Those that a callable has returned, or an error."""
    strays = [result for result in results if not isinstance(result, Tensor)]
    if len(strays) == len(results) or (strays and not allows_others):
        raise TypeError(
            "the callable must return the loss, a tensor or a tuple of tensors, not "
            + (type(strays[0]).__name__ if strays else "an empty one")
        )
    return [result for result in results if isinstance(result, Tensor)]


def half_sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The loss of bare residuals."""
    dtype = reduce(torch.promote_types, (each.dtype.to_real() for each in tensors), torch.float32)
    like = tensors[0] if tensors[0].dtype == dtype else tensors[0].new_empty(0, dtype=dtype)
    return joined(tensors, like).square().sum() / 2


def call_loss(loss: Callable[..., Tensor], outputs: Any) -> Any:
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
