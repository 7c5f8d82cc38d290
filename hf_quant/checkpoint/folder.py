"""Writing a new folder whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from .files import CONFIG, Location, name_matches

# File systems and file browsers leave these in a folder that its owner would call empty.
LITTER = ("lost+found", ".DS_Store", "._*", "Thumbs.db", "desktop.ini")


@contextlib.contextmanager
def new_folder(out: Location) -> Iterator[Path]:
    """Yield a staging folder, whose files become `out` if the block raises nothing.

    `out` must be absent or an empty folder; anything else raises `FileExistsError` at once. If
    `out` can no longer take the files when the block ends, they are kept and the error says where.
    """
    target = resolve_folder(out)
    _require_empty(target, out)
    with staging_folder(out) as staging:
        yield staging
        try:
            _require_empty(target, out, but=staging)
            if target.exists():
                _move_contents(staging, target)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                staging.rename(target)
        except OSError as error:
            kept = staging.rename(staging.with_name(f"{target.name}-{uuid.uuid4().hex[:8]}"))
            raise type(error)(f"The result is in {kept}, and not in {out}: {error}") from error


def resolve_folder(out: Location) -> Path:
    """The absolute path of `out`, with `~` and links followed."""
    if not os.fspath(out):
        raise ValueError("The output folder's name is empty.")
    return Path(os.path.realpath(os.path.expanduser(out)))


@contextlib.contextmanager
def staging_folder(out: Location) -> Iterator[Path]:
    """Yield a new hidden folder on the same disk as `out`, and remove it afterwards.

    Its files can reach `out` by a rename, which needs no space and cannot be half done.
    """
    target = resolve_folder(out)
    # This is the target itself if that exists, as it may be a mount point.
    home = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not home.is_dir():
        raise FileExistsError(f"Cannot write to {out}: {home} exists, and is not a folder.")
    staging = home / f".hf-quant-unfinished-{uuid.uuid4().hex[:8]}"
    try:
        try:
            staging.mkdir()
        except OSError as error:
            raise type(error)(f"Cannot write to {out}: {error.strerror} in {home}.") from None
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _require_empty(target: Path, out: Location, but: Path | None = None) -> None:
    paths = sorted(target.iterdir()) if target.is_dir() else []
    if found := [path for path in paths if path != but and not name_matches(path.name, LITTER)]:
        raise FileExistsError(
            f"{out} is not empty: it holds {found[0].name}. Choose a new or an empty folder."
        )


def _move_contents(staging: Path, target: Path) -> None:
    # The config goes last: without it, nothing takes the folder for a model.
    names = sorted(os.listdir(staging), key=CONFIG.__eq__)
    try:
        for name in names:
            (staging / name).rename(target / name)
    except BaseException:
        for name in set(names) - set(os.listdir(staging)):
            (target / name).rename(staging / name)
        raise
