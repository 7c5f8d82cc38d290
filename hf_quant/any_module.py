"""Saving and loading a quantized module that is not a Transformers model."""

from typing import TypeVar

from torch import Tensor, nn

from hf_quant_kernels.formats import PackedWeight

from . import host
from .checkpoint.checks import require_shape
from .checkpoint.files import Location
from .checkpoint.module_file import ModuleFile, write_module_file
from .checkpoint.save import describe
from .checkpoint.save_pretrained import quantizer_of_part
from .config import QUANT_METHOD
from .config.manifest import CheckpointError
from .in_memory import copy_configs
from .nn.module import holds_packed, part_names
from .nn.sites import find_sites
from .nn.snapshot import Snapshot
from .plan import Plan
from .quantizer import HfQuantQuantizer

Module = TypeVar("Module", bound=nn.Module)


def save(module: nn.Module, folder: Location) -> None:
    """Write a quantized module's tensors to one file in `folder`, whole or not at all.

    An earlier save there is replaced, and other files stay. The module's code and its constructor's
    arguments are not saved: `load` fills a module that you have built.
    """
    tensors = _tensors(module, "save")
    manifest = describe(module)
    if not manifest:
        raise ValueError("The module has no quantized weight. Call hf_quant.quantize first.")
    if any(each.is_meta for each in tensors.values()) or host.is_offloaded(module):
        raise ValueError("Some of the module's weights are offloaded or on the meta device.")
    record = quantizer_of_part(module).quantization_config.checked_copy(keep_data=False)
    record.manifest = manifest
    sites = find_sites(module)
    write_module_file(folder, tensors, record, {name: sites[name].slot.dtype for name in manifest})


def load(module: Module, folder: Location) -> Module:
    """Fill a float module with what `save` wrote of one like it, in place, and return it.

    Each tensor keeps its device and its dtype. One on the meta device comes to the CPU, in the
    dtype that was saved. If this raises, the module is unchanged.
    """
    tensors = _tensors(module, "load")
    if holds_packed(module):
        raise ValueError("The module is already quantized. Load into a new, float one.")
    if any(map(host.is_offloaded_module, module.modules())):
        raise ValueError("The module is offloaded. Load first, and offload it afterwards.")
    file = ModuleFile(folder)
    plan = _plan(module, file)
    floats = {name: each for name, each in tensors.items() if name not in plan.layouts}
    _check_floats(module, floats, file)

    def read_packed(name: str) -> PackedWeight:
        weight = file.read_packed(name, plan.layouts[name])
        return weight if tensors[name].is_meta else weight.map(lambda t: t.to(tensors[name].device))

    before = Snapshot(module)
    try:
        plan.pack(file.record.backend, read_packed)
        for name in plan.layouts:
            if tensors[name].is_meta:
                plan.sites[name].slot.dtype = file.dtypes[name]
        _fill_floats(module, floats, file)
        copy_configs(module)
        HfQuantQuantizer(file.record, pre_quantized=False).attach(module)
        return module
    except BaseException:
        before.restore()
        raise


def _tensors(module: nn.Module, function: str) -> dict[str, Tensor]:
    """Every parameter and buffer of a module that `function`, "save" or "load", can take.

    A state dict would not do, as it leaves out buffers that a meta module needs.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(module).__name__}.")
    host.require_no_adapter_or_other_quantizer(module, QUANT_METHOD)
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    for name, tensor in tensors.items():
        if host.is_wrapped_key(name) or host.state_key(name) != name:
            raise ValueError(f"{name} lies in a wrapper. Give {function} the module without it.")
        if host.is_sharded(tensor):
            raise ValueError(f"{name} is split across ranks. Call {function} on a whole module.")
    for name, each in module.named_modules():
        if type(each).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(
                f"{name or 'The module'} has extra state, which {function} cannot keep."
            )
    return tensors


def _plan(module: nn.Module, file: ModuleFile) -> Plan:
    plan = Plan.empty(module)
    groups: dict[str, list[str]] = {}
    for name, layout in (file.record.manifest or {}).items():
        if name not in plan.sites:
            raise CheckpointError(f"{name} was saved, and the module has no such layer.")
        if plan.sites[name].matrix_shape != layout.shape:
            raise CheckpointError(
                f"{name} was saved with shape {layout.shape}, and the module's is "
                f"{plan.sites[name].matrix_shape}."
            )
        # Tied weights are stored under the first one's name, and are tied again as they were.
        codes = part_names(name)[0]
        group = groups.setdefault(file.shared.get(codes, codes), [])
        group.insert(len(group) if codes in file.shared else 0, name)
        plan.layouts[name], plan.ties[name] = layout, group
    return plan


def _check_floats(module: nn.Module, floats: dict[str, Tensor], file: ModuleFile) -> None:
    parts = {part for name in file.record.manifest or () for part in part_names(name)}
    if spare := {*file, *file.shared} - parts - floats.keys():
        raise CheckpointError(f"{min(spare)} was saved, and the module has no such tensor.")
    persistent = module.state_dict().keys()
    for name, tensor in floats.items():
        # The module makes its other buffers itself, and may have resized them as it ran.
        if name in persistent or tensor.is_meta:
            key = file.shared.get(name, name)
            file.check_float(key, tensor)
            if name in persistent:
                require_shape(name, file.shape(key), tensor.shape)
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"{path}.{name} is on the meta device, and is neither a parameter nor a "
                    "buffer. Build the module under accelerate.init_empty_weights() instead."
                )


def _fill_floats(module: nn.Module, floats: dict[str, Tensor], file: ModuleFile) -> None:
    """Replace the float tensors by the file's. Writing into them could not be undone."""
    persistent = module.state_dict().keys()
    made: dict[str, Tensor] = {}
    for name, old in floats.items():
        if name not in persistent and not old.is_meta:
            continue
        key = file.shared.get(name, name)
        if key not in made:
            new = file.read(key) if old.is_meta else file.read(key).to(old.device, old.dtype)
            is_parameter = isinstance(old, nn.Parameter)
            made[key] = nn.Parameter(new, old.requires_grad) if is_parameter else new
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, made[key])
