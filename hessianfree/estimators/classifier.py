"""The classifier."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from hessianfree.estimators.base import SHARED_DOC, HFEstimator

_OWN_ATTRIBUTES = """\
    classes_ : ndarray
        The labels in sorted order; or for several labels per row, the numbers of their columns.
"""


class HFClassifier(ClassifierMixin, HFEstimator):
    """A neural network for classification, trained by Hessian-free optimization.

    It standardises the inputs, and minimises the cross-entropy. Two classes share a logistic
    output, and more get a softmax. A matrix of 0 and 1 as `y` gets a logistic output per column.
    """

    __doc__ = (__doc__ or "").rstrip(" ") + SHARED_DOC + _OWN_ATTRIBUTES

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class, or whether each label applies.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows,), or (rows, labels)
        """
        probabilities = self.predict_proba(X)
        if self._indicator_dtype is not None:
            return (probabilities > 0.5).astype(self._indicator_dtype)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probability of each of `classes_`.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows, classes)
        """
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def _encode(self, y: Any, is_warm: bool) -> tuple[np.ndarray, str]:
        check_classification_targets(y)
        is_multilabel = type_of_target(y) == "multilabel-indicator"
        if is_warm and is_multilabel != (self._indicator_dtype is not None):
            raise ValueError("warm_start cannot change between one label per row and several")
        self._indicator_dtype: np.dtype | None = y.dtype if is_multilabel else None
        if is_multilabel:
            if not np.isin(y := check_array(y, input_name="y"), (0, 1)).all():
                raise ValueError("with several labels per row, y must hold only 0 and 1")
            self.classes_: np.ndarray = np.arange(y.shape[1])
            return y, "logistic"

        y = column_or_1d(y, warn=True)
        labels, codes = np.unique(y, return_inverse=True)
        if not is_warm:
            self.classes_ = labels
        if len(self.classes_) == 1:
            raise ValueError(f"y must have at least two classes, but has one class: {labels[0]}")
        if unknown := set(labels.tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"warm_start cannot add classes to the last fit's: {sorted(unknown)}")
        one_hot = (labels[:, None] == self.classes_)[codes]
        return (one_hot[:, 1:], "logistic") if len(self.classes_) == 2 else (one_hot, "softmax")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
