"""Pushing a saved model to the Hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id


def prepare_push(repo: str, private: bool, card: Path) -> str:
    """Before the work is done, refuse a push that would fail or overwrite. Returns the full id.

    The repository is created here, as nothing else shows that the token may do so.
    """
    validate_repo_id(repo)
    if not get_token():
        raise ValueError("--push-to-hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    user = api.whoami()
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError("--push-to-hub needs a token that may write. This one only reads.")
    repo = repo if "/" in repo else f"{user['name']}/{repo}"
    _check_card(api, card)
    _open_repository(api, repo, private)
    return repo


def push(folder: Path, repo: str, private: bool) -> str:
    """Upload the folder, and return the repository's address."""
    api = HfApi()
    try:
        address = _open_repository(api, repo, private)  # It may have changed during the work.
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Quantize with hf_quant")
    except Exception as error:
        raise OSError(
            f"The model is saved in {folder}, but was not pushed; try `hf upload`. {error}"
        ) from error
    return address


def _check_card(api: HfApi, card: Path) -> None:
    """The Hub refuses a whole upload if it does not know the card's licence or language."""
    # `ModelCard.validate` makes this request too, but in some releases it ignores HF_ENDPOINT.
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": card.read_text(encoding="utf-8"), "repoType": "model"},
        headers=build_hf_headers(),
    )
    if response.status_code == 400:
        raise ValueError(
            "The Hub would refuse the metadata that the card takes from the model's README.md: "
            f"{response.text} Correct that, or save without --push-to-hub and edit the new card."
        )
    hf_raise_for_status(response)


def _open_repository(api: HfApi, repo: str, private: bool) -> str:
    """Create the repository unless an empty one exists, and return its address."""
    files = api.list_repo_files(repo) if api.repo_exists(repo) else []
    if found := [name for name in files if name != ".gitattributes"]:
        raise FileExistsError(f"{repo} on the Hub is not empty: it holds {found[0]}.")
    address = api.create_repo(repo, private=private or None, exist_ok=True)
    if private and not api.repo_info(repo).private:  # Creating does not change one that exists.
        raise ValueError(f"{repo} exists, and is public. Choose another, or leave out --private.")
    return str(address)
