"""The methods with which users drive a net by hand, one batch at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Array, NumpyBackend, Precision
from hessianfree.compat import finite_differences
from hessianfree.compat.hooks import HookedLearner
from hessianfree.cuda import interop
from hessianfree.objective.data import Dataset, Rows
from hessianfree.objective.formats import chosen_rows, take_rows
from hessianfree.optimizers import Optimizer
from hessianfree.support import validation
from hessianfree.support.overrides import built_in
from hessianfree.training.access import in_turn
from hessianfree.training.feed import Feed
from hessianfree.training.updates import Updater


def _shown(compute: Callable[[Any, Rows], Any]) -> Any:
    """An attribute that is None without a batch, and whose edits the net follows."""
    name = compute.__name__

    def read(net: Any) -> Any:
        with net._learner.turn():
            rows = net._learner.rows
            return net._learner.shown().get(name, lambda: rows and compute(net, rows))

    def write(net: Any, value: Any) -> None:
        if "_learner" in vars(net):  # before the constructor, there is nothing to replace
            with net._learner.turn():
                net._learner.shown().set(name, value)

    return property(read, write, doc=compute.__doc__)


@built_in
class BatchInterface:
    """The part of `FFNet` that works on the cached batch."""

    _learner: HookedLearner
    _optimizer: Optimizer | None

    @in_turn
    def cache_minibatch(self, inputs: Any, targets: Any, minibatch: Any = None) -> None:
        """Make some examples the batch that the other methods work on.

        Parameters
        ----------
        inputs, targets : array_like
        minibatch : array_like or slice, optional
            The rows to take; by default, all.
        """
        inputs, targets = self._learner.format.matched(inputs, targets)
        data = self._learner.checked_data(
            *take_rows(inputs, targets, minibatch, self._learner.format.dtype)
        )
        if isinstance(data, Dataset):
            self._learner.cache(data.rows().detached())
            self._learner.drawn_from = (
                len(inputs) if minibatch is not None and hasattr(inputs, "__len__") else 0
            )
        else:
            self._learner.cache(data.rows(chosen_rows(len(data), minibatch)))

    @in_turn
    def calc_grad(self) -> np.ndarray:
        """The gradient of the loss on the cached batch.

        Returns
        -------
        ndarray
            Laid out like ``W``.
        """
        return self._learner.backend.download(self._learner.own_objective().gradient())

    @in_turn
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
        backend = self._learner.backend
        product = backend.download(
            self._damped_product(backend.to_device(self._learner.checked_vector("v", v)), damping)
        )
        if out is None:
            return product
        if np.shape(out) != product.shape:
            raise ValueError(f"out must have shape {product.shape}, like W, not {np.shape(out)}")
        out[...] = product
        return out

    @in_turn
    def GPU_calc_G(self, v: Any, damping: float = 0, out: Any = None) -> Any:
        """`calc_G` for a net on the GPU: a `GPUArray` gives a `GPUArray`, and NumPy gives NumPy."""
        if not self._learner.use_gpu:
            raise RuntimeError("GPU_calc_G needs a net with use_gpu=True; this one has calc_G")
        backend, shape = self._learner.backend, (self._learner.model.size,)
        on_device = interop.is_gpu_array(v)
        if not on_device and not interop.is_gpu_array(out):
            return BatchInterface.calc_G(self, v, damping, out)
        if not on_device:
            vector = backend.to_device(self._learner.checked_vector("v", v))
        elif interop.checked("v", v, backend.dtype).shape == shape:
            vector = interop.view(v, *shape)
        else:
            raise ValueError(f"v must have shape {shape}, like W, not {v.shape}")
        out = interop.output(out, shape, backend.dtype)
        backend.copy(self._damped_product(vector, damping), interop.view(out, *shape))
        return out if on_device else out.get()

    @in_turn
    def check_grad(self, grad: ArrayLike) -> None:
        """Raise an `AssertionError` unless a gradient agrees with finite differences."""
        gradient = self._learner.checked_vector("grad", grad)
        finite_differences.check_gradient(self, gradient, range(gradient.size))

    @in_turn
    def check_J(self) -> list[np.ndarray]:
        """The derivative of each layer's output by each weight, from finite differences."""
        return finite_differences.jacobians(self)

    @in_turn
    def check_G(self, Gv: ArrayLike, v: ArrayLike, damping: float = 0) -> None:
        """Raise an `AssertionError` unless a product agrees with finite differences."""
        vector = self._learner.checked_vector("v", v)
        undamped = self._learner.checked_vector("Gv", Gv) - damping * vector
        finite_differences.check_product(self, undamped, vector, range(vector.size))

    @staticmethod
    def J_dot(
        J: np.ndarray, vec: np.ndarray, transpose_J: bool = False, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Multiply each row of `vec` by its Jacobian.

        Parameters
        ----------
        J : ndarray of shape (batch, n) or (batch, n_out, n_in)
        vec : ndarray of shape (batch, n_in), or (batch, n_out) with `transpose_J`
        transpose_J : bool
        out : ndarray, optional
            May be `vec`.

        Returns
        -------
        ndarray
        """
        J, vec = np.asarray(J), np.asarray(vec)
        if J.ndim < 3:
            return np.multiply(J, vec, out=out)
        if out is None:
            out = np.empty((len(J), J.shape[2 if transpose_J else 1]), np.result_type(J, vec))
        NumpyBackend(out.dtype).j_dot(J, vec, out, transpose_J)
        return out

    @_shown
    def inputs(self, rows: Rows) -> np.ndarray:
        """The inputs of the cached batch."""
        return rows.examples.inputs

    @_shown
    def targets(self, rows: Rows) -> np.ndarray:
        """The targets of the cached batch."""
        return rows.examples.targets

    @_shown
    def activations(self, rows: Rows) -> list[np.ndarray]:
        """Each layer's output on the cached batch."""
        return self._learner.own_objective().outputs()

    @_shown
    def d_activations(self, rows: Rows) -> list[np.ndarray]:
        """The derivative of each layer's nonlinearity on the cached batch."""
        return self._learner.own_objective().derivatives()

    @_shown
    def d2_loss(self, rows: Rows) -> Sequence[np.ndarray | None]:
        """The loss's ``d2_loss`` on the cached batch."""
        outputs = self._learner.own_objective().outputs()
        return self._learner.loss.d2_loss(outputs, self.targets)

    @in_turn
    def _run_epoch(self, inputs: Any, targets: Any, minibatch_size: int | None = None) -> None:
        """Make one pass over the data with ``net.optimizer``, and nothing else."""
        if self._optimizer is None:
            raise RuntimeError("the net has no optimizer: set net.optimizer first")
        data = Feed(self._learner, self._learner.checked_data(inputs, targets))
        with self._learner.reserved(self._optimizer):
            updater = Updater(self._learner, data, minibatch_size)
            with self._learner.training(self._optimizer):
                for _ in updater.epoch(self._optimizer, printing=False):
                    pass

    def _damped_product(self, v: Array, damping: float) -> Array:
        backend = self._learner.backend
        product = backend.vector(self._learner.model.size)
        self._learner.own_objective().curvature(Precision.FULL).apply(v, product)
        if np.ndim(damping):
            backend.multiply(
                backend.to_device(self._learner.checked_vector("damping", damping)),
                v,
                product,
                True,
            )
        else:
            backend.combine(1, product, validation.non_negative("damping", damping), v, product)
        return product
