"""Compile the kernels that the launchers pick for each GPU, and check their machine code.

    python benchmarks/gpu/compile_checks.py [--targets sm_90 ...] [--only REGEX] [--json FILE]

Needs no GPU. Exits with 1 if a kernel spills, needs more shared memory than the card has, loads
narrowly, lacks matrix instructions, has 32-bit offsets or exceeds its instruction budget.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

os.environ["TRITON_INTERPRET"] = "0"  # Triton reads this on import

import checkout  # noqa: F401
import torch
import triton
from layer_code import compile_layers
from machine_code import TARGETS, Compiled, compile_request, compile_search
from offsets import narrow_products

from gpu.cache_checks import ATTENTION_CASES, describe_attention
from gpu.group_checks import GROUP_CASES, describe
from gpu.layer_cases import LAYER_CASES, LayerCase
from gpu.steps import compact, searched
from hf_quant_kernels import Format, Layout
from hf_quant_kernels.formats import FAMILIES
from hf_quant_kernels.triton.attention_variants import AttentionSettings
from hf_quant_kernels.triton.gradient_codec_variants import CodecSettings

DENSE = (8192, 8192, None)
EXPERTS = (1536, 2048, 128)  # the gate and up projections of Qwen3-30B-A3B
PRODUCTS = ("one_row", "few_rows", "many_rows", "grouped_matmul", "input_gradient")
# The instructions that a main loop may take for each weight, by its bits, with groups of 128 in
# bfloat16 on sm_90.
BUDGETS = {4: 4.5, 6: 7.0}
# The same for the default format, by kernel, on sm_80 and sm_90. A kernel exceeds its budget if the
# compiler sends decoded weights through shared memory.
DEFAULT_BUDGETS = {"one_row": 5.5, "few_rows": 6.0, "many_rows": 5.0}

# The default format's whole kernel has a budget too, for these matrices of Llama-3-8B on sm_90.
LLAMA_OUTPUTS, LLAMA_COLUMNS = (1024, 4096, 14336), 4096
WHOLE_BUDGET = 4.7
# These (outputs, rows) get more. Their tiles are low, to keep every processor busy, and so the cost
# of preparing the input is shared among fewer weights.
WHOLE_BUDGETS = {(1024, 8): 7.0, (1024, 16): 9.2, (4096, 16): 6.1}


class Case(NamedTuple):
    op: str
    format: Format | None
    rows: int
    dtype: torch.dtype = torch.bfloat16
    shape: tuple[int, int, int | None] = DENSE
    codec: CodecSettings | None = None
    attention: AttentionSettings | None = None
    layers: LayerCase | None = None

    def __str__(self) -> str:
        if self.layers:
            return str(self.layers)
        if self.attention:
            return describe_attention(self.dtype, self.attention)
        if self.codec:
            return describe(self.op, self.dtype, self.codec)
        dtype = str(self.dtype).removeprefix("torch.")
        kind = " ragged" if self.shape[1] % 16 else ""
        if self.shape[1] == LLAMA_COLUMNS:
            kind = f" {self.shape[0]}x{LLAMA_COLUMNS}"
        return f"{self.op} {self.format or '-'} {dtype}{kind} rows={self.rows}"


def all_cases() -> list[Case]:
    int4, w8a8 = searched("int4"), searched("int8", activations="int8")
    w4a8 = searched("int4", activations="int8")
    formats = [searched(weights) for weights in FAMILIES]
    formats += [searched(weights, 128) for weights in ("int4", "int6", "fp6_e3m2", "fp6_e2m3")]
    formats += [searched("int4", 16), searched("int4", 96)]
    formats += [compact(f"int{bits}") for bits in (2, 3, 4, 5, 6, 8)]
    formats += [compact("int4", 16), compact("int4", 96)]
    cases = [Case("linear", fmt, rows) for fmt in formats for rows in (1, 16)]
    weight_only = (int4, compact(), *map(searched, ("int6", "int8", "mxfp4", "nvfp4")))
    wide = (*weight_only, w4a8, compact(activations="int8"))
    cases += [Case("linear", fmt, rows) for fmt in wide for rows in (32, 64)]
    cases += [Case("linear", w8a8, rows) for rows in (1, 64, 4096)]
    tall = (14336, 4096, None)  # Llama-3-8B's largest matrix, which gets taller tiles
    others = [fmt for fmt in weight_only if fmt != compact()]
    cases += [Case("linear", fmt, rows, shape=tall) for fmt in others for rows in (8, 16)]
    llama = [(outputs, LLAMA_COLUMNS, None) for outputs in LLAMA_OUTPUTS]
    cases += [Case("linear", compact(), rows, shape=each) for each in llama for rows in (1, 8, 16)]
    cases += [Case("fit_grids", None, 4096, torch.float32), Case("linear", w4a8, 1)]
    cases += [Case("round_columns", None, 1, torch.float32)]
    searches = (compact(), *map(searched, ("int3", "int8", "fp6_e3m2")))
    cases += [Case("search", fmt, 1, shape=(16, 256, 2)) for fmt in searches]
    cases += [Case("experts", w8a8, rows, shape=EXPERTS) for rows in (8, 4096)]
    for fmt in (int4, compact(), searched("nvfp4")):
        cases += cases_of_one_format(fmt)
    cases += [Case(op, None, 4096) for op in ("quant_gmm", "mx_quant_dequant", "mx_dequant")]
    cases += [Case(op, None, 1, dtype, codec=codec) for op, dtype, codec in GROUP_CASES]
    cases += [
        Case("coded_attention", None, 1, dtype, attention=each) for dtype, each in ATTENTION_CASES
    ]
    return cases + [Case("decoder_layers", each.format, 1, layers=each) for each in LAYER_CASES]


def cases_of_one_format(fmt: Format) -> list[Case]:
    """The other dtypes, shapes and operations."""
    cases = [Case("linear", fmt, rows, torch.float16) for rows in (8, 16, 64, 1024)]
    cases += [Case("linear", fmt, 1024), Case("embedding", fmt, 16)]
    cases += [Case("linear", fmt, rows, torch.float32) for rows in (1, 16, 64)]
    cases += [Case("linear", fmt, rows, torch.float16, (1003, 4300, None)) for rows in (1, 16)]
    cases += [Case("experts_block", fmt, rows, shape=EXPERTS) for rows in (8, 128, 4096)]
    dtypes = torch.bfloat16, torch.float16, torch.float32
    cases += [Case("input_gradient", fmt, 16, dtype) for dtype in dtypes]
    return [*cases, Case("input_gradient", fmt, 4096, shape=EXPERTS)]


def problems(target: str, case: Case, kernel: Compiled) -> list[str]:
    found = []
    if kernel.spilled:
        found.append(f"spills {kernel.spilled}")
    if kernel.shared > TARGETS[target][1]:
        found.append(f"needs {kernel.shared} bytes of shared memory")
    if narrow := narrow_products(kernel.ir):
        found.append(f"offsets a pointer by a 32-bit product: {narrow[0]}")
    if case.codec and case.codec.size % 32 == 0 and not kernel.moves_128_bits:
        found.append("neither loads nor stores 128 bits")
    name = kernel.constants.get("KERNEL", kernel.name)  # a fused product names the loop that it has
    if name not in PRODUCTS or kernel.constants.get("IN_FLOAT32"):
        return found  # without matrix units, arithmetic is the limit
    fmt = case.format
    least = 64 if fmt and fmt.element.bits in (3, 5) else 128  # their blocks are 24 and 40 bytes
    if kernel.widest_load < least:
        found.append(f"loads {kernel.widest_load} bits at most")
    if name != "one_row" and not kernel.has_matrix_instructions:
        found.append("has no matrix instructions")
    if case.layers:
        return found  # a Linear's cases hold these loops to their budgets
    budget = budget_for(target, case, kernel)
    if budget and kernel.per_weight > budget:
        found.append(f"takes {kernel.per_weight:.2f} instructions per weight, over {budget}")
    if target == "sm_90" and fmt == compact() and case.shape[1] == LLAMA_COLUMNS:
        budget = WHOLE_BUDGETS.get((case.shape[0], case.rows), WHOLE_BUDGET)
        if (whole := kernel.whole_per_weight(LLAMA_COLUMNS)) > budget:
            found.append(f"takes {whole:.2f} instructions per weight in all, over {budget}")
    return found


def budget_for(target: str, case: Case, kernel: Compiled) -> float | None:
    fmt = case.format
    if target == "sm_90" and fmt and fmt.group_size == 128 and case.rows <= 16:
        return BUDGETS[fmt.element.bits]
    if target in ("sm_80", "sm_90") and case == Case("linear", compact(), case.rows):
        return DEFAULT_BUDGETS[kernel.name]
    return None


def check(target: str, case: Case) -> list[dict[str, Any]]:
    layout = case.format and Layout(case.format, *case.shape)
    if case.layers:
        kernels = compile_layers(target, case.layers)
    elif layout and case.op == "search":
        kernels = compile_search(target, layout, case.dtype)
    else:
        settings = case.codec or case.attention
        kernels = compile_request(target, case.op, layout, case.dtype, case.rows, settings)
    return [
        {
            "target": target,
            "case": str(case),
            "kernel": kernel.name,
            "registers": kernel.registers,
            "shared": kernel.shared,
            "per_weight": round(kernel.per_weight, 2) if kernel.name in PRODUCTS else None,
            "whole": round(kernel.whole_per_weight(case.shape[1]), 2)
            if kernel.name in ("one_row", "few_rows") and case.op == "linear"
            else None,
            "problems": problems(target, case, kernel),
        }
        for kernel in kernels
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", default="", help="a regular expression for 'TARGET CASE'")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    print(f"Triton {triton.__version__}")
    results = []
    for target in options.targets:
        for case in all_cases():
            if not re.search(options.only, f"{target} {case}"):
                continue
            for row in check(target, case):
                results.append(row)
                whole = f"{row['whole']:6.2f} in all" if row["whole"] else ""
                if row["per_weight"] or row["problems"]:
                    print(
                        f"{target:7}{case!s:70} {row['kernel']:15}"
                        f"{row['per_weight'] or 0:6.2f}/weight"
                        f"{whole:13}"
                        f"{row['registers']:4} registers{row['shared']:7} B",
                        *row["problems"],
                        flush=True,
                    )
    if options.json:
        options.json.write_text(json.dumps({"triton": triton.__version__, "kernels": results}))
    failed = sum(bool(row["problems"]) for row in results)
    print(f"{len(results)} launches compiled, {failed} with problems")
    return int(failed > 0 or not results)


if __name__ == "__main__":
    sys.exit(main())
