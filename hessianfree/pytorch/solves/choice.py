"""Settling what the settings leave open: which solve suits a problem."""

import math
from functools import partial

import numpy as np
import torch

from hessianfree.objective.sizes import Capabilities, Sizes
from hessianfree.optimizers.choice import Choice
from hessianfree.optimizers.preconditioners import exact
from hessianfree.optimizers.tuning import CHOICE
from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.problem import Problem, WholeProblem
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.settings import Settings
from hessianfree.pytorch.solves import kfac

# The size of the data set that changing batches are taken to come from.
_MANY = 2**62


def sizes_of(problem: WholeProblem, linear: WholeLinearization, last_loss: float | None) -> Sizes:
    """A loss that is not the one that the last step left shows that the batch has changed."""
    loss, tolerance = problem.loss, torch.finfo(problem.returned.dtype).eps ** 0.5
    is_same = last_loss is None or math.isclose(loss, last_loss, rel_tol=tolerance)
    return Sizes(
        weights=linear.size,
        units=0,
        examples=problem.count if is_same else _MANY,
        batch=problem.count,
        steps=1,
        residuals=math.ceil(linear.residuals / problem.count),
        remembers=False,
        can=Capabilities.none(),
        has_kinks=problem.has_kinks,
    )


def choose(settings: Settings, sizes: Sizes, linear: WholeLinearization) -> Choice:
    """The preconditioner, and how many iterations go with it."""
    name, iterations = settings.preconditioner, settings.CG_iter
    if name == "auto":
        name = _automatic(linear, sizes.is_full_batch)
    if name == "exact":
        exact.require_room(
            linear.size, max(linear.residuals, linear.side), np.dtype(np.float64), "batch"
        )
    short = CHOICE.full_batch_iterations  # on any batch, for its factors cost as much
    most = {"exact": 1, "sketch": tuning.SOLVES.sketch_iterations, "kronecker": short}
    return Choice(name, min(iterations, most.get(name or "", iterations)), sizes.batch)


def suits_whitening(choice: Choice, sizes: Sizes, problem: WholeProblem) -> bool:
    """Whether whitened steps would do better than an automatic choice, if batches keep changing."""
    if sizes.is_full_batch or choice.preconditioner not in ("kronecker", "diagonal"):
        return False
    return 2 * sum(p.numel() for p in problem.parameters if p.ndim > 1) >= sizes.weights


def choose_for_hessian(settings: Settings, sizes: Sizes) -> Choice:
    """As `choose`, for a loss without a split. Its Hessian is formed, or else only scaled."""
    name = settings.preconditioner
    if name == "exact":
        exact.require_room(sizes.weights, sizes.weights, np.dtype(np.float64), "batch")
    if name == "exact" or (name == "auto" and sizes.weights <= tuning.SOLVES.exact_side):
        return Choice("exact", 1, sizes.batch)
    return Choice(name and "diagonal", settings.CG_iter, sizes.batch)


def _automatic(linear: WholeLinearization, is_full_batch: bool) -> str:
    tuned, side, is_small = tuning.SOLVES, linear.side, linear.may_be_stored
    if not is_full_batch and linear.any(_is_relu_net):  # it fits data, and never to many digits
        return "kronecker"
    if linear.any(partial(_asks_for_precision, is_full_batch=is_full_batch)):
        if linear.has_factors:
            return "exact" if side <= tuned.precise_side else "sketch"
        if side <= tuned.precise_general_side and is_small:
            return "exact"
    # With fewer residuals than weights an exact step fits them all, so they must be all there are.
    is_safe = linear.size <= linear.residuals or (is_small and is_full_batch)
    if side <= tuned.exact_side and is_safe:
        return "exact"
    return "kronecker" if linear.any(lambda part: kfac.has_layers(part.problem)) else "diagonal"


def _asks_for_precision(linear: Linearization, is_full_batch: bool) -> bool:
    """Float64 and bare residuals are taken to. A closure's squares may be any regression's."""
    problem = linear.problem
    if linear.dtype == torch.float64 or (linear.is_sum_of_squares and problem.start.whole is None):
        return True
    is_cheap = is_full_batch and linear.size <= tuning.SOLVES.precise_general_side
    return linear.is_sum_of_squares and (is_cheap or _holds_derivatives(problem))


def _is_relu_net(linear: Linearization) -> bool:
    problem = linear.problem
    has_relu = any("Relu" in kind.__name__ for kind in set(problem.graph.kinds))
    return has_relu and kfac.has_layers(problem) and not _holds_derivatives(problem)


def _holds_derivatives(problem: Problem) -> bool:
    """Whether the outputs seem to be made of derivatives by the inputs, as an equation's are."""
    graph, known = problem.graph, set(problem.parameters)
    leaves = (graph.nodes[number].variable for number in graph.leaves.values())
    has_inputs = any(x not in known and not isinstance(x, torch.nn.Parameter) for x in leaves)
    return has_inputs or any("BackwardBackward" in kind.__name__ for kind in set(graph.kinds))
