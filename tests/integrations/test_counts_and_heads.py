"""Counting a quantized model's parameters, and training its head without an adapter."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from support.adapters import adapted, packed_model
from support.tiny import TOKENS, load, logits, same_tensors, saved, tiny_model, twin


@pytest.mark.parametrize(("model_type", "tied"), [("mixtral", False), ("llama", True)])
def test_parameter_counts_are_the_float_models(model_type, tied):
    def counts(model):
        own = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
        model = adapted(model, target_modules=["q_proj"])
        trained = model.num_parameters(only_trainable=True)
        return (*own, trained, *model.get_nb_trainable_parameters())

    model = packed_model(model_type, tied=tied, embeddings="int8")
    expected = counts(twin(model))
    assert counts(model) == expected


def test_trainer_trains_and_resumes_a_new_head_alone(tmp_path):
    auto, source = AutoModelForSequenceClassification, saved(tiny_model(pad_token_id=0), tmp_path)
    data = [{"input_ids": tokens, "labels": label} for label, tokens in enumerate(TOKENS)]
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    arguments = TrainingArguments(tmp_path / "run", **settings, disable_tqdm=True)

    def trained(**options):
        model = load(source, "int8", auto)
        model.base_model.requires_grad_(False)
        Trainer(model, arguments, train_dataset=data).train(**options)
        return model

    model = trained()
    assert logits(model).argmax(-1).tolist() == [0, 1]
    assert same_tensors(model.model.state_dict(), load(source, "int8").model.state_dict())
    saved_state = load(tmp_path / "run/checkpoint-4", auto=auto).state_dict()
    assert same_tensors(saved_state, model.state_dict())
    resumed = trained(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    torch.testing.assert_close(resumed.score.weight, model.score.weight)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        Trainer(load(source, "int8"), arguments)
