"""PEFT's and Transformers' ordinary ways to train, save, load and switch adapters."""

import copy
import itertools
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, Trainer, TrainingArguments

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.host.entry_points import activate_integrations
from support.adapters import (
    EVERYWHERE,
    adapted,
    assert_same_gradients,
    gradients,
    lora,
    packed_model,
)
from support.backends import relative_error
from support.tiny import TOKENS, load, logits, packed_entries, saved, tiny_model, twin


def through_peft(model, folder):
    return PeftModel.from_pretrained(model, folder, strict_adapter_check="error")


def through_peft_on_meta(model, folder):
    return PeftModel.from_pretrained(model, folder, low_cpu_mem_usage=True)


def through_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


@pytest.mark.parametrize(
    "model_type, targets, attach",
    [
        ("mixtral", {"target_modules": "all-linear"}, through_peft_on_meta),
        ("mixtral", {"target_modules": "all-linear"}, through_transformers),
        ("gpt_oss", EVERYWHERE, through_peft),
        ("gpt_oss", EVERYWHERE, through_transformers),
    ],
)
def test_adapters_interchange_with_the_float_model(model_type, targets, attach, tmp_path):
    def float_model():
        """Built afresh, so that it owes the order of its parameters to nothing of ours."""
        model = tiny_model(model_type)
        model.load_state_dict(twin(packed_model(model_type)).state_dict())
        return model

    ours, theirs = adapted(packed_model(model_type), **targets), adapted(float_model(), **targets)
    expected = logits(theirs)
    assert relative_error(logits(float_model()), expected) > 0.01
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    for base, folder in [
        (float_model(), "ours"),
        (twin(packed_model(model_type)), "ours"),
        (packed_model(model_type), "theirs"),
    ]:
        assert relative_error(logits(attach(base, tmp_path / folder)), expected) < 1e-5


@pytest.mark.parametrize("prequantized", [False, True])
def test_from_pretrained_reads_an_adapter_with_its_base(prequantized, tmp_path):
    config = None if prequantized else HfQuantConfig(method="nearest")
    base = saved(packed_model() if prequantized else tiny_model("mixtral"), tmp_path / "base")
    model = adapted(load(base, config), target_modules="all-linear")
    loaded = load(saved(model, tmp_path / "adapter"), config)
    assert len(packed_entries(loaded)) == 12
    assert torch.equal(logits(loaded), logits(model))


def test_an_adapter_that_transformers_added_trains_and_saves(tmp_path):
    model = packed_model()
    model.add_adapter(lora(**EVERYWHERE))
    assert all(each.any() for each in gradients(model).values())
    model.save_pretrained(tmp_path)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert torch.equal(logits(through_peft(packed_model(), tmp_path)), logits(model))


def test_switching_combining_disabling_and_deleting_adapters():
    def states(model):
        model = adapted(model, **EVERYWHERE)
        model.add_adapter("other", lora(r=2, **EVERYWHERE))
        yield logits(model)
        model.set_adapter("other")
        yield logits(model)
        model.base_model.set_adapter(["default", "other"])
        yield logits(model)
        model.set_adapter("default")
        with model.disable_adapter():
            yield logits(model)
        model.delete_adapter("other")
        yield logits(model)
        yield logits(model.unload())

    actual, expected = list(states(packed_model())), list(states(twin(packed_model())))
    assert all(relative_error(a, b) > 1e-3 for a, b in itertools.combinations(actual[:4], 2))
    assert torch.equal(actual[4], actual[0])
    # Once the adapters are unloaded the layers are fused again, and sum in another order.
    assert relative_error(actual[5], actual[3]) < 1e-5
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_an_adapted_model_copies_compiles_and_serves_threads():
    model = adapted(packed_model(), **EVERYWHERE)
    expected = logits(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), expected)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(logits, [model] * 8))
    experts = model.get_base_model().model.layers[0].mlp.experts
    inputs = torch.randn(20, 128), torch.randint(4, (20, 2)), torch.rand(20, 2)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*inputs), experts(*inputs))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_prepare_model_for_kbit_training(checkpointing):
    model = packed_model(dtype=torch.bfloat16, embeddings="int8")
    model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=checkpointing)
    assert model.is_gradient_checkpointing == checkpointing
    assert model.dtype == model.model.embed_tokens.weight.dtype == torch.bfloat16
    assert all(each.any() for each in gradients(adapted(model, **EVERYWHERE).train()).values())


def test_a_model_with_a_quantized_part_is_prepared_as_a_quantized_one():
    model = tiny_model(dtype=torch.bfloat16)
    hf_quant.quantize(model.model, HfQuantConfig(method="nearest"))
    model = prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing and model.dtype == torch.bfloat16


def test_a_float_model_is_prepared_as_ever():
    model = prepare_model_for_kbit_training(twin(packed_model(dtype=torch.bfloat16)))
    assert model.dtype == torch.float32


def test_trainer_matches_the_twin_and_resumes(tmp_path):
    def train(model, folder, **options):
        arguments = TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        model = adapted(model, init_lora_weights=True, **EVERYWHERE)
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train(**options)
        return [each["loss"] for each in trainer.state.log_history[:4]]

    losses = train(packed_model(), "ours")
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(train(twin(packed_model()), "twin"), rel=1e-4)
    checkpoint = tmp_path / "ours" / "checkpoint-2"
    assert losses == train(packed_model(), "resumed", resume_from_checkpoint=checkpoint)


def test_a_model_that_reads_an_adapted_layers_weight():
    model = packed_model("t5", AutoModelForSeq2SeqLM)
    model.config.decoder_start_token_id = 0
    reference = adapted(twin(model), target_modules="all-linear")
    assert_same_gradients(
        gradients(adapted(model, target_modules="all-linear")), gradients(reference)
    )


def test_a_quantized_module_to_save_is_trained_as_floats(tmp_path):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "mlp"]}
    reference = twin(packed_model(lm_head="int8"))
    model = adapted(packed_model(lm_head="int8"), **settings)
    assert_same_gradients(
        gradients(model), gradients(adapted(copy.deepcopy(reference), **settings))
    )
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    loaded = through_peft(reference, saved(model, tmp_path))
    assert relative_error(logits(loaded), logits(model)) < 1e-5


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_packed_embeddings_holds_no_packed_tensor(tmp_path):
    base = packed_model("llama", embeddings="int8", lm_head="int8")
    reference = twin(base)
    model = adapted(base, target_modules=["embed_tokens", "lm_head"])
    loaded = through_peft(reference, saved(model, tmp_path))
    assert relative_error(logits(loaded), logits(model)) < 1e-5


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="Name its module in target_modules"):
        adapted(packed_model(embeddings="int8"), target_parameters=["embed_tokens.weight"])
    with pytest.raises(ValueError, match="has PEFT adapters"):
        hf_quant.quantize(adapted(tiny_model()))
    model = packed_model()
    with pytest.raises(ValueError, match="lora_dropout"):
        adapted(model, lora_dropout=0.1, **EVERYWHERE)
    assert model.state_dict().keys() == packed_model().state_dict().keys()
    with pytest.raises(ValueError, match="mixed adapter batches"):
        logits(adapted(packed_model(), **EVERYWHERE).eval(), adapter_names=["default", "__base__"])


def test_without_a_usable_peft(monkeypatch):
    packed_model()
    monkeypatch.setattr(peft, "__version__", "0.17.1")
    with pytest.warns(UserWarning, match=r"peft integration is off.*0\.22 or later.*0\.17\.1"):
        activate_integrations.__wrapped__()
    monkeypatch.setitem(sys.modules, "peft", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        activate_integrations.__wrapped__()
