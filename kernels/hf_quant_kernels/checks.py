"""Argument checks that formats, operators and settings share.

A custom op calls them both in its body and in its fake (the shape function that tracing runs), so
that eager and compiled code refuse the same input.
"""

from torch import Tensor


def require_tensors(**arguments: object) -> None:
    """Raise TypeError for a non-tensor. Call this before the dispatcher raises its RuntimeError."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")


def require_one_device(**tensors: Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise RuntimeError(f"Expected all tensors on one device, got {places}.")


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"Expected {name} of shape {shape}, got {tuple(tensor.shape)}.")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless `value` is one of `choices`, and of its type: 1 is not True."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"Invalid {name}: {value!r}. Choose from {', '.join(map(repr, choices))}.")
