"""`hf-quant quantize`."""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from transformers import GenerationConfig

from hf_quant.checkpoint.folder import new_folder
from hf_quant.checkpoint.output import copy_companions
from hf_quant.config import HfQuantConfig
from hf_quant.plan import Plan, make_plan, warn_of_surprises
from hf_quant.plan.budget import Budget
from hf_quant.reporting import Report, report

from .. import hub
from ..meta_model import float_outline, pack_outline, report_outline
from ..model_ref import Source
from ..settings import read_config
from ..spill import parameters_on_disk

SHARD_SIZE = "5GB"


def run(arguments: Namespace) -> None:
    if arguments.private and not arguments.push_to_hub:
        raise ValueError("--private is for --push-to-hub.")
    config = read_config(arguments)
    source = Source(arguments.model, arguments)
    source.require_float()
    plan = make_plan(float_outline(source), config)
    if not plan.layouts:
        raise ValueError(f"With these settings, {source.name} has no weight to quantize.")
    if arguments.dry_run:
        print(_planned(plan, config))
        return
    out = Path(arguments.out).expanduser()
    with new_folder(arguments.out) as folder:
        repo = arguments.push_to_hub and hub.check_repository(arguments.push_to_hub)
        if _needs_data(plan, config):
            with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as offload:
                result = _save(source, config, folder, device_map="auto", offload_folder=offload)
        else:
            with parameters_on_disk(folder):
                result = _save(source, config, folder)
        copy_companions(source.name, folder)
        hub.write_card(source, folder, repo or out.resolve().name)
    print(f"{result}\nSaved in {out}.")
    if repo:
        print(f"Pushed to {hub.push(out, repo, arguments.private)}")


def _needs_data(plan: Plan, config: HfQuantConfig) -> bool:
    methods = {recipe.method for recipe in plan.recipes.values()}
    return "calibrated" in methods or config.target_bits is not None


def _save(source: Source, config: HfQuantConfig, folder: Path, **options: str) -> Report:
    model = source.load(config, **options)
    generation = model.generation_config if model.can_generate() else None
    if generation is not None:
        # Older releases load settings that they refuse to save, such as a greedy temperature.
        model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(f"Cannot write the weights: {error}") from error
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")
    for path in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
        with contextlib.suppress(OSError):  # some file systems have no modes
            shutil.copymode(folder / "config.json", path)
    return report(model)


def _planned(plan: Plan, config: HfQuantConfig) -> str:
    warn_of_surprises(plan, config)
    budget = None if config.target_bits is None else Budget(plan, config)
    pack_outline(plan, config)
    planned = report_outline(plan.model)
    if budget is None:
        return str(planned)
    entries = (
        replace(each, format="to be chosen", nbytes=int(budget.allowances[each.name]))
        if each.name in budget.allowances
        else each
        for each in planned.entries
    )
    return (
        f"{Report(tuple(entries))}\nThese sizes are the budget. The layers whose format is to be "
        "chosen will share their part of it unevenly."
    )
