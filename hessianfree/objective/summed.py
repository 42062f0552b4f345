"""An objective that is a sum of others, over the chunks of a batch or over processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.objective.contract import Curvature, Objective, Piece
from hessianfree.objective.criterion import read_loss


class Summed(ABC):
    """The maths of the sum. Its terms have been divided by the count of all the examples.

    It keeps its value and its gradient until `forget`.
    """

    #: How many vectors like the weights it has.
    VECTORS = 2

    is_split = True
    count: int

    def __init__(self, backend: Backend, weights: Array) -> None:
        self.backend, self.weights = backend, weights
        size = weights.shape[0]
        self._gradient, self._addend = backend.vector(size), backend.vector(size)
        self._total, self._scalars = backend.vector(1, np.float64), backend.vector(3, np.float64)
        self._tried: Array = None
        self.forget()

    @abstractmethod
    def terms(self) -> Iterator[Objective]:
        """The terms in this process, of which there is at least one. Each lasts until the next."""

    @abstractmethod
    def part(self, count: int, seed: int) -> Objective:
        """As for any `Objective`."""

    def all_reduce(self, array: Array) -> None:  # noqa: B027
        """As for any `Objective`."""

    def forget(self) -> None:
        """Follow a change of the rows, the weights or the loss."""
        self._value: float | None = None
        self._has_gradient = False

    def pieces(self) -> Iterator[Piece]:
        return (piece for term in self.terms() for piece in term.pieces())

    def value(self) -> float:
        if self._value is None:
            self._value = self.value_at(None)
        return self._value

    def value_at(self, weights: Array) -> float:
        self.write_value(self._total, weights)
        return read_loss(self.backend.download(self._total))

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        if weights is None and self._value is not None:
            self.backend.upload(np.array([self._value]), out)
            return
        self._tried = self._tried if weights is None else weights
        self._sum(lambda term, into: term.write_value(into, weights), out, self._scalars[:1])

    def gradient(self) -> Array:
        if not self._has_gradient:
            self._sum_vectors(lambda term: term.gradient())
            self._has_gradient = True
        return self._gradient

    def gradient_after_trial(self) -> Array | None:
        def of_term(term: Objective) -> Array:
            term.write_value(self._total, self._tried)  # another term may have taken its buffers
            return term.gradient_after_trial()

        self._has_gradient = False
        self._sum_vectors(of_term)
        return self._gradient

    def curvature(self, precision: Precision) -> Curvature:
        return Curvature(
            partial(self._apply, precision),
            recordable=False,
            on_plane=partial(self._on_plane, precision),
            recover=partial(self._recover, precision),
        )

    def replay_key(self) -> None:
        return None

    def _apply(self, precision: Precision, v: Array, out: Array) -> None:
        self._sum(lambda term, into: term.curvature(precision).apply(v, into), out, self._addend)

    def _on_plane(self, precision: Precision, u: Array, v: Array, out: Array) -> None:
        def of_term(term: Objective, into: Array) -> None:
            on_plane = term.curvature(precision).on_plane
            assert on_plane is not None
            on_plane(u, v, into)

        self._sum(of_term, out, self._scalars)

    def _recover(self, precision: Precision) -> None:
        for term in self.terms():
            if recover := term.curvature(precision).recover:
                recover()

    def _sum_vectors(self, of_term: Callable[[Objective], Array]) -> None:
        self._sum(
            lambda term, into: self.backend.copy(of_term(term), into), self._gradient, self._addend
        )

    def _sum(self, write: Callable[[Objective, Array], None], out: Array, spare: Array) -> None:
        for index, term in enumerate(self.terms()):
            write(term, spare if index else out)
            if index:
                self.backend.combine(1, out, 1, spare, out)
        self.all_reduce(out)
