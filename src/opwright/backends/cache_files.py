"""Where compiled code is kept on disk, and how processes that share it write there."""

import hashlib
import os
from functools import cache
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("OPWRIGHT_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("opwright")


@cache
def package_digest() -> str:
    """Of all its source, since any file may hold a formula."""
    total = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parent.parent):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                total.update(file.read())
    return total.hexdigest()


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new one, and never a part."""
    import tempfile

    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
