"""Folders. tests/cli/test_hub.py has models on the Hub, which need a process of their own."""

import pytest

from hf_quant.checkpoint.model_ref import ModelRef


def test_a_subfolder_is_the_model(tmp_path):
    for name in ("top.json", "a/b/config.json", "a/b/kept/deep/x", "a/b/other/y"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    ref = ModelRef(tmp_path, subfolder="./a/b/")
    assert ref.list_files() == ["config.json"]
    assert ref.list_files(["k*"]) == ["config.json", "kept/deep/x"]
    assert ref.find("config.json") == tmp_path / "a/b/config.json" and not ref.find("top.json")
    assert (ref.name, ref.loading_options) == (str(tmp_path / "a/b"), {})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"revision": "main"}, ValueError, "Only a model on the Hub has a revision"),
        ({"subfolder": "absent"}, FileNotFoundError, "no folder .*absent"),
        ({"subfolder": "../other"}, ValueError, "must lie within"),
    ],
)
def test_refusals(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        ModelRef(tmp_path, **options)
