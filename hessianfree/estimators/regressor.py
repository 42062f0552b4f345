"""The regressor."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from hessianfree.estimators.arguments import SHARED_DOC
from hessianfree.estimators.base import HFEstimator
from hessianfree.ffnet import FFNet
from hessianfree.support.pipeline import Form, Pipeline


class HFRegressor(MultiOutputMixin, RegressorMixin, HFEstimator):
    """A neural network for regression, trained by Hessian-free optimization.

    It standardises inputs and targets, and minimises half the squared error. Where each input gets
    its own decay, several targets are then rescaled to have the same noise, so that a noisy one
    does not spoil a precise one.
    """

    __doc__ = (__doc__ or "").rstrip(" ") + SHARED_DOC

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        dy: ArrayLike | None = None,
    ) -> Self:
        """Train a net. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (rows, features)
        y : array_like of shape (rows,) or (rows, outputs)
        sample_weight : array_like of shape (rows,), optional
            How many observations each row stands for. Weights with a mean below 1 are scaled up
            to that mean.
        dy : array_like of shape (rows, features) or (rows, outputs, features), optional
            Measured derivatives of `y` by `X`, in their units, with NaN for any that are missing.
            A table may name just some of `X`'s columns. Those by each feature are weighted by their
            own noise, which the fit estimates. A warm start with them fits only the rows that it is
            given.

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, dy)

    def predict(self, X: ArrayLike, return_std: bool = False, *, include_noise: bool = True) -> Any:
        """Predict the targets.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        return_std : bool, default=False
            Whether to return the standard deviation of a new observation too. Its noise grows or
            shrinks with the prediction, if that of the training rows clearly did.
        include_noise : bool, default=True
            False leaves only the model's own uncertainty in it.

        Returns
        -------
        ndarray of shape (rows,), or (rows, outputs) if there are several; two with `return_std`
        """
        outputs = _squeezed(self._outputs(X))
        if not return_std:
            return outputs
        self._require_posterior()
        with_std = partial(FFNet.predict, return_std=True, include_noise=include_noise)
        deviations = self._computed(X, lambda net, inputs: with_std(net, inputs)[1])
        return outputs, _squeezed(deviations * self._targets.scale)

    @property
    def noise_std_(self) -> Any:
        """The standard deviation of the noise over all rows: a number, or one for each target."""
        if (posterior := self.net_.posterior) is None or posterior.noise_std is None:
            raise AttributeError("noise_std_ needs a posterior: call fit or fit_posterior")
        return np.squeeze(posterior.noise_std * self._targets.scale)[()]

    def jacobian(self, X: ArrayLike) -> np.ndarray:
        """Differentiate `predict` by the features, in their own units and the targets'.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows, features), or (rows, outputs, features) if there are several
        """
        return _squeezed(self._derivatives(X))

    def _pipeline(self) -> Pipeline:
        net = self._fitted_net()
        form: Form = "vector" if net.shape[-1] == 1 else "columns"
        return Pipeline(net, *self._units(), form)

    def _encode(self, y: Any, is_warm: bool) -> tuple[np.ndarray, str]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y.reshape(len(y), -1), "linear"


def _squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns
