"""`--kv-cache`, in each command that takes it."""

import json

import pytest
import torch
from transformers import DynamicCache

from hf_quant import QuantizedCache
from hf_quant.kv_cache.layers import QuantizedLayer
from hf_quant_cli.cache_evaluation import compare_caches, predictions, run_through
from support.tiny import load


def test_it_is_saved_and_inspected(cli, llama):
    line = "The int4 cache takes 352 B a token, against 2.0 KiB in float"
    assert line in cli("quantize", llama, "out", "--kv-cache", "int4").out
    assert line in cli("inspect", "out").out


def test_eval(cli, llama, int4, text, monkeypatch):
    monkeypatch.setattr("hf_quant_cli.speeds.NEW_TOKENS", 2)
    flags = ["eval", int4, "--original", llama, "--text", text, "--tokens", 320, "--window", 320]
    assert "kv_cache" not in json.loads(cli(*flags, "--json").out)
    fine, coarse = (
        json.loads(cli(*flags, "--json", "--kv-cache", each).out)["kv_cache"]
        for each in ("int8", "int4")
    )
    assert 0 < 30 * fine["kl"] < coarse["kl"] < 0.1
    assert coarse["nbytes"] < fine["nbytes"] < fine["float_nbytes"] == fine["context"] * 2048
    assert (coarse["bytes_per_token"], coarse["float_bytes_per_token"]) == (352, 2048)
    assert f"{coarse['kl']:12.4f}" in cli(*flags, "--kv-cache", "int4").out.split("added KL")[1]


def test_the_loss_is_that_of_decoding_one_token_at_a_time(llama):
    model, window = load(llama, num_hidden_layers=1), torch.randint(3, 130, (230,))
    sides = []
    for cache in (DynamicCache(config=model.config), QuantizedCache(model.config, "int4")):
        run_through(model, cache, window[:112])
        sides.append(predictions(model, cache, window[112:], step=1))
    kl = (sides[0].exp() * (sides[0] - sides[1])).sum(-1).mean()
    assert compare_caches(model, "int4", [window]).kl == pytest.approx(float(kl), rel=0.01)


@pytest.mark.parametrize("folder", ["llama", "int4"])
def test_generate(folder, cli, request, monkeypatch):
    formats, commit = set(), QuantizedLayer.commit

    def spy(layer, span):
        formats.add(layer.format)
        commit(layer, span)

    monkeypatch.setattr(QuantizedLayer, "commit", spy)
    cli(
        "generate",
        request.getfixturevalue(folder),
        "w5 w6",
        "--max-new-tokens",
        2,
        "--kv-cache",
        "int8",
    )
    assert formats == {"int8"}
