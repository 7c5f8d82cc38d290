"""A folder is written whole or not at all."""

import os
import resource
from pathlib import Path

import pytest
import torch

from hf_quant.checkpoint.folder import new_folder
from hf_quant.checkpoint.shards import write_tensors


def tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def fill(out):
    with new_folder(out) as folder:
        (folder / "config.json").write_text("{}")
        write_tensors(folder, [("a", torch.ones(3))])


def test_missing_parents_appear_only_on_success(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "a/b/out") as folder:
        (folder / "half").write_text("")
        raise KeyboardInterrupt
    assert tree(tmp_path) == []
    fill(tmp_path / "a/b/out")
    assert tree(tmp_path / "a/b") == ["out", "out/config.json", "out/model.safetensors"]
    assert os.listdir(tmp_path) == ["a"]


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    """As a mount point and a shell's working folder need."""
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    with pytest.raises(ZeroDivisionError), new_folder(".") as folder:
        (folder / "half").write_text(str(1 / 0))
    assert tree(tmp_path) == []
    fill(".")
    assert tree(Path()) == ["config.json", "model.safetensors"]
    assert tmp_path.stat().st_ino == inode


def test_an_interrupted_move_is_undone(tmp_path, monkeypatch):
    rename = Path.rename

    def interrupted(path, target):
        if path.name == "config.json":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path)
    assert tree(tmp_path) == []


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(tmp_path, exists):
    if exists:
        (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    fill(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert tree(tmp_path / "real") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("out", "message"),
    [("", "not empty: it holds mine"), ("mine", "not a folder"), ("mine/out", "not a folder")],
)
def test_nothing_is_overwritten(tmp_path, out, message):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(FileExistsError, match=message):
        fill(tmp_path / out)
    assert tree(tmp_path) == ["mine"] and (tmp_path / "mine").read_text() == "kept"


def test_a_folder_that_fills_meanwhile_is_kept_and_so_is_the_result(tmp_path):
    with pytest.raises(FileExistsError) as caught, new_folder(tmp_path / "out") as folder:
        (folder / "config.json").write_text("late")
        fill(tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == "{}"
    (kept,) = tmp_path.glob("out-*")
    assert (kept / "config.json").read_text() == "late"
    assert f"The result is in {kept}" in str(caught.value)


def test_what_the_system_leaves_in_a_folder_does_not_fill_it(tmp_path):
    (tmp_path / "lost+found").mkdir()
    with new_folder(tmp_path) as folder:
        (folder / "config.json").write_text("{}")
        (tmp_path / ".DS_Store").write_text("someone looked")
    assert tree(tmp_path) == [".DS_Store", "config.json", "lost+found"]


def test_modes_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        fill(tmp_path / "out")
    finally:
        os.umask(before)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "out/model.safetensors").stat().st_mode & 0o777 == 0o640


def test_a_failed_write_is_an_os_error_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"), new_folder(tmp_path / "out") as folder:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write_tensors(folder, [("a", torch.ones(1 << 16))])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tree(tmp_path) == []
