"""Compiled kernels on disk. It is disposable: whatever is missing, damaged or cannot be written only costs time."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from opwright.backends.cache_files import cache_folder, package_digest, write_whole
from opwright.backends.device import Device, Header

MOST_BYTES = 512 << 20
#: OPWRIGHT_CACHE may name a folder that has other people's `kernels` in it. Nothing else is ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{32}/[^/]+\.(bin|json|part)")


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:32]


def root() -> Path:
    return cache_folder() / "kernels"


class DiskCache:
    """A binary is stored under the digest of its bytes. A kernel's entry names its binary and holds its header."""

    def __init__(self, device: Device) -> None:
        #: All that a binary depends on besides its kernels.
        self.identity = digest(f"{package_digest()} {device.backend} {device.target} {device.capabilities}")
        self._folder = root() / self.identity
        self._unchecked_bytes = MOST_BYTES

    def entry(self, name: str) -> tuple[str, Header] | None:
        checksum, _, text = self._read(f"{name}.json").decode(errors="replace").partition("\n")
        if checksum != digest(text):
            return None
        unit, header = json.loads(text)
        return unit, Header(*header)

    def binary(self, unit: str) -> bytes | None:
        data = self._read(f"{unit}.bin")
        return data if digest(data) == unit else None

    def store(self, binary: bytes, headers: Mapping[str, Header]) -> None:
        unit = digest(binary)
        with suppress(OSError):
            if self._unchecked_bytes > MOST_BYTES // 16:
                self._unchecked_bytes = 0
                _prune()
            self._unchecked_bytes += len(binary) + 4096 * len(headers)
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._folder / f"{unit}.bin", binary)
            for name, header in headers.items():
                text = json.dumps([unit, header])
                write_whole(self._folder / f"{name}.json", f"{digest(text)}\n{text}".encode())

    def _read(self, name: str) -> bytes:
        """A file's time is that of its last use, which many file systems do not keep by themselves."""
        data = b""
        with suppress(OSError):
            data = (self._folder / name).read_bytes()
            os.utime(self._folder / name)
        return data


def _prune() -> None:
    """Once the cache is over its size, delete the files that were used longest ago until it is at half."""
    files = []
    for path in root().glob("*/*"):
        if not _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
            continue
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, max(status.st_size, 4096), path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files) if total > MOST_BYTES else ():
        if total > MOST_BYTES // 2:
            total -= size
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()  # fails until its last file is gone
