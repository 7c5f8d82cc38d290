"""Quantized models of other kinds than text generation, through `pipeline`."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM, pipeline

from hf_quant import HfQuantConfig
from hf_quant_kernels.choose import choose, forget_choices
from support.backends import relative_error
from support.tiny import load, packed_entries, saved, tiny_model, twin
from support.words import word_tokenizer

# Rounding to 8 bits moves each weight matrix by about 0.6% of its norm. Over the 100 or so
# matrices of these models that adds, in quadrature, to 6%.
INT8_ERROR = 0.06


def pipelines(task, name, weights="int8", **options):
    """The original and the quantized pipeline."""
    return (
        pipeline(task, str(name), device="cpu", dtype=torch.float32, model_kwargs=each, **options)
        for each in ({}, {"quantization_config": HfQuantConfig(weights)})
    )


def natively(function, *arguments, **options):
    """Call the function, and check that all of its quantized products ran on native kernels."""
    chosen = set()

    def record(request, backend):
        choice = choose(request, backend)
        chosen.add(choice.implementation.name)
        return choice

    forget_choices()
    with mock.patch("hf_quant_kernels.choose.choose", record):
        result = function(*arguments, **options)
    assert chosen == {"native"}
    return result


def picture():
    image = Image.new("RGB", (224, 224), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((12, 12, 212, 212), outline="black", width=6)
    for hour in range(12):
        direction = np.array([np.sin(hour * np.pi / 6), np.cos(hour * np.pi / 6)])
        draw.line([*(112 + 78 * direction), *(112 + 92 * direction)], "black", 4)
    draw.line((112, 40, 112, 112, 160, 130), "black", 5)
    return image


@pytest.mark.real_model
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_text_to_text(weights):
    """Transformers 5 has no pipeline for this task, so this calls `generate`."""
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [
        "Is this review positive or negative? Review: I loved it, the best film of the year.",
        "Is this review positive or negative? Review: Awful. A waste of money.",
        "Anna lives in Paris and Ben lives in Rome. Where does Ben live?",
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    original, model = (load(name, each, AutoModelForSeq2SeqLM) for each in (None, weights))
    expected = original.generate(**inputs, max_new_tokens=8)
    assert len(set(tokenizer.batch_decode(expected))) == len(prompts)
    assert torch.equal(natively(model.generate, **inputs, max_new_tokens=8), expected)


@pytest.mark.real_model
def test_speech_recognition():
    original, quantized = pipelines("automatic-speech-recognition", "openai/whisper-tiny")
    time = np.arange(32_000, dtype=np.float32) / 16_000
    melody = 0.3 * np.sin(2 * np.pi * 220 * (1 + time // 0.5) * time)
    scores = []
    for each in (original, quantized):
        scores.append([])
        each.model.proj_out.register_forward_hook(
            lambda _, x, out, seen=scores[-1]: seen.append(out.clone())
        )
    options = {"generate_kwargs": {"language": "en", "max_new_tokens": 4, "num_beams": 1}}
    assert natively(quantized, melody, **options) == original(melody, **options)
    # Tones say little, so compare the scores behind the words too.
    expected, actual = (torch.cat(each, 1) for each in scores)
    assert relative_error(actual, expected) < INT8_ERROR


@pytest.mark.real_model
def test_image_classification():
    original, quantized = pipelines("image-classification", "google/vit-base-patch16-224")
    options = {"top_k": 1000, "function_to_apply": "none"}
    results = natively(quantized, picture(), **options), original(picture(), **options)
    assert all("clock" in each[0]["label"] for each in results)
    actual, expected = (
        torch.tensor([row["score"] for row in sorted(each, key=lambda row: row["label"])])
        for each in results
    )
    assert relative_error(actual, expected) < INT8_ERROR


@pytest.mark.real_model
def test_feature_extraction():
    original, quantized = pipelines("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    texts = ["A cat sleeps on the sofa.", "Interest rates rose again in March."]
    results = natively(quantized, texts, return_tensors=True), original(texts, return_tensors=True)
    for actual, expected in zip(*results, strict=True):
        assert 0 < relative_error(actual, expected) < INT8_ERROR


def test_image_and_text_to_text(tmp_path):
    saved(tiny_model("llava", AutoModelForImageTextToText, image_token_index=130), tmp_path)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        word_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(tmp_path)
    plain, quantized = pipelines("image-text-to-text", tmp_path, "int4")
    assert any("vision_tower" in name for name in packed_entries(quantized.model))
    plain.model = twin(quantized.model)
    options = {"text": "w11 w47 <image>", "max_new_tokens": 6, "return_full_text": False}
    answer = natively(quantized, picture(), **options)
    assert answer == plain(picture(), **options)
    assert answer != quantized(Image.new("RGB", (32, 32), "blue"), **options)


def test_a_saved_folder_opens_by_its_path_alone(mixtral, tmp_path):
    model, tokenizer = load(mixtral, "int4"), word_tokenizer()
    tokenizer.save_pretrained(saved(model, tmp_path))
    opened = pipeline("text-generation", str(tmp_path), device="cpu")
    for each in (opened.model, load(tmp_path)):
        assert packed_entries(each) == packed_entries(model)
        assert each.get_memory_footprint() == model.get_memory_footprint()
    assert model.get_memory_footprint() < load(mixtral).get_memory_footprint() / 3
    options = {"max_new_tokens": 6, "do_sample": False}
    (answer,) = natively(opened, "w11 w47 w23", return_tensors=True, **options)
    expected = model.generate(torch.tensor([[11, 47, 23]]), **options)
    assert answer["generated_token_ids"] == expected[0].tolist()
