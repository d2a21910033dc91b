"""A repository of the hub at one revision: its files, in the cache or by download, and the hub's errors as ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from opwright.errors import Error, ModelError
from opwright.models.formats.gguf_choice import gguf_models

TIMEOUT_S = 15
#: For a model that can load from the cache if the hub does not answer.
CACHED_TIMEOUT_S = 3


class Repository(NamedTuple):
    """The hub's client is imported on first use, so that a local model does not pay for it."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def cached_files(self) -> set[str]:
        from huggingface_hub import constants

        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "snapshots")
        names = {path.relative_to(each).as_posix() for each in snapshots.glob("*") for path in each.rglob("*")}
        return {name for name in names if self.cached(name)}

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, file, revision=self.revision, etag_timeout=TIMEOUT_S))

    def download_optional(self, names: Sequence[str], files: set[str], snapshot: Path) -> None:
        """Fetch those of `names` that are among its `files`, and note in the cache that the others do not exist."""
        for name in names:
            if name in files:
                self.download(name)
            else:
                with suppress(OSError):  # the cache may be read-only
                    absence(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
                    absence(snapshot, name).touch()

    def list_files(self, timeout: float = TIMEOUT_S) -> set[str]:
        from huggingface_hub import model_info

        listed = model_info(self.name, revision=self.revision, timeout=timeout).siblings or ()
        files = {file.rfilename for file in listed}
        if any(file.endswith(".gguf") for file in files):
            with suppress(OSError):
                self._listing().write_text("\n".join(sorted(files)), encoding="utf-8")
        return files

    def remembered_files(self) -> set[str]:
        """The last list of a repository with GGUF files. With it a quantisation means the same file when offline."""
        try:
            return set(self._listing().read_text(encoding="utf-8", errors="replace").splitlines())
        except OSError:
            return set()

    def _listing(self) -> Path:
        from huggingface_hub import cached_assets_path

        return Path(cached_assets_path("opwright", self.name, "files"), quote(self.revision or "main", safe=""))

    @contextmanager
    def errors(self, model: str) -> Iterator[None]:
        """`model` is the name as the user gave it."""
        from huggingface_hub import errors

        try:
            yield
        except Error:
            raise
        except errors.GatedRepoError as error:
            raise ModelError(f"model {model!r} is gated: accept its terms on the hub, then set HF_TOKEN") from error
        except errors.RepositoryNotFoundError as error:
            message = f"model {model!r} is neither a local path nor on the hub; if private, set HF_TOKEN"
            raise ModelError(message) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {self.revision!r}{self._revisions()}") from error
        except errors.OfflineModeIsEnabled as error:
            message = f"model {model!r} is not in the cache, and HF_HUB_OFFLINE forbids a download"
            raise ModelError(message + self._cached_models()) from error
        except Exception as error:  # the client lets through the errors of whichever HTTP library it is built on
            message = f"model {model!r} is neither a local path nor cached, and downloading failed: {cause(error)}"
            raise ModelError(message + self._cached_models()) from error

    def _revisions(self) -> str:
        from huggingface_hub import list_repo_refs

        with suppress(Exception):
            refs = list_repo_refs(self.name)
            return f"; its branches and tags: {', '.join(ref.name for ref in [*refs.branches, *refs.tags])}"
        return ""

    def _cached_models(self) -> str:
        with suppress(OSError, ValueError):  # an unreadable cache, or a name that the client refuses
            if models := gguf_models(self.cached_files()):
                return f"; the cache has {', '.join(models)}"
        return ""


def absence(snapshot: Path, name: str) -> Path:
    """The empty file with which the hub's cache records that a commit has no file of this name."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def cause(error: Exception) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"the hub answered {status}"
    return str(error).strip().partition("\n")[0] or type(error).__name__
