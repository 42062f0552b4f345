"""The manual's programs for other libraries, each in a process of its own."""

import re

import pytest
import torch
from torch import nn

from hessianfree.pytorch import HessianFree
from tests.demos.test_demos import python
from tests.test_docs import ROOT

MANUAL = (ROOT / "docs" / "pytorch.md").read_text(encoding="utf-8")
SEEDS = "import numpy, torch; numpy.random.seed(0); torch.manual_seed(0)\n"
LIGHTNING_OPTIONS = """
def fit(epochs=2, start=None, **options):
    torch.manual_seed(0)
    trainer = lightning.Trainer(max_epochs=epochs, **options)
    trainer.fit(model := Regressor(), DataLoader(TensorDataset(x, y), 500), ckpt_path=start)
    return trainer, model.net(x)

trainer, plain = fit()
assert trainer.optimizers[0].last_choice.curvature == "gauss-newton"
assert torch.equal(fit(gradient_clip_val=1e-3)[1], plain)
trainer.save_checkpoint("two.ckpt")
torch.testing.assert_close(fit(3, "two.ckpt")[1], fit(3)[1], rtol=0, atol=1e-3)
try:
    fit(accumulate_grad_batches=2)
except ValueError as error:
    assert "instead of accumulating" in str(error)
else:
    raise AssertionError
"""
DEEPXDE_OPTIONS = """
assert model.opt.last_choice.curvature == "gauss-newton" and model.opt._solver.planner.routes
"""


@pytest.mark.parametrize(
    ("library", "more", "most"),
    [("lightning", LIGHTNING_OPTIONS, 1e-2), ("deepxde", DEEPXDE_OPTIONS, 1e-5)],
    ids=["lightning", "deepxde"],
)
def test_the_manuals_programs(library, more, most, monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    (program,) = re.findall(rf"(?s)```py\n(import {library}.*?)```", MANUAL)
    run = python("-c", SEEDS + program.replace("print(", 'print("error:", ') + more)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"error: (\S+)", run.stdout)[1]) < most


def test_a_distributed_checkpoint_is_told_that_it_cannot_make_a_step():
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    net, x = nn.Linear(2, 1), torch.eye(2)
    optimizer = HessianFree(net.parameters())
    with pytest.raises(TypeError, match=r"no learning rate.*torch\.save"):
        get_state_dict(net, optimizer)
    first = optimizer.step(lambda: (net(x) - 3).square().sum())
    weights, state = get_state_dict(net, optimizer)
    set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert optimizer.step(lambda: (net(x) - 3).square().sum()) < first
