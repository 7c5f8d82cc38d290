"""`hf-quant inspect`: the report, from a model's config and its files' headers."""

from argparse import Namespace
from pathlib import Path

from huggingface_hub import get_safetensors_metadata
from safetensors import SafetensorError, safe_open

from hf_quant.checkpoint.files import INDEX, WEIGHTS, read_json
from hf_quant.config.manifest import CheckpointError
from hf_quant.nn.module import part_names
from hf_quant.plan import Plan

from ..meta_model import float_outline, pack_outline, report_outline, saved_plan
from ..model_ref import Source

Shapes = dict[str, tuple[int, ...]]


def run(arguments: Namespace) -> None:
    source = Source(arguments.model, arguments)
    model = float_outline(source)
    if source.quantization:
        plan, saved_names = saved_plan(model, source.quantization)
        _check_shapes(plan, saved_names, _read_shapes(source))
        pack_outline(plan, source.quantization)
    print(f"{type(model).__name__}, {source.quantization or 'not quantized'}\n")
    print(report_outline(model))


def _read_shapes(source: Source) -> Shapes:
    index = source.folder / INDEX
    is_sharded = index.exists() and not (source.folder / WEIGHTS).exists()  # as a load decides
    names = set(read_json(index)["weight_map"].values()) if is_sharded else {WEIGHTS}
    paths = [source.folder / name for name in sorted(names)]
    if not Path(source.name).is_dir() and not all(path.exists() for path in paths):
        files = get_safetensors_metadata(source.name).files_metadata.values()
        return {key: tuple(each.shape) for file in files for key, each in file.tensors.items()}
    shapes: Shapes = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                keys = file.keys()
                shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is missing or damaged: {error}") from error
    return shapes


def _check_shapes(plan: Plan, saved_names: dict[str, str], shapes: Shapes) -> None:
    for name, layout in plan.layouts.items():
        # Tied weights are written once, under any one of their names.
        spellings = [part_names(saved_names.get(each, each)) for each in plan.ties[name]]
        keys = next((each for each in spellings if each[0] in shapes), spellings[0])
        for key, shape in zip(keys, layout.shapes, strict=True):
            if key not in shapes and shape:
                raise CheckpointError(f"The checkpoint lacks {key}.")
            if shapes.get(key) != shape:
                raise CheckpointError(f"{key} in the checkpoint does not have its format's shape.")
