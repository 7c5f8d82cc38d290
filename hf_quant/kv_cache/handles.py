"""What a quantized layer gives a model in place of its keys and of its values."""

from typing import Any

import torch
from torch import Tensor

from hf_quant_kernels.blocks import CacheSpan

from .refusal import CacheRefusal


class CacheHandle(Tensor):
    """A tensor with a shape, a dtype and a device, but no numbers.

    A model passes it on to its attention function, where ours takes the span from it. Any other
    use raises, so that no code can run on a part of the cache or on a float copy of it unnoticed.
    """

    span: CacheSpan
    is_keys: bool
    backend: str
    model_name: str

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, span: CacheSpan, is_keys: bool, backend: str, model_name: str
    ) -> "CacheHandle":
        kind = span.buffer.kind
        shape = kind.batch, kind.heads, span.length, kind.key_size if is_keys else kind.value_size
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=kind.dtype, device=kind.device)
        self.span, self.is_keys, self.backend, self.model_name = span, is_keys, backend, model_name
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode even a `to` that changes nothing arrives here.
        if func.overloadpacket is torch.ops.aten.to:
            return func.decompose(*args, **kwargs)
        given = (*args, *kwargs.values())
        listed = (one for each in given for one in (each if type(each) is list else [each]))
        handle = next(each for each in listed if isinstance(each, cls))
        raise CacheRefusal(
            handle.model_name,
            f"{func} was called on its cached {'keys' if handle.is_keys else 'values'}, which only "
            "'sdpa' and 'eager' attention can read (a layer's `decoded()` gives a float copy)",
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CacheHandle({tuple(self.shape)}, {self.dtype}, {self.device})"
