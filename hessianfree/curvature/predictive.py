"""The variances ``diag(J Σ Jᵀ)`` that a covariance Σ of the weights gives a net's outputs."""

from functools import cached_property, partial

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.curvature.covariance import Covariance, QuadraticForm
from hessianfree.nn.model import Model, Site
from hessianfree.objective.buffers import Batch
from hessianfree.objective.data import Extent, Rows
from hessianfree.objective.derivatives import WindowedJacobian
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.truncation import windows
from hessianfree.support.cache import RecentlyUsed

# The logarithm of a share that is 0 in any dtype.
_NEVER = -1e4


class Predictive:
    """The linearised net. It takes a backward pass per output, or a jvp per direction of Σ.

    With `is_relative`, each value of the `site` counts from the largest of its row, as is all that
    matters of a softmax's logits.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        weights: Array,
        covariance: Covariance,
        site: Site,
        is_relative: bool = False,
    ) -> None:
        self._backend, self._model, self._weights = backend, model, weights
        self._covariance, self._site, self._is_relative = covariance, site, is_relative
        self._passes: RecentlyUsed[ForwardPass] = RecentlyUsed(1)
        self._jacobians: RecentlyUsed[WindowedJacobian] = RecentlyUsed(1)

    def moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The site's values and their variances, with a row for each example, step or pixel."""
        backend, extent = self._backend, rows.extent
        forward = self._passes.get(extent, partial(self._new_pass, extent))
        forward.run(rows)  # first, since it shows the form of a user's derivatives
        path = forward, windows(extent.steps or 1, None), [self._site], Precision.FULL
        jacobian = self._jacobians.get(forward, partial(WindowedJacobian, *path))
        jacobian.refresh()
        state = forward.states[self._site.layer]
        values, largest = (
            backend.download(state.logits if self._site.logits else state.output),
            None,
        )
        if self._is_relative:
            values = values - values.max(axis=1, keepdims=True)
            is_largest = np.arange(values.shape[1]) == values.argmax(axis=1, keepdims=True)
            backend.upload(
                np.where(is_largest, 0, _NEVER), largest := backend.matrix(*values.shape)
            )

        linear = jacobian.pieces[0].jacobian
        is_shown = linear.is_fully_covered and all(io.stands_for == 1 for io in linear.layer_ios)
        is_shared = any(io.cotangent.shape[0] != extent.count for io in linear.layer_ios)
        if is_shown and self._covariance.prefers_gradients(values.size // extent.count, is_shared):
            return values, self._by_outputs(jacobian, values.shape, largest)
        return values, self._by_directions(jacobian, values.shape, largest)

    def _new_pass(self, extent: Extent) -> ForwardPass:
        batch = Batch(self._backend, self._model, extent)
        return ForwardPass(
            self._backend, self._model, batch, self._weights, True, self._site.logits
        )

    @cached_property
    def _form(self) -> QuadraticForm:
        return self._covariance.quadratic_form(self._backend)

    def _by_outputs(
        self, jacobian: WindowedJacobian, shape: tuple[int, int], largest: Array | None
    ) -> np.ndarray:
        backend, count = self._backend, jacobian.count
        cotangent, variances = backend.matrix(*shape), np.empty(shape)
        for place, unit in np.ndindex(shape[0] // count, shape[1]):
            rows = slice(place * count, (place + 1) * count)
            backend.fill(cotangent, 0)
            backend.fill(cotangent[rows, unit : unit + 1], 1)
            if largest is not None:
                backend.log_softmax_product(largest, cotangent, cotangent, transpose=True)
            layer_ios = jacobian.pieces[0].layer_ios_after(backend, {self._site: cotangent})
            variances[rows, unit] = self._form(layer_ios, count)
        return variances

    def _by_directions(
        self, jacobian: WindowedJacobian, shape: tuple[int, int], largest: Array | None
    ) -> np.ndarray:
        backend, v = self._backend, self._backend.vector(self._model.size)
        tangent, total = backend.matrix(*shape), backend.matrix(*shape)

        def add_square() -> None:
            jacobian.push_forward(v, {self._site: tangent})
            if largest is not None:
                backend.log_softmax_product(largest, tangent, tangent, transpose=False)
            backend.multiply(tangent, tangent, total, increment=True)

        replay = backend.record(add_square)
        for direction in self._covariance.directions():
            backend.upload(direction, v)
            replay()
        return backend.download(total)
