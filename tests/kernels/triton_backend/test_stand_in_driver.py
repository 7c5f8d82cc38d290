"""Calls that go around Triton's dispatch must reach the driver exactly as those that use it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_quant_kernels.triton import launch
from support.stand_in_driver import environment_with_driver

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses the real driver")


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    environment = environment_with_driver(tmp_path_factory.mktemp("driver"))
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, HERE / "stand_in_worker.py"]
    return json.loads(subprocess.check_output(command, env=environment))


def test_this_triton_is_a_tested_one():
    """If this fails and the tests below pass with the version added, it can be added."""
    assert launch.VERSION in launch.TESTED_VERSIONS


@pytest.mark.parametrize(
    ("case", "launches", "is_replay"),
    [
        ("one row", 1, True),
        ("several rows", 1, True),
        ("no bias", 1, True),
        ("sixteen rows", 1, True),
        ("gradient", 1, True),
        ("misaligned", 1, False),
        ("experts", 3, True),
    ],
)
def test_a_repeated_call_makes_the_same_launches(case, launches, is_replay, calls):
    dispatched, repeated = calls[case]["dispatched"], calls[case]["repeated"]
    assert not dispatched["is_replay"]
    assert len(dispatched["launches"]) == launches
    assert repeated == dispatched | {"is_replay": is_replay}


def test_a_misaligned_input_gets_its_own_kernel(calls):
    aligned, misaligned = (calls[case]["repeated"] for case in ("several rows", "misaligned"))
    assert aligned["launches"][0][1] != misaligned["launches"][0][1]
