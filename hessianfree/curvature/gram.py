"""The Gauss-Newton matrix in full, or its twin in residual space.

G is RᵀR, where R has a row for each residual. If there are fewer residuals than weights, RRᵀ is
smaller, and has the same eigenvalues but for zeros.
"""

from collections.abc import Callable
from functools import partial

from hessianfree.backend import Array, Backend, Precision
from hessianfree.curvature.root import CurvatureRoot, Residual
from hessianfree.nn.layer_io import cover
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.contract import Objective, Piece

#: How many matrices of its size it has.
SQUARES = 3
# R is formed this many values at a time, or as many rows as it has columns if that is more.
_CHUNK_VALUES = 2**20


def has_fewer_weights(weights: int, residuals: int) -> bool:
    """Whether RᵀR is the one to form, and not RRᵀ."""
    return not 0 < residuals < weights


class Gram:
    """The smaller of RᵀR and RRᵀ, for weights of one size. Its arrays stay put while `side` does.

    Attributes
    ----------
    matrix : array of shape (side, side)
    in_weight_space : bool
        Whether that is RᵀR.
    root : CurvatureRoot
    residuals : list of Residual
        In residual space, R and its rows.
    spares : (array, array)
        Two more like `matrix`, for others to use too. `form` leaves the second as it was, or zero.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        self.side = 0
        self.backend, self._size = backend, size
        self._scratch = Scratch(backend, Precision.FULL)
        self._rows: Array = None

    def form(
        self,
        objective: Objective,
        free: Array | None = None,
        addend: Callable[[Array, Array], None] | None = None,
    ) -> None:
        """Fill `matrix`, without the weights where `free` is 0.

        `addend` is the product of an operator to add, if the objective is split.
        """
        self._free = free
        for index, piece in enumerate(objective.pieces()):
            self.root = root = CurvatureRoot.of(piece, Precision.FULL)
            self.residuals = residuals = root.residuals()
            if index == 0:
                self._choose_space(objective, len(residuals) * root.count)
                self.backend.fill(self.matrix, 0)
            self._add(piece, root, residuals)
        objective.all_reduce(self.matrix)
        if addend is not None:
            self._add_by_columns(partial(_on_columns, addend))
        if self.in_weight_space and free is not None:
            column, both_free = free.reshape(self._size, 1), self.spares[0]
            self.backend.matmul(column, column.T, both_free)
            self.backend.multiply(self.matrix, both_free, self.matrix)

    def dry_run(self, objective: Objective, residuals: int) -> list[Array]:
        """Allocate what `form` would for so many residuals; return what it does not keep itself."""
        # Which residuals there are depends on values, so `form` itself cannot be run.
        root = CurvatureRoot.of(next(objective.pieces()), Precision.FULL)
        rows = residuals * root.count
        self._choose_space(objective, rows)
        if self.in_weight_space:
            shapes = [
                *(io.sources_shape for io in root.layer_ios),
                (self._capacity(rows), self._size),
            ]
        else:
            sides = [
                side for io in root.layer_ios for side in (io.sources_shape, io.cotangent.shape)
            ]
            shapes = [(rows, width) for _, width in sides]
        return [self.backend.matrix(*shape) for shape in shapes]

    def _choose_space(self, objective: Objective, rows: int) -> None:
        # Residual space would need every pair of pieces together.
        self.in_weight_space = objective.is_split or has_fewer_weights(self._size, rows)
        backend, side = self.backend, self._size if self.in_weight_space else rows
        if side != self.side:
            self.matrix, *self.spares = (backend.matrix(side, side) for _ in range(SQUARES))
            self._column, self._product = (backend.vector(side).reshape(side, 1) for _ in range(2))
            self._pulled = backend.vector(self._size)
            self.side = side

    def _add(self, piece: Piece, root: CurvatureRoot, residuals: list[Residual]) -> None:
        is_shared = root.steps > 1 or any(
            t.cotangent.shape[0] != root.count for t in root.layer_ios
        )
        is_partial = not root.is_fully_covered or any(io.stands_for > 1 for io in root.layer_ios)
        if not self.in_weight_space:
            if not is_shared and not is_partial and self._free is None:
                self._add_from_layer_ios(root, residuals)
            else:
                self._add_by_columns(self._residual_product)
        elif is_partial or len(residuals) > 2 * self._size:  # then a pass each takes longer
            self._add_by_columns(partial(_on_columns, piece.curvature(Precision.FULL).apply))
        else:
            self._add_from_rows(root, residuals)

    def _capacity(self, rows: int) -> int:
        return min(max(_CHUNK_VALUES // self._size, self._size), rows)

    def _add_from_rows(self, root: CurvatureRoot, residuals: list[Residual]) -> None:
        """RᵀR, from as many rows of R at a time as a chunk holds."""
        backend, filled = self.backend, 0
        capacity = self._capacity(len(residuals) * root.count)
        if self._rows is None or self._rows.shape[0] != capacity:
            self._rows = backend.matrix(capacity, self._size)
        elif not cover((block for io in root.layer_ios for block in io.blocks), self._size):
            backend.fill(self._rows, 0)
        for residual in residuals:
            layer_ios = root.backward(residual)
            self._scratch.rewind()
            sources = [self._scratch.matrix(*io.sources_shape) for io in layer_ios]
            for io, stacked in zip(layer_ios, sources, strict=True):
                io.write_sources(backend, stacked)
            first = 0
            while first < root.count:
                rows = self._rows[filled : filled + root.count - first]
                for io, stacked in zip(layer_ios, sources, strict=True):
                    for block, span, units in io.parts:
                        sides = stacked[first:, span], io.cotangent[first:, units]
                        backend.outer_rows(*sides, root.count, rows[:, block.start : block.stop])
                first, filled = first + rows.shape[0], (filled + rows.shape[0]) % capacity
                if not filled:
                    backend.matmul(self._rows.T, self._rows, self.matrix, increment=True)
        if filled:
            backend.matmul(self._rows[:filled].T, self._rows[:filled], self.matrix, increment=True)

    def _add_from_layer_ios(self, root: CurvatureRoot, residuals: list[Residual]) -> None:
        """RRᵀ without R. A row is an outer product in each layer, and (a⊗d)·(b⊗e) = (a·b)(d·e)."""
        backend = self.backend
        self._scratch.rewind()
        sides = [
            [
                self._scratch.matrix(self.side, shape[1])
                for shape in (io.sources_shape, io.cotangent.shape)
            ]
            for io in root.layer_ios
        ]
        for index, residual in enumerate(residuals):
            for io, (sources, cotangents) in zip(root.backward(residual), sides, strict=True):
                io.write_sources(backend, sources[root.rows_of(index)])
                backend.copy(io.cotangent, cotangents[root.rows_of(index)])
        of_sources, of_cotangents = self.spares
        for sources, cotangents in sides:
            backend.matmul(sources, sources.T, of_sources)
            backend.matmul(cotangents, cotangents.T, of_cotangents)
            backend.multiply(of_sources, of_cotangents, self.matrix, increment=True)
        backend.fill(of_cotangents, 0)

    def _add_by_columns(self, multiply: Callable[[Array, Array], None]) -> None:
        backend = self.backend
        product = backend.record(partial(multiply, self._column, self._product))
        for index in range(self.side):
            backend.fill(self._column, 0)
            backend.fill(self._column[index : index + 1], 1)
            product()
            column = self.matrix[:, index : index + 1]
            backend.combine(1, column, 1, self._product, column)

    def _residual_product(self, column: Array, out: Array) -> None:
        self.root.apply_transpose(column, self.residuals, self._pulled)
        if self._free is not None:
            self.backend.multiply(self._pulled, self._free, self._pulled)
        self.root.apply(self._pulled, self.residuals, out)


def _on_columns(multiply: Callable[[Array, Array], None], column: Array, out: Array) -> None:
    multiply(column.reshape(column.shape[0]), out.reshape(out.shape[0]))
