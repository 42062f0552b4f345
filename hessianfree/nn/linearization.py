"""A model's two derivative passes, jvp and vjp."""

from collections.abc import Collection, Sequence

from hessianfree.backend import Array, Chain
from hessianfree.nn.assembly import Assembly
from hessianfree.nn.chain import ChainPasses
from hessianfree.nn.layer_io import tile
from hessianfree.nn.model import Model, Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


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
    layer_ios : list of LayerIO
        Of the layers that the sites depend on.
    is_fully_covered : bool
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
        self._passes, self._loads = [], []
        for passes in assembly.passes(weights):
            self._passes.append(passes)
            self._loads.append(scratch.take_loads())
        self.layer_ios = [io for layer in self._passes for io in layer.layer_ios()]
        self._idle = [block for key, block in model.blocks.items() if key[1] not in assembly.active]
        covered = [block for io in self.layer_ios for block in io.blocks]
        self.is_fully_covered = tile([*covered, *self._idle], model.size)

    @property
    def as_chain(self) -> Chain | None:
        """The chain that does all the work, if one does."""
        match self._passes:
            case [ChainPasses(chain=chain)] if not self._idle:
                return chain
        return None

    def jvp(self, v: Array) -> None:
        """``signals = J v``."""
        if self._passes:
            self._load_and_start(v)
        for layer in self._passes[1:]:
            layer.jvp(v)

    def vjp(self, out: Array | None) -> None:
        """``out = Jᵀ signals``, overwriting them. Without `out`, it only fills the layer IOs."""
        for site, signal in self._signals.items():
            signal.started = site in self.signals
        if out is not None:
            for block in self._idle:
                self._backend.fill(out[block.start : block.stop], 0)
        try:
            for layer in reversed(self._passes):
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
            self._passes[0].jvp(v)
        finally:
            if later_loads:
                self._backend.join()
