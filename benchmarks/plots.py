"""The README's plot: a row of bar charts for each model."""

from pathlib import Path

from matplotlib.figure import Figure
from models import LIKE_Q4_0, LLAMA_CPP, LOSS, SIZE, ModelFigures
from timing import GRANITE, SMOL, SMOL_LARGE

MODEL_LABELS = {SMOL: "SmolLM2-135M", GRANITE: "Granite 1B MoE", SMOL_LARGE: "SmolLM2\n1.7B"}
# Each plotted figure has a heading, and a format for its numbers.
PLOTTED = {
    "Decode, short context": ("Decode, short context\n(tokens a second)", "%.0f"),
    "Decode after 2,048 tokens": ("Decode after 2,048 tokens\n(tokens a second)", "%.0f"),
    "Prefill of 2,048 tokens": ("Prefill of 2,048 tokens\n(tokens a second)", "%.0f"),
    SIZE: ("Size\n(MiB; less is better)", "%.0f"),
    LOSS: ("Loss\n(KL; less is better)", "%.3f"),
}


def _colour(label: str) -> str:
    if label.startswith("hf_quant"):
        return "tab:blue"
    return "tab:orange" if label == LLAMA_CPP else "darkgray"


def plot(figures: dict[str, ModelFigures], title: str, path: Path) -> None:
    measured = next(iter(figures.values()))[LIKE_Q4_0]
    columns = [figure for figure in PLOTTED if figure in measured]
    heights = [len(rivals) for rivals in figures.values()]
    canvas = Figure(figsize=(12, 0.24 * sum(heights) + 1.8), layout="constrained")
    canvas.supxlabel(title, fontsize=9)
    grid = canvas.subplots(
        len(figures), len(columns), sharey="row", squeeze=False, height_ratios=heights
    )
    for axes, figure in zip(grid[0], columns, strict=True):
        axes.set_title(PLOTTED[figure][0], fontsize=9, loc="left")
    for row, (name, rivals) in zip(grid, figures.items(), strict=True):
        for axes, figure in zip(row, columns, strict=True):
            values = [each[figure] for each in rivals.values()]
            bars = axes.barh(list(rivals), values, color=[_colour(label) for label in rivals])
            axes.bar_label(bars, fmt=PLOTTED[figure][1], padding=2, fontsize=9)
            axes.set(xticks=[], xlim=(0, 1.25 * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].invert_yaxis()
        row[0].set_ylabel(MODEL_LABELS.get(name, Path(name).name), weight="bold")
    canvas.savefig(path, dpi=90)
