"""Writes the files in data/released, which test_released_files.py opens.

They are what commit 0255b6f stored, so run this only there, and never write them again:

PYTHONPATH=CHECKOUT_OF_0255b6f python tests/oracles/record_released.py
"""

import pickle
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "data" / "released"
QUIET = {"print_period": None, "target_err": 0}

ROWS = np.random.default_rng(0).uniform(-1, 1, (600, 2))
VALUES = np.sin(2 * ROWS[:, :1]) * ROWS[:, 1:]
LABELS = np.array(["low", "middle", "high"])[np.digitize(VALUES[:, 0], [-0.2, 0.2])]
SEQUENCES = ROWS.reshape(60, 10, 2)
ECHOES = np.roll(SEQUENCES[..., :1], 1, axis=1)
IMAGES = ROWS[:540].reshape(30, 1, 6, 6)


def go_on(name, net, epochs, **options):
    """Train one of the stored nets on its own data."""
    data, minibatch_size = {
        "exact": ((ROWS, VALUES), None),
        "kronecker": ((ROWS, VALUES), 300),
        "plain": ((ROWS, VALUES / 2 + 0.5), None),
        "descent": ((IMAGES, IMAGES[:, 0, 2, 2]), 10),
        "recurrent": ((SEQUENCES, ECHOES), None),
    }[name]
    return net.run_epochs(*data, None, epochs, minibatch_size, **QUIET, **options)


def new_nets(hf):
    nn, losses, wide = hf.nn, hf.loss_funcs, {"dtype": np.float64, "rng": 0}
    exact = hf.FFNet([nn.Input(2), nn.Dense(6, "tanh"), nn.Dense(1)], **wide)
    exact.mask, exact.note = [0, 3], "the user's own"
    layers = [nn.Input(2), nn.Dense(8, "relu"), nn.Dense(1)]
    kronecker = hf.FFNet(layers, conns={0: [1, 2], 1: [2]}, **wide)
    kronecker.optimizer = hf.opt.HessianFree(preconditioner="kronecker", weight_decay=1e-4)
    plain = hf.FFNet([2, 5, 1], **wide)
    plain.optimizer = hf.opt.HessianFree(CG_iter=4)
    middle = nn.MixedScaleDense(2, 1), nn.Conv(2, 2, "tanh"), nn.LRN(2), nn.MaxPool(2)
    layers = [nn.Input(1, 6, 6), *middle, nn.Dropout(0.2), nn.AvgPool(2), nn.Dense(1)]
    descent = hf.FFNet(layers, rng=np.random.default_rng(0))
    descent.optimizer = hf.opt.SGD(0.1)
    optimizer, leaky = hf.opt.HessianFree(), hf.nl.Continuous(hf.nl.Tanh(), 2)
    recurrent = hf.RNNet(
        [nn.Input(2), nn.LSTM(3), nn.GRU(3), nn.Recurrent(3, leaky), nn.Dense(1)],
        truncation=(5, 6),
        loss_type=[losses.SquaredError(), losses.StructuralDamping(0.03, optimizer=optimizer)],
        **wide,
    )
    recurrent.optimizer = optimizer
    nets = exact, kronecker, plain, descent, recurrent
    return dict(zip(["exact", "kronecker", "plain", "descent", "recurrent"], nets, strict=True))


def inputs_of(name):
    return {"descent": IMAGES, "recurrent": SEQUENCES}.get(name, ROWS)[:5]


def torch_problem():
    """A model, its optimizer, and its residuals."""
    import torch

    from hessianfree.pytorch import HessianFree

    layers = torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers).double()
    x, y = torch.tensor(ROWS), torch.tensor(VALUES)
    return model, HessianFree(model.parameters()), lambda: model(x) - y


def record_nets(hf, expected):
    for name, net in new_nets(hf).items():
        files = {"plotting": True, "file_output": FOLDER / name} if name == "exact" else {}
        history = go_on(name, net, 4, **files)
        (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps({"net": net, "history": history}))
        net.save(FOLDER / f"{name}.npz")
        expected[f"{name} outputs"] = net.predict(inputs_of(name))
        expected[f"{name} best"] = net.best_W.copy()
        go_on(name, net, 2)
        expected[f"{name} later"] = net.W.copy()
    for name in ("kronecker", "plain"):
        go_on(name, new_nets(hf)[name], 4, checkpoint=FOLDER / f"{name}-checkpoint.npz")


def record_estimators(hf, expected):
    import pandas as pd

    table = pd.DataFrame(ROWS * [1, 50] + [0, 100], columns=["a", "b"])
    regressor = hf.HFRegressor(4, max_iter=20, random_state=0).fit(table, 10 * VALUES[:, 0])
    classifier = hf.HFClassifier(4, max_iter=20, random_state=0).fit(ROWS, LABELS)
    (FOLDER / "regressor.pkl").write_bytes(pickle.dumps(regressor))
    (FOLDER / "classifier.pkl").write_bytes(pickle.dumps(classifier))
    expected["regressor"] = regressor.predict(table[:5])
    expected["classifier"] = classifier.predict_proba(ROWS[:5])


def record_torch(expected):
    import torch

    torch.manual_seed(0)
    model, optimizer, residuals = torch_problem()
    for _ in range(4):
        optimizer.step(residuals)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, FOLDER / "state_dict.pt")
    expected["torch losses"] = [optimizer.step(residuals).item() for _ in range(3)]


if __name__ == "__main__":
    import hessianfree

    found = {}
    record_nets(hessianfree, found)
    record_estimators(hessianfree, found)
    record_torch(found)
    np.savez(FOLDER / "expected.npz", **found)
