import ctypes
import importlib.util

import pytest
import torch

from hf_quant_kernels.choose import forget_choices

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_choices():
    """Tests here patch what the chooser's cached kernels are built from."""
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def launches(monkeypatch):
    """Each launch, as (launcher, grid, arguments). The kernels still run."""
    from hf_quant_kernels.triton.launch import Launcher

    seen, launch = [], Launcher.launch

    def record(self, grid, arguments):
        seen.append((self, grid, arguments))
        launch(self, grid, arguments)

    monkeypatch.setattr(Launcher, "launch", record)
    return seen


@pytest.fixture
def replayed(monkeypatch):
    """Lets recordings be replayed in the interpreter, and lists the kernels that then run."""
    from hf_quant_kernels.triton import launch

    seen = []

    def direct_call(self, grid, recorded):
        def at(address, like):  # the interpreter takes only the address and the dtype
            return torch.frombuffer(
                (ctypes.c_char * like.itemsize).from_address(address), dtype=like.dtype
            )

        def run(stream, *values):
            pairs = zip(values, recorded, strict=True)
            self.launch(grid, [at(a, b) if torch.is_tensor(b) else a for a, b in pairs])
            seen.append(self.function.__name__)

        return run, (launch.STREAM, *recorded)

    monkeypatch.setattr(launch, "can_skip_dispatch", lambda: True)
    monkeypatch.setattr(launch, "stream_reader", lambda: lambda index: 0)
    monkeypatch.setattr(launch.Launcher, "direct_call", direct_call)
    return seen
