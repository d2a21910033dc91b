"""How each element type is laid out in a file."""

import math
from itertools import product
from typing import NamedTuple


class Encoding(NamedTuple):
    """A run of `block_size` elements takes `block_bytes` bytes, handed over as an array of `carrier`."""

    ggml_id: int | None
    block_size: int
    block_bytes: int
    carrier: str = "uint8"


ENCODINGS = {
    "float32": Encoding(0, 1, 4, "<f4"),
    "float16": Encoding(1, 1, 2, "<f2"),
    "q4_0": Encoding(2, 32, 18),
    "q4_1": Encoding(3, 32, 20),
    "q5_0": Encoding(6, 32, 22),
    "q5_1": Encoding(7, 32, 24),
    "q8_0": Encoding(8, 32, 34),
    "q8_1": Encoding(9, 32, 36),
    "q2_k": Encoding(10, 256, 84),
    "q3_k": Encoding(11, 256, 110),
    "q4_k": Encoding(12, 256, 144),
    "q5_k": Encoding(13, 256, 176),
    "q6_k": Encoding(14, 256, 210),
    "q8_k": Encoding(15, 256, 292),
    "iq2_xxs": Encoding(16, 256, 66),
    "iq2_xs": Encoding(17, 256, 74),
    "iq3_xxs": Encoding(18, 256, 98),
    "iq1_s": Encoding(19, 256, 50),
    "iq4_nl": Encoding(20, 32, 18),
    "iq3_s": Encoding(21, 256, 110),
    "iq2_s": Encoding(22, 256, 82),
    "iq4_xs": Encoding(23, 256, 136),
    "int8": Encoding(24, 1, 1, "i1"),
    "int16": Encoding(25, 1, 2, "<i2"),
    "int32": Encoding(26, 1, 4, "<i4"),
    "int64": Encoding(27, 1, 8, "<i8"),
    "float64": Encoding(28, 1, 8, "<f8"),
    "iq1_m": Encoding(29, 256, 56),
    "bfloat16": Encoding(30, 1, 2, "<u2"),
    "tq1_0": Encoding(34, 256, 54),
    "tq2_0": Encoding(35, 256, 66),
    "mxfp4": Encoding(39, 32, 17),
    "nvfp4": Encoding(40, 64, 36),
    "q1_0": Encoding(41, 128, 18),
    "q2_0": Encoding(42, 64, 18),
    "float8_e4m3": Encoding(43, 1, 1),
    "float8_e5m2": Encoding(None, 1, 1),
    "bool": Encoding(None, 1, 1, "?"),
    "uint8": Encoding(None, 1, 1),
    "uint16": Encoding(None, 1, 2, "<u2"),
    "uint32": Encoding(None, 1, 4, "<u4"),
    "uint64": Encoding(None, 1, 8, "<u8"),
    # What `quantized/` makes of other libraries' weights. A block has its float32 factors, and then its codes.
    **{f"fp8_{size}": Encoding(None, size, 4 + size) for size in (32, 64, 128)},
    **{
        f"affine{bits}_{size}_{factors}": Encoding(None, size, 4 * factors + size * bits // 8)
        for bits, size, factors in product((2, 4, 8), (32, 64, 128), (1, 2))
    },
}
#: The floats that weights may be stored as.
FLOATS = ("float32", "float16", "bfloat16")


def stored_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    encoding = ENCODINGS[dtype]
    return math.prod(shape) // encoding.block_size * encoding.block_bytes


def has_whole_blocks(dtype: str, shape: tuple[int, ...]) -> bool:
    return (shape[-1] if shape else 1) % ENCODINGS[dtype].block_size == 0
