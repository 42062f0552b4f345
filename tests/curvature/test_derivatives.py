"""The maths, over the shared table of cases."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.backend import Precision
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.formats import Weighted
from tests.cases import CASES, direction, relative_error
from tests.internals import backend_of, learner_of, model_of, objective_of
from tests.oracles.torch_oracle import oracle

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def cached(case, **options):
    net, inputs, targets = case.build(hf, **options)
    net.cache_minibatch(inputs, targets)
    return net


@every_case
def test_against_pytorch(case, use_gpu):
    net = cached(case, use_gpu=use_gpu)
    loss, gradient, matrix = oracle(net, *case.data())
    v = direction(net)
    assert net.error() == pytest.approx(loss, rel=1e-12)
    assert net.error(net.W, *case.data()) == pytest.approx(loss, rel=1e-12)
    np.testing.assert_allclose(net.calc_grad(), gradient, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(net.calc_G(v, 0.5), matrix @ v + 0.5 * v, rtol=1e-10, atol=1e-12)


@every_case
def test_the_matrix_is_symmetric_and_positive_semidefinite(case):
    net = cached(case)
    matrix = np.array([net.calc_G(axis) for axis in np.eye(net.W.size)])
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
    least, *_, largest = np.linalg.eigvalsh(matrix)
    assert least > -10 * np.finfo(float).eps * largest


@every_case
def test_against_finite_differences(case):
    net = cached(case)
    v = direction(net)
    gradient, product = net.calc_grad(), net.calc_G(v, 0.1)
    net.check_grad(gradient)
    net.check_G(product, v, 0.1)
    with pytest.raises(AssertionError, match="the gradient is"):
        net.check_grad(1.002 * gradient)
    with pytest.raises(AssertionError, match="the curvature product is"):
        net.check_G(product, v, 0.11)


@every_case
def test_jvp_and_vjp_are_adjoint(case):
    net = cached(case)
    model, objective = model_of(net), objective_of(net)
    sites = [Site(layer) for layer in range(net.n_layers)]
    scratch = Scratch(objective.backend, Precision.FULL)
    jacobian = Linearization(model, scratch, objective.weights, objective.forward.states, sites)
    rng, v, pulled_back = np.random.default_rng(0), direction(net), np.empty_like(net.W)

    jacobian.jvp(v)
    forward = 0
    for signal in jacobian.signals.values():
        u = rng.standard_normal(signal.shape)
        forward += np.vdot(signal, u)
        signal[...] = u
    jacobian.vjp(pulled_back)
    assert v @ pulled_back == pytest.approx(forward, rel=1e-12)


@every_case
def test_the_gpu_equals_the_cpu_in_float32(case, thread_order):
    cpu, gpu = (cached(case, dtype=np.float32, use_gpu=flag) for flag in (False, True))
    v = direction(cpu)
    assert gpu.error() == pytest.approx(cpu.error(), rel=1e-5)
    assert relative_error(gpu.calc_grad(), cpu.calc_grad()) < 1e-5
    assert relative_error(gpu.calc_G(v), cpu.calc_G(v)) < 1e-5
    for name in ("activations", "d_activations"):
        for found, expected in zip(getattr(gpu, name), getattr(cpu, name), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@every_case
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(Precision.TF32, 3e-3), (Precision.BF16, 3e-2)]
)
def test_products_at_reduced_precision(case, precision, tolerance, gpu):
    net = cached(case, dtype=np.float32, use_gpu=True)
    backend, v = backend_of(net), direction(net)
    if precision not in backend.precisions():
        pytest.skip(f"this card has no {precision}")
    product = backend.vector(v.size)
    for _ in range(3):  # directly, while being recorded, and replayed: each time at new weights
        net.W *= 0.9
        objective_of(net).curvature(precision).apply(backend.to_device(v), product)
        assert relative_error(backend.download(product), net.calc_G(v)) < tolerance


@pytest.mark.parametrize("name", CASES)
def test_a_weight_is_a_repetition(name, use_gpu):
    net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
    counts = np.arange(len(inputs)) % 3
    repeated = np.repeat(np.arange(len(inputs)), counts)
    loss, gradient, matrix = oracle(net, inputs[repeated], targets[repeated])[:3]
    net.cache_minibatch(inputs, Weighted(targets, counts / counts.mean()))
    if learner_of(net).own_objective()._criterion.calls_user_loss:
        with pytest.raises(ValueError, match="weighted examples"):
            net.calc_grad()
        return
    assert net.error() == pytest.approx(loss)
    np.testing.assert_allclose(net.calc_grad(), gradient, atol=1e-10)
    np.testing.assert_allclose(net.calc_G(gradient), matrix @ gradient, atol=1e-10)
