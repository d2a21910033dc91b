"""Which packages and which driver a card needs, and what to tell a user who lacks them.

CUDA 13 dropped Maxwell, Pascal and Volta, and needs a recent driver. So there are two extras: `cuda` and `cuda12`.
"""

from typing import NamedTuple

from opwright.backends.cuda.cards import FIRST_RELEASE, Card
from opwright.errors import how_to_install

#: The oldest architecture that each major version of CUDA compiles for.
OLDEST_ARCHITECTURE = {12: 50, 13: 75}
_EXTRAS = {12: "cuda12", 13: "cuda"}


class Packages(NamedTuple):
    #: The major version of cuda-bindings.
    bindings: int
    nvrtc: tuple[int, int]
    #: Those that this NVRTC compiles for.
    architectures: frozenset[int]
    #: Whether `cuda12` is installed, and another library's NVRTC 13 is in use all the same.
    displaced: bool = False


def installed_packages() -> Packages | str:
    """Or the name of what is missing."""
    try:
        from opwright.backends.cuda import toolkit
    except ModuleNotFoundError:
        return "the package cuda-bindings"
    try:
        version = toolkit.nvrtc_version()
    except RuntimeError:  # the bindings' loader raises it
        return "NVRTC"
    displaced = toolkit.NVRTC_12 is not None and version[0] != 12
    return Packages(toolkit.BINDINGS, version, toolkit.architectures(), displaced)


def problem(card: Card, packages: Packages | str) -> str:
    """A sentence that names the card, why it cannot be used and the remedy. It is empty if the card can be used."""
    reason = _reason(card, packages)
    if not reason:
        return ""
    return f"{card.name} (sm_{card.architecture}) is ruled out: {reason}; {_remedy(card, packages)}"


def _reason(card: Card, packages: Packages | str) -> str:
    driver = "its driver serves only CUDA {}.{}".format(*card.cuda)
    if card.architecture < OLDEST_ARCHITECTURE[12]:
        return "it is older than Maxwell, and CUDA 12 does not serve it"
    if card.cuda[0] < 12:
        return driver
    if isinstance(packages, str):
        return f"{packages} is missing"
    if card.architecture not in packages.architectures:
        age = "old" if card.architecture < min(packages.architectures) else "new"
        return "it is too {} for NVRTC {}.{}".format(age, *packages.nvrtc)
    needed = max(packages.bindings, packages.nvrtc[0])
    return f"{driver}, and the installed packages are for CUDA {needed}" if card.cuda[0] < needed else ""


def _remedy(card: Card, packages: Packages | str) -> str:
    if card.architecture < OLDEST_ARCHITECTURE[12]:
        return f"to try Vulkan instead, {how_to_install('vulkan')}"
    is_old = card.architecture < OLDEST_ARCHITECTURE[13]
    if card.cuda[0] < 12:
        releases = f"from {FIRST_RELEASE[12]} to {FIRST_RELEASE[13]}" if is_old else f"{FIRST_RELEASE[13]} or later"
        return f"install a driver of release {releases}, and {_install(12 if is_old else 13)}"
    if isinstance(packages, str):
        return _install(12 if is_old or card.cuda[0] < 13 else 13)
    if card.architecture > OLDEST_ARCHITECTURE[13] and card.architecture not in packages.architectures:
        return _for_a_new_card(card, packages)
    older = _install(12)
    if packages.displaced:
        older = "remove the library that loads NVRTC 13 first, such as a PyTorch that was built for CUDA 13"
    return older if is_old else f"install a driver of release {FIRST_RELEASE[13]} or later, or {older}"


def _for_a_new_card(card: Card, packages: Packages) -> str:
    driver = f"install a driver of release {FIRST_RELEASE[13]} or later, and " * (card.cuda[0] < 13)
    return driver + (_install(13) if packages.nvrtc[0] < 13 else "run: pip install --upgrade nvidia-cuda-nvrtc")


def _install(cuda: int) -> str:
    return how_to_install(_EXTRAS[cuda])
