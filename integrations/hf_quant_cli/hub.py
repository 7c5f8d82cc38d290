"""A saved model's card, and pushing its folder to the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.repocard import metadata_load, metadata_save
from huggingface_hub.utils import validate_repo_id

from hf_quant.checkpoint.card import add_to_card
from hf_quant.checkpoint.output import local_folder

from .model_ref import Source

CARD = "README.md"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(source: Source, folder: Path, name: str) -> None:
    """Start a card under the source's licence, which names the source if that is on the Hub."""
    theirs = _card_metadata(source)
    metadata = {key: theirs[key] for key in INHERITED if key in theirs}
    if not Path(source.name).is_dir():  # a local path means nothing elsewhere, and may be private
        metadata |= {"base_model": source.name, "base_model_relation": "quantized"}
    metadata_save(folder / CARD, {"library_name": "transformers", "tags": ["hf_quant"], **metadata})
    add_to_card(folder, name)


def original_in_card(source: Source) -> str | None:
    metadata = _card_metadata(source)
    names = metadata.get("base_model") if metadata.get("base_model_relation") == "quantized" else []
    return names if isinstance(names, str) else next(iter(names or []), None)


def _card_metadata(source: Source) -> dict[str, Any]:
    try:
        return metadata_load(local_folder(source.name, [CARD]) / CARD) or {}
    except Exception:  # a model needs no card, nor a well-formed one
        return {}


def check_repository(repo: str) -> str:
    """Refuse, before the work is done, a push that would fail or overwrite. Gives the full id."""
    validate_repo_id(repo)
    if not get_token():
        raise ValueError("--push-to-hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    repo = repo if "/" in repo else api.get_full_repo_name(repo)
    files = api.list_repo_files(repo) if api.repo_exists(repo) else []
    if found := [name for name in files if name != ".gitattributes"]:
        raise FileExistsError(f"{repo} on the Hub is not empty: it holds {found[0]}.")
    return repo


def push(folder: Path, repo: str, private: bool) -> str:
    """Upload the folder, and return the repository's address."""
    api = HfApi()
    try:
        check_repository(repo)  # again, as the work may have taken hours
        address = api.create_repo(repo, private=private or None, exist_ok=True)
        # Creating does not change a repository that exists.
        if private and not api.repo_info(repo).private:
            raise ValueError(f"{repo} exists, and is public")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Quantize with hf_quant")
    except Exception as error:
        raise OSError(
            f"The model is saved in {folder}, but was not pushed; try `hf upload`. {error}"
        ) from error
    return str(address)
