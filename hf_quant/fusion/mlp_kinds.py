"""Proving that an MLP's `forward` computes a gated MLP, whoever wrote it.

The function is run on formulas in place of tensors, with submodules that only write formulas. It
may use no other name, so running it has no effect, and nothing can make it act otherwise later.
"""

import functools
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple


class MlpKind(NamedTuple):
    """The names of an MLP's submodules, beside `down_proj`."""

    up: tuple[str, ...]  # the gate's projection and the other one, or one that holds both
    activation: str


MLP_KINDS = (
    MlpKind(("gate_proj", "up_proj"), "act_fn"),
    MlpKind(("gate_proj", "up_proj"), "activation_fn"),
    MlpKind(("gate_up_proj",), "activation_fn"),
)


@dataclass(frozen=True, eq=False)
class _Formula:
    """Any operation but these two raises TypeError."""

    text: str

    def __mul__(self, other: Any) -> "_Formula":
        return _Formula(" * ".join(sorted([self.text, other.text])))

    def chunk(self, count: int, dim: int = 0) -> list["_Formula"]:
        return [_Formula(f"({self.text})[part {n} of {count} along {dim}]") for n in range(count)]

    def __bool__(self) -> bool:
        raise TypeError("The result must not depend on the values.")

    def __eq__(self, other: object) -> bool:
        raise TypeError("The result must not depend on the values.")


def _apply(name: str, argument: _Formula) -> _Formula:
    return _Formula(f"{name}({argument.text})")


@functools.cache
def kind_of_mlp(forward: Any) -> MlpKind | None:
    if not isinstance(forward, FunctionType) or forward.__code__.co_freevars:
        return None
    return next((kind for kind in MLP_KINDS if _computes(forward, kind)), None)


def _computes(forward: FunctionType, kind: MlpKind) -> bool:
    submodules = {*kind.up, kind.activation, "down_proj"}
    if set(forward.__code__.co_names) - {"chunk"} != submodules:
        return False
    module = SimpleNamespace(**{name: functools.partial(_apply, name) for name in submodules})
    x = _Formula("x")
    projected = [_apply(name, x) for name in kind.up]
    gate, other = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    expected = _apply("down_proj", _apply(kind.activation, gate) * other)
    try:
        return bool(forward(module, x).text == expected.text)
    except Exception:
        return False
