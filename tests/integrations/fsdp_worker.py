"""The ranks of test_fsdp.py. Nothing here imports the PEFT integration: its entry point must."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from support.adapters import EVERYWHERE, adapted, assert_same_gradients, gradients, packed_model
from support.backends import relative_error
from support.tiny import TOKENS, logits

ROOT = Path(sys.argv[1])


def sharded(model, **options):
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def whole(results):
    """The mean loss over the ranks, and the gathered gradients."""
    loss = results.pop("loss")
    dist.all_reduce(loss)
    return {"loss": loss / 2} | {name: each.full_tensor() for name, each in results.items()}


def compare(label, base, targets, checkpointing=False):
    """Each rank takes one row of the batch that the single process takes whole."""
    single, model = adapted(base(), **targets), adapted(base(), **targets)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = sharded(model.train())
    codes = [each for name, each in model.named_parameters() if "qweight" in name]
    assert codes and all(len(each.to_local()) <= (len(each) + 1) // 2 for each in codes)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, single)]
    for _ in range(3):
        actual = whole(gradients(model, TOKENS[dist.get_rank(), None]))
        assert_same_gradients(actual, gradients(single))
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(logits(model), logits(single)) < 1e-5
    model.reshard()
    model.save_pretrained(ROOT / label, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    loaded = PeftModel.from_pretrained(base(), ROOT / label)
    assert relative_error(logits(loaded), logits(single)) < 1e-5
    with pytest.raises(ValueError, match="split across ranks"):
        model.merge_and_unload()
    if dist.get_rank() == 0:
        print("compared", label, flush=True)


def mixed_precision():
    """The policy must cast the adapters, and leave the packed tensors alone."""
    single, model = adapted(packed_model(), **EVERYWHERE), adapted(packed_model(), **EVERYWHERE)
    for each in single.parameters():
        if each.is_floating_point():
            each.data = each.data.bfloat16()
    first, second = (gradients(single, row[None]) for row in TOKENS)
    expected = {name: (first[name].float() + second[name].float()) / 2 for name in first}
    model = sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    actual = whole(gradients(model, TOKENS[dist.get_rank(), None]))
    assert_same_gradients(actual, expected)
    if dist.get_rank() == 0:
        print("compared mixed precision", flush=True)


def main(rank):
    store = f"file://{ROOT / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    compare("experts", packed_model, EVERYWHERE)
    compare(
        "tied",  # its 131 rows do not divide by two
        lambda: packed_model(tied=True, embeddings="int6"),
        {"target_modules": "all-linear"},
        checkpointing=True,
    )
    mixed_precision()
    dist.destroy_process_group()


# Forked, so that the libraries are imported once.
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
