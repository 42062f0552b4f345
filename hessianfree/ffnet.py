"""The feed-forward net."""

import copy
import operator
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hessianfree.backend import Array, Mirror
from hessianfree.backend.mirror import Snapshot
from hessianfree.control import StepPlant
from hessianfree.curvature.posterior import Posterior
from hessianfree.loss_funcs import LossFunction, SquaredError
from hessianfree.loss_funcs.base import as_loss, as_measure
from hessianfree.loss_funcs.hidden import untied
from hessianfree.loss_funcs.pairing import check_output_layer
from hessianfree.nn import Layer, blueprint, initializers, start
from hessianfree.nn.model import Model
from hessianfree.nn.summary import summarise
from hessianfree.nonlinearities import Nonlinearity, Plant
from hessianfree.objective.data import Dataset, Rows, Source
from hessianfree.objective.episodes import Episodes
from hessianfree.objective.results import collected, joined
from hessianfree.objective.sensitivities import input_jacobian
from hessianfree.objective.windows import in_windows
from hessianfree.optimizers import HessianFree, Optimizer
from hessianfree.optimizers.base import CachedBatch
from hessianfree.processes import taking_part
from hessianfree.saving import nets, pickles
from hessianfree.saving.weight_files import read_weights
from hessianfree.support import archive, validation
from hessianfree.support.overrides import built_in, is_overridden
from hessianfree.training import History, by_hand, finite_differences, laplace, locks, uncertainty
from hessianfree.training.access import changing, from_learner, locked
from hessianfree.training.compiling import compile_ahead
from hessianfree.training.fingerprints import checksum
from hessianfree.training.identity import DataIdentity
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.naming import columns_named, share_column_names
from hessianfree.training.replaced_methods import ignored_replacement, refuse_ignored_replacement
from hessianfree.training.stopping import Limits


