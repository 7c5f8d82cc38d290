"""Every use of a private or unstable name of Transformers and Accelerate."""

import contextlib
import copy
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading, initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations import moe
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.quantizers import auto
from transformers.utils.hub import PushToHubMixin

Ties = dict[str, str]
BeforeUpload = Callable[[str, str], None]  # given the saved folder and the repository's id


def accept_loading_attributes(config_class: type) -> None:
    """Let `backend` and `dequantize` reach the load of a quantized checkpoint."""
    auto.LOADING_ATTRIBUTES_CONFIG_TYPES += (config_class,)  # type: ignore[assignment]


def submodels(model: nn.Module) -> Iterator[tuple[str, PreTrainedModel]]:
    """Every Transformers model in `model`, itself first, with the prefix of its names."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            yield f"{name}." if name else "", module


def nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The configs within `config` that are a model's own, such as that of CLIP's text tower."""
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig) and value.model_type:
            yield value
            yield from nested_configs(value)


# Loading


class LoadOperation(ConversionOps):
    """Hands each tensor that the loader has read to `convert(name, tensor, missing_keys)`."""

    def __init__(self, convert: Callable[[str, Tensor, set[str]], dict[str, Tensor]]) -> None:
        self._convert = convert

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        try:
            for name, value in input_dict.items():
                tensor = value[0] if isinstance(value, list) else value
                converted |= self._convert(name, tensor, kwargs["missing_keys"])
        except Exception as error:
            return _Failure(error)
        return converted


class _Failure(dict[str, Any]):
    """The loader swallows an operation's error, reads the rest of the model, then raises one that
    names no cause. It reads the result outside that guard, so the real error is raised there."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> NoReturn:
        raise self._error


def around_reading(
    model: nn.Module, before: Callable[[], None], after: Callable[[Any], None]
) -> None:
    """Call `before()` once the model is sharded, just before its weights are read, and
    `after(loading_info)` once they are read and tied, before any is offloaded.

    A quantizer has no hook at either point, so these ride on calls that the loader makes there.
    """

    def on_state_dict(*_: Any) -> None:
        handle.remove()
        before()

    def on_keys_known(loading_info: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(loading_info)  # type: ignore[operator]
        after(loading_info)

    handle = model.register_state_dict_pre_hook(on_state_dict)
    model._adjust_missing_and_unexpected_keys = on_keys_known  # type: ignore[assignment]


def user_conversions(model: PreTrainedModel, conversions: list[Any]) -> list[Any]:
    """The renamings that came from `key_mapping`, which precede the model's own conversions."""
    return conversions[: len(conversions) - len(get_model_conversion_mapping(model))]


def exact_renaming(source: str, target: str) -> WeightRenaming:
    return WeightRenaming(f"^{re.escape(source)}$", target)


def prefix_renaming(source: str, target: str) -> WeightRenaming:
    return WeightRenaming(f"^{re.escape(source)}(.+)", f"{target}\\1")


def key_renamer(
    model: PreTrainedModel, conversions: list[Any], known: Mapping[str, Any]
) -> Callable[[str], str]:
    """The function from a checkpoint's key to the name that the loader will give it."""
    match = _key_matcher(model, conversions, known)
    return lambda key: match(key)[0]


