"""Tensor and expert parallelism on two gloo ranks."""

from pathlib import Path

import hf_quant
from support.processes import run
from support.tiny import quantized, saved, tiny_model


def test_two_ranks_match_one_process(tmp_path):
    for model_type in ("llama", "qwen2", "gemma", "mixtral", "gpt_oss"):
        changes = {"intermediate_size": 256} if model_type == "mixtral" else {}
        model = tiny_model(model_type, vocab_size=132, **changes)
        if model_type == "llama":  # one rank's rows need float32 scales, and the other's do not
            model.model.layers[0].mlp.up_proj.weight.data[3] *= 1e-6
            # No byte holds the other groups' scales beside this weight's, which only one rank has.
            model.model.layers[0].mlp.down_proj.weight.data[3, 0] = 1e3
        saved(model, tmp_path / model_type)
        if model_type in ("llama", "mixtral"):
            packed = quantized(model, "int4", portable=True, symmetric=True, group_size=32)
            hf_quant.export(packed, tmp_path / f"foreign-{model_type}")
    worker = Path(__file__).with_name("parallel_worker.py")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    output = run(
        *launcher,
        worker,
        tmp_path,
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert output.count("compared ") == 14
    assert "refused" in output
