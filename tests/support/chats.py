"""Conversations for the tiny models, and a tiny VLM that reads them."""

import torch
import transformers
from PIL import Image

from support.tiny import saved, tiny_model
from support.words import word_tokenizer

# w1 starts a user's turn, w2 any other, and w3 ends one. w4 stands for a list of tools.
TURN = "{{ 'w1' if m.role == 'user' else 'w2' }}"
TEMPLATE = (
    "{% if tools %}w4 {% endif %}{% for m in messages %}" + TURN + " {{ m.content }} w3 "
    "{% if 'tool_calls' in m %}w5 {% endif %}{% endfor %}"
)
# Like LLaVA's own, this one leaves out a content that is a string.
PARTS_TEMPLATE = (
    "{% for m in messages %}" + TURN + " {% for part in m.content %}"
    "{% if part.type == 'image' %}<image> {% elif part.type == 'text' %}{{ part.text }} {% endif %}"
    "{% endfor %}w3 {% endfor %}"
)
IMAGE_TOKEN, TOKENS_AN_IMAGE = 130, 4


def random_ids(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(10, 130, (rows, length), generator=generator).tolist()


def spelt(ids):
    return " ".join(f"w{each}" for each in ids)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def picture(index):
    return Image.new("RGB", (32, 32), (30 * index % 256, 200, 90))


def save_vlm(folder):
    auto = transformers.AutoModelForImageTextToText
    saved(tiny_model("llava", auto, image_token_index=IMAGE_TOKEN), folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        word_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=PARTS_TEMPLATE,
    ).save_pretrained(folder)
    return folder