def _key_matcher(
    model: PreTrainedModel, conversions: list[Any], known: Mapping[str, Any]
) -> Callable[[str], tuple[str, str | None]]:
    """The same, and the pattern of the converter that takes the key, if one does."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    context: Any = (model.base_model_prefix, known)

    def match(key: str) -> tuple[str, str | None]:
        found = core_model_loading.rename_source_key(key, renamings, converters, *context)
        if found[0] not in known and key in known:
            found = core_model_loading.rename_source_key(key, [], [], *context)
        return found

    return match


def weight_readers(
    model: PreTrainedModel, conversions: list[Any], stored: Mapping[str, Callable[[], Tensor]]
) -> dict[str, Callable[[], Tensor]]:
    """From readers of a checkpoint's keys to readers of the float model's weights, which stack,
    split or transpose them as the loader does."""
    match = _key_matcher(model, conversions, model.state_dict())
    converters = {
        pattern: each
        for each in conversions
        if isinstance(each, WeightConverter)
        for pattern in each.source_patterns
    }
    readers: dict[str, Callable[[], Tensor]] = {}
    pieces: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        first, pattern = match(key)
        if pattern is None:
            readers[first] = stored[key]
        else:
            pieces.setdefault(first, []).append((key, pattern))

    def convert(first: str, name: str) -> Tensor:
        converter: Any = copy.deepcopy(converters[pieces[first][0][1]])
        for key, pattern in pieces[first]:
            converter.add_tensor(first, key, pattern, stored[key])
        value = converter.convert(first, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for first, ((_, pattern), *_) in pieces.items():
        targets = converters[pattern].target_patterns
        for name in (first.replace(targets[0], target) for target in targets):
            readers[name] = functools.partial(convert, first, name)
    return readers


def goes_to_disk(device_map: Any, name: str) -> bool:
    return placement(device_map, name) == "disk"


def placement(device_map: Any, name: str) -> str | None:
    """The device that a map gives a parameter, or "disk"."""
    return str(get_device(device_map, name)) if isinstance(device_map, dict) else None


def is_kept_in_float32(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether a model of `dtype` holds this parameter in float32 all the same."""
    patterns = model._get_dtype_plan(dtype) if isinstance(model, PreTrainedModel) else ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def unsupported_parallelism(model: PreTrainedModel) -> str | None:
    config = getattr(model.config, "distributed_config", None)
    sizes = (
        name for name in ("fsdp_size", "dp_size", "pp_size") if (getattr(config, name, 1) or 1) > 1
    )
    return next(sizes, None)


def mark_initialized(tensor: Tensor) -> None:
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]


# Modules


def has_default_gate(experts: nn.Module) -> bool:
    # Asked of the class: under torch.compile a bound method's `__func__` is never the function.
    gate = vars(experts).get("_apply_gate") or getattr(type(experts), "_apply_gate", None)
    return gate is moe._default_apply_gate


def apply_gate(experts: Any, hidden: Tensor) -> Tensor:
    return experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def uses_experts_interface(module: nn.Module) -> bool:
    return all(
        hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")
    )


def change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    """Also renews the bound `forward` that Accelerate's hooks hold, or leave behind."""
    old_forward = type(module).forward
    module.__class__ = new_class
    for name in ("_old_forward", "forward"):
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = new_class.forward.__get__(module)


def innermost_forward(module: nn.Module) -> str:
    """The attribute that runs once Accelerate has brought a module's offloaded weights."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


@contextlib.contextmanager
def replaced(module: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Shadow a method on one module, then put back any of Accelerate's that was there."""
    state = vars(module)
    previous = state.get(method)
    state[method] = replacement
    try:
        yield
    finally:
        del state[method]
        if previous is not None:
            state[method] = previous


def execution_device(module: nn.Module) -> torch.device:
    """Where a module computes. An offloaded one is brought there."""
    parameter = next(module.parameters(), None)
    if parameter is not None and not parameter.is_meta:
        return parameter.device
    hooks = (getattr(each, "_hf_hook", None) for each in module.modules())
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), "cpu"))


class LocalTensorsUnderParallelism:
    """Makes the host's parallel styles call `forward` with plain tensors, with gradients on too."""

    _hf_quantized_needs_local_tp = True


