"""`hf-quant quantize`."""

import contextlib
import shutil
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch

from hf_quant.checkpoint.card import add_to_card
from hf_quant.checkpoint.card_metadata import start_card
from hf_quant.checkpoint.companions import copy_companions
from hf_quant.checkpoint.files import CARD
from hf_quant.checkpoint.folder import new_folder
from hf_quant.checkpoint.save import save_with_generation_config
from hf_quant.config import HfQuantConfig
from hf_quant.config.stored import kept_settings
from hf_quant.plan import Plan, make_plan, warn_of_surprises
from hf_quant.reporting import report

from .. import hub
from ..named_model import NamedModel
from ..preview import preview_quantizing
from ..settings import read_config
from ..spill import parameters_on_disk
from ..weights_check import check_weights

BUDGET_NOTE = (
    "These sizes are the budget. The layers whose format is to be chosen will share their part of "
    "it unevenly."
)


def run(arguments: Namespace) -> None:
    if arguments.private and not arguments.push_to_hub:
        raise ValueError("--private is for --push-to-hub.")
    config = read_config(arguments)
    original = NamedModel.of(arguments)
    plan, settings = _plan(original, config)
    needs_data, preview = plan.needs_data(settings), preview_quantizing(plan, settings)
    if arguments.dry_run:
        print(preview)
        if config.target_bits is not None:
            print(BUDGET_NOTE)
        return
    nbytes = preview.nbytes
    out = Path(arguments.out).expanduser()
    with new_folder(arguments.out) as folder:
        # Whatever can fail without the weights comes first, as quantizing may take hours.
        _require_space(folder, out, nbytes if needs_data else 2 * nbytes)
        original.add_tokenizer(config)
        copy_companions(original.ref, folder)
        start_card(original.ref, folder)
        repo = arguments.push_to_hub and hub.prepare_push(
            arguments.push_to_hub, arguments.private, folder / CARD
        )
        check_weights(original, download=True)
        if needs_data:
            with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as offload:
                places = {"device_map": arguments.device, "offload_folder": offload}
                table = _save(original, config, folder, **places)
        elif arguments.device not in ("auto", "cpu"):
            table = _save(original, config, folder, device_map=arguments.device)
        else:
            with parameters_on_disk(folder):
                table = _save(original, config, folder)
    with _only_warn("its card lacks the settings"):
        add_to_card(out, repo or out.resolve().name, original.runs_own_code)
    print(f"{table}Saved in {out}.")
    if repo:
        print(f"Pushed to {hub.push(out, repo, arguments.private)}")


def _plan(original: NamedModel, config: HfQuantConfig) -> tuple[Plan, HfQuantConfig]:
    """What will be packed, and the settings that the result will have. No weight is read."""
    if original.arguments.command == "convert" and not original.is_quantized:
        raise ValueError(f"{original.name} is not quantized. Quantize it instead.")
    if original.quantization and not config.requantize:
        raise ValueError(
            f"{original.name} is quantized already. Give its float original, or add --requantize "
            "to round it a second time."
        )
    if original.reader and not config.requantize:
        plan = check_weights(original, download=False)
        if plan.layouts:
            dtype = cast(torch.dtype, plan.model.dtype)
            return plan, kept_settings(plan.layouts, config, dtype)
    else:
        plan = make_plan(original.meta_model(), config)
    if not plan.layouts:
        raise ValueError(f"With these settings, {original.name} has no weight to quantize.")
    if original.arguments.dry_run:
        warn_of_surprises(plan, config)
    return plan, config


def _require_space(folder: Path, out: Path, nbytes: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < nbytes:  # Some network file systems report no size at all.
        raise OSError(
            f"The work needs {nbytes / 2**20:,.1f} MiB on the disk of {out}, which has "
            f"{usage.free / 2**20:,.1f} MiB free."
        )


def _save(original: NamedModel, config: HfQuantConfig, folder: Path, **options: str) -> str:
    """Quantize and save. Returns the report as text, so that the model is freed on return."""
    model = original.load(config, **options)
    save_with_generation_config(model, folder)
    table = ""
    with _only_warn("there is no report"):
        table = f"{report(model)}\n"
    return table


@contextlib.contextmanager
def _only_warn(loss: str) -> Iterator[None]:
    """For a step after the save, whose failure is no reason to throw the model away."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"The model is saved, but {loss}: {error}", stacklevel=1)
