"""Turn what a user calls a model into a local GGUF file, safetensors folder or ONNX file."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from opwright.errors import ArgumentTypeError, ModelError, warn
from opwright.models.formats.gguf import part_names
from opwright.models.formats.gguf_choice import choose_gguf, choose_projector, gguf_models, list_choices
from opwright.models.formats.hub_names import parse_hub_name
from opwright.models.formats.hub_repository import CACHED_TIMEOUT_S, TIMEOUT_S, Repository, absence, cause
from opwright.models.formats.safetensors import INDEX, SINGLE, read_index

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
#: Each of these stands for the whole folder.
_FOLDER_FILES = (SINGLE, INDEX, CONFIG)

Name = str | os.PathLike[str]


def locate(
    model: Name,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    check_config: Callable[[Path], object] | None = None,
    rare: Sequence[str] = (),
) -> Path:
    """Find a model given as a path or as a hub name (see hub_names.py), and download it if need be.

    From a safetensors repository this fetches config.json, the weights, and the `required`, `optional` and `rare`
    files. `check_config` may refuse config.json before the weights are fetched. Once every file is either cached or
    known not to exist, no request is made. A cached model loads even if that request fails, with a warning unless
    only `rare` files are unknown, which most models do not have.
    """
    repo, selector = resolve(model)
    if isinstance(repo, Path):
        return _local(repo)
    with repo.errors(os.fspath(model)):
        if not selector and (folder := _cached_folder(repo, required)):
            _complete(repo, folder, optional, rare)
            return folder
        name, files = _find_gguf(repo, selector)
        if name is None:
            return _fetch_folder(repo, files, required, [*optional, *rare], check_config)
        return _cached_gguf(repo, name) or _fetch_gguf(repo, name, files)


def resolve(
    model: Name, forms: str = "a folder, owner/repo or owner/repo:Q4_K_M", what: str = "model"
) -> tuple[Path | Repository, str]:
    """The path if it exists. Else the repository, and the file or quantisation in it if one is named."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentTypeError(f"{what} must be a path or a hub id, not {model!r}")
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(path), ""
    name = parse_hub_name(model) if isinstance(model, str) else None
    if name is None:
        raise ModelError(f"{what} {os.fspath(model)!r} does not exist; give a file, {forms}")
    return Repository(name.repo, name.revision), "" if name.selector in _FOLDER_FILES else name.selector or ""


def locate_config(model: Name) -> Path | None:
    """The config.json of a safetensors model, with nothing else downloaded. None for what has none, such as GGUF."""
    repo, selector = resolve(model)
    if isinstance(repo, Path):
        path = _local(repo)
        config = (path.parent if path.suffix == ".safetensors" and not path.is_dir() else path) / CONFIG
        return config if os.path.exists(config) else None
    if selector:
        return None
    with repo.errors(os.fspath(model)):
        if folder := _cached_folder(repo, ()):
            return folder / CONFIG
        name, files = _find_gguf(repo, "", quiet=True)  # many GGUF repositories have a config.json too
        return repo.download(CONFIG) if name is None and CONFIG in files else None


def locate_projector(model: Name) -> Path | None:
    """The vision projector ("mmproj") that lies beside a GGUF model, or in its repository."""
    path = locate(model)
    repo, _ = resolve(model)
    if isinstance(repo, Path):
        name = choose_projector((file.name for file in path.parent.glob("*.gguf")), path.name)
        return path.with_name(name) if name else None
    with repo.errors(os.fspath(model)):
        known = repo.remembered_files() or repo.cached_files()
        name = choose_projector(known, path.name) or choose_projector(repo.list_files(), path.name)
        if name is None:
            return None
        return repo.cached(name) or repo.download(name)


