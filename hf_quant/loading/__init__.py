"""One call of `from_pretrained`: quantizing floats, or reading weights that are packed already."""
