"""Finding, reading, checking and writing checkpoints. docs/checkpoints.md gives the format."""
