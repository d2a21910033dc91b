"""Where compiled code is kept on disk, and how processes that share it write there."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("OPWRIGHT_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("opwright")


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
