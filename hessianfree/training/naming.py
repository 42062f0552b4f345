"""How a net comes to know the names of its columns: from the first table that it is trained on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner


@contextmanager
def columns_named(learner: Learner, inputs: Any, targets: Any) -> Iterator[None]:
    """Train with the names of these data inside. A call that fails before it trains leaves none."""
    before = learner.format
    learner.format = before.named_after(inputs, targets)
    weights = None if learner.format.names == before.names else learner.weights.copy()
    try:
        yield
    except BaseException:
        if weights is None or np.array_equal(weights, learner.weights.copy()):
            learner.format = learner.format.with_names(*before.names)
        raise


def share_column_names(learner: Learner, data: Feed, test: Any) -> None:
    """Give all processes the names that any has, or refuse tables that were read in two orders."""
    own = learner.format
    in_use = own if test is None or len(test) != 2 else own.named_after(*test)
    known, used = zip(*data.gather((own.names, in_use.names)), strict=True)
    shared = [next(filter(None, side), None) for side in zip(*known, strict=True)]
    for rank, sides in enumerate(used):
        for names, expected in zip(sides, shared, strict=True):
            if names and expected and names != expected and len(used) > 1:
                raise ValueError(
                    "all processes must have the same columns in the same order, "
                    f"{list(expected)}, but rank {rank} has {list(names)}"
                )
    learner.format = own.with_names(*shared)