@built_in
class FFNet:
    """A feed-forward neural network.

    Parameters
    ----------
    shape : list of int, or list of nn.Layer
        The size of each layer, the input first; or layer objects, starting with `nn.Input`.
    layers : Nonlinearity or str, or a list of them, optional
        One nonlinearity for every layer but the input, or one for each layer, the input
        included. Logistic by default. Not for layer objects, which name their own.
    conns : dict, optional
        ``{pre: [post, ...]}`` with ``pre < post``. By default each layer feeds the next.
    loss_type : LossFunction or a list of them, optional
        Squared error by default.
    W_init_params : dict, optional
        Keywords of `init_weights`. By default the weights suit the layers, and the first run
        brings them into the units of its data.
    use_GPU, use_gpu : bool
        Whether to compute on the GPU. If that is not possible, the net raises an error.
    load_weights : ndarray or path, optional
        Weights to start from, such as a ``PREFIX_weights.npy`` that `run_epochs` wrote.
    debug : bool
        Whether to compute in float64 and check derivatives by finite differences while training.
    rng : int, RandomState or Generator, optional
        The source of initial weights and of shuffles. An integer means ``RandomState(rng)``.
    dtype : {float32, float64}
    memory_limit : int, optional
        The most bytes to allocate on the net's device; by default, three quarters of what is free.
        A batch that does not fit is worked in chunks, and data that does not fit is streamed.

    Attributes
    ----------
    shape : list of int
        The units of each layer; for an image, channels times pixels.
    conns, back_conns : dict
        For each layer, the layers that it feeds, and that feed it.
    offsets : dict
        For each connection ``(pre, post)``, where in `W` its matrix starts, its bias starts, and
        its bias ends.
    """

    layers = from_learner("activations", "The nonlinearity of each layer.")
    loss = from_learner("loss", "The loss that training minimises.")
    mask = from_learner("mask", "Booleans or indices of the weights that training must not move.")
    rng = from_learner("rng", "The source of random numbers.")
    epoch = from_learner("epoch", "The current or last epoch, counted from 0.")
    best_error = from_learner("best_error", "The lowest test error of the last run.")
    use_gpu = use_GPU = from_learner("use_gpu", "Whether the net computes on the GPU.")

    def __init__(
        self,
        shape: Sequence[int] | Sequence[Layer],
        layers: Nonlinearity | str | Sequence[Nonlinearity | str] | None = None,
        conns: Mapping[int, Sequence[int]] | None = None,
        loss_type: LossFunction | Sequence[LossFunction] | None = None,
        W_init_params: Mapping[str, Any] | None = None,
        use_GPU: bool = False,
        load_weights: ArrayLike | str | os.PathLike[str] | None = None,
        debug: bool = False,
        rng: int | initializers.Rng | None = None,
        dtype: DTypeLike = np.float32,
        *,
        use_gpu: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        precision = np.dtype(np.float64 if debug else dtype)
        if precision not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, not {precision}")
        model = self._build_model(shape, layers, conns)
        self.debug = debug
        self.dtype = precision.type
        self.shape = [shape.units for shape in model.shapes]
        self.n_layers = len(model.layers)
        self.conns = model.conns
        self.back_conns = dict(enumerate(model.sources))
        self.offsets = {key: (b.start, b.bias_start, b.stop) for key, b in model.blocks.items()}
        self._optimizer: Optimizer | None = None
        self._learner = Learner(
            self, model, precision, initializers.as_rng(rng), bool(use_gpu or use_GPU)
        )
        self._learner.memory_limit = memory_limit
        if self._learner.use_gpu:
            compile_ahead(model, precision)
        if problem := ignored_replacement(self):  # no error yet: a stored net may still predict
            warnings.warn(problem, stacklevel=2)
        self.init_loss(SquaredError() if loss_type is None else loss_type)
        if load_weights is None:
            has_sizes = not blueprint.has_layer_objects(shape)
            options = W_init_params, getattr(self, "_W_rec_params", None)
            weights = start.draw(model, self._drawn_blocks, *options, has_sizes)
            # A user who has set the sizes of the weights may have allowed for the data's.
            if not {"coeff", "biases"} & set(W_init_params or ()):
                self._learner.drawn = checksum(weights)
            self._learner.has_default_start = not W_init_params
        else:
            weights = read_weights(load_weights, model.size, precision)
        weights = self._learner.checked_vector("W", weights)
        validation.require_finite("the initial W", weights)
        self._learner.weights = Mirror(weights)
        self._learner.place_weights()

    @locked
    def run_epochs(
        self,
        inputs: Any,
        targets: Any,
        optimizer: Optimizer | None = None,
        max_epochs: int | None = None,
        minibatch_size: int | str | None = "auto",
        test: tuple[Any, Any] | None = None,
        test_err: LossFunction | None = None,
        target_err: float | str | None = "auto",
        plotting: bool = False,
        file_output: str | os.PathLike[str] | None = None,
        print_period: int | None = 10,
        *,
        max_time: float | None = None,
        callback: Callable[[Any, History], object] | None = None,
        patience: int | None = None,
        restore_best: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        comm: Any = None,
        window: int | None = None,
        washout: int | None = None,
    ) -> History:
        """Train the net. With `test`, `W` ends as the best weights; see `restore_best`.

        Parameters
        ----------
        inputs, targets : array_like
            One example per row. A NaN target is no target. The net keeps the names of a table's
            columns, and matches later tables by them. A `StepPlant` stands for both, with None.
        optimizer : Optimizer, optional
            By default the net's last one, or else a new `HessianFree`.
        max_epochs : int, optional
            The most passes over the data. By default 100, or with `max_time` no limit.
        minibatch_size : int, "auto" or None
            The rows per update. None, 0 or more than there are means all. "auto" takes all if they
            are few, and otherwise hundreds or thousands; it then ends each epoch with averaged
            weights if they are better. Its schedule goes on from call to call.
        test : (inputs, targets), optional
            Data to measure the test error on, instead of the training rows. From the twelfth
            epoch on, the run stops if that error is above the one of nine epochs before.
        test_err : LossFunction, optional
            The measure of test error, instead of the loss.
        target_err : float, "auto" or None
            The run stops when the test error is below this. "auto" is 1e-6 of the targets'
            variance (of the smallest column), or 1e-6 for a cross-entropy. A `StepPlant` must be on
            its goal to 70% of the digits. For your own loss or `Plant`, it is 1e-6 of the first
            error.
        plotting : bool
            Whether to write ``PREFIX_plots.pkl`` after each epoch.
        file_output : str or path, optional
            PREFIX, which is otherwise "HF". If given, the weights that the run would end with are
            written to ``PREFIX_weights.npy`` after each epoch.
        print_period : int or None
            The epochs from one printed line to the next. A terminal or a notebook gets a bar
            instead. None shows nothing.
        max_time : float, optional
            Seconds, counted from this call and checked between updates.
        callback : callable, optional
            ``callback(net, history)`` runs after each epoch; a true result stops the run.
        patience : int, optional
            The run stops after this many epochs without a lower test error. It replaces the rule
            under `test`, and that by which a run without one ends as "converged".
        restore_best : bool, optional
            Whether `W` ends as `best_W`; by default, if there is a `test`. With one, the starting
            weights count too, unless the net has just drawn them. Without one, the default is the
            last weights, unless earlier ones were clearly better on rows that the run held out.
        checkpoint : str or path, optional
            A file that the run is saved to as it goes, and that it goes on from if it exists.
            `max_epochs` then counts from the very start. The file of other data is refused.
        comm : mpi4py.MPI.Intracomm, optional
            Processes that all make this call, each with its own rows of the data and of `test`, in
            any number. `minibatch_size` is their total. The weights start from rank 0's, and only
            rank 0 prints and writes. An error in one process is raised in all, and the first to run
            out of `max_time` stops all. A process without rows gives empty arrays or None. Each
            needs its own plant, and draws its own masks of dropout.
        window : int, optional
            For an `RNNet`: longer training sequences are cut into windows of so many steps, which
            overlap by the washout. Those then count as the rows.
        washout : int, optional
            For an `RNNet`: so many steps at the start of each window or sequence only set the
            state, and their targets are left out. By default a fifth of a window, or else none.
            If it is given, it holds for `test` too.

        Returns
        -------
        History

        Raises
        ------
        OverflowError
            If training diverges. `W` then holds the best weights, as `restore_best` says, or else
            the last with a finite loss.

        Notes
        -----
        - Held-out rows choose the weights only if the net drew its own start, and has held the same
          rows out ever since. They never undo a callback's change.
        - If a callback changes what the test error means, as by another loss, only later epochs
          compete for the best weights.
        - The first run rescales the start to the data's units, unless `W_init_params` gave its
          ``coeff`` or ``biases``. Outputs get the targets' units only from a linear or ReLU layer.
        """
        started = time.perf_counter()
        optimizer = optimizer or self.optimizer or HessianFree()
        with (
            taking_part(self, comm) as processes,
            self._learner.reserved(optimizer),
            columns_named(self._learner, inputs, targets),
        ):
            refuse_ignored_replacement(self)
            if callback is not None and not callable(callback):
                raise TypeError(f"callback must be a function (net, history), not {callback!r}")
            measure = None if test_err is None else as_measure("test_err", test_err)
            form = self._learner.format

            def checked_test(test: Any) -> Source:
                checked = form.for_testing(test, self.loss, measure)
                return in_windows(checked, None, washout, form.most_copied)

            def checked_training(inputs: Any, targets: Any) -> Source:
                own_measure = measure if test_data is None else None
                checked = self._learner.checked_data(inputs, targets, own_measure)
                return in_windows(checked, window, washout, form.most_copied)

            test_data = processes.test_data(test, checked_test)
            data = processes.training_data(inputs, targets, checked_training)
            share_column_names(self._learner, data, test)
            identity = DataIdentity(data, test_data, measure)
            file = processes.checkpoint(optimizer, checkpoint, identity)
            self.optimizer = optimizer
            has_test, is_timed = test_data is not None, any(data.gather(max_time is not None))
            limits = Limits(max_epochs, target_err, max_time, patience, has_test, is_timed)
            with self._learner.weights.watching(self._learner.calls_user_code(optimizer)):
                run = processes.run(
                    learner=self._learner,
                    optimizer=self.optimizer,
                    data=data,
                    test=test_data,
                    test_err=measure,
                    minibatch_size=minibatch_size,
                    limits=limits,
                    callback=None if callback is None else partial(callback, self),
                    restore_best=(has_test or None) if restore_best is None else bool(restore_best),
                    checkpoint=file,
                    identity=identity,
                    outputs=processes.outputs(print_period, plotting, file_output),
                    started=started,
                )
            return run.train()

    @locked
    def predict(
        self,
        x: Any,
        return_std: bool = False,
        *,
        include_noise: bool = True,
        moderated: bool = False,
    ) -> Any:
        """Compute the output layer, a chunk of rows at a time so that memory stays bounded.

        Parameters
        ----------
        x : array_like
            One example per row.
        return_std : bool
            Whether to return the standard deviation of a new observation too. Like `moderated`, it
            needs `fit_posterior`.
        include_noise : bool
            False leaves only the model's own uncertainty in it.
        moderated : bool
            Whether a classifier's probabilities allow for the uncertainty of its weights.

        Returns
        -------
        ndarray, or two of one shape with `return_std`
        """
        if moderated:
            outputs = uncertainty.moderated_outputs(self._learner, x)
        else:
            outputs = self._predictions(x)
        if return_std:
            return outputs, uncertainty.standard_deviations(self._learner, x, include_noise)
        return outputs

    @locked
    def fit_posterior(
        self, x: Any, y: Any, weight_decay: float | None = None, method: str = "auto"
    ) -> Posterior:
        """Build the Laplace approximation around the present weights, for `predict`'s error bars.

        It is saved with the net, and serves until `W` changes.

        Parameters
        ----------
        x, y : array_like
            The data that the net was trained on. A NaN target is no target.
        weight_decay : float, optional
            The prior, as a decay of `W`; by default, the decay that the net was trained with. For
            0, the evidence chooses one.
        method : {"auto", "exact", "kfac"}
            "auto" is exact for up to 2,500 weights, if `memory_limit` allows it.

        Returns
        -------
        Posterior
            With the attributes `noise_std`, `effective_parameters`, `weight_decay` and `method`.
        """
        learner = self._learner
        locks.require_idle(learner, "build the net's posterior")
        if weight_decay is None:
            prior = laplace.Prior.of_training(learner)
        else:
            prior = laplace.Prior(validation.non_negative("weight_decay", weight_decay))
        learner.posterior = laplace.fit_posterior(learner, x, y, prior, method)
        return learner.posterior

    @property
    def posterior(self) -> Posterior | None:
        """What `fit_posterior` has built; None before that, and once `W` has changed."""
        with self._learner.lock.taken():
            return self._learner.current_posterior()

    @locked
    def jacobian(self, x: Any) -> Any:
        """Differentiate `predict` by its inputs. Each output takes one backward pass.

        Parameters
        ----------
        x : array_like
            One example per row.

        Returns
        -------
        ndarray of shape (rows, outputs, inputs)
            An image keeps its three axes, and a sequence its steps. Sequences that differ in
            length give a list.
        """
        if is_overridden(self, "forward"):
            raise TypeError("a net that replaces forward has no jacobian")
        if not isinstance(data := self._learner.format.unlabelled("x", x), Dataset):
            raise TypeError("jacobian takes the inputs themselves, not a plant")
        evaluator, weights = self._learner.evaluator(data), self._weights_on_device(None)
        return input_jacobian(evaluator, data, weights, self.memory_limit is not None)

    @locked
    def forward(self, inputs: Any, params: ArrayLike | None = None, deriv: bool = False) -> Any:
        """Compute every layer's output.

        Parameters
        ----------
        inputs : array_like
            One example per row.
        params : array_like, optional
            Weights to use instead of `W`.
        deriv : bool
            Whether to return the derivatives of the nonlinearities too.

        Returns
        -------
        list of ndarray, or two of them with `deriv`

        Raises
        ------
        OverflowError
            If an output is not finite.
        """
        data = self._learner.format.unlabelled("inputs", inputs)
        weights = self._weights_on_device(params, "params")
        return collected(
            data, self._learner.evaluator(data).forward_passes(data, weights, deriv), deriv
        )

    @locked
    def error(self, W: ArrayLike | None = None, inputs: Any = None, targets: Any = None) -> float:
        """Compute the loss, which is infinite if anything overflows.

        Parameters
        ----------
        W : array_like, optional
            Weights to use instead of the net's.
        inputs, targets : array_like, optional
            Examples to use instead of the cached batch.

        Returns
        -------
        float
        """
        if inputs is None and targets is None:
            objective = self._learner.own_objective()
            return np.float64(
                objective.value() if W is None else objective.value_at(self._weights_on_device(W))
            )
        if isinstance(inputs, Plant | StepPlant):
            targets = None
        elif targets is None:
            raise ValueError("error(inputs=...) needs the targets of those inputs too")
        data = self._learner.checked_data(self.inputs if inputs is None else inputs, targets)
        (loss,) = self._learner.queue_losses(data, [None], self._weights_on_device(W))()
        return np.float64(loss)

    @locked
    def gauss_newton(self, x: Any, y: Any, damping: float = 0) -> Any:
        """The Gauss-Newton matrix of the loss on some examples, at the weights as they are now.

        Parameters
        ----------
        x, y : array_like
            Inputs and targets. All their activations are kept, on the net's device.
        damping : float
            A multiple of the identity to add.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator
            Symmetric and semi-definite. Later training does not change it. Dropout is off. The
            rows and columns of the weights that `mask` freezes hold only the damping.
        """
        from hessianfree.curvature.operator import GaussNewtonOperator

        damping, twin = validation.non_negative("damping", damping), copy.copy(self)
        twin.W, twin.layers, twin.loss = self.W.copy(), list(self.layers), untied(self.loss)
        twin._optimizer = None
        twin._learner.model = twin._learner.current_model().without_dropout()
        twin.cache_minibatch(x, y)
        free = free_of(self.mask, self.W.size)
        return GaussNewtonOperator(twin.calc_G, free, damping, self.dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the architecture, the loss and the weights to one ``.npz`` file, for `hf.load`.

        It also holds the mask, the truncation, the names of columns, the posterior, the random
        state, a built-in optimizer's settings and damping, and attributes that you have put on the
        net. An optimizer or a preconditioner of your own is left out, and so is a
        `StructuralDamping`'s tie to such an optimizer.

        Parameters
        ----------
        path : str or path
            It is used as it is, and replaced only once the new file is complete.
        """
        with self._learner.lock.taken():
            content, unsaved = nets.describe(self)
            archive.write(path, content)
        if unsaved:
            warnings.warn(
                f"{path} holds only numbers, arrays and containers of them, so it lacks "
                f"{', '.join(unsaved)}: hf.load will need an instance that has the same",
                stacklevel=2,
            )

    def summary(self) -> str:
        """A table of the layers and their sizes, to print."""
        model = self._learner.current_model()
        return summarise(model, f"{self._totals()}, loss {self.loss!r}")

    def __repr__(self) -> str:
        if "weights" not in getattr(vars(self).get("_learner"), "__dict__", {}):  # half built
            return object.__repr__(self)
        layers = ", ".join(map(repr, self._learner.current_model().layers))
        return f"<{type(self).__name__} [{layers}]: {self._totals()}>"

    def _totals(self) -> str:
        device = "GPU" if self.use_gpu else "CPU"
        return f"{self._learner.model.size:,} weights, {self._learner.format.dtype} on the {device}"

    @property
    def W(self) -> np.ndarray:
        """All weights, as one writable vector: each connection's matrix by rows, then its bias.

        While another thread trains the net, it is a read-only copy.
        """
        with self._learner.lock.taken():
            if not locks.is_trained_elsewhere(self._learner):
                return self._learner.weights.host()
            weights = self._learner.weights.copy()
        weights.flags.writeable = False
        return weights

    @W.setter
    def W(self, value: ArrayLike) -> None:
        weights = np.require(self._learner.checked_vector("W", value), requirements="W")
        with changing(self, "set the net's W"):
            self._learner.weights.rebind(weights)
            self._learner.set_aside = None

    @property
    def memory_limit(self) -> int | None:
        """The most bytes to allocate on the net's device; None for most of what is free.

        It may be changed between calls. Pickles and copies keep it, and files do not. If
        minibatches do not fit, ``minibatch_size="auto"`` takes all rows, in chunks. Give arrays on
        the GPU C-ordered and in the net's dtype: there is room for a converted copy of the training
        data alone.
        """
        return self._learner.memory_limit

    @memory_limit.setter
    def memory_limit(self, value: int | None) -> None:
        with changing(self, "set the net's memory_limit"):
            self._learner.memory_limit = value

    @property
    def input_columns(self) -> tuple[str, ...] | None:
        """The names by which tables of inputs are matched; None until it is trained on one.

        Names are kept as strings, and setting a list renames them. A table with the default names
        0, 1, ... goes by position, as an array does. Repeated names must come in the same order.
        """
        return self._learner.format.input_names

    @input_columns.setter
    def input_columns(self, names: Sequence[Any] | None) -> None:
        with changing(self, "set the net's input_columns"):
            self._learner.format = self._learner.format.with_names(names, self.target_columns)

    @property
    def target_columns(self) -> tuple[str, ...] | None:
        """Likewise for targets. Predictions have their columns in this order."""
        return self._learner.format.target_names

    @target_columns.setter
    def target_columns(self, names: Sequence[Any] | None) -> None:
        with changing(self, "set the net's target_columns"):
            self._learner.format = self._learner.format.with_names(self.input_columns, names)

    @property
    def best_W(self) -> Any:
        """The weights with the lowest test error of the last run."""
        with self._learner.lock.taken():
            best = self._learner.best_weights
            return None if best is None else best.host()

    @best_W.setter
    def best_W(self, value: np.ndarray | None) -> None:
        with changing(self, "set the net's best_W"):
            self._learner.best_weights = None if value is None else Snapshot(value)

    @property
    def optimizer(self) -> Any:
        """The optimizer in use. Setting it also sets ``optimizer.net``."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        is_one = hasattr(optimizer, "compute_update") and not isinstance(optimizer, type)
        if optimizer is not None and not is_one:
            raise TypeError(f"optimizer must be one such as HessianFree(), not {optimizer!r}")
        with changing(self, "set the net's optimizer"):
            if optimizer is not None:
                locks.require_idle(optimizer, "give the optimizer to a net")
                optimizer.net = self
            self._optimizer = optimizer

    def init_weights(
        self,
        shapes: Sequence[tuple[int, int]],
        coeff: Any = 1.0,
        biases: Any = 0.0,
        init_type: Any = "sparse",
    ) -> np.ndarray:
        """Draw initial weights. Each option is one value, or a list with one per matrix.

        Parameters
        ----------
        shapes : list of (int, int)
            The sizes ``(pre, post)`` of each matrix.
        coeff : float
            A factor on the matrix.
        biases : float
            The value of the biases.
        init_type : {"sparse", "uniform", "gaussian", "scaled", "orthogonal"}
            15 standard normal inputs per unit; uniform within ``±1 / sqrt(pre)``; standard
            normal; normal with variance ``1 / pre``; or orthonormal rows or columns.

        Returns
        -------
        ndarray
            Laid out like `W`.
        """
        with changing(self, "draw from the net's rng"):
            weights = initializers.initial_weights(self.rng, shapes, coeff, biases, init_type)
        return weights.astype(self.dtype)

    def get_weights(self, params: Any, conn: tuple[int, ...]) -> tuple[Any, Any] | None:
        """Find one connection in a vector that is laid out like `W`.

        Parameters
        ----------
        params : ndarray
        conn : (pre, post)
            Or ``(pre, post, k)`` for the later matrices of a connection that has several.

        Returns
        -------
        (matrix, bias) or None
            Views of `params`; None if the net has no such connection.
        """
        block = self._learner.model.blocks.get(tuple(conn))
        return None if block is None else (block.matrix(params), block.bias(params))

    def init_loss(self, loss_type: LossFunction | Sequence[LossFunction]) -> None:
        """Set the loss; a list stands for the sum of its members."""
        loss = as_loss("loss_type", loss_type)
        check_output_layer(loss, self.layers[-1], self._learner.model.shapes[-1].width)
        self.loss = loss

    # One batch by hand.

    @locked
    def cache_minibatch(self, inputs: Any, targets: Any, minibatch: Any = None) -> None:
        """Make some examples the batch that the other methods work on.

        Parameters
        ----------
        inputs, targets : array_like
        minibatch : array_like or slice, optional
            The rows to take; by default, all.
        """
        by_hand.cache(self._learner, inputs, targets, minibatch)

    @locked
    def calc_grad(self) -> np.ndarray:
        """The gradient of the loss on the cached batch.

        Returns
        -------
        ndarray
            Laid out like ``W``.
        """
        return self._learner.backend.download(self._learner.own_objective().gradient())

    @locked
    def calc_G(self, v: ArrayLike, damping: float = 0, out: np.ndarray | None = None) -> np.ndarray:
        """Multiply a vector by the Gauss-Newton matrix of the cached batch, at full precision.

        Parameters
        ----------
        v : array_like
            Laid out like ``W``.
        damping : float
        out : ndarray, optional

        Returns
        -------
        ndarray
            ``G @ v + damping * v``.
        """
        return by_hand.product(self._learner, v, damping, out)

    @locked
    def GPU_calc_G(self, v: Any, damping: float = 0, out: Any = None) -> Any:
        """`calc_G` for a net on the GPU: a `GPUArray` gives a `GPUArray`, and NumPy gives NumPy."""
        if not self._learner.use_gpu:
            raise RuntimeError("GPU_calc_G needs a net with use_gpu=True; this one has calc_G")
        return by_hand.gpu_product(self._learner, v, damping, out)

    @locked
    def check_grad(self, grad: ArrayLike) -> None:
        """Raise an `AssertionError` unless a gradient agrees with finite differences."""
        gradient = self._learner.checked_vector("grad", grad)
        finite_differences.check_gradient(self, gradient, range(gradient.size))

    @locked
    def check_G(self, Gv: ArrayLike, v: ArrayLike, damping: float = 0) -> None:
        """Raise an `AssertionError` unless a product agrees with finite differences."""
        vector = self._learner.checked_vector("v", v)
        undamped = self._learner.checked_vector("Gv", Gv) - damping * vector
        finite_differences.check_product(self, undamped, vector, range(vector.size))

    @by_hand.of_batch
    def inputs(self, rows: Rows) -> np.ndarray:
        """The inputs of the cached batch."""
        if isinstance(rows.data, Episodes):
            return self._learner.own_objective().outputs()[0]
        return rows.examples.inputs

    @by_hand.of_batch
    def targets(self, rows: Rows) -> np.ndarray:
        """The targets of the cached batch."""
        return rows.examples.targets

    @by_hand.of_batch
    def activations(self, rows: Rows) -> list[np.ndarray]:
        """Each layer's output on the cached batch."""
        return self._learner.own_objective().outputs()

    @by_hand.of_batch
    def d_activations(self, rows: Rows) -> list[np.ndarray]:
        """The derivative of each layer's nonlinearity on the cached batch."""
        return self._learner.own_objective().derivatives()

    @by_hand.of_batch
    def d2_loss(self, rows: Rows) -> Sequence[np.ndarray | None]:
        """The loss's ``d2_loss`` on the cached batch."""
        return self.loss.d2_loss(self._learner.own_objective().outputs(), rows.examples.targets)

    def _predictions(self, x: Any) -> np.ndarray:
        data = self._learner.format.unlabelled("x", x)
        evaluator = self._learner.evaluator(data)
        if not is_overridden(self, "forward") or isinstance(data, Episodes):
            return evaluator.predictions(data, self._weights_on_device(None))
        parts = (
            rows.examples.inputs if isinstance(rows, Rows) else x for rows in evaluator.chunks(data)
        )
        chunks = [self.forward(part, self.W)[-1] for part in parts]
        return joined(data, chunks, self.n_layers - 1)

    def _build_model(self, shape: Any, activations: Any, conns: Any) -> Model:
        layers = blueprint.parse_layers(shape, activations)
        return Model(layers, blueprint.parse_conns(conns, len(layers)), sequential=False)

    def _drawn_blocks(self, shapes: Sequence[tuple[int, int]], **options: Any) -> np.ndarray:
        return np.asarray(self.init_weights(shapes, **options), self.dtype)

    @contextmanager
    def __cached_batch__(self) -> Iterator[CachedBatch]:
        """Hand the batch to an optimizer that is called by hand, while other threads wait."""
        with self._learner.locked():
            yield self._learner

    def __copy__(self) -> Self:
        twin, learner = object.__new__(type(self)), self._learner
        with learner.lock.taken():
            vars(twin).update(vars(self), _learner=copy.copy(learner))
            # It shares W and the nonlinearities, and therefore the lock.
            twin._learner.net, twin._learner.lock = twin, learner.lock
            if not locks.is_trained_elsewhere(learner):
                twin._learner.weights, twin._learner.rows = Mirror(self.W), learner.rows
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        learner = vars(self).get("_learner")
        if learner is None or not locks.is_trained_elsewhere(learner) or learner.lock.is_mine():
            return super().__reduce_ex__(protocol)
        # Pickle reads the parts after this has returned, so it gets a copy that stands still.
        with learner.lock.taken():
            return operator.getitem, ([copy.deepcopy(self)], 0)

    def _unpickled_learner(self, content: dict[str, Any], shell: Any = None) -> Learner:
        """Pickles call this by its name, and hold the attributes `_learner` and `_optimizer`."""
        return pickles.unpickled(self, content, shell)

    def _weights_on_device(self, values: ArrayLike | None, name: str = "W") -> Array:
        """`values`, or else the net's weights as the user last left them, on the device."""
        if values is not None:
            return self._learner.backend.to_device(self._learner.checked_vector(name, values))
        return self._learner.device_weights()
