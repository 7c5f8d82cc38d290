import pytest

from support.fusion import native_calls


@pytest.fixture
def calls():
    with native_calls() as counts:
        yield counts
