"""Where a model's files are: in a folder, or at one commit of a repository on the Hub."""

import glob
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from .files import CONFIG, Location, name_matches


class ModelRef:
    """A folder or a Hub id, with the names of its files. All names are relative to `folder`.

    A branch is resolved to a commit once, so that a push in the middle of a run cannot mix two
    versions of a model. If the Hub does not answer, the model is the files that are cached.

    Attributes:
        name: The folder, with any subfolder, or the repository's id.
        folder: Where the files are, or will be when they have been fetched.
        commit: The commit that is read. None for a folder.
        subfolder: The model's place in the repository. Empty for a folder.
        hub_error: Why only the cache is read. None if the Hub answered, or for a folder.
    """

    def __init__(
        self, location: Location, revision: str | None = None, subfolder: str | None = None
    ) -> None:
        self.name, self.subfolder = os.path.expanduser(location), _tidy_subfolder(subfolder)
        self.commit: str | None = None
        self.hub_error: str | None = None
        self._on_hub: list[str] | None = None
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{location} is a file. Give the model's folder.")
        if os.path.isdir(self.name):
            self._open_folder(revision)
        else:
            self._open_repository(revision)

    def _open_folder(self, revision: str | None) -> None:
        if revision is not None:
            raise ValueError(f"{self.name} is a folder. Only a model on the Hub has a revision.")
        if self.subfolder:
            self.name, self.subfolder = os.path.join(self.name, self.subfolder), ""
        self.folder = Path(self.name)
        if not self.folder.is_dir():
            raise FileNotFoundError(f"There is no folder {self.name!r}.")

    def _open_repository(self, revision: str | None) -> None:
        try:
            snapshot = self._download([CONFIG], revision)
        except errors.HFValidationError:
            raise FileNotFoundError(f"There is no folder {self.name!r}.") from None
        except errors.GatedRepoError:
            raise
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {revision!r}.") from error
        except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model that can be fetched from the Hub: "
                f"{error}"
            ) from error
        self.commit, self.folder = snapshot.name, snapshot / self.subfolder
        try:
            names = huggingface_hub.list_repo_files(self.name, revision=self.commit)
        except Exception as error:  # Each release of the Hub's client has its own network errors.
            self.hub_error = str(error) or type(error).__name__
            return
        prefix = self.in_repository("")
        self._on_hub = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def loading_options(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained(self.name)` reads these same files."""
        if self.commit is None:
            return {}
        is_offline = self.hub_error is not None
        return {
            "revision": self.commit,
            "subfolder": self.subfolder,
            "local_files_only": is_offline,
        }

    def in_repository(self, name: str) -> str:
        """A file's path from the top of the repository."""
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file() if self._on_hub is None else name in self._on_hub

    def list_files(self, folders: Collection[str] = ()) -> list[str]:
        """The files at the top, and all those within the top's folders that match a pattern."""
        names = self._on_hub
        if names is None:
            paths = list(self.folder.glob("*"))
            entered = [path for path in paths if name_matches(path.name, folders)]
            paths += [path for folder in entered for path in folder.rglob("*")]
            names = [path.relative_to(self.folder).as_posix() for path in paths if path.is_file()]
        return sorted(
            name for name in names if "/" not in name or name_matches(name.split("/")[0], folders)
        )

    def fetch(self, names: Collection[str]) -> list[Path]:
        """The paths of these files, after downloading any that are not cached."""
        if absent := [name for name in names if not self.has(name)]:
            raise self.lacks(absent[0])
        if wanted := [name for name in names if not (self.folder / name).is_file()]:
            try:
                self._download(wanted, self.commit)
            except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
                cause = error.__cause__ or error
                raise OSError(f"Cannot fetch {wanted[0]} of {self}: {cause}") from error
        return [self.folder / name for name in names]

    def find(self, name: str) -> Path | None:
        """The path of a file that a model need not have."""
        return self.fetch([name])[0] if self.has(name) else None

    def lacks(self, what: str) -> FileNotFoundError:
        """The error for a missing file, which says so if the Hub may still have it."""
        where = f" in the cache, and the Hub cannot be reached: {self.hub_error}"
        return FileNotFoundError(f"{self} has no {what}{where if self.hub_error else '.'}")

    def _download(self, names: Collection[str], revision: str | None) -> Path:
        patterns = [glob.escape(self.in_repository(name)) for name in names]
        return Path(
            huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns)
        )


def _tidy_subfolder(subfolder: str | None) -> str:
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"The subfolder must lie within the model, and {subfolder!r} does not.")
    return "/".join(path.parts)
