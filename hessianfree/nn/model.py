"""A graph of layers, and its forward sweep."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn import activation
from hessianfree.nn.layer import Layer, Link, Wiring
from hessianfree.nn.parameters import lay_out
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.state import State
from hessianfree.nonlinearities import Linear, Nonlinearity
from hessianfree.nonlinearities.base import is_plain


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
    sequential : bool
        Whether an example is a sequence.
    """

    def __init__(
        self, layers: Sequence[Layer], conns: Mapping[int, Sequence[int]], sequential: bool
    ) -> None:
        for index, layer in enumerate(layers):
            if layer.remembers and not sequential:
                raise ValueError(
                    f"layer {index}, {layer!r}, is recurrent or stateful, and an FFNet has no time "
                    "steps: use an RNNet"
                )
        self.layers = tuple(layers)
        self.conns = conns
        self.sequential = sequential
        self.last = len(layers) - 1
        self.links = [(pre, post) for pre in sorted(conns) for post in conns[pre]]
        self.loops = [(index, index) for index, layer in enumerate(layers) if layer.recurs]
        self.blocks = lay_out(
            {
                (pre, post): (layers[pre].size, layers[post].size)
                for pre, post in self.links + self.loops
            }
        )
        self.size = max(block.stop for block in self.blocks.values())
        self.sources = [
            [pre for pre, post in self.links if post == index] for index in range(len(layers))
        ]

    @property
    def activations(self) -> list[Nonlinearity]:
        """The nonlinearity of each layer."""
        return [layer.activation for layer in self.layers]

    @property
    def recordable(self) -> bool:
        """Whether the forward sweep calls nothing but primitives."""
        return all(map(activation.runs_on_device, self.activations))

    def with_activations(self, activations: Sequence[Nonlinearity]) -> "Model":
        """The model with these nonlinearities: itself, if they are the ones that it has."""
        pairs = list(zip(self.layers, activations, strict=True))
        if all(layer.activation is wanted for layer, wanted in pairs):
            return self
        layers = [layer.with_activation(wanted) for layer, wanted in pairs]
        return Model(layers, self.conns, self.sequential)

    def fingerprint(self) -> Hashable:
        """Everything about the nonlinearities that states and recorded sweeps freeze."""
        return tuple(map(activation.fingerprint, self.activations))

    def new_states(
        self, backend: Backend, inputs: Array, count: int, differentiate: bool, keep_logits: bool
    ) -> list[State]:
        """Allocate the results of forward sweeps over the `count` examples in `inputs`."""
        states = []
        for index, layer in enumerate(self.layers):
            passes_through = index == 0 and is_plain(layer.activation, Linear) and not layer.recurs
            output = inputs if passes_through else backend.matrix(inputs.shape[0], layer.size)
            logits = backend.matrix(*output.shape) if keep_logits and index == self.last else output
            states.append(State(logits, output, count, differentiate, None if index else inputs))
            activation.prepare(backend, layer.activation, states[-1])
        return states

    def forward(self, backend: Backend, wirings: Sequence[Wiring], states: Sequence[State]) -> None:
        """Fill `states`, a layer at a time."""
        for layer, wiring, state in zip(self.layers, wirings, states, strict=True):
            if self.sequential:
                activation.reset(backend, layer.activation, state)
            layer.forward(backend, wiring, state, state.steps)
            activation.note_memory(layer.activation, state)

    def roll_out(
        self,
        backend: Backend,
        wirings: Sequence[Wiring],
        states: Sequence[State],
        feed: Callable[[int], None],
    ) -> None:
        """Fill `states` a step at a time, calling ``feed(step)`` to fill each step's inputs."""
        on_host = [
            id(layer.activation)
            for layer, state in zip(self.layers, states, strict=True)
            if layer.activation.stateful and state.rates is None
        ]
        if len(set(on_host)) < len(on_host):
            raise ValueError("with a plant, each layer needs its own stateful nonlinearity object")
        for layer, state in zip(self.layers, states, strict=True):
            activation.reset(backend, layer.activation, state)
        for step in states[0].steps:
            feed(step)
            for layer, wiring, state in zip(self.layers, wirings, states, strict=True):
                layer.forward(backend, wiring, state, range(step, step + 1))

    def wiring(
        self,
        layer: int,
        weights: Array,
        states: Sequence[State],
        signals: Mapping[Site, Signal],
        scratch: Scratch | None = None,
    ) -> Wiring:
        """A layer's connections. `scratch` holds their matrices for a forward sweep."""
        links = []
        for pre in self.sources[layer]:
            block = self.blocks[pre, layer]
            matrix = scratch.right_operand(block, weights) if scratch else block.matrix(weights)
            links.append(Link(block, states[pre].output, matrix, signals.get(Site(pre))))
        precision = scratch.precision if scratch else Precision.FULL
        return Wiring(weights, links, self.blocks.get((layer, layer)), precision)

    def between_weights_and(self, sites: Collection[Site]) -> set[Site]:
        """The sites that depend on a weight and either are among `sites` or feed one."""
        found = set(sites)
        for index in reversed(range(len(self.layers))):
            if Site(index) in found or Site(index, logits=True) in found:
                found.update(Site(pre) for pre in self.sources[index])
                found.update([Site(index)] if self.layers[index].recurs else [])
        return {
            site for site in found if self.sources[site.layer] or self.layers[site.layer].recurs
        }
