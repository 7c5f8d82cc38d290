"""Quantize a tiny model of every causal-LM type, and of every other family that has experts.

PYTHONPATH=tests python -m support.sweep [--output docs/architectures.md] [--also LOG] [TYPE ...]
"""

import argparse
import inspect
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto as names

import hf_quant
from hf_quant.plan.roles import Role
from hf_quant.reporting import VECTOR
from support.backends import relative_error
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

PAGE = """\
# Architectures

hf_quant picks what to quantize from the kind and role of each module, so a model needs no skip
list. `tests/support/sweep.py` checks this on a small random model of every causal-LM type in
Transformers, and of every other type with experts. It loads each as int4 on the CPU, and requires
that:

- its output matches that of the float model holding the decoded weights;
- each decoded weight is close to the original;
- it reloads with identical output, and `hf_quant.quantize` gives the same bytes;
- its experts are packed, its routers are float, and nothing else is taken for a router;
- the native backend runs it, and no large part stays float without a warning.

These counts are of the types whose small float model builds and runs:

| Transformers | All types that pass | Types with experts that pass | Failures |
|---|---|---|---|
{summaries}

The sweep writes this page:

```sh
export PYTHONPATH=tests
python -m support.sweep > oldest.log    # with the oldest supported Transformers
python -m support.sweep --also oldest.log --output docs/architectures.md    # with the newest
python -m support.sweep mixtral dbrx    # only some types
```

## What stays float

Besides embeddings, heads and routers, these have no quantized form. `hf_quant.report(model)` names
each, and loading warns if together they are over a fifth of the model.

| Weights | Where |
|---|---|
| Convolutions | Image and audio front ends, state-space and linear-attention layers |
| The input projection of `nn.MultiheadAttention` | Pooling heads and resamplers, as in SigLIP |
| Matrices that are bare parameters | XLNet's attention, hyper-connections, some Mamba projections |
| `nn.Linear` subclasses with their own `forward` | DeepSeek-V4's `o_a_proj`, a few output heads |

## Types in Transformers {version}

The packed share leaves out embeddings, heads, routers and what a model keeps in float32. It is that
of the small model, in which convolutions weigh far more than in a real one.

| Result | Types |
|---|---|"""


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


def summary(results):
    def passing(types):
        counts = Counter(results[name][0] for name in types)
        return f"{counts['passes']} of {len(types) - counts['no float model']}"

    sparse = [name for name in results if has_experts(CONFIG_MAPPING[name])]
    failed = [name for name, (outcome, _) in results.items() if outcome == "FAILS"]
    cells = transformers.__version__, passing(results), passing(sparse), ", ".join(failed) or "none"
    return f"| {' | '.join(cells)} |"


def table(results, summaries):
    lines = [PAGE.format(summaries="\n".join(summaries), version=transformers.__version__)]
    rows = {}
    for model_type, (outcome, detail) in results.items():
        if outcome == "passes":
            outcome = "Passes, 95% or more packed" if detail >= 0.95 else "Passes, less packed"
            model_type += "" if detail >= 0.95 else f" ({int(100 * detail)}%)"
        elif outcome == "no float model":
            outcome = "Not checked: the small float model does not build or run on text alone"
        rows.setdefault(outcome, []).append(model_type)
    lines += [
        f"| {outcome} | {', '.join(types)} |"
        for outcome, types in sorted(rows.items(), reverse=True)
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--output", type=Path)
    parser.add_argument("--also", type=Path, help="what the sweep printed with another version")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for model_type in arguments.types or model_types():
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[model_type] = "passes", check(model_type, Path(folder))
            except NoFloatModel as error:
                results[model_type] = "no float model", error
            except Exception as error:
                results[model_type] = "FAILS", f"{type(error).__name__}: {error}"
        outcome, detail = results[model_type]
        print(f"{model_type}: {outcome}: {' '.join(str(detail).split()):.200}", flush=True)
    print(summary(results))
    if arguments.output:
        others = arguments.also.read_text().splitlines()[-1:] if arguments.also else []
        arguments.output.write_text(table(results, [summary(results), *others]))
    raise SystemExit(any(outcome == "FAILS" for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