def locate_adapter(adapter: Name, optional: Sequence[str]) -> Path:
    """PEFT's folder, with those of the `optional` files that it has, or a GGUF file."""
    repo, selector = resolve(adapter, "a folder or owner/repo", "adapter")
    if isinstance(repo, Path):
        path = repo.parent if repo.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else repo
        if path.suffix in (".safetensors", ".bin") and not path.is_dir():
            raise ModelError(f"{path} is no adapter: give a folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}")
        if path.is_dir() and not (path / ADAPTER_CONFIG).exists():
            path = _local(path)  # its one GGUF file
        if path.is_dir():
            _require_adapter_files(path, {file.name for file in path.iterdir()})
        return path
    with repo.errors(os.fspath(adapter)):
        if not selector.endswith(".gguf") and repo.cached(ADAPTER_CONFIG) and (found := repo.cached(ADAPTER_WEIGHTS)):
            _complete(repo, found.parent, (), optional)
            return found.parent
        name, files = _find_gguf(repo, "" if selector in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else selector)
        if name and (selector or ADAPTER_WEIGHTS not in files):
            return _cached_gguf(repo, name) or _fetch_gguf(repo, name, files)
        _require_adapter_files(repo, files)
        folder = repo.download(ADAPTER_CONFIG).parent
        repo.download_optional(optional, files, folder)
        repo.download(ADAPTER_WEIGHTS)
        return folder


def _require_adapter_files(place: Path | Repository, files: set[str]) -> None:
    if ADAPTER_CONFIG not in files:
        raise ModelError(f"{place} is no adapter: it has no {ADAPTER_CONFIG}")
    if ADAPTER_WEIGHTS not in files:
        raise ModelError(f"{place} has no {ADAPTER_WEIGHTS}; pickled weights (.bin, .pt) are never loaded")


def _only_an_adapter(place: Path | Repository) -> ModelError:
    return ModelError(f"{place} is a LoRA adapter; give its base as the model, and this as the adapter")


def has_file(model: Name, config: Path, name: str) -> bool:
    """Whether a model has this small file beside its `config`. From the hub it is fetched, as a `rare` one is."""
    repo, _ = resolve(model)
    if isinstance(repo, Repository):
        _complete(repo, config.parent, (), [name])
    return config.with_name(name).exists()


def locate_onnx(model: str) -> Path:
    """Find an ONNX file given as a path, as `owner/repo:file.onnx`, or as `owner/repo` if that has only one.

    Files whose names extend the model's are fetched with it, such as its external data in `model.onnx_data`.
    """
    repo, name = resolve(model, "owner/repo or owner/repo:file.onnx")
    if isinstance(repo, Path):
        return repo
    if name and not name.endswith(".onnx"):
        raise ModelError(f"{name!r} after '{repo}:' must name a .onnx file in that repository")
    with repo.errors(model):
        if name and (cached := repo.cached(name)):
            return cached
        files = sorted(repo.list_files())
        choices = [file for file in files if file.endswith(".onnx")]
        name = name or (choices[0] if len(choices) == 1 else "")
        if name not in choices:
            raise ModelError(f"name one of the ONNX files of {repo}, after a colon: {', '.join(choices) or 'none'}")
        for file in files:
            if file.startswith(name) and file != name:
                repo.download(file)
        return repo.download(name)  # last, so that a cached model is whole


def _local(path: Path) -> Path:
    if not path.is_dir():
        is_shard = path.suffix == ".safetensors" and path.with_name(INDEX).exists()
        return path.parent if is_shard or path.name in _FOLDER_FILES else path
    if (path / SINGLE).exists() or (path / INDEX).exists():
        return path
    choices = gguf_models(file.name for file in path.glob("*.gguf"))
    if not choices and (path / ADAPTER_CONFIG).exists():
        raise _only_an_adapter(path)
    if len(choices) > 1:
        raise ModelError(f"{path} holds several models; name one of {', '.join(choices)}")
    return path / choices[0] if choices else path


