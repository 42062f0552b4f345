"""The file of an estimator: that of its net, with its parameters and what it has learnt."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from hessianfree.saving import nets
from hessianfree.support import archive


class SavedEstimator:
    """Mixed into an estimator whose fit leaves a `net_`, and plain data in other attributes."""

    net_: Any
    get_params: Callable[..., dict[str, Any]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one ``.npz`` file, for `hf.load`.

        Parameters
        ----------
        path : str or path
            It is used as it is, and replaced only once the new file is complete.
        """
        net, parameters = self._fitted_net(), self.get_params(deep=False)
        kind = next(each for each in type(self).__mro__ if each.__module__.startswith(nets.FORMAT))
        entry = {"class": kind.__name__, "parameters": parameters, "fitted": self._fitted_state()}
        with net._learner.lock.taken():
            archive.write(path, nets.describe(net)[0] | {"estimator": entry})

    def _fitted_net(self) -> Any:
        """`net_`, or the error that scikit-learn expects before a fit."""
        if "net_" in vars(self):
            return self.net_
        try:
            from sklearn.exceptions import NotFittedError
        except ImportError:
            NotFittedError = AttributeError
        raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _fitted_state(self) -> dict[str, Any]:
        """All that the fit has left beside the net, as plain data."""
        others = {"net_", *self.get_params(deep=False)}
        return {name: value for name, value in vars(self).items() if name not in others}

    def _restore_fitted(self, state: dict[str, Any]) -> None:
        """The inverse of `_fitted_state`. The net is in place already."""
        vars(self).update(state)


def rebuild(entry: dict[str, Any], net: Any, kinds: Mapping[str, Callable[[], Any]]) -> Any:
    """The estimator of a file's entry, on the device of its net. `kinds` give the classes."""
    if entry["class"] not in kinds:
        raise ValueError(f"{entry['class']!r} is not one of the library's estimators")
    estimator = kinds[entry["class"]]()(**entry["parameters"] | {"use_gpu": net.use_gpu})
    estimator.net_ = net
    estimator._restore_fitted(entry["fitted"])
    return estimator
