"""Recurrent layers, Fourier transforms and integer products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.check.peers.common import needs
from opwright.check.subject import Difference


def _encode_float(x: Any, format: str, saturate: bool = True, rounding: str = "nearest") -> Any:
    needs(format.startswith("float8") and "e8m0" not in format, "it converts only to the signed floats of 8 bits")
    needs(saturate or format != "float8_e4m3fn", "whether it saturates to this format depends on its version")
    dtype = getattr(torch, format)
    return (x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if saturate else x).to(dtype).view(torch.uint8)


def _decode_float(codes: Any, format: str, dtype: str = "float32") -> Any:
    needs(format.startswith("float8"), "it converts only from floats of 8 bits")
    return codes.view(getattr(torch, format)).to(getattr(torch, dtype))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "encode_float": _encode_float,
    "decode_float": _decode_float,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
