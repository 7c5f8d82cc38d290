"""Telling whose code a function is, and whether it is a copy of one in Transformers' models."""

import functools
import inspect
import pkgutil
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

# The packages whose code, decorators included, a model's own modules consist of.
_MODEL_PACKAGES = ("transformers", "kernels", "torch", "hf_quant")


def modeling_module(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


def is_unpatched(function: Any) -> bool:
    """Whether a function, and each wrapper around it, is the libraries' own code.

    `functools.wraps` copies a function's name and module, but not its globals.
    """
    return all(
        each.__globals__.get("__name__", "").partition(".")[0] in _MODEL_PACKAGES
        for each in _wrapping_chain(function)
    )


@functools.lru_cache(maxsize=8)
def are_unpatched(*functions: Any) -> bool:
    """`is_unpatched` for them all. The answer is kept, since the caches ask at every token."""
    return all(map(is_unpatched, functions))


def is_own_code(owner: type | types.ModuleType, name: str) -> bool:
    """Whether a class or a Python module still has the function that it was written with.

    Another model's function in its place is a patch too, although it is the library's own code.
    """
    function = getattr(owner, name, None)
    if function is None:
        return True
    *_, innermost = _wrapping_chain(function)
    home = innermost.__globals__.get("__name__", "")
    homes = (
        [cls.__module__ for cls in owner.__mro__] if isinstance(owner, type) else [owner.__name__]
    )
    return is_unpatched(function) and (home in homes or isinstance(function, nn.Module))


def innermost_code(function: Any) -> types.CodeType | None:
    """The code of a function without its decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


def _wrapping_chain(function: Any) -> Iterator[Any]:
    while function is not None:
        if isinstance(function, nn.Module):  # `kernels` wraps a function in a module
            function = function.forward
        function = getattr(function, "__func__", function)
        if not isinstance(function, types.FunctionType):
            function = types.SimpleNamespace(__globals__={})
        yield function
        function = getattr(function, "__wrapped__", None)


def is_copy_of(function: Any, original: str) -> bool:
    """Whether a function has the code of `original`, such as "llama:LlamaMLP.forward".

    Transformers copies code between its models. An original that it no longer has matches nothing.
    """
    family, _, path = original.partition(":")
    try:
        pair = function, pkgutil.resolve_name(f"{modeling_module(family)}:{path}")
    except (ImportError, AttributeError):
        return False
    if not all(isinstance(each, types.FunctionType) and is_unpatched(each) for each in pair):
        return False
    first, second = (inspect.unwrap(each).__code__ for each in pair)
    fields = ("co_code", "co_names", "co_consts", "co_argcount")
    return all(getattr(first, name) == getattr(second, name) for name in fields)
