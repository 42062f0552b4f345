"""Each form of the Gauss-Newton matrix against PyTorch's dense one, over the table of nets."""

import numpy as np
import pytest
from scipy.linalg import block_diag

import hessianfree as hf
from hessianfree.backend import Precision
from hessianfree.curvature.diagonal import Uncovered
from hessianfree.curvature.gram import Gram
from hessianfree.curvature.kfac import KFACFactors, KFACSettings
from hessianfree.curvature.kfac_inverse import KFACInverse
from hessianfree.curvature.root import CurvatureRoot
from hessianfree.curvature.spectrum import Spectrum
from hessianfree.nn.coordinates import Coordinates, Units
from hessianfree.nn.parameters import Block
from hessianfree.objective.standardized import Standardized
from hessianfree.objective.transform import Transform
from tests.cases import CASES, direction
from tests.internals import model_of, objective_of
from tests.oracles.torch_oracle import oracle

FULL = Precision.FULL
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
both_spaces = pytest.mark.parametrize("rows", [slice(None), slice(2, 3)], ids=["all", "one row"])


def problem(case, rows=slice(None)):
    """A net, its objective on the CPU, and the dense G."""
    net, inputs, targets = case.build(hf)
    net.cache_minibatch(inputs[rows], targets[rows])
    return net, objective_of(net), oracle(net, inputs[rows], targets[rows])[2]


def as_matrix(apply, rows, columns):
    """The matrix of a product that writes its result."""
    transposed = np.zeros((columns, rows))
    for axis, out in zip(np.eye(columns), transposed, strict=True):
        apply(axis, out)
    return transposed.T


def indices_of(blocks):
    return np.concatenate([np.arange(block.start, block.stop) for block in blocks])


@every_case
def test_the_operator_masks_and_damps(case):
    net, objective, matrix = problem(case)
    net.mask = np.arange(net.W.size) % 3 == 1
    matrix = matrix * np.outer(~net.mask, ~net.mask)
    operator, v = net.gauss_newton(*case.data(), damping=0.5), direction(net)
    values = Spectrum.exact(objective, 1.0 * ~net.mask).values
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix)[-len(values) :], atol=1e-10)
    for either in operator, operator.T:
        np.testing.assert_allclose(either @ v, matrix @ v + 0.5 * v, atol=1e-10)


@every_case
@both_spaces
@pytest.mark.parametrize("standardized", [False, True], ids=["plain", "standardized"])
def test_the_root_and_the_gram_matrix(case, rows, standardized):
    net, objective, matrix = problem(case, rows)
    size = net.W.size
    if standardized:
        inputs, outputs = (2.0 + np.arange(net.shape[end]) for end in (0, -1))
        units = Units(inputs, inputs), outputs, 3, False, np.ones(size, bool)
        transform = Transform(objective.backend, Coordinates(model_of(net), *units))
        objective, t = Standardized(objective, transform, 0), as_matrix(transform.apply, size, size)
        matrix = t.T @ matrix @ t / 3

    root = CurvatureRoot.of(next(objective.pieces()), FULL)
    residuals = root.residuals()
    count = len(residuals) * root.count
    r = as_matrix(lambda v, out: root.apply(v, residuals, out[:, None]), count, size)
    back = as_matrix(lambda u, out: root.apply_transpose(u[:, None], residuals, out), size, count)
    np.testing.assert_allclose(r.T @ r, matrix, atol=1e-10)
    np.testing.assert_allclose(back, r.T, atol=1e-10)

    gram = Gram(objective.backend, size)
    gram.form(objective)
    np.testing.assert_allclose(gram.matrix, r @ r.T if 0 < count < size else matrix, atol=1e-10)


@every_case
@both_spaces
def test_the_spectrum_gives_the_log_determinant_and_the_effective_parameters(case, rows):
    net, objective, matrix = problem(case, rows)
    damped = np.eye(net.W.size) + matrix / 0.1
    spectrum = Spectrum.exact(objective, None)
    assert spectrum.log_determinant(0.1) == pytest.approx(np.linalg.slogdet(damped)[1])
    expected = np.trace(np.linalg.solve(damped, matrix / 0.1))
    assert spectrum.effective_parameters(0.1) == pytest.approx(expected)


@every_case
def test_lanczos_quadrature_converges_from_below_to_its_probes_value(case):
    net, objective, matrix = problem(case)
    free = 1.0 * (np.arange(net.W.size) % 3 != 1)
    values, vectors = np.linalg.eigh(matrix * np.outer(free, free))
    probe = free * (np.random.default_rng(0).integers(2, size=len(free), dtype=np.int8) * 2 - 1)
    expected = (probe @ vectors) ** 2 @ np.log1p(values / 0.1)
    rough, close = (x.log_determinant(0.1) for x in Spectrum.estimates(objective, free, [3, 50]))
    assert close == Spectrum.estimated(objective, free, 50).log_determinant(0.1)
    assert rough <= expected + 1e-9
    assert close == pytest.approx(expected, rel=1e-4)


@every_case
def test_uncovered_weights_have_their_mean_curvature(case):
    net, objective, matrix = problem(case)
    all_but_the_last = Block(0, net.W.size - 2, 1)
    uncovered = Uncovered(objective.backend, net.W.size, [all_but_the_last])
    assert uncovered.curvature(objective, FULL) == pytest.approx(matrix[-1, -1])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.steps])
def test_kfac_keeps_the_trace_of_each_layer(name):
    _, objective, matrix = problem(CASES[name])
    factors = KFACFactors(objective.backend, KFACSettings(most_decay=1))
    for seed in range(200):
        factors.sample(objective, FULL, seed, worth=1, half_life=np.inf)
    for blocks, layer in factors.layers.items():
        expected = matrix.diagonal()[indices_of(blocks)].sum()
        assert np.trace(layer.inputs) / factors.weight == pytest.approx(expected, rel=0.15)


@every_case
def test_kfac_inverts_the_product_of_its_damped_factors(case):
    net, objective, _ = problem(case)
    factors = KFACFactors(objective.backend, KFACSettings(least_shift=0))
    factors.sample(objective, FULL, 0, worth=1, half_life=100)
    inverse = KFACInverse(factors, net.W.size)
    inverse.start(objective, FULL, 0.04)
    inverse.finish()

    products = []
    for a, s in factors.layers.values():
        scale = np.sqrt(a.diagonal().mean() / len(s))  # gives both the same mean eigenvalue
        damped = (x * scale / (x.diagonal().mean() or 1) + 0.2 * np.eye(len(x)) for x in (a, s))
        products.append(np.kron(*damped))
    covered = np.concatenate([indices_of(blocks) for blocks in factors.layers])
    found = as_matrix(lambda v, out: inverse.apply(v, out, FULL), net.W.size, net.W.size)
    product = found[np.ix_(covered, covered)] @ block_diag(*products)
    np.testing.assert_allclose(product, np.eye(len(covered)), atol=1e-8)
