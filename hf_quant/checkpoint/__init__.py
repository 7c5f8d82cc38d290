"""The saved format, and its checks. docs/checkpoints.md specifies it."""
