"""Runs this folder's checks at full size on a GPU. Without one they are skipped here, and the test
of `benchmarks/gpu/run.py --tiny` runs them at tiny sizes in Triton's interpreter."""

import pytest
import torch

from gpu.cache_checks import cache_steps
from gpu.group_checks import group_steps
from gpu.kernel_checks import kernel_steps
from gpu.method_checks import method_steps
from gpu.model_checks import model_steps
from gpu.steps import Machine, Skip

MACHINE = Machine(torch.device("cuda:0"), tiny=False)
KINDS = kernel_steps, group_steps, cache_steps, method_steps, model_steps
STEPS = [step for steps in KINDS for step in steps(MACHINE)]


def test_each_step_has_its_own_name():
    assert len({step[0] for step in STEPS}) == len(STEPS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("step", STEPS, ids=lambda step: step[0])
def test_on_a_gpu(step):
    _, check, *arguments = step
    try:
        assert check(MACHINE, *arguments)
    except Skip as reason:
        pytest.skip(str(reason))
