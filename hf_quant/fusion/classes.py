"""Giving a module a fused `forward`, by making its class a subclass of the one that it had.

The subclass keeps the name, because Transformers and Accelerate find modules by their class's name.
Pickles name `_blank_module` and the mixins, so those must stay importable.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from .. import host


class ForTracing:
    """What `torch.compile` reads of a list of fused layers; see `compiled.py`."""

    def __init__(self) -> None:
        self.rehearsal: Any = None
        self.is_gathering = False


class Memo(dict[Any, Any]):
    """What a fused module has prepared. It holds addresses, so a copy or a pickle starts empty."""

    def __init__(self) -> None:
        self.for_tracing = ForTracing()

    def clear(self) -> None:
        super().clear()
        self.for_tracing.rehearsal = None

    def __reduce__(self) -> Any:
        return Memo, ()


class FusedModule(nn.Module):
    """The base of the mixins that come before a module's own class."""

    ordinary_class: ClassVar[type[nn.Module]]
    fusion_memo: Memo

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # What was prepared would keep the weights' old memory alive after a move or a cast.
        self.fusion_memo.clear()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.fusion_memo.clear()  # with `assign=True`, the weights get new memory here too
        super()._load_from_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle cannot find it by name.
        return _blank_module, type(self).__bases__, self.__getstate__()


def ordinary_class(module: nn.Module) -> type[nn.Module]:
    return module.ordinary_class if isinstance(module, FusedModule) else type(module)


def fuse(module: nn.Module, mixin: type[FusedModule]) -> None:
    bases: Any = mixin, type(module)
    host.change_class(module, _fused_class(*bases))
    vars(module)["fusion_memo"] = Memo()


def unfuse(module: FusedModule) -> None:
    host.change_class(module, module.ordinary_class)
    del vars(module)["fusion_memo"]


@functools.cache
def _fused_class(mixin: Any, ordinary: Any) -> type[FusedModule]:
    attributes = {"ordinary_class": ordinary, "__module__": __name__}
    return type(ordinary.__name__, (mixin, ordinary), attributes)


def _blank_module(mixin: Any, ordinary: Any) -> FusedModule:
    return object.__new__(_fused_class(mixin, ordinary))
