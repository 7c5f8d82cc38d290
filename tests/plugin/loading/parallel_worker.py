"""One rank of test_parallel.py. Each check compares two ranks with this process alone."""

import copy
import inspect
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers.distributed import DistributedConfig

from hf_quant import HfQuantConfig, report
from hf_quant.host import is_sharded, local_tensor
from support.backends import relative_error
from support.fusion import native_calls
from support.tiny import TOKENS, load, logits, packed_entries, same_tensors, saved

ROOT = Path(sys.argv[1])
TENSOR = {"tp_size": 2}
if "ep_size" in inspect.signature(DistributedConfig).parameters:
    EXPERT = {"tp_size": 2, "ep_size": 2}
else:
    EXPERT = {"tp_size": 2, "enable_expert_parallel": True}


def split(folder, config, settings):
    return load(folder, config, distributed_config=DistributedConfig(**settings))


def input_gradient(model):
    embeds = torch.randn(2, 7, 128, generator=torch.Generator().manual_seed(0)).requires_grad_()
    out = model(inputs_embeds=embeds, labels=TOKENS)
    out.loss.backward()
    return out.logits, embeds.grad


def shards_of(module):
    slots = (slot for each in module.modules() for slot in vars(each).get("slots", {}).values())
    return [slot for slot in slots if slot.shard]


def files(folder):
    tensors = load_file(folder / "model.safetensors")
    return {key: each.view(torch.uint8) for key, each in tensors.items()}  # Markers are NaN.


def local_state(model):
    return {key: local_tensor(each) for key, each in model.state_dict().items()}


def compare(label, model_type, config, settings, bound=1e-5):
    source, folder = ROOT / model_type, ROOT / label
    whole = load(source, config)
    expected, expected_with_gradient = logits(whole), input_gradient(whole)

    def check(model):
        shards = shards_of(model)
        assert shards and all(slot.shard.nbytes < slot.layout.nbytes for slot in shards)
        if settings is EXPERT:
            assert {slot.shard.experts for slot in shards if slot.layout.experts} == {2}
        assert {entry.backend for entry in packed_entries(model).values()} == {"native"}
        with native_calls() as calls:
            assert relative_error(logits(model), expected) < bound
        # Some plans leave the experts whole, and those may run fused.
        blocks = [each.name for each in report(model).fusion if each.backend and each.tier > 1]
        assert not any(shards_of(model.get_submodule(name)) for name in blocks)
        assert calls.take() - {"head"} == ({"attention", "moe"} if blocks else {"attention"})
        for ours, theirs in zip(input_gradient(model), expected_with_gradient, strict=True):
            assert relative_error(ours, theirs) < 2 * bound

    model = split(source, config, settings)
    check(model)
    # The ranks save over other shards, and each must find the new files when its call returns.
    model.save_pretrained(folder, max_shard_size="100KB")
    model.save_pretrained(folder)
    assert not list(folder.glob("model-*"))
    assert same_tensors(load(folder).state_dict(), whole.state_dict())
    if dist.get_rank() == 0:  # Transformers lets no other rank write.
        assert same_tensors(files(folder), files(saved(whole, ROOT / f"{label}-whole")))
    reloaded = split(folder, None, settings)
    check(reloaded)
    assert same_tensors(local_state(reloaded), local_state(model))
    if dist.get_rank() == 0:
        print("compared", label, flush=True)


def states():
    """Compact scales that are cut along the columns, in a state dict that the caller handles."""
    whole, model = load(ROOT / "llama", "int4"), split(ROOT / "llama", "int4", TENSOR)
    widened, layer = (each.mlp.down_proj for each in model.model.layers)
    assert not widened.packed().layout.format.is_compact
    held = local_tensor(layer.scales)
    assert held.shape == (128, 3 + 2) and held.untyped_storage().nbytes() == held.nbytes
    assert layer.packed().scales.data_ptr() == held.data_ptr()

    own = copy.deepcopy(model.state_dict())
    held.zero_()
    model.load_state_dict(own)
    assert relative_error(logits(model), logits(whole)) < 1e-5

    gathered = {key: each.full_tensor() if is_sharded(each) else each for key, each in own.items()}
    other = copy.deepcopy(whole)
    other.model.layers[1].mlp.down_proj.scales.zero_()
    other.load_state_dict(gathered)
    assert same_tensors(other.state_dict(), whole.state_dict())

    for state in (own, gathered, whole.state_dict()):
        split(ROOT / "llama", "int8", TENSOR).save_pretrained(ROOT / "given")
        model.save_pretrained(ROOT / "given", state_dict=dict(state))
        assert same_tensors(load(ROOT / "given").state_dict(), whole.state_dict())
        dist.barrier()
    if dist.get_rank() == 0:
        print("compared states", flush=True)


def refusals():
    groups_of_64 = HfQuantConfig(compact_scales=False)
    with pytest.raises(ValueError, match=r"down_proj.*192 input columns do not make 2 pieces.*64"):
        split(ROOT / "llama", groups_of_64, TENSOR)
    with pytest.raises(ValueError, match=r"o_proj.*adjacent.*compact_scales=False"):
        split(
            ROOT / "llama",
            "int4",
            TENSOR | {"tp_plan": {"model.layers.*.self_attn.o_proj": "packed_rowwise"}},
        )
    if dist.get_rank() == 0:
        load(ROOT / "llama", groups_of_64).save_pretrained(ROOT / "uncuttable")
    dist.barrier()
    with pytest.raises(ValueError, match="192 input columns"):
        split(ROOT / "uncuttable", None, TENSOR)
    with pytest.raises(ValueError, match="cannot split"):
        split(ROOT / "gemma", HfQuantConfig("int8", embeddings="int8"), TENSOR)
    with pytest.raises(ValueError, match="supports tensor and expert parallelism, but not"):
        split(ROOT / "llama", "int8", {"fsdp_size": 2})
    with pytest.raises(ValueError, match="split across ranks"):
        split(ROOT / "llama", "int8", TENSOR).dequantize()
    with pytest.raises(ValueError, match="distributed_checkpoint=True"):
        split(ROOT / "llama", "int8", TENSOR).save_pretrained(ROOT, distributed_checkpoint=True)
    if dist.get_rank() == 0:
        print("refused", flush=True)


warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()
dist.init_process_group("gloo")
compare("dense-int4", "llama", HfQuantConfig("int4", group_size=32, lm_head="int8"), TENSOR)
compare("dense-default", "llama", HfQuantConfig("int4", lm_head="int4"), TENSOR)
compare("dense-w4a8", "llama", HfQuantConfig("int4", activations="int8"), TENSOR, bound=0.02)
compare("dense-int8", "qwen2", "int8", TENSOR)
# Each rank rounds its own part of a row of activations, on a finer scale than the whole row's.
compare("dense-w8a8", "llama", HfQuantConfig("int8", activations="int8"), TENSOR, bound=0.02)
compare("moe-int6", "mixtral", "int6", TENSOR)
compare("moe-float-scales", "mixtral", HfQuantConfig(compact_scales=False), TENSOR)
compare("moe-int8", "mixtral", "int8", TENSOR)
compare("experts-int4", "mixtral", "int4", EXPERT)
compare("experts-int8", "gpt_oss", "int8", EXPERT)
compare("imported", "foreign-llama", HfQuantConfig(), TENSOR)
compare("imported-experts", "foreign-mixtral", HfQuantConfig(), EXPERT)
compare("requantized", "foreign-mixtral", HfQuantConfig("int6", requantize=True), TENSOR)
states()
refusals()
dist.destroy_process_group()
