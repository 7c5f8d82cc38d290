"""Calls that go around Triton's dispatch must reach the driver exactly as those that use it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from hf_quant_kernels.triton import launch

HERE = Path(__file__).parent
NVIDIA = Path(triton.__file__).parent / "backends" / "nvidia"

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses the real driver")


def build_driver(folder):
    source = HERE / "stand_in_driver.c"
    callers = "".join((NVIDIA / name).read_text() for name in ("driver.c", "driver.py"))
    others = set(re.findall(r"\bcu[A-Z]\w+", callers)) - set(re.findall(r"\w+", source.read_text()))
    (folder / "others.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in others))
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", f"-I{NVIDIA}/include", *library, source, folder / "others.c"], check=True)


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build_driver(folder)
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
    }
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
