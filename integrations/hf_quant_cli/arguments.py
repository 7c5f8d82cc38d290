"""Every command and flag. Once released, each must keep working."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from functools import partial
from typing import Any

SUMMARY = "Quantize, inspect, evaluate and exchange Transformers models."

# These repeat tables that cannot be imported without torch. A test checks that they agree.
MX_FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2")
CHOICES = {
    "weights": (
        *("int2", "int3", "int4", "int5", "int6", "int8", "fp6_e3m2", "fp6_e2m3", "fp8_e4m3"),
        *MX_FORMATS,
        "nvfp4",
        "wf6af16",
    ),
    "activations": ("int8", *MX_FORMATS),
    "method": ("search", "nearest", "calibrated"),
    "export-to": ("compressed-tensors",),
    "backend": ("auto", "triton", "native", "torch"),
    "kv-cache": ("int8", "int4", "float"),
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "to": ("compressed-tensors", "float"),
}
MODEL = "a folder, or a model's id on the Hub"
DEVICE = "where the model runs, such as cpu or cuda:1 (default: auto, which uses every accelerator)"
DRY_RUN = "print the plan and the size; read no weights"
OUT = "a new or an empty folder"
DATA = "a text, JSON, CSV or Parquet file, or a saved data set"
COLUMN = "to read; repeat it to join several (default: text, messages or the like)"
ENCODING = "of the text files, such as cp1250 (default: detected)"


def add_commands(parser: ArgumentParser) -> None:
    parser.description = SUMMARY
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, **positionals: str) -> ArgumentParser:
        # An abbreviation that works today would stop working when a similar flag is added.
        added = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=" ".join(["%(prog)s", *map(str.upper, positionals), "[options]"]),
            allow_abbrev=False,
        )
        for positional, meaning in positionals.items():
            added.add_argument(positional, metavar=positional.upper(), help=meaning)
        if positionals:
            _add_place(added, "--", next(iter(positionals)).upper())
        added.add_argument("--traceback", action="store_true", help="show where an error arose")
        return added

    _add_quantize(command("quantize", "quantize a model and save it", model=MODEL, out=OUT))
    _add_loading(command("inspect", "describe a model's weights without loading them", model=MODEL))
    _add_eval(command("eval", "compare a quantized model with its original", model=MODEL))
    _add_generate(command("generate", "answer a prompt", model=MODEL, prompt="the text to answer"))
    export = command("export", "write a quantized model for other tools", model=MODEL, out=OUT)
    _add_choice(export, "to", "the kind of checkpoint", required=True)
    convert = command("convert", "rewrite another tool's quantized model", source=MODEL, out=OUT)
    convert.add_argument("--dry-run", action="store_true", help=DRY_RUN)
    _add_settings(convert, "quantization, with --requantize")
    _add_loading(convert)
    command("doctor", "say which backends work here, and why the others do not")


def _add_place(group: Any, prefix: str, model: str) -> None:
    """The flags that say where in a repository a model is."""
    add = partial(group.add_argument, default=None)
    add(
        f"{prefix}revision", metavar="NAME", help=f"the branch, tag or commit of {model} on the Hub"
    )
    add(f"{prefix}subfolder", metavar="PATH", help=f"the folder within {model} to read")


def _add_quantize(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help=DRY_RUN)
    add("--push-to-hub", metavar="REPO", help="also upload OUT, to a new or an empty repository")
    add("--private", action="store_true", help="make that repository a private one")
    _add_settings(parser, "quantization")
    _add_loading(parser, computes=True)


def _add_eval(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--original", metavar="MODEL", help="the float model (default: the one in MODEL's card)")
    _add_place(parser, "--original-", "the original")
    add("--text", metavar="PATH", help=f"{DATA} (default: the original writes its own)")
    add("--text-column", metavar="NAME", action="append", help=f"the column of --text {COLUMN}")
    _add_count(parser, "tokens", "how many tokens to compare", least=2, default=4096)
    _add_count(parser, "window", "the most tokens in one forward pass", least=2, default=512)
    add("--json", action="store_true", help="print JSON, with each layer's error")
    add("--plot", metavar="FILE", help="draw each layer's error in a new .png, .svg or .pdf")
    _add_settings(parser, "quantization, if MODEL is float or with --requantize")
    _add_loading(parser, computes=True, dequantizes=True)


def _add_generate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_count(parser, "max-new-tokens", "the most tokens to write", least=1, default=128)
    add("--no-chat-template", action="store_true", help="continue the prompt as it is")
    _add_settings(parser, "quantization, if MODEL is float or with --requantize (default: none)")
    _add_loading(parser, computes=True, dequantizes=True)


def _add_settings(parser: ArgumentParser, title: str) -> None:
    """HfQuantConfig's arguments. One that is not given is left out, and keeps its default."""
    group = parser.add_argument_group(title, argument_default=SUPPRESS)
    add, add_choice = group.add_argument, partial(_add_choice, group)
    add_choice("weights", "the format (default: int4, or a quantized model's own)")
    add("--requantize", action="store_true", help="decode a quantized model, and round it again")
    add("--group-size", metavar="N", type=int, help="16, a multiple of 32, or -1 for whole rows")
    add("--symmetric", action=BooleanOptionalAction, help="integers without a zero point")
    add(
        "--compact-scales",
        action=BooleanOptionalAction,
        help="a byte for each group's scale and zero (default: for int2 to int6, in groups of 32, "
        "unless --group-size, --symmetric, --portable or --method nearest is given)",
    )
    add_choice("activations", "quantize each layer's input too")
    add_choice("method", "how the numbers are picked (default: search)")
    add("--target-bits", metavar="BITS", type=float, help="pick formats to meet this average")
    add("--dataset", metavar="PATH", help=f"for calibrated and --target-bits: {DATA}")
    add("--dataset-column", metavar="NAME", action="append", help=f"its column {COLUMN}")
    add("--tokenizer", metavar="MODEL", help="for --dataset (default: the model's)")
    _add_place(group, "--tokenizer-", "--tokenizer")
    add("--encoding", metavar="NAME", default=None, help=ENCODING)
    add("--portable", action="store_true", help="keep to what other tools can read exactly")
    add_choice("export-to", "fit the settings to servers, and fail early if vLLM would refuse")
    add(
        "--embeddings",
        metavar="SETTINGS",
        type=_settings,
        help="quantize the token embedding: a format such as int8, or weights=int4,group_size=32",
    )
    add("--lm-head", metavar="SETTINGS", type=_settings, help="the same for the output head")
    add(
        "--overrides",
        metavar="PATTERN=SETTINGS",
        type=_override,
        action="append",
        help="other settings for some layers, such as down_proj=int6; may be repeated",
    )
    add(
        "--modules-to-not-convert",
        metavar="PATTERN,...",
        type=lambda text: text.split(","),
        action="extend",
        help="further modules to leave float; may be repeated",
    )


