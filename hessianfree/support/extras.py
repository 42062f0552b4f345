"""Importing an optional library, or saying which extra installs it."""

import importlib
from typing import Any

_LIBRARIES = {
    "matplotlib": ("matplotlib", "demos"),
    "mpi4py": ("mpi4py and an MPI library", "mpi"),
    "nonlinear_benchmarks": ("nonlinear-benchmarks", "silverbox"),
    "sklearn": ("scikit-learn 1.6 or later", "sklearn"),
    "sympy": ("SymPy", "formula"),
    "torch": ("PyTorch", "torch"),
}


def how_to_install(extra: str) -> str:
    """The advice for an error. It goes by path, because the name on PyPI is the predecessor's."""
    return (
        f"""install the extra "{extra}": pip install ".[{extra}]" in hessianfree's source folder"""
    )


def missing(module: str, user: str, error: Exception) -> ImportError:
    """The error for when `user` cannot import an optional module."""
    library, extra = _LIBRARIES[module.partition(".")[0]]
    return ImportError(f"{user} needs {library} ({error}): {how_to_install(extra)}")


def require(module: str, user: str) -> Any:
    """Import an optional module that `user`, a few words for the error, needs."""
    try:
        importlib.import_module(module.partition(".")[0])
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:  # the second is mpi4py's, without an MPI library
        raise missing(module, user, error) from error
