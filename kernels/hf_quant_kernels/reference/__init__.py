"""Plain PyTorch on any device: the definitions that the other backends are tested against.

`operations.py` says which function defines which operation.
"""
