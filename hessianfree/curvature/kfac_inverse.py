"""The inverse of the damped K-FAC matrix, from the inverses of its damped factors."""

from functools import partial
from itertools import chain

import numpy as np

from hessianfree.backend import Array, Backend, MatrixBackend, Precision
from hessianfree.curvature.diagonal import Uncovered
from hessianfree.curvature.inverse import diagonal_blocks, invert_damped, rounding_margin
from hessianfree.curvature.kfac import KFACFactors, LayerFactors
from hessianfree.nn.layer_io import cover, nested_parts, places
from hessianfree.nn.parameters import Block
from hessianfree.objective import Objective


class KFACInverse:
    """That of the factors' present `layers`. The last one serves while the next is computed.

    With the `size` of a net's weights, it serves those outside the layers too.

    Attributes
    ----------
    is_pending : bool
        Whether an inversion has been started, and not yet finished.
    """

    def __init__(self, factors: KFACFactors, size: int = 0) -> None:
        self.backend = backend = factors.backend
        self.layers, self.is_pending, self._factors = factors.layers, False, factors
        self._inverses = [
            (_Nest if index in factors.nested else _Layer)(backend, *layer)
            for index, layer in enumerate(self.layers.items())
        ]
        self._roots = [root for layer in self._inverses for root in layer.roots]
        covered = [*chain(*self.layers)]
        self._uncovered = None
        if not cover(covered, size):
            assert isinstance(backend, Backend)
            self._uncovered = Uncovered(backend, size, covered)
        self._uncovered_scales = self._uncovered and backend.vector(size)
        self._numbers = backend.vector(3, np.float64)
        margin = rounding_margin(backend.dtype, factors.settings.roundings)
        invert = partial(_invert, backend, self._inverses, self._numbers, margin)
        self._invert = backend.record_in_background(invert)
        self._publish = backend.record(partial(_publish, backend, self._roots))

    def start(self, objective: Objective, precision: Precision, shift: float) -> None:
        """Invert the factors as they are now, in the background."""
        numbers = self._factors.weight, shift, self._factors.settings.least_shift
        self.backend.upload(np.array(numbers), self._numbers)
        if self._uncovered is not None:
            curvature = self._uncovered.curvature(objective, precision)
            self.backend.fill(self._uncovered_scales, 1 / (shift + curvature))
        self._invert()
        self.is_pending = True

    def finish(self) -> None:
        """Wait for what `start` began, and use it from now on."""
        if self.is_pending:
            self.backend.await_background()
            self._publish()
            self.is_pending = False

    def apply(self, v: Array, out: Array, precision: Precision) -> None:
        """Multiply a vector."""
        if self._uncovered is not None:
            self.backend.multiply(v, self._uncovered_scales, out)
        for layer in self._inverses:
            with self.backend.branch():
                layer.apply(v, out, precision)
        self.backend.join()

    def arrays(self) -> list[Array]:
        """All that it and the factors carry from one update to the next, in the order of files."""
        arrays = [array for root in self._roots for array in (root.factor, root.current)]
        arrays += [root.next for root in self._roots if self.is_pending]
        return arrays if self._uncovered is None else [*arrays, self._uncovered_scales]


class _InverseRoot:
    """X, with XᵀX the inverse of a damped factor."""

    def __init__(self, backend: MatrixBackend, factor: Array, numbers: Array) -> None:
        self.factor, self.numbers = factor, numbers
        self.damped, self.next, self.current = (backend.matrix(*factor.shape) for _ in range(3))
        self.blocks = diagonal_blocks(self.current)


class _Layer:
    """``A⁻¹ V S⁻¹`` for one layer, through the roots: rounded, their product is still positive."""

    def __init__(
        self, backend: MatrixBackend, blocks: tuple[Block, ...], factors: LayerFactors
    ) -> None:
        self.backend, self.factors = backend, factors
        self.numbers = backend.vector(4, np.float64)
        self.roots = self._left, self._right = (
            _InverseRoot(backend, factors.inputs, self.numbers[:2]),
            _InverseRoot(backend, factors.gradients, self.numbers[2:]),
        )
        self._places = places(blocks)
        shape = [factor.shape[0] for factor in factors]
        self._matrix, self._spare = backend.matrix(*shape), backend.matrix(*shape)

    def apply(self, v: Array, out: Array, precision: Precision) -> None:
        backend, matrix, spare = self.backend, self._matrix, self._spare
        for block, span in self._places:
            backend.copy(block.whole(v), matrix[span])
        for span, root in self._left.blocks:
            backend.matmul(root, matrix[span], spare[span], False, precision)
            backend.matmul(root.T, spare[span], matrix[span], False, precision)
        for span, root in self._right.blocks:
            backend.matmul(matrix[:, span], root.T, spare[:, span], False, precision)
            backend.matmul(spare[:, span], root, matrix[:, span], False, precision)
        for block, span in self._places:
            backend.copy(matrix[span], block.whole(out))


class _Nest(_Layer):
    """The same for a `NestedLayerIO`, whose weights fill a staircase in the corner of the matrix.

    The roots are triangular, so what they make of the staircase depends on nothing outside it. Cut
    off there, they are exactly the roots for the weights that exist.
    """

    backend: Backend

    def __init__(
        self, backend: MatrixBackend, blocks: tuple[Block, ...], factors: LayerFactors
    ) -> None:
        super().__init__(backend, blocks, factors)
        where = np.full(self._matrix.shape, -1, np.int64)
        for block, sources, units in nested_parts(blocks):
            where[sources, units] = np.arange(block.start, block.stop)[:, None]
        self._where = backend.to_device(where)
        self._exists = backend.to_device((where >= 0).astype(backend.dtype))

    def apply(self, v: Array, out: Array, precision: Precision) -> None:
        backend, matrix, spare = self.backend, self._matrix, self._spare

        def multiply(transposed: bool) -> None:
            for span, root in self._left.blocks:
                left = root.T if transposed else root
                backend.matmul(left, matrix[span], spare[span], False, precision)
            for span, root in self._right.blocks:
                right = root if transposed else root.T
                backend.matmul(spare[:, span], right, matrix[:, span], False, precision)

        backend.gather(v, self._where, matrix)
        multiply(transposed=False)
        backend.multiply(matrix, self._exists, matrix)
        multiply(transposed=True)
        backend.scatter(matrix, self._where, out)


def _invert(backend: MatrixBackend, layers: list[_Layer], numbers: Array, margin: float) -> None:
    for layer in layers:
        backend.balance(*layer.factors, numbers, layer.numbers)
    roots = (root for layer in layers for root in layer.roots)
    for root in sorted(roots, key=lambda root: -root.factor.shape[0]):
        with backend.branch():
            invert_damped(backend, root.factor, root.numbers, margin, root.damped, root.next)
    backend.join()


def _publish(backend: MatrixBackend, roots: list[_InverseRoot]) -> None:
    for root in roots:
        backend.copy(root.next, root.current)
