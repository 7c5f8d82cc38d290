"""`module.weight` for a packed weight: a float tensor that is decoded on use and refuses writes."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import host


class LazyWeight(Tensor):
    """A tensor without memory, which is decoded for each operation that reads it.

    Its views are lazy too, since a write to a slice of a decoded copy would be silently lost.
    """

    _decode: Callable[[], Tensor]
    _ignores_writes: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        like: Tensor,
        device: torch.device,
        decode: Callable[[], Tensor],
        ignores_writes: bool,
    ) -> "LazyWeight":
        """`like` is a meta tensor with the shape, strides and dtype of what `decode` returns."""
        # An inference tensor cannot be viewed once the mode has changed.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=device,
            )
        self._decode, self._ignores_writes = decode, ignores_writes
        host.mark_initialized(self)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        names = (argument.name for argument in func._schema.arguments)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for written in tree_leaves(given.get(argument.name)):
                    if isinstance(written, cls):
                        return written if written._ignores_writes else _refuse_write()
        if func._can_decompose():  # such as `to` and `reshape`, which only sometimes return a view
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(lambda tensor: func(tensor, *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, lambda lazy: lazy._decode(), (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, take: Callable[[Tensor], Any]) -> Any:
        def lazy(like: Tensor, decode: Callable[[], Tensor]) -> LazyWeight:
            return LazyWeight(like, self.device, decode, self._ignores_writes)

        shaped = take(
            torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        )
        if isinstance(shaped, Tensor):
            return lazy(shaped, lambda: take(self._decode()))
        return [lazy(each, lambda i=i: take(self._decode())[i]) for i, each in enumerate(shaped)]  # type: ignore[misc]

    def is_whole(self, module: torch.nn.Module, name: str) -> bool:
        """Whether this stands for that weight itself, not for a view of it or another weight."""
        return isinstance(self._decode, functools.partial) and self._decode.args == (module, name)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self._ignores_writes:
            _refuse_write()

    def requires_grad_(self, mode: bool = True) -> Tensor:
        return _refuse_write() if mode else self

    def data_ptr(self) -> NoReturn:
        # Torch would answer 0, and another library's kernel would then read a null pointer. The
        # error is of this class because PEFT's merge catches it when it compares tied embeddings.
        raise NotImplementedError(
            "This weight is quantized by hf_quant, so it has no float data to point to. Use "
            "weight.clone() for a decoded copy, or call model.dequantize() first."
        )

    def tolist(self) -> Any:
        return self._decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._decode()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({self._decode()!r})"


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "This weight is quantized by hf_quant and cannot be changed or trained in place. Call "
        "model.dequantize() first, or leave its module float with modules_to_not_convert."
    )
