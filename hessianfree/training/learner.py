"""The state of a net: everything that training reads and changes."""

import copy
import gc
import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Mirror, NumpyBackend, Precision
from hessianfree.backend.memory import MemoryLimitError
from hessianfree.backend.mirror import Snapshot
from hessianfree.cuda.backend import GpuBackend
from hessianfree.curvature.posterior import Posterior
from hessianfree.loss_funcs import LossFunction
from hessianfree.nn.coordinates import Coordinates
from hessianfree.nn.initializers import Rng
from hessianfree.nn.model import Model
from hessianfree.nonlinearities.stateful import batch_size_set, is_plain_continuous
from hessianfree.objective import Objective
from hessianfree.objective.batch import BatchObjective, Moment
from hessianfree.objective.chunked import Chunked
from hessianfree.objective.data import PlantSource, Rollout, Rows, Source
from hessianfree.objective.engine import Engine
from hessianfree.objective.episodes import Episodes, StepSource, at_hand, with_effort
from hessianfree.objective.evaluation import Evaluator, Queued
from hessianfree.objective.formats import DataFormat
from hessianfree.objective.memory.costs import MemoryRequirement
from hessianfree.objective.plant_classes import LinearFeedback, feedback_of
from hessianfree.objective.sizes import Capabilities, Sizes
from hessianfree.objective.truncation import Truncation
from hessianfree.optimizers import Optimizer
from hessianfree.optimizers.base import stepper_of
from hessianfree.support import archive, validation
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.support.overrides import is_overridden
from hessianfree.training import finite_differences, locks, tuning
from hessianfree.training.fingerprints import checksum
from hessianfree.training.mask import DeviceMask, free_of
from hessianfree.training.replaced_methods import (
    HONOURED,
    ReplacedMethods,
    refuse_ignored_replacement,
)

# Vectors like the weights: those, a copy to evaluate with, the best, the last good ones, and two
# that last for a moment.
_OWN_VECTORS = 6
# What a copy lacks, because it belongs to the threads or to the run that is under way.
_NOT_COPIED = {"_lock", "_running", "_adapter"}


class Request(NamedTuple):
    """What an update asks of its objective."""

    precision: Precision = Precision.FULL
    #: That of the curvature products, if an update has been planned.
    product_precision: Precision | None = None
    #: Whether its gradient is the first thing that will be asked for.
    with_gradient: bool = False
    #: If the batch is one process's part of a larger one: the factor on its summed loss, and the
    #: rank of that process, which has masks of its own.
    scale: float | None = None
    rank: int = 0


#: That of work on a batch outside an update.
BY_HAND = Request()


class Scaled(NamedTuple):
    """What the optimizer steps in, and on, if the data is in unusual units."""

    coordinates: Coordinates | None = None
    loss: LossFunction | None = None
    #: Whether the units are known, be they unusual or not.
    is_standard: bool = False


class Epoch(NamedTuple):
    """What holds all through an epoch, also for a user's code that calls the net meanwhile."""

    sizes: Sizes | None = None
    scaled_loss: LossFunction | None = None
    #: Whether no code of a user's can change the net, so that there is no need to look.
    is_undisturbed: bool = False


