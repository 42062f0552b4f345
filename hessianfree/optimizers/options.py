"""What a user has asked of the Gauss-Newton stepper."""

from collections.abc import Callable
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
    #: That of ``W`` itself. It is 0 if the stepper has an automatic one instead.
    weight_decay: float = 0.0
    has_automatic_decay: bool = False
    precision: str = "full"
    #: A user's replacement for CG. Given a start and a gradient, it returns numbered solutions.
    solve: Callable[[np.ndarray, np.ndarray], list[tuple[int, np.ndarray]]] | None = None
    #: A weak reference to what the updates are for, which only tells one model from another.
    model: Callable[[], object] | None = None
    #: Called with each `UpdateReport`.
    on_report: Callable[[Any], None] = lambda report: None
