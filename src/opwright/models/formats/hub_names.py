"""The ways in which people write the name of a model on the Hugging Face hub."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from opwright.errors import ModelError

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_SITE = r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/)"
_SCHEME = "hf://"
#: A pull request's revision has slashes. In a path, any other revision has them escaped.
_REVISION_IN_PATH = r"(?P<revision>refs/pr/\d+|[^/:?#]+)"
_FORMS = (
    rf"{_SITE}{_REPO}(?:/(?:tree|blob|resolve)/{_REVISION_IN_PATH}(?:/(?P<selector>[^?#]+?))?)?/?(?:[?#].*)?",
    rf"{_SCHEME}{_REPO}(?:@{_REVISION_IN_PATH})?/(?P<selector>.+)",
    rf"(?:{_SITE}|{_SCHEME})?{_REPO}:(?P<selector>.+)@(?P<revision>[^:]+)(?<!\.gguf)(?<!\.onnx)",
    rf"(?:{_SITE}|{_SCHEME})?{_REPO}(?:@(?P<revision>[^:]+))?(?::(?P<selector>.+))?",
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".onnx")


class HubName(NamedTuple):
    repo: str
    #: A branch, a tag or a commit. None is the main branch.
    revision: str | None
    #: A file of the repository, or a quantisation such as "Q4_K_M".
    selector: str | None


def parse_hub_name(text: str) -> HubName | None:
    """None for what can only be a path, such as `models/llama.gguf`."""
    match = next(filter(None, (re.fullmatch(form, text, re.ASCII) for form in _FORMS)), None)
    if not match or (text == match["repo"] and text.endswith(_FILE_SUFFIXES)):
        return None
    repo, revision, selector = match.group("repo", "revision", "selector")
    if not text.startswith(repo):  # an address
        revision = revision and unquote(revision)
        selector = selector and unquote(selector)
    if revision and _leaves_its_folder(revision):
        raise ModelError(f"{revision!r} in {text!r} must name a branch, a tag or a commit")
    if selector and _leaves_its_folder(selector):
        raise ModelError(f"{selector!r} after '{repo}:' must name a file in that repository")
    return HubName(repo, revision, None if selector == "latest" else selector)  # Ollama's word for the default


def _leaves_its_folder(path: str) -> bool:
    """Revisions and files become paths in the cache."""
    return any(step in ("", ".", "..") or ":" in step for step in re.split(r"[/\\]", path))
