"""A save over a checkpoint leaves the new model, or raises and leaves the folder as it was."""

import copy
import itertools
import json
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

from hf_quant import CheckpointError
from hf_quant.host import HostError
from support.tiny import load, logits, packed_entries, quantized, saved, tiny_model, unfused

WHOLE, FEW, MANY = "1GB", "150KB", "60KB"
OWN_FILES = {"notes.txt": b"mine", "model-card.safetensors": b"mine too", "sub/config.json": b"{}"}
OFFLOADED = {
    **dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu"),
    "model.rotary_emb": "cpu",
    "model.layers.1": "disk",
}


@pytest.fixture(scope="module")
def old():
    return quantized(tiny_model(), "int4", method="nearest")


@pytest.fixture(scope="module")
def new():
    return quantized(tiny_model(), "int8", method="nearest")


def contents(folder):
    """Every file's bytes, and None for every folder, so that what is left behind shows too."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def assert_holds(folder, model, **options):
    loaded = load(folder, **options)
    assert packed_entries(loaded).keys() == packed_entries(model).keys()
    assert torch.equal(logits(loaded), logits(model))


def fill(folder, kind, old):
    if kind == "bin":
        model = tiny_model()
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif kind == "stale index":
        (saved(old, folder) / "model.safetensors.index.json").write_text("{")
    else:
        which, size = kind.split()
        saved(old if which == "packed" else tiny_model(), folder, max_shard_size=size)


@pytest.mark.parametrize("size", [WHOLE, FEW])
@pytest.mark.parametrize(
    "kind",
    [
        *(f"{which} {size}" for which in ("float", "packed") for size in (WHOLE, FEW, MANY)),
        *("bin", "stale index"),
    ],
)
def test_the_new_checkpoint_replaces_the_old_and_nothing_else(kind, size, old, new, tmp_path):
    folder = tmp_path / "used"
    fill(folder, kind, old)
    (folder / "sub").mkdir()
    for name, data in OWN_FILES.items():
        (folder / name).write_bytes(data)
    found = contents(saved(new, folder, max_shard_size=size))
    assert bool(found.pop("pytorch_model.bin", None)) == (kind == "bin")
    fresh = contents(saved(new, tmp_path / "fresh", max_shard_size=size))
    assert ("model.safetensors" in fresh) == (size == WHOLE)
    assert found == {**fresh, **OWN_FILES, "sub": None}
    assert_holds(folder, new)


def test_a_float_model_replaces_a_packed_checkpoint(old, tmp_path):
    model = load(saved(old, tmp_path)).dequantize()
    assert_holds(saved(model, tmp_path, max_shard_size=FEW), model)


def test_an_adapter_that_would_be_applied_is_kept_with_a_warning(new, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="also holds an adapter"):
        new.save_pretrained(tmp_path)
    assert {"adapter_config.json", "model.safetensors"} <= contents(tmp_path).keys()


def test_a_config_that_named_its_weights_file_does_not_keep_doing_so(tmp_path):
    source = tiny_model()
    (saved(source, tmp_path) / "model.safetensors").rename(tmp_path / "own.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path, "int4")
    assert_holds(saved(model, tmp_path), model)


def test_variants_stay_loadable(old, new, tmp_path):
    saved(old, tmp_path)
    saved(old, tmp_path, variant="a.b")
    saved(old, tmp_path, variant="a.b", max_shard_size=FEW)
    assert not (tmp_path / "model.a.b.safetensors").exists()
    assert_holds(tmp_path, old)
    assert_holds(tmp_path, old, variant="a.b")
    before = contents(tmp_path)
    for variant in (None, "other"):
        with pytest.raises(FileExistsError, match=r"another variant, model\.a\.b-"):
            new.save_pretrained(tmp_path, variant=variant)
    assert contents(tmp_path) == before


def test_a_pickled_variant_stays_loadable(new, tmp_path):
    fill(tmp_path, "bin", None)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"another variant, pytorch_model\.bin"):
        new.save_pretrained(tmp_path, variant="int8")
    assert contents(tmp_path) == before


def with_wrapped_mlp(model, wrap):
    model = copy.deepcopy(model)
    model.model.layers[0].mlp = wrap(model.model.layers[0].mlp)
    return model


@pytest.mark.parametrize("kind", [f"packed {WHOLE}", f"float {FEW}", "bin"])
def test_what_would_not_load_replaces_no_checkpoint(kind, old, new, tmp_path):
    fill(tmp_path, kind, old)
    before = contents(tmp_path)
    no_norm = {key: each for key, each in new.state_dict().items() if key != "model.norm.weight"}
    adapted = get_peft_model(copy.deepcopy(new), LoraConfig()).get_base_model()
    for model, state, fault in [
        (new, {}, "state_dict lacks"),
        (new, no_norm, r"state_dict lacks model\.norm\.weight"),
        (new, tiny_model().state_dict(), r"state_dict lacks .*q_proj\.qweight"),
        (new, {**new.state_dict(), **old.state_dict()}, "another format"),
        (with_wrapped_mlp(new, torch.compile), None, r"mlp\._orig_mod\..* lies in a wrapper"),
        (adapted, None, r"q_proj\.base_layer\..* lies in a wrapper"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be loaded: .*{fault}"):
            model.save_pretrained(tmp_path, state_dict=state)
        assert contents(tmp_path) == before


def test_a_few_tensors_may_be_saved_over_their_like(new, tmp_path):
    for value in (1.0, 2.0):
        new.save_pretrained(tmp_path, state_dict={"model.norm.weight": torch.full((128,), value)})
        assert (load_file(tmp_path / "model.safetensors")["model.norm.weight"] == value).all()


def test_the_tensors_of_a_saved_file_may_replace_a_checkpoint(old, tmp_path):
    """A file holds each tied weight once, and has markers."""
    model = quantized(tiny_model(tie_word_embeddings=True), embeddings="int8")
    state = load_file(saved(model, tmp_path / "first") / "model.safetensors")
    assert_holds(saved(model, saved(old, tmp_path / "used"), state_dict=state), model)


def test_a_model_with_activation_checkpointing_saves(old, new, tmp_path):
    assert_holds(saved(with_wrapped_mlp(new, checkpoint_wrapper), saved(old, tmp_path)), new)


@pytest.mark.parametrize(
    "raised, seen",
    [(SafetensorError("No space left"), OSError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_while_writing_changes_nothing(raised, seen, old, new, tmp_path, monkeypatch):
    before, calls = contents(saved(old, tmp_path, max_shard_size=MANY)), itertools.count()
    write = transformers.modeling_utils.safe_save_file

    def failing(*arguments, **options):
        write(*arguments, **options)
        if next(calls):
            raise raised

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", failing)
    with pytest.raises(seen):
        new.save_pretrained(tmp_path, max_shard_size=FEW)
    assert contents(tmp_path) == before


def fail_rename(monkeypatch, numbers, fault, after=False):
    """Call `fault` before or after each rename whose number is in `numbers`."""
    calls = itertools.count()

    def replace(source, destination):
        is_chosen = next(calls) in numbers
        if is_chosen and not after:
            fault()
        os.rename(source, destination)
        if is_chosen and after:
            fault()

    monkeypatch.setattr(os, "replace", replace)


def no_space():
    raise OSError("No space left")


@pytest.mark.parametrize("after", [False, True])
def test_a_failure_at_any_rename_changes_nothing(after, old, new, tmp_path, monkeypatch):
    before = contents(saved(old, tmp_path, max_shard_size=FEW))
    for number in range(len(before) + 3):  # The old files leave, and three new ones come.
        fail_rename(monkeypatch, [number], no_space, after)
        with pytest.raises(OSError, match="No space left"):
            new.save_pretrained(tmp_path)
        assert contents(tmp_path) == before
    fail_rename(monkeypatch, [len(before) + 3], no_space, after)
    assert_holds(saved(new, tmp_path), new)


def test_files_that_cannot_be_put_back_are_kept(old, new, tmp_path, monkeypatch):
    before = contents(saved(old, tmp_path))
    fail_rename(monkeypatch, range(len(before), 99), no_space)
    with pytest.raises(OSError, match="They are in") as caught:
        new.save_pretrained(tmp_path)
    assert contents(Path(str(caught.value).partition("They are in ")[2][:-1])) == before


def test_ctrl_c_waits_for_the_renames(old, new, tmp_path, monkeypatch):
    names = contents(saved(old, tmp_path)).keys()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    fail_rename(monkeypatch, range(99), lambda: signal.raise_signal(signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            new.save_pretrained(tmp_path)
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert contents(tmp_path).keys() == names
    assert_holds(tmp_path, new)


def test_another_thread_can_save(old, new, tmp_path):
    thread = threading.Thread(target=new.save_pretrained, args=[saved(old, tmp_path)])
    thread.start()
    thread.join()
    assert_holds(tmp_path, new)


def test_links_are_replaced_and_not_followed(old, new, tmp_path):
    """The Hub's cache holds a model as links to files that other revisions share."""
    before, links = contents(saved(old, tmp_path / "blobs")), tmp_path / "links"
    links.mkdir()
    for name in before:
        (links / name).symlink_to(tmp_path / "blobs" / name)
    assert_holds(saved(new, links), new)
    assert contents(tmp_path / "blobs") == before


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("size", [WHOLE, FEW])
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_offloaded_model_keeps_the_files_that_it_reads(is_packed, size, old, tmp_path):
    source = saved(old if is_packed else tiny_model(), tmp_path / "source", max_shard_size=size)
    config = None if is_packed else "int8"
    model = load(source, config, device_map=OFFLOADED, offload_folder=tmp_path / "offload")
    before, expected = contents(source), logits(unfused(model))
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(ValueError, match=r"offloaded weights are read from .*another folder"):
        model.save_pretrained(tmp_path / "link")
    assert contents(source) == before
    assert torch.equal(logits(unfused(load(saved(model, tmp_path / "other")))), expected)


