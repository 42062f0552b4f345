"""Records what hessianfree 0.4.0 computes, for test_predecessor.py.

pip install --no-deps --target old hessianfree==0.4.0
PYTHONPATH=old:. python tests/oracles/record_predecessor.py
"""

from pathlib import Path

import numpy as np

RECORD = Path(__file__).parents[1] / "data" / "predecessor.npz"
SPARSE = {"init_type": "sparse"}


def results(hf, case, v_of, **options):
    """What either version computes for one case."""
    net, inputs, targets = case.build(hf, **options)
    found = {"W": net.W.copy(), "output": net.forward(inputs)[-1]}
    net.cache_minibatch(inputs, targets)
    found |= {"loss": net.error(), "gradient": net.calc_grad()}
    found |= {f"derivative {i}": np.array(d, float) for i, d in enumerate(net.d_activations)}
    if case.predecessor == "all":
        found["product"] = net.calc_G(v_of(net), damping=0.3)
        optimizer = plain_cg(hf, CG_iter=4, init_damping=0.3)
        train(net, inputs, targets, optimizer, 6)
        found |= {"trained W": net.W.copy(), "damping": optimizer.damping}
        train(net, inputs, targets, hf.opt.SGD(0.01), 2)
        found["descended W"] = net.W.copy()
    return found


def plain_cg(hf, **settings):
    """The only optimizer that 0.4.0 has."""
    optimizer = hf.opt.HessianFree(**settings)
    optimizer.preconditioner = None
    return optimizer


def train(net, inputs, targets, optimizer, updates):
    """By hand, because `run_epochs` refuses the cases that no one would train."""
    net.optimizer = optimizer
    for _ in range(updates):
        net.cache_minibatch(inputs, targets)
        net.W += optimizer.compute_update()


def long_run(hf, **options):
    """A run from little damping, in which CG stops by itself and steps are cut short."""
    rng = np.random.RandomState(1)
    inputs, targets = rng.randn(40, 3), rng.rand(40, 2)
    net = hf.FFNet([3, 6, 2], "Tanh", W_init_params=SPARSE, rng=rng, dtype=np.float64, **options)
    net.optimizer = optimizer = plain_cg(hf, init_damping=2e-3)
    net.cache_minibatch(inputs, targets)
    found = {}
    for damping in (1e4, 30, 1):
        optimizer.damping = damping
        for iters in (1, 6, 250):
            deltas = optimizer.conjugate_gradient(np.zeros_like(net.W), net.calc_grad(), iters)
            found[f"iterations {damping} {iters}"] = [i for i, _ in deltas]
            found[f"solution {damping} {iters}"] = deltas[-1][1]
    optimizer.damping, optimizer.CG_iter = 0.01, 7
    # Batches this large need no guard.
    inputs, targets = np.tile(inputs[:14], (40, 1)), np.tile(targets[:14], (40, 1))
    net.run_epochs(inputs, targets, optimizer, 3, minibatch_size=290, print_period=None)
    optimizer.CG_iter = 9
    net.run_epochs(inputs, targets, optimizer, 1, minibatch_size=290, print_period=None)
    net.run_epochs(inputs, targets, hf.opt.SGD(0.01), 2, minibatch_size=150, print_period=None)
    return found | {"W": net.W} | optimizer.plots


def continued(hf, case, **options):
    """A forward pass from given activations and states."""
    net, inputs, _ = case.build(hf, **options)
    rng = np.random.RandomState(0)
    activations, states = ([rng.randn(len(inputs), size) for size in net.shape] for _ in range(2))
    output = net.forward(inputs, init_activations=activations, init_state=states)[-1]
    return {"output": output, "state": net.layers[1].state}


def with_plant(hf, plant, **options):
    """Training on rollouts, with the plant as the last layer too."""
    plant.open_loop = True
    layers = ["Linear", "Tanh", plant]
    rng, small = np.random.RandomState(0), {"coeff": 0.3}
    options |= {"layers": layers, "W_init_params": SPARSE, "rng": rng, "dtype": np.float64}
    net = hf.RNNet([2, 4, 2], [1], small, **options)
    net.cache_minibatch(plant, None)
    found = {"inputs": net.inputs, "gradient": net.calc_grad(), "replayed": net.error(1.1 * net.W)}
    net.run_epochs(plant, None, plain_cg(hf, CG_iter=4), 3, print_period=None)
    return found | {"W": net.W, "output": net.forward(plant)[-1]}


if __name__ == "__main__":
    import hessianfree
    from tests.cases import CASES, cart, direction

    assert hessianfree.__version__ == "0.4.0"
    runs = {"long run": long_run(hessianfree)}
    runs["continued"] = continued(hessianfree, CASES["continuous"])
    runs["plant"] = with_plant(hessianfree, cart(hessianfree))
    for name, case in CASES.items():
        if case.predecessor != "none":
            runs[name] = results(hessianfree, case, direction)
    arrays = {f"{run}/{key}": value for run, found in runs.items() for key, value in found.items()}
    np.savez_compressed(RECORD, **arrays)
