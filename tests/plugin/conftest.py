import pytest
import transformers

from support.tiny import load, saved, tiny_model

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny float dense model."""
    return saved(tiny_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    """The folder of a tiny float MoE, which holds one tensor per expert."""
    return saved(tiny_model("mixtral"), tmp_path_factory.mktemp("mixtral"))


@pytest.fixture
def checkpoint(mixtral, tmp_path):
    """The folder of a tiny int4 MoE, which the test may damage."""
    return saved(load(mixtral, "int4"), tmp_path / "checkpoint")
