"""The objective on one batch: value, gradient and Gauss-Newton product."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.model import Model, Site
from hessianfree.objective.buffers import Batch
from hessianfree.objective.contract import Curvature, Piece
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Extent, Rollout, Rows
from hessianfree.objective.derivatives import Derived, GaussNewton, WindowedJacobian
from hessianfree.objective.forward import ForwardPass, HostForward
from hessianfree.objective.terms import Derivatives
from hessianfree.objective.truncation import Truncation, require_targets_in_windows, windows
from hessianfree.support.cache import RecentlyUsed


class Moment(NamedTuple):
    """What outdates a forward pass over the same rows."""

    weights_version: int
    #: Chooses the masks of dropout.
    draw: int
    #: The factor on the summed loss, if the rows are only a part of a batch.
    scale: float | None = None


class Lent(NamedTuple):
    """Vectors like the weights that several objectives share, each for the time of a call."""

    gradient: Array
    trial_weights: Array


class BatchObjective:
    """An `Objective` for batches of one size, whose buffers and CUDA graphs serve them all.

    Each result is computed when it is first asked for, and kept until `move_to` outdates it.
    A user's loss may change unseen, so its value and gradient are not kept. `precision` is that of
    the gradient; the forward passes go no lower than TF32.

    Attributes
    ----------
    rows : Rows or None
        The examples of the batch; after a rollout, what the plant recorded.
    """

    is_split = False
    place: tuple[int, ...] = ()

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Array,
        extent: Extent,
        keep_logits: bool,
        truncation: Truncation | None,
        precision: Precision,
        replacement: HostForward | None,
        lent: Lent | None = None,
    ) -> None:
        self.backend = backend
        self.weights = weights
        self.count = extent.count
        self.rows: Rows | None = None
        self._of_extent = lambda extent: BatchObjective(
            backend, model, weights, extent, keep_logits, truncation, precision, replacement
        )
        self._new_pass = partial(
            ForwardPass,
            *(backend, model, Batch(backend, model, extent, drops=True)),
            keep_logits=keep_logits,
            replacement=replacement,
            precision=precision,
        )
        self.forward = self._new_pass(weights, differentiate=True)
        self._trial: ForwardPass | None = None
        self._precision = precision
        if truncation is not None:
            model.require_causal("a truncation")
        self._windows = windows(extent.steps or 1, truncation)
        self._skips_steps = truncation is not None and truncation.skips_steps
        self._scale = 1 / extent.count
        self._total = backend.vector(1, np.float64)
        self._loss_gradients = Derivatives(self.forward)
        self._curvatures = Derivatives(self.forward)
        self._lent = lent
        self._gradient = lent.gradient if lent else backend.vector(model.size)

        self._jacobians: dict[tuple[Precision, frozenset[Site]], WindowedJacobian] = {}
        self._gradient_passes: dict[WindowedJacobian, Callable[[], None]] = {}
        self._both_passes: RecentlyUsed[Callable[[], None]] = RecentlyUsed(1)
        self._derived: dict[tuple[Hashable, WindowedJacobian], Any] = {}
        self._parts: RecentlyUsed[BatchObjective] = RecentlyUsed(1)

        self._moment: Moment | None = None
        self._criterion = Criterion(())
        self._value = 0.0
        self._current: set[Hashable] = set()

    def move_to(self, rows: Rows | Rollout, criterion: Criterion, moment: Moment) -> None:
        """Become the objective of these rows and this loss, at the weights as they are now."""
        if rows is not self.rows or moment != self._moment:
            new_rows = None if rows is self.rows else rows
            self.rows = None  # until the pass has succeeded
            self._current.clear()
            self._take_on(moment)
            self.forward.run(new_rows)
            self.rows, self._moment = self.forward.batch.rows, moment
        if criterion != self._criterion:
            self._current.clear()
            self._criterion = criterion

    def move_with_gradient(self, rows: Rows, criterion: Criterion, moment: Moment) -> None:
        """Like `move_to`. If it can, one replay does that and computes the gradient too."""
        if rows is self.rows or not self._is_recordable(rows, criterion):
            self.move_to(rows, criterion, moment)
            return
        self.rows, self._criterion = None, criterion  # until the passes have succeeded
        self._take_on(moment)
        self.forward.batch.choose(rows)
        self.repeat()
        self.rows, self._moment = rows, moment

    def repeat(self) -> None:
        """Both passes, on whichever rows of the same data set its `names` hold by now."""
        self._current.clear()
        self.forward.batch.forget_targets()
        self._both_passes.get(self.repeat_key(), self._record_both_passes)()
        self._current.add("gradient")

    def repeat_key(self) -> Hashable:
        """All that a replay of `repeat` freezes."""
        placement = self.forward.batch.rows.data.placement
        return id(self), placement, self._criterion.without_damping, self._scale

    @property
    def can_repeat(self) -> bool:
        """Whether its `names` are all that would differ for other rows."""
        rows = self.rows
        return bool(rows and not rows.data.starts and self._is_recordable(rows, self._criterion))

    @property
    def names(self) -> list[Array]:
        """The vectors that choose the rows, and any masks of dropout."""
        examples = self.forward.batch.examples
        return [examples.indices, *[examples.draw] * (examples.draw is not None)]

    def naming(self, indices: np.ndarray, draw: int) -> list[np.ndarray]:
        """Values for them."""
        return [indices, np.array([draw])][: len(self.names)]

    def forget_rows(self) -> None:
        """Note that its `names` are about to change."""
        self.rows = None

    def load(self, rows: Rows, criterion: Criterion, moment: Moment) -> None:
        """Like `move_to`, without the forward pass: only work at other weights may follow."""
        if rows is self.rows and moment == self._moment:
            self.move_to(rows, criterion, moment)
            return
        self.rows, self._criterion = None, criterion
        self._take_on(moment)
        self.forward.batch.load(rows)

    def unload(self) -> None:
        """Let go of the data set."""
        for objective in [self, *self._parts.values()]:
            objective.forward.batch.unload()
            objective.rows = None

    def value(self) -> float:
        if "value" not in self._current or self._criterion.calls_user_loss:
            self._value = self.value_at(None)
            self._current.add("value")
        return self._value

    def value_at(self, weights: Array) -> float:
        self.write_value(self._total, weights)
        return read_loss(self.backend.download(self._total))

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        self.backend.fill(out, 0)
        self.add_value(out, weights)

    def add_value(self, out: Array, weights: Array | None = None) -> None:
        """Like `write_value`, with ``+=``."""
        try:
            forward = self.pass_at(weights)
        except OverflowError:
            self.backend.upload(np.full(1, np.inf), out)
        else:
            self._criterion.add_value(forward, self._scale, out)

    def pass_at(self, weights: Array | None) -> ForwardPass:
        """A forward pass over the batch, with its masks, at other weights or else its own."""
        if weights is None:
            return self.forward
        if self._trial is None:
            lent, size = self._lent, weights.shape[0]
            self._trial = self._new_pass(lent.trial_weights if lent else self.backend.vector(size))
        self.backend.copy(weights, self._trial.weights)
        self._trial.run()
        return self._trial

    def outputs(self, weights: Array | None = None) -> list[np.ndarray]:
        """Every layer's output, on the host."""
        return self.pass_at(weights).outputs()

    def derivatives(self) -> list[np.ndarray]:
        """The derivative of every layer's nonlinearity, on the host."""
        return self.forward.derivatives()

    def gradient(self) -> Array:
        if "gradient" not in self._current or self._criterion.calls_user_loss or self._lent:
            self._pull_back_loss(self.forward)
            self._current.add("gradient")
        return self._gradient

    def gradient_after_trial(self) -> Array:
        assert self._trial is not None
        self._current.discard("gradient")
        self._pull_back_loss(self._trial)
        return self._gradient

    def backward_gradient(self, visit: Callable[[list[LayerIO]], None]) -> None:
        self._jacobian_of_loss(self.forward).backward(self._loss_gradients.arrays, visit)

    def curvature(self, precision: Precision) -> Curvature:
        product = self.product(precision)
        return Curvature(product.apply, on_plane=product.on_plane, recover=product.recover)

    def product(self, precision: Precision) -> GaussNewton:
        """What `curvature` is made of."""
        return self.derive(GaussNewton, precision)

    def derive(self, kind: Callable[..., Derived], precision: Precision) -> Derived:
        """As `Derive` says. J is that of the sites that have curvature."""
        if "curvature" not in self._current:
            self._curvatures.clear()
            for term in self._criterion.terms:
                term.add_curvatures(self.forward, self._scale, self._curvatures)
            self._current.add("curvature")
        hessians = self._curvatures.operators()
        jacobian = self._jacobian(precision, hessians)
        if (kind, jacobian) not in self._derived:
            self._derived[kind, jacobian] = kind(jacobian, hessians)
        return self._refreshed(self._derived[kind, jacobian])

    def pieces(self) -> Iterator[Piece]:
        yield Piece(self.place, self.curvature, self.backward_gradient, self.derive)

    def all_reduce(self, array: Array) -> None:
        pass

    def part(self, count: int, seed: int, scale: float | None = None) -> "BatchObjective":
        """As for any `Objective`, or with another `scale` than 1 over the count."""
        if count >= self.count and scale is None:
            return self
        assert self.rows is not None and self._moment is not None
        rows = self.rows.sample(count, seed)
        part = self._parts.get(count, lambda: self._of_extent(rows.extent))
        part.move_to(rows, self._criterion, self._moment._replace(scale=scale))
        return part

    def replay_key(self) -> Hashable | None:
        batch = self.forward.batch
        is_padded = batch.rows.data.lengths is not None
        if self._criterion.calls_user_loss or not self.forward.model.recordable or is_padded:
            return None
        if self._criterion.reads_targets:
            _ = batch.targets  # gathered now, because a replay would not
        terms: Any = self._criterion.without_damping
        return self, terms, self._scale, batch.weights is None, frozenset(self._current - {"value"})

    def _is_recordable(self, rows: Rows, criterion: Criterion) -> bool:
        uses_host = rows.data.streams or rows.data.lengths is not None or criterion.calls_user_loss
        return self.forward.is_recordable and not uses_host

    def _take_on(self, moment: Moment) -> None:
        self._scale = 1 / self.count if moment.scale is None else moment.scale
        self.forward.batch.redraw(moment.draw)

    def _record_both_passes(self) -> Callable[[], None]:
        objective = weakref.proxy(self)  # or its CUDA graph would hold it in a cycle of references

        @np.errstate(all="ignore")
        def work() -> None:
            objective.forward.batch.gather()
            objective.forward.run()
            objective.gradient()

        return self.backend.record(work)

    def _jacobian_of_loss(self, forward: ForwardPass) -> WindowedJacobian:
        """Compute the loss's gradients after a pass; return the Jacobian of their sites."""
        self._loss_gradients.clear()
        for term in self._criterion.terms:
            term.add_gradients(forward, self._scale, self._loss_gradients)
        return self._jacobian(self._precision, self._loss_gradients.arrays)

    def _pull_back_loss(self, forward: ForwardPass) -> None:
        jacobian = self._jacobian_of_loss(forward)
        if jacobian not in self._gradient_passes:
            backward = partial(jacobian.gradient, self._loss_gradients.arrays, self._gradient)
            self._gradient_passes[jacobian] = self.backend.record(backward)
        self._gradient_passes[jacobian]()

    def _jacobian(self, precision: Precision, sites: Collection[Site]) -> WindowedJacobian:
        if self._skips_steps:
            require_targets_in_windows(self.forward.batch.rows.data, self._windows)
        key = precision, frozenset(sites)
        if key not in self._jacobians:
            self._jacobians[key] = WindowedJacobian(self.forward, self._windows, sites, precision)
        return self._refreshed(self._jacobians[key])

    def _refreshed(self, derived: Derived) -> Derived:
        if derived not in self._current:
            derived.refresh()
            self._current.add(derived)
        return derived
