"""The commands of `hf-quant`: a module of each one's name, with `run(arguments)`, and what they
share. Their flags are in hf_quant_cli, which loads without torch."""

import sys

import transformers

if not sys.stderr.isatty():  # in a log, bars would bury an error
    transformers.logging.disable_progress_bar()