def is_offloaded(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def is_offloaded_module(module: nn.Module) -> bool:
    """Also while its weights have been brought in."""
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def replace_offloaded(module: Any, attribute: str, tensor: Tensor) -> None:
    """Change what Accelerate holds for a module's parameter, in memory or on disk."""
    weights, name = module._hf_hook.weights_map, attribute
    while hasattr(weights, "prefix"):
        weights, name = weights.dataset, weights.prefix + name
    if name in getattr(weights, "index", ()) and name not in weights.state_dict:
        path = weights.index[name]["safetensors_file"]
        os.remove(path)  # not overwritten, as it may still be mapped
        offload_weight(tensor.cpu(), name, os.path.dirname(path), weights.index)
    else:
        getattr(weights, "state_dict", weights)[name] = tensor.cpu()


def require_no_adapter_or_other_quantizer(model: nn.Module, own_method: str) -> None:
    for module in model.modules():
        state = vars(module)
        if state.get("is_quantized") and state.get("quantization_method") != own_method:
            raise ValueError("The model is already quantized. Call model.dequantize() first.")
        if hasattr(type(module), "adapter_layer_names") or hasattr(type(module), "peft_config"):
            raise ValueError(
                "The model has PEFT adapters, which would be quantized too. Quantize before adding "
                "them, or after merge_and_unload()."
            )


# Tied weights


def declared_ties(model: nn.Module) -> Ties:
    """Target to source, for all the weights that the loader will tie."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


class _ExactTies(dict[str, str]):
    """Names, not patterns. The host would raise if asked to expand them once PEFT has wrapped or
    replaced their modules."""


def rewrite_ties(
    model: nn.Module, rewrite: Callable[[str, str], Iterable[tuple[str, str]]]
) -> None:
    """Replace each declared tie by those that `rewrite(target, source)` gives, in full names."""
    for prefix, submodel in submodels(model):

        def rewritten(ties: Ties, prefix: str = prefix) -> Ties:
            pairs = (
                pair
                for target, source in ties.items()
                for pair in rewrite(prefix + target, prefix + source)
            )
            return {
                target.removeprefix(prefix): source.removeprefix(prefix) for target, source in pairs
            }

        own: Any = submodel._tied_weights_keys
        if not isinstance(own, _ExactTies):
            own = submodel.get_expanded_tied_weights_keys()
        if rewritten(own) != own:
            submodel._tied_weights_keys = _ExactTies(rewritten(own))
        submodel.all_tied_weights_keys = rewritten(declared_ties(submodel))


# Saving


def extend_every_model(
    around_saving: Callable[[PreTrainedModel], contextlib.AbstractContextManager[None]],
    before_load_state_dict: Callable[[dict[str, Tensor], str], None],
) -> None:
    """The host asks a quantizer only about a model that it has marked, and a packed module does
    not know which models hold it. So these run for all, and must leave float ones alone."""
    base: Any = PreTrainedModel
    save, load = base.save_pretrained, base._load_from_state_dict

    @functools.wraps(save)
    def saving(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        with around_saving(self):
            return save(self, *args, **kwargs)

    @functools.wraps(load)
    def loading(self: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        before_load_state_dict(state_dict, prefix)
        return load(self, state_dict, prefix, *args, **kwargs)

    base.save_pretrained, base._load_from_state_dict = saving, loading


@contextlib.contextmanager
def marked_for_one_save(
    model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload
) -> Iterator[None]:
    """For a model of which only a part is quantized: marked for good, Trainer would refuse it."""
    state = vars(model)
    names = ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions")
    previous = {name: state[name] for name in names if name in state}
    mark_quantized(model, quantizer, before_upload)
    try:
        yield
    finally:
        upload = state["_upload_modified_files"]  # push_to_hub uploads after the save
        mark_float(model)
        state.update(previous, _upload_modified_files=upload)


def original_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """What a float checkpoint calls these weights, where that is another name."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    renamings: Any = [
        each.reverse_transform()
        for each in reversed(conversions)
        if isinstance(each, WeightRenaming)
        and not isinstance(each, core_model_loading.PrefixChange)
    ]
    renamed = {name: core_model_loading.rename_source_key(name, renamings, [])[0] for name in names}
    return {name: original for name, original in renamed.items() if original != name}


def mark_quantized(model: PreTrainedModel, quantizer: Any, before_upload: BeforeUpload) -> None:
    vars(model).update(
        hf_quantizer=quantizer,
        is_quantized=True,
        quantization_method=quantizer.quantization_config.quant_method,
        # Save under the model's own names: reverse conversions would split packed tensors.
        _weight_conversions=[],
        _upload_modified_files=functools.partial(_upload, before_upload),
    )
    model.config._is_quantized = True