def test_a_model_in_memory_saves_over_its_source(tmp_path):
    model = load(saved(tiny_model(), tmp_path, max_shard_size=FEW), "int4")
    expected = logits(model)
    assert_holds(saved(model, tmp_path), model)
    assert torch.equal(logits(model), expected)


def test_only_the_main_process_writes(old, new, tmp_path):
    before = contents(saved(old, tmp_path))
    new.save_pretrained(tmp_path, False)
    assert contents(tmp_path) == before


def test_a_state_dict_is_saved_however_it_is_passed(new, tmp_path):
    state = {**new.state_dict(), "model.norm.weight": torch.full((128,), 3.0)}
    new.save_pretrained(tmp_path / "a", True, state)
    new.save_pretrained(save_directory=tmp_path / "b", state_dict=state)
    assert all((load(tmp_path / each).model.norm.weight == 3).all() for each in "ab")


def test_distributed_checkpoints_are_refused(new, tmp_path):
    with pytest.raises(ValueError, match=r"hf_quant cannot be saved with distributed_checkpoint"):
        new.save_pretrained(tmp_path, distributed_checkpoint=True)
    assert not contents(tmp_path)


@pytest.mark.skipif(
    not hasattr(transformers.modeling_utils, "get_distributed_checkpoint_dir"),
    reason="This Transformers reads no distributed checkpoints.",
)
def test_a_folder_with_a_distributed_checkpoint_is_refused(new, tmp_path):
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").touch()
    with pytest.raises(FileExistsError, match="holds a distributed checkpoint"):
        new.save_pretrained(tmp_path)


def test_a_save_that_goes_around_the_wrapper_is_refused(old, new, tmp_path):
    before = contents(saved(old, tmp_path))
    with pytest.raises(RuntimeError, match="went around hf_quant"):
        type(new).save_pretrained.__wrapped__(new, tmp_path)
    assert contents(tmp_path) == before


def test_a_save_that_did_not_ask_the_quantizer_is_dropped(new, tmp_path, monkeypatch):
    monkeypatch.setattr(new.hf_quantizer, "get_state_dict_and_metadata", lambda _: (None, {}))
    with pytest.raises(HostError, match="did not call get_state_dict_and_metadata"):
        new.save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_float_files_under_a_packed_config_are_named_as_such(old, tmp_path):
    model = AutoModelForCausalLM.from_config(load(saved(old, tmp_path)).config)
    type(model).save_pretrained.__wrapped__(model, tmp_path)  # No quantized model has appeared.
    with pytest.raises(CheckpointError, match=r"files hold float ones.*remove quantization_config"):
        load(tmp_path)
