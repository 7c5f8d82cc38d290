import pytest
import torch

from hf_quant import ops


@pytest.fixture(params=["hf_quant.ops", "torch.ops"])
def namespace(request):
    """Both ways to reach an operator."""
    return ops if request.param == "hf_quant.ops" else torch.ops.hf_quant
