"""Write docs/architectures.md from what `sweep.py` printed, the newest Transformers first.

PYTHONPATH=tests python -m support.sweep_page LOG ... > docs/architectures.md
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

PAGE = """\
# Architectures

hf_quant picks what to quantize from the kind and role of each module, so a model needs no skip
list. `tests/support/sweep.py` checks this on a small random model of every causal-LM type in
Transformers, and of every other type with experts. It loads each as int4 on the CPU, and requires
that:

- its output matches that of the float model holding the decoded weights;
- each decoded weight is close to the original;
- it reloads with identical output, and `hf_quant.quantize` gives the same bytes;
- its experts are packed, its routers are float, and nothing else is taken for a router;
- the native backend runs it, and no large part stays float without a warning;
- it generates the same logits [fused](fusion.md) as with `fused=False`, to 1 part in 10,000 in
  float32, and the kernels that run are those that `report` names. This covers `sdpa` and `eager`
  attention, one row and a padded batch, and steps beyond the sliding window.

These counts are of the types whose small float model builds and runs. "Generating" counts those
that also generate text, and so pass the last check too.

| Transformers | All types that pass | Types with experts that pass | Generating | Failures |
|---|---|---|---|---|
{summaries}

The sweep writes this page:

```sh
export PYTHONPATH=tests
python -m support.sweep > oldest.log    # with the oldest supported Transformers
python -m support.sweep > newest.log    # with the newest
python -m support.sweep_page newest.log oldest.log > docs/architectures.md
python -m support.sweep mixtral dbrx    # only some types
```

## What stays float

Besides embeddings, heads and routers, these have no quantized form. `hf_quant.report(model)` names
each, and loading warns if together they are over a fifth of the model.

| Weights | Where |
|---|---|
| Convolutions | Image and audio front ends, state-space and linear-attention layers |
| The input projection of `nn.MultiheadAttention` | Pooling heads and resamplers, as in SigLIP |
| Matrices that are bare parameters | XLNet's attention, hyper-connections, some Mamba projections |
| `nn.Linear` subclasses with their own `forward` | DeepSeek-V4's `o_a_proj`, a few output heads |

## What is packed in Transformers {version}

The packed share leaves out embeddings, heads, routers and what a model keeps in float32. It is that
of the small model, in which convolutions weigh far more than in a real one.

| Result | Count | Types |
|---|---|---|
{packing}

## What is fused in Transformers {version}

This is what ran on the CPU, with `sdpa` attention where the type has it. A block counts if at least
one MLP or MoE block ran fused. `hf_quant.report(model)` says why any other part did not.

| What ran fused | Count | Types |
|---|---|---|
{fusing}"""


def packing_row(result):
    """The row's place and heading, and the type's entry in it."""
    name, share = result["type"], result.get("packed")
    if "failure" in result:
        return (0, "Fails"), name
    if share is None:
        return (3, "Not checked: the small float model does not build or run on text alone"), name
    if share < 0.95:
        return (2, "Passes, less packed"), f"{name} ({int(100 * share)}%)"
    return (1, "Passes, 95% or more packed"), name


def fusing_row(result):
    name, has_attention = result["type"], "attention" in result.get("fused", ())
    if "tier" not in result:
        return (5, "Not checked: the small float model does not generate from a padded batch"), name
    if result["tier"] == 3:
        return (0, "Whole layers"), name
    if result["tier"] == 2:
        return (1, "Blocks and attention") if has_attention else (2, "Blocks"), name
    return (3, "Attention") if has_attention else (4, "At most the head and the cache"), name


def table(entries):
    rows = defaultdict(list)
    for row, entry in entries:
        rows[row].append(entry)
    return "\n".join(
        f"| {heading} | {len(types)} | {', '.join(types)} |"
        for (_, heading), types in sorted(rows.items())
    )


def passing(results):
    passed = sum("packed" in each and "failure" not in each for each in results)
    return f"{passed} of {passed + sum('failure' in each for each in results)}"


def summary(results):
    cells = (
        results[0]["version"],
        passing(results),
        passing([each for each in results if each["has_experts"]]),
        sum("tier" in each for each in results),
        ", ".join(each["type"] for each in results if "failure" in each) or "none",
    )
    return f"| {' | '.join(map(str, cells))} |"


def page(runs):
    newest = sorted(runs[0], key=lambda each: each["type"])
    passed = (each for each in newest if "packed" in each and "failure" not in each)
    return PAGE.format(
        summaries="\n".join(map(summary, runs)),
        version=newest[0]["version"],
        packing=table(map(packing_row, newest)),
        fusing=table(map(fusing_row, passed)),
    )


if __name__ == "__main__":
    logs = (Path(path).read_text().splitlines() for path in sys.argv[1:])
    print(page([list(map(json.loads, lines)) for lines in logs]))
