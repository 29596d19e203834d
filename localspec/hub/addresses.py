"""hf.co/OWNER/REPO[:TYPE], and the addresses of the hub's pages and files, as names of models."""

import re
from urllib.parse import parse_qs, unquote

from localspec.errors import LocalspecError
from localspec.hub.sources import DEFAULT_TYPE, HubGguf, Repo, is_gguf_name, is_repo_id

HUB_HOSTS = ("hf.co", "huggingface.co")

_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.IGNORECASE)
_INSIDE = re.compile(r"(?:tree|blob|resolve|raw)/(refs/(?:pr|convert)/[^/]+|[^/]+)(?:/(.*))?")
_REVISION = re.compile(r"\w[\w.+-]*(?:/\w[\w.+-]*)*")
_NOT_OWNERS = ("datasets", "spaces", "collections", "models")


def parse_address(text: str) -> tuple[str, HubGguf]:
    """The name to show, which names the same model, and its source."""
    if not (address := _ADDRESS.fullmatch(text.strip())):
        raise LocalspecError(f"{text} is not on the Hugging Face Hub. Download the file, and name its path.")
    path, _, wanted = address[1].rstrip("/").partition(":")
    owner, name, rest = [*path.split("/", 2), "", ""][:3]
    repo_id, inside = f"{owner}/{name}".removesuffix(".git"), _INSIDE.fullmatch(rest)
    revision = unquote(inside[1]) if inside else "main"
    if not is_repo_id(repo_id) or owner in _NOT_OWNERS or (rest and not inside) or not _REVISION.fullmatch(revision):
        raise LocalspecError(
            f"{text} names no model. Write hf.co/OWNER/REPO:TYPE, or a repository's or file's address."
        )
    if shown := parse_qs(address[2] or "").get("show_file_info"):
        wanted = _gguf(shown[0], repo_id)
    elif inside and inside[2]:
        file = unquote(inside[2])
        # A repository's folders are named for the weight types of the split models in them.
        wanted = file.rpartition("/")[2] if rest.startswith("tree/") else _gguf(file, repo_id)
    else:
        wanted = DEFAULT_TYPE if wanted.lower() == "latest" else unquote(wanted)
    if revision != "main" or re.search(r"[?#%]|/$|\s$", wanted):  # which the short form cannot hold
        return text.strip(), HubGguf(Repo(repo_id, revision), wanted)
    return f"hf.co/{repo_id}:{wanted}".removesuffix(":"), HubGguf(Repo(repo_id), wanted)


def _gguf(file: str, repo_id: str) -> str:
    if not is_gguf_name(file):
        raise LocalspecError(f"{file} is not a GGUF file. Name one that is, or the repository, as hf.co/{repo_id}.")
    return file
