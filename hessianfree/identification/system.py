"""The weights of a state-space layer, in the form that identification works on."""

from typing import NamedTuple, Self

import numpy as np

from hessianfree import nn


class System(NamedTuple):
    """The two matrices of `nn.StateSpace`, without its second biases and its initial state."""

    #: From the inputs, a one and the state, to the next state, the outputs and the hidden units.
    matrix: np.ndarray
    #: From the hidden units, to the next state and the outputs.
    from_hidden: np.ndarray
    order: int
    activation: str = "tanh"

    @classmethod
    def of(cls, layer: nn.StateSpace, weights: np.ndarray) -> Self:
        """That of a net's weights, whose second biases must be 0."""
        results = layer.order + layer.size
        second = (layer.hidden + 1) * results + layer.order
        first = weights[:-second].reshape(-1, results + layer.hidden)[:-1]
        from_hidden = weights[-second:][: layer.hidden * results].reshape(-1, results)
        return cls(first, from_hidden, layer.order, layer.hidden_activation)

    @property
    def hidden(self) -> int:
        """The number of hidden units."""
        return len(self.from_hidden)

    @property
    def results(self) -> int:
        """The number of states and outputs."""
        return self.from_hidden.shape[1]

    @property
    def layer(self) -> nn.StateSpace:
        """The layer that these are weights of."""
        return nn.StateSpace(self.results - self.order, self.order, self.hidden, self.activation)

    @property
    def transition(self) -> np.ndarray:
        """A view of the linear map from the state to the next."""
        return self.matrix[-self.order :, : self.order]

    @property
    def vector(self) -> np.ndarray:
        """All the numbers."""
        return np.concatenate([self.matrix.ravel(), self.from_hidden.ravel()])

    def with_vector(self, vector: np.ndarray) -> Self:
        """A system of this shape, as views of the leading numbers of a vector."""
        first, second = self.matrix.size, self.from_hidden.size
        return self._replace(
            matrix=vector[:first].reshape(self.matrix.shape),
            from_hidden=vector[first : first + second].reshape(self.from_hidden.shape),
        )

    def weights(self) -> np.ndarray:
        """As a net's ``W``."""
        biases = np.zeros(self.matrix.shape[1]), np.zeros(self.results + self.order)
        return np.concatenate([self.matrix.ravel(), biases[0], self.from_hidden.ravel(), biases[1]])

    def vector_in(self, weights: np.ndarray) -> np.ndarray:
        """The inverse of `weights`, for any vector like them."""
        second = weights[self.matrix.size + self.matrix.shape[1] :][: self.from_hidden.size]
        return np.concatenate([weights[: self.matrix.size], second])

    def in_coordinates(self, centre: np.ndarray, basis: np.ndarray) -> Self:
        """The same system for the state ``z`` with ``x = centre + z @ basis``."""
        matrix, from_hidden, n = self.matrix.copy(), self.from_hidden.copy(), self.order
        matrix[-n - 1] += centre @ matrix[-n:]
        matrix[-n - 1, :n] -= centre
        matrix[-n:] = basis @ matrix[-n:]
        for each in matrix, from_hidden:
            each[:, :n] = each[:, :n] @ np.linalg.inv(basis)
        return self._replace(matrix=matrix, from_hidden=from_hidden)

    def with_more_hidden(self, count: int, spread: float, rng: np.random.Generator) -> Self:
        """With units that have no effect yet, and whose drives have about this spread."""
        new = rng.normal(0, spread, (len(self.matrix), count))
        new[np.arange(len(new)) != len(new) - self.order - 1] /= np.sqrt(len(new) - 1)
        return self._replace(
            matrix=np.hstack([self.matrix, new]),
            from_hidden=np.pad(self.from_hidden, [(0, count), (0, 0)]),
        )

    def with_another_state(self, pole: float, rng: np.random.Generator) -> Self:
        """With a state that has no effect yet: a filtered mixture of the inputs and the others."""
        n, mixture = self.order, rng.standard_normal(len(self.matrix))
        mixture[-n - 1] = 0
        mixture *= (1 - abs(pole)) / np.linalg.norm(mixture)
        matrix = np.insert(np.pad(self.matrix, [(0, 1), (0, 0)]), n, [*mixture, pole], axis=1)
        return type(self)(matrix, np.insert(self.from_hidden, n, 0, axis=1), n + 1, self.activation)
