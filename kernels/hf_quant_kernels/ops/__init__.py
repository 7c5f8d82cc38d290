"""The operators that callers use. Each checks its arguments, finds a kernel, and is registered as
a custom op with a shape function (its *fake*) and, where it has one, a gradient."""
