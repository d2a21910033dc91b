"""NVIDIA GPUs, through the driver's interface and NVRTC."""

from opwright.backends.cuda import cards, requirements
from opwright.backends.device import Device


def discover() -> list[Device | str]:
    """The usable cards, and a sentence on each of the others."""
    found = cards.find_cards()
    packages = requirements.installed_packages()
    return [requirements.problem(card, packages) or _device(card) for card in found]


def _device(card: cards.Card) -> Device:
    from opwright.backends.cuda.device import CudaDevice  # it needs the bindings

    return CudaDevice(card)
