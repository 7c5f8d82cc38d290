"""One call of `from_pretrained`: quantizing a float checkpoint, or reading a quantized one."""
