import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported. With a GPU the same tests run on it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_handover(monkeypatch):
    """Tests assert that the library's own kernels ran, on any processor; see test_handover.py."""
    monkeypatch.setattr("hf_quant_kernels.native.handover.on_this_machine", lambda *_: None)


@pytest.fixture
def threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
