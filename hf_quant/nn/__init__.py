"""Quantized modules. Each is converted in place to a subclass of its own class, so that hooks,
type checks and code that reads `.weight` keep working."""