def _find_gguf(repo: Repository, selector: str, quiet: bool = False) -> tuple[str | None, set[str]]:
    """The GGUF file that is meant, or None for a safetensors model; and the repository's files if they were listed."""
    from huggingface_hub import constants

    def meant(files: set[str]) -> str | None:
        if selector.endswith(".gguf"):
            return selector
        if selector or (gguf_models(files) and not files & {SINGLE, INDEX}):
            return choose_gguf(files, selector or None, str(repo))
        return None

    def cached(files: set[str]) -> str | None:
        with suppress(ModelError):
            if (name := meant(files)) and _cached_gguf(repo, name):
                return name
        return None

    remembered = repo.remembered_files()
    if name := cached(remembered):
        return name, set()
    # Another tool has filled the cache. The repository may have a file that fits better than the one that it took.
    guess = None if remembered else cached(repo.cached_files())
    try:
        files = repo.list_files(CACHED_TIMEOUT_S if guess else TIMEOUT_S)
    except Exception as error:  # as in `Repository.errors`
        if not guess:
            raise
        if not quiet and not constants.HF_HUB_OFFLINE:
            warn(f"{repo}: loading {guess} from the cache, as listing the files failed: {cause(error)}")
        return guess, set()
    return meant(files), files


def _cached_gguf(repo: Repository, name: str) -> Path | None:
    paths = [repo.cached(part) for part in part_names(name)]
    return paths[0] if all(paths) else None


def _fetch_gguf(repo: Repository, name: str, files: set[str]) -> Path:
    parts = part_names(name)
    if missing := [part for part in parts if part not in files]:
        raise ModelError(f"{repo} has no file {missing[0]!r}; its GGUF models: {list_choices(gguf_models(files))}")
    paths = [repo.download(part) for part in parts]
    return paths[0]


def _cached_folder(repo: Repository, required: Sequence[str]) -> Path | None:
    config = repo.cached(CONFIG)
    if config is None:
        return None
    folder = config.parent
    sharded = not (folder / SINGLE).exists() and (folder / INDEX).exists()
    weights = set(read_index(folder / INDEX).values()) if sharded else {SINGLE}
    return folder if all((folder / name).exists() for name in (*required, *weights)) else None


def _complete(repo: Repository, snapshot: Path, optional: Sequence[str], rare: Sequence[str]) -> None:
    """Fetch the optional files that whoever filled the cache never asked for, from the commit of its weights."""
    from huggingface_hub import constants

    def unknown(names: Sequence[str]) -> list[str]:
        return [name for name in names if not (snapshot / name).exists() and not absence(snapshot, name).exists()]

    wanted = unknown([*optional, *rare])
    if not wanted or constants.HF_HUB_OFFLINE:
        return
    commit = Repository(repo.name, snapshot.name)
    files: set[str] = set()
    try:
        files = commit.list_files(CACHED_TIMEOUT_S)
        commit.download_optional(wanted, files, snapshot)
    except Exception as error:  # as in `Repository.errors`; also a gated model with no token, or a read-only cache
        if missed := unknown([name for name in wanted if name in files] if files else optional):
            warn(f"{repo}: loading without {', '.join(missed)}, as fetching failed: {cause(error)}")


def _fetch_folder(
    repo: Repository,
    files: set[str],
    required: Sequence[str],
    optional: Sequence[str],
    check_config: Callable[[Path], object] | None,
) -> Path:
    if not files & {SINGLE, INDEX}:
        if ADAPTER_CONFIG in files:
            raise _only_an_adapter(repo)
        raise ModelError(f"{repo} has no {SINGLE} and no GGUF model; pickled weights (.bin, .pt) are never loaded")
    if CONFIG not in files:
        raise ModelError(f"{repo} has no {CONFIG}")
    config = repo.download(CONFIG)
    if check_config:
        check_config(config)
    if missing := [name for name in required if name not in files]:
        raise ModelError(f"{repo} has no {missing[0]}")
    repo.download_optional(optional, files, config.parent)
    for name in required:
        repo.download(name)
    for name in [SINGLE] if SINGLE in files else sorted(set(read_index(repo.download(INDEX)).values())):
        repo.download(name)
    return config.parent
