"""The regressor."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from hessianfree.estimators.base import SHARED_DOC, HFEstimator


class HFRegressor(MultiOutputMixin, RegressorMixin, HFEstimator):
    """A neural network for regression, trained by Hessian-free optimization.

    It standardises inputs and targets, and minimises half the squared error.
    """

    __doc__ = (__doc__ or "").rstrip(" ") + SHARED_DOC

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows,), or (rows, outputs) if there are several
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, is_warm: bool) -> tuple[np.ndarray, str]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y.reshape(len(y), -1), "linear"
