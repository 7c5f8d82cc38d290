"""Quantize a tiny model of every causal-LM type, and of every other family that has experts.

python tests/sweep.py [--output docs/architectures.md] [TYPE ...]
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from backends import relative_error
from tiny import load, logits, same_tensors, saved, tiny_model, twin
from tiny_configs import tiny_config
from transformers.models.auto import modeling_auto

import hf_quant
from hf_quant.roles import Role

AUTO_CLASSES = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}
MOST_WEIGHTS = 40_000_000


class NoFloatModel(Exception):
    """The tiny float model itself does not build, run, or survive its own save and load."""


def auto_class(model_type):
    return next(auto for auto, types in AUTO_CLASSES.items() if model_type in types)


def model_types():
    models = Path(transformers.__file__).parent / "models"

    def has_experts(model_type):
        folder = models / transformers.models.auto.configuration_auto.model_type_to_module_name(
            model_type
        )
        return any("Experts(nn.Module" in path.read_text() for path in folder.glob("modeling_*.py"))

    causal, *others = AUTO_CLASSES.values()
    return sorted({*causal, *filter(has_experts, set().union(*others))})


def float_model(model_type, folder):
    auto = auto_class(model_type)
    try:
        with torch.device("meta"):
            size = auto.from_config(tiny_config(model_type)).num_parameters()
        if size > MOST_WEIGHTS:
            raise MemoryError(f"{size} weights")
        model = load(saved(tiny_model(model_type, auto), folder), auto=auto)
        if not (logits(model).isfinite().all() and torch.equal(logits(model), logits(model))):
            raise ArithmeticError("its output is not finite and repeatable")
    except Exception as error:
        raise NoFloatModel(f"{type(error).__name__}: {error}") from error
    return model


def check(model_type, folder):
    """Raise if anything is wrong. Returns the share of the layers' weights that were packed."""
    original, auto = float_model(model_type, folder / "float"), auto_class(model_type)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(folder / "float", "int4", auto)
    out, plain = logits(model), twin(model)
    assert relative_error(out, logits(plain)) < 1e-4, "differs from its twin"
    # The twin would share a fault in how a weight was read, so compare with the original too.
    for name, weight in original.state_dict().items():
        assert relative_error(plain.state_dict()[name], weight) < 0.15, (
            f"{name} is far from the original"
        )
    reloaded, info = load(saved(model, folder / "packed"), auto=auto, output_loading_info=True)
    assert not any(info.values()), f"reloads with {info}"
    assert torch.equal(logits(reloaded), out), "reloads with other logits"
    assert same_tensors(hf_quant.quantize(original).state_dict(), model.state_dict()), (
        "differs in memory"
    )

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


def table(results):
    counts = Counter(outcome for outcome, _ in results.values())
    built = len(results) - counts["no float model"]
    lines = [
        "# Architectures\n",
        f"`python tests/sweep.py --output docs/architectures.md` wrote this page, on Transformers "
        f"{transformers.__version__}. It builds a random two-layer model of every causal-LM type and "
        "of every other family with experts, loads it as int4, and checks that:\n",
        "- its output matches that of the float model holding the decoded weights;",
        "- each decoded weight is close to the original;",
        "- it reloads with identical output, and `hf_quant.quantize` gives the same bytes;",
        "- the native backend runs it, and no large part stays float without a warning.\n",
        f"**{counts['passes']} of the {built} types whose float model builds pass.** The packed share "
        "counts all weights but embeddings, heads, routers and what a model keeps in float32.\n",
        "| Result | Types |\n|---|---|",
    ]
    rows = {}
    for model_type, (outcome, detail) in results.items():
        if outcome == "passes":
            outcome = "Passes, 95% or more packed" if detail >= 0.95 else "Passes, less packed"
            model_type += "" if detail >= 0.95 else f" ({detail:.0%})"
        elif outcome == "no float model":
            outcome = "Not checked: the tiny float model does not build or run on text alone"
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
    if arguments.output:
        arguments.output.write_text(table(results))
    raise SystemExit(any(outcome == "FAILS" for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
