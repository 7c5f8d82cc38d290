import pytest

from hf_quant.host import superseded_files, variant_of, weights_by_variant


@pytest.mark.parametrize(
    "name, variant",
    [
        ("model.safetensors", ""),
        ("model-00001-of-000163.safetensors", ""),
        ("model.safetensors-00001-of-00002.safetensors", ""),
        ("model.safetensors.index.json", ""),
        ("model.fp16.safetensors", "fp16"),
        ("model.v1.5-00001-of-00002.safetensors", "v1.5"),
        ("model.safetensors.index.fp16.json", "fp16"),
        ("adapter_model.safetensors", None),
        ("model_ema-00001-of-00002.safetensors", None),
        ("model.safetensors.bak", None),
        ("pytorch_model.bin", None),
    ],
)
def test_a_files_variant(name, variant):
    assert variant_of(name) == variant


def test_only_new_weights_supersede_old_ones():
    existing = ["model.safetensors", "model.fp16.safetensors", "README.md"]
    assert superseded_files(existing, ["adapter_model.safetensors", "config.json"]) == []
    assert superseded_files(existing, ["model.safetensors.index.json"]) == ["model.safetensors"]


def test_a_folders_variants_include_pickles(tmp_path):
    expected = {
        "": ["model.safetensors", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin"],
        "v1.5": ["pytorch_model.v1.5-00001-of-00002.bin", "pytorch_model.v1.5.bin"],
    }
    for name in (*expected[""], *expected["v1.5"], "training_args.bin", "adapter_model.bin"):
        (tmp_path / name).touch()
    found = weights_by_variant(tmp_path)
    assert {variant: [path.name for path in paths] for variant, paths in found.items()} == expected
