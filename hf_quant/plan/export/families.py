"""What vLLM's class for each family loads. `scripts/check-vllm` tests every entry."""

from transformers import PreTrainedModel

from ...config import matches
from ..roles import Role

# Checkpoints of these keep each block's experts stacked, but servers quantize only single ones.
EXPERTS_ONE_BY_ONE = (
    "Gemma4TextExperts",
    "GraniteMoeExperts",
    "GraniteMoeHybridExperts",
    "GraniteMoeSharedExperts",
    "GraniteMoeSWAExperts",
    "Qwen3VLMoeTextExperts",
)
CHECKED: list[str] = []
FLOAT_MODULES: dict[str, tuple[str, ...]] = {}


def is_checked(model: PreTrainedModel) -> bool:
    return True


def why_float(model: PreTrainedModel, name: str, role: Role) -> str | None:
    return None
