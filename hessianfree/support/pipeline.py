"""What an estimator does around its net, as plain data for an export."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

#: A single output may lose its axis, or become the probabilities of two classes.
Form: TypeAlias = Literal["columns", "vector", "two classes"]


class Pipeline(NamedTuple):
    """Inputs are standardised and delayed; the net's outputs are brought back to their units."""

    net: Any
    #: Each starts with the mean and the scale of the columns.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    form: Form
    #: The steps by which each input is late. Its first value fills them.
    delays: Sequence[int] = ()
