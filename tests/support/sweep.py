"""Quantize a tiny model of every causal-LM type, and of every other family that has experts.

PYTHONPATH=tests python -m support.sweep [TYPE ...]

It prints a line of JSON for each type, from which `sweep_page.py` writes docs/architectures.md.
"""

import argparse
import inspect
import json
import re
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto as names

import hf_quant
from hf_quant.plan.roles import Role
from hf_quant.reporting import VECTOR
from support.backends import relative_error
from support.sweep_generation import CannotGenerate, check_generation, tier_of
from support.tiny import TOKENS, load, logits, same_tensors, saved, tiny_model, twin
from support.tiny_configs import tiny_config


class VitPoseLoader:
    """`AutoBackbone.from_pretrained` would look for a local folder on the Hub."""

    from_config = transformers.AutoBackbone.from_config
    from_pretrained = transformers.VitPoseBackbone.from_pretrained


AUTO_CLASSES = {
    transformers.AutoModelForCausalLM: names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModel: names.MODEL_MAPPING_NAMES,
    VitPoseLoader: ["vitpose_backbone"],
}
# Their causal-LM class saves a config that the auto class cannot open.
ONLY_WHOLE = ("emu3", "mllama")
MORE_INPUTS = {"blt": {"use_cache": False}, "diffusion_gemma": {"decoder_input_ids": TOKENS}}
EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")
EXPERT_NAME = re.compile(r"\.experts\.|mlp\.(input_linear|output_linear|up_embed|down_embed)\.")
ROUTER_NAME = re.compile(r"router|\.(shared_expert_)?gate\.")
MOST_WEIGHTS = 40_000_000


class NoFloatModel(Exception):
    """The tiny float model itself does not build, run, or survive its own save and load."""


def output(model):
    if model.config.model_type != "vitpose_backbone":
        return logits(model, **MORE_INPUTS.get(model.config.model_type, {}))
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(2, 3, *model.config.image_size, generator=generator)
    with torch.no_grad():
        return model(pixels, dataset_index=torch.tensor([0, 3])).feature_maps[-1]


def auto_class(model_type):
    if model_type in ONLY_WHOLE:
        return transformers.AutoModelForImageTextToText
    return next(auto for auto, types in AUTO_CLASSES.items() if model_type in types)


def has_experts(config_class):
    """Whether a config, or a part of it, counts experts."""
    parts = (each for each in config_class.sub_configs.values() if hasattr(each, "sub_configs"))
    settings = inspect.signature(config_class.__init__).parameters
    return any(map(EXPERT_COUNT.fullmatch, settings)) or any(map(has_experts, parts))


def folders_with_experts():
    """The same question asked of the models' source, to check `has_experts` against."""
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    block = re.compile(r"^class \w*(Experts|Mo[Ee]|Mo[Ee]Block|SparseMLP)\(", re.MULTILINE)
    return {path.parent.name for path in sources if block.search(path.read_text(encoding="utf-8"))}


def model_types():
    causal, *others = AUTO_CLASSES.values()
    known = (name for name in set().union(*others) if name in CONFIG_MAPPING)
    return sorted({*causal, *(name for name in known if has_experts(CONFIG_MAPPING[name]))})


def float_model(model_type, folder):
    auto = auto_class(model_type)
    try:
        with torch.device("meta"):
            size = auto.from_config(tiny_config(model_type)).num_parameters()
        if size > MOST_WEIGHTS:
            raise MemoryError(f"{size} weights")
        model = load(saved(tiny_model(model_type, auto), folder), auto=auto)
        if not (output(model).isfinite().all() and torch.equal(output(model), output(model))):
            raise ArithmeticError("its output is not finite and repeatable")
    except Exception as error:
        raise NoFloatModel(f"{type(error).__name__}: {error}") from error
    return model


def check_routing(entries):
    """Experts are packed, what picks them is not, and nothing else is taken for a router."""
    experts = []
    for entry in entries:
        if entry.reason == Role.ROUTER.value:
            assert ROUTER_NAME.search(entry.name), f"{entry.name} is taken for a router"
        elif ROUTER_NAME.search(entry.name):
            assert not entry.backend, f"the router {entry.name} is packed"
        elif EXPERT_NAME.search(entry.name) and entry.reason != VECTOR and "norm" not in entry.name:
            assert entry.backend, f"{entry.name} is float: {entry.reason}"
            experts.append(entry)
    assert experts, "the tiny model has no experts"


def check(model_type, folder):
    """Raise if anything is wrong. Returns the share of the layers' weights that were packed."""
    original, auto = float_model(model_type, folder / "float"), auto_class(model_type)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(folder / "float", "int4", auto)
    out, plain = output(model), twin(model)
    assert relative_error(out, output(plain)) < 1e-4, "differs from its twin"
    # The twin would share a fault in how a weight was read, so compare with the original too.
    for name, weight in original.state_dict().items():
        assert relative_error(plain.state_dict()[name], weight) < 0.15, (
            f"{name} is far from the original"
        )
    reloaded, info = load(saved(model, folder / "packed"), auto=auto, output_loading_info=True)
    assert not any(info.values()), f"reloads with {info}"
    assert torch.equal(output(reloaded), out), "reloads with other logits"
    assert same_tensors(hf_quant.quantize(original).state_dict(), model.state_dict()), (
        "differs in memory"
    )

    if has_experts(type(model.config)):
        check_routing(hf_quant.report(model).entries)
    by_design = {role.value for role in Role}
    entries = [
        each
        for each in hf_quant.report(model).entries
        if each.nbytes and each.reason not in by_design
    ]
    assert {each.backend for each in entries} - {None} == {"native"}
    share = sum(each.weights for each in entries if each.backend) / sum(
        each.weights for each in entries
    )
    warned = any("stay float" in str(warning.message) for warning in caught)
    assert share > 0.75 or warned, f"only {share:.0%} is packed, with no warning"
    return share


def result_of(model_type):
    result = {
        "type": model_type,
        "version": transformers.__version__,
        "has_experts": has_experts(CONFIG_MAPPING[model_type]),
    }
    try:
        with tempfile.TemporaryDirectory() as folder:
            result["packed"] = round(check(model_type, Path(folder)), 4)
        # The first is the attention that the type has by default.
        ran, *_ = check_generation(model_type, auto_class(model_type)).values()
        result |= {"fused": sorted(ran), "tier": tier_of(ran)}
    except (NoFloatModel, CannotGenerate) as error:
        result["unchecked"] = f"{' '.join(str(error).split()):.200}"
    except Exception as error:
        result["failure"] = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    has_failed = False
    for result in map(result_of, arguments.types or model_types()):
        print(json.dumps(result), flush=True)
        has_failed |= "failure" in result
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