class Learner:
    """A model with its weights, loss and current batch, on one device.

    Users may change `activations`, `loss`, `mask`, `truncation`, `use_gpu`, `memory_limit` and the
    weights at any time; what depends on them is rebuilt when it is next needed.
    """

    loss: LossFunction
    weights: Mirror
    #: How many examples a batch that was cached by hand was chosen among.
    drawn_from = 0
    #: How many masks dropout has drawn, or batches of starts a plant.
    draws = 0
    #: How many of its updates were whitened or on "auto" batches, whose schedule goes on.
    updates = 0
    #: The fingerprint of rows that all its runs have held out.
    unseen: list[int] | None = None
    #: The checksum of the weights that the net drew for itself, until its first run.
    drawn: int | None = None
    #: Whether its weights come from the default start, and from training since.
    has_default_start = False
    #: What is left of a controller's start on shorter horizons, as `horizons` keeps it.
    warm_up: dict[str, Any] | None = None
    #: The last weights of a run that ended with its best, as `BestWeights` keeps them.
    set_aside: dict[str, Any] | None = None
    #: The last one that was built, which may be of other weights.
    posterior: Posterior | None = None
    _running = Epoch()
    _adapter: ReplacedMethods | None = None

    def __init__(self, net: Any, model: Model, dtype: np.dtype, rng: Rng, use_gpu: bool) -> None:
        self.net = net
        self.model = model
        first, last = model.shapes[0], model.shapes[-1]
        self.format = DataFormat(
            first.width, last.width, dtype, model.sequential, first.image, last.image
        )
        self.activations = model.activations
        self.rng = rng
        self.use_gpu = use_gpu
        self.mask: Any = None
        self.truncation: Any = None
        self.rows: Rows | None = None
        #: The batch's arrays that users have read, each with what it was computed from.
        self.shown: dict[str, tuple[Any, Any]] = {}
        self.epoch: int | None = None
        self.best_weights: Snapshot | None = None
        self.best_error: float | None = None
        self._device = self._new_device()

    @property
    def memory_limit(self) -> int | None:
        """The bytes that the net may have on its device; None for whatever is free."""
        return self.format.memory_limit

    @memory_limit.setter
    def memory_limit(self, value: Any) -> None:
        limit = None if value is None else validation.whole_number("memory_limit", value, 1)
        self.format = self.format._replace(memory_limit=limit)

    @property
    def backend(self) -> Backend:
        """The backend of the device that is chosen now."""
        if (self._device.use_gpu, self._device.memory_limit) != (self.use_gpu, self.memory_limit):
            if self._device.use_gpu == self.use_gpu:
                self._vacate()
            self._device = self._new_device()
        self._device.backend.enter()
        return self._device.backend

    @property
    def lock(self) -> locks.NetLock:
        """Held by the thread that uses the net. Nets that share a nonlinearity's state share it."""
        if "_lock" not in vars(self):
            stateful = (x for x in self.model.activations if x.stateful)
            on_host = (x for x in stateful if not is_plain_continuous(x))
            vars(self).setdefault("_lock", locks.NetLock.of(on_host))
        return self._lock

    @lock.setter
    def lock(self, lock: locks.NetLock) -> None:
        self._lock = lock

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Use the net and its device inside, while other threads wait."""
        with self.lock.taken(), self._on_gpu() if self.use_gpu else nullcontext():
            yield

    @contextmanager
    def changing(self, action: str) -> Iterator[None]:
        """Change the net inside, while other threads wait. It is refused if one of them trains."""
        with self.lock.taken():
            locks.require_idle(self, action)
            yield

    def reserved(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Refuse any other run inside, if it would change what this one does."""
        shared = {"this optimizer": optimizer, "this net's W": self.weights.host()}
        return locks.reserved({"this net": self} | shared)

    def require_own_batch(self) -> None:
        """Refuse to work on the batch of a run in another thread."""
        locks.require_idle(self, "use the net's cached batch")

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        """Have the GPU inside. An error leaves the net usable."""
        with gpu_lock.taken():
            backend = self.backend
            try:
                yield
            except BaseException as error:
                backend.join()
                is_refusal = isinstance(error, MemoryLimitError) and error.needed
                if isinstance(error, MemoryError) and not is_refusal:
                    backend.await_background()
                    self.let_go()
                    traceback.clear_frames(error.__traceback__)  # they hold arrays too
                raise

    def let_go(self) -> None:
        """Free what can be built again, some of which may be half built."""
        self._device.engine = None
        stepper_of(self.optimizer()).release(keep_state=False)

    def _vacate(self) -> None:
        """Give back what the last limit allowed, so that it does not lie beside the new one's."""
        if "backend" not in vars(self._device):
            return
        self.release()
        self.let_go()
        if self.best_weights is not None:
            self.best_weights.host()
        gc.collect()

    def requirement(self, sizes: Sizes) -> MemoryRequirement:
        """What training on such a problem holds, beside its objective."""
        backend, optimizer = self._device.backend, self.optimizer()
        if optimizer is not self._device.optimizer:
            stepper_of(self._device.optimizer).release()
            self._device.optimizer = optimizer
        if self.epoch_sizes is None:
            sizes = self._as_allowed(sizes._replace(examples=max(sizes.examples, self.drawn_from)))
        found = stepper_of(optimizer).memory(sizes, backend)
        # The averages, the latest weights and the best on held-out rows; the user's on the host.
        of_minibatches = 0 if sizes.is_full_batch else len(tuning.LOOP.recencies) + 2
        more = (self.mask is not None) + of_minibatches + 2 * backend.is_host
        return found._replace(vectors=found.vectors + _OWN_VECTORS + more)

    @property
    def epoch_sizes(self) -> Sizes | None:
        """Those of the epoch that is running."""
        return self._running.sizes

    @contextmanager
    def running(self, epoch: Epoch) -> Iterator[None]:
        """Be in an epoch, inside."""
        refuse_ignored_replacement(self.net)
        try:
            self._running = epoch
            yield
        finally:
            self._running = Epoch()

    def release(self) -> None:
        """Free the optimizer's device memory, without a change to its next update."""
        stepper_of(self.optimizer()).release()

    def place_weights(self) -> None:
        """Put the weights on the device now, so that a missing GPU is reported at once."""
        with self.locked():
            if isinstance(self.backend, GpuBackend):
                self.backend.device.pool.reclaim()
            self.device_weights()

    def current_model(self) -> Model:
        """The model with the nonlinearities as they are now."""
        self.model = self.model.with_activations(self.activations)
        return self.model

    def device_weights(self) -> Array:
        """The weights on the device, with any edits that a user has made."""
        return self.weights.device(self.backend)

    def has_drawn_weights(self) -> bool:
        """Whether neither training nor a user has changed the weights that the net drew."""
        drawn = self.drawn
        return drawn is not None and drawn == self.weights.measured(self.backend, checksum)

    def current_posterior(self) -> Posterior | None:
        """The `posterior`, if it is that of the weights as they are now."""
        found = self.posterior
        return found if found and found.checksum == checksum(self.weights.copy()) else None

    def revision(self) -> Hashable:
        """It changes with the weights, the mask, the loss and the nonlinearities."""
        self.device_weights()  # finds a user's edits
        return self.weights.version, self.mask_sum(), repr(self.loss), *map(repr, self.activations)

    def mask_sum(self) -> int | None:
        """A checksum of which weights are frozen."""
        return None if self.mask is None else checksum(free_of(self.mask, self.model.size))

    def checked_vector(self, name: str, values: Any) -> np.ndarray:
        """Return a user's `values` as a vector like the weights."""
        return validation.flat_vector(name, values, self.model.size, self.format.dtype)

    def checked_data(
        self, inputs: Any, targets: Any, measure: LossFunction | None = None
    ) -> Source:
        """Return a user's examples, checked for the loss, and for `measure` too if there is one."""
        return self.format.for_training(inputs, targets, self.loss, measure)

    def engine(self) -> Engine:
        """The engine for the nonlinearities as they are now."""
        weights, device = self.device_weights(), self._device
        if self._running.is_undisturbed and device.engine is not None:
            return device.engine
        self.current_model()
        if not isinstance(self.activations, list):
            self.activations = list(self.activations)
        self.activations[:] = self.model.activations
        adapter = self.adapter("forward")
        key = self.model.fingerprint(), adapter.forward if adapter else None
        if device.engine is None or key != device.engine_key:
            if device.engine is not None and self.memory_limit:
                self.release()
            device.engine = Engine(self.backend, self.model, weights, key[1], self)
            device.engine_key = key
        return device.engine

    def evaluator(self, data: Source | None = None) -> Evaluator:
        """That of the `engine`, or of the one that serves `data`."""
        return self.engine().serving(data).evaluator

    def select(self, rows: Rows | Rollout, request: Request) -> None:
        """Make `rows` the batch of the next update."""
        if adapter := self.adapter("cache_minibatch"):
            adapter.cache_minibatch(rows)
        else:
            self.cache(rows, request)

    def cache(self, rows: Rows | Rollout, request: Request = BY_HAND) -> None:
        """Make `rows` the current batch. A plant makes it now, with the current weights."""
        self.require_own_batch()
        self.shown = {}
        source = rows.data
        self.draws += self.model.drops or (isinstance(source, StepSource) and source.is_drawn)
        if isinstance(source, StepSource):
            rows = source.batch(rows.indices, self.draws, request.rank)
        elif isinstance(source, PlantSource) and (feedback := self._feedback(source)):
            roll_out = partial(self._recording, source)
            with batch_size_set([source.plant, *self.model.activations], rows.extent.count):
                feedback.confirm(source.plant, self.model, self.weights.copy(), roll_out)
            recorded = self._objective_on(rows, request)
            assert recorded.rows is not None
            rows = feedback.episodes(recorded.rows.data, recorded.outputs()[-1]).rows()
        if isinstance(rows.data, Episodes) and self.adapter("forward"):
            raise TypeError(
                "derivatives cannot go round the loop of a net that replaces forward: leave that "
                "method as it is, or use a subclass of hf.nl.Plant with open_loop = True"
            )
        self.rows = rows if isinstance(rows, Rows) else None  # a user's forward may look at it
        # In an undisturbed epoch, nothing looks at the pass before `objective` is called.
        if self.rows is None or not self._running.is_undisturbed:
            self.rows = self._objective_on(rows, request).rows

    def _recording(self, source: PlantSource, weights: np.ndarray) -> tuple[Any, Any, Any]:
        """The inputs, the outputs and the targets of a plant's rollout."""
        (forward,) = self.evaluator().forward_passes(source, self.backend.to_device(weights))
        return forward.output(0), forward.output(-1), np.array(source.plant.get_vecs()[1])

    def _feedback(self, source: PlantSource) -> LinearFeedback | None:
        """That of a subclass of `Plant`, which is tried out once for each run, model and length."""
        key = self.current_model(), source.plant.open_loop, source.steps
        return source.findings.get(key, lambda: [feedback_of(source.plant, self.model)])[0]

    @contextmanager
    def training(self, optimizer: Optimizer) -> Iterator[None]:
        """Keep the weights on the device inside, if possible; after, let go of the data set."""
        try:
            with self.weights.watching(self.calls_user_code(optimizer)):
                yield
        finally:
            if self.rows is not None:
                self.rows = self.rows.detached()
            if self._device.engine is not None:
                self._device.engine.holdings.unload()

    def own_objective(self, request: Request = BY_HAND) -> BatchObjective | Chunked:
        """The library's objective on the current batch."""
        self.require_own_batch()
        if self.rows is None:
            raise RuntimeError("the net has no batch: call cache_minibatch(inputs, targets) first")
        return self._objective_on(self.rows, request)

    def _objective_on(self, rows: Rows | Rollout, request: Request) -> BatchObjective | Chunked:
        truncation = Truncation.parse(self.truncation)
        engine = self.engine().serving(rows.data)  # first, because it finds edits of the weights
        moment = Moment(self.weights.version, self.draws + (request.rank << 40), request.scale)
        loss = with_effort(self._running.scaled_loss or self.loss, rows.data)
        settled = request.product_precision if self._running.is_undisturbed else None
        return engine.objective(
            rows, loss, truncation, moment, request.precision, settled, request.with_gradient
        )

    def sizes(self) -> Sizes:
        """The sizes of the epoch that is running, or else of the current batch."""
        if self.epoch_sizes is not None:
            return self.epoch_sizes
        assert self.rows is not None
        data, count = self.rows.data, self.rows.extent.count
        sizes = self.sizes_of(data, count)
        return self.planned(sizes._replace(examples=max(len(data), self.drawn_from)), data, count)

    def sizes_of(self, data: Source, batch: int, loss: LossFunction | None = None) -> Sizes:
        """The sizes of training on `data`."""
        data, loss = at_hand(data), with_effort(loss or self.loss, data)
        sizes = self.engine().serving(data).sizes(data, loss, batch)
        if isinstance(data, PlantSource) and data.check and self._feedback(data):
            sizes = sizes._replace(can=sizes.can._replace(factor=True), remembers=True)
        return self._as_allowed(sizes)

    def _as_allowed(self, sizes: Sizes) -> Sizes:
        return sizes._replace(can=Capabilities.none()) if self.has_replaced_methods() else sizes

    def planned(
        self,
        sizes: Sizes,
        data: Source,
        count: int,
        loss: LossFunction | None = None,
        precision: Precision = Precision.FULL,
    ) -> Sizes:
        """What `sizes_of` has just given, split if `count` of these examples need chunks."""
        engine, truncation = self._device.engine, Truncation.parse(self.truncation)
        assert engine is not None
        data, loss = at_hand(data), with_effort(loss or self.loss, data)
        return engine.serving(data).planned(sizes, data, count, loss, truncation, precision)

    def problem(self) -> tuple[Objective, Array | None]:
        """What an optimizer needs: the objective, and a vector that is 0 at frozen weights."""
        self.require_own_batch()
        return self.objective(), self.free_weights()

    def frozen(self) -> np.ndarray | None:
        """The indices of the weights that `mask` freezes; None without a mask."""
        return None if self.mask is None else np.flatnonzero(~free_of(self.mask, self.model.size))

    def freeze(self, indices: np.ndarray | None) -> None:
        """The inverse of `frozen`."""
        self.mask = None
        if indices is not None:
            self.mask = np.zeros(self.model.size, bool)
            self.mask[indices] = True

    def free_weights(self) -> Array | None:
        """A device vector that is 0 where `mask` freezes a weight, else 1; None without a mask."""
        if self.mask is None:
            return None
        backend = self.backend  # first, because it may replace the device's state
        if self._device.mask is None:
            self._device.mask = DeviceMask(backend, self.model.size)
        return self._device.mask.following(self.mask)

    def state(self) -> dict[str, Any]:
        """What a run changes beside the weights."""
        return {
            "epoch": self.epoch,
            "draws": self.draws,
            "unseen": self.unseen,
            "has_default_start": self.has_default_start,
            "best_error": self.best_error,
            "best_weights": self.best_weights and self.best_weights.host(),
            "random": archive.random_state(self.rng)
            if archive.is_plain(self.rng) or self.rng is np.random
            else None,
        } | ({"warm_up": self.warm_up} if self.warm_up else {})

    def restore(self, weights: Any, state: dict[str, Any]) -> None:
        """The inverse of `state`. The weights change last, so a refusal leaves them alone."""
        weights, best = self.checked_vector("weights", weights), state["best_weights"]
        validation.require_finite("weights", weights)
        self.epoch, self.best_error = state["epoch"], state["best_error"]
        self.drawn, self.has_default_start = None, bool(state["has_default_start"])
        self.draws = validation.whole_number("draws", state["draws"], 0)
        self.unseen, self.warm_up = state["unseen"], state.get("warm_up")
        self.best_weights = None if best is None else Snapshot(self.checked_vector("best_W", best))
        if state["random"] is not None:
            archive.set_random_state(self.rng, state["random"])
        self.weights.host()[...], self.set_aside = weights, None

    def optimizer(self) -> Optimizer | None:
        """The optimizer that shares the net's memory."""
        return self.net._optimizer

    def adapter(self, *names: str) -> ReplacedMethods | None:
        """The way to the net's methods, if a user has replaced any of these by now."""
        if self._running.is_undisturbed or not is_overridden(self.net, *names):
            return None
        self._adapter = self._adapter or ReplacedMethods(self.net)
        return self._adapter

    def has_replaced_methods(self) -> bool:
        """Whether training goes through methods that a user has replaced."""
        return self.adapter(*HONOURED) is not None

    def calls_user_code(self, optimizer: Optimizer) -> bool:
        """Whether an update runs a user's code that can see the net."""
        return self.has_replaced_methods() or stepper_of(optimizer).traits().calls_user_code

    def sees_data_as_given(self) -> bool:
        """Whether no user's method can rescale the data on its way into the layers."""
        return self.adapter("cache_minibatch", "forward") is None

    def shows_loss(self, optimizer: Optimizer) -> bool:
        """Whether anything but the optimizer looks at the batch's loss during an update."""
        return self.net.debug or self.calls_user_code(optimizer)

    def objective(self, request: Request = BY_HAND) -> Objective:
        """The objective to train on."""
        if not self._running.is_undisturbed:
            refuse_ignored_replacement(self.net)
        adapter = self.adapter(*HONOURED)
        return (adapter and adapter.objective()) or self.own_objective(request)

    def queue_scores(
        self,
        data: Source,
        measures: Sequence[LossFunction | None],
        precision: Precision = Precision.FULL,
    ) -> Queued:
        """Each measure, or for None the loss, on a whole data set at the current weights."""
        if None in measures and (adapter := self.adapter("error")):
            found = [
                self.queue_scores(data, [m])()[0] if m else adapter.error(data) for m in measures
            ]
            return lambda: found
        return self.queue_losses(data, measures, self.device_weights(), precision)

    def queue_losses(
        self,
        data: Source,
        measures: Sequence[LossFunction | None],
        weights: Array,
        precision: Precision = Precision.FULL,
    ) -> Queued:
        """Like `queue_scores`, at any weights, and never through a replaced ``error``."""
        data = at_hand(data)
        losses = [measure or with_effort(self.loss, data) for measure in measures]
        return self.evaluator(data).queue_losses(data, losses, weights, precision)

    def inspect_batch(self) -> None:
        """Before an update with ``debug=True``, check the derivatives by finite differences."""
        if self.net.debug:
            finite_differences.spot_check(self.net)

    def __copy__(self) -> "Learner":
        twin = object.__new__(Learner)
        with self.lock.taken():
            vars(twin).update({k: v for k, v in vars(self).items() if k not in _NOT_COPIED})
            twin.weights = copy.copy(self.weights)
        twin.rows, twin.shown, twin._device = None, {}, self._new_device()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        twin = memo[id(self)] = object.__new__(Learner)
        with self.lock.taken():
            vars(twin).update(copy.deepcopy(vars(copy.copy(self)), memo))
            twin.rows = self.rows and self.rows.detached()  # unlike a pickle, it keeps the batch
        return twin

    def _new_device(self) -> "_DeviceState":
        return _DeviceState(self.use_gpu, self.format.dtype, self.memory_limit)


class _DeviceState:
    """What lives on one device, all of which can be rebuilt."""

    #: The last one that memory was planned for.
    optimizer: Optimizer | None = None
    mask: DeviceMask | None = None

    def __init__(self, use_gpu: bool, dtype: np.dtype, memory_limit: int | None) -> None:
        self.use_gpu, self.memory_limit = use_gpu, memory_limit
        self.engine: Engine | None = None
        self.engine_key: Hashable = None
        self._dtype = dtype

    @cached_property
    def backend(self) -> Backend:
        kind = GpuBackend if self.use_gpu else NumpyBackend
        return kind(self._dtype, memory_limit=self.memory_limit)
