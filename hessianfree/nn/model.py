"""A graph of layers, and the three sweeps over it: forward, jvp and vjp."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import runs_on_device
from hessianfree.nn.layer import Layer, Link, Signals, State
from hessianfree.nn.parameters import lay_out
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nonlinearities import Linear, Nonlinearity
from hessianfree.nonlinearities.base import formula_of, is_plain


class Site(NamedTuple):
    """A place that a loss reads: a layer's output, or the input of its nonlinearity."""

    layer: int
    logits: bool = False


class Model:
    """Layers, their connections, and the layout of their weights. It holds no arrays.

    Parameters
    ----------
    layers : sequence of Layer
    conns : mapping
        For each layer, the later layers that it feeds, in the order of their weights.
    """

    def __init__(self, layers: Sequence[Layer], conns: Mapping[int, Sequence[int]]) -> None:
        self.layers = tuple(layers)
        self.conns = conns
        self.last = len(layers) - 1
        self.blocks = lay_out(
            {
                (pre, post): (layers[pre].size, layers[post].size)
                for pre in sorted(conns)
                for post in conns[pre]
            }
        )
        self.size = max((block.stop for block in self.blocks.values()), default=0)
        self.sources = [
            [pre for pre, post in self.blocks if post == index] for index in range(len(layers))
        ]

    @property
    def recordable(self) -> bool:
        """Whether the forward sweep calls nothing but primitives."""
        return all(runs_on_device(layer.activation) for layer in self.layers)

    def with_activations(self, activations: Sequence[Nonlinearity]) -> "Model":
        """The model with these nonlinearities: itself, if they are the ones that it has."""
        pairs = list(zip(self.layers, activations, strict=True))
        if all(layer.activation is activation for layer, activation in pairs):
            return self
        return Model([layer.with_activation(activation) for layer, activation in pairs], self.conns)

    def fingerprint(self) -> Hashable:
        """Everything about the nonlinearities that a recorded sweep freezes."""
        activations = [layer.activation for layer in self.layers]
        return tuple((id(each), runs_on_device(each), formula_of(each)) for each in activations)

    def new_states(
        self, backend: Backend, inputs: Array, differentiate: bool, keep_logits: bool
    ) -> list[State]:
        """Allocate the results of forward sweeps over whatever `inputs` will hold."""
        rows = inputs.shape[0]
        first, *others = self.layers
        passes_through = is_plain(first.activation, Linear)
        output = inputs if passes_through else backend.matrix(rows, first.size)
        states = [State(inputs, output, differentiate)]
        for layer in others:
            output = backend.matrix(rows, layer.size)
            states.append(State(output, output, differentiate))
        if keep_logits:
            states[-1].logits = backend.matrix(*output.shape)
        return states

    def forward(self, backend: Backend, weights: Array, states: Sequence[State]) -> None:
        """Fill `states`."""
        for index, layer in enumerate(self.layers):
            layer.forward(backend, self.links(index, states, {}), weights, states[index])

    def links(
        self, post: int, states: Sequence[State], signals: Mapping[Site, Signal]
    ) -> list[Link]:
        """The connections into a layer."""
        return [
            Link(self.blocks[pre, post], states[pre].output, signals.get(Site(pre)))
            for pre in self.sources[post]
        ]

    def between_weights_and(self, sites: Collection[Site]) -> set[Site]:
        """The sites that depend on a weight and either are among `sites` or feed one."""
        found = set(sites)
        for index in reversed(range(len(self.layers))):
            if Site(index) in found or Site(index, logits=True) in found:
                found.update(Site(pre) for pre in self.sources[index])
        return {site for site in found if self.sources[site.layer]}


class Linearization:
    """The Jacobian of some sites with respect to the weights, as its two products.

    It reads `weights` and `states` as they were at the last ``scratch.refresh()``.

    Attributes
    ----------
    signals : dict
        For each of the sites that a weight can change, the matrix in which `jvp` leaves its
        tangent and `vjp` expects its cotangent.
    """

    def __init__(
        self,
        model: Model,
        scratch: Scratch,
        weights: Array,
        states: Sequence[State],
        sites: Collection[Site],
    ) -> None:
        self.scratch = scratch
        self._signals = {
            site: Signal(scratch.matrix(*states[site.layer].output.shape))
            for site in model.between_weights_and(sites)
        }
        self.signals = {site: self._signals[site].array for site in sites if site in self._signals}
        swept = sorted({site.layer for site in self._signals})
        self._sweeps = [
            model.layers[index].linearize(
                scratch,
                model.links(index, states, self._signals),
                weights,
                states[index],
                Signals(self._signals.get(Site(index, True)), self._signals.get(Site(index))),
            )
            for index in swept
        ]
        self._idle = [block for (_, post), block in model.blocks.items() if post not in swept]

    def jvp(self, v: Array) -> None:
        """``signals = J v``."""
        for layer in self._sweeps:
            layer.jvp(v)

    def vjp(self, out: Array) -> None:
        """``out = Jᵀ signals``, which overwrites the signals."""
        for site, signal in self._signals.items():
            signal.started = site in self.signals
        for block in self._idle:
            self.scratch.backend.fill(out[block.start : block.stop], 0)
        for layer in reversed(self._sweeps):
            layer.vjp(out)
        self.scratch.backend.join()
