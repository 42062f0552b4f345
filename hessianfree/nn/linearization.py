"""A model's two derivative sweeps, jvp and vjp."""

from collections.abc import Collection, Sequence

from hessianfree.backend import Array, Chain
from hessianfree.nn.assembly import Assembly
from hessianfree.nn.chain import ChainSweeps
from hessianfree.nn.model import Model, Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.nn.taps import tile


class Linearization:
    """The Jacobian of some sites with respect to the weights, as its two products.

    It reads `weights` and `states` as they were at the last ``scratch.refresh()``.

    Attributes
    ----------
    signals : dict
        For each of the sites that a weight can change, the matrix in which `jvp` leaves its
        tangent and `vjp` expects its cotangent.
    of_inputs : array or None
        With `by_inputs`, the first layer's output varies freely, and this is its signal.
    taps : list of Tap
        Of the layers that the sites depend on.
    is_fully_tapped : bool
        Whether those show all the weights that the sites depend on. A user's layer need not.
    """

    def __init__(
        self,
        model: Model,
        scratch: Scratch,
        weights: Array,
        states: Sequence[State],
        sites: Collection[Site],
        by_inputs: bool = False,
    ) -> None:
        self._backend = scratch.backend
        assembly = Assembly(model, scratch, states, sites, by_inputs)
        self._signals = assembly.signals
        self.signals = {site: self._signals[site].array for site in sites if site in self._signals}
        self.of_inputs = self._signals[Site(0)].array if by_inputs else None
        self._sweeps, self._loads = [], []
        for sweeps in assembly.sweeps(weights):
            self._sweeps.append(sweeps)
            self._loads.append(scratch.take_loads())
        self.taps = [tap for layer in self._sweeps for tap in layer.taps()]
        self._idle = [block for key, block in model.blocks.items() if key[1] not in assembly.swept]
        tapped = [block for tap in self.taps for block in tap.blocks]
        self.is_fully_tapped = tile([*tapped, *self._idle], model.size)

    @property
    def as_chain(self) -> Chain | None:
        """The chain that does all the work, if one does."""
        match self._sweeps:
            case [ChainSweeps(chain=chain)] if not self._idle:
                return chain
        return None

    def jvp(self, v: Array) -> None:
        """``signals = J v``."""
        if self._sweeps:
            self._load_and_start(v)
        for layer in self._sweeps[1:]:
            layer.jvp(v)

    def vjp(self, out: Array | None) -> None:
        """``out = Jᵀ signals``, which overwrites the signals. Without `out`, it only fills taps."""
        for site, signal in self._signals.items():
            signal.started = site in self.signals
        if out is not None:
            for block in self._idle:
                self._backend.fill(out[block.start : block.stop], 0)
        try:
            for layer in reversed(self._sweeps):
                layer.vjp(out)
        finally:
            self._backend.join()

    def _load_and_start(self, v: Array) -> None:
        """The first layer's tangent, and beside it the loads of the later layers."""
        later_loads = [load for loads in self._loads[1:] for load in loads]
        try:
            for load in later_loads:
                with self._backend.branch():
                    load(v)
            for load in self._loads[0]:
                load(v)
            self._sweeps[0].jvp(v)
        finally:
            if later_loads:
                self._backend.join()
