"""An estimator's parameters and the arguments of its methods: what they mean, and their checks."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, gen_batches

from hessianfree.support import validation

SHARED_DOC = """
    A standardised input is shrunk further if it reaches beyond ±4, so that a rare indicator does
    not swamp the rest. A constant input is ignored, until later rows vary.

    Parameters
    ----------
    hidden_layer_sizes : "auto", int or sequence of int, default="auto"
        The units of each hidden layer. ``()`` gives a linear model. "auto" is ``(32,)``. If a
        regression with a decay for each input turns out far from linear, it spends any passes that
        are left on ``(20, 10)``, and keeps that if its evidence is higher.
    activation : {"tanh", "relu", "logistic", "identity"}, default="tanh"
        The nonlinearity of the hidden layers.
    alpha : "auto" or float, default="auto"
        ``alpha / 2 * |W|²``, biases included, is added to the sum of the rows' losses. "auto"
        chooses it by the evidence, and a decay for each input with it: see `relevance_`.
    max_iter : int, default=300
        The most passes over the data.
    tol : float, default=1e-3
        Training ends when four passes with the final `alpha` lower the objective by less than
        this share of it; or when six with "auto" raise the log evidence by less, per target.
    early_stopping : bool, default=False
        Whether to hold rows out, stop when their loss no longer falls, and keep the weights with
        which it was lowest.
    validation_fraction : float, default=0.1
        The share of the distinct rows that `early_stopping` holds out.
    n_iter_no_change : int, default=10
        How many passes `early_stopping` waits for a lower validation loss.
    warm_start : bool, default=False
        Whether `fit` goes on from the last fit, with its weights, scaling and classes. A few new
        rows then add to the earlier ones, as in `partial_fit`.
    random_state : int, RandomState or None, default=None
        The source of initial weights, batches and the validation rows.
    use_gpu : bool, default=False
        Whether to compute on the GPU. It may be changed between `fit` and `predict`.
    dtype : {"float64", "float32"}, default="float64"
        The precision of the net.

    Attributes
    ----------
    net_ : FFNet
        The trained net. It works on standardised values, with each input times its relevance.
    alpha_ : float
        The `alpha` that it was trained with.
    relevance_ : ndarray of shape (features,)
        The weights of a standardised input have the decay ``alpha_ / relevance_**2``, so a useless
        one is near 0 beside the others. All are 1 if there is one decay for all.
    n_iter_ : int
        The passes that the last fit made with that net.
    loss_curve_ : list of float
        The mean training loss after each of them, without the penalty.
    validation_loss_curve_ : list of float or None
        The same on the validation rows; None without `early_stopping`.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if `X` had names for its columns.
"""

_CHOICES = {
    "activation": ("tanh", "relu", "logistic", "identity"),
    "dtype": ("float64", "float32"),
    **dict.fromkeys(["early_stopping", "warm_start", "use_gpu"], (False, True)),
}
# The entries of a sparse matrix that are filled in at once: for a fit, and for a prediction.
_MOST_VALUES, _CHUNK_VALUES = 2**28, 2**22


def require_valid(parameters: dict[str, Any]) -> None:
    """Refuse a bad parameter by its name, and as scikit-learn does, with a `ValueError`."""
    try:
        _require_valid(parameters)
    except TypeError as error:
        raise ValueError(*error.args) from None


def _require_valid(parameters: dict[str, Any]) -> None:
    if not isinstance(sizes := parameters["hidden_layer_sizes"], str):
        for size in np.atleast_1d(sizes).tolist():
            validation.whole_number("each of hidden_layer_sizes", size, 1)
    elif sizes != "auto":
        raise ValueError(f'hidden_layer_sizes must be "auto" or whole numbers, not {sizes!r}')
    for name, choices in _CHOICES.items():
        if not np.isscalar(value := parameters[name]) or value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    for name in "max_iter", "n_iter_no_change":
        validation.whole_number(name, parameters[name], 1)
    validation.non_negative("tol", parameters["tol"])
    if not isinstance(alpha := parameters["alpha"], str):
        validation.non_negative("alpha", alpha)
    elif alpha != "auto":
        raise ValueError(f'alpha must be "auto" or a number, not {alpha!r}')
    if validation.positive("validation_fraction", parameters["validation_fraction"]) >= 1:
        raise ValueError("validation_fraction must be below 1")


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """A weight for each row."""
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), not {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must be at least 0, not {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must not be zero for every row")
    return weights


def checked_gradients(dy: Any, shape: tuple[int, ...], names: np.ndarray | None) -> np.ndarray:
    """`dy` with the axes (rows, outputs, features). `names` are those of the features."""
    values = validation.real_array("dy", dense(dy), np.float64)
    given, known = list(getattr(dy, "columns", ())), [] if names is None else list(names)
    if set(given) & set(known):
        if strangers := [name for name in given if name not in known or given.count(name) > 1]:
            raise ValueError(f"dy's columns must be distinct ones of X, but it has {strangers}")
        named, values = values, np.full((len(values), len(known)), np.nan)
        values[:, [known.index(name) for name in given]] = named
    validation.require_finite("dy", values, allow_nan=True)
    rows, outputs, features = shape
    allowed = [(rows, features)] * (outputs == 1) + [shape]
    allowed += [(rows, outputs), *[(rows,)] * (outputs == 1)] * (features == 1)
    if values.shape not in allowed:
        raise ValueError(
            f"dy must have shape {allowed[0]}, not {values.shape}; give NaN for a derivative that "
            "was not measured"
        )
    return values.reshape(shape)


def dense(X: Any) -> np.ndarray:
    """All rows of a matrix that may be sparse."""
    if not sparse.issparse(X):
        return X
    if (values := X.shape[0] * X.shape[1]) > _MOST_VALUES:
        raise ValueError(
            f"a fit fills in the zeros of a sparse X, and {X.shape[0]:,} by {X.shape[1]:,} would "
            f"take {values * 8 / 2**30:,.1f} GiB: give partial_fit up to "
            f"{_MOST_VALUES // X.shape[1]:,} rows at a time, or reduce the columns first"
        )
    return X.toarray()


def dense_chunks(X: Any) -> Iterator[np.ndarray]:
    """The rows of a matrix that may be sparse, a few at a time."""
    return (dense(X[rows]) for rows in gen_batches(X.shape[0], _CHUNK_VALUES // X.shape[1] or 1))
