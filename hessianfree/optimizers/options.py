"""What a user has asked of the Gauss-Newton stepper."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np


class Options(NamedTuple):
    """An optimizer's settings at one time, once it has checked them."""

    #: "auto", "diagonal", "kronecker", "exact", None, or "user" for `operator`.
    preconditioner: str | None
    iterations: int
    tolerance: float
    operator: Any = None
    curvature_batch: int | None = None
    weight_decay: float = 0.0
    precision: str = "full"
    #: A user's replacement for CG. Given a start and a gradient, it returns numbered solutions.
    solve: Callable[[np.ndarray, np.ndarray], list[tuple[int, np.ndarray]]] | None = None
    #: The same object for as long as the updates are for the same model.
    model: Hashable = None
    #: Called with each `UpdateReport`.
    on_report: Callable[[Any], None] = lambda report: None
