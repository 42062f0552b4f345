"""An estimator's attributes in pickles and files, where they name no private class."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from hessianfree.estimators.chain import first_block, last_block
from hessianfree.estimators.scaling import Scaling
from hessianfree.saving.estimators import SavedEstimator
from hessianfree.support import old_pickles

_SCALINGS, _LABELS = {"_inputs", "_targets"}, {"classes_", "feature_names_in_"}

old_pickles.provide_names(of_estimators=True)


class StoredEstimator(SavedEstimator, BaseEstimator):
    """An estimator with a net, the scalings of its inputs and targets, and perhaps labels."""

    _inputs: Scaling
    _targets: Scaling
    relevance_: np.ndarray

    def __getstate__(self) -> dict[str, Any]:
        return _plain(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_from_plain(state))
        if "net_" in state and "relevance_" not in state:
            self._upgrade()

    def _upgrade(self) -> None:
        """A released pickle has one decay, and its warm starts may have used constant columns."""
        self.relevance_ = np.ones(self.n_features_in_)
        net, inputs, targets = self.net_, self._inputs, self._targets
        is_read = first_block(net).matrix(net.W).any(axis=1)
        is_written = last_block(net).whole(net.W).any(axis=0)
        self._inputs = inputs._replace(is_constant=inputs.is_constant & ~is_read)
        self._targets = targets._replace(is_constant=targets.is_constant & ~is_written)

    def _fitted_state(self) -> dict[str, Any]:
        state = _plain(super()._fitted_state())  # a file's arrays hold only numbers
        labels = {name: state[name] for name in _LABELS & state.keys()}
        return state | {name: (_as_list(x), x.dtype.str) for name, x in labels.items()}

    def _restore_fitted(self, state: dict[str, Any]) -> None:
        labels = {name: np.array(*state[name]) for name in _LABELS & state.keys()}
        super()._restore_fitted(_from_plain(state) | labels)


def _as_list(labels: np.ndarray) -> list[Any]:
    """Dates and durations become counts of their dtype's unit."""
    return (labels.view(np.int64) if labels.dtype.kind in "mM" else labels).tolist()


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return state | {name: tuple(state[name]) for name in _SCALINGS & state.keys()}


def _from_plain(state: dict[str, Any]) -> dict[str, Any]:
    return state | {name: Scaling(*state[name]) for name in _SCALINGS & state.keys()}
