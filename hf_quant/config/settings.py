"""`HfQuantConfig`: the settings, checked when they are written."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quant_kernels.checks import require_choice
from hf_quant_kernels.choose import backend_names
from hf_quant_kernels.formats.cache_codes import CACHE_BITS

from .. import host
from ..data import take_items
from .manifest import Manifest, read_manifest, write_manifest
from .recipe import (
    SETTINGS,
    Recipe,
    inherit,
    make_recipe,
    needs_data,
    require_names,
    tidy,
    tidy_settings,
)

QUANT_METHOD = "hf_quant"
SAVED = (
    *SETTINGS,
    *("embeddings", "lm_head", "modules_to_not_convert", "overrides", "target_bits", "portable"),
    "kv_cache",
)
LOAD_ONLY = ("backend", "dequantize", "fused", "requantize")
# These may be large or private, so they are neither copied nor saved.
DATA = ("dataset", "dataset_column", "tokenizer")
ARGUMENTS = (*SAVED, *LOAD_ONLY, *DATA, "export_to")
# "float" turns off, on loading, the setting that a checkpoint holds. None would keep it.
KV_CACHES = (None, *CACHE_BITS, "float")
ROLES = ("embeddings", "lm_head")

Settings = str | Mapping[str, Any]


class _Default(str):
    """A default that can be told from the same text given by the caller."""


DEFAULT_WEIGHTS = _Default("int4")


@register_quantization_config(QUANT_METHOD)
class HfQuantConfig(QuantizationConfigMixin):
    """How to quantize a model. docs/configuration.md has the details.

    Args:
        weights: The format: "int2" to "int6", "int8", "fp6_e3m2", "fp6_e2m3", "fp8_e4m3", "mxfp4",
            "mxfp6_e2m3", "mxfp6_e3m2", "nvfp4", or the preset "wf6af16". If it is left out, a
            float model becomes "int4", and a quantized checkpoint keeps its own format.
        group_size: How many weights share a scale: 16, a multiple of 32, or -1 for a whole row.
        symmetric: Whether integers go without a zero point.
        compact_scales: Whether a group's scale and zero take one byte each. By default they do, in
            groups of 32, for asymmetric integers under 8 bits, unless `group_size` is given, the
            method is "nearest" or `portable` is on.
        activations: "int8" for integer products, or an MX format, which is emulated.
        method: "search", the best without data; "calibrated", the best; or "nearest", plain
            min-max rounding.
        dataset: For "calibrated" and `target_bits`: texts, conversations, token ids or batches, a
            table of them, or a path. Without it a generative model writes its own. Not saved.
        dataset_column: The column to read, or several to join. By default "input_ids", "text",
            "messages", or "prompt" and "completion". Not saved.
        tokenizer: A tokenizer or a processor, or its name. By default the model's own. Not saved.
        embeddings: A format, or a dict of `weights` to `method` above, for the token embedding.
        lm_head: The same for the output head. For a tied pair, either sets both.
        modules_to_not_convert: Names or globs of further modules to leave float.
        overrides: Patterns, each with the settings that it changes for the layers it matches.
        target_bits: Choose each layer's format, to meet this average with the scales included.
        portable: Use whole zero points and no column scale, so that an export is lossless.
        export_to: "compressed-tensors", to quantize for vLLM and SGLang. It turns on `portable`,
            picks what they load for each setting that is left out, and raises before quantizing if
            vLLM would refuse the result. Not saved.
        kv_cache: "int8" or "int4", for `generate` to keep its keys and values in. A value that is
            passed on loading replaces the saved one, and "float" turns that off.
        backend: "auto", or "triton", "native" or "torch" to use that one or raise. Not saved.
        dequantize: Load a quantized checkpoint as a float model. Not saved.
        fused: Run recognised layers as fused operations, where that is safe. Not saved.
        requantize: Decode a quantized checkpoint, hf_quant's or another tool's, and quantize it as
            the other settings say. That rounds its weights a second time. Not saved.
    """

    # These serve the configs in release 1's pickles, which lack the attributes.
    fused = True
    export_to: str | None = None
    requantize = False
    _has_default_weights = False
    kv_cache: str | None = None
    dataset_column: tuple[str, ...] = ()

    def __init__(
        self,
        weights: str = DEFAULT_WEIGHTS,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        compact_scales: bool | None = None,
        activations: str | None = None,
        method: str = "search",
        dataset: str | os.PathLike[str] | Iterable[Any] | None = None,
        dataset_column: str | Iterable[str] | None = None,
        tokenizer: Any = None,
        embeddings: Settings | None = None,
        lm_head: Settings | None = None,
        modules_to_not_convert: str | Iterable[str] | None = (),
        overrides: Mapping[str, Settings] | None = None,
        target_bits: float | None = None,
        portable: bool = False,
        export_to: str | None = None,
        kv_cache: str | None = None,
        backend: str = "auto",
        dequantize: bool = False,
        fused: bool = True,
        requantize: bool = False,
        **unknown: Any,
    ) -> None:
        require_names("HfQuantConfig", unknown, ARGUMENTS)
        self.quant_method = QUANT_METHOD  # type: ignore[assignment]
        self.weights = tidy(weights)
        self._has_default_weights = weights is DEFAULT_WEIGHTS
        self.group_size = tidy(group_size)
        self.symmetric = tidy(symmetric)
        self.compact_scales = tidy(compact_scales)
        self.activations = tidy(activations)
        self.method = tidy(method)
        self.dataset_column = _column_names(dataset_column)
        self.dataset = None if dataset is None else take_items(dataset, self.dataset_column)
        self.tokenizer = tokenizer
        self.embeddings = _tidy_optional("embeddings", embeddings)
        self.lm_head = _tidy_optional("lm_head", lm_head)
        self.modules_to_not_convert = _patterns("modules_to_not_convert", modules_to_not_convert)
        self.overrides = {
            _patterns("overrides", [pattern])[0]: tidy_settings(f"overrides[{pattern!r}]", settings)
            for pattern, settings in _pairs(overrides)
        }
        self.target_bits = _tidy_bits(target_bits)
        self.export_to = tidy(export_to)
        self.portable = True if self.export_to else tidy(portable)
        self.kv_cache = tidy(kv_cache)
        self.backend = backend if backend in backend_names() else tidy(backend)
        self.dequantize = tidy(dequantize)
        self.fused = tidy(fused)
        self.requantize = tidy(requantize)
        self._manifest: Manifest | None = None
        self._check()

    @property
    def manifest(self) -> Manifest | None:
        """The layout of each packed weight in a checkpoint. It is set on load and on save."""
        return self._manifest

    @manifest.setter
    def manifest(self, manifest: Manifest | None) -> None:
        self._manifest = manifest  # not a setting; pickled configs hold it under this name

    @property
    def names_weights(self) -> bool:
        """Whether the user chose `weights`, in the call or by setting it afterwards."""
        return not self._has_default_weights or self.weights != DEFAULT_WEIGHTS

    @property
    def cache_format(self) -> str | None:
        """The format of the cache that `generate` makes, or None for a float one."""
        return None if self.kv_cache == "float" else self.kv_cache

    def _check(self) -> None:
        require_choice("kv_cache", self.kv_cache, KV_CACHES)
        require_choice("backend", self.backend, backend_names())
        require_choice("export_to", self.export_to, (None, "compressed-tensors"))
        for name in ("dequantize", "requantize", "fused", "portable"):
            require_choice(name, getattr(self, name), (True, False))
        if self.dequantize and self.requantize:
            raise ValueError("dequantize=True gives a float model, so leave out requantize.")
        base = self._top_settings()
        self._recipe(base)
        variants = self._variants()
        for where, settings in variants.items():
            try:
                self._recipe(settings)
            except ValueError as error:
                raise ValueError(f"In {where}: {error}") from None
        if self._role_settings("embeddings").get("activations"):
            raise ValueError("An embedding lookup has no activations; set them in lm_head.")
        if self.target_bits is not None and self.weights != "int4":
            raise ValueError(
                f"target_bits chooses the formats, so leave out weights={self.weights!r}. To fix "
                "some layers' formats, use overrides."
            )
        methods = {each["method"] for each in (base, *variants.values())}
        if self.dataset is not None and not needs_data(methods, self.target_bits):
            raise ValueError("dataset is read only by method='calibrated' and by target_bits.")
        if self.dataset_column and self.dataset is None:
            raise ValueError("dataset_column names a column of dataset, so give that too.")

    def _top_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def _variants(self) -> dict[str, dict[str, Any]]:
        """The whole settings of each override, and of each role that is set."""
        base = self._top_settings()
        variants = {
            f"overrides[{key!r}]": inherit(base, each) for key, each in self.overrides.items()
        }
        return variants | {role: each for role in ROLES if (each := self._role_settings(role))}

    def _role_settings(self, role: str) -> dict[str, Any]:
        given = getattr(self, role)
        if given is None:
            return {}
        # A role does not inherit `group_size`. But giving one at the top or in either role makes
        # the scales of both float, as the two must agree if their weights are tied.
        roles = (tidy_settings(each, getattr(self, each) or {}) for each in ROLES)
        sizes = (self.group_size, *(each.get("group_size") for each in roles))
        compact = self.compact_scales
        if compact is None and any(size is not None for size in sizes):
            compact = False
        base = {"weights": self.weights, "method": self.method, "compact_scales": compact}
        return inherit(dict.fromkeys(SETTINGS) | base, tidy_settings(role, given))

    def role_recipe(self, role: str) -> Recipe | None:
        """The recipe for "embeddings" or "lm_head", or None if that weight stays float."""
        settings = self._role_settings(role)
        return self._recipe(settings) if settings else None

    def override_for(self, name: str) -> dict[str, Any]:
        """The changes of the last override that matches a weight's name."""
        found = [changes for pattern, changes in self.overrides.items() if matches(pattern, name)]
        return found[-1] if found else {}

    def layer_recipe(self, name: str, **defaults: Any) -> Recipe:
        """The recipe for an ordinary weight. `defaults` replace the top-level settings."""
        return self._recipe(inherit(self._top_settings() | defaults, self.override_for(name)))

    def _recipe(self, settings: Mapping[str, Any]) -> Recipe:
        if self.export_to and settings["symmetric"] is None:  # More servers load symmetric ones.
            settings = {**settings, "symmetric": True}
        return make_recipe(**settings, portable=self.portable, backend=self.backend)

    def keep_float_scales(self) -> None:
        """Make settings that leave `compact_scales` open mean what they meant in release 1.

        It stays None where that makes no difference, so that they still equal the same call today.
        """
        self.compact_scales = None
        recipes = map(self._recipe, (self._top_settings(), *self._variants().values()))
        if any(recipe.format.is_compact for recipe in recipes):
            self.compact_scales = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "compact_scales" not in state:  # Release 1 pickled it.
            # Attributes that were set by hand are checked when the config is used, and not here.
            with contextlib.suppress(TypeError, ValueError):
                self.keep_float_scales()

    def checked_copy(self, keep_data: bool = True) -> "HfQuantConfig":
        """A separate copy. Making it checks any attribute that was set after construction."""
        attributes = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        del attributes["quant_method"]
        data = {name: attributes.pop(name, None) for name in DATA}
        duplicate = HfQuantConfig(**copy.deepcopy(attributes), **(data if keep_data else {}))
        duplicate.manifest = self.manifest
        duplicate._has_default_weights = self._has_default_weights
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "HfQuantConfig":
        duplicate = copy.copy(self)
        rest = {name: value for name, value in vars(self).items() if name not in DATA}
        vars(duplicate).update(copy.deepcopy(rest, memo))
        return duplicate

    def require_cache_can_be_held(self) -> None:
        """This is for a config that the user has passed. A checkpoint's own may have both."""
        if self.dequantize and self.cache_format:
            raise ValueError(
                "dequantize=True gives a float model, which cannot hold kv_cache. Leave that out, "
                "and pass an hf_quant.QuantizedCache to generate."
            )

    def get_loading_attributes(self) -> dict[str, Any]:
        """The settings that Transformers takes from a config passed with a quantized checkpoint."""
        self.require_cache_can_be_held()
        names = LOAD_ONLY if self.kv_cache is None else (*LOAD_ONLY, "kv_cache")
        return {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        saved = {name: copy.deepcopy(getattr(self, name)) for name in SAVED}
        # The order of overrides matters, and Transformers sorts a dict's keys when it saves.
        saved["overrides"] = [list(pair) for pair in saved["overrides"].items()]
        manifest = {} if self._manifest is None else write_manifest(self._manifest)
        return {"quant_method": QUANT_METHOD, **saved, **manifest}

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        settings = dict(config_dict)
        manifest = read_manifest(settings)  # first, as a newer format may have new settings
        require_choice(
            "quant_method", tidy(settings.pop("quant_method", QUANT_METHOD)), (QUANT_METHOD,)
        )
        if manifest is not None:
            settings = _valid_settings(settings)
        changes = {name: kwargs.pop(name) for name in ARGUMENTS if name in kwargs}
        config = cls(**{**settings, **changes})
        config._manifest = manifest
        # Only release 1 wrote records that have neither compact scales nor the setting for them.
        none_compact = manifest and not any(each.format.is_compact for each in manifest.values())
        if none_compact and "compact_scales" not in settings | changes:
            config.keep_float_scales()
        return (config, kwargs) if return_unused_kwargs else config

    def get(self, key: str, default: Any = None) -> Any:
        """Transformers calls `get` on `config.quantization_config`, as if it were always a dict."""
        return getattr(self, key, default)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        # The base class is a dataclass of `quant_method` alone, which would make all configs equal.
        return (
            isinstance(other, HfQuantConfig)
            and self._compared() == other._compared()
            and list(self.overrides) == list(other.overrides)
        )

    def __repr__(self) -> str:
        changed = self._compared().items()
        default = HfQuantConfig()._compared()
        rest = (
            f", {name}={value!r}"
            for name, value in changed
            if name != "weights" and value != default[name]
        )
        return f"HfQuantConfig({self.weights!r}{''.join(rest)})"

    def _compared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*SAVED, *LOAD_ONLY, "export_to")}


