"""The signals and the passes that a linearization is made of.

Plain dense layers in a row have two shortcuts. Narrow ones form a chain. A wider one's source
gets a signal with room, so that ``nn/affine_products.py`` can find its tangent in one product.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from hessianfree.backend import Array, Precision
from hessianfree.nn.chain import ChainPasses, Member, as_member, is_plain_dense
from hessianfree.nn.flatten import FlattenPasses
from hessianfree.nn.layer import Passes, Signals
from hessianfree.nn.model import Model, Site
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.state import State


class Assembly:
    """Allocates what lies between the weights and some sites.

    Attributes
    ----------
    active : list of int
        The layers that have passes.
    signals : dict
        For each site on the way.
    """

    def __init__(
        self,
        model: Model,
        scratch: Scratch,
        states: Sequence[State],
        sites: Collection[Site],
        by_inputs: bool,
    ) -> None:
        self._model, self._scratch, self._states = model, scratch, states
        needed = sorted(model.between_weights_and(sites, by_inputs))
        self.active = sorted({site.layer for site in needed if site.layer or not by_inputs})
        self._plain = {i for i in self.active if is_plain_dense(model.layers[i], model.sources[i])}
        self._inner = self._inner_outputs(sites)
        self.signals = {site: self._new_signal(site) for site in needed}

    def passes(self, weights: Array) -> Iterator[Passes]:
        """From the bottom up. Each is allocated when it is asked for."""
        model, scratch, signals = self._model, self._scratch, self.signals
        chain: list[Member] = []
        if 0 not in self.active and (flat := signals.get(Site(0, flat=True))):
            yield FlattenPasses(scratch.backend, signals[Site(0)], flat)
        for index in self.active:
            wiring, state = model.wiring(index, weights, self._states, signals), self._states[index]
            own = Signals(signals.get(Site(index, logits=True)), signals.get(Site(index)))
            member = as_member(scratch, wiring, state, own) if index in self._plain else None
            if chain and not (member and self._continues(chain, member, index)):
                yield ChainPasses(scratch, weights, chain)
                chain = []
            if member:
                chain.append(member)
                continue
            yield model.layers[index].linearize(scratch, wiring, state, own)
            if flat := signals.get(Site(index, flat=True)):
                yield FlattenPasses(scratch.backend, signals[Site(index)], flat)
        if chain:
            yield ChainPasses(scratch, weights, chain)

    def _inner_outputs(self, sites: Collection[Site]) -> set[Site]:
        """Those of plain layers that nothing reads but the next layer, which is plain too."""
        sources = self._model.sources
        readers = Counter(source for index in self.active for source in sources[index])
        return {
            Site(index)
            for index in self._plain
            if index + 1 in self._plain and index in sources[index + 1] and readers[index] == 1
        } - set(sites)

    def _new_signal(self, site: Site) -> Signal:
        state = self._states[site.layer]
        shape = (state.flat if site.flat else state.output).shape
        if self._needs_room(site, shape):
            return self._scratch.signal_with_room(*shape)
        return Signal(self._scratch.signal_matrix(*shape))

    def _needs_room(self, site: Site, shape: tuple[int, int]) -> bool:
        model, precision = self._model, self._scratch.precision
        # The windows of a sequence share their signals, but not their sources.
        if site not in self._inner or model.sequential or precision is Precision.FULL:
            return False
        units = model.layers[site.layer + 1].size
        return not self._scratch.backend.can_chain(shape, units, precision)

    def _continues(self, chain: Sequence[Member], member: Member, index: int) -> bool:
        return (
            Site(index - 1) in self._inner
            and member.link.block.start == chain[-1].link.block.stop
            and len(chain) < self._scratch.backend.longest_chain
        )
