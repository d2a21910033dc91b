"""Prints AMX's tile instructions. A kernel that has any configures the tiles when it starts, and releases them."""

import struct

from opwright.backends.cpu.text import Function
from opwright.ir import Value
from opwright.ir.amx import SIDE

_PRODUCTS = {"amx_multiply": "tdpbf16ps", "amx_multiply_bytes": "tdpbusd"}
#: What `ldtilecfg` reads: palette 1, then the bytes in a row and the rows of each of the eight tiles.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * 8, *[SIDE] * 8)


def configure(out: Function) -> None:
    items = ", ".join(f"i8 {byte}" for byte in _CONFIGURATION)
    out.declarations.add(f"@tile_configuration = private constant [64 x i8] [{items}], align 64")
    out.call("void", "llvm.x86.ldtilecfg", "ptr @tile_configuration")


def release(out: Function) -> None:
    """While tiles are in use the system saves 8 KB more at each switch of thread, and the core cannot sleep deeply."""
    out.call("void", "llvm.x86.tilerelease")


def print_instruction(out: Function, value: Value, address: str | None) -> None:
    if value.op == "amx_zero":
        out.call("void", "llvm.x86.tilezero", f"i8 {value.attr}")
    elif value.op in _PRODUCTS:
        out.call("void", f"llvm.x86.{_PRODUCTS[value.op]}", *(f"i8 {tile}" for tile in value.attr))
    else:
        _, stride, tile, *reused = value.attr
        name = "tilestored64" if value.op == "amx_store" else "tileloadd64" if reused[0] else "tileloaddt164"
        out.call("void", f"llvm.x86.{name}", f"i8 {tile}", f"ptr {address}", f"i64 {4 * stride}")
