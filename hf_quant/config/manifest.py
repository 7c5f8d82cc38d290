"""The part of a saved config that says what each packed weight holds."""

from typing import Any

from hf_quant_kernels.formats import Format, Layout

from .recipe import require_names, tidy

FORMAT_VERSION = 2  # the newest that this release reads
MOST_WEIGHTS = 1_000_000
LARGEST_DIMENSION = 2**31 - 1
# Every entry of a manifest of version 1 or 2 has these keys. They are spelled out, so that a new
# field of `Format` does not become a key that existing checkpoints lack.
FORMAT_KEYS = ("weights", "group_size", "symmetric", "scale_dtype", "column_scale", "activations")

Manifest = dict[str, Layout]  # each packed weight's layout, by the float weight's name


class CheckpointError(ValueError):
    """A quantized checkpoint is damaged, does not fit its config, or is of a newer format."""


def write_manifest(manifest: Manifest) -> dict[str, Any]:
    names: dict[Layout, list[str]] = {}
    for name, layout in manifest.items():
        names.setdefault(layout, []).append(name)
    packed = [
        {
            **{key: getattr(layout.format, key) for key in FORMAT_KEYS},
            "shape": list(layout.shape),
            "tensors": tensors,
        }
        for layout, tensors in names.items()
    ]
    # The oldest version that will do is written, so that as many releases as possible can read it.
    version = max((first_version_with(layout.format) for layout in names), default=1)
    return {"format_version": version, "packed": packed}


def first_version_with(fmt: Format) -> int:
    """The oldest checkpoint version that can hold a format."""
    return 2 if fmt.is_compact or fmt.is_nvfp4 else 1


def read_manifest(config: dict[str, Any]) -> Manifest | None:
    """Take the manifest out of a config's dict. Return None if the dict has only settings."""
    if "format_version" not in config and "packed" not in config:
        return None
    version = tidy(config.pop("format_version", None))
    if type(version) is not int or version < 1:
        raise CheckpointError(f"Invalid format_version in the quantization config: {version!r}.")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint has format_version {version}, and this hf-quant reads up to "
            f"{FORMAT_VERSION}. Upgrade hf-quant."
        )
    entries = config.pop("packed", None)
    if not isinstance(entries, list) or len(entries) > MOST_WEIGHTS:
        raise CheckpointError(
            f"'packed' in the quantization config must list at most {MOST_WEIGHTS} entries."
        )
    manifest: Manifest = {}
    for index, entry in enumerate(entries):
        try:
            _read_entry(entry, version, manifest)
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"In packed[{index}] of the quantization config: {error}"
            ) from None
    return manifest


def _read_entry(entry: Any, version: int, manifest: Manifest) -> None:
    keys = (*FORMAT_KEYS, "shape", "tensors")
    if not isinstance(entry, dict):
        raise TypeError(f"Expected an object with {', '.join(keys)}.")
    require_names("The entry", entry, keys)
    if absent := [key for key in keys if key not in entry]:
        raise ValueError(f"The entry lacks {', '.join(absent)}.")
    layout = Layout(
        Format(**{key: tidy(entry[key]) for key in FORMAT_KEYS}), *_read_shape(entry["shape"])
    )
    if (needed := first_version_with(layout.format)) > version:
        raise ValueError(f"{layout.format} needs format_version {needed}, and not {version}.")
    names = [entry["tensors"]] if isinstance(entry["tensors"], str) else entry["tensors"]
    if not isinstance(names, list) or len(manifest) + len(names) > MOST_WEIGHTS:
        raise ValueError(
            f"tensors must be a list, and all of them may name {MOST_WEIGHTS} weights at most."
        )
    for name in names:
        if not isinstance(name, str) or name.strip() in manifest:
            raise ValueError(f"{name!r} in tensors is not a name, or is listed twice.")
        manifest[name.strip()] = layout


def _read_shape(shape: Any) -> tuple[int, ...]:
    """Check a saved shape, and put it in the order of `Layout`: rows, columns, then experts."""
    sizes = (
        [tidy(size) for size in shape] if isinstance(shape, list) and len(shape) in (2, 3) else []
    )
    if not sizes or not all(type(size) is int and 1 <= size <= LARGEST_DIMENSION for size in sizes):
        raise ValueError(
            f"shape must be two or three sizes of 1 to {LARGEST_DIMENSION}, not {shape!r:.80}."
        )
    return (*sizes[-2:], *sizes[:-2])
