"""The list of everything that hf_quant changes in other libraries, and how a change is applied.

docs/patches.md repeats this list, and a test keeps the two equal. The targets are only named here.
The code that replaces one registers itself with `PatchSet.wraps` or `PatchSet.replaces`.
"""

import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_applying = threading.RLock()


class HostError(RuntimeError):
    """An installed library does not work as this release of hf_quant assumes."""

    @classmethod
    def about(cls, library: str, problem: str) -> "HostError":
        version = getattr(sys.modules.get(library), "__version__", "(version unknown)")
        return cls(
            f"hf_quant does not work with {library} {version}: {problem}. Upgrade hf-quant, or "
            f"install an earlier {library}."
        )


def require(target: str) -> Any:
    """The object at "module:attribute.path". Raises a `HostError` that names it if it is gone."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        library = target.partition(":")[0].partition(".")[0]
        raise HostError.about(library, f"it has no {target.replace(':', '.')}") from error


class PatchSet:
    """Patches that last for the rest of the process, and are applied together or not at all."""

    def __init__(self, when: str, reasons: dict[str, str]) -> None:
        self.when, self.reasons = when, reasons
        self.is_applied = False
        self._makers: dict[str, Callable[[Any], Any]] = {}

    def replaces(self, name: str) -> Callable[[Function], Function]:
        """Register `make(original)`, which gives the new value of the listed target `name`."""
        (target,) = (each for each in self.reasons if each.partition(":")[2] == name)

        def register(make: Function) -> Function:
            self._makers[target] = make
            return make

        return register

    def wraps(self, name: str) -> Callable[[Function], Function]:
        """Register `wrapper(original, ...)`, which is called in place of the listed function."""

        def register(wrapper: Function) -> Function:
            self.replaces(name)(functools.partial(_wrapped, wrapper))
            return wrapper

        return register

    def for_class(self, cls: type) -> "PatchSet":
        """A new set, in whose targets `cls` takes the place of `<module>:<class>`."""
        path, listed = f"{cls.__module__}:{cls.__name__}", self.reasons.items()
        reasons = {target.replace("<module>:<class>", path): why for target, why in listed}
        return PatchSet(self.when, reasons)

    def apply(self) -> None:
        """Apply the patches, unless that has been done. If this raises, nothing has changed."""
        # Targets are found before the lock is taken, as finding one may wait for an import.
        originals = {} if self.is_applied else {each: require(each) for each in self.reasons}
        with _applying:
            if self.is_applied:
                return
            changes: list[tuple[Any, str, Any, Any]] = []
            for target, original in originals.items():
                replacement = self._makers[target](original)
                changes += [(*each, original, replacement) for each in _holders(target, original)]
            try:
                for owner, name, _, replacement in changes:
                    setattr(owner, name, replacement)
                self.is_applied = True
            except BaseException:
                for owner, name, original, replacement in changes:
                    if vars(owner).get(name) is replacement:
                        setattr(owner, name, original)
                self.is_applied = False
                raise


def _holders(target: str, original: Any) -> list[tuple[Any, str]]:
    """Each object that holds the target, with the attribute's name there.

    A module's function is also held by every module that has taken it with `from ... import`.
    """
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    if owner or not inspect.isfunction(original):
        return [(require(f"{module}:{owner}"), name)]
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    # Even `vars` would make a lazy module load itself.
    return [
        (each, name)
        for each in modules
        if object.__getattribute__(each, "__dict__").get(name) is original
    ]


def _wrapped(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


CONFIG_PATCHES = PatchSet(
    "When hf_quant is imported",
    {
        "transformers.quantizers.auto:LOADING_ATTRIBUTES_CONFIG_TYPES": (
            "Only the config classes in this tuple can pass settings such as `backend` to the load "
            "of a quantized checkpoint."
        ),
        "transformers.quantizers.auto:get_hf_quantizer": (
            "Transformers lets a checkpoint's own settings pick the quantizer, and refuses a "
            "config of another class. A load without an `HfQuantConfig` is left as it is."
        ),
    },
)

SUPPLY_PATCH = PatchSet(
    "When another tool's checkpoint is first loaded, or any is first requantized",
    {
        "transformers:PreTrainedModel._load_pretrained_model": (
            "The loader reads the files itself, and a quantizer cannot hand it decoded tensors."
        ),
    },
)

MODEL_PATCHES = PatchSet(
    "When the first quantized model appears",
    {
        "transformers:PreTrainedModel.save_pretrained": (
            "Transformers overwrites a checkpoint file by file, does not show a quantizer the "
            "`state_dict` argument, and asks no quantizer about the parent of a quantized part."
        ),
        "transformers:PreTrainedModel._load_from_state_dict": (
            "`load_state_dict` must accept the markers in a saved file, also on the parent of a "
            "quantized part, where no hook can be registered."
        ),
        "transformers:PreTrainedModel._get_resized_embeddings": (
            "`resize_token_embeddings` writes to the embedding, so a packed one must become float."
        ),
        "transformers:PreTrainedModel._get_resized_lm_head": (
            "`resize_token_embeddings` writes to the output head too."
        ),
        "transformers:PreTrainedModel.num_parameters": "It would count packed words, not weights.",
        "transformers:PreTrainedModel.dtype": (
            "It raises, and so does `save_pretrained`, if every parameter is packed."
        ),
    },
)

ATTENTION_PATCHES = PatchSet(
    "When the first model with `fused=True`, or the first quantized cache, appears",
    {
        "transformers:AttentionInterface.get_interface": (
            "Our attention stands in for `sdpa` and `eager` in the modules that we have marked, "
            "and for a quantized cache. An implementation under a new name would change the masks "
            "that other code makes."
        ),
    },
)

FORWARD_PATCH = PatchSet(
    "When a family's first model with fused layers appears",
    {
        "<module>:<class>.forward": (
            "Its loop over the layers must become one call, while all other code finds the "
            "real layers. A model that is not fused runs as before."
        ),
    },
)

CACHE_PATCHES = PatchSet(
    "When the first model with `kv_cache`, or the first quantized cache, appears",
    {
        "transformers:GenerationMixin._prepare_cache_for_generation": (
            "`generate` asks no quantizer which cache to make, and `cache_implementation` takes "
            "only Transformers' own names."
        ),
        "transformers:GenerationMixin._update_model_kwargs_for_generation": (
            "PEFT's prefix tuning swaps the cache for a float one, which must not go unnoticed."
        ),
        "transformers:ContinuousMixin.init_continuous_batching": (
            "Continuous batching makes a float cache of its own, which must not go unnoticed."
        ),
    },
)

INPUTS_PATCH = PatchSet(
    "When a model that prepares its own inputs first generates with a quantized cache",
    {
        "<module>:<class>.prepare_inputs_for_generation": (
            "Phi-3 drops its cache there once the text is long, and would go on with a float one."
        ),
    },
)

PEFT_PATCHES = PatchSet(
    "When there is a quantized model and PEFT has been imported",
    {
        "peft.tuners.tuners_utils:BaseTunerLayer.weight": (
            "PEFT returns the integer `qweight` where there is one, and T5 casts its input to that "
            "dtype."
        ),
        "peft.utils:ModulesToSaveWrapper.update": (
            "The copy of a module that is trained in full must be float."
        ),
        "peft.utils.save_and_load:get_embedding_layer_name": (
            "A packed embedding that was saved with an adapter would overwrite that of the model "
            "which loads it."
        ),
        "peft.utils.other:prepare_model_for_kbit_training": (
            "It must see `hqq_quantized` also on the parent of a quantized part, which is not "
            "marked."
        ),
        "peft.tuners.tuners_utils:BaseTuner.merge_adapter": (
            "A packed weight must become float before an adapter is added to it."
        ),
        "peft.tuners.tuners_utils:BaseTuner.unmerge_adapter": (
            "Unmerging must restore the packed weight."
        ),
        "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge": (
            "It merges too, and the model's config must then list the weights that are still "
            "packed."
        ),
        "peft.tuners.mixed:MixedModel._unload_and_optionally_merge": (
            "Mixed adapters have their own code for merging and unloading."
        ),
        "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers": (
            "It finds the experts that `all-linear` means in `named_parameters`, which does not "
            "list a packed weight."
        ),
        "peft.tuners.tuners_utils:BaseTuner._inject_parameters": (
            "It finds `target_parameters` in `named_parameters` too."
        ),
        "peft.tuners.lora:LoraModel._create_and_replace": (
            "PEFT's wrapper for a parameter would make a float copy of all the experts at each "
            "step. And a start such as PiSSA writes to the weight."
        ),
        "peft:PeftModel.get_nb_trainable_parameters": "Its total would count packed words.",
        "peft:PeftMixedModel.get_nb_trainable_parameters": (
            "Its total would count packed words too."
        ),
        "peft:PeftModel._setup_prompt_encoder": (
            "Prompt learning finds the token embedding in `named_parameters` too."
        ),
        "peft.utils.save_and_load:_find_mismatched_keys": (
            "An adapter may carry a float copy of a packed weight, such as an embedding with "
            "trained rows, which would be dropped."
        ),
        "transformers:PreTrainedModel._load_pretrained_model": (
            "Transformers' own `load_adapter` would drop an adapter's float copy too."
        ),
        "peft.tuners.tuners_utils:BaseTuner.inject_adapter": (
            "One warning must name all the layers that a method has made float."
        ),
        "peft.tuners.lora.loraga:estimate_gradients": (
            "LoRA-GA starts from the gradients of the weights."
        ),
        "peft:GloraModel._create_and_replace": "GLoRA takes only plain float layers.",
        "peft:LNTuningModel._create_and_replace": (
            "LN tuning trains a copy of each layer that it targets, which must be float."
        ),
        "peft:PacaModel._create_and_replace": "PaCA writes to the weight at each step.",
        "peft:ShadowModel._init_shadow_backbone": (
            "It takes the first parameter's dtype for the model's, and a packed embedding's is an "
            "integer."
        ),
        "peft.tuners.xlora.classifier:XLoraClassifier.__init__": (
            "X-LoRA takes the first parameter's dtype for the model's too."
        ),
    },
)

SENTENCE_PATCHES = PatchSet(
    "When there is a quantized model and sentence-transformers has been imported",
    {
        "sentence_transformers.base.modules:Module.parameters": (
            "Later stages are cast to the dtype of the first one's first parameter, and a packed "
            "embedding's is an integer."
        ),
        "sentence_transformers.base.model:BaseModel.parameters": (
            "The model's `dtype` is that of its first parameter too."
        ),
    },
)

PATCH_SETS = (
    *(CONFIG_PATCHES, SUPPLY_PATCH, MODEL_PATCHES, ATTENTION_PATCHES, FORWARD_PATCH),
    *(CACHE_PATCHES, INPUTS_PATCH, PEFT_PATCHES, SENTENCE_PATCHES),
)

# These lasting changes are made on single objects that the user has handed to hf_quant.
OBJECT_CHANGES = {
    "model.hf_quantizer": "Transformers sets this on any quantized model, and `quantize` does too.",
    "model.is_quantized": "Trainer and `model.half()` read this mark.",
    "model.quantization_method": "It tells other libraries which quantizer made the model.",
    "model.hqq_quantized": (
        "`prepare_model_for_kbit_training` ignores `use_gradient_checkpointing` for a quantizer "
        "that is not on its list. This flag is on the list, and PEFT reads it nowhere else."
    ),
    "model._upload_modified_files": (
        "A push must add to the model card, and delete the weights that the new ones replace."
    ),
    "model._weight_conversions": (
        "The loader's record refers to the finished load, so the architecture's own conversions "
        "replace it."
    ),
    "model._tied_weights_keys": "A tie of packed weights must name each of their tensors.",
    "model.all_tied_weights_keys": "Transformers keeps a second list of the ties here.",
    "module.__class__": "A quantized module becomes a subclass of its float class.",
    "module._old_forward": "Accelerate's hook would otherwise call the float class's `forward`.",
    "model.layers.__class__": "The list gets a subclass that runs all its layers in one call.",
    "block.__class__": "A recognised MLP or MoE block gets a subclass with a fused `forward`.",
    "attention.hf_quant_attention": "It marks the modules in which our attention may run.",
    "model._forward_pre_hooks": (
        "Hooks on a fused model find its cache, and one on its head multiplies a few rows."
    ),
    "cache.layers[i].__class__": "A dynamic cache's layers get a subclass that grows in place.",
    "tuner.hf_quant_kept_weights": "It holds the packed weights while an adapter is merged.",
    "trainer.train": (
        "`quantize_gradients` must learn which checkpoint training resumes from, to restore its "
        "error buffers."
    ),
}
