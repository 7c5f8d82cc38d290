"""Write docs/architectures.md from what `sweep.py` printed, the newest Transformers first.

PYTHONPATH=tests python -m support.sweep_page LOG ... > docs/architectures.md
"""

import json
import sys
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
python -m support.sweep > newest.log
python -m support.sweep_page newest.log > docs/architectures.md    # more logs add rows above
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

## Each type in Transformers {version}

"Packed" is the share of the weights, without embeddings, heads, routers and what a model keeps in
float32. It is that of the small model, in which convolutions weigh far more than in a real one.

"Fused" is what ran fused on the CPU, with `sdpa` attention where the type has it. "Blocks" means at
least one MLP or MoE block. Any type may have its head and its cache fused too, and
`hf_quant.report(model)` says why a part is not. "Not checked" means that the small float model does
not run on text alone, or does not generate from a padded batch.

| Type | Packed | Fused |
|---|---|---|
{types}"""


def packed(result):
    if "failure" in result:
        return "Fails"
    return f"{result['packed']:.0%}" if "packed" in result else "Not checked"


def fused(result):
    if "tier" not in result:
        return "Not checked"
    if result["tier"] == 3:
        return "Whole layers"
    parts = ["blocks"] * (result["tier"] == 2) + ["attention"] * ("attention" in result["fused"])
    return " and ".join(parts).capitalize() or "Nothing in a layer"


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
    return PAGE.format(
        summaries="\n".join(map(summary, runs)),
        version=newest[0]["version"],
        types="\n".join(f"| {each['type']} | {packed(each)} | {fused(each)} |" for each in newest),
    )


if __name__ == "__main__":
    logs = (Path(path).read_text().splitlines() for path in sys.argv[1:])
    # Some models' own code prints warnings among the results.
    print(page([[json.loads(line) for line in lines if line.startswith("{")] for lines in logs]))
