import pytest
import torch

from tests.pytorch.test_optimizer import retune

NO_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_CARD)])
def device(request):
    torch.manual_seed(0)
    return torch.empty(0, device=request.param).device  # with its index, like a parameter's


@pytest.fixture
def no_lead_in(monkeypatch):
    """Steps are whitened from the third new batch."""
    retune(monkeypatch, "WHITENED", patience=0, first_patience=0)