def _add_loading(parser: ArgumentParser, computes: bool = False, dequantizes: bool = False) -> None:
    group = parser.add_argument_group("loading")
    add = group.add_argument
    if computes:
        _add_choice(group, "dtype", "of the float weights (default: the model's)", default="auto")
        add("--device", metavar="NAME", type=_device, default="auto", help=DEVICE)
        _add_choice(group, "backend", "use this one or fail", default=SUPPRESS)
        add(
            "--fused",
            action=BooleanOptionalAction,
            default=SUPPRESS,
            help="run recognised layers fused (default: yes)",
        )
        _add_choice(group, "kv-cache", "the format of generation's cache", default=SUPPRESS)
    if dequantizes:
        add("--dequantize", action="store_true", default=SUPPRESS, help="decode to floats first")
    add("--model-class", metavar="NAME", help="a class of Transformers (default: the config's)")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def _add_choice(group: Any, name: str, meaning: str, **options: Any) -> None:
    group.add_argument(
        f"--{name}",
        metavar="NAME",
        type=lambda text: text.strip().lower(),
        choices=CHOICES[name],
        help=f"{meaning}: %(choices)s",
        **options,
    )


def _add_count(parser: ArgumentParser, name: str, meaning: str, least: int, default: int) -> None:
    meaning = f"{meaning} (default: {default})"
    parser.add_argument(
        f"--{name}", metavar="N", type=_at_least(least), default=default, help=meaning
    )


def _device(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", name):
        raise ArgumentTypeError(f"{text!r} is not like cpu, cuda or cuda:1")
    return name


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return count


def _settings(text: str) -> dict[str, str]:
    """From "int4", "weights=int4,group_size=32" or "int4,group-size=32"."""
    settings = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.rpartition("="))
        name = name.replace("-", "_") or "weights"
        if not value or name in settings:
            raise ArgumentTypeError(f"{text!r} is not like int8 or weights=int4,group_size=32")
        settings[name] = value
    return settings


def _override(text: str) -> tuple[str, dict[str, str]]:
    pattern, found, settings = text.partition("=")
    if not found:
        raise ArgumentTypeError(f"{text!r} is not like down_proj=int6")
    return pattern, _settings(settings)
