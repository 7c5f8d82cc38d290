"""The plot of each layer's error. It needs the `plot` extra."""

import importlib
import io
import os
import re
from pathlib import Path

SUFFIXES = (".png", ".svg", ".pdf")


def check(name: str) -> None:
    """Raise, before the measurements are made, if the plot could not be drawn in this file."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot takes a file that ends in {', '.join(SUFFIXES)}, not {name}.")
    if path.exists():
        raise FileExistsError(f"{name} exists. Choose another name for the plot.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for the plot.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"Cannot write the plot in {path.parent}.")
    try:
        for module in ("matplotlib", "matplotlib.figure"):
            importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"--plot needs matplotlib: pip install 'hf-quant[plot]'. ({error})"
        ) from error


def draw(errors: dict[str, float], title: str, name: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (kind, points) in enumerate(by_kind(errors).items()):
        color, marker = f"C{index % 10}", "os^D"[index // 10 % 4]
        if None in points:  # The module is in no numbered layer, as with the output head.
            axes.axhline(points[None], color=color, linestyle="--", label=kind)
        else:
            axes.plot(*zip(*points.items(), strict=True), color=color, marker=marker, label=kind)
    axes.set(xlabel="layer", ylabel="relative error of the output")
    axes.set_title(title, parse_math=False)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    if errors:
        figure.legend(loc="outside right upper", fontsize="small")
    path, image = Path(name).expanduser(), io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    path.touch(exist_ok=False)
    try:
        path.write_bytes(image.getvalue())
    except BaseException:
        path.unlink()
        raise


def by_kind(errors: dict[str, float]) -> dict[str, dict[int | None, float]]:
    """A line for each kind of module, by layer. Separate experts show as the worst of them."""
    lines: dict[str, dict[int | None, float]] = {}
    for name, error in errors.items():
        number = re.search(r"\.(\d+)\.", name)
        layer = int(number[1]) if number else None
        points = lines.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), {})
        points[layer] = max(error, points.get(layer, 0))
    return lines
