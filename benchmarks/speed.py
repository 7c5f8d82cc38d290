"""CPU speed beside llama.cpp, bf16, bitsandbytes, quanto and torchao. Run it on an idle machine."""

import argparse
from pathlib import Path

import layer_targets
import layers
import models
import transformers
from llama_programs import PROGRAM, LlamaCpp, gguf_of
from timing import GRANITE, SMOL, SMOL_LARGE, machine

LAYER_TABLES = {
    "targets": layer_targets.targets_table,
    "int4": layers.int4_table,
    "formats": layers.formats_table,
    "int8": layers.int8_table,
    "isa": layers.instruction_sets_table,
}
MODEL_TABLES = {"smol": SMOL, "granite": GRANITE, "smol-1.7b": SMOL_LARGE}


def parse_arguments() -> argparse.Namespace:
    tables = [*LAYER_TABLES, *MODEL_TABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--llama-cpp", type=Path, help=f"the folder that holds {PROGRAM}")
    parser.add_argument(
        "--gguf", type=Path, default=Path(), help=f"the folder that holds {gguf_of(SMOL, Path())}"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the Transformers peers")
    parser.add_argument("--text", type=Path, help="measure each rival's loss on this text too")
    parser.add_argument("--plot", type=Path, help="draw the models' figures into this file")
    arguments = parser.parse_args()
    if arguments.llama_cpp:
        names = [MODEL_TABLES[table] for table in arguments.only if table in MODEL_TABLES]
        for path in [arguments.llama_cpp / PROGRAM, *(gguf_of(n, arguments.gguf) for n in names)]:
            if not path.is_file():
                parser.error(f"{path} is missing; docs/performance.md says how to make it")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    figures = {}
    for table in arguments.only:
        if table in LAYER_TABLES:
            LAYER_TABLES[table]()
            continue
        name, llama_cpp = MODEL_TABLES[table], None
        if arguments.llama_cpp:
            llama_cpp = LlamaCpp(arguments.llama_cpp, gguf_of(name, arguments.gguf))
        # The peers are timed on the two small models alone, which keeps the run short.
        with_peers = not arguments.no_peers and name != SMOL_LARGE
        figures[name] = models.model_table(name, llama_cpp, with_peers, arguments.text)
    if arguments.llama_cpp and figures:
        models.llama_cpp_table(figures)
    if arguments.plot and figures:
        from plots import plot

        plot(figures, machine(), arguments.plot)


if __name__ == "__main__":
    main()
