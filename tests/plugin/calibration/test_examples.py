"""A batch is split into examples only where the first axis of every tensor counts them."""

import pytest
import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant.calibration.batches import Batch
from hf_quant.calibration.forward import first_examples, single_examples
from support.tiny import packed_entries

IDS = torch.ones(3, 8, dtype=torch.int64)


@pytest.mark.parametrize(
    ("inputs", "splits"),
    [
        ({"input_ids": IDS, "labels": IDS[:, :5]}, True),
        ({"inputs_embeds": torch.ones(3, 8, 16)}, True),
        ({"input_features": torch.ones(3, 80, 8)}, True),
        ({"input_ids": IDS, "pixel_values": torch.ones(3, 3, 16, 16)}, False),
        ({"input_ids": IDS, "position_ids": IDS.expand(3, 3, 8)}, False),
    ],
    ids=lambda each: " ".join(each) if isinstance(each, dict) else None,
)
def test_which_batches_split(inputs, splits):
    batch = Batch((), {**inputs, "attention_mask": IDS})
    assert len(single_examples(batch)) == (3 if splits else 1)
    assert len(first_examples(batch, 2).mask) == (2 if splits else 3)


@pytest.mark.parametrize("settings", [{"method": "calibrated"}, {"target_bits": 4.6}], ids=str)
def test_as_many_images_as_examples_but_not_one_each(settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    vision = {**sizes, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    text = {**sizes, "model_type": "llama", "vocab_size": 100}
    config = LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=5, vision_feature_layer=-1
    )
    ids = torch.randint(10, 100, (4, 32))
    for row, images in zip(ids, (2, 1, 1, 0), strict=True):
        row[: 4 * images] = 5
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch["pixel_values"] = torch.randn(4, 3, 16, 16)
    model = LlavaForConditionalGeneration(config).eval()
    hf_quant.quantize(model, HfQuantConfig(**settings, dataset=[batch]))
    assert any("language_model" in name for name in packed_entries(model))
    assert model(**batch).logits.isfinite().all()
