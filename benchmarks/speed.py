"""CPU speed beside bf16, float32, bitsandbytes, quanto and torchao. Run it on an idle machine."""

import argparse
from pathlib import Path

import layers
import models
import transformers
from timing import GRANITE, SMOL, machine

LAYER_TABLES = {
    "int4": layers.int4_table,
    "formats": layers.formats_table,
    "int8": layers.int8_table,
    "isa": layers.instruction_sets_table,
}
MODEL_TABLES = {"smol": SMOL, "granite": GRANITE}


def main() -> None:
    tables = [*LAYER_TABLES, *MODEL_TABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--plot", type=Path, help="draw the models' speeds into this file")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    speeds = {}
    for table in arguments.only:
        if table in LAYER_TABLES:
            LAYER_TABLES[table]()
        else:
            compiled = table == "granite" and not arguments.no_compile
            speeds[MODEL_TABLES[table]] = models.model_table(MODEL_TABLES[table], compiled)
    if arguments.plot and speeds:
        models.plot(speeds, machine(), arguments.plot)


if __name__ == "__main__":
    main()