host.accept_loading_attributes(HfQuantConfig)


def matches(pattern: str, name: str) -> bool:
    """Whether a pattern, plain or a glob, covers whole dotted parts of a name."""
    return fnmatchcase(f"..{name}.", f"*.{pattern}.*")


def _valid_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint's settings that this release accepts.

    The manifest alone says what a checkpoint holds. A setting or a value that a later release has
    added is therefore dropped, and does not keep the checkpoint from loading.
    """
    kept: dict[str, Any] = {}
    for name in SAVED:
        if name in settings:
            with contextlib.suppress(TypeError, ValueError):
                HfQuantConfig(**kept, **{name: settings[name]})
                kept[name] = settings[name]
    return kept


def _pairs(overrides: Any) -> Iterable[Any]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    is_saved_form = isinstance(overrides, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in overrides
    )
    if overrides is not None and not is_saved_form:
        raise TypeError(f"overrides must be a dict of patterns to settings, not {overrides!r}.")
    return overrides or ()


def _column_names(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if is_several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"dataset_column takes a column's name or several, not {given!r:.80}.")
    return names


def _tidy_bits(bits: Any) -> float | None:
    if tidy(bits) is None:
        return None
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if 2 <= float(bits) <= 9:
            return float(bits)
    raise ValueError(f"Invalid target_bits: {bits!r:.80}. Give a number from 2 to 9.")


def _tidy_optional(where: str, settings: Any) -> Any:
    settings = tidy(settings)
    return (
        settings
        if settings is None or isinstance(settings, str)
        else tidy_settings(where, settings)
    )


def _patterns(where: str, patterns: Any) -> list[str]:
    if patterns is None:
        return []
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    listed = list(patterns) if is_several else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str) or not pattern.strip(". \t"):
            raise TypeError(f"{where} takes module names or globs, not {pattern!r}.")
    return [pattern.strip().strip(".") for pattern in listed]
