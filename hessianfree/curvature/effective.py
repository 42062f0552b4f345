"""The effective number of parameters, ``trace(G / (G + decay))``, and each input's part of it."""

from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import NumpyBackend
from hessianfree.curvature.gram import Gram
from hessianfree.nn.parameters import Block


class EffectiveParameters(NamedTuple):
    """How many weights the data determine, and not the decay."""

    total: float
    #: Among those that read each input.
    by_input: np.ndarray
    #: ``log det(I + G / decay)``.
    log_determinant: float

    @classmethod
    def of(cls, gram: Gram, decay: float, first: Block) -> Self:
        """From a matrix that has just been formed. `first` is the dense layer on the inputs."""
        damped = np.array(gram.backend.download(gram.matrix), np.float64)
        damped[np.diag_indices_from(damped)] += decay
        root = np.zeros_like(damped)
        NumpyBackend(np.float64).inverse_root(damped, root)
        shares = 1 - decay * np.einsum("ij,ij->j", root, root)
        if gram.in_weight_space:
            by_input = first.matrix(shares).sum(axis=1)
        else:  # an input x adds (x xᵀ) ∘ (D Dᵀ) to RRᵀ, where D is the layer's cotangent
            inputs, cotangents = _layer_io(gram, first)
            mixed = (root.T @ root) * (cotangents @ cotangents.T)
            by_input = np.einsum("ij,ij->j", inputs, mixed @ inputs)
        log_determinant = -np.log(decay * root.diagonal() ** 2).sum()
        return cls(float(shares.sum()), by_input, float(log_determinant))


def _layer_io(gram: Gram, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The block's sources and cotangent, with a row for each of R's."""
    sources, cotangents = [], []
    for residual in gram.residuals:
        io = next(io for io in gram.root.backward(residual) if io.blocks == (block,))
        sources.append(np.array(gram.backend.download(io.feeds[0].source), np.float64))
        cotangents.append(np.array(gram.backend.download(io.cotangent), np.float64))
    return np.vstack(sources), np.vstack(cotangents)
