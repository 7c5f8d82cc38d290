"""Whatever form the data has, the model reads the right tokens."""

import io
import itertools
import json

import numpy
import pytest
import torch
from tokenizers import processors
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
)

from hf_quant import HfQuantConfig, host
from hf_quant.calibration import pipeline
from hf_quant.calibration.dataset import read_dataset
from hf_quant.data import take_items, taking
from support.chats import (
    IMAGE_TOKEN,
    TEMPLATE,
    TOKENS_AN_IMAGE,
    chat,
    picture,
    random_ids,
    save_vlm,
    spelt,
)
from support.tiny import load, same_tensors, saved, tiny_model
from support.words import word_tokenizer

pytestmark = pytest.mark.filterwarnings("error:hf_quant")

# There are more rows than calibration has batches, and they differ in length.
IDS = [row[: 6 + index % 7] for index, row in enumerate(random_ids(200, 12))]
TEXTS = [spelt(row) for row in IDS]
PAIRS = [(spelt(row[:3]), spelt(row[3:])) for row in IDS]
CHATS = [chat(*pair) for pair in PAIRS]
CHAT_IDS = [[1, *row[:3], 3, 2, *row[3:], 3] for row in IDS]
TOKENIZER = word_tokenizer(chat_template=TEMPLATE, padding_side="left")


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=1, max_position_embeddings=64)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return load(save_vlm(tmp_path_factory.mktemp("vlm")), auto=AutoModelForImageTextToText)


def batches_of(model, data, tokenizer=TOKENIZER, columns=()):
    return read_dataset(model, take_items(data, columns), tokenizer)


def rows_of(batches, name="input_ids"):
    return sorted(
        row[real.bool()].tolist()
        for batch in batches
        for row, real in zip(batch.kwargs[name], batch.mask, strict=True)
    )


