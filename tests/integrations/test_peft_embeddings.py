"""Packed embeddings under PEFT, and the methods that need float weights."""

import copy

import peft
import pytest
import torch

from support.adapters import adapted, lora, packed_model
from support.backends import relative_error
from support.tiny import TOKENS, load, logits, packed_entries, saved, twin

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*into float")

EMBEDDING = "model.embed_tokens.weight"


def through_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def through_transformers(model, folder):
    model.load_adapter(folder)
    return model


@pytest.mark.parametrize("apply", [through_peft, through_transformers])
@pytest.mark.parametrize(("tied", "target"), [(False, "embed_tokens"), (True, "q_proj")])
def test_an_adapters_embedding_rows_are_applied(apply, tied, target, tmp_path):
    base = packed_model("llama", tied=tied, embeddings="int8")
    trained, layers = twin(base), len(packed_entries(base)) - 1 - tied
    trained.get_input_embeddings().weight.data[TOKENS[0]] += 0.05
    trained = adapted(trained, target_modules=[target])
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.warns(UserWarning, match=f"holds its own copy turns .*{EMBEDDING}"):
        model = apply(base, str(tmp_path))
    assert relative_error(logits(model), logits(trained)) < 1e-5
    assert len(packed_entries(base)) == layers
    if apply is through_peft:
        merged = load(saved(model.merge_and_unload(), tmp_path / "merged"))
        assert relative_error(logits(merged), logits(trained)) < 1e-5
        assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == tied


def test_added_tokens_travel_with_an_adapter(tmp_path):
    def resized():
        model = packed_model("llama", tied=True, embeddings="int8")
        model.resize_token_embeddings(140, mean_resizing=False)
        return model

    model, tokens = adapted(resized(), trainable_token_indices=[135]), TOKENS.clamp(min=134) + 1
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    loaded = through_peft(resized(), tmp_path)
    assert relative_error(logits(loaded, tokens), logits(model, tokens)) < 1e-5


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
METHODS = [
    (peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB"), 0),
    (peft.PrefixTuningConfig(**PROMPT), 0),
    (peft.ShadowConfig(task_type="CAUSAL_LM"), 0),
    (peft.LNTuningConfig(target_modules=["embed_tokens"]), 1),
    (peft.GloraConfig(target_modules=["v_proj"]), 2),
    (peft.PacaConfig(target_modules=["v_proj"]), 2),
    (peft.LoraConfig(target_modules=["v_proj", "embed_tokens"], init_lora_weights="pissa"), 2),
    (peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="olora"), 2),
    (peft.LoraConfig(target_modules=["v_proj"], kasa_config=peft.KasaConfig()), 2),
]


@pytest.mark.parametrize(
    ("config", "unpacked"), METHODS, ids=[type(config).__name__ for config, _ in METHODS]
)
def test_a_method_trains_as_on_the_twin(config, unpacked):
    def gradient(model):
        model = adapted(model, copy.deepcopy(config)).eval()
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        found = (each.grad for each in model.parameters())
        return torch.cat([each.flatten() for each in found if each is not None])

    base = packed_model("llama", embeddings="int8")
    total, expected = len(packed_entries(base)), gradient(twin(base))
    assert expected.any() and relative_error(gradient(base), expected) < 1e-4
    assert len(packed_entries(base)) == total - unpacked


def test_pissa_warns_once_and_converts_into_a_lora_for_the_packed_model(tmp_path):
    base = packed_model("llama")
    with pytest.warns(UserWarning) as caught:
        model = adapted(copy.deepcopy(base), init_lora_weights="pissa")
    (note,) = (str(each.message) for each in caught if "hf_quant" in str(each.message))
    assert "needs float layers" in note and "and 2 more" in note
    assert relative_error(logits(model), logits(base)) < 1e-5
    model.peft_config["default"].init_lora_weights = True
    start = str(saved(model, tmp_path / "start"))
    for each in model.parameters():
        each.data += 0.05 * each.requires_grad if each.is_floating_point() else 0
    expected, packed = logits(model), len(packed_entries(base))
    saved(model, tmp_path / "lora", path_initial_model_for_weight_conversion=start)
    assert relative_error(logits(through_peft(base, tmp_path / "lora")), expected) < 1e-5
    assert len(packed_entries(base)) == packed


def test_x_lora_mixes_adapters_as_on_the_twin(tmp_path):
    base = packed_model("llama", embeddings="int8")
    base.config.use_cache = False
    adapters = {
        str(index): str(saved(adapted(twin(base), r=rank), tmp_path / str(index)))
        for index, rank in enumerate((2, 4))
    }
    config = peft.XLoraConfig(
        task_type="CAUSAL_LM", hidden_size=base.config.hidden_size, adapters=adapters
    )
    plain, expected = logits(base), logits(adapted(twin(base), config).eval())
    actual = logits(adapted(base, config).eval())
    assert relative_error(actual, expected) < 1e-5 < relative_error(actual, plain)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_lora_ga_starts_as_on_the_twin():
    def first_factor(model):
        config = lora(init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig())
        torch.manual_seed(0)
        peft.preprocess_loraga(model, config, lambda: model(TOKENS, labels=TOKENS).loss.backward())
        return next(each for each in adapted(model, config).parameters() if each.requires_grad)

    base = packed_model("llama")
    expected = first_factor(twin(base))
    # The signs of singular vectors are arbitrary.
    assert relative_error(first_factor(base).abs(), expected.abs()) < 1e-3


def test_merging_into_a_tied_head_keeps_the_outputs():
    model = adapted(packed_model("llama", tied=True, embeddings="int8"), target_modules=["lm_head"])
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload()), expected) < 1e-5
