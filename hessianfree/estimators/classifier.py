"""The classifier."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from hessianfree.estimators.arguments import SHARED_DOC, checked_weights
from hessianfree.estimators.base import HFEstimator
from hessianfree.ffnet import FFNet
from hessianfree.support import validation
from hessianfree.support.pipeline import Form, Pipeline

_OWN_PARAMETERS = """\
    class_weight : dict, "balanced" or None, default=None
        A factor on the weights of each class's rows. "balanced" gives all classes the same sum.
"""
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
    __doc__ = __doc__.replace("\n    Attributes", _OWN_PARAMETERS + "\n    Attributes")

    class_weight: Mapping[Any, float] | str | None = None  # which released pickles lack
    _given_classes: np.ndarray | None = None

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | str = "auto",
        activation: str = "tanh",
        *,
        alpha: float | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-3,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = None,
        use_gpu: bool = False,
        dtype: str = "float64",
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            activation,
            alpha=alpha,
            max_iter=max_iter,
            tol=tol,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            n_iter_no_change=n_iter_no_change,
            warm_start=warm_start,
            random_state=random_state,
            use_gpu=use_gpu,
            dtype=dtype,
        )
        self.class_weight = class_weight

    def partial_fit(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Make one pass over rows that add to all earlier ones, be they of a `fit` or not.

        Sample weights count against those of all rows so far.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.
        classes : array_like, optional
            All labels that will ever come. The first call needs them.

        Returns
        -------
        self
        """
        with self._undone_on_failure():
            if isinstance(self.class_weight, str):
                raise ValueError("partial_fit cannot count the classes: give class_weight a dict")
            if not hasattr(self, "net_"):
                if classes is None:
                    raise ValueError("classes must be passed on the first call to partial_fit")
                self._given_classes = unique_labels(classes)
            elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
                raise ValueError(f"classes must stay {self.classes_.tolist()}, not be {classes}")
            self._partial_fit(X, y, sample_weight)
            self.__dict__.pop("_given_classes", None)
        return self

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

    def predict_proba(self, X: ArrayLike, *, moderated: bool = False) -> np.ndarray:
        """Predict the probability of each of `classes_`.

        Parameters
        ----------
        X : array_like of shape (rows, features)
        moderated : bool, default=False
            Whether to allow for the uncertainty of the weights. The most probable class stays.

        Returns
        -------
        ndarray of shape (rows, classes)
        """
        if moderated:
            self._require_posterior()
        outputs = self._computed(X, partial(FFNet.predict, moderated=moderated)).astype(float)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def jacobian(self, X: ArrayLike) -> np.ndarray:
        """Differentiate `predict_proba` by the features, in their own units.

        Parameters
        ----------
        X : array_like of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows, classes, features)
        """
        found = self._derivatives(X)
        return np.hstack([-found, found]) if found.shape[1] == 1 else found

    def _pipeline(self) -> Pipeline:
        net = self._fitted_net()
        form: Form = "two classes" if net.shape[-1] == 1 else "columns"
        return Pipeline(net, *self._units(), form)

    def _encode(self, y: Any, is_warm: bool) -> tuple[np.ndarray, str]:
        check_classification_targets(y)
        is_multilabel = type_of_target(y) == "multilabel-indicator"
        if is_warm and is_multilabel != (self._indicator_dtype is not None):
            raise ValueError("warm_start cannot change between one label per row and several")
        self._indicator_dtype: DTypeLike | None = y.dtype if is_multilabel else None
        if is_multilabel:
            if not np.isin(y := check_array(y, input_name="y"), (0, 1)).all():
                raise ValueError("with several labels per row, y must hold only 0 and 1")
            self.classes_: np.ndarray = np.arange(y.shape[1])
            return y, "logistic"

        y = column_or_1d(y, warn=True)
        labels, codes = np.unique(y, return_inverse=True)
        if not is_warm:
            self.classes_ = labels if self._given_classes is None else self._given_classes
        if len(self.classes_) == 1:
            raise ValueError(f"y must have at least two classes, but has one class: {labels[0]}")
        if unknown := set(labels.tolist()) - set(self.classes_.tolist()):
            raise ValueError(
                f"further rows cannot add classes to the first ones: {sorted(unknown)}"
            )
        one_hot = (labels[:, None] == self.classes_)[codes]
        return (one_hot[:, 1:], "logistic") if len(self.classes_) == 2 else (one_hot, "softmax")

    def _weights(self, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        if (asked := self.class_weight) is None:
            return sample_weight
        if self._indicator_dtype is not None:
            raise ValueError("class_weight needs one label per row: use sample_weight")
        labels = self.classes_.tolist()
        codes = targets[:, 0].astype(int) if len(labels) == 2 else targets.argmax(axis=1)
        if isinstance(asked, str) and asked == "balanced":
            totals = np.bincount(codes, sample_weight)
            factors = [totals[totals > 0].mean() / (total or 1) for total in totals]
        elif isinstance(asked, Mapping) and (asked.keys() <= {*labels} or asked.keys() > {*labels}):
            # A fold may lack a rare class, but an unknown key beside a missing one is a typo.
            factors = [validation.non_negative("class_weight", asked.get(x, 1)) for x in labels]
        else:
            raise ValueError(
                f'class_weight must be "balanced" or a dict with keys of {labels}, not {asked!r}'
            )
        return checked_weights(sample_weight * np.take(factors, codes), len(codes))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
