import pytest
import torch

NO_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_CARD)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)
