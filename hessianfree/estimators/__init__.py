"""Estimators for scikit-learn, which has to be installed."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401 (new in 1.6)
except ImportError as error:
    raise ImportError(
        "HFRegressor and HFClassifier need scikit-learn 1.6 or later, which the extra "
        "hessianfree[sklearn] installs: pip install 'scikit-learn>=1.6'"
    ) from error

from hessianfree.estimators.classifier import HFClassifier
from hessianfree.estimators.regressor import HFRegressor

__all__ = ["HFClassifier", "HFRegressor"]