FORMS = {
    "texts": lambda: TEXTS,
    "prompts and completions": lambda: [{"prompt": a, "completion": f" {b}"} for a, b in PAIRS],
    "lists of ids": lambda: IDS,
    "arrays of ids": lambda: map(numpy.array, IDS),
    "tensors of ids": lambda: map(torch.tensor, IDS),
    "tokenized rows": lambda: ({**TOKENIZER(each), "labels": [-100]} for each in TEXTS),
    "padded rows": lambda: (TOKENIZER(each, padding="max_length", max_length=99) for each in TEXTS),
    "batches of one": lambda: (TOKENIZER(each, return_tensors="pt") for each in TEXTS),
    "one ragged batch": lambda: TOKENIZER(TEXTS),
    "one padded batch": lambda: TOKENIZER(TEXTS, padding=True),
}
CHAT_FORMS = {
    "conversations": CHATS,
    "messages": [{"messages": each} for each in CHATS],
    "a column of messages": {"messages": CHATS},
    "prompts and completions": [{"prompt": each[:1], "completion": each[1:]} for each in CHATS],
    "ShareGPT": [
        {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
        for a, b in PAIRS
    ],
    "parts": [chat([{"type": "text", "text": a, "image": None}], b) for a, b in PAIRS],
    "Arrow's nulls": [[each | {"tool_calls": None} for each in one] for one in CHATS],
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_rows_count_by_their_tokens(model, make):
    batches = batches_of(model, make())
    assert rows_of(batches) == sorted(IDS) and len(batches) <= 2


@pytest.mark.parametrize("data", CHAT_FORMS.values(), ids=CHAT_FORMS)
def test_conversations_go_through_the_chat_template(model, data):
    assert rows_of(batches_of(model, data)) == sorted(CHAT_IDS)


def test_tools_and_their_calls_reach_the_template(model):
    call = {"role": "assistant", "content": None, "tool_calls": [{"type": "function"}]}
    rows = [{"messages": [*each, call], "tools": json.dumps([{"name": "f"}])} for each in CHATS]
    assert rows_of(batches_of(model, rows)) == sorted([4, *each, 2, 3, 5] for each in CHAT_IDS)


def test_each_window_of_a_long_conversation_has_one_start_token(model):
    tokenizer = word_tokenizer(chat_template=f"w9 {TEMPLATE}")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "w9 $A", special_tokens=[("w9", 9)]
    )
    (ids,) = random_ids(1, 300)
    whole = [1, *ids, 3, 2, 10, 3]
    expected = [[9, *whole[first : first + 61]] for first in range(0, len(whole), 61)]
    assert rows_of(batches_of(model, chat(spelt(ids), "w10"), tokenizer)) == sorted(expected)


def test_a_row_of_ids_is_cut_only_if_the_model_cannot_read_it_whole(model):
    fitting, long = random_ids(4, 64), random_ids(1, 100)[0]
    assert rows_of(batches_of(model, [*fitting, long])) == sorted([*fitting, long[:62], long[62:]])


def test_a_column_beside_the_ids_is_named_and_kept_from_the_model(model):
    rows = [
        {"input_ids": ids, "messages": one, "id": 7} for ids, one in zip(IDS, CHATS, strict=True)
    ]
    with pytest.warns(UserWarning, match="are ignored: 'messages', 'id'"):
        batches = batches_of(model, rows)
    assert rows_of(batches) == sorted(IDS)
    assert rows_of(batches_of(model, rows, columns=("messages",))) == sorted(CHAT_IDS)
    assert rows_of(batches_of(model, {"t": IDS}, columns=("t",))) == sorted(IDS)


def test_an_encoders_and_a_decoders_other_inputs_stay_with_their_rows():
    types = [[each % 2 for each in ids] for ids in IDS]
    rows = {"input_ids": IDS, "token_type_ids": types}
    batches = batches_of(tiny_model("bert", AutoModel), rows)
    assert rows_of(batches, "token_type_ids") == sorted(types)
    t5 = tiny_model("t5", AutoModelForSeq2SeqLM)
    tokenized = [{"input_ids": ids[:3], "labels": ids[3:]} for ids in IDS]
    for data in (tokenized, [{"prompt": a, "completion": b} for a, b in PAIRS]):
        inputs = [each.kwargs for each in batches_of(t5, data)]
        whole = [torch.cat([each["input_ids"], each["labels"]], 1).tolist() for each in inputs]
        assert sorted(itertools.chain(*whole)) == sorted(IDS)


def test_another_modules_arguments_are_passed_as_they_are():
    module, ids = nn.Embedding(200, 8), torch.arange(200)
    assert batches_of(module, [ids])[0].args[0] is ids
    module.forward = lambda text, prompt: None
    assert batches_of(module, {"text": ids, "prompt": ids})[0].kwargs.keys() == {"text", "prompt"}
    with pytest.warns(UserWarning, match="only the first 128 batches"):
        assert len(batches_of(module, itertools.repeat(torch.ones(4)))) == 128


@pytest.mark.parametrize("rows", [TEXTS, IDS], ids=["texts", "ids"])
def test_cut_data_is_said_and_endless_data_ends(model, rows, monkeypatch):
    total = sum(map(len, IDS))
    monkeypatch.setattr(taking, "MOST_TOKENS", total)
    monkeypatch.setattr(taking, "MOST_CHARACTERS", 10 * total)
    assert rows_of(batches_of(model, rows)) == sorted(IDS)
    config = HfQuantConfig(method="calibrated", dataset=itertools.cycle(rows)).checked_copy()
    with pytest.warns(UserWarning, match=f"only the first {total:,} tokens"):
        assert rows_of(read_dataset(model, config.dataset, TOKENIZER)) == sorted(IDS)


@pytest.mark.parametrize(
    ("data", "template", "message"),
    [
        (CHATS, None, "has no chat template"),
        (CHATS, "{{ raise_exception('Roles must alternate') }}", r"dataset\[0\] .* must alternate"),
        ([*IDS, [5, 999]], None, r"dataset\[200\]: it has no token 999"),
        ("wikitext2", None, "No file is called 'wikitext2'"),
    ],
    ids=["no template", "refused", "unknown id", "a name"],
)
def test_refusals(model, data, template, message):
    with pytest.raises(ValueError, match=message):
        batches_of(model, data, word_tokenizer(chat_template=template))


def test_a_file_of_chats_gives_the_weights_of_its_tokens(model, tmp_path):
    TOKENIZER.save_pretrained(saved(model, tmp_path))
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": each}) for each in CHATS[:30]))
    first, second = (
        load(tmp_path, HfQuantConfig("int8", method="calibrated", dataset=data)).state_dict()
        for data in (str(path), CHAT_IDS[:30])
    )
    assert same_tensors(first, second)


def with_image(index, **part):
    return chat([{"type": "image", **part}, {"type": "text", "text": PAIRS[index][0]}], "w10")


def test_images_in_each_of_their_places(vlm, tmp_path):
    image, question = picture(1), PAIRS[0][0]
    image.save(tmp_path / "one.png")
    image.save(stored := io.BytesIO(), "png")
    llava = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": "w10"}]
    (tmp_path / "llava.json").write_text(json.dumps({"image": "one.png", "conversations": llava}))
    processor = AutoProcessor.from_pretrained(vlm.name_or_path)
    pixels = processor.image_processor(image, return_tensors="pt").pixel_values
    expected = [1, *[IMAGE_TOKEN] * TOKENS_AN_IMAGE, *IDS[0][:3], 3, 2, 10, 3]
    for data in (
        with_image(0, image=image),
        with_image(0, path=tmp_path / "one.png"),
        with_image(0, type="image_url", image_url={"url": str(tmp_path / "one.png")}),
        {"messages": with_image(0), "images": [image]},
        {"messages": chat(question, "w10"), "image": {"bytes": stored.getvalue(), "path": None}},
        tmp_path / "llava.json",
    ):
        (batch,) = batches_of(vlm, data, processor)
        assert rows_of([batch]) == [expected] and torch.equal(batch.kwargs["pixel_values"], pixels)
    with pytest.raises(ValueError, match=r"dataset\[0\] .* image 'absent.png' cannot be found"):
        batches_of(vlm, with_image(0, path="absent.png"), processor)
    with pytest.raises(ValueError, match=r"leaves room for 1 images .* has 0"):
        take_items(with_image(0))
    with pytest.raises(ValueError, match="need the model's processor"):
        batches_of(vlm, with_image(0, image=image), TOKENIZER)


def test_a_vlm_reads_conversations_without_images(vlm):
    assert rows_of(batches_of(vlm, CHATS, None)) == sorted(CHAT_IDS)


def test_a_text_model_says_that_it_ignores_images(model):
    rows = [{"messages": each, "images": [picture(0)]} for each in CHATS[:40]]
    with pytest.warns(UserWarning, match="reads only text"):
        assert rows_of(batches_of(model, rows)) == sorted(CHAT_IDS[:40])


def test_images_reach_the_vision_tower(vlm):
    data = [with_image(index, image=picture(index)) for index in range(4)] + CHATS[:4]
    config = HfQuantConfig("int8", overrides={"linear_1": {"method": "calibrated"}}, dataset=data)
    ours, search = (
        load(vlm.name_or_path, each, AutoModelForImageTextToText).model.multi_modal_projector
        for each in (config, "int8")
    )
    assert not torch.equal(ours.linear_1.qweight, search.linear_1.qweight)


@pytest.mark.parametrize("place", ["sub", ""], ids=["beside the model", "at the top"])
def test_the_tokenizer_comes_from_the_models_revision_subfolder_and_cache(
    model, tmp_path, monkeypatch, place
):
    repository, commit = tmp_path / "models--me--model", "c" * 40
    saved(model, repository / "snapshots" / commit / "sub")
    TOKENIZER.save_pretrained(repository / "snapshots" / commit / place)
    model.config.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "other").write_text(commit)
    seen = []
    monkeypatch.setattr(pipeline.Refinement, "run", lambda self, *_: seen.extend(self.batches))
    options = {"cache_dir": tmp_path, "local_files_only": True, "token": "hf_dummy"}
    config = HfQuantConfig(method="calibrated", dataset=CHATS)
    loaded = load("me/model", config, revision="other", subfolder="sub", **options)
    assert rows_of(seen) == sorted(CHAT_IDS)
    assert "token" not in host.origin_of(loaded).options


def test_a_batch_that_is_longer_than_the_models_positions_is_cut(model):
    text = " ".join(TEXTS)
    batches = batches_of(model, TOKENIZER(text, return_tensors="pt"))
    assert rows_of(batches) == rows_of(batches_of(model, [text]))


def test_a_matrix_of_16_bit_ids(model):
    rows = random_ids(20, 40)
    (batch,) = batches_of(model, numpy.array(rows, dtype=numpy.uint16))
    assert rows_of([batch]) == sorted(rows) and batch.kwargs["input_ids"].dtype == torch.int64
