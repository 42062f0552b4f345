"""Local response normalisation."""

from hessianfree.backend import Backend
from hessianfree.backend.images import Response
from hessianfree.nn.layer import Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.nn.weightless import LinearMap, Weightless


class LRN(Weightless):
    """Local response normalisation: ``x * (k + alpha / n * sum of x² nearby) ** -beta``.

    The sum for channel c is over those from ``c - (n - 1) // 2`` to ``c + n // 2`` that exist. For
    even `n`, PyTorch's leans the other way.

    Parameters
    ----------
    n : int
        The channels in a sum.
    alpha, beta, k : float
    """

    _arguments = "n", "alpha", "beta", "k"

    def __init__(self, n: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 2.0) -> None:
        super().__init__()
        self.n, self.alpha, self.beta, self.k = Response.checked(n, alpha, beta, k)

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        if state.differentiate:
            state.work = [scratch.backend.matrix(*state.output.shape) for _ in range(2)]

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        derivatives = state.work and [each[rows] for each in state.work]
        backend.normalize(
            self._response, wiring.links[0].source[rows], derivatives, state.logits[rows]
        )

    def jacobian(self, scratch: Scratch, wiring: Wiring, state: State) -> LinearMap:
        product, band = scratch.backend.band_product, self._response.band
        x, (gains, pulls) = wiring.links[0].source, map(state.part_of, state.work)
        return LinearMap(
            lambda v, out: product(band, gains, pulls, x, v, out),
            lambda u, out, increment: product(band[::-1], gains, x, pulls, u, out, increment),
        )

    @property
    def _response(self) -> Response:
        return Response(self.n, self.alpha, self.beta, self.k)

    def __repr__(self) -> str:
        return f"LRN({self.n}, alpha={self.alpha}, beta={self.beta}, k={self.k})"
