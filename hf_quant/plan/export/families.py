"""What vLLM's class for each family loads. `scripts/check-vllm` tests every entry."""

from typing import NamedTuple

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
# Published checkpoints hold these stacks transposed, and vLLM expects that of float ones.
TRANSPOSED_EXPERTS = ("Qwen3VLMoeTextExperts",)


class Family(NamedTuple):
    head: bool = True  # whether the head may be quantized
    embedding: bool = False  # and the token embedding
    floats: tuple[str, ...] = ()  # patterns of the modules that it builds only as floats
    unnamed: tuple[str, ...] = ()  # and of those that it cannot find by the config's names


_WITH_EMBEDDING = """
    arcee deepseek_v2 deepseek_v3 ernie4_5 ernie4_5_moe flex_olmo gemma gemma3 gemma3_text gemma4
    gemma4_text glm glm4_moe_lite gpt_bigcode gpt_neox gptj hunyuan_v1_dense hunyuan_v1_moe llama
    minimax_m2 olmo olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe
    qwen3_vl qwen3_vl_moe seed_oss smollm3 stablelm starcoder2"""
_WITHOUT_EMBEDDING = """
    afmoe apertus cohere cohere2 cohere2_moe exaone4 falcon glm4 glm4_moe granite granite_swa
    granitemoe granitemoe_swa granitemoeshared lfm2_moe llama4_text ministral3 mistral mixtral
    nemotron qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text"""
_PROJECTOR = "multi_modal_projector"
# Some families take any language model, and then vLLM's class for that one has a say too.
_LANGUAGE_MODELS = {
    **dict.fromkeys(("llama", "ministral3", "mistral"), Family()),
    **dict.fromkeys(("qwen2", "qwen3"), Family(embedding=True)),
    "gemma": Family(unnamed=("language_model",)),
    "gemma2": Family(head=False),
}


def _pairs(
    outer: str, inner: str, floats: tuple[str, ...] = (), unnamed: tuple[str, ...] = ()
) -> dict[str, Family]:
    """An entry such as "llava/qwen2" for each language model that `inner` lists."""
    entries = {f"{outer}/{name}": _LANGUAGE_MODELS[name] for name in inner.split()}
    return {
        key: each._replace(floats=floats, unnamed=each.unnamed + unnamed)
        for key, each in entries.items()
    }


FAMILIES = {
    **dict.fromkeys(_WITH_EMBEDDING.split(), Family(embedding=True)),
    **dict.fromkeys(_WITHOUT_EMBEDDING.split(), Family()),
    **dict.fromkeys(
        ("exaone_moe", "gemma2", "gpt_oss", "mamba2", "opt", "qwen3_next"), Family(head=False)
    ),
    "bloom": Family(head=False, floats=("query_key_value",)),
    "falcon_h1": Family(head=False, unnamed=("mamba", "self_attn")),
    "glm4v": Family(unnamed=("visual",)),
    "granitemoehybrid": Family(unnamed=("mamba",)),
    "llama4": Family(floats=("vision_model", _PROJECTOR)),
    "minicpm3": Family(unnamed=("q_a_proj",)),
    **_pairs("idefics3", "llama"),
    **_pairs("internvl", "llama qwen2 qwen3", floats=("vision_tower", _PROJECTOR)),
    **_pairs("llava", "gemma llama mistral qwen2"),
    **_pairs("llava_next", "llama mistral qwen2"),
    **_pairs("llava_onevision", "qwen2", floats=(_PROJECTOR,), unnamed=("vision_tower",)),
    **_pairs("mistral3", "ministral3 mistral", floats=("patch_merger",)),
    **_pairs("paligemma", "gemma gemma2", floats=(_PROJECTOR,)),
    **_pairs("smolvlm", "llama"),
}


def family_of(model: PreTrainedModel) -> Family | None:
    """None if vLLM has not been tried on such a model. Only those that generate text have."""
    if not model.can_generate():
        return None
    outer, text = model.config.model_type, getattr(model.config, "text_config", None)
    inner = getattr(text, "model_type", None)
    return FAMILIES.get(outer) or FAMILIES.get(f"{outer}/{inner}")


def why_float(model: PreTrainedModel, name: str, role: Role) -> str | None:
    """Why vLLM takes this weight only as floats, if it does."""
    family = family_of(model)
    if family is None:
        return None
    if role is Role.OUTPUT_HEAD and not family.head:
        return "it keeps this family's head float, so leave out lm_head"
    if role is Role.TOKEN_EMBEDDING and not family.embedding:
        return "it keeps this family's embedding float, so leave out embeddings"
    if any(matches(pattern, name) for pattern in family.floats):
        return f"this family needs modules_to_not_convert={list(family.floats)}"
    return None
