"""LoRA on a quantized model that `fully_shard` has split over two gloo ranks."""

from pathlib import Path

import pytest
import torch

from support.processes import run


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its FSDP refuses integer parameters")
def test_two_ranks_match_one_process(tmp_path):
    worker = Path(__file__).with_name("fsdp_worker.py")
    output = run(
        worker, tmp_path, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"
    )
    assert output.count("compared ") == 3
