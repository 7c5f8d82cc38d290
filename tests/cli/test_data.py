"""`--dataset` and `--text` on conversations, token ids and tables."""

import json
import math
import shutil

import pytest
import torch
from tokenizers import processors
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
)

from hf_quant import HfQuantConfig
from hf_quant_cli.commands import eval as eval_command
from support.chats import IMAGE_TOKEN, TEMPLATE, chat, picture, random_ids, save_vlm, spelt
from support.tiny import load, logits, same_tensors, saved, tiny_model
from support.words import word_tokenizer

IDS = random_ids(12, 24)
CHAT_IDS = [[1, *row[:4], 3, 2, *row[4:], 3] for row in IDS]
ROWS = [
    {"id": index, "messages": chat(spelt(row[:4]), spelt(row[4:])), "t": row, "s": spelt(row)}
    for index, row in enumerate(IDS)
]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def chatty(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "chatty")
    word_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    return folder


@pytest.fixture
def windows(monkeypatch):
    """The windows that `eval` compares. It neither times the models nor looks at their layers."""
    seen = []
    speeds = {"prefill_tokens_per_second": 1, "decode_tokens_per_second": 1}
    compare = eval_command.compare
    monkeypatch.setattr(eval_command, "generating_speeds", lambda *_: [speeds, speeds])
    monkeypatch.setattr(
        eval_command, "compare", lambda a, b, each: seen.extend(each) or compare(a, b, seen)
    )
    return seen


def test_quantize_on_conversations(cli, chatty):
    flags = ["--overrides", "o_proj=method=calibrated", "--dataset", "rows.jsonl"]
    said = cli("quantize", chatty, "out", *flags).err
    assert "'messages', and 'id', 't', 's' are ignored. --dataset-column names" in said
    config = HfQuantConfig(overrides={"o_proj": {"method": "calibrated"}}, dataset=CHAT_IDS)
    assert same_tensors(load("out").state_dict(), load(chatty, config).state_dict())
    said = cli("quantize", chatty, "no", *flags, "--dataset-column", "body", status=1).err
    assert "rows.jsonl at line 1 has no column 'body', only 'id', 'messages', 't', 's'" in said


@pytest.mark.parametrize(
    ("flags", "expected", "note"),
    [
        ([], CHAT_IDS, "'id', 't', 's' are ignored. --text-column"),
        (["--text-column", "t", "--tokens", 288], IDS, None),
        (
            ["--text-column", "t", "--tokens", 30],
            [IDS[0], IDS[1][:6]],
            "Only the start of the text",
        ),
        (
            ["--text-column", "s", "--tokens", 30],
            [IDS[0] + IDS[1][:6]],
            "Only the start of the text",
        ),
    ],
)
def test_eval_with_the_originals_tokenizer(cli, chatty, tmp_path, windows, flags, expected, note):
    saved(load(chatty, "int8"), tmp_path / "bare")
    said = cli("eval", "bare", "--original", chatty, "--text", "rows.jsonl", *flags)
    assert [each.tolist() for each in windows] == expected
    assert note in said.out + said.err if note else "Only" not in said.out
    assert ("warning" in said.err) == (not flags)


def test_eval_on_images_predicts_only_the_text(cli, tmp_path):
    folder = save_vlm(tmp_path / "vlm")
    picture(1).save(tmp_path / "one.png")
    write_rows(tmp_path / "rows.jsonl", [{"messages": ROWS[0]["messages"], "image": "one.png"}])
    result = json.loads(cli("eval", folder, "--text", "rows.jsonl", "--json").out)
    text = spelt(CHAT_IDS[0]).replace("w1 ", "w1 <image> ", 1)
    inputs = AutoProcessor.from_pretrained(folder)(picture(1), text, return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.input_ids == IMAGE_TOKEN, -100)
    with torch.no_grad():
        loss = load(folder, auto=AutoModelForImageTextToText)(**inputs, labels=labels).loss
    assert result["tokens"] == len(CHAT_IDS[0]) - 1
    assert result["original"]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert any("vision_tower" in name for name in result["layer_errors"])
    assert result["unmeasured"] == []


def test_eval_says_that_a_tower_went_unmeasured(cli, tmp_path, windows):
    write_rows(tmp_path / "rows.jsonl", IDS[:1])
    table = cli("eval", save_vlm(tmp_path / "vlm"), "--text", "rows.jsonl").out
    assert "does not reach them: model.multi_modal_projector, model.vision_tower." in table


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_eval_on_an_encoder(cli, tmp_path, auto):
    folder, tokenizer = saved(tiny_model("bert", auto), tmp_path / "bert"), word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)]
    )
    tokenizer.save_pretrained(folder)
    (tmp_path / "lines.txt").write_text("\n".join(map(spelt, IDS[:3])))
    result = json.loads(cli("eval", folder, "--text", "lines.txt", "--json").out)
    tokens = torch.tensor([[1, *row, 2] for row in IDS[:3]])
    expected, actual = (logits(load(folder, each, auto), tokens) for each in (None, "int4"))
    drift = float((actual - expected).norm() / expected.norm())
    assert result["tokens"] == tokens.numel() and result["drift"] == pytest.approx(drift, rel=1e-3)
    cosine = float(torch.cosine_similarity(actual, expected, dim=-1).mean())
    assert result["cosine_similarity"] == pytest.approx(cosine, abs=1e-6)
    assert (result["top1_agreement"] is None) == (auto is AutoModel) and result["layer_errors"]
    assert f"{drift:.2%}" in cli("eval", folder, "--text", "lines.txt").out


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSeq2SeqLM])
def test_eval_on_an_encoder_decoder(cli, tmp_path, auto):
    folder = saved(tiny_model("t5", auto, decoder_start_token_id=0), tmp_path / "t5")
    write_rows(tmp_path / "rows.jsonl", IDS[:1])
    result = json.loads(cli("eval", folder, "--text", "rows.jsonl", "--json").out)
    models = [load(folder, each, auto) for each in (None, "int4")]
    tokens = answer = torch.tensor(IDS[:1])
    if auto is AutoModelForSeq2SeqLM:
        answer = models[0].generate(tokens, max_new_tokens=32)[:, :-1]
    expected, actual = (each(tokens, decoder_input_ids=answer)[0].detach() for each in models)
    drift = float((actual - expected).norm() / expected.norm())
    assert result["drift"] == pytest.approx(drift, rel=1e-3) and not result["unmeasured"]
