"""The README's plot: a row of bar charts for each model."""

from pathlib import Path

from matplotlib.figure import Figure
from models import LLAMA_CPP, ModelFigures

PLOTTED = ("Decode, short context", "Decode after 2,048 tokens", "Prefill of 2,048 tokens")


def _colour(label: str) -> str:
    if label.startswith("hf_quant"):
        return "tab:blue"
    return "tab:orange" if label == LLAMA_CPP else "darkgray"


def plot(figures: dict[str, ModelFigures], title: str, path: Path) -> None:
    heights = [len(rivals) + 2 for rivals in figures.values()]
    canvas = Figure(figsize=(12, 0.3 * sum(heights) + 0.5), layout="constrained")
    canvas.suptitle(f"Tokens a second. {title}", fontsize=10)
    grid = canvas.subplots(
        len(figures), len(PLOTTED), sharey="row", squeeze=False, height_ratios=heights
    )
    for row, (name, rivals) in zip(grid, figures.items(), strict=True):
        for axes, figure in zip(row, PLOTTED, strict=True):
            speeds = [each[figure] for each in rivals.values()]
            bars = axes.barh(list(rivals), speeds, color=[_colour(label) for label in rivals])
            axes.bar_label(bars, fmt="%.0f", padding=2)
            axes.set_title(f"{Path(name).name}\n{figure}", fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
    canvas.savefig(path, dpi=90)
