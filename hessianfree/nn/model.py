"""A graph of layers, and its forward pass."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn import activation
from hessianfree.nn.layer import Fit, Layer, Link, Wiring
from hessianfree.nn.parameters import Block, lay_out
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import Examples, State
from hessianfree.nonlinearities import Linear, Nonlinearity
from hessianfree.nonlinearities.base import is_plain


class Site(NamedTuple):
    """A place that is read: a layer's output, the input of its nonlinearity, or its flat form."""

    layer: int
    logits: bool = False
    flat: bool = False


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
        self.sources = [
            [pre for pre, post in self.links if post == index] for index in range(len(layers))
        ]
        fits = self._fits()
        #: Of each layer's output.
        self.shapes = [fit.shape for fit in fits]
        #: Of the inputs that a batch holds.
        self.given = self.shapes[0]
        forms = {(a, b): fits[b].links[self.sources[b].index(a)] for a, b in self.links}
        #: The blocks of each connection, the recurrent ones last.
        self.parts = lay_out(forms | {(index, index): fits[index].loops for index, _ in self.loops})
        #: A connection's first block is under ``(pre, post)``, any others under ``(pre, post, k)``.
        self.blocks: dict[tuple[int, ...], Block] = {
            (*connection, k) if k else connection: block
            for connection, blocks in self.parts.items()
            for k, block in enumerate(blocks)
        }
        if not self.blocks:
            raise ValueError(f"the net has no weights to train: {list(layers)!r}")
        self.size = max(block.stop for block in self.blocks.values())
        self.drops = any(layer.drops for layer in layers)
        self.remembers = any(layer.remembers for layer in layers)
        self.looks_ahead = any(layer.looks_ahead for layer in layers)

    def _fits(self) -> list[Fit]:
        fits: list[Fit] = []
        for index, layer in enumerate(self.layers):
            given = [fits[pre].shape for pre in self.sources[index]]
            try:
                fits.append(layer.fit([_as_taken(layer, shape) for shape in given]))
                if self.sequential and fits[-1].shape.image:
                    raise ValueError("gives images, which only an FFNet can have")
            except ValueError as error:
                raise ValueError(f"layer {index}, {layer!r}, {error}") from None
        return fits

    @property
    def activations(self) -> list[Nonlinearity]:
        """The nonlinearity of each layer."""
        return [layer.activation for layer in self.layers]

    @property
    def recordable(self) -> bool:
        """Whether the forward pass calls nothing but primitives."""
        return all(map(activation.runs_on_device, self.activations))

    def with_activations(self, activations: Sequence[Nonlinearity]) -> "Model":
        """The model with these nonlinearities: itself, if they are the ones that it has."""
        pairs = list(zip(self.layers, activations, strict=True))
        if all(layer.activation is wanted for layer, wanted in pairs):
            return self
        layers = [layer.with_activation(wanted) for layer, wanted in pairs]
        return Model(layers, self.conns, self.sequential)

    def without_dropout(self) -> "Model":
        """The model whose batches get no masks, as in a prediction."""
        plain = copy.copy(self)
        plain.drops = False
        return plain

    def fingerprint(self) -> Hashable:
        """Everything about the nonlinearities that states and recorded passes freeze."""
        return tuple(map(activation.fingerprint, self.activations))

    def new_states(
        self,
        backend: Backend,
        inputs: Array,
        examples: Examples,
        differentiate: bool,
        keep_logits: bool,
    ) -> list[State]:
        """Allocate the results of forward passes over `inputs`."""
        states, count = [], examples.indices.shape[0]
        rows = inputs.shape[0] // self.shapes[0].pixels
        flattened = {
            site.layer for i in range(len(self.layers)) for site in self._reads(i) if site.flat
        }
        for index, (layer, shape) in enumerate(zip(self.layers, self.shapes, strict=True)):
            passes_through = index == 0 and is_plain(layer.activation, Linear) and not layer.recurs
            output = inputs if passes_through else backend.matrix(rows * shape.pixels, shape.width)
            logits = backend.matrix(*output.shape) if keep_logits and index == self.last else output
            state = State(logits, output, count, differentiate, None if index else inputs)
            state.pixels, state.examples = shape.pixels, examples
            state.flat = backend.matrix(rows, shape.units) if index in flattened else None
            activation.prepare(backend, layer.activation, state)
            states.append(state)
        return states

    def forward(self, backend: Backend, wirings: Sequence[Wiring], states: Sequence[State]) -> None:
        """Fill `states`, a layer at a time."""
        for layer, wiring, state in zip(self.layers, wirings, states, strict=True):
            if self.sequential:
                activation.reset(backend, layer.activation, state)
            layer.forward(backend, wiring, state, state.steps)
            activation.note_memory(layer.activation, state)
            if state.flat is not None:
                backend.flatten(state.output, state.flat)

    def roll_out(
        self,
        backend: Backend,
        wirings: Sequence[Wiring],
        states: Sequence[State],
        feed: Callable[[int], None],
    ) -> None:
        """Fill `states` a step at a time, calling ``feed(step)`` to fill each step's inputs."""
        self.require_causal("a plant")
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
        """A layer's connections. `scratch` holds their matrices for a forward pass."""
        links = []
        for site in self._reads(layer):
            blocks, matrix = self.parts[site.layer, layer], None
            source = states[site.layer].flat if site.flat else states[site.layer].output
            if blocks:
                first = blocks[0]
                matrix = scratch.right_operand(first, weights) if scratch else first.matrix(weights)
            shape = _as_taken(self.layers[layer], self.shapes[site.layer])
            links.append(Link(blocks, source, shape, signals.get(site), matrix))
        precision = scratch.precision if scratch else Precision.FULL
        return Wiring(weights, links, self.parts.get((layer, layer), ()), precision, layer)

    def between_weights_and(self, sites: Collection[Site], by_inputs: bool = False) -> set[Site]:
        """The sites that are among `sites` or feed one, and depend on a weight, or on inputs."""
        found = set(sites)
        for index in reversed(range(len(self.layers))):
            if Site(index, flat=True) in found:
                found.add(Site(index))
            if Site(index) in found or Site(index, logits=True) in found:
                found.update(self._reads(index))
                found.update([Site(index)] if self.layers[index].recurs else [])
        varying = {post for _, post, *_ in self.blocks} | ({0} if by_inputs else set())
        for pre, post in self.links:  # in order, so that `pre` is settled
            varying |= {post} if pre in varying else set()
        return {site for site in found if site.layer in varying}

    def weights_of(self, connection: tuple[int, int], weights: Array) -> list[tuple[Array, Array]]:
        """Views of the matrix and the bias of each of a connection's blocks."""
        return [(b.matrix(weights), b.bias(weights)) for b in self.parts.get(connection, ())]

    def require_causal(self, what: str) -> None:
        """Refuse `what`, which takes sequences a part at a time, if a layer needs them whole."""
        for index, layer in enumerate(self.layers):
            if layer.looks_ahead:
                raise ValueError(
                    f"layer {index}, {layer!r}, needs whole sequences, so it cannot have {what}"
                )

    def _reads(self, layer: int) -> list[Site]:
        takes_images = self.layers[layer].takes_images
        return [
            Site(pre, flat=bool(self.shapes[pre].image) and not takes_images)
            for pre in self.sources[layer]
        ]


def _as_taken(layer: Layer, shape: Shape) -> Shape:
    return shape if layer.takes_images else Shape(shape.units)
