"""Asks the NVIDIA driver for its cards. It needs no package, so a card has a name whatever is installed."""

import ctypes
from ctypes import byref, c_char_p, c_int
from typing import Any, NamedTuple

from opwright.errors import DeviceError, how_to_install
from opwright.system import libraries

#: The first release of the driver that serves each major version of CUDA.
FIRST_RELEASE = {12: 525, 13: 580}
_NO_DEVICE = 100
#: The attributes that hold the compute capability.
_MAJOR, _MINOR = 75, 76


class Card(NamedTuple):
    #: CUDA's number for it.
    ordinal: int
    name: str
    #: The compute capability, as 61 for 6.1.
    architecture: int
    #: The newest version of CUDA that its driver serves, as (12, 2).
    cuda: tuple[int, int]


def find_cards() -> list[Card]:
    """At least one."""
    driver = _Driver()
    version = driver.number("cuDriverGetVersion")
    cuda = version // 1000, version % 1000 // 10
    if not (count := driver.start()):
        dropped = f": {FIRST_RELEASE[13]} is the last release for Maxwell, Pascal and Volta" * (cuda > (13, 0))
        raise DeviceError(f"the NVIDIA driver lists no card{dropped}")
    return [driver.card(ordinal, cuda) for ordinal in range(count)]


class _Driver:
    """Only functions that every release has."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(libraries.file_name("libcuda.so.1", "nvcuda.dll"))
        except OSError:
            raise DeviceError(
                f"no NVIDIA driver was found: install release {FIRST_RELEASE[13]} or later, and "
                f"{how_to_install('cuda')}; an older card, or a release from {FIRST_RELEASE[12]} on, "
                "takes the extra [cuda12] instead"
            ) from None

    def start(self) -> int:
        """Gives the count of cards."""
        if (status := self._library.cuInit(0)) == _NO_DEVICE:
            return 0
        self._check(status)
        return self.number("cuDeviceGetCount")

    def card(self, ordinal: int, cuda: tuple[int, int]) -> Card:
        handle = self.number("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        self._check(self._library.cuDeviceGetName(name, len(name), handle))
        major, minor = (self.number("cuDeviceGetAttribute", key, handle) for key in (_MAJOR, _MINOR))
        return Card(ordinal, name.value.decode(), 10 * major + minor, cuda)

    def number(self, function: str, *arguments: Any) -> int:
        """Call a function that puts an integer where its first argument points."""
        result = c_int()
        self._check(getattr(self._library, function)(byref(result), *arguments))
        return result.value

    def _check(self, status: int) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise DeviceError(f"CUDA: {(text.value or b'unknown error').decode()} (error {status})")
