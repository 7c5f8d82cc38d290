"""`transformers serve`, on the loopback address."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.tiny import load

MESSAGES, NEW_TOKENS = [{"role": "user", "content": "w5 w9 w7"}], 6
COMMAND = [sys.executable, "-c", "from transformers.cli.transformers import main; main()"]
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@contextlib.contextmanager
def serving(folder, *flags):
    """Yields the server's address. Its log and its fused calls are left in `folder`."""
    shutil.copy(Path(__file__).with_name("spy.py"), folder / "sitecustomize.py")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            [*COMMAND, "serve", "--host", "127.0.0.1", "--port", str(port), *flags],
            env={**os.environ, "PYTHONPATH": str(folder), "FUSED_CALLS": str(folder)},
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 300
        while not is_up(address):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        yield address
    finally:
        server.terminate()
        server.wait()
        print((folder / "log").read_text())


def is_up(address):
    with contextlib.suppress(OSError), fetch(f"{address}/health"):
        return True
    return False


def answer(address, checkpoint):
    body = {"model": str(checkpoint), "messages": MESSAGES, "max_tokens": NEW_TOKENS}
    request = urllib.request.Request(
        f"{address}/v1/chat/completions",
        json.dumps({**body, "temperature": 0}).encode(),
        {"content-type": "application/json"},
    )
    with fetch(request, timeout=300) as response:
        return json.load(response)["choices"][0]["message"]["content"].strip()


@pytest.fixture(scope="module")
def expected(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = torch.tensor([tokenizer(MESSAGES[0]["content"]).input_ids])
    tokens = load(checkpoint).generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def test_the_answer_comes_from_the_fused_layers(checkpoint, expected, tmp_path):
    with serving(tmp_path) as address:
        assert answer(address, checkpoint) == expected
    assert (tmp_path / "FusedLayers").exists()
    assert "hf_quant" not in (tmp_path / "log").read_text()


def test_continuous_batching_gives_the_same_answer_and_says_what_is_not_fused(
    checkpoint, expected, tmp_path
):
    flags = ["--continuous-batching", "--cb-num-blocks", "8", "--cb-max-batch-tokens", "64"]
    with serving(tmp_path, *flags) as address:
        assert answer(address, checkpoint) == expected
    assert (tmp_path / "FusedFeedForward").exists()
    assert (tmp_path / "log").read_text().count("Continuous batching keeps its own cache") == 1
