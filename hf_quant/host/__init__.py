"""Every use of a private or unstable name of Transformers and Accelerate."""

from .keys import KeyMapping, exact_renaming, key_renamer, original_names, own_conversions, prefix_renaming, user_conversions, weight_readers
from .loading import LoadOperation, accept_loading_attributes, around_reading, is_kept_in_float32, is_optional_key, is_unused_key, mark_initialized, unsupported_parallelism
from .models import meta_model, nested_configs, require_no_adapter_or_other_quantizer, submodels
from .modules import LocalTensorsUnderParallelism, apply_gate, apply_post_expert_norm, change_class, has_default_gate, innermost_forward, replaced, uses_experts_interface
from .offload import execution_device, goes_to_disk, is_offloaded, is_offloaded_module, placement, replace_offloaded
from .saving import extend_every_model, mark_float, mark_quantized, marked_for_one_save, save_remote_code, state_dict_passed_to_save
from .ties import declared_ties, rewrite_ties

__all__ = [
    "KeyMapping",
    "LoadOperation",
    "LocalTensorsUnderParallelism",
    "accept_loading_attributes",
    "apply_gate",
    "apply_post_expert_norm",
    "around_reading",
    "change_class",
    "declared_ties",
    "exact_renaming",
    "execution_device",
    "extend_every_model",
    "goes_to_disk",
    "has_default_gate",
    "innermost_forward",
    "is_kept_in_float32",
    "is_offloaded",
    "is_offloaded_module",
    "is_optional_key",
    "is_unused_key",
    "key_renamer",
    "mark_float",
    "mark_initialized",
    "mark_quantized",
    "marked_for_one_save",
    "meta_model",
    "nested_configs",
    "original_names",
    "own_conversions",
    "placement",
    "prefix_renaming",
    "replace_offloaded",
    "replaced",
    "require_no_adapter_or_other_quantizer",
    "rewrite_ties",
    "save_remote_code",
    "state_dict_passed_to_save",
    "submodels",
    "unsupported_parallelism",
    "user_conversions",
    "uses_experts_interface",
    "weight_readers",
]
