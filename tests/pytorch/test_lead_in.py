"""The Gauss-Newton steps before whitened ones, on which a short run depends."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hessianfree.pytorch import HessianFree
from hessianfree.pytorch.whitening.step_sizes import StepSizes
from tests.pytorch.test_models import batches, error, net, reloaded, train
from tests.pytorch.test_optimizer import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


def test_a_short_run_gets_far(device):
    """Whitened steps alone leave 0.28 after 10 batches, and 0.06 after 30."""
    optimizer = HessianFree((model := net(device)).parameters())
    train(model, optimizer, batches(device, 10))
    assert error(model) < 0.12
    train(model, optimizer, batches(device, 20))
    assert error(model) < 0.04
    train(model, optimizer, batches(device, 2))  # a long run would only lose time by more
    assert optimizer.last_choice.preconditioner == "whitening"


def test_weights_that_are_far_off_arrive_in_a_short_run(device):
    model, truth = nn.Linear(60, 10).to(device), torch.randn(10, 60, device=device)
    some = [(x, x @ truth.T) for x in torch.randn(30, 32, 60, device=device)]
    train(model, HessianFree(model.parameters()), some)
    assert F.mse_loss(model.weight, truth) < 0.05


def test_it_is_brief_if_the_loss_does_not_halve(device):
    optimizer = HessianFree((model := net(device)).parameters())
    train(model, optimizer, batches(device, 11, 128, noise=3))
    assert optimizer.last_choice.preconditioner == "whitening"


@pytest.mark.parametrize("parts", [1, 2])
def test_a_classifier_of_images_needs_none_and_resumes(device, parts):
    def run(model, optimizer, some):
        for x, labels in some:
            pairs = zip(x.chunk(parts), labels.chunk(parts), strict=True)
            optimizer.step([lambda x=x, y=y: F.cross_entropy(model(x), y) for x, y in pairs])

    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 9)).to(device)
    some = [(x, x[:, 0].argmax(1)) for x in torch.randn(6, 64, 2, 8, device=device)]
    run(model, optimizer := HessianFree(model.parameters()), some[:3])
    assert optimizer.last_choice.preconditioner == "whitening"
    run(resumed := copy.deepcopy(model), reloaded(optimizer.state_dict(), resumed), some[3:])
    run(model, optimizer, some[3:])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())


def test_whitened_steps_grow_to_their_whole_size_and_all_of_it_resumes():
    torch.manual_seed(0)
    optimizer, some = HessianFree((model := net("cpu")).parameters()), batches("cpu", 250)
    train(model, optimizer, some[:15])
    resumed, state = copy.deepcopy(model), optimizer.state_dict()
    train(resumed, reloaded(state, resumed), some[15:80])
    train(model, optimizer, some[15:80])
    assert_same(resumed.state_dict(), model.state_dict())
    train(model, optimizer, some[80:])
    assert optimizer.last_choice.preconditioner == "whitening"
    assert optimizer.last_update.rate > 0.002 and error(model) < 0.015


def test_only_a_precise_fit_takes_finer_steps():
    shares = []
    for loss in (0.01, 1e-3, 1e-12, 0, -1):
        (sizes := StepSizes(usual_loss=1)).observe(loss, 64)
        shares.append(sizes.at(65, 256) / StepSizes().at(65, 256))
    assert shares == pytest.approx([1, 0.83, 0.5, 1, 1], abs=0.01)