def mark_float(model: PreTrainedModel) -> None:
    for name in (
        "hf_quantizer",
        "quantization_method",
        "_weight_conversions",
        "_upload_modified_files",
    ):
        vars(model).pop(name, None)
    for config in (model.config, *nested_configs(model.config)):
        for name in ("quantization_config", "_is_quantized"):
            vars(config).pop(name, None)
    vars(model)["is_quantized"] = False


def state_dict_passed_to_save() -> dict[str, Tensor] | None:
    """`save_pretrained` replaces its `state_dict` argument with the quantizer's answer, without
    showing it to the quantizer. Ignoring it would save other weights than the caller gave."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "save_pretrained":
        frame = frame.f_back
    return frame.f_locals.get("state_dict") if frame else None


class _UploadedModel(PushToHubMixin):
    """The upload needs nothing of the model but a class name, for its commit message."""


def _upload(before: BeforeUpload, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    # This is the one step after the host has written its own card over any that we had saved.
    before(working_dir, repo_id)
    return _UploadedModel()._upload_modified_files(working_dir, repo_id, *args, **kwargs)


# Other tools' checkpoints


def is_unused_key(model: PreTrainedModel, key: str) -> bool:
    """Whether the model says that checkpoints may hold this tensor, and that it does not use it."""
    return _is_excused(model, "unexpected_keys", key)


def is_optional_key(model: PreTrainedModel, key: str) -> bool:
    return key in (model._keys_to_ignore_on_save or ()) or _is_excused(model, "missing_keys", key)


def _is_excused(model: PreTrainedModel, kind: str, key: str) -> bool:
    info: Any = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set())
    getattr(info, kind).add(key)
    model._adjust_missing_and_unexpected_keys(info)
    return not getattr(info, kind)


class KeyMapping:
    """Between a float model's own names and its checkpoints', one group of tensors at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, loading = model, get_model_conversion_mapping(model)
        self._route = _key_matcher(model, loading, model.state_dict())
        self._converters = [each for each in loading if isinstance(each, WeightConverter)]
        vars(model)["_weight_conversions"] = saving = [
            each
            for each in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(each, core_model_loading.PrefixChange)  # as the host does
        ]
        reverse = [each.reverse_transform() for each in reversed(saving)]
        self._route_back = functools.partial(
            core_model_loading.rename_source_key,
            weight_renamings=[each for each in reverse if isinstance(each, WeightRenaming)],
            weight_converters=[each for each in reverse if isinstance(each, WeightConverter)],
            reverse=True,
        )
        # Some renamings apply only once they have seen another name, so they are shown them all.
        for name in model.state_dict():
            self._route_back(name)

    def own_name(self, key: str) -> str:
        """Keys that are loaded together get one name, that of the first tensor they give."""
        return self._route(key)[0]

    def is_converted(self, key: str) -> bool:
        """Whether loading does more than rename this tensor."""
        return self._route(key)[1] is not None

    def load(self, group: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors, from a checkpoint's that have one `own_name`."""
        keys = sorted(group, key=core_model_loading.dot_natural_key)
        name, pattern = self._route(keys[0])
        if pattern is None:
            return {name: group[keys[0]]}
        converters = (each for each in self._converters[::-1] if pattern in each.source_patterns)
        converter: Any = copy.deepcopy(next(converters))
        for key in keys:
            converter.add_tensor(name, key, self._route(key)[1], group[key])
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def usual_name(self, name: str) -> str:
        """Names that are saved together get one key, which may be a pattern."""
        return self._route_back(name)[0]

    def save(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's tensors, from the model's that have one `usual_name`."""
        key, pattern = self._route_back(first := next(iter(group)))
        if pattern is None and len(group) == 1:
            return {key: group[first]}
        return core_model_loading.revert_weight_conversion(self._model, group)


def save_remote_code(model: PreTrainedModel, folder: Any, config: Any) -> None:
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)


# Models without weights


def meta_model(model_class: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """A model, or an Auto class's choice of one, on the meta device."""
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(config, dtype=dtype)
        return model_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def own_conversions(model: PreTrainedModel) -> list[Any]:
    """How the loader maps a checkpoint's keys to this model's names."""
    return get_model_conversion_mapping(model)
