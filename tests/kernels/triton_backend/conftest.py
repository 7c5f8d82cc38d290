import importlib.util

import pytest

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
