"""Turn what a user calls a model into a local GGUF file, safetensors folder or ONNX file."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from opwright.errors import ArgumentTypeError, Error, ModelError, warn
from opwright.models.formats.gguf import part_names
from opwright.models.formats.safetensors import INDEX, SINGLE, read_index

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<file>.+))?", re.ASCII)
_TIMEOUT_S = 15
#: For a model that can load from the cache if the hub does not answer.
_CACHED_TIMEOUT_S = 3


def locate(
    model: str | os.PathLike[str],
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    check_config: Callable[[Path], object] | None = None,
    rare: Sequence[str] = (),
) -> Path:
    """Find a model given as a path, as `owner/repo` or as `owner/repo:file.gguf`, and download it if need be.

    From a safetensors repository this fetches config.json, the weights, and the `required`, `optional` and `rare`
    files. `check_config` may refuse config.json before the weights are fetched. Once every file is either cached or
    known not to exist, no request is made. A cached model loads even if that request fails, with a warning unless
    only `rare` files are unknown, which most models do not have.
    """
    if not isinstance(model, str | os.PathLike):
        raise ArgumentTypeError(f"model must be a path or a hub id, not {model!r}")
    name = os.fspath(model)
    if os.path.exists(path := os.path.expanduser(name)):
        return _local(Path(path))
    match = _HUB_NAME.fullmatch(name) if isinstance(model, str) else None
    if not match or (not match["file"] and name.endswith((".gguf", ".safetensors"))):
        raise ModelError(f"model {name!r} does not exist; give a file, a folder, owner/repo or owner/repo:file.gguf")
    with _hub_errors(name):
        if match["file"]:
            return _fetch_gguf(match["repo"], match["file"])
        if folder := _cached_folder(name, required):
            _complete(name, folder, optional, rare)
            return folder
        return _fetch_folder(name, required, [*optional, *rare], check_config)


def locate_config(model: str | os.PathLike[str]) -> Path | None:
    """The config.json of a safetensors model, with nothing else downloaded. None for what has none, such as GGUF."""
    match = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if match and not os.path.exists(name := match[0]):
        if match["file"]:
            return None
        if not name.endswith((".gguf", ".safetensors")):
            with _hub_errors(name):
                return _cached(name, CONFIG) or (_download(name, CONFIG) if CONFIG in _list_files(name) else None)
    path = locate(model)
    config = (path.parent if path.suffix == ".safetensors" and not path.is_dir() else path) / CONFIG
    return config if os.path.exists(config) else None


def locate_onnx(model: str) -> Path:
    """Find an ONNX file given as a path, as `owner/repo:file.onnx`, or as `owner/repo` if that has only one.

    Files whose names extend the model's are fetched with it, such as its external data in `model.onnx_data`.
    """
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(path)
    match = _HUB_NAME.fullmatch(model)
    if not match or (not match["file"] and model.endswith(".onnx")):
        raise ModelError(f"model {model!r} does not exist; give a file, owner/repo or owner/repo:file.onnx")
    repo, name = match["repo"], match["file"]
    if name:
        _require_inside(repo, name, ".onnx")
    with _hub_errors(model):
        if name and (cached := _cached(repo, name)):
            return cached
        files = sorted(_list_files(repo))
        choices = [file for file in files if file.endswith(".onnx")]
        name = name or (choices[0] if len(choices) == 1 else None)
        if name not in choices:
            raise ModelError(f"name one of the ONNX files of {repo}, after a colon: {', '.join(choices) or 'none'}")
        for file in files:
            if file.startswith(name) and file != name:
                _download(repo, file)
        return _download(repo, name)  # last, so that a cached model is whole


def _require_inside(repo: str, name: str, suffix: str) -> None:
    if not name.endswith(suffix) or any(step in ("", "..") for step in re.split(r"[/\\]", name)):
        raise ModelError(f"{name!r} after '{repo}:' must name a {suffix} file in that repository")


def _local(path: Path) -> Path:
    if not path.is_dir():
        is_shard = path.suffix == ".safetensors" and path.with_name(INDEX).exists()
        return path.parent if is_shard or path.name in (SINGLE, INDEX, CONFIG) else path
    if (path / SINGLE).exists() or (path / INDEX).exists():
        return path
    choices = _gguf_choices(file.name for file in path.glob("*.gguf"))
    if len(choices) > 1:
        raise ModelError(f"{path} holds several models; name one of {', '.join(choices)}")
    return path / choices[0] if choices else path


def _gguf_choices(names: Iterable[str]) -> list[str]:
    return sorted({part_names(name)[0] for name in names if name.endswith(".gguf")})


def _cached(repo: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo, name)
    return Path(path) if isinstance(path, str) else None


def _download(repo: str, name: str, commit: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name, revision=commit, etag_timeout=_TIMEOUT_S))


def _list_files(repo: str, commit: str | None = None, timeout: float = _TIMEOUT_S) -> set[str]:
    from huggingface_hub import model_info

    return {file.rfilename for file in model_info(repo, revision=commit, timeout=timeout).siblings or ()}


def _fetch_gguf(repo: str, name: str) -> Path:
    _require_inside(repo, name, ".gguf")
    parts = part_names(name)
    if (first := _cached(repo, parts[0])) and all(_cached(repo, part) for part in parts[1:]):
        return first
    files = _list_files(repo)
    for part in parts:
        if part not in files:
            raise ModelError(
                f"{repo} has no file {part!r}; its GGUF files: {', '.join(_gguf_choices(files)) or 'none'}"
            )
    paths = [_download(repo, part) for part in parts]
    return paths[0]


def _cached_folder(repo: str, required: Sequence[str]) -> Path | None:
    config = _cached(repo, CONFIG)
    if config is None:
        return None
    folder = config.parent
    sharded = not (folder / SINGLE).exists() and (folder / INDEX).exists()
    weights = set(read_index(folder / INDEX).values()) if sharded else {SINGLE}
    return folder if all((folder / name).exists() for name in (*required, *weights)) else None


def _complete(repo: str, snapshot: Path, optional: Sequence[str], rare: Sequence[str]) -> None:
    """Fetch the optional files that whoever filled the cache never asked for, from the commit of its weights."""
    from huggingface_hub import constants

    def unknown(names: Sequence[str]) -> list[str]:
        return [name for name in names if not (snapshot / name).exists() and not _absence(snapshot, name).exists()]

    wanted = unknown([*optional, *rare])
    if not wanted or constants.HF_HUB_OFFLINE:
        return
    files: set[str] = set()
    try:
        files = _list_files(repo, snapshot.name, _CACHED_TIMEOUT_S)
        _fetch_optional(repo, snapshot, wanted, files, snapshot.name)
    except Exception as error:  # as in `_hub_errors`; also a gated model with no token, or a read-only cache
        if missed := unknown([name for name in wanted if name in files] if files else optional):
            message = f"{repo}: loading without {', '.join(missed)}, as fetching failed: {_cause(error)}"
            warn(message)


def _absence(snapshot: Path, name: str) -> Path:
    """The empty file with which the hub's cache records that a commit has no file of this name."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def _fetch_optional(repo: str, snapshot: Path, names: Sequence[str], files: set[str], commit: str | None) -> None:
    for name in names:
        if name in files:
            _download(repo, name, commit)
        else:
            with suppress(OSError):  # the cache may be read-only
                _absence(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
                _absence(snapshot, name).touch()


def _fetch_folder(
    repo: str, required: Sequence[str], optional: Sequence[str], check_config: Callable[[Path], object] | None
) -> Path:
    files = _list_files(repo)
    if not files & {SINGLE, INDEX}:
        if choices := _gguf_choices(files):
            raise ModelError(f"{repo} holds GGUF files; name one, as in {repo}:{choices[0]}, from {', '.join(choices)}")
        raise ModelError(f"{repo} has no {SINGLE}; pickled weights (.bin, .pt) are never loaded")
    if CONFIG not in files:
        raise ModelError(f"{repo} has no {CONFIG}")
    config = _download(repo, CONFIG)
    if check_config:
        check_config(config)
    if missing := [name for name in required if name not in files]:
        raise ModelError(f"{repo} has no {missing[0]}")
    _fetch_optional(repo, config.parent, optional, files, None)
    for name in required:
        _download(repo, name)
    for name in [SINGLE] if SINGLE in files else sorted(set(read_index(_download(repo, INDEX)).values())):
        _download(repo, name)
    return config.parent


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(f"model {name!r} is gated: accept its terms on the hub, then set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"model {name!r} is neither a local path nor on the hub; if private, set HF_TOKEN") from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"model {name!r} is not in the cache, and HF_HUB_OFFLINE forbids a download") from error
    except Exception as error:  # the client lets through the errors of whichever HTTP library it is built on
        raise ModelError(
            f"model {name!r} is neither a local path nor cached, and downloading failed: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered {status}"
    return str(error).strip().partition("\n")[0] or type(error).__name__
