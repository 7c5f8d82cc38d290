"""One module for each outside library that hf_quant works with."""
